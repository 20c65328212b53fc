from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from kt_service._engine import Layout
from kt_service.runner.offload.balance import MIN_GAIN, Balance, Pace, Recent, SidecarTimes, divide

LAYERS, EXPERTS, TOP_K = 24, 128, 8
LAYOUT = Layout(layers=LAYERS, experts=EXPERTS, hidden=2048, width=768, format="int4")
TIMES = SidecarTimes([1, 8, 64], [20e-6, 20e-6, 160e-6])


def test_the_division_is_the_best_of_all():
    rng = np.random.default_rng(0)
    for _ in range(200):
        sidecar = np.sort(rng.exponential(1, rng.integers(0, 7)))[::-1]
        alone, shared, gap, handoff = rng.exponential(1, 4)
        fetched = rng.integers(0, 4)
        periods = {
            taken: max(gap + sidecar[list(np.logical_not(taken))].sum(), max(fetched * copy, gap) + sum(taken) * copy)
            + handoff * (not all(taken))
            for taken in product([False, True], repeat=len(sidecar))
            for copy in [alone if all(taken) else shared]
        }
        count, period = divide(sidecar, fetched, Pace(alone, shared, gap), handoff)
        best, unshared = min(periods.values()), periods[(True,) * len(sidecar)]
        assert period == pytest.approx(best if best < (1 - MIN_GAIN) * unshared else unshared)
        assert period == pytest.approx(periods[tuple(np.arange(len(sidecar)) < count)])


def prefill(balance, rng, tokens, skew, copy, slowdown, gap=0.5e-3):
    """Plays a prompt on a machine whose copies run in order. Gives its seconds, and each side's busy share of them."""
    now = pcie_free = sidecar_busy = pcie_busy = 0.0
    fetched = np.empty(0, int)
    for layer in range(LAYERS):
        liking = skew * np.random.default_rng(layer).standard_normal(EXPERTS)
        ids = (liking + rng.gumbel(size=(tokens, EXPERTS))).argsort()[:, -TOP_K:]
        rows, now = np.bincount(ids.ravel(), minlength=EXPERTS), now + gap
        balance.note_sidecar(layer, round(1e9 * sidecar_busy))
        copied = balance.choose(layer, rows, fetched, tokens, Pace(copy, copy, gap), shares=True)
        assert not set(copied) & set(fetched) and rows[copied].all()
        rows[copied] = rows[fetched] = 0
        sidecar = slowdown * TIMES.at(rows).sum()
        pcie_free = max(pcie_free, now) + len(copied) * copy
        now = max(now + sidecar, pcie_free)
        sidecar_busy, pcie_busy = sidecar_busy + sidecar, pcie_busy + (len(copied) + len(fetched)) * copy
        if layer + 1 < LAYERS:
            fetched = balance.ahead(layer + 1, np.arange(EXPERTS), Pace(copy, copy, gap), EXPERTS)
            pcie_free += len(fetched) * copy
    return now, (sidecar_busy + LAYERS * gap) / now, pcie_busy / now


@pytest.mark.parametrize(("tokens", "skew"), [(64, 0), (512, 0), (512, 1.5)])
@pytest.mark.parametrize(("copy", "slowdown"), [(50e-6, 1), (50e-6, 3), (200e-6, 0.5)])
def test_neither_side_idles_even_if_the_start_misjudged_the_sidecar(tokens, skew, copy, slowdown):
    _, sidecar_share, pcie_share = prefill(
        Balance(TIMES, LAYOUT), np.random.default_rng(0), tokens, skew, copy, slowdown
    )
    assert sidecar_share > 0.88 and pcie_share > 0.85


def test_the_next_prompt_gains_from_the_routing_of_the_last():
    balance, rng = Balance(TIMES, LAYOUT), np.random.default_rng(0)
    first, second = (prefill(balance, rng, 128, 2, 50e-6, 1)[0] for _ in range(2))
    assert second < 0.96 * first


def test_a_larger_expert_takes_the_sidecar_longer_to_read_but_not_to_multiply():
    assert TIMES.at(np.array([0, 1, 64]), scale=1.5) == pytest.approx([0, 30e-6, 170e-6])


def test_without_sharing_every_chosen_expert_is_copied():
    rows = np.arange(EXPERTS) % 3
    copied = Balance(TIMES, LAYOUT).choose(0, rows, np.array([0, 1]), 16, Pace(1, 1, 0), shares=False)
    assert sorted(copied) == [expert for expert in range(2, EXPERTS) if expert % 3]


def test_a_span_counts_once_it_has_ended_and_an_outlier_does_not():
    recent, is_reached = Recent(7), False
    end = SimpleNamespace(query=lambda: is_reached)
    for milliseconds in (8000, 9e9, 4000):
        recent.note_span(SimpleNamespace(elapsed_time=lambda end, time=milliseconds: time), end, 4)
    assert recent.median() == 7
    is_reached = True
    assert recent.median() == 2
