"""Lets threads and interleaved streams share one step loop, with no thread of its own."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from kt_service.common.errors import QueueFullError, RequestError, ServiceError, SidecarLostError
from kt_service.common.processes.restart_policy import RestartPolicy
from kt_service.common.processes.watched import EXIT_SECONDS
from kt_service.common.records import EngineOutput, Request
from kt_service.runner.core.engine_core import EngineCore
from kt_service.sidecar.process import Sidecar
from kt_service.text.output.completion import Completion, CompletionBuilder


@dataclass
class Job:
    request: Request
    builder: CompletionBuilder
    inbox: deque[Completion | RequestError | ServiceError] = field(default_factory=deque)


@dataclass
class Errand:
    """Work that the loop does between its steps, such as loading an adapter."""

    begin: Callable[[EngineCore], Future[None]]
    outcome: Future[None] | None = None

    def is_done(self) -> bool:
        return self.outcome is not None and self.outcome.done()


class SharedCore:
    """Whoever waits for a piece runs the next step, for everybody.

    `submit` and `drop` only leave a note for that step. They take no lock, so they never wait, and the
    garbage collector may drop an abandoned stream in the middle of a step.

    A lost sidecar fails the requests that have begun, and the next step starts another.
    """

    def __init__(self, loop: EngineCore, sidecar: Sidecar) -> None:
        self._loop, self._sidecar, self._streak = loop, sidecar, RestartPolicy()
        self._arrivals: deque[Job] = deque()
        self._dropped: deque[Job] = deque()
        self._errands: deque[Errand] = deque()
        self._begun: list[Errand] = []
        self._running: dict[str, Job] = {}
        self._step_ended = threading.Condition()
        self._stepping_thread: int | None = None
        self._failure: str | None = None

    def submit(self, job: Job) -> None:
        self._arrivals.append(job)

    def drop(self, job: Job) -> None:
        self._dropped.append(job)

    def pieces(self, job: Job) -> Iterator[Completion]:
        while True:
            self._step_until(lambda: bool(job.inbox))
            piece = job.inbox.popleft()
            if isinstance(piece, Exception):
                raise piece
            yield piece
            if piece.finish_reason:
                return

    def carry_out(self, begin: Callable[[EngineCore], Future[None]]) -> None:
        self._errands.append(errand := Errand(begin))
        self._step_until(errand.is_done)
        assert errand.outcome
        errand.outcome.result()

    def close(self) -> None:
        self._failure = "this LLM is closed; make a new one"
        with self._step_ended:  # a signal handler may close us from inside our own step
            self._step_ended.wait_for(lambda: self._stepping_thread in (None, threading.get_ident()))
        self._loop.close()
        del self._loop  # frees the weights, however long the caller keeps the LLM

    def _step_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            with _interrupt_deferred():
                self._step_or_wait(is_done)

    def _step_or_wait(self, is_done: Callable[[], bool]) -> None:
        with self._step_ended:
            if is_done():
                return
            if self._failure:
                raise ServiceError(self._failure)
            if self._stepping_thread is not None:
                self._step_ended.wait()
                return
            self._stepping_thread = threading.get_ident()
        try:
            if self._loop.experts.is_lost:
                self._replace_sidecar()
            try:
                self._step()
            except SidecarLostError:
                self._fail_running()
        except BaseException as error:
            broken = f"a step was cut short by {error!r}; make a new LLM"
            self._failure = str(error) if isinstance(error, ServiceError) else broken
            raise
        finally:
            with self._step_ended:
                self._stepping_thread = None
                self._step_ended.notify_all()

    def _step(self) -> None:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]  # first, so that each has arrived
        while self._arrivals:
            self._add(self._arrivals.popleft())
        for job in dropped:
            self._end(job.request.id)
        while self._errands:
            self._begun.append(errand := self._errands.popleft())
            errand.outcome = errand.begin(self._loop)
        if not self._loop.idle:
            for update in self._loop.step():
                self._deliver(update)
        self._begun = [errand for errand in self._begun if not errand.is_done()]
        while not (self._running or self._begun or self._loop.idle):  # nobody would come for a step begun ahead
            self._loop.step()

    def _fail_running(self) -> Exception:
        """Returns the cause."""
        cause = self._sidecar.failure(within=EXIT_SECONDS) or ServiceError("the sidecar has stopped answering")
        self._loop.drop_requests()
        while self._running:
            self._running.popitem()[1].inbox.append(ServiceError(str(cause)))
        return cause

    def _replace_sidecar(self) -> None:
        while True:
            cause = self._fail_running()
            if not self._loop.runner.group.is_alone:  # the ranks may be out of step
                raise ServiceError(f"{cause}; make a new LLM")
            self._streak.note_failure(cause)
            if not self._sidecar.restart():
                raise cause
            try:
                self._loop.reattach(self._sidecar.address)
            except ServiceError:
                if not self._sidecar.failure(within=EXIT_SECONDS):
                    raise
            else:
                return self._streak.note_ready()

    def _add(self, job: Job) -> None:
        try:
            self._loop.add(job.request)
        except (RequestError, QueueFullError) as error:
            job.inbox.append(error)
        else:
            self._running[job.request.id] = job

    def _deliver(self, update: EngineOutput) -> None:
        job = self._running[update.id]
        try:
            piece = job.builder.add(update)
        except (RequestError, ServiceError) as error:
            job.inbox.append(error)
            self._end(update.id)
        else:
            job.inbox.append(piece)
            if piece.finish_reason:
                self._streak.note_answer()
                self._end(update.id)

    def _end(self, request_id: str) -> None:
        if self._running.pop(request_id, None):
            self._loop.abort(request_id)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, so that no step is left half done. A second one acts at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupted = False

    def note(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if interrupted:
        handler(signal.SIGINT, None)
