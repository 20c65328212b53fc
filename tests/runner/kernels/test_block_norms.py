"""Gemma's further norms, its routing and its cap, in each backend, against float64."""

from contextlib import closing

import pytest
import torch

from kt_service.common.settings import Settings
from kt_service.runner.kernels.block_norms import join_branches, norm_values, split_branches, with_keys_as_values
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.logit_cap import cap_logits
from kt_service.runner.kernels.routing import scaled_route
from kt_service.runner.kernels.torch_backend import TorchBackend
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources

EPS = 0.1
SIZES = torch.tensor([[0.01], [1], [300]])  # of three tokens' values


@pytest.fixture
def backends(triton_device):
    torch.manual_seed(0)
    with closing(CpuBackend(Settings(model=""))) as engine:
        yield TorchBackend(triton_device), TritonBackend(triton_device), engine


def unit(x):
    return x.double() / (x.double().square().mean(-1, keepdim=True) + EPS).sqrt()


def between_nans(x, device):
    """A copy that is some columns of wider rows, and those rows."""
    whole = torch.nn.functional.pad(x, (16, 3), value=torch.nan).to(device)
    return whole[:, 16:-3], whole


def assert_holds(whole, exact):
    expected = between_nans(exact.float(), "cpu")[1]
    torch.testing.assert_close(whole.cpu(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(("heads", "dim"), [(3, 48), (2, 512)])
def test_the_values_norm(backends, heads, dim):
    values = torch.randn(3, heads, dim) * SIZES[..., None] * torch.arange(1, heads + 1)[:, None]
    for backend in backends:
        own, whole = between_nans(values.flatten(1), backend.device)
        backend.operation(norm_values)(own, dim, EPS)
        assert_holds(whole, unit(values).flatten(1))


@pytest.mark.parametrize(("kv_heads", "dim"), [(3, 48), (1, 512)])
def test_keys_that_are_values_too(backends, kv_heads, dim):
    qk = torch.randn(3, 5, dim) * SIZES[..., None] * torch.arange(1, 6)[:, None]
    expected = torch.cat((qk, unit(qk[:, -kv_heads:])), 1).flatten(1).float()
    for backend in backends:
        qkv = backend.operation(with_keys_as_values)(between_nans(qk.flatten(1), backend.device)[0], kv_heads, dim, EPS)
        torch.testing.assert_close(qkv.cpu(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("hidden", [41, 2816])
def test_the_branches_inputs(backends, hidden):
    (residual, delta), weights = torch.randn(2, 3, hidden) * SIZES, torch.randn(4, hidden)
    exact = residual + unit(delta) * weights[0]
    for backend in backends:
        (own, whole), (added, _) = (between_nans(x, backend.device) for x in (residual, delta))
        inputs = backend.operation(split_branches)(own, added, weights.to(backend.device), EPS)
        assert_holds(whole, exact)
        for ours, weight in zip(inputs, weights[1:], strict=True):
            assert ours.dtype == torch.bfloat16 and ours.is_contiguous()
            torch.testing.assert_close(ours.cpu().double(), unit(exact) * weight, rtol=2**-8 + 1e-5, atol=1e-5)


@pytest.mark.parametrize("hidden", [41, 2816])
def test_the_branches_outputs(backends, hidden):
    residual, dense, routed = torch.randn(3, 3, hidden) * torch.stack((SIZES, SIZES, SIZES.flip(0)))
    weights, scale = torch.randn(3, hidden), torch.tensor([0.3])
    exact = scale * unit(unit(dense) * weights[0] + unit(routed) * weights[1]) * weights[2]
    for backend in backends:
        own, wholes = zip(*(between_nans(x, backend.device) for x in (residual, dense, routed)), strict=True)
        delta = backend.operation(join_branches)(*own, weights.to(backend.device), scale.to(backend.device), EPS)
        assert delta.data_ptr() == own[1].data_ptr()
        assert_holds(wholes[0], residual * scale)
        assert_holds(wholes[1], exact)


@pytest.mark.parametrize(("experts", "top_k"), [(7, 5), (128, 8)])
def test_each_expert_has_its_scale(backends, experts, top_k):
    logits, scales = 3 * torch.randn(3, experts), 0.5 + torch.rand(experts)
    shares, ids = logits.double().softmax(-1).topk(top_k)
    for backend in backends:
        own = between_nans(logits, backend.device)[0]
        chosen, weights = backend.operation(scaled_route)(own, top_k, scales.to(backend.device))
        torch.testing.assert_close(chosen.cpu(), ids.int())
        torch.testing.assert_close(weights.cpu(), (shares / shares.sum(1, keepdim=True) * scales[ids]).float())


def test_the_logits_cap(backends):
    logits = torch.randn(3, 1031) * SIZES * 20
    logits[0, 5] = torch.nan  # which the sampler must still see
    for backend in backends:
        own, whole = between_nans(logits, backend.device)
        assert backend.operation(cap_logits)(own, 30).data_ptr() == own.data_ptr()
        assert_holds(whole, 30 * (logits.double() / 30).tanh())


@every_target
def test_they_compile_once_for_any_row_count_and_spill_nothing(target):
    on_triton = TritonBackend(torch.device("cpu")).operation
    with compiled_for(target) as kernels:
        for rows in (1, 3, 16):
            x, weights = torch.empty(rows, 2816), torch.empty(4, 2816)
            on_triton(norm_values)(x[:, -1024:], 512, EPS)
            on_triton(with_keys_as_values)(x[:, :2560], 2, 512, EPS)
            on_triton(split_branches)(x, x, weights, EPS)
            on_triton(join_branches)(x, x, x, weights, torch.empty(1), EPS)
            on_triton(scaled_route)(x[:, :128], 8, x[0])
            on_triton(cap_logits)(torch.empty(rows, 262144), 30)
    assert [resources(kernel)["STACK"] for kernel in kernels] == [0] * 6
