"""The tuner on made-up machines, whose layers differ, drift and sometimes stall."""

import numpy as np
import pytest

from kt_service.runner.offload.pulling import REVIEW_STEPS, PullTuner, pulls_at

LAYERS, EXPERTS = 40, 256
# The microseconds that the sidecar and PCIe take for an expert.
MACHINES = {"few cores": (60, 35), "even": (27, 33), "many cores": (12, 70)}


def layer_us(machine, misses, pulled):
    cpu, pcie = MACHINES[machine]
    return np.maximum((misses > pulled) * (25 + cpu * (misses - 0.7 * pulled)), 30 + pcie * pulled)


def serve(tuner, machine, choices, miss_rate, reviews):
    """Gives the experts' time as a multiple of the best possible. `choices` may be a list, with each step's."""
    rng, clock, spent, least = np.random.default_rng(0), 2**31 - 10**7, 0, 0
    layers, choices = np.tile(np.arange(LAYERS), REVIEW_STEPS), np.resize(choices, REVIEW_STEPS).repeat(LAYERS)
    for review in range(reviews):
        misses = rng.binomial(choices, miss_rate, len(layers))
        pulled = tuner.table()[layers, misses]
        assert ((pulled >= 0) & (pulled <= misses)).all()
        own = layer_us(machine, misses, pulled)
        times = (
            own * rng.normal(1, 0.07, len(own)) + 60 + 4 * (choices - choices.min()) + (layers % 4 == 3) * (50 + review)
        )
        ends = clock + np.cumsum(1e3 * (times + 3000 * (rng.random(len(own)) < 0.005))).astype(int)
        starts, clock = np.append(clock, ends[:-1]), ends[-1]
        tuner.observe(np.stack(np.broadcast_arrays(starts, layers, choices, misses, pulled), 1).astype(np.int32))
        spent += own.sum()
        least += layer_us(machine, misses, np.minimum(np.arange(choices.max() + 1)[:, None], misses)).min(0).sum()
    return spent / least


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("choices", "miss_rate"), [(8, 0.2), (8, 1), (128, 0.5)])
def test_it_soon_comes_close_to_the_best(machine, choices, miss_rate):
    tuner = PullTuner(LAYERS, EXPERTS)
    serve(tuner, machine, choices, miss_rate, reviews=25)
    assert serve(tuner, machine, choices, miss_rate, reviews=10) < 1.05


@pytest.mark.parametrize("machine", MACHINES)
def test_it_learns_from_steps_of_all_sizes(machine):
    tuner, sizes = PullTuner(LAYERS, EXPERTS), [32, 24, 32, 40, 16, 32, 32, 8]
    serve(tuner, machine, sizes, 0.25, reviews=15)
    assert serve(tuner, machine, sizes, 0.25, reviews=10) < 1.05


def test_it_follows_a_machine_that_changes():
    tuner = PullTuner(LAYERS, EXPERTS)
    serve(tuner, "many cores", 8, 1, reviews=50)
    assert tuner.best()[8] == 1
    serve(tuner, "few cores", 8, 1, reviews=150)
    assert tuner.best()[8] == 6


def test_an_empty_log_changes_nothing():
    tuner = PullTuner(2, 3)
    tuner.observe(np.zeros((0, 5), np.int32))
    assert tuner.best().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(("share", "pulled"), [(0, 0), (0.1, 0), (0.25, 1), (0.5, 3), (1, 5)])
def test_a_fixed_share_is_rounded_so_that_both_sides_end_together(share, pulled):
    assert pulls_at(share, np.array([0, 5])).tolist() == [0, pulled]
