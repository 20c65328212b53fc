"""SGLang's routes for weights that change while the server runs."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from kt_service.errors import RequestError
from kt_service.records import GroupAddress, SentTensor
from kt_service.server import wire
from kt_service.server.backend import Backend
from kt_service.server.control_routes import obey, take_word
from kt_service.server.fields import Fields
from kt_service.server.model import Model
from kt_service.server.responses import encode_large, error_body, json_response
from kt_service.sidecar.origin import LONGEST_PATH, LONGEST_VERSION
from kt_service.text import checks

LONGEST_NAME = 512
MOST_RANKS = 1 << 16
MOST_DIMS, MOST_ITEMS = 8, 1 << 38  # of one tensor
PAUSE_MODES = ("abort", "retract", "in_place")
EITHER = [False, True]
# The cache is always dropped, no graph needs capturing again, and the memory plan counts on torch's cache.
NO_MATTER = {"flush_cache": EITHER, "torch_empty_cache": EITHER, "recapture_cuda_graph": EITHER}


def weight_routes(backend: Backend) -> APIRouter:
    router = APIRouter()

    def add(path: str, action: Callable[[Model, Fields], Awaitable[str]], **more: Any) -> None:
        async def answer(request: Request) -> Response:
            try:
                return json_response({"success": True, "message": await obey(backend, request, action, b"{}"), **more})
            except RequestError as error:
                return json_response({"success": False, "message": str(error), **more} | error_body(error), 400)

        router.add_api_route(path, answer, methods=["POST"])

    add("/update_weights_from_disk", _from_disk, num_paused_requests=0)
    add("/init_weights_update_group", _join)
    add("/update_weights_from_distributed", _from_trainer)
    add("/destroy_weights_update_group", _leave)

    @router.api_route("/get_weights_by_name", methods=["GET", "POST"])
    async def read(request: Request) -> Response:
        values = await obey(backend, request, _read)
        return Response(await asyncio.to_thread(encode_large, values), media_type="application/json")

    @router.post("/pause_generation")
    async def pause(request: Request) -> Response:
        await obey(backend, request, _pause, b"{}")
        return json_response({"message": "Generation paused successfully.", "status": "ok"})

    @router.post("/continue_generation")
    async def resume(request: Request) -> Response:
        await obey(backend, request, _resume, b"{}")
        return json_response({"message": "Generation continued successfully.", "status": "ok"})

    return router


async def _from_disk(model: Model, body: Fields) -> str:
    path, version = _short(body, "model_path", LONGEST_PATH), _version(body)
    aborts = body.take_flag("abort_all_requests")
    body.take("token_step")  # a trainer's own count
    body.refuse_rest(NO_MATTER | {"load_format": ["auto", "safetensors"], "is_async": EITHER, "keep_pause": EITHER})
    if aborts:
        model.link.abort("")
    await model.link.ask(wire.FROM_DISK, path, version)
    return f"The weights are those of {path}, as version {model.link.stats.weight_version}."


async def _join(model: Model, body: Fields) -> str:
    address = GroupAddress(
        master_address=take_word(body, "master_address", LONGEST_NAME).strip("[]"),
        master_port=checks.whole_number("master_port", body.take("master_port"), 1, 65535),
        rank_offset=checks.whole_number("rank_offset", body.take("rank_offset"), 1, MOST_RANKS),
        world_size=checks.whole_number("world_size", body.take("world_size"), 2, MOST_RANKS),
        group_name=_group(body),
        backend=_choice(body, "backend", ("nccl", "gloo")),
    )
    body.refuse_rest({})
    await model.link.ask(wire.JOIN, *address)
    return f"Joined the group {address.group_name}."


async def _from_trainer(model: Model, body: Fields) -> str:
    tensors = await asyncio.to_thread(_tensors, *(body.take(field) for field in ("names", "dtypes", "shapes")))
    group, version, aborts = _group(body), _version(body), body.take_flag("abort_all_requests")
    is_flattened = _choice(body, "load_format", ("auto", "flattened_bucket")) == "flattened_bucket"
    body.refuse_rest(NO_MATTER)
    if aborts:
        model.link.abort("")
    await model.link.ask(wire.FROM_TRAINER, group, tensors, is_flattened, version)
    return f"Took {len(tensors)} tensors, as version {model.link.stats.weight_version}."


async def _leave(model: Model, body: Fields) -> str:
    group = _group(body)
    body.refuse_rest({})
    await model.link.ask(wire.LEAVE, group)
    return f"Left the group {group}."


async def _read(model: Model, body: Fields) -> Any:
    name = take_word(body, "name", LONGEST_NAME)
    count = checks.whole_number("truncate_size", body.take("truncate_size", 100), 1, MOST_ITEMS)
    body.refuse_rest({})
    return await model.link.ask(wire.READ, name, count)


async def _pause(model: Model, body: Fields) -> None:
    mode = _choice(body, "mode", PAUSE_MODES)
    body.refuse_rest({})
    if mode == "abort":
        model.link.abort("")
    await model.link.ask(wire.PAUSE, mode != "in_place")


async def _resume(model: Model, body: Fields) -> None:
    body.refuse_rest(NO_MATTER)
    await model.link.ask(wire.RESUME)


def _tensors(names: Any, dtypes: Any, shapes: Any) -> list[SentTensor]:
    if not checks.is_list(names) or not names:
        raise checks.wrong("names", "a list of the tensors' names", names)
    for field, values in (("dtypes", dtypes), ("shapes", shapes)):
        if not checks.is_list(values) or len(values) != len(names):
            raise checks.wrong(field, f"a list with an item for each of the {len(names)} names", values)
    return [
        SentTensor(_name("names", name), _name("dtypes", dtype).removeprefix("torch."), _shape(shape))
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True)
    ]


def _name(field: str, value: Any) -> str:
    if len(checks.text(field, value)) > LONGEST_NAME or not value.isprintable():
        raise checks.wrong(field, f"printable strings of at most {LONGEST_NAME} characters", value)
    return str(value)


def _shape(value: Any) -> list[int]:
    if checks.is_list(value) and len(value) <= MOST_DIMS:
        shape = [checks.whole_number("shapes", size, 1, MOST_ITEMS) for size in value]
        if math.prod(shape) <= MOST_ITEMS:
            return shape
    raise checks.wrong("shapes", "lists of sizes that a weight could have", value)


def _group(body: Fields) -> str:
    return take_word(body, "group_name", LONGEST_NAME, "weight_update_group")


def _version(body: Fields) -> str | None:
    return _short(body, "weight_version", LONGEST_VERSION) if "weight_version" in body.names_left() else None


def _short(body: Fields, field: str, most_bytes: int) -> str:
    value = take_word(body, field, most_bytes)
    if len(value.encode()) > most_bytes or not value.isprintable():
        raise checks.wrong(field, f"printable, and at most {most_bytes} bytes long", value)
    return value


def _choice(body: Fields, field: str, choices: tuple[str, ...]) -> str:
    """The first is the default."""
    if (value := body.take(field, choices[0])) not in choices:
        raise checks.wrong(field, f"one of {', '.join(choices)}", value)
    return str(value)
