"""Counts a layer's chosen experts, and divides them among the executors."""

import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NANOSECONDS, LAYER, CHOICES, MISSES, PULLED = range(LOG_FIELDS := 5)


class Pulls(NamedTuple):
    """How many of a layer's misses the GPU takes, and a log of the layers that have asked."""

    layer: int
    table: Tensor  # int32 [layers, 1 + experts], by the number of distinct experts that are missed
    log: Tensor  # int32 [1 + entries, LOG_FIELDS]. Its first word counts the entries, and the clock wraps around

    def note(self, choices: int, misses: int, pulled: int) -> None:
        log = self.log.numpy()
        if log[0, 0] + 1 < len(log):
            log[0, 0] += 1
            log[log[0, 0]] = np.array([time.perf_counter_ns(), self.layer, choices, misses, pulled]).astype(np.int32)


def count_choices(ids: Tensor, counts: Tensor) -> None:
    """Adds ids [layers, tokens, top_k] to counts [layers, experts]. Both are int32, and id -1 is no choice."""
    counts.scatter_add_(1, ids.flatten(1).clamp(min=0).long(), (ids >= 0).flatten(1).int())


def skip_resident(ids: Tensor, slot_of: Tensor, counts: Tensor) -> Tensor:
    """The ids, with -1 for experts with a bank slot. Adds every choice to `counts`. All are int32; id -1 stays."""
    count_choices(ids[None], counts[None])
    return torch.where(slot_of[ids.clamp(min=0)] >= 0, -1, ids)


def take_share(ids: Tensor, pulls: Pulls) -> tuple[Tensor, Tensor]:
    """Takes the table's number of the chosen experts, the lowest first.

    Gives the ids with -1 for those, and their `slot_of` in the arena.
    """
    chosen = ids[ids >= 0].unique()
    taken = chosen[: pulls.table[pulls.layer, len(chosen)]]
    pulls.note(ids.numel(), len(chosen), len(taken))
    slot_of = ids.new_full((pulls.table.shape[1] - 1,), -1)
    slot_of[taken] = taken
    return torch.where(torch.isin(ids, taken), -1, ids), slot_of
