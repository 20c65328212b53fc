"""Chooses how many of a layer's misses the GPU reads across PCIe, while the sidecar computes the others."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.kernels.choices import CHOICES, LAYER, LOG_FIELDS, MISSES, NANOSECONDS, PULLED, Pulls
from kt_service.runner.offload.copier import Copier
from kt_service.runner.offload.stream import Stream, until

MAX_CHOICES = 8  # for each expert, on average. With many more, an expert needs two tiles, and crosses twice
REVIEW_STEPS = 8
FIRST_SHARE = 0.25  # until there are timings. It is near the best for 15 cores on PCIe 5
LEVELS = 16  # up to this many misses, a level is a number of pulls. Beyond, it is so many sixteenths of them
NOISE = 0.15  # of one layer's time
MEMORY = 0.99  # of the evidence, at each review that adds to it
MIN_TRIAL, MAX_TRIAL = 0.01, 0.25  # the share of the layers that try each neighbour of the best level
OFFSET_RATE = 0.2
MIN_GAIN = 0.03


def pulls_at(share: float, misses: np.ndarray) -> np.ndarray:
    """Rounded so that the slower side ends soonest, if `share` is the GPU's share of both sides' rate."""
    return np.minimum(misses, ((misses + 1) * share).astype(int))


def best_share(seconds: Callable[[float], float], top_k: int) -> float:
    """For a forecast: adds one of a token's experts at a time, for as long as that is clearly faster."""
    best = seconds(0)
    for pulled in range(1, top_k):
        before, best = best, seconds(pulled / top_k)
        if best > (1 - MIN_GAIN) * before:
            return (pulled - 1) / top_k
    return (top_k - 1) / top_k


