"""Runs the servers and the model side by side, until a signal or a failure ends them all."""

import asyncio
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kt_service.config import ServerSettings, Settings
from kt_service.errors import StartError
from kt_service.server.app import create_app
from kt_service.server.backend import Backend
from kt_service.server.model import Model
from kt_service.server.responses import error_response
from kt_service.server.runner_link import SHUTTING_DOWN, UnavailableError
from kt_service.server.tasks import first_of
from kt_service.server.workers import SWITCH_SECONDS

FAREWELL_SECONDS = 2  # for open requests to be sent their errors
# Longer than clients and routers keep an idle connection, or a request could be sent on one just as we close it.
KEEP_ALIVE_SECONDS = 120
OPEN_FILES = 65536  # a connection takes one, and the usual limit of 1024 is less than the queue holds


async def serve(
    settings: Settings, server_settings: ServerSettings, listener: socket.socket, on_ready: Callable[[Model], None]
) -> None:
    """Raises StartError or ServiceError if the model cannot be served.

    Returns after SIGINT or SIGTERM once the open requests are answered, or at a second signal.
    """
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    sys.setswitchinterval(SWITCH_SECONDS)
    _allow_many_connections()
    backend = Backend(settings, server_settings)
    host = listener.getsockname()[0]
    http = _HttpServer(create_app(backend, host), server_settings.log_level)
    serving = asyncio.create_task(http.serve([listener]))
    try:
        async with _serving_grpc(backend, host):
            await first_of(_stop(signals, backend), backend.run(on_ready))
    finally:
        http.finished.set()
        await serving


@asynccontextmanager
async def _serving_grpc(backend: Backend, host: str) -> AsyncIterator[None]:
    if (port := backend.server_settings.grpc_port) is None:
        yield
        return
    try:
        from kt_service.server.grpc_api import listen
    except ImportError as error:
        raise StartError(f"--grpc-port needs an extra: {error}; run pip install '.[grpc]' in the clone") from None
    server, address = await listen(backend, host, port)
    print(f"Listening for gRPC at {address}", flush=True)
    try:
        yield
    finally:
        await server.stop(FAREWELL_SECONDS)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


async def _stop(signals: asyncio.Queue[int], backend: Backend) -> None:
    await signals.get()
    with suppress(OSError):  # Ctrl-C may have ended the reader of our output
        print("Stopping when the open requests are answered; a second signal stops now", file=sys.stderr, flush=True)
    await first_of(signals.get(), backend.drain())


def _with_farewell(app: ASGIApp) -> ASGIApp:
    """In the end uvicorn cancels what is left, such as a slow upload, and would answer with a 500 and a traceback."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await app(scope, receive, noting)
        except asyncio.CancelledError:
            if not has_begun:
                await error_response(UnavailableError(SHUTTING_DOWN))(scope, receive, send)

    return answer


class _HttpServer(uvicorn.Server):
    """Leaves signals to us, and sleeps where uvicorn would wake ten times a second."""

    def __init__(self, app: ASGIApp, log_level: str) -> None:
        config = uvicorn.Config(
            _with_farewell(app),
            lifespan="off",
            ws="none",
            log_level=log_level,
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FAREWELL_SECONDS,
        )
        super().__init__(config)
        self.finished = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self.finished.wait()
