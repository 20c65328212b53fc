"""The table of routes."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from kt_service.common.errors import RequestError, ServiceError
from kt_service.server.api.admin.control import control_routes
from kt_service.server.api.admin.status import status_routes
from kt_service.server.api.admin.weights import weight_routes
from kt_service.server.api.generation import GenerationRoute
from kt_service.server.api.openai.chat import ChatCall
from kt_service.server.api.openai.completions import TextCall
from kt_service.server.api.sglang.generate import GenerateCall
from kt_service.server.backend import Backend
from kt_service.server.http.access import Access
from kt_service.server.http.bodies import error_response, status_of
from kt_service.server.page.routes import page_routes

NOT_SERVED = {"/v1/embeddings": "embeddings", "/encode": "embeddings", "/v1/images/{action}": "images"}


def create_app(backend: Backend, host: str) -> FastAPI:
    """`host` is the address that the server listens on."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Access, backend.server_settings, host, backend.metrics)
    app.router.routes += [
        Route("/v1/chat/completions", GenerationRoute(backend, ChatCall), methods=["POST"]),
        Route("/v1/completions", GenerationRoute(backend, TextCall), methods=["POST"]),
        Route("/generate", GenerationRoute(backend, GenerateCall), methods=["POST", "PUT"]),
        *(_refusal(path, what) for path, what in NOT_SERVED.items()),
    ]
    app.include_router(status_routes(backend))
    app.include_router(control_routes(backend))
    app.include_router(page_routes(backend))
    app.include_router(weight_routes(backend))

    async def report(_: Request, error: Exception) -> Response:
        backend.metrics.count_error(status_of(error))
        return error_response(error)

    for kind in (RequestError, ServiceError, HTTPException, Exception):
        app.add_exception_handler(kind, report)
    app.add_exception_handler(ClientDisconnect, _nobody_listens)
    return app


def _refusal(path: str, what: str) -> Route:
    async def refuse(_: Request) -> Response:
        raise HTTPException(400, f"{what} are not supported: this server only generates text")

    return Route(path, refuse, methods=["POST"])


async def _nobody_listens(_: Request, __: Exception) -> Response:
    return Response(status_code=400)
