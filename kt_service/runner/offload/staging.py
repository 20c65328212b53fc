"""Streams experts through two buffers on the GPU: one is filled while the other is computed on."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.kernels.experts import Work
from kt_service.runner.offload.copier import Copier
from kt_service.runner.offload.stream import Event, Stream


@dataclass
class Buffer:
    bank: Tensor
    slot_of: Tensor
    ready: Event  # it has been filled, or it is no longer read


class Staging:
    def __init__(self, queue: Stream, copier: Copier, slots: int) -> None:
        self._queue, self._copier, self._slots = queue, copier, slots
        tables = torch.empty(2, copier.layout.experts, dtype=torch.int32, device=queue.device)
        self.buffers = [Buffer(copier.new_bank(slots), table, queue.mark()) for table in tables]
        self._free = deque(self.buffers)
        self._filled: deque[Buffer] = deque()
        self._wanted: deque[np.ndarray] = deque()
        self._layer = self.experts_moved = 0

    def fetch(self, layer: int, experts: np.ndarray, least_groups: int = 1) -> None:
        """Starts the copies that the next `run` needs, and forgets those of an abandoned prefill."""
        self._free.extend(self._filled)
        self._filled.clear()
        groups = np.array_split(np.sort(experts), max(least_groups, -(-len(experts) // self._slots)))
        self._layer, self._wanted = layer, deque(group for group in groups if len(group))
        self._fill()

    def run(self, work: Work) -> None:
        while self._filled:
            buffer = self._filled.popleft()
            self._queue.follow(buffer.ready)
            work.run(buffer.bank, buffer.slot_of)
            buffer.ready = self._queue.mark()
            self._free.append(buffer)
            self._fill()

    def _fill(self) -> None:
        copier = self._copier
        while self._free and self._wanted:
            buffer, experts = self._free.popleft(), self._wanted.popleft()
            slots = np.arange(len(experts))
            slot_of = np.full(copier.layout.experts, -1)
            slot_of[experts] = slots
            copier.queue.follow(buffer.ready)
            # From the other queue, this small copy could wait behind a large one, and the computing with it.
            copier.queue.write(buffer.slot_of, slot_of)
            copier.copy(buffer.bank, self._layer * copier.layout.experts + experts, slots)
            buffer.ready = copier.queue.mark()
            self._filled.append(buffer)
            self.experts_moved += len(experts)
