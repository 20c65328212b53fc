"""Keeps a runner and a sidecar up. The arena outlives both, and a runner outlives its sidecar."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NoReturn

from kt_service.checkpoint.kept_model import KeptModel
from kt_service.common.errors import ServiceError, StartError
from kt_service.common.processes.restart_policy import GaveUpError, RestartPolicy
from kt_service.common.processes.watched import EXIT_SECONDS, Watched
from kt_service.common.records import RunnerInfo
from kt_service.common.settings import Settings
from kt_service.runner.probes import Probe
from kt_service.runner.process import RunnerProcess
from kt_service.server.adapter_keeper import AdapterKeeper
from kt_service.server.concurrency import first_of
from kt_service.server.metrics import Metrics
from kt_service.server.runner_link import SHUTTING_DOWN, RunnerLink
from kt_service.sidecar.outline import keeps_spare
from kt_service.sidecar.process import Sidecar

RESTARTING = "the server is restarting, so try again when /health answers 200"

LOOK_SECONDS = 0.25


class Supervisor:
    """`on_up` is called whenever requests can be served, and `on_down` with the reason whenever they no longer can."""

    def __init__(
        self,
        settings: Settings,
        kept: KeptModel,
        sidecar: Sidecar,
        metrics: Metrics,
        watchdog_seconds: float,
        on_up: Callable[[RunnerInfo, RunnerLink], None],
        on_down: Callable[[str], None],
    ) -> None:
        self._settings, self._sidecar, self._metrics = settings, sidecar, metrics
        self._watchdog_seconds, self._on_up, self._on_down = watchdog_seconds, on_up, on_down
        self._adapters = AdapterKeeper(settings.adapters)
        self._new_runner = partial(RunnerProcess, settings, kept)
        self._restarts = RestartPolicy()
        self._link: RunnerLink | None = None
        self._spare: RunnerProcess | None = None
        self._keeps_spare = keeps_spare(kept.config)

    @property
    def pids(self) -> dict[str, int]:
        return {"runner": self._runner.pid, "sidecar": self._sidecar.pid}

    async def run(self) -> NoReturn:
        """Raises when restarting is of no use. Whatever ends it, open requests get an error."""
        try:
            while True:
                await self._run_one_runner()
                if self._sidecar.failure(within=0):
                    await self._restart_sidecar()
        finally:
            if self._spare:
                self._spare.close()

    async def _run_one_runner(self) -> None:
        self._runner, reason = self._next_runner(), SHUTTING_DOWN
        self._runner.guard(lambda: self._link is not None and self._link.owes_tokens())
        try:
            reason = await self._serve_until_failure()
        except Exception as error:
            reason = str(error)
            raise
        finally:
            self._on_down(reason)
            if self._link:
                self._link.close(reason)
            await asyncio.to_thread(self._runner.close)  # a GPU's memory takes a while to come free

    def _next_runner(self) -> RunnerProcess:
        if self._restarts.has_been_ready and self._spare and not self._spare.failure(within=0):
            runner, self._spare = self._spare, None
            runner.begin(self._sidecar.address)
        else:
            runner = self._new_runner(self._sidecar.address, not self._restarts.has_been_ready)
        if self._keeps_spare:  # now, so that its imports compete with no request
            if self._spare:
                self._spare.close()
            self._spare = self._new_runner()
        return runner

    async def _serve_until_failure(self) -> str:
        """Returns what to tell callers until the next runner is up."""
        try:
            return await self._serve()
        except GaveUpError:
            raise
        except (StartError, ServiceError) as error:
            # A runner that gives up may only have seen the sidecar go.
            cause = error if self._runner.was_killed else self._sidecar.failure(within=EXIT_SECONDS) or error
        return self._note_failure(cause)

    async def _serve(self) -> str:
        await first_of(_watch(self._sidecar), _news_from(self._runner))
        info, probe = self._runner.wait_serving()
        self._link = link = RunnerLink(self._runner.address, self._metrics, self._adapters)
        self._watchdog = partial(watch, link, probe, self._watchdog_seconds)
        await self._unless_one_dies(self._prepare(link))
        while True:
            self._restarts.note_ready()
            self._on_up(info, link)
            reason = self._note_failure(await self._loss_of_sidecar(link))
            self._on_down(reason)
            link.suspend(reason)
            if not await self._restart_sidecar() or self._settings.tp_size > 1:  # ranks may be out of step
                return reason
            await self._unless_one_dies(link.resume(self._sidecar.address))

    async def _prepare(self, link: RunnerLink) -> None:
        await link.start()
        await (link.restore_adapters() if self._restarts.has_been_ready else self._adapters.secure_first())

    async def _loss_of_sidecar(self, link: RunnerLink) -> Exception:
        """Waits until the sidecar is lost, and returns the cause. Raises if the runner fails first."""
        cause = await first_of(
            _watch(self._runner), _failure_of(self._sidecar), link.loss_of_sidecar(), self._watchdog()
        )
        return self._sidecar.failure(within=EXIT_SECONDS) or cause

    async def _restart_sidecar(self) -> bool:
        try:
            return await asyncio.to_thread(self._sidecar.restart)
        except (StartError, ServiceError) as error:
            raise GaveUpError(str(error)) from None

    def _note_failure(self, cause: Exception) -> str:
        if self._link and self._link.answers:
            self._restarts.note_answer()
            self._link.answers = 0
        self._restarts.note_failure(cause)
        return f"{cause}; {RESTARTING}"

    async def _unless_one_dies(self, work: Coroutine[Any, Any, None]) -> None:
        await first_of(_watch(self._sidecar), _watch(self._runner), self._watchdog(), work)


async def _watch(process: Watched) -> NoReturn:
    raise await _failure_of(process)


async def _failure_of(process: Watched) -> StartError | ServiceError:
    while not (failure := process.failure(within=0)):
        await _news_from(process)
    return failure


async def _news_from(process: Watched) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(process, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(process)


async def watch(link: RunnerLink, probe: Probe, patience: float) -> NoReturn:
    """The watchdog: counts `link.stalled_seconds`, and raises when they reach `patience`, unless that is 0.

    It looks only at a runner that has fallen silent, so ordinary steps cost it nothing.
    """
    while not 0 < patience <= link.stalled_seconds:
        await link.until_busy()
        await asyncio.sleep(LOOK_SECONDS)
        if (link.silence or 0) >= LOOK_SECONDS:
            # Looks are counted, not timed, so that a suspended machine or front end finds nothing amiss on waking.
            link.stalled_seconds = 0 if probe.has_progressed() else link.stalled_seconds + LOOK_SECONDS
    raise ServiceError(
        f"the runner has made no progress for {patience:g} seconds, the limit of --watchdog-timeout, "
        "as when a GPU kernel hangs"
    )
