"""The Triton norm, activation and routing against the torch reference."""

import pytest
import torch

from kt_service.checkpoint.config import Routing
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources

TORCH = TorchBackend(torch.device("cpu"))
ACTIVATIONS = ["swiglu", "gpt_oss", "gelu", "gelu_tanh"]
ROUTERS = {  # experts, top_k, routing, whether there is a bias
    "softmax": (128, 8, Routing(), False),
    "few": (7, 7, Routing(renormalize=False), False),
    "many": (512, 10, Routing(), False),
    "sigmoid": (384, 8, Routing(scores="sigmoid", scale=2.827), True),
    "sqrt_softplus": (256, 6, Routing(scores="sqrt_softplus", scale=1.5), True),
    "groups": (256, 8, Routing(scores="sigmoid", scale=2.5, groups=8, kept_groups=4, group_best=2), True),
    "ragged groups": (60, 6, Routing(renormalize=False, scale=16, groups=5, kept_groups=2), False),
}


@pytest.fixture
def kernels(triton_device):
    torch.manual_seed(0)
    return TritonBackend(triton_device)


@pytest.mark.parametrize(("width", "has_delta"), [(96, False), (41, True), (2880, True)])
def test_add_norm_on_slices_of_wider_rows(kernels, width, has_delta):
    theirs, deltas, weight = torch.randn(5, width + 8), torch.randn(5, width + 3), torch.randn(width)

    def run(backend, residual):
        delta = deltas.to(backend.device)[:, 3:] if has_delta else None
        return backend.add_norm(residual[:, :width], delta, 0.3, weight.to(backend.device), 0.1).cpu()

    ours = theirs.to(kernels.device, copy=True)
    torch.testing.assert_close(run(kernels, ours), run(TORCH, theirs), rtol=2**-7, atol=1e-6)
    torch.testing.assert_close(ours.cpu(), theirs)


@pytest.mark.parametrize("limit", [0, 1.5])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate(kernels, activation, limit):
    gate_up = torch.randn(3, 2 * 1031) * 3
    gate_up[0, :3] = torch.tensor([-200, 200, torch.nan])
    ours = kernels.activate(gate_up.to(kernels.device), activation, limit).cpu()
    theirs = TORCH.activate(gate_up, activation, limit)
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-5, equal_nan=True)


def test_the_sigmoid_gate(kernels):
    x, wider = torch.randn(3, 1100).bfloat16(), torch.randn(3, 1105) * torch.tensor([[1], [6], [40]])
    exact = x.double() / (1 + (-wider[:, 5:].double()).exp())
    for backend in (kernels, TORCH):
        out = backend.sigmoid_gate(x.to(backend.device), wider.to(backend.device)[:, 5:])
        assert out.dtype == torch.bfloat16
        torch.testing.assert_close(out.cpu().double(), exact, rtol=2**-8 + 1e-4, atol=1e-20)


@pytest.mark.parametrize("has_gate", [False, True])
def test_the_shared_expert_joins_the_routed_ones(kernels, has_gate):
    shared, routed, logits = torch.randn(3, 1031), torch.randn(3, 1031), torch.randn(3, 9) * 4
    exact = shared.double() / (1 + (-logits[:, -1:].double()).exp() * has_gate) + routed
    for backend in (kernels, TORCH):
        gate = logits.to(backend.device)[:, -1:] if has_gate else None
        ours = backend.add_shared(shared.to(backend.device, copy=True), gate, routed.to(backend.device))
        torch.testing.assert_close(ours.cpu(), exact.float())


@pytest.mark.parametrize("router", ROUTERS)
def test_route(kernels, router):
    experts, top_k, routing, has_bias = ROUTERS[router]
    logits = torch.randn(4, experts + 3) * 2 - torch.tensor([0, 0, 4, 20])[:, None]
    bias = torch.randn(experts) * 0.1 - 0.5

    def run(backend):
        their_bias = bias.to(backend.device) if has_bias else None
        return backend.route(logits.to(backend.device)[:, :experts], top_k, routing, their_bias)

    torch.testing.assert_close(run(kernels), run(TORCH), rtol=2e-5, atol=0, check_device=False)


@pytest.mark.parametrize("router", ["few", "sigmoid", "groups", "ragged groups"])
def test_any_logits_give_distinct_ids_within_range(kernels, router):
    experts, top_k, routing, _ = ROUTERS[router]
    logits = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0, 1])[:, None].repeat(1, experts)
    logits[-1, ::3] = torch.nan
    ids, _ = kernels.route(logits.to(kernels.device), top_k, routing, None)
    assert all(len(set(row) & set(range(experts))) == top_k for row in ids.tolist())


@every_target
def test_they_compile_once_for_any_row_count_and_spill_nothing(target):
    backend, routers = TritonBackend(torch.device("cpu")), ["many", "sqrt_softplus", "groups"]
    with compiled_for(target) as kernels:
        for rows in (1, 3, 16):
            x = torch.empty(rows, 7168)
            backend.add_norm(x, x, 1, x[0], 1e-6)
            backend.add_norm(x, None, 1, x[0], 1e-6)
            for activation in ACTIVATIONS:
                backend.activate(x, activation, 7)
            for experts, top_k, routing, has_bias in map(ROUTERS.get, routers):
                backend.route(x[:, :experts], top_k, routing, x[0] if has_bias else None)
    assert [resources(kernel)["STACK"] for kernel in kernels] == [0] * (2 + len(ACTIVATIONS) + len(routers))
