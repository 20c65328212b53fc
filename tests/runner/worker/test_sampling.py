import math

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.scheduler.sequence import Sequence
from kt_service.runner.worker.outputs import sample

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

VOCABULARY = 600
DRAWS = 5000


def sequence(**params):
    return Sequence(Request("id", [0], SamplingParams(**params)), context_length=8)


def random_logits(rows, device):
    return 2 * torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, -1, 1, 0),
        (0.5, -1, 1, 0),
        (2, 7, 1, 0),
        (1, -1, 0.6, 0),
        (1.5, 40, 0.7, 0),
        (5, -1, 0.8, 0),
        (1, 10**30, 0.3, 0),
        (1e300, 3, 1, 0),
        (2, -1, 1, 0.3),
        (1.5, 60, 0.9, 0.15),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(device, temperature, top_k, top_p, min_p):
    logits = random_logits(1, device)
    scores = TemperatureLogitsWarper(float(temperature))(None, logits.double().cpu())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k > 0 else scores
    expected = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores)).softmax(-1)[0]

    drawing = sequence(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=1)
    counts = sample(logits.expand(DRAWS, -1), [drawing] * DRAWS).cpu().bincount(minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert counts[expected > 15 / DRAWS].all()
    order = expected.argsort()
    kolmogorov_distance = (counts / DRAWS - expected)[order].cumsum(0).abs().max()
    assert kolmogorov_distance < 2 / math.sqrt(DRAWS)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 5e-324},
        {"top_k": 1},
        {"top_p": 1e-300},
        {"min_p": 1},
    ],
)
def test_extreme_values_are_greedy(device, params):
    logits = random_logits(20, device)
    assert sample(logits, [sequence(**params) for _ in logits]).tolist() == logits.argmax(-1).tolist()


def test_a_seed_gives_the_same_tokens_alone_and_among_others(device):
    settings = [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.5}, {"top_p": 0.9, "temperature": 9}, {"top_k": 400}]
    settings.append({"min_p": 0.2})
    logits = random_logits(len(settings), device)
    alone, together = ([sequence(seed=-(2**70), **params) for params in settings] for _ in range(2))
    for _ in range(20):
        expected = [sample(row[None], [drawing]).item() for row, drawing in zip(logits, alone, strict=True)]
        assert sample(logits, together).tolist() == expected


def test_other_seeds_and_no_seed_give_other_tokens(device):
    logits = random_logits(1, device).expand(30, -1)
    drawn = {tuple(sample(logits, [sequence(seed=seed)] * 30).tolist()) for seed in (1, -1, 2, None, None)}
    assert len(drawn) == 5


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("params", [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.5}])
def test_a_row_that_is_not_finite_harms_no_other(device, poison, params):
    logits = random_logits(2, device)
    expected = sample(logits[1:], [sequence(seed=1, **params)]).item()
    logits[0] = poison
    poisoned, healthy = sample(logits, [sequence(**params), sequence(seed=1, **params)]).tolist()
    assert 0 <= poisoned < VOCABULARY and healthy == expected
