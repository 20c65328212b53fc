"""Divides the bank's bytes among experts of different sizes. It holds no tensors.

Layers whose experts have one size form a class. Each class sees the whole bank as slots of its own size, and owns one
run of them. The runs lie end to end, so memory passes between classes while every address stays as it is.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from kt_service._engine import Layout
from kt_service.runner.offload.popularity import ranking


def expert_bytes_of(layout: Layout) -> tuple[int, ...]:
    """The bytes of one expert, for each layer."""
    return tuple(layout.layer(layer).expert_bytes for layer in range(layout.layers))


class SizeClasses:
    """A division is the number of slots that each class has on each rank."""

    def __init__(self, expert_bytes: Sequence[int], experts: int, ranks: int = 1) -> None:
        self._experts, self._ranks, layers = experts, ranks, Counter(expert_bytes)
        # When the bank changes its size, a run shifts by what those before it gain or lose. So the longest is last.
        self.sizes = sorted(layers, key=lambda size: size * layers[size])
        self.class_of = np.array([self.sizes.index(size) for size in expert_bytes])  # for each layer
        self.layers = [np.flatnonzero(self.class_of == number) for number in range(len(self.sizes))]
        self.all_slots = -(-len(expert_bytes) * experts // ranks)  # with which each rank has its share of them all

    def runs(self, division: Sequence[int]) -> list[range]:
        """Each class's slots in a rank's bank."""
        runs, end = [], 0
        for size, count in zip(self.sizes, division, strict=True):
            runs.append(run := range(first := -(-end // size), first + count) if count else range(0))
            end = max(end, run.stop * size)
        return runs

    def max_slots(self, size: int) -> int:
        """The most slots that a class sees in all ranks' banks of that size."""
        return size // min(self.sizes) * self._ranks

    def bank_bytes(self, slots: int) -> int:
        """What a rank needs for so many experts, if they come from the layers in turn."""
        taken, layers = slots * self._ranks, len(self.class_of)
        each = (taken // layers + (np.arange(layers) < taken % layers)).clip(max=self._experts)
        return self._bytes(self._division(self.class_of, each))

    def slots_in(self, size: int) -> int:
        """The inverse of `bank_bytes`."""
        return most(self.all_slots, size, self.bank_bytes)

    def divide(self, scores: np.ndarray, size: int, min_slots: int = 0) -> list[int]:
        """Makes room for the best experts that fit in a bank of that size. `scores` is [layers, experts].

        A hit saves as many bytes of reading as its expert takes, so size is no reason to prefer one. As far as there
        is room, each class gets `min_slots` whatever its scores.
        """
        if len(self.sizes) == 1:
            return [min(size // self.sizes[0], self.all_slots)]
        classes = self.class_of[ranking(scores) // self._experts]

        def division(count: int) -> list[int]:
            return [max(slots, min(min_slots, count // len(self.sizes))) for slots in self._division(classes[:count])]

        return division(most(len(classes), size, lambda count: self._bytes(division(count))))

    def hit_share(self, scores: np.ndarray, division: Sequence[int]) -> float:
        """Of the bytes that routing by these scores reads, the share that the best experts in those slots supply."""
        hit = read = 0.0
        for size, layers, count in zip(self.sizes, self.layers, division, strict=True):
            own = np.sort(scores[layers], None)[::-1]
            hit, read = hit + size * own[: count * self._ranks].sum(), read + size * own.sum()
        return float(hit / read) if read else 0.0

    def _division(self, classes: np.ndarray, counts: np.ndarray | None = None) -> list[int]:
        return [-(-int(count) // self._ranks) for count in np.bincount(classes, counts, len(self.sizes))]

    def _bytes(self, division: Sequence[int]) -> int:
        return max(run.stop * size for run, size in zip(self.runs(division), self.sizes, strict=True))


def moves_between(before: list[range], after: list[range], worth: np.ndarray, ranks: int) -> list[np.ndarray]:
    """For each class, pairs of a slot that it loses and one that it has, with which each rank keeps its best experts.

    Slots are numbered through the ranks in turn, and an empty one's worth is negative. As in memmove, the classes come
    in an order in which none enters bytes that another has yet to leave.
    """

    def pairs(old: range, new: range, rank: int) -> np.ndarray:
        own, room = (np.arange(run.start + rank, run.stop, ranks) for run in (old, new))
        kept = own[np.argsort(-worth[own], kind="stable")[: len(room)]]
        kept = kept[worth[kept] >= 0]
        sources = kept[(kept < new.start) | (kept >= new.stop)]
        return np.stack([sources, room[~np.isin(room, kept)][: len(sources)]], 1)

    changes = list(zip(before, after, strict=True))
    falling = [(old, new) for old, new in changes if new.stop < old.stop]
    rising = [(old, new) for old, new in changes if new.stop >= old.stop]
    return [np.concatenate([pairs(*change, rank) for rank in range(ranks)]) for change in falling + rising[::-1]]


def most(limit: int, size: float, bytes_of: Callable[[int], int]) -> int:
    """The largest count up to the limit that fits in the size; 0 if none does."""
    return bisect_right(range(1, limit + 1), size, key=bytes_of)
