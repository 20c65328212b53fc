import numpy as np
import pytest

from kt_service.bench.inputs import counts_of
from kt_service.bench.resident import simulate
from kt_service.runner.offload.popularity import Popularity

LAYERS, EXPERTS, TOP_K, SLOTS = 4, 32, 4, 32


def domain(seed, tokens, skew=1.0):
    """Routing whose favourite experts depend on the seed."""
    favour = skew * np.random.default_rng(seed).standard_normal((LAYERS, EXPERTS))
    return np.argsort(-favour - np.random.default_rng(tokens).gumbel(size=(tokens, LAYERS, EXPERTS)))[..., :TOP_K]


def gain(learnt, trace):
    """In hit rate, over a fixed set, with each swap counted as a miss."""
    rates = counts_of(learnt, EXPERTS) / len(learnt)
    (fixed, _), (hits, swaps) = (simulate(trace, rates, SLOTS, adapts) for adapts in (False, True))
    return (hits - swaps - fixed) / trace.size


def test_it_follows_a_change_of_domain():
    assert gain(domain(0, 1000), np.concatenate((domain(0, 1001), domain(1, 1002)))) > 0.1


@pytest.mark.parametrize("skew", [0, 1])
def test_it_loses_little_where_nothing_changes(skew):
    assert gain(domain(0, 1000, skew), domain(0, 2000, skew)) > -0.01


def test_with_nothing_known_every_layer_gets_its_share():
    assert np.bincount(Popularity(np.zeros((LAYERS, EXPERTS)), TOP_K).best(10) // EXPERTS).tolist() == [3, 3, 2, 2]


def test_a_long_prompt_brings_no_more_swaps_than_a_few_decode_steps():
    resident = np.arange(LAYERS * EXPERTS).reshape(LAYERS, EXPERTS) % 2 == 0
    swaps = Popularity(np.zeros(resident.shape), TOP_K).review(counts_of(domain(0, 9000), EXPERTS), resident)
    assert len(swaps.incoming) == 13 and resident.flat[swaps.outgoing].all() and not resident.flat[swaps.incoming].any()
