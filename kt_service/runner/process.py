"""The process that owns the engine core and serves it to the front end."""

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
from kt_service.common.errors import ServiceError
from kt_service.common.memory_file import shared_path
from kt_service.common.processes.child import Child
from kt_service.common.processes.watched import EXIT_SECONDS
from kt_service.common.records import RunnerInfo
from kt_service.common.settings import Settings
from kt_service.runner import wire
from kt_service.runner.probes import Probe, answer_probes
from kt_service.runner.service import CoreService
from kt_service.sidecar.address import listening_privately


class RunnerProcess(Child):
    """The runner's process, which answers at `address` when it is ready.

    Without a sidecar's address it is a spare: it imports torch, and then waits for `begin`.
    """

    def __init__(self, settings: Settings, kept: KeptModel, sidecar: str | None = None, is_first: bool = False) -> None:
        self._held = ExitStack()
        # Held beyond the runner's death, so that no other user can take the address while a link still calls it.
        self.address, listener = self._held.enter_context(listening_privately())
        arguments: dict[str, Any] = {"settings": asdict(settings), "model": kept.address}
        arguments |= {"is_first": is_first, "address": self.address, "listener": listener}
        self._line, theirs = socketpair()  # for a spare's order to begin, and then for the watchdog's probes
        self._held.enter_context(self._line)
        with theirs:
            arguments |= {"line": theirs.fileno()} | ({"sidecar": sidecar} if sidecar else {})
            super().__init__("runner", _serve if sidecar else _stand_by, arguments, [listener, theirs.fileno()])

    def begin(self, sidecar: str) -> None:
        with suppress(OSError):  # its death is noticed like any runner's
            self._line.sendall(os.fsencode(sidecar))

    def wait_serving(self) -> tuple[RunnerInfo, Probe]:
        ready = self.wait_ready()
        try:
            mailbox = os.open(ready["mailbox"], os.O_RDONLY)
        except OSError as error:
            cause = self.failure(within=EXIT_SECONDS)
            raise cause or ServiceError(f"cannot open the runner's mailbox ({error.strerror})") from None
        self._held.callback(os.close, mailbox)
        return RunnerInfo(**ready["info"]), Probe(self._line, mailbox)

    def close(self) -> None:
        super().close()
        self._held.close()


def _stand_by(on_ready: Callable[[Any], None], line: int, **arguments: Any) -> None:
    importlib.import_module("kt_service.runner.core.engine_core")  # this leaves the GPU alone
    _serve(on_ready, sidecar=os.fsdecode(os.read(line, 4096)), line=line, **arguments)


def _serve(
    on_ready: Callable[[Any], None],
    settings: dict[str, Any],
    model: str,
    address: str,
    listener: int,
    sidecar: str,
    is_first: bool,
    line: int,
) -> None:
    socket = zmq.Context().socket(zmq.PAIR)
    for option, value in (wire.SOCKET_OPTIONS | {zmq.IPC_FILTER_UID: os.geteuid(), zmq.USE_FD: listener}).items():
        socket.set(option, value)
    socket.bind(wire.endpoint(address))

    from kt_service.runner.core.engine_core import start_core  # only the child needs torch

    chosen = Settings(**settings)
    if not is_first:  # that file may be gone by now, and the saved profile has newer counts
        chosen = replace(chosen, init_expert_location=None)
    core = start_core(chosen, KeptModel.at(model), sidecar, loads_adapters=is_first)
    gc.freeze()  # or the full collections that a large adapter's header sets off stop every stream to walk torch
    runner = core.runner
    threading.Thread(target=answer_probes, args=(line, runner.has_progressed), name="kt-probes", daemon=True).start()
    on_ready({"info": asdict(core.info), "mailbox": str(shared_path(runner.mailbox_fd))})
    # An idle core would not notice that a rank has ended, so a signal interrupts its wait.
    group, this_thread = runner.group, threading.get_ident()
    signal.signal(signal.SIGUSR1, lambda *_: group.check())
    group.failure.add_done_callback(lambda _: signal.pthread_kill(this_thread, signal.SIGUSR1))
    try:
        CoreService(core, group, socket).run()
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