class PullTuner:
    """Climbs to the level of pulling that makes a layer quickest, for each band of miss counts.

    A few layers, drawn at random, try a neighbouring level, and more of them while the outcome is unsure. Only layers
    of the same few steps are compared, so a growing context or a busy machine cannot mislead it. The times hold all
    that matters: both sides' rates and fixed costs, their contest for DRAM, and the GPU's other experts.
    """

    def __init__(self, layers: int, experts: int) -> None:
        self._misses = misses = np.arange(experts + 1)
        self._bands = np.where(misses > LEVELS, LEVELS + np.ceil(2 * np.log2(misses.clip(1) / LEVELS)), misses)
        self._bands = self._bands.astype(int)
        self._tops = np.arange(self._bands[-1] + 1).clip(max=LEVELS)
        self._levels = pulls_at(FIRST_SHARE, self._tops)
        # For each band and level: the weighted sum of the share of a layer's time that the next level adds.
        self._slopes, self._weights = np.zeros((2, len(self._tops), LEVELS + 1))
        self._offsets = np.zeros(layers)  # how much longer each layer takes than others with as many misses
        self._random = np.random.default_rng(0)

    def best(self) -> np.ndarray:
        """The pulls for each count of misses."""
        return self._pulls(self._levels)

    def table(self) -> np.ndarray:
        """The pulls for each layer and count of misses, trials included."""
        bands = np.arange(len(self._levels))
        down, up = (
            np.clip(0.5 - 0.5 * np.tanh(0.85 * loss), MIN_TRIAL, MAX_TRIAL)  # about the chance that it is a gain
            for loss in (-self._certainty(bands, self._levels - 1), self._certainty(bands, self._levels))
        )
        draws = self._random.random((len(self._offsets), len(bands)))
        return self._pulls(np.clip(self._levels - (draws < down) + (draws > 1 - up), 0, self._tops))

    def observe(self, log: np.ndarray) -> None:
        """A layer's time runs from its entry in the log to the next layer's."""
        entries, seconds = log[:-1], np.diff(log[:, NANOSECONDS]).view(np.uint32) / 1e9
        is_timed = (np.diff(log[:, LAYER]) == 1) & (np.diff(log[:, CHOICES]) == 0) & (entries[:, MISSES] > 0)
        entries, seconds = entries[is_timed], seconds[is_timed]
        bands, misses = self._bands[entries[:, MISSES]], entries[:, MISSES]
        levels = np.rint(entries[:, PULLED] * np.minimum(1, LEVELS / misses)).astype(int)
        groups = entries[:, CHOICES].astype(int) * len(self._tops) + bands  # only steps of one size can be compared
        for group in np.unique(groups).tolist():
            if (own := groups == group).sum() > 1:
                self._compare(group % len(self._tops), entries[own, LAYER], levels[own], seconds[own], misses[own])

    def _compare(
        self, band: int, layers: np.ndarray, levels: np.ndarray, seconds: np.ndarray, misses: np.ndarray
    ) -> None:
        usual, level = np.sort(seconds)[len(seconds) // 2], self._levels[band]
        excess = seconds * (misses.mean() / misses) - self._offsets[layers]
        excess = (excess - np.sort(excess)[len(excess) // 2]).clip(-usual / 2, usual / 2)  # a thread may lose its core
        self._offsets[layers[levels == level]] += OFFSET_RATE * excess[levels == level]
        counts = np.bincount(levels, minlength=LEVELS + 2)
        means = np.bincount(levels, excess / usual, LEVELS + 2) / counts.clip(1)
        weights = counts[1:] * counts[:-1] / (counts[1:] + counts[:-1]).clip(1)
        self._weights[band] = MEMORY * self._weights[band] + weights
        self._slopes[band] = MEMORY * self._slopes[band] + weights * np.diff(means)
        if self._certainty(band, level) < -1:
            self._move(band, level + 1)
        elif level and self._certainty(band, level - 1) > 1:
            self._move(band, level - 1)

    def _move(self, band: int, level: int) -> None:
        """One more miss is one more pull, or none. So the neighbours move along, which saves them their own trials."""
        more = self._tops - self._tops[band]
        own = slice(LEVELS + 1) if band <= LEVELS else slice(band, band + 1)
        self._levels[own] = self._levels.clip(level + more.clip(max=0), level + more.clip(0))[own]

    def _certainty(self, band: np.ndarray | int, level: np.ndarray | int) -> np.ndarray:
        """By how many standard errors the next level is slower."""
        return self._slopes[band, level] / (NOISE * np.sqrt(self._weights[band, level] + 1e-9))

    def _pulls(self, levels: np.ndarray) -> np.ndarray:
        return np.rint(levels[..., self._bands] * np.maximum(1, self._misses / LEVELS)).astype(np.int32)


class Pulling:
    """Holds the device's table of pulls. Pulling pays where the CPU's cores cannot use all of DRAM's rate."""

    def __init__(self, stream: Stream, copier: Copier, share: float | None) -> None:
        self._stream, self.copier = stream, copier
        layers, experts = copier.layout.layers, copier.layout.experts
        self._tuner = PullTuner(layers, experts)
        self._table = torch.zeros(layers, 1 + experts, dtype=torch.int32, device=stream.device)
        self._log = torch.zeros(1 + 2 * REVIEW_STEPS * layers, LOG_FIELDS, dtype=torch.int32, device=stream.device)
        self.share = share
        self._cycle = self._follow_timings()

    @property
    def share(self) -> float | None:
        """The fixed share of the misses, or None if it follows the timings."""
        return self._share

    @share.setter
    @torch.inference_mode()
    def share(self, share: float | None) -> None:
        self._share = share
        table = self._tuner.table() if share is None else pulls_at(share, np.arange(self._table.shape[1]))
        self._stream.write(self._table, table)

    def share_of(self, misses: int) -> float:
        """The share that is pulled of so many misses, as things stand."""
        return float(self._tuner.best()[misses] / misses) if self._share is None else self._share

    def suits(self, layer: int, ids: Tensor) -> bool:
        is_small = ids.numel() <= MAX_CHOICES * self.copier.layout.experts
        return self._share != 0 and is_small and self.copier.reaches(layer)

    def pulls(self, layer: int) -> Pulls:
        return Pulls(layer, self._table, self._log)

    def forget_timings(self) -> None:
        self._log.zero_()

    def poll(self) -> None:
        """Call it between steps. It never waits for the GPU."""
        if self._share is None:
            next(self._cycle)

    def close(self) -> None:
        self._cycle = iter(())  # it refers to this object, and so would keep the arena mapped

    def _follow_timings(self) -> Iterator[None]:
        while True:
            yield from [None] * 2  # so that no step waits for the resident set's review as well
            log = self._stream.download(self._log).numpy()
            self.forget_timings()
            yield from until(self._stream.record_event())
            self._tuner.observe(log[1 : 1 + log[0, 0]])
            self._stream.write(self._table, self._tuner.table())
            yield from [None] * (REVIEW_STEPS - 3)
