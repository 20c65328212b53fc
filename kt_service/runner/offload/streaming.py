"""A prompt's routed experts: those that are not resident cross PCIe, while the sidecar may compute a share of them."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.kernels.experts import Work
from kt_service.runner.offload.copier import Copier
from kt_service.runner.offload.dispatch import GpuExperts
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.offload.stream import Event, Stream, upload

# From this many choices for each expert, so few go unchosen that waiting for the routing costs more than they do.
FETCH_AHEAD_CHOICES = 128
MIN_GROUPS = 4  # without another layer's copies to hide behind, a layer's computing overlaps its own


@dataclass
class Buffer:
    bank: Tensor
    slot_of: Tensor
    ready: Event  # it has been filled, or it is no longer read


class Staging:
    """Streams experts through two buffers on the GPU: one is filled while the other is computed on."""

    def __init__(self, stream: Stream, copier: Copier, slots: int) -> None:
        self._stream, self._copier, self._slots = stream, copier, slots
        tables = torch.empty(2, copier.layout.experts, dtype=torch.int32, device=stream.device)
        self.buffers = [Buffer(copier.new_bank(slots), table, stream.record_event()) for table in tables]
        self._free = deque(self.buffers)
        self._filled: deque[Buffer] = deque()
        self._wanted: deque[np.ndarray] = deque()
        self._layer = self.experts_moved = 0

    def fetch(self, layer: int, experts: np.ndarray, min_groups: int = 1) -> None:
        """Starts the copies that the next `run` needs, and forgets those of an abandoned prefill."""
        self._free.extend(self._filled)
        self._filled.clear()
        groups = np.array_split(np.sort(experts), max(min_groups, -(-len(experts) // self._slots)))
        self._layer, self._wanted = layer, deque(group for group in groups if len(group))
        self._fill()

    def run(self, work: Work) -> None:
        while self._filled:
            buffer = self._filled.popleft()
            self._stream.wait_event(buffer.ready)
            work.run(buffer.bank, buffer.slot_of)
            buffer.ready = self._stream.record_event()
            self._free.append(buffer)
            self._fill()

    def _fill(self) -> None:
        copier = self._copier
        while self._free and self._wanted:
            buffer, experts = self._free.popleft(), self._wanted.popleft()
            slots = np.arange(len(experts))
            slot_of = np.full(copier.layout.experts, -1)
            slot_of[experts] = slots
            copier.stream.wait_event(buffer.ready)
            # From the other stream, this small copy could wait behind a large one, and the computing with it.
            copier.stream.write(buffer.slot_of, slot_of)
            copier.copy(buffer.bank, self._layer * copier.layout.experts + experts, slots)
            buffer.ready = copier.stream.record_event()
            self._filled.append(buffer)
            self.experts_moved += len(experts)


@dataclass
class StreamedDispatch:
    """One step's routed experts, asked for layer by layer while the resident set stays as it is."""

    link: ExpertLink
    gpu: GpuExperts
    staging: Staging
    share: float  # of the chosen experts that are not resident; the sidecar takes the others
    padding: Tensor | None = None  # as in `Dispatch`, and so is the next
    slots: Tensor | None = None
    may_fetch_ahead: bool = True
    _fetched_ahead: bool = field(default=False, init=False)

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        if self.padding is not None:
            ids = ids | self.padding
        gpu, resident, rest = self.gpu, self.gpu.resident, self.gpu.note_prompt(layer, ids)
        work = gpu.grouped.start(x, gpu.without_others(layer, ids), weights, gpu.deltas(layer, self.slots))
        if resident:
            work.run(resident.bank, resident.own_slot_of[layer])
        if self.share == 1 and self.may_fetch_ahead and ids.numel() >= FETCH_AHEAD_CHOICES * gpu.experts:
            self._stream_all(layer, work)
        else:
            self._stream_chosen(layer, work, x, rest, weights)
        self._gpu_sums: Tensor | None = work.finish()

    def wait(self) -> Tensor:
        sums, self._gpu_sums = self._gpu_sums, None
        assert sums is not None
        return self.link.wait(sums) if self.share < 1 else sums

    def _stream_all(self, layer: int, work: Work) -> None:
        if not self._fetched_ahead:
            self.staging.fetch(layer, self.gpu.absent(layer))
        self.staging.run(work)
        self._fetched_ahead = layer + 1 < self.gpu.grouped.layout.layers
        if self._fetched_ahead:
            self.staging.fetch(layer + 1, self.gpu.absent(layer + 1))

    def _stream_chosen(self, layer: int, work: Work, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        gpu, chosen = self.gpu, ids.cpu().numpy()
        tokens_of = np.bincount(chosen[chosen >= 0], minlength=gpu.experts)
        # A copy takes as long for any expert, and the CPU longer for one with many tokens.
        streamed = np.argsort(-tokens_of, kind="stable")[: round(self.share * np.count_nonzero(tokens_of))]
        streamed = gpu.group.agree(streamed)  # or a near tie in one rank's routing could shift every share
        if self.share < 1:
            rest = np.where(np.isin(chosen, streamed), -1, chosen)
            self.link.submit(layer, x, upload(rest, torch.int32, x.device), weights, self.slots)
        self.staging.fetch(layer, gpu.group.share_of(np.sort(streamed)), MIN_GROUPS)
        self.staging.run(work)
