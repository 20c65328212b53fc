"""Forecasts a head's drafts from how many of them have lately been accepted."""

from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

import numpy as np

from kt_service.common.settings import MAX_DRAFTS
from kt_service.runner.scheduler.sequence import Sequence

FIRST_CHANCE, PRIOR_TRIALS = 0.7, 4  # of a draft without evidence, and the trials that such a guess is worth
OWN_TRIALS = 24  # and those that all requests' chance is worth to one of them
# Of the evidence, at each step. As it fades, a depth that was given up is tried again.
OWN_MEMORY, SHARED_MEMORY = 0.98, 0.99


class Trials:
    """For each place in a step: how often all drafts before it were accepted, and how often its own was too."""

    def __init__(self, memory: float) -> None:
        self._memory, self._counts = memory, np.zeros((2, MAX_DRAFTS))

    def note(self, drafts: int, accepted: int) -> None:
        self._counts *= self._memory
        self._counts[0, : min(drafts, accepted + 1)] += 1
        self._counts[1, :accepted] += 1

    def chance(self, place: int, prior: float, prior_trials: float) -> float:
        trials, hits = self._counts[:, place].tolist()
        return (hits + prior_trials * prior) / (trials + prior_trials)


class RunningAcceptance:
    """A request's chances lean on those of all requests, and there a place's lean on those of the place before."""

    def __init__(self) -> None:
        self._shared = Trials(SHARED_MEMORY)
        self._own: WeakKeyDictionary[Sequence, Trials] = WeakKeyDictionary()

    def chances(self, sequence: Sequence, drafts: int) -> list[float]:
        own, shared, chances = self._trials_of(sequence), FIRST_CHANCE, []
        for place in range(drafts):
            shared = self._shared.chance(place, shared, PRIOR_TRIALS)
            chances.append(own.chance(place, shared, OWN_TRIALS))
        return list(accumulate(chances, mul))

    def learn(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        self._trials_of(sequence).note(drafts, accepted)
        self._shared.note(drafts, accepted)

    def _trials_of(self, sequence: Sequence) -> Trials:
        if sequence not in self._own:
            self._own[sequence] = Trials(OWN_MEMORY)
        return self._own[sequence]
