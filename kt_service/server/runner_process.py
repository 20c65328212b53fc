"""The process that owns the step loop and serves it to the front end."""

import gc
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import zmq

from kt_service.config import Settings
from kt_service.server import wire
from kt_service.server.loop_service import LoopService
from kt_service.supervisor.child import Child


def start_runner(
    settings: Settings, folder: Path, address: str, listener: int, sidecar: str, is_first: bool, stamp: str | None
) -> Child:
    """Returns at once. When ready, the child answers at `address` and gives the fields of its RunnerInfo."""
    arguments = {"settings": asdict(settings), "folder": str(folder), "address": address, "sidecar": sidecar}
    return Child("runner", _serve, arguments | {"listener": listener, "is_first": is_first, "stamp": stamp}, [listener])


def _serve(
    on_ready: Callable[[Any], None],
    settings: dict[str, Any],
    folder: str,
    address: str,
    listener: int,
    sidecar: str,
    is_first: bool,
    stamp: str | None = None,
) -> None:
    socket = zmq.Context().socket(zmq.PAIR)
    for option, value in (wire.SOCKET_OPTIONS | {zmq.IPC_FILTER_UID: os.geteuid(), zmq.USE_FD: listener}).items():
        socket.set(option, value)
    socket.bind(wire.endpoint(address))

    from kt_service.loop import StepLoop  # only the child needs torch

    chosen = Settings(**settings)
    loop = StepLoop(chosen, Path(folder), sidecar, loads_adapters=is_first, stamp=stamp)
    gc.freeze()  # or the full collections that a large adapter's header sets off stop every stream to walk torch
    on_ready(asdict(loop.info))
    LoopService(loop, socket, chosen.max_queued_requests).run()
