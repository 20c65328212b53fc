"""The routes that change the server: adapters, the cache and other requests."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import AfterValidator, Field

from kt_service.checkpoint.adapter.startup import LONGEST_NAME
from kt_service.common.errors import RequestError
from kt_service.server.backend import Backend, ServedModel
from kt_service.server.concurrency import read_in_worker
from kt_service.server.http.bodies import error_body, json_response, parse, read_body
from kt_service.server.http.request_log import LogEntry
from kt_service.text.validation import ClosedFields

LONGEST_PATH = 4096


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must have no NUL character")
    return text


Word = Annotated[str, Field(min_length=1), AfterValidator(_without_nul)]


class Command(ClosedFields):
    """A route's body, and what the route does with it."""

    @abstractmethod
    async def carry_out(self, model: ServedModel) -> Any: ...


class LoadAdapter(Command):
    unsupported: ClassVar = {"load_inplace": [False]}

    lora_name: Word = Field(max_length=LONGEST_NAME)
    lora_path: Word = Field(max_length=LONGEST_PATH)
    pinned: bool = False  # to SGLang, never to be evicted; here no adapter is

    async def carry_out(self, model: ServedModel) -> None:
        if model.is_base(self.lora_name):
            raise RequestError("lora_name", f"{self.lora_name!r} means the base model; choose another name")
        await model.link.load_adapter(self.lora_name, self.lora_path)


class UnloadAdapter(Command):
    ignored = ("lora_path",)  # some callers send what they loaded it with

    lora_name: Word = Field(max_length=LONGEST_NAME)

    async def carry_out(self, model: ServedModel) -> None:
        await model.link.unload_adapter(self.lora_name)


class Abort(Command):
    rid: str = ""
    abort_all: bool = False

    async def carry_out(self, model: ServedModel) -> None:
        if self.rid or self.abort_all:
            model.link.abort("" if self.abort_all else self.rid)


async def obey(backend: Backend, request: Request, kind: type[Command], if_empty: bytes = b"") -> Any:
    body = await read_body(request) or if_empty
    with LogEntry(backend.server_settings, request.scope, body):
        model = backend.model()
        command = await read_in_worker(body, lambda: kind.read(parse(body)))
        return await command.carry_out(model)


def control_routes(backend: Backend) -> APIRouter:
    router = APIRouter()

    async def change_adapters(request: Request, kind: type[Command]) -> Response:
        link = backend.model().link
        try:
            await obey(backend, request, kind)
            outcome, status = {"success": True, "error_message": ""}, 200
        except RequestError as error:
            outcome, status = {"success": False, "error_message": str(error)} | error_body(error), 400
        return json_response(outcome | {"loaded_adapters": link.adapters}, status)

    @router.post("/load_lora_adapter")
    @router.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        return await change_adapters(request, LoadAdapter)

    @router.post("/unload_lora_adapter")
    @router.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        return await change_adapters(request, UnloadAdapter)

    @router.post("/abort_request")
    async def abort(request: Request) -> Response:
        await obey(backend, request, Abort)
        return Response()

    @router.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        if await backend.model().link.flush_cache():
            return PlainTextResponse("Cache flushed.\n")
        return PlainTextResponse("The cache was not flushed, since requests run or wait.\n", 400)

    return router
