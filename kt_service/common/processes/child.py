"""The parent's handle on one child process. The child's side is in `entry.py`."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kt_service.common.errors import ServiceError, StartError, limit_advice
from kt_service.common.processes.parent_death import tie
from kt_service.common.processes.stalls import await_stall
from kt_service.common.processes.watched import Watched


class KilledAtStartError(StartError):
    """A child was killed while it started. Unlike its own refusal, that may not happen again."""


class KilledError(ServiceError):
    """A child was killed after it had become ready."""


class Child(Watched):
    """Runs `main(on_ready, **arguments)` in a fresh interpreter that cannot outlive this process.

    `arguments`, and the value that the child passes to `on_ready`, travel as JSON.
    """

    def __init__(
        self, name: str, main: Callable[..., None], arguments: dict[str, Any], pass_fds: Sequence[int] = ()
    ) -> None:
        self.name = name
        self._heard: dict[str, Any] = {}
        self._stall: str | None = None
        self._ended = threading.Event()
        death_pipe, death_pipe_writer = os.pipe()
        reports, report_writer = os.pipe()
        self._death_pipe = os.fdopen(death_pipe_writer, "wb", buffering=0)
        self._reports = os.fdopen(reports, "rb", buffering=0)
        _children.add(self)
        job = {
            "module": main.__module__,
            "function": main.__name__,
            "arguments": arguments,
            "death_pipe": death_pipe,
            "reports": report_writer,
        }
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kt_service.common.processes.entry", name, json.dumps(job)],
                env=os.environ | {"PYTHONPATH": _import_path()},
                stdin=subprocess.DEVNULL,
                pass_fds=(death_pipe, report_writer, *pass_fds),
                start_new_session=True,  # Ctrl-C is for the parent, which decides what to stop
            )
            tie(death_pipe, self.pid)
        finally:
            os.close(death_pipe)
            os.close(report_writer)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def was_killed(self) -> bool:
        return "error" not in self._heard and (self._process.returncode or 0) < 0

    def guard(self, owes_answer: Callable[[], bool] = lambda: False) -> None:
        """From now on, a child that stalls is killed, so that whoever waits for it sees a death."""

        def kill_at_a_stall() -> None:
            if stall := await_stall(self.pid, owes_answer, self._ended):
                self._stall = f"stopped answering: {stall}"
                self._process.kill()

        threading.Thread(target=kill_at_a_stall, name="kt-guard", daemon=True).start()

    def fileno(self) -> int:
        """This descriptor becomes readable when the child is ready, and again when it ends."""
        return self._reports.fileno()

    def wait_ready(self) -> Any:
        """Returns what the child passed to `on_ready`, or raises StartError with the reason why it never will."""
        if not self._heard:
            self._hear()
        if "ready" not in self._heard:
            raise self.wait_failure()
        return self._heard["ready"]

    @property
    def announcement(self) -> Any:
        """What the child passed to `on_ready`, if that has been heard."""
        return self._heard.get("ready")

    def wait_failure(self) -> StartError | ServiceError:
        """Waits for the child to end and says why it did."""
        while self._hear():
            pass
        status = self._process.wait()
        self._ended.set()
        ending = self._stall or _describe_exit(status)
        if "ready" in self._heard:
            error = KilledError if self.was_killed else ServiceError
            return error(self._heard.get("error", f"the {self.name} {ending}"))
        if "error" not in self._heard and status != -signal.SIGKILL and (advice := limit_advice()):
            return StartError(f"while starting, the {self.name} {ending}, probably because {advice}")
        kind = KilledAtStartError if self.was_killed else StartError
        return kind(self._heard.get("error", f"while starting, the {self.name} {ending}"))

    def failure(self, within: float) -> StartError | ServiceError | None:
        if self._death_pipe.closed:
            return None
        news = select.poll()
        news.register(self._reports)
        while news.poll(within * 1000) and not self._death_pipe.closed:
            if not self._hear():
                return self.wait_failure()
        return None

    def close(self) -> None:
        # A child owns nothing that outlives it, so there is no gentler stop to wait for.
        self._ended.set()
        self._death_pipe.close()
        self._process.kill()
        self._process.wait()
        self._reports.close()

    def _hear(self) -> bool:
        line = self._reports.readline()
        if not line.endswith(b"\n"):
            return False
        self._heard |= json.loads(line)
        return True


def _import_path() -> str:
    """Makes the child import what this process did, whatever its current directory holds."""
    folders = [folder for folder in sys.path if os.path.isabs(folder)]
    package_home = str(Path(__file__).parents[3])
    return os.pathsep.join(folders if package_home in folders else [package_home, *folders])


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL; if nobody sent it, the machine ran out of memory"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _close_death_pipes() -> None:
    """A fork of this process, such as a data loader's worker, must not keep our children alive."""
    for child in _children:
        child._death_pipe.close()


_children: weakref.WeakSet[Child] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_death_pipes)
