"""Takes the scheduler's chunks through the runner: in steps that may overlap, or in a long prefill."""

import time
from collections.abc import Collection

from kt_service.common.records import EngineOutput
from kt_service.runner.core.updates import record
from kt_service.runner.scheduler.pace import PrefillPacer
from kt_service.runner.scheduler.scheduler import Scheduler
from kt_service.runner.scheduler.sequence import Chunk
from kt_service.runner.worker.inputs import stand_in
from kt_service.runner.worker.layerwise import LongPrefill
from kt_service.runner.worker.meter import Meter
from kt_service.runner.worker.outputs import Outputs
from kt_service.runner.worker.runner import Runner


class Stepper:
    def __init__(self, scheduler: Scheduler, runner: Runner, eos_token_ids: Collection[int], meter: Meter) -> None:
        self._meter = meter
        self._scheduler, self._runner, self._eos_token_ids = scheduler, runner, eos_token_ids
        self._under_way: Outputs | None = None
        self._prefill: LongPrefill | None = None
        self._pace = PrefillPacer()

    @property
    def is_busy(self) -> bool:
        return bool(self._under_way or self._prefill)

    def step(self) -> list[EngineOutput] | None:
        """None if there was nothing to compute."""
        runner = self._runner
        if self._prefill:
            self._meter.interrupt()
            return self._go_on_with(self._prefill)
        point = runner.executors.switch.point
        if point and (chunks := self._scheduler.hold_long_prefill(point, runner.plan.experts.prefill_tokens)):
            return self._begin_long_prefill(chunks)
        if not (chunks := self._scheduler.schedule()) and not self._under_way:
            return None
        updates = self._run(chunks, runner.overlaps)
        runner.poll()
        return updates

    def close(self) -> None:
        self._prefill = self._under_way = None

    def _run(self, chunks: list[Chunk], overlaps: bool) -> list[EngineOutput]:
        """The step before is recorded while this one's layers run."""
        before, self._under_way = self._under_way, None
        if not chunks:
            return self._collect(before)
        self._restore()
        head = self._runner.launch(chunks, before.sampled if before else None)
        updates = self._collect(before)
        outputs = self._runner.sample(chunks, head)
        _advance_over(chunks)
        if not overlaps:
            return updates + self._collect(outputs)
        self._under_way = outputs
        return updates

    def _begin_long_prefill(self, chunks: list[Chunk]) -> list[EngineOutput]:
        self._restore()
        updates, self._under_way = self._collect(self._under_way), None
        ended = self._ended(chunks)  # by an error in the step before
        self._discard(ended)
        if chunks := [chunk for chunk in chunks if chunk not in ended]:
            self._prefill, self._pace = self._runner.start_long_prefill(chunks), PrefillPacer()
        else:
            self._scheduler.end_long_prefill()
        return updates

    def _go_on_with(self, prefill: LongPrefill) -> list[EngineOutput]:
        start, outputs = time.perf_counter(), None
        ended = self._ended(prefill.chunks)
        if len(ended) == len(prefill.chunks):
            self._runner.abandon(prefill)
            self._discard(ended)
        elif ended:
            prefill.last_layer.synchronize()
            self._runner.drop_from(prefill, ended)
            self._discard(ended)
            return self._go_on_with(prefill)
        elif self._pace.decode_is_due and (decodes := self._scheduler.schedule()):
            prefill.last_layer.synchronize()
            resumed = time.perf_counter()
            updates = self._run(decodes, overlaps=False)
            self._pace.note_decode(resumed - start, time.perf_counter() - resumed)
            return updates
        elif outputs := self._runner.advance(prefill):
            _advance_over(prefill.chunks)
        else:
            self._pace.note_layer(time.perf_counter() - start)
            return []
        self._prefill = None
        self._scheduler.end_long_prefill()
        return self._collect(outputs)

    def _restore(self) -> None:
        if copies := self._scheduler.take_restores():
            self._runner.copy_pages(copies)

    def _collect(self, outputs: Outputs | None) -> list[EngineOutput]:
        if outputs is None:
            return []
        updates = []
        for chunk, result in zip(outputs.chunks, self._runner.collect(outputs), strict=True):
            if result.token is not None:
                chunk.sequence.token_ids[chunk.end] = result.token
            update = record(chunk, result, self._eos_token_ids) if self._scheduler.has(chunk.sequence) else None
            self._scheduler.settle(chunk, is_sound=not (update and update.finish_reason == "error"))
            if update:
                updates.append(update)
                if update.finish_reason:
                    self._scheduler.remove(update.id)
        self._meter.note(outputs.chunks)
        return updates

    def _ended(self, chunks: list[Chunk]) -> list[Chunk]:
        return [chunk for chunk in chunks if not self._scheduler.has(chunk.sequence)]

    def _discard(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._scheduler.settle(chunk, is_sound=False)


def _advance_over(chunks: list[Chunk]) -> None:
    place = 0
    for chunk in chunks:
        chunk.sequence.advance(chunk, stand_in(place))
        place += chunk.samples
