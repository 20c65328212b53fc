"""SGLang's routes for weights that change while the server runs."""

import asyncio
import math
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import Response
from pydantic import AfterValidator, Field, model_validator

from kt_service.common.errors import RequestError
from kt_service.common.records import GroupAddress, SentTensor
from kt_service.runner import wire
from kt_service.server.api.admin.control import Command, Word
from kt_service.server.api.call import Json
from kt_service.server.backend import ServedModel
from kt_service.server.http.bodies import encode_large, json_response
from kt_service.sidecar.fingerprint import LONGEST_PATH, LONGEST_VERSION
from kt_service.text.validation import Items, Whole, wrong

LONGEST_NAME = 512
MAX_RANKS = 1 << 16
MAX_DIMS, MAX_ITEMS = 8, 1 << 38  # of one tensor
DEFAULT_GROUP = "weight_update_group"
# The cache is always dropped, no graph needs capturing again, and the memory plan counts on torch's cache.
IRRELEVANT = ("flush_cache", "torch_empty_cache", "recapture_cuda_graph")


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


class WeightCommand(Command):
    needs_body = False
    constants: ClassVar[Json] = {}  # members that SGLang's answer always has

    def success(self, message: str) -> Response:
        return json_response({"success": True, "message": message} | self.constants)

    @classmethod
    def failure(cls, error: RequestError, model: ServedModel) -> Json:
        return {"success": False, "message": str(error)} | cls.constants


class NewWeights(WeightCommand):
    weight_version: Annotated[Word, _printable(LONGEST_VERSION)] | None = None
    abort_all_requests: bool = False

    async def update(self, model: ServedModel, kind: str, *arguments: Any) -> str:
        """Returns the version that the weights then have."""
        if self.abort_all_requests:
            model.link.abort("")
        await model.link.ask(kind, *arguments, self.weight_version)
        return model.link.stats.weight_version


class FromDisk(NewWeights):
    ignored = (*IRRELEVANT, "is_async", "keep_pause", "token_step")  # the last is a trainer's own count
    unsupported: ClassVar = {"load_format": ["auto", "safetensors", "gguf"]}
    constants: ClassVar = {"num_paused_requests": 0}

    model_path: Annotated[Word, _printable(LONGEST_PATH)]

    async def carry_out(self, model: ServedModel) -> Response:
        version = await self.update(model, wire.FROM_DISK, self.model_path)
        return self.success(f"The weights are those of {self.model_path}, as version {version}.")


class FromTrainer(NewWeights):
    ignored = IRRELEVANT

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

    async def carry_out(self, model: ServedModel) -> Response:
        dtypes = (dtype.removeprefix("torch.") for dtype in self.dtypes)
        tensors = await asyncio.to_thread(list, map(SentTensor, self.names, dtypes, self.shapes))
        is_flattened = self.load_format == "flattened_bucket"
        version = await self.update(model, wire.FROM_TRAINER, self.group_name, tensors, is_flattened)
        return self.success(f"Took {len(tensors)} tensors, as version {version}.")


class Join(WeightCommand):
    master_address: Annotated[Name, AfterValidator(lambda address: address.strip("[]"))]
    master_port: Whole = Field(ge=1, le=65535)
    rank_offset: Whole = Field(ge=1, le=MAX_RANKS)
    world_size: Whole = Field(ge=2, le=MAX_RANKS)
    group_name: Name = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"

    async def carry_out(self, model: ServedModel) -> Response:
        await model.link.ask(wire.JOIN, *GroupAddress(**dict(self)))
        return self.success(f"Joined the group {self.group_name}.")


class Leave(WeightCommand):
    group_name: Name = DEFAULT_GROUP

    async def carry_out(self, model: ServedModel) -> Response:
        await model.link.ask(wire.LEAVE, self.group_name)
        return self.success(f"Left the group {self.group_name}.")


class Read(Command):
    methods: ClassVar = ["GET", "POST"]

    name: Name
    truncate_size: Size = 100

    async def carry_out(self, model: ServedModel) -> Response:
        values = await model.link.ask(wire.READ, self.name, self.truncate_size)
        return Response(await asyncio.to_thread(encode_large, values), media_type="application/json")


class Pause(Command):
    needs_body = False

    mode: Literal["abort", "retract", "in_place"] = "abort"

    async def carry_out(self, model: ServedModel) -> Response:
        if self.mode == "abort":
            model.link.abort("")
        await model.link.ask(wire.PAUSE, self.mode != "in_place")
        return json_response({"message": "Generation paused successfully.", "status": "ok"})


class Resume(Command):
    needs_body = False
    ignored = IRRELEVANT

    async def carry_out(self, model: ServedModel) -> Response:
        await model.link.ask(wire.RESUME)
        return json_response({"message": "Generation continued successfully.", "status": "ok"})


WEIGHT_COMMANDS: dict[str, type[Command]] = {
    "/update_weights_from_disk": FromDisk,
    "/init_weights_update_group": Join,
    "/update_weights_from_distributed": FromTrainer,
    "/destroy_weights_update_group": Leave,
    "/get_weights_by_name": Read,
    "/pause_generation": Pause,
    "/continue_generation": Resume,
}
