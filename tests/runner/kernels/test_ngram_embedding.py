"""The n-gram embedding's kernels, in each backend, against its definition on whole sequences in float64."""

import math
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu

from kt_service.common.settings import Settings
from kt_service.runner.kernels import ngram_embedding as reference
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu import ngram_embedding as gpu
from kt_service.runner.kernels.hyper_connections import TAIL
from kt_service.runner.scheduler.groups import SPARE_PAGE
from tests.runner.kernels.batches import batch_of
from tests.runner.kernels.peak_bytes import PeakBytes
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources

EPS, PAGES = 1e-6, 6
# Each step gives the tokens of the sequences that own these pages: fewer than the ring holds, as many, and more.
STEPS = [{4: 13, 1: 2, 2: 1}, {4: 1, 1: 1, 2: 1, 5: 1}, {5: 4, 1: 10, 4: 1, 2: 7}, {2: 1, 1: 1, 5: 1, 4: 1}]
RAGGED, SHORT, PUBLISHED = (3, 40, 4, 3), (2, 600, 2, 2), (4, 2560, 4, 3)  # streams, hidden, taps and dilation


def random_weights(streams, hidden, taps, dilation, device="cpu"):
    torch.manual_seed(0)
    tensors = torch.randn(streams, hidden), torch.randn(streams, hidden), torch.randn(taps, streams * hidden)
    return reference.NGramWeights(*(tensor.to(device) for tensor in tensors), dilation, EPS)


def random_inputs(tokens, streams, hidden):
    """The residual, the queries, and the keys with the value."""
    width = streams * hidden
    return torch.randn(tokens, width + TAIL), torch.randn(tokens, width).bfloat16(), torch.randn(tokens, width + hidden)


def state_batch(spans, pages, device="cpu"):
    table = torch.tensor(pages, device=device)[:, None]
    return batch_of(table, [span.start for span in spans], [span.stop for span in spans], page_tokens=0)


def defined(weights, residual, queries, projected):
    def normed(x, gains):
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * gains.cpu()

    shape, projected = weights.key_norm.shape, projected.double()
    keys, value = projected[:, : -shape[1]].unflatten(1, shape), projected[:, None, -shape[1] :]
    scores = (normed(keys, weights.key_norm) * queries.unflatten(1, shape)).sum(-1, keepdim=True) / shape[1] ** 0.5
    gated = (scores.sign() * scores.abs().clamp(min=1e-6).sqrt()).sigmoid() * value
    x, taps = normed(gated, weights.conv_norm).flatten(1).T, weights.taps.cpu().double().T[:, None]
    padded = pad(x, ((taps.shape[2] - 1) * weights.dilation, 0))
    convolved = conv1d(padded, taps, dilation=weights.dilation, groups=len(x)).T
    return residual + pad(gated.flatten(1) + silu(convolved), (0, TAIL))


def check_in_steps(kernels, device, sizes):
    """Pages start as NaN, the products' rows are strided, and a decode has tokens of padding."""
    weights = random_weights(*sizes, device)
    inputs = {page: random_inputs(sum(step.get(page, 0) for step in STEPS), *sizes[:2]) for page in STEPS[-1]}
    inputs[2][1][0] = 0  # a score of exactly 0
    expected = {page: defined(weights, *own) for page, own in inputs.items()}
    recent = torch.full((PAGES, weights.span, weights.taps.shape[1]), math.nan, device=device)
    done = dict.fromkeys(inputs, 0)
    for step in STEPS:
        spans = {page: range(done[page], done[page] + tokens) for page, tokens in step.items()}
        padding = 2 if set(step.values()) == {1} else 0
        batch = state_batch([*spans.values(), *[range(1)] * padding], [*step, *[SPARE_PAGE] * padding], device)
        if kernels is gpu:  # a replayed graph sees only the device's
            batch = replace(batch, spans=batch.spans.to("meta"))
        parts = [[x[list(span)] for x in inputs[page]] for page, span in spans.items()]
        parts.append(random_inputs(padding, *sizes[:2]))
        residual, queries, projected = (torch.cat(same).to(device) for same in zip(*parts, strict=True))
        strided = pad(projected, (0, 8), value=math.nan)[:, :-8]
        kernels.add_ngrams(residual, queries, strided, weights, batch, recent)
        wanted = torch.cat([expected[page][list(span)] for page, span in spans.items()])
        torch.testing.assert_close(residual[: len(wanted)].cpu().double(), wanted, rtol=1e-4, atol=1e-4)
        done |= {page: span.stop for page, span in spans.items()}
    assert recent[3].isnan().all()


@pytest.mark.parametrize("sizes", [RAGGED, SHORT])
def test_the_reference_equals_the_definition(sizes):
    check_in_steps(reference, "cpu", sizes)


@pytest.mark.parametrize("sizes", [RAGGED, SHORT, PUBLISHED])
def test_the_engine_equals_the_definition(sizes):
    with closing(CpuBackend(Settings(model=""))) as kernels:
        check_in_steps(SimpleNamespace(add_ngrams=kernels.operation(reference.add_ngrams)), "cpu", sizes)


@pytest.mark.parametrize("sizes", [RAGGED, pytest.param(SHORT, marks=pytest.mark.long)], ids=["ragged", "short"])
def test_triton_equals_the_definition(triton_device, sizes):
    check_in_steps(gpu, triton_device, sizes)


@pytest.mark.gpu
def test_triton_equals_the_definition_at_the_published_size():
    check_in_steps(gpu, "cuda", PUBLISHED)


def test_the_estimate_bounds_the_temporaries():
    weights, tokens, width = random_weights(*SHORT), 300, math.prod(SHORT[:2])
    inputs, recent = random_inputs(tokens, *SHORT[:2]), torch.empty(PAGES, weights.span, width)
    with PeakBytes() as used:
        reference.add_ngrams(*inputs, weights, state_batch([range(tokens)], [1]), recent)
    assert used.peak + inputs[1].nbytes + inputs[2].nbytes <= tokens * reference.row_bytes(width)


@every_target
def test_they_compile_once_for_all_batches_and_do_not_spill(target):
    weights = random_weights(*PUBLISHED)
    recent = torch.empty(PAGES, weights.span, weights.taps.shape[1])
    with compiled_for(target) as kernels:
        for spans in ([range(5, 6)], [range(1)] * 3, [range(16)], [range(3, 5), range(1)]):
            inputs = random_inputs(sum(map(len, spans)), *PUBLISHED[:2])
            gpu.add_ngrams(*inputs, weights, state_batch(spans, range(len(spans))), recent)
    assert len(kernels) == 4 and not any(resources(kernel)["STACK"] for kernel in kernels)
