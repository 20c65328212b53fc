"""Chooses the experts that the host copies into the cache. It holds no tensors, and sees the device's tables late."""

from typing import NamedTuple

import numpy as np

from kt_service.runner.kernels.expert_cache import EMPTY

# Uses for each token that a swap must gain. Its copy takes DRAM's time from the sidecar, and its slot is away a while.
MIN_GAIN = 0.025
KEPT_SHARE = 0.5  # of the misses at most, with those that were pulled
TRUST_DECAY = 0.97  # at each review
SAMPLED_PAIRS = 64
# Empty slots are left to the pulls of so many reviews. Those cross PCIe anyway, and a copy would hold them up.
FILLING_REVIEWS = 32


class Swaps(NamedTuple):
    """Experts are numbered through all layers."""

    incoming: np.ndarray
    slots: np.ndarray


def ranking(scores: np.ndarray) -> np.ndarray:
    """The experts' numbers, the best first. `scores` is [layers, experts]; ties go to each layer in turn."""
    layers, experts = scores.shape
    expert, layer = np.divmod(np.argsort(-scores.T, axis=None, kind="stable"), layers)
    return layer * experts + expert


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The best experts' numbers, in ascending order."""
    return np.sort(ranking(scores)[:count])


class Swapper:
    """Pairs the best absent experts with the worst resident ones.

    Where routing has no locality, scores differ by noise alone, and copies would only slow the sidecar. So each
    review checks how much of the gain that the last one's pairs promised has come true, and trusts scores that far.
    """

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self._promised = self._gained = 1.0  # in uses for each token
        self._pairs, self._gain = np.zeros((2, 0), int), 0.0
        self._allowance, self._pulled = 0.0, 0

    @property
    def trust(self) -> float:
        return min(max(self._gained / self._promised, 0.0), 1.0)

    def observe(self, chosen: np.ndarray, misses: int, pulled: int) -> None:
        """Takes in what has happened since the last review. `chosen` is [layers, experts]."""
        self._allowance = np.clip(self._allowance + int(KEPT_SHARE * misses) - pulled, -len(chosen), chosen.size)
        self._pulled = pulled
        if self._gain and (tokens := chosen.sum() / (len(chosen) * self._top_k)):
            outside, inside = chosen.ravel()[self._pairs].sum(1)
            self._promised = TRUST_DECAY * self._promised + self._gain
            self._gained = TRUST_DECAY * self._gained + (outside - inside) / tokens

    def review(self, scores: np.ndarray, owners: np.ndarray, spoken_for: int, most: int) -> Swaps:
        """Empty slots are filled first. The steps under way will take about `spoken_for` of the worst for pulls."""
        outside = scores.copy()
        outside.flat[owners[owners >= 0]] = -np.inf
        if len(empty := np.flatnonzero(owners == EMPTY)):
            self._gain, empty = 0.0, empty[FILLING_REVIEWS * self._pulled :][-most:]
            return Swaps(best(outside, len(empty)) if len(empty) else empty, empty)
        count = max(0, min(max(most, SAMPLED_PAIRS), scores.size - len(owners), len(owners) - spoken_for))
        incoming, slots = _lowest(-outside.ravel(), count), _lowest(scores.ravel()[owners], spoken_for + count)
        slots = slots[spoken_for:]
        gains = scores.ravel()[incoming] - scores.ravel()[owners[slots]]
        sampled = min(SAMPLED_PAIRS, np.count_nonzero(gains > 0))
        self._pairs, self._gain = np.stack([incoming, owners[slots]])[:, :sampled], float(gains[:sampled].sum())
        count = max(0, min(most, int(self._allowance), int(np.sum(self.trust * gains > MIN_GAIN))))
        self._allowance -= count
        return Swaps(np.sort(incoming[:count]), np.sort(slots[:count]))


def _lowest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the lowest values, in order."""
    some = np.argpartition(values, min(count, len(values) - 1))[:count] if len(values) else np.zeros(0, int)
    return some[np.argsort(values[some], kind="stable")]
