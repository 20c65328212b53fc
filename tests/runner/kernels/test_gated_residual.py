"""The gated residual's three operations, in torch and on Triton, against their definition in float64."""

import pytest
import torch

from kt_service.runner.kernels import gated_residual as reference
from kt_service.runner.kernels.gpu import gated_residual as gpu
from kt_service.runner.kernels.hyper_connections import TAIL
from tests.runner.kernels.triton_harness import compiled_for, every_target

EPS = 0.01
# Tokens, streams, hidden, rank, and whether there is a block before and after.
CASES = [(5, 4, 96, 32, True, True), (1, 3, 544, 45, False, True), (3, 2, 41, 64, True, False)]
every_case = pytest.mark.parametrize("case", CASES, ids=str)


def check(kernels, device, tokens, streams, hidden, rank, has_delta, injects):
    torch.manual_seed(0)
    residual = torch.full((tokens, streams * hidden + TAIL), torch.nan)
    state, weights = residual[:, :-TAIL].normal_().double(), residual[:, -TAIL:][:, :streams].normal_().double()
    norm, delta = torch.randn(streams, hidden), torch.randn(tokens, hidden + 3)
    projected, gates = 4 * torch.randn(tokens, rank + streams + 2), 3 * torch.randn(tokens, streams * hidden + 5)

    state = state.view(tokens, streams, hidden) + has_delta * weights[..., None] * delta[:, None, 3:]
    normed = (state / (state.square().mean(2, keepdim=True) + EPS).sqrt() * norm).flatten(1)
    low = projected.double()[:, :rank] / streams
    if injects:
        weights = 2 * (projected.double()[:, rank : rank + streams] / streams).sigmoid()
    mean = (gates.double()[:, 5:].sigmoid() * normed.bfloat16()).view(state.shape).mean(1)

    residual, norm, delta, projected, gates = (x.to(device) for x in (residual, norm, delta, projected, gates))
    ours = (
        kernels.norm_streams(residual, delta[:, 3:] if has_delta else None, norm, EPS),
        kernels.activate_gates(projected[:, : rank + streams * injects], residual, rank, streams),
        kernels.gated_mean(normed.bfloat16().to(device), gates[:, 5:], streams),
    )
    for result, expected in zip(ours, (normed, low * low.sigmoid(), mean), strict=True):
        assert result.dtype == torch.bfloat16
        torch.testing.assert_close(result.cpu().double(), expected, rtol=2**-8, atol=1e-5)
    expected = torch.cat((state.flatten(1), weights, torch.full((tokens, TAIL - streams), torch.nan)), 1)
    torch.testing.assert_close(residual.cpu(), expected.float(), equal_nan=True)


@every_case
def test_the_reference(case):
    check(reference, "cpu", *case)


@every_case
def test_triton(triton_device, case):
    check(gpu, triton_device, *case)


@every_target
def test_they_compile_at_the_published_size(target):
    residual, norm = torch.empty(3, 4 * 2560 + TAIL), torch.empty(4, 2560)
    with compiled_for(target) as kernels:
        normed = gpu.norm_streams(residual, torch.empty(3, 2560), norm, EPS)
        gpu.activate_gates(torch.empty(3, 328)[:, :324], residual, 320, 4)
        gpu.gated_mean(normed, torch.empty(3, 4 * 2560), 4)
    assert len(kernels) == 3
