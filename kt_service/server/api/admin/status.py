"""The routes that describe the server. None of them waits for a step."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from kt_service.common.errors import ServiceError, UnavailableError
from kt_service.common.records import SamplingParams
from kt_service.server.api.descriptions import describe_load, describe_model, describe_server
from kt_service.server.backend import Backend, ServedModel
from kt_service.server.http.bodies import json_response
from kt_service.server.request_group import RequestGroup
from kt_service.server.runner_link import HEALTH_SECONDS


def status_routes(backend: Backend) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    @router.get("/health")
    async def health() -> Response:
        backend.model().link.require_open()
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        await _require_progress(backend.model())
        return Response()

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(backend.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> Response:
        return json_response(describe_model(backend))

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> Response:
        return json_response(describe_server(backend))

    @router.get("/get_load")
    async def load() -> Response:
        return json_response([describe_load(backend)])

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(_cards(backend, created).values())})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        cards, (model, _, adapter) = _cards(backend, created), name.rpartition(":")
        if not (card := cards.get(name) or (backend.model().is_base(model) and cards.get(adapter))):
            raise HTTPException(404, f"no model or adapter is named {name[:200]!r}; /v1/models lists them")
        return json_response(card)

    return router


async def _require_progress(model: ServedModel) -> None:
    """Generates a token, unless the runner has work whose progress shows as much, or was told to pause."""
    model.link.require_open()
    if model.link.stats.is_paused or model.link.silence is not None:
        return
    request = model.admission.admit([0], SamplingParams(max_tokens=1, temperature=0))
    group = RequestGroup([request], [request.id], None, streamed=False, arrived=None)
    try:
        async with asyncio.timeout(HEALTH_SECONDS), model.link.submit(group):
            await group.take()
    except TimeoutError:
        raise UnavailableError(f"the runner has generated no token in {HEALTH_SECONDS} seconds") from None
    except ServiceError as error:
        raise UnavailableError(str(error)) from None


def _cards(backend: Backend, created: int) -> dict[str, dict[str, Any]]:
    model = backend.model()
    shared = {"object": "model", "created": created, "owned_by": "kt-service"}
    shared["max_model_len"] = model.info.context_length
    base, folders = model.name_of(None), model.link.adapters
    origins: dict[str | None, dict[str, Any]] = {None: {"root": backend.settings.model, "parent": None}}
    origins |= {name: {"root": folder, "parent": base} for name, folder in folders.items()}
    meanings = dict.fromkeys(model.names, model.default_adapter) | {base: None} | {name: name for name in folders}
    return {name: {"id": name, **shared, **origins[meant]} for name, meant in meanings.items() if meant in origins}
