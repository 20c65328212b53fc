"""The routes that change the server: adapters, the cache and other requests."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from kt_service.errors import RequestError
from kt_service.scheduler.adapters import LONGEST_NAME
from kt_service.server import workers
from kt_service.server.backend import Backend
from kt_service.server.bodies import read_body
from kt_service.server.fields import Fields
from kt_service.server.model import Model
from kt_service.server.request_log import LogEntry
from kt_service.server.responses import error_body, json_response
from kt_service.text import checks

LONGEST_PATH = 4096

Result = TypeVar("Result")


async def obey(
    backend: Backend, request: Request, action: Callable[[Model, Fields], Awaitable[Result]], if_empty: bytes = b""
) -> Result:
    body = await read_body(request) or if_empty
    with LogEntry(backend.server_settings, request.scope, body):
        return await action(backend.model(), await workers.read(body, lambda: Fields.parse(body)))


def control_routes(backend: Backend) -> APIRouter:
    router = APIRouter()

    async def change_adapters(request: Request, action: Callable[[Model, Fields], Awaitable[None]]) -> Response:
        link = backend.model().link
        try:
            await obey(backend, request, action)
            outcome, status = {"success": True, "error_message": ""}, 200
        except RequestError as error:
            outcome, status = {"success": False, "error_message": str(error)} | error_body(error), 400
        return json_response(outcome | {"loaded_adapters": link.adapters}, status)

    @router.post("/load_lora_adapter")
    @router.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        return await change_adapters(request, _load)

    @router.post("/unload_lora_adapter")
    @router.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        return await change_adapters(request, _unload)

    @router.post("/abort_request")
    async def abort(request: Request) -> Response:
        await obey(backend, request, _abort)
        return Response()

    @router.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        if await backend.model().link.flush_cache():
            return PlainTextResponse("Cache flushed.\n")
        return PlainTextResponse("The cache was not flushed, since requests run or wait.\n", 400)

    return router


async def _load(model: Model, body: Fields) -> None:
    name, folder = take_word(body, "lora_name", LONGEST_NAME), take_word(body, "lora_path", LONGEST_PATH)
    body.take_flag("pinned")  # to SGLang, never to be evicted; here no adapter is
    body.refuse_rest({"load_inplace": [False]})
    if model.is_base(name):
        raise RequestError("lora_name", f"{name!r} means the base model; choose another name")
    await model.link.load_adapter(name, folder)


async def _unload(model: Model, body: Fields) -> None:
    name = take_word(body, "lora_name", LONGEST_NAME)
    body.take_present(["lora_path"])  # some callers send what they loaded it with
    body.refuse_rest({})
    await model.link.unload_adapter(name)


async def _abort(model: Model, body: Fields) -> None:
    prefix, everything = checks.text("rid", body.take("rid", "")), body.take_flag("abort_all")
    body.refuse_rest({})
    if prefix or everything:
        model.link.abort("" if everything else prefix)


def take_word(body: Fields, field: str, longest: int, default: str | None = None) -> str:
    value = checks.text(field, body.take(field, default))
    if not 0 < len(value) <= longest or "\0" in value:
        raise checks.wrong(field, f"1 to {longest} characters long, none of them NUL", value)
    return value
