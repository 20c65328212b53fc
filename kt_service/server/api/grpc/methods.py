"""The methods of the service. Each does what an HTTP route does, and needs that route's key."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

from kt_service.common.errors import RequestError, UnavailableError
from kt_service.runner import wire
from kt_service.server.api.call import under_way
from kt_service.server.api.descriptions import describe_load, describe_server
from kt_service.server.api.grpc.generate import GrpcCall, as_body
from kt_service.server.backend import Backend
from kt_service.server.concurrency import read_in_worker, write_in_worker
from kt_service.server.http.request_log import LogEntry

AnyMessage = TypeVar("AnyMessage", bound=Message)


@dataclass(frozen=True)
class Exchange:
    """One call of a method."""

    method: str
    body: bytes
    write: Callable[[bytes], Awaitable[None]]

    async def read(self, kind: type[AnyMessage]) -> AnyMessage:
        return await read_in_worker(self.body, partial(kind.FromString, self.body))

    async def reply(self, message: Message) -> None:
        await self.write(message.SerializeToString())

    def logged(self, backend: Backend) -> LogEntry:
        return LogEntry(backend.server_settings, {"method": "gRPC", "path": self.method}, self.body)


async def _generate(backend: Backend, exchange: Exchange) -> None:
    with exchange.logged(backend) as entry:
        request = await exchange.read(proto.GenerateRequest)
        parse = partial(as_body, request, backend.model().info.hidden_size)
        constrained = request.sampling_params.HasField("constraint")
        async with under_way(backend, GrpcCall, exchange.body, parse, entry, constrained=constrained) as (call, group):
            while (taken := await group.take())[0]:
                for message in await write_in_worker(taken[1], partial(call.messages, request.request_id, taken[0])):
                    await exchange.write(message)


async def _abort(backend: Backend, exchange: Exchange) -> None:
    with exchange.logged(backend):
        if not (prefix := (await exchange.read(proto.AbortRequest)).request_id):
            raise RequestError("request_id", "is empty; give the id of the request to end")
        backend.model().link.abort(prefix)
    await exchange.reply(proto.AbortResponse(success=True))


async def _health(backend: Backend, exchange: Exchange) -> None:
    link = backend.model().link  # while loading the call itself must fail, or a router asks for the model too early
    try:
        link.require_open()
    except UnavailableError as error:
        await exchange.reply(proto.HealthCheckResponse(healthy=False, message=str(error)))
    else:
        await exchange.reply(proto.HealthCheckResponse(healthy=True))


async def _model_info(backend: Backend, exchange: Exchange) -> None:
    model, tokenizer = backend.model(), backend.model().admission.tokenizer
    ends = [*model.eos_token_ids, tokenizer and tokenizer.eos_id]
    values = describe_server(backend) | {
        "max_context_length": model.info.context_length,
        "eos_token_ids": sorted({token for token in ends if isinstance(token, int)}),
        "default_sampling_params_json": json.dumps(model.sampling_defaults) if model.sampling_defaults else "",
    }
    values |= {name: model.config.get(name) for name in ("pad_token_id", "bos_token_id")}
    await exchange.reply(_filled(proto.GetModelInfoResponse, values))


async def _server_info(backend: Backend, exchange: Exchange) -> None:
    described = json.loads(json.dumps(describe_server(backend)))  # a Struct takes only JSON's types
    values = {"server_args": described, "scheduler_info": described.pop("internal_states")[0], "server_type": "grpc"}
    values |= {"active_requests": describe_load(backend)["num_reqs"], "is_paused": backend.model().link.stats.is_paused}
    await exchange.reply(_filled(proto.GetServerInfoResponse, described | values))


async def _loads(backend: Backend, exchange: Exchange) -> None:
    counts, stats = describe_load(backend), backend.model().link.stats
    total, waiting = counts["num_reqs"], counts["num_waiting_reqs"]
    load = proto.SchedulerLoad(
        num_running_reqs=total - waiting,
        num_waiting_reqs=waiting,
        num_total_reqs=total,
        num_used_tokens=stats.used_tokens,
        max_total_num_tokens=stats.cache_tokens,
        token_usage=stats.used_tokens / max(stats.cache_tokens, 1),
        cache_hit_rate=stats.cached_tokens / max(stats.prompt_tokens, 1),
        max_running_requests=stats.most_running,
    )
    aggregate = proto.AggregateMetrics(
        total_running_reqs=total - waiting,
        total_waiting_reqs=waiting,
        total_reqs=total,
        avg_token_usage=load.token_usage,
    )
    now = datetime.now(UTC).isoformat()
    await exchange.reply(proto.GetLoadsResponse(timestamp=now, dp_rank_count=1, loads=[load], aggregate=aggregate))


async def _flush_cache(backend: Backend, exchange: Exchange) -> None:
    if (await exchange.read(common.FlushCacheRequest)).timeout_s:
        raise RequestError("timeout_s", "is not supported; send 0, and try again if requests run")
    flushed = await backend.model().link.ask(wire.FLUSH)
    await exchange.reply(common.FlushCacheResponse(success=flushed, message="" if flushed else "requests run or wait"))


async def _adapters(backend: Backend, exchange: Exchange) -> None:
    adapters = backend.model().link.adapters.items()
    loaded = [proto.LoadedLoRAAdapter(lora_id=name, lora_name=name, lora_path=folder) for name, folder in adapters]
    await exchange.reply(proto.ListLoadedLoRAAdaptersResponse(loaded_adapters=loaded))


def _filled(kind: type[Message], values: dict[str, Any]) -> Message:
    """With those of the values for which it has a field."""
    return kind(**{name: value for name, value in values.items() if name in kind.DESCRIPTOR.fields_by_name})


Method = Callable[[Backend, Exchange], Awaitable[None]]

METHODS: dict[str, tuple[str, Method]] = {
    "Generate": ("/generate", _generate),
    "Abort": ("/abort_request", _abort),
    "HealthCheck": ("/health", _health),
    "GetModelInfo": ("/model_info", _model_info),
    "GetServerInfo": ("/server_info", _server_info),
    "GetLoads": ("/get_load", _loads),
    "FlushCache": ("/flush_cache", _flush_cache),
    "ListLoadedLoRAAdapters": ("/v1/models", _adapters),
}
