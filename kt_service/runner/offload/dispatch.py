"""Sends each chosen expert to one executor: the resident bank, the sidecar, or the GPU across PCIe."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.experts import Deltas, GroupedExperts, Work
from kt_service.runner.offload.copier import Copier
from kt_service.runner.offload.factors import GpuAdapters
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.offload.resident import ResidentExperts

TakeShare = Callable[[Tensor, int, float], tuple[Tensor, Tensor]]

MAX_CHOICES = 8  # for each expert, on average. With many more, an expert needs two tiles, and crosses twice
TRIAL_BYTES = 2 << 30  # of experts in one trial: several times the largest L3 cache
MAX_TRIAL_LAYERS = 64
MIN_GAIN = 0.03  # less may be noise
SkipResident = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Pulling:
    """Lets the GPU compute a share of a small step's experts across PCIe, while the sidecar computes the others.

    That pays where the CPU's cores cannot use all of DRAM's rate. So the share is measured, and may be none.
    """

    copier: Copier
    take_share: TakeShare
    share: float = 0.0

    def suits(self, ids: Tensor) -> bool:
        return self.share > 0 and ids.numel() <= MAX_CHOICES * self.copier.layout.experts

    def split(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The ids that are left for the sidecar, and what `run` needs."""
        return self.take_share(ids, self.copier.layout.experts, self.share)

    def run(self, work: Work, layer: int, slot_of: Tensor) -> None:
        work.run_in_arena(self.copier.layer_in_place(layer), slot_of)


def trial_inputs(grouped: GroupedExperts) -> list[tuple[int, Tensor, Tensor, Tensor]]:
    """Gives layers with one random token each, and its ids and weights."""
    layout, generator = grouped.layout, torch.Generator(grouped.device).manual_seed(0)
    count = min(MAX_TRIAL_LAYERS, math.ceil(TRIAL_BYTES / (grouped.top_k * layout.expert_bytes)))
    x, scores = (
        torch.randn(count, 1, width, device=grouped.device, generator=generator)
        for width in (layout.hidden, layout.experts)
    )
    weights, ids = scores.topk(grouped.top_k)
    layers = [number % layout.layers for number in range(count)]
    return list(zip(layers, x.bfloat16(), ids.int(), weights, strict=True))


def best_share(seconds: Callable[[float], float], top_k: int) -> float:
    """Adds one of a token's experts at a time, for as long as that is clearly faster."""
    best = seconds(0)
    for pulled in range(1, top_k):
        before, best = best, seconds(pulled / top_k)
        if best > (1 - MIN_GAIN) * before:
            return (pulled - 1) / top_k
    return (top_k - 1) / top_k


@dataclass
class GpuExperts:
    grouped: GroupedExperts
    skip_resident: SkipResident
    resident: ResidentExperts | None
    factors: GpuAdapters | None = None
    group: Group = field(default_factory=Group)
    pulling: Pulling | None = None

    def __post_init__(self) -> None:
        self._uncounted = torch.zeros(self.experts, dtype=torch.int32, device=self.grouped.device)

    @property
    def experts(self) -> int:
        return self.grouped.layout.experts

    def absent(self, layer: int) -> np.ndarray:
        """The experts that are resident on no rank."""
        return self.resident.absent(layer) if self.resident else np.arange(self.experts)

    def note_prompt(self, layer: int, ids: Tensor) -> Tensor:
        """Counts a streamed layer's choices, and gives the ids with -1 for the resident experts of all ranks."""
        resident = self.resident
        return self.skip_resident(ids, resident.slot_of[layer], resident.counts[layer]) if resident else ids

    def without_others(self, layer: int, ids: Tensor) -> Tensor:
        """Gives the ids with -1 for the experts that are resident on another rank."""
        if not self.resident or self.resident.other_slot_of is None:
            return ids
        return self.skip_resident(ids, self.resident.other_slot_of[layer], self._uncounted)

    def deltas(self, layer: int, slots: Tensor | None) -> Deltas | None:
        if slots is None:
            return None
        assert self.factors, "the GPU's executors were set up without adapter slots"
        return Deltas(slots, self.factors.table[layer])


@dataclass
class Dispatch:
    """One step's routed experts. They are asked for layer by layer, while the resident set stays as it is.
    With several ranks, each gives the sum over its own experts, and the leader adds the sidecar's.

    It reads nothing on the host, so a graph can hold it.
    """

    link: ExpertLink
    gpu: GpuExperts | None = None
    padding: Tensor | None = None  # int32 [tokens, 1]: -1 for a padding token, else 0
    slots: Tensor | None = None  # int32 [tokens]: each token's LoRA slot, or 0

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        if self.padding is not None:
            ids = ids | self.padding
        self._gpu_sums: Tensor | None = None
        self._posted = False
        gpu = self.gpu
        pulling = gpu.pulling if gpu and gpu.pulling and gpu.pulling.suits(ids) else None
        if gpu is None or not (gpu.resident or pulling):
            return self._post(layer, x, ids, weights)

        resident, rest = gpu.resident, ids
        if resident:
            rest = gpu.skip_resident(ids, resident.slot_of[layer], resident.counts[layer])
        if pulling:
            rest, pulled = pulling.split(rest)
        if not (resident and resident.is_whole):
            self._post(layer, x, rest, weights)
        work = gpu.grouped.start(x, gpu.without_others(layer, ids), weights, gpu.deltas(layer, self.slots))
        if resident:
            work.run(resident.bank, resident.own_slot_of[layer])
        if pulling:
            pulling.run(work, layer, pulled)
        self._gpu_sums = work.finish()

    def wait(self) -> Tensor:
        sums, self._gpu_sums = self._gpu_sums, None
        if sums is None:
            return self.link.wait()
        return self.link.wait(sums) if self._posted else sums

    def _post(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self.link.submit(layer, x, ids, weights, self.slots)
        self._posted = True
