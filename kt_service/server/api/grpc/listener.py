"""The gRPC port, and what every method on it owes its caller: the keys' check, and errors as status codes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto
from starlette.exceptions import HTTPException

from kt_service.common.errors import RequestError, StartError
from kt_service.server.api.grpc.methods import METHODS, Exchange, Method
from kt_service.server.backend import Backend
from kt_service.server.http.access import AccessRules
from kt_service.server.http.bodies import LARGEST_BODY, error_body, status_of
from kt_service.server.http.connections import KEEP_ALIVE_SECONDS

SERVICE = proto.DESCRIPTOR.services_by_name["SglangScheduler"]
OPTIONS = {
    "grpc.max_receive_message_length": LARGEST_BODY,
    "grpc.so_reuseport": 0,  # or two servers would share a port, and each get some of its calls
    "grpc.http2.max_ping_strikes": 0,  # routers ping idle connections more often than gRPC allows by default
    # gRPC cannot drop an old connection for a new one, so a silent one must go soon.
    "grpc.server_handshake_timeout_ms": 5000,
    "grpc.max_connection_idle_ms": KEEP_ALIVE_SECONDS * 1000,  # without a call; a client then connects again unasked
}
MESSAGE_SECONDS = 120  # for all of it, since gRPC does not show how much has come
CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    503: grpc.StatusCode.UNAVAILABLE,
}
LONGEST_DETAILS = 2000  # bytes; escaping may triple them, and clients drop a status of over 8 KiB


async def listen(backend: Backend, host: str, port: int, max_connections: int) -> tuple[grpc.aio.Server, str]:
    """The started server, and its address."""
    rules = AccessRules(backend.server_settings, host)
    # Declared as streams, which look the same on the wire, so that a message is read only after its key is checked.
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        name: grpc.stream_stream_rpc_method_handler(_handler(backend, rules, name, route, method))
        for name, (route, method) in METHODS.items()
    }
    service = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
    options = [*OPTIONS.items(), ("grpc.max_allowed_incoming_connections", max_connections)]
    server = grpc.aio.server(handlers=[service], options=options)
    host = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise StartError(f"cannot listen on {host}:{port}; choose another --grpc-port") from None
    await server.start()
    return server, f"{host}:{port}"


def _handler(
    backend: Backend, rules: AccessRules, name: str, route: str, method: Method
) -> Callable[[object, grpc.aio.ServicerContext], Awaitable[None]]:
    async def answer(context: grpc.aio.ServicerContext) -> None:
        headers: Any = context.invocation_metadata()  # pairs, whatever the stubs say
        if refusal := rules.refusal(route, dict(headers or ())):
            raise refusal
        try:
            async with asyncio.timeout(MESSAGE_SECONDS):
                body = await context.read()
        except TimeoutError:
            raise HTTPException(408, f"the request's message did not come within {MESSAGE_SECONDS} seconds") from None
        if body is grpc.aio.EOF:
            raise RequestError("request", "is missing; send one message")
        try:
            await method(backend, Exchange(name, body, context.write))
        except DecodeError:
            raise RequestError("request", f"is not a {SERVICE.methods_by_name[name].input_type.name}") from None

    async def handle(_: object, context: grpc.aio.ServicerContext) -> None:
        try:
            await answer(context)
        except Exception as error:
            if context.done():  # the caller has left, and a write failed
                return
            backend.metrics.count_error(status := status_of(error))
            details = error_body(error)["error"]["message"].encode(errors="replace")[:LONGEST_DETAILS]
            await context.abort(CODES.get(status, grpc.StatusCode.INTERNAL), details.decode(errors="ignore"))

    return handle
