"""Streams experts through two buffers on the GPU: one is filled while the other is computed on."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.kernels.experts import Work
from kt_service.runner.offload.balance import Recent
from kt_service.runner.offload.copier import Copier
from kt_service.runner.offload.resident import ResidentExperts
from kt_service.runner.offload.stream import Event, Stream


@dataclass
class Buffer:
    bank: Tensor
    slot_of: Tensor
    ready: Event  # it has been filled, or it is no longer read


class Staging:
    def __init__(self, stream: Stream, copier: Copier, slots: int, memory: Tensor | None = None) -> None:
        """Each buffer has so many slots of `memory`, which need not keep its bytes from one prompt to the next."""
        self.stream, self.copier, self.slots = stream, copier, slots
        self._memory = copier.new_bank(2 * slots) if memory is None else memory
        banks = self._memory.split(slots)
        tables = torch.empty(2, copier.layout.experts, dtype=torch.int32, device=stream.device)
        self.buffers = [Buffer(*parts, stream.record_event()) for parts in zip(banks, tables, strict=True)]
        self._free = deque(self.buffers)
        self._filled: deque[Buffer] = deque()
        self._wanted: deque[tuple[np.ndarray, Recent]] = deque()
        self._copy_times = {is_pinned: Recent() for is_pinned in (False, True)}
        self._layer = self.experts_moved = 0

    def resize(self, slots: int) -> None:
        """Gives each buffer so many of the memory's first slots. Call it between prompts, with no work queued."""
        self.slots = slots
        for buffer, bank in zip(self.buffers, self._memory.split(slots), strict=False):
            buffer.bank = bank

    def copy_seconds(self, layer: int) -> float:
        """How long the copy of an expert has lately taken with the sidecar idle, in layers like this one."""
        return self._copy_times[self.copier.reaches(layer)].median()

    def begin(self, layer: int) -> None:
        """Turns to a layer, and forgets what was fetched and not run."""
        self._free.extend(self._filled)
        self._filled.clear()
        self._wanted.clear()
        self._layer = layer

    def fetch(self, experts: np.ndarray, min_groups: int = 1, times: Recent | None = None) -> None:
        """Adds these, in ascending order, to the experts of the next `run`, and starts as many copies as there is room
        for. With `times`, the copies are timed there, and not for `copy_seconds`.
        """
        count, times = len(experts), times or self._copy_times[self.copier.reaches(self._layer)]
        groups = min(count, max(min_groups, -(-count // self.slots)))
        self._wanted.extend((experts[i * count // groups : (i + 1) * count // groups], times) for i in range(groups))
        self._fill()

    def run(self, work: Work, resident: ResidentExperts | None = None) -> None:
        """Computes on the fetched experts, and offers them to the resident set."""
        while self._filled:
            buffer = self._filled.popleft()
            self.stream.wait_event(buffer.ready)
            work.run(buffer.bank, buffer.slot_of)
            if resident:
                resident.offer(self._layer, buffer.bank, buffer.slot_of)
            buffer.ready = self.stream.record_event()
            self._free.append(buffer)
            self._fill()

    def _fill(self) -> None:
        copier = self.copier
        while self._free and self._wanted:
            buffer, (experts, times) = self._free.popleft(), self._wanted.popleft()
            slots = np.arange(len(experts))
            slot_of = np.full(copier.layout.experts, -1, np.int32)
            slot_of[experts] = slots
            copier.stream.wait_event(buffer.ready)
            # From the other stream, this small copy could wait behind a large one, and the computing with it.
            copier.stream.write(buffer.slot_of, slot_of)
            start = copier.stream.record_time()
            copier.copy(buffer.bank, self._layer * copier.layout.experts + experts, slots)
            times.note_span(start, copier.stream.record_time(), len(experts))
            buffer.ready = copier.stream.record_event()
            self._filled.append(buffer)
            self.experts_moved += len(experts)
