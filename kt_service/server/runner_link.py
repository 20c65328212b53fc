"""The front end's side of the socket to the runner: sends jobs and questions, and hands out what comes back."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NoReturn

import zmq

from kt_service.errors import ServiceError
from kt_service.records import Update
from kt_service.scheduler import LoopStats
from kt_service.server import wire
from kt_service.server.job import Job, Track
from kt_service.server.metrics import Metrics

SHUTTING_DOWN = "the server is shutting down"
DELIVERY_SECONDS = 30  # at a shutdown, for callers to read answers that are complete


class UnavailableError(ServiceError):
    """The service as a whole, not one request, is starting, stopping or broken."""


class RunnerLink:
    """`stats` and `adapters` are as the runner last reported them, so reading them never waits."""

    def __init__(self, address: str, metrics: Metrics) -> None:
        self.adapters: dict[str, str] = {}  # folders by name; replaced whole, since workers read it
        self.has_had_adapters = False
        self.unconfirmed: set[Job] = set()  # sent, and not yet in `stats`
        self._metrics = metrics
        self._tracks: dict[str, Track] = {}  # the requests that the runner works on
        self._early_aborts: dict[object, set[str]] = {}  # for each call that is being admitted
        self._open_jobs = 0  # including those whose answers are still being sent
        self._tickets = itertools.count()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._runner_is_idle = True
        self._owed_since: float | None = None
        self._changed = asyncio.Event()
        self._closed_because: str | None = None
        self._has_reported = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        # Not zmq.asyncio's, whose futures cost more than the work on a token.
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        for option, value in wire.SOCKET_OPTIONS.items():
            self._socket.set(option, value)
        self._socket.connect(wire.endpoint(address))

    @property
    def stats(self) -> LoopStats:
        return self._metrics.stats

    @property
    def silence(self) -> float | None:
        """The seconds for which the runner has had work and said nothing. None if it has no work."""
        return None if self._owed_since is None else time.monotonic() - self._owed_since

    def require_open(self) -> None:
        if self._closed_because:
            raise UnavailableError(self._closed_because)

    @contextmanager
    def noting_aborts(self) -> Iterator[set[str]]:
        """Gathers their prefixes for `submit`, while a call's own ids are not known yet."""
        self._early_aborts[key := object()] = set()
        try:
            yield self._early_aborts[key]
        finally:
            del self._early_aborts[key]

    @asynccontextmanager
    async def submit(self, job: Job, aborted: Iterable[str] = ()) -> AsyncIterator[None]:
        """Enters once the runner has accepted all of the job, and aborts what is unfinished on leaving."""
        self.require_open()
        self._tracks.update((track.request.id, track) for track in job.tracks)
        self._open_jobs += 1
        try:
            await self._confirm(job)
            self._abort_among(job.tracks, tuple(aborted))
            yield
        finally:
            for track in job.tracks:
                if track.request.id in self._tracks:
                    self._metrics.count_end(track, "abort")
            self._stop(job.tracks)
            job.tracks.clear()  # breaks the cycle, so that a large prompt is freed now
            self._open_jobs -= 1
            self._changed.set()

    def abort(self, prefix: str) -> None:
        """Ends the requests whose ids, as their callers know them, begin so. Each caller keeps what it has."""
        for prefixes in self._early_aborts.values():
            prefixes.add(prefix)
        self._abort_among(list(self._tracks.values()), (prefix,))

    async def flush_cache(self) -> bool:
        return await self._ask(wire.FLUSH)

    async def routing(self) -> dict[str, Any]:
        return await self._ask(wire.ROUTING)

    async def load_adapter(self, name: str, folder: str) -> None:
        """Like unloading, this runs to its end in the runner even if the caller stops waiting."""
        await self._ask(wire.LOAD, name, folder)

    async def unload_adapter(self, name: str) -> None:
        await self._ask(wire.UNLOAD, name)

    async def start(self) -> None:
        """Listens from now on. Returns at the first report, which names the adapters."""
        self._loop.add_reader(self._socket.fileno(), self._hear)
        self._hear()
        await self._has_reported.wait()

    async def watch(self, patience: float) -> NoReturn:
        """Raises when the runner has been silent for too long. Sleeps while it has no work."""
        while (silence := self.silence) is None or silence < patience:
            await (self._next_change() if silence is None else asyncio.sleep(patience - silence))
        raise ServiceError(f"the runner has ended no step for {patience:g} seconds, the limit of --watchdog-timeout")

    async def drain(self) -> None:
        """Refuses new work, and returns when the rest is done and delivered."""
        self._closed_because = SHUTTING_DOWN
        while self._tracks or self._questions:
            await self._next_change()
        with suppress(TimeoutError):
            async with asyncio.timeout(DELIVERY_SECONDS):
                while self._open_jobs:
                    await self._next_change()

    def close(self, reason: str) -> None:
        """Fails everything that is open."""
        self._closed_because = reason
        while self._tracks:
            self._tracks.popitem()[1].job.fail(UnavailableError(reason))
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(UnavailableError(reason))
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _confirm(self, job: Job) -> None:
        self.unconfirmed.add(job)
        try:
            await self._ask(wire.ADD, job.packed)
        except Exception:  # a refusal leaves nothing to abort
            for track in job.tracks:
                self._tracks.pop(track.request.id, None)
            raise
        finally:
            self.unconfirmed.remove(job)
            job.packed = []

    async def _ask(self, kind: str, *arguments: Any) -> Any:
        self.require_open()
        ticket = next(self._tickets)
        answer = self._questions[ticket] = self._loop.create_future()
        try:
            self._send(kind, [ticket, *arguments])
            return await answer
        finally:
            self._questions.pop(ticket, None)
            self._changed.set()

    def _send(self, kind: str, payload: Any) -> None:
        self._socket.send(wire.pack(kind, payload))
        self._loop.call_soon(self._hear)  # a send may use up the descriptor's signal
        if self._owed_since is None:
            self._owed_since = time.monotonic()
            self._changed.set()

    def _hear(self) -> None:
        """Takes one frame, so that callers are served between frames. The descriptor signals only the first."""
        if self._socket.closed or not wire.has_mail(self._socket):
            return
        frame = self._socket.recv()
        if wire.has_mail(self._socket):
            self._loop.call_soon(self._hear)
        kind, payload = wire.unpack(frame)
        if kind == wire.UPDATES:
            for fields in payload:
                self._take_update(Update(**fields))
        elif kind == wire.REPORT:
            self._take_report(**payload)
        elif track := self._tracks.get(payload[0]):
            track.early_scores += wire.unpack_scores(payload[1])
        has_work = self._tracks or self._questions or not self._runner_is_idle
        self._owed_since = time.monotonic() if has_work else None

    def _take_report(self, stats: dict[str, Any], adapters: dict[str, str], idle: bool, replies: list[Any]) -> None:
        self._metrics.stats = LoopStats(**stats)
        self._has_reported.set()
        self.has_had_adapters |= bool(adapters)
        self.adapters, self._runner_is_idle = adapters, idle
        for ticket, result, error in replies:
            if (answer := self._questions.pop(ticket, None)) and not answer.done():
                if error:
                    answer.set_exception(wire.unpack_error(error))
                else:
                    answer.set_result(result)

    def _take_update(self, update: Update) -> None:
        if not (track := self._tracks.get(update.id)):  # an abort may cross updates on their way here
            return
        try:
            piece = track.add(update)
        except Exception as error:  # whatever it is, it concerns one call
            track.job.fail(error)
            self._metrics.count_end(track, "error")
            self._stop([track])
            return
        self._metrics.count_piece(track, piece)
        if piece.finish_reason:
            self._metrics.count_end(track, piece.finish_reason)
            self._stop([track])

    def _abort_among(self, tracks: Iterable[Track], prefixes: tuple[str, ...]) -> None:
        for track in tracks:
            if track.callers_id.startswith(prefixes):
                self._take_update(Update(track.request.id, finish_reason="abort"))

    def _stop(self, tracks: Iterable[Track]) -> None:
        if ids := [track.request.id for track in tracks if self._tracks.pop(track.request.id, None)]:
            self._send(wire.ABORT, ids)
            self._changed.set()
