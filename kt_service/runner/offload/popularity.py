"""Decides which experts deserve a slot on the GPU. It holds no tensors, so that a trace can be replayed through it."""

from typing import NamedTuple

import numpy as np

REVIEW_STEPS = 16
HALF_LIFE_TOKENS = 128  # with the next, the best on Granite's routing over text that stays in a domain or leaves it
# A swap reads an expert once, so it pays from one saved use on. The rest of the margin is for the counts' noise.
MIN_GAIN_USES = 8
SWAP_SHARE = 0.05  # of the experts that the reviewed tokens read, how many may be swapped


class Swaps(NamedTuple):
    """Experts are numbered through all layers."""

    incoming: np.ndarray
    outgoing: np.ndarray


class Popularity:
    def __init__(self, rates: np.ndarray, top_k: int) -> None:
        """`rates` is [layers, experts]: how often a token chooses each."""
        self.rates = rates.astype(np.float64)
        self._top_k = top_k

    def best(self, count: int) -> np.ndarray:
        """The most chosen experts' numbers, in ascending order. Ties go to each layer in turn."""
        layers, experts = self.rates.shape
        expert, layer = np.divmod(np.argsort(-self.rates.T, axis=None, kind="stable")[:count], layers)
        return np.sort(layer * experts + expert)

    def review(self, counts: np.ndarray, resident: np.ndarray) -> Swaps:
        """Takes in the choices since the last review. Both arguments are [layers, experts]."""
        tokens = counts.sum() / (len(counts) * self._top_k)
        if tokens:
            self.rates += (counts / tokens - self.rates) * (1 - 0.5 ** (tokens / HALF_LIFE_TOKENS))
        rates = self.rates.ravel()
        inside, outside = np.flatnonzero(resident), np.flatnonzero(~resident)
        most = min(
            len(inside), len(outside), int(np.ceil(SWAP_SHARE * counts.sum() * min(1, REVIEW_STEPS / (tokens or 1))))
        )
        incoming, outgoing = outside[np.argsort(-rates[outside])[:most]], inside[np.argsort(rates[inside])[:most]]
        pays = (rates[incoming] - rates[outgoing]) * HALF_LIFE_TOKENS > MIN_GAIN_USES
        return Swaps(incoming[pays], outgoing[pays])
