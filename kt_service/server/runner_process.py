"""The process that owns the step loop and serves it to the front end."""

import gc
import importlib
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from socket import socketpair
from typing import Any

import zmq

from kt_service.checkpoint.kept_model import KeptModel
from kt_service.config import Settings
from kt_service.server import wire
from kt_service.server.loop_service import LoopService
from kt_service.sidecar.address import listening_privately
from kt_service.supervisor.child import Child


class RunnerProcess(Child):
    """When ready, it answers at `address` and gives the fields of its RunnerInfo.

    Without a sidecar's address it is a spare: it imports torch, and then waits for `begin`.
    """

    def __init__(self, settings: Settings, kept: KeptModel, sidecar: str | None = None, is_first: bool = False) -> None:
        self._held = ExitStack()
        # Held beyond the runner's death, so that no other user can take the address while a link still calls it.
        self.address, listener = self._held.enter_context(listening_privately())
        arguments: dict[str, Any] = {"settings": asdict(settings), "model": kept.address}
        arguments |= {"is_first": is_first, "address": self.address, "listener": listener}
        if sidecar:
            super().__init__("runner", _serve, arguments | {"sidecar": sidecar}, [listener])
            return
        self._orders, theirs = socketpair()
        self._held.enter_context(self._orders)
        with theirs:
            super().__init__("runner", _stand_by, arguments | {"orders": theirs.fileno()}, [listener, theirs.fileno()])

    def begin(self, sidecar: str) -> None:
        with self._orders, suppress(OSError):  # its death is noticed like any runner's
            self._orders.sendall(os.fsencode(sidecar))

    def close(self) -> None:
        super().close()
        self._held.close()


def _stand_by(on_ready: Callable[[Any], None], orders: int, **arguments: Any) -> None:
    importlib.import_module("kt_service.loop")  # this leaves the GPU alone
    with os.fdopen(orders, "rb") as file:
        sidecar = os.fsdecode(file.read())
    _serve(on_ready, sidecar=sidecar, **arguments)


def _serve(
    on_ready: Callable[[Any], None],
    settings: dict[str, Any],
    model: str,
    address: str,
    listener: int,
    sidecar: str,
    is_first: bool,
) -> None:
    socket = zmq.Context().socket(zmq.PAIR)
    for option, value in (wire.SOCKET_OPTIONS | {zmq.IPC_FILTER_UID: os.geteuid(), zmq.USE_FD: listener}).items():
        socket.set(option, value)
    socket.bind(wire.endpoint(address))

    from kt_service.loop import StepLoop  # only the child needs torch

    chosen = Settings(**settings)
    if not is_first:  # that file may be gone by now, and the saved profile has newer counts
        chosen = replace(chosen, init_expert_location=None)
    loop = StepLoop(chosen, KeptModel.at(model), sidecar, loads_adapters=is_first)
    gc.freeze()  # or the full collections that a large adapter's header sets off stop every stream to walk torch
    on_ready(asdict(loop.info))
    # An idle loop would not notice that a rank has ended, so a signal interrupts its wait.
    group, this_thread = loop.runner.group, threading.get_ident()
    signal.signal(signal.SIGUSR1, lambda *_: group.check())
    group.failure.add_done_callback(lambda _: signal.pthread_kill(this_thread, signal.SIGUSR1))
    try:
        LoopService(loop, socket, chosen.max_queued_requests).run()
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
