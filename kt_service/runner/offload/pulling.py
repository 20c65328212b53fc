"""Lets the GPU compute a share of a small step's experts, reading them across PCIe while the sidecar reads the others.

That pays where the CPU's cores cannot use all of DRAM's rate. So the share is measured, and may be none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kt_service.runner.kernels.experts import GroupedExperts, Work
from kt_service.runner.offload.copier import Copier

TakeShare = Callable[[Tensor, int, float], tuple[Tensor, Tensor]]

MAX_CHOICES = 8  # for each expert, on average. With many more, an expert's rows take two tiles, and it crosses twice
TRIAL_BYTES = 2 << 30  # of experts in one trial: several times the largest L3 cache
MAX_TRIAL_LAYERS = 64
MIN_GAIN = 0.03  # less may be noise


@dataclass
class Pulling:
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


def trial_rows(grouped: GroupedExperts) -> list[tuple[int, Tensor, Tensor, Tensor]]:
    """Layers with one random row each, and its ids and weights."""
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
    """Adds one of a row's experts at a time, for as long as that is clearly faster."""
    best = seconds(0)
    for pulled in range(1, top_k):
        before, best = best, seconds(pulled / top_k)
        if best > (1 - MIN_GAIN) * before:
            return (pulled - 1) / top_k
    return (top_k - 1) / top_k
