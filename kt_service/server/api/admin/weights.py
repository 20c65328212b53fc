"""SGLang's routes for weights that change while the server runs."""

import asyncio
import math
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator, Field, model_validator

from kt_service.common.errors import RequestError
from kt_service.common.records import GroupAddress, SentTensor
from kt_service.runner import wire
from kt_service.server.api.admin.control import Command, Word, obey
from kt_service.server.backend import Backend, ServedModel
from kt_service.server.http.bodies import encode_large, error_body, json_response
from kt_service.sidecar.fingerprint import LONGEST_PATH, LONGEST_VERSION
from kt_service.text.validation import Items, Whole, wrong

LONGEST_NAME = 512
MAX_RANKS = 1 << 16
MAX_DIMS, MAX_ITEMS = 8, 1 << 38  # of one tensor
DEFAULT_GROUP = "weight_update_group"
# The cache is always dropped, no graph needs capturing again, and the memory plan counts on torch's cache.
NO_MATTER = ("flush_cache", "torch_empty_cache", "recapture_cuda_graph")


def _printable(max_bytes: int) -> AfterValidator:
    def check(text: str) -> str:
        if len(text.encode()) > max_bytes or not text.isprintable():
            raise ValueError(f"must be printable, and at most {max_bytes} bytes long")
        return text

    return AfterValidator(check)


def _plausible(shape: list[int]) -> list[int]:
    if math.prod(shape) > MAX_ITEMS:
        raise ValueError("must be sizes that a weight could have")
    return shape


Name = Annotated[Word, _printable(LONGEST_NAME)]
Size = Annotated[Whole, Field(ge=1, le=MAX_ITEMS)]
Shape = Annotated[Items[Size], Field(max_length=MAX_DIMS), AfterValidator(_plausible)]


class NewWeights(Command):
    weight_version: Annotated[Word, _printable(LONGEST_VERSION)] | None = None
    abort_all_requests: bool = False

    async def update(self, model: ServedModel, kind: str, *arguments: Any) -> str:
        """Returns the version that the weights then have."""
        if self.abort_all_requests:
            model.link.abort("")
        await model.link.ask(kind, *arguments, self.weight_version)
        return model.link.stats.weight_version


class FromDisk(NewWeights):
    ignored = (*NO_MATTER, "is_async", "keep_pause", "token_step")  # the last is a trainer's own count
    unsupported: ClassVar = {"load_format": ["auto", "safetensors"]}

    model_path: Annotated[Word, _printable(LONGEST_PATH)]

    async def carry_out(self, model: ServedModel) -> str:
        version = await self.update(model, wire.FROM_DISK, self.model_path)
        return f"The weights are those of {self.model_path}, as version {version}."


class FromTrainer(NewWeights):
    ignored = NO_MATTER

    names: Items[Name] = Field(min_length=1)
    dtypes: Items[Name]
    shapes: Items[Shape]
    group_name: Name = DEFAULT_GROUP
    load_format: Literal["auto", "flattened_bucket"] = "auto"

    @model_validator(mode="after")
    def _one_for_each_name(self) -> Self:
        for field, values in (("dtypes", self.dtypes), ("shapes", self.shapes)):
            if len(values) != len(self.names):
                raise wrong(field, f"a list with an item for each of the {len(self.names)} names", values)
        return self

    async def carry_out(self, model: ServedModel) -> str:
        dtypes = (dtype.removeprefix("torch.") for dtype in self.dtypes)
        tensors = await asyncio.to_thread(list, map(SentTensor, self.names, dtypes, self.shapes))
        is_flattened = self.load_format == "flattened_bucket"
        version = await self.update(model, wire.FROM_TRAINER, self.group_name, tensors, is_flattened)
        return f"Took {len(tensors)} tensors, as version {version}."


class Join(Command):
    master_address: Annotated[Name, AfterValidator(lambda address: address.strip("[]"))]
    master_port: Whole = Field(ge=1, le=65535)
    rank_offset: Whole = Field(ge=1, le=MAX_RANKS)
    world_size: Whole = Field(ge=2, le=MAX_RANKS)
    group_name: Name = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"

    async def carry_out(self, model: ServedModel) -> str:
        await model.link.ask(wire.JOIN, *GroupAddress(**dict(self)))
        return f"Joined the group {self.group_name}."


class Leave(Command):
    group_name: Name = DEFAULT_GROUP

    async def carry_out(self, model: ServedModel) -> str:
        await model.link.ask(wire.LEAVE, self.group_name)
        return f"Left the group {self.group_name}."


class Read(Command):
    name: Name
    truncate_size: Size = 100

    async def carry_out(self, model: ServedModel) -> Any:
        return await model.link.ask(wire.READ, self.name, self.truncate_size)


class Pause(Command):
    mode: Literal["abort", "retract", "in_place"] = "abort"

    async def carry_out(self, model: ServedModel) -> None:
        if self.mode == "abort":
            model.link.abort("")
        await model.link.ask(wire.PAUSE, self.mode != "in_place")


class Resume(Command):
    ignored = NO_MATTER

    async def carry_out(self, model: ServedModel) -> None:
        await model.link.ask(wire.RESUME)


def weight_routes(backend: Backend) -> APIRouter:
    router = APIRouter()

    def add(path: str, kind: type[Command], **more: Any) -> None:
        async def answer(request: Request) -> Response:
            try:
                return json_response({"success": True, "message": await obey(backend, request, kind, b"{}"), **more})
            except RequestError as error:
                return json_response({"success": False, "message": str(error), **more} | error_body(error), 400)

        router.add_api_route(path, answer, methods=["POST"])

    add("/update_weights_from_disk", FromDisk, num_paused_requests=0)
    add("/init_weights_update_group", Join)
    add("/update_weights_from_distributed", FromTrainer)
    add("/destroy_weights_update_group", Leave)

    @router.api_route("/get_weights_by_name", methods=["GET", "POST"])
    async def read(request: Request) -> Response:
        values = await obey(backend, request, Read)
        return Response(await asyncio.to_thread(encode_large, values), media_type="application/json")

    @router.post("/pause_generation")
    async def pause(request: Request) -> Response:
        await obey(backend, request, Pause, b"{}")
        return json_response({"message": "Generation paused successfully.", "status": "ok"})

    @router.post("/continue_generation")
    async def resume(request: Request) -> Response:
        await obey(backend, request, Resume, b"{}")
        return json_response({"message": "Generation continued successfully.", "status": "ok"})

    return router
