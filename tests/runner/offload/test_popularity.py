"""The cache's policy, on made-up routing."""

import numpy as np
import pytest

from kt_service.bench.inputs import rates_of
from kt_service.bench.simulator import SimulatedCache
from kt_service.runner.kernels.expert_cache import EMPTY
from kt_service.runner.offload.popularity import FILLING_REVIEWS, Swapper, best

LAYERS, EXPERTS, TOP_K, SLOTS = 4, 64, 4, 64


def domain(seed, tokens, skew=1.0):
    """Routing whose favourite experts depend on the seed."""
    favour = skew * np.random.default_rng(seed).standard_normal((LAYERS, EXPERTS))
    ranks = -favour - np.random.default_rng(tokens).gumbel(size=(tokens, LAYERS, EXPERTS))
    return np.argsort(ranks)[..., :TOP_K].astype(np.int32)


def play(learnt, trace, pull_share, adapts=True):
    return SimulatedCache(rates_of(learnt, EXPERTS), TOP_K, SLOTS, pull_share, adapts).decode(trace)


@pytest.mark.parametrize("pull_share", [0, 0.5])
def test_it_follows_a_change_of_domain_and_keeps_at_most_half_of_the_misses(pull_share):
    fixed, ours = (play(domain(0, 1000), domain(1, 300), pull_share, adapts) for adapts in (False, True))
    assert fixed.pulled == fixed.swaps == 0 and ours.hits - ours.swaps - fixed.hits > 0.15 * ours.choices
    assert ours.pulled + ours.swaps <= (ours.choices - ours.hits) / 2


def test_a_pulled_expert_is_a_hit_at_the_very_next_token():
    trace = domain(0, 100, skew=0).repeat(2, 0)
    assert play(domain(0, 1000, skew=0), trace, pull_share=1).hits > 0.6 * trace.size


def test_without_locality_the_host_soon_stops_copying():
    cache = SimulatedCache(np.zeros((LAYERS, EXPERTS)), TOP_K, SLOTS, pull_share=0)
    cache.decode(domain(0, 200, skew=0))
    later = cache.decode(domain(0, 400, skew=0))
    assert later.swaps < 0.01 * (later.choices - later.hits)


def test_with_nothing_known_every_layer_gets_its_share():
    assert np.bincount(best(np.zeros((LAYERS, EXPERTS)), 10) // EXPERTS).tolist() == [3, 3, 2, 2]


def test_empty_slots_get_the_best_absent_experts_first():
    scores, owners = np.arange(8.0).reshape(2, 4), np.array([EMPTY, 7, EMPTY, 0, EMPTY])
    incoming, slots = Swapper(1).review(scores, owners, spoken_for=0, most=2)
    assert (incoming.tolist(), slots.tolist()) == ([5, 6], [2, 4])


@pytest.mark.parametrize(("pulled", "copied"), [(0, 40), (1, 40 - FILLING_REVIEWS), (2, 0)])
def test_empty_slots_that_pulls_will_soon_fill_are_left_to_them(pulled, copied):
    scores, swapper = np.arange(64.0).reshape(2, 32), Swapper(1)
    swapper.observe(np.zeros((2, 32)), misses=99, pulled=pulled)
    incoming, slots = swapper.review(scores, np.array([0, *[EMPTY] * 40]), spoken_for=0, most=64)
    assert (incoming.tolist(), slots.tolist()) == (list(range(64 - copied, 64)), list(range(41 - copied, 41)))
