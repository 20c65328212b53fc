"""The tuner on made-up machines, against the best fixed depth of each."""

from collections import Counter
from functools import partial
from random import Random

import pytest

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.scheduler.acceptance import RunningAcceptance
from kt_service.runner.scheduler.depth import DEPTHS, DepthTuner, depths_for
from kt_service.runner.scheduler.sequence import Chunk, ChunkResult, Sequence


class Machine:
    """A step's time is noisy, stalls now and then, and grows with the context. Its results come one step late.

    The first steps are slow, and so is the first of each depth.
    """

    def __init__(self, batch=1, fixed=None, seed=0):
        self.random, self.now, self.plain, self.under_way = Random(seed), 0.0, 0.01, None
        self.steps = Counter()
        self.sequences = [Sequence(Request("", [0], SamplingParams(max_tokens=None)), 10**6) for _ in range(batch)]
        self.tuner = DepthTuner(RunningAcceptance(), partial(depths_for, fixed=fixed), bool(fixed), lambda: self.now)

    def gain(self, cost, chance, steps):
        plain_seconds, start = 0.0, self.now
        for _ in range(steps):
            depth, self.under_way = self.under_way or 0, self.tuner.choose(self.sequences, 7).drafts
            self.plain *= 1.0005
            noise = self.random.lognormvariate(0, 0.08) * (4 if self.random.random() < 0.01 else 1)
            self.steps[depth] += 1
            noise *= 1 + 0.7 * (self.steps.total() <= 4) + 2 * (self.steps[depth] == 1)
            self.now += self.plain * noise * cost(depth)
            results = [ChunkResult(tokens=[0] * (1 + self.accepted(depth, chance))) for _ in self.sequences]
            self.tuner.note([Chunk(one, 1, 2, range(0), True, drafts=depth) for one in self.sequences], results)
            plain_seconds += self.plain * noise * sum(len(result.tokens) for result in results) / len(results)
        return plain_seconds / (self.now - start)

    def accepted(self, depth, chance):
        return next((place for place in range(depth) if self.random.random() >= chance), depth)


COSTS = {
    "on the GPU": lambda depth: 1 + 0.12 * depth + 0.15 * (depth > 0),
    "offloaded": lambda depth: 1 + 0.45 * depth,
    "without fused kernels": lambda depth: 1 + 0.18 * depth + 0.5 * (depth > 0),
    "bound by arithmetic": lambda depth: 1 + 0.95 * depth,
    "with a cliff": lambda depth: 1 + 0.05 * depth + 0.8 * (depth > 2),
}


def best_gain(cost, chance, depths=DEPTHS):
    return max(sum(chance**place for place in range(1 + depth)) / cost(depth) for depth in depths)


@pytest.mark.parametrize("chance", [0, 0.3, 0.55, 0.8, 0.95])
@pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)
def test_it_comes_near_the_best_depth_and_loses_little_where_that_is_none(cost, chance):
    gain = Machine().gain(cost, chance, 800)
    assert gain > max(0.97, 0.92 * best_gain(cost, chance))


@pytest.mark.parametrize("chance", [0.3, 0.8])
@pytest.mark.parametrize("name", ["offloaded", "bound by arithmetic"])
def test_a_large_batch_soon_loses_little(name, chance):
    machine = Machine(batch=16)
    assert machine.gain(COSTS[name], chance, 50) > 0.8 and machine.gain(COSTS[name], chance, 300) > 0.97


def test_it_follows_a_text_that_changes_both_ways():
    machine, cost = Machine(), COSTS["offloaded"]
    for chance in (0.1, 0.9, 0.1):
        machine.gain(cost, chance, 500)
        assert machine.gain(cost, chance, 400) > 0.93 * best_gain(cost, chance)


def test_it_recovers_from_a_time_in_which_drafts_were_slow_and_wrong():
    machine, cost = Machine(), COSTS["offloaded"]
    machine.gain(COSTS["with a cliff"], 0, 50)
    machine.gain(lambda depth: 1 + 2 * depth, 0, 150)
    machine.gain(cost, 0.9, 600)
    assert machine.gain(cost, 0.9, 300) > 0.9 * best_gain(cost, 0.9)


def test_the_gain_that_it_reports_is_the_real_one():
    machine = Machine()
    gain = machine.gain(COSTS["on the GPU"], 0.8, 1500)
    assert machine.tuner.undrafted_seconds / machine.tuner.drafted_seconds == pytest.approx(gain, rel=0.1)


def test_a_fixed_depth_is_kept_wherever_there_is_room():
    machine = Machine(fixed=5)
    assert machine.gain(COSTS["offloaded"], 0, 50) < 0.4
    assert [machine.tuner.choose(machine.sequences, most).drafts for most in (4, 5, 7)] == [0, 5, 5]


def test_no_draft_goes_beyond_max_tokens():
    machine = Machine()
    machine.gain(COSTS["on the GPU"], 1, 50)
    [sequence] = machine.sequences
    for left, most in ((1, 0), (3, 2)):
        sequence.max_length = sequence.length + left
        assert max(machine.tuner.choose([sequence], 7).drafts for _ in range(20)) == most
