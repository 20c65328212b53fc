"""Chooses how many drafts a step checks, from what a step of each depth costs and what the drafter expects."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from kt_service.common.settings import TUNED_DRAFTS
from kt_service.runner.scheduler.sequence import Chunk, ChunkResult, Sequence

DEPTHS = (0, 1, 2, 3, 5, TUNED_DRAFTS)  # that are tuned. On a GPU, each takes a graph for each size of batch
MAX_TUNED_TOKENS = 64  # of a step. A larger one is bound by arithmetic, which drafts only add to
MIN_GAIN = 1.02
# All costs are relative to a step without drafts, so one comes this often, and more often at first.
PLAIN_PERIOD, FIRST_PLAIN_STEPS = 128, (0, 1, 2, 3, 8, 16, 32, 64)
TRIAL_SHARE, MIN_TRIAL_LOSS = 0.008, 0.2  # of the time, for drafts that seem not to pay; and of a step, for each trial
# A draft's empty place saves the experts' part of its cost, and a head's probabilities understate its acceptance.
CUT_SHARE = 0.4

FIRST_DRAFT_COST = 0.3  # of a plain step, until there are timings
# Standard deviations, of logarithms: of that guess, of what all depths cost alike, of one's own cost, and of a timing.
GUESS_SPREAD, SHARED_SPREAD, DEPTH_SPREAD, NOISE = 0.4, 0.12, 0.12, 0.1
PLAIN_DRIFT, COST_DRIFT = 0.01, 0.02  # in a step: of the plain time, and as a share of those spreads
# In standard deviations. A step may stall for any reason, but only a wrong estimate makes one much quicker.
MAX_DELAY, MAX_LEAD = 2.0, 3.0
DARING = 0.5  # the share of their uncertainty with which costs are drawn


class Depth(NamedTuple):
    drafts: int
    min_chance: float = 0.0  # below which a draft is not worth its experts


NO_DRAFTS = Depth(0)


class DraftForecast(Protocol):
    """The drafter, as the tuner sees it."""

    def chances(self, sequence: Sequence, drafts: int) -> list[float]:
        """The chance of each draft of the next step to be accepted, with all before it. The list may end early."""

    def learn(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        """Is told of each decode, with or without drafts."""


def depths_for(batch: int, fixed: int | None) -> list[int]:
    """The depths above 0 that a step of so many sequences may have."""
    if fixed:
        return [fixed]
    tuned = DEPTHS[1:] if batch == 1 else (1, 2, 3) if batch <= 4 else (1, 3)
    return [depth for depth in tuned if batch * (1 + depth) <= MAX_TUNED_TOKENS]


class StepCosts:
    """A Kalman filter of logarithms: first a plain step's time, and then each depth's time over that.

    A plain step's time drifts with the context and the machine's load, so only near steps tell of each other.
    """

    def __init__(self) -> None:
        self._means = np.log1p(FIRST_DRAFT_COST * np.array(DEPTHS))
        drafts = np.sign(DEPTHS)
        self._prior = np.outer(self._means, self._means) * GUESS_SPREAD**2 + np.outer(drafts, drafts) * SHARED_SPREAD**2
        self._prior += np.diag(drafts * DEPTH_SPREAD**2)
        self._covariance, self._drift = self._prior.copy(), self._prior * COST_DRIFT**2
        self._drift[0, 0] = PLAIN_DRIFT**2
        self._seen: set[int] = set()
        self._batch = self.steps = 0
        self.deepest = DEPTHS[1]  # that may be tried: twice the tokens of the deepest step that has been timed

    def observe(self, batch: int, depth: int, seconds: float) -> None:
        self.steps += 1
        if depth not in self._seen:  # a graph's first launch is slow, and a kernel may have been compiled
            return self._seen.add(depth)
        self.deepest = max(self.deepest, 2 * depth + 1)
        parts = np.zeros(len(DEPTHS))
        parts[[0, DEPTHS.index(depth)]] = 1
        if batch != self._batch:
            self._batch = batch
            self._means[0] += math.log(seconds) - parts @ self._means
            self._covariance[0, 0] += 1
        self._covariance += self._drift
        error = math.log(seconds) - parts @ self._means
        if error < -MAX_LEAD * math.sqrt(parts @ self._covariance @ parts + NOISE**2):
            self._covariance += self._prior
            self._covariance[0, 0] += error**2
        shared = self._covariance @ parts
        variance = parts @ shared + NOISE**2
        self._means += shared / variance * min(error, MAX_DELAY * math.sqrt(variance))
        self._covariance -= np.outer(shared, shared) / variance

    def of(self, depth: int) -> float:
        """A step's time over a plain one's."""
        return max(1, math.exp(self._means[DEPTHS.index(depth)])) if depth else 1

    def draw(self, random: np.random.Generator) -> dict[int, float]:
        """Costs that fit the timings so far. Choosing by those tries the depths that may be the best."""
        noise = np.linalg.cholesky(self._covariance[1:, 1:]) @ random.normal(0, DARING, len(DEPTHS) - 1)
        return dict(zip(DEPTHS[1:], np.exp(self._means[1:] + noise).clip(min=1).tolist(), strict=True))


class DepthTuner:
    """Takes the depth with the most tokens for its time. A fixed depth is kept wherever there is room for it."""

    def __init__(
        self,
        forecast: DraftForecast,
        depths: Callable[[int], list[int]],
        is_fixed: bool,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._forecast, self._depths, self._is_fixed, self._clock = forecast, depths, is_fixed, clock
        self._costs: defaultdict[int, StepCosts] = defaultdict(StepCosts)
        self._random = np.random.default_rng(0)
        self._last_end: float | None = None
        self._undrafted_steps = 0
        self.drafted_seconds = self.undrafted_seconds = 0.0

    def choose(self, sequences: list[Sequence], most: int) -> Depth:
        depths = [depth for depth in self._depths(len(sequences)) if depth <= most]
        if self._is_fixed or not depths:
            return Depth(max(depths, default=0))
        costs, accepted = self._costs_of(len(sequences)), [0.0] * depths[-1]
        for sequence in sequences:
            room = sequence.max_length - 1 - sequence.length - sequence.slack
            for place, chance in enumerate(self._forecast.chances(sequence, max(0, min(room, depths[-1])))):
                accepted[place] += chance / len(sequences)
        if 1 + sum(accepted) < MIN_GAIN or costs.steps in FIRST_PLAIN_STEPS or costs.steps % PLAIN_PERIOD == 0:
            return NO_DRAFTS
        drawn = costs.draw(self._random)
        useful = min(costs.deepest, next((depth for depth in depths[:-1] if not accepted[depth]), depths[-1]))
        gains = {depth: (1 + sum(accepted[:depth])) / drawn[depth] for depth in depths if depth <= useful}
        gain = gains[depth := max(gains, key=gains.__getitem__)]
        if gain >= MIN_GAIN:
            self._undrafted_steps = 0
            return Depth(depth, CUT_SHARE * gain * (costs.of(depth) - 1) / depth)
        self._undrafted_steps += 1
        if TRIAL_SHARE * self._undrafted_steps < max(MIN_TRIAL_LOSS, costs.of(depths[0]) - 1):
            return NO_DRAFTS
        self._undrafted_steps = 0
        return Depth(depths[0])

    def note(self, chunks: list[Chunk], results: list[ChunkResult]) -> None:
        """Call it when a step's results have reached the host."""
        if not all(chunk.is_decode for chunk in chunks):
            return self.interrupt()
        for chunk, result in zip(chunks, results, strict=True):
            self._forecast.learn(chunk.sequence, chunk.drafts, len(result.tokens) - 1)
        start, self._last_end = self._last_end, self._clock()
        if start is None or self._is_fixed:
            return
        costs, depth, seconds = self._costs_of(len(chunks)), chunks[0].drafts, self._last_end - start
        costs.observe(len(chunks), depth, seconds)
        self.drafted_seconds += seconds
        self.undrafted_seconds += seconds / costs.of(depth) * sum(len(one.tokens) for one in results) / len(chunks)

    def interrupt(self) -> None:
        """Call it when something other than decoding takes time."""
        self._last_end = None

    def _costs_of(self, batch: int) -> StepCosts:
        return self._costs[(batch - 1).bit_length()]
