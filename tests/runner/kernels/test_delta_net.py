"""GatedDeltaNet's kernels, in torch, Triton and the engine, against its definition: one row at a time, in float64."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad, silu, softplus

from kt_service.checkpoint.families.qwen3_5_moe import DeltaNetConfig
from kt_service.common.settings import Settings
from kt_service.runner.kernels import delta_net as reference
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu import delta_net as gpu
from kt_service.runner.scheduler.groups import SPARE_PAGE
from tests.runner.kernels.batches import batch_of
from tests.runner.kernels.peak_bytes import PeakBytes
from tests.runner.kernels.triton_harness import compiled_for, every_target, machine_code, resources

RAGGED = DeltaNetConfig(key_heads=2, key_dim=24, value_heads=4, value_dim=40, taps=4)
PUBLISHED = DeltaNetConfig(key_heads=16, key_dim=128, value_heads=32, value_dim=128, taps=4)
PAGES = 6
# Each step gives the rows of the sequences that own these pages. The first and third have edges of both chunk sizes.
STEPS = [{4: 67, 1: 2, 2: 1}, {4: 1, 1: 1, 2: 1, 5: 1}, {5: 2, 1: 32, 4: 1, 2: 33}, {2: 1, 1: 1, 5: 1, 4: 1}]
CPU = torch.device("cpu")
FP32, FP16 = 2e-5, 6e-3  # of a head's error, as a share of its usual size


@dataclass(frozen=True)
class Case:
    rates: tuple = (0.001, 0.02, 0.5, 300.0)
    shared: float = 0.0  # added to every k. Keys that are nearly equal make the triangular system hard
    strength: float = 0.0  # added to every b
    values: float = 1.0  # multiplies every v
    taps: int = 4


CASES = {
    "all speeds of decay": Case(),
    "a repeated key": Case((1e-4,) * 4, shared=10, strength=4, taps=2),
    "large values": Case(values=300, taps=6),
    "small values": Case(values=1e-2, strength=-2),
}


def state_batch(spans, pages, device):
    """`spans` holds each sequence's positions."""
    table = torch.tensor(pages, device=device)[:, None]
    return batch_of(table, [span.start for span in spans], [span.stop for span in spans], page_tokens=0)


def random_layer(net, case, steps):
    """Gives the weights, and the rows of each page's sequence: q, k, v, z, a and b."""
    torch.manual_seed(0)
    keys, width = net.key_heads * net.key_dim, net.channels + net.value_width + 2 * net.value_heads
    inputs = {page: torch.randn(sum(step.get(page, 0) for step in steps), width) for page in steps[-1]}
    for x in inputs.values():
        x[:, keys : 2 * keys] += case.shared
        x[:, 2 * keys : net.channels] *= case.values
        x[:, -net.value_heads :] += case.strength
    rates, biases = torch.tensor(case.rates).repeat(net.value_heads // 4), torch.randn(net.value_heads)
    taps, norm = torch.randn(case.taps, net.channels), torch.randn(net.value_dim)
    return reference.DeltaNetWeights(taps, rates, biases, norm, 1e-6), inputs


def run_in_steps(kernels, device, net, weights, inputs, steps):
    """Each page's outputs and last state. Pages start as NaN, rows are strided, and a decode has rows of padding."""
    recent = torch.full((PAGES, *weights.taps.shape), math.nan, device=device)
    states = torch.full((PAGES, net.value_heads, net.key_dim, net.value_dim), math.nan, device=device)
    weights = reference.DeltaNetWeights(*(x.to(device) if torch.is_tensor(x) else x for x in vars(weights).values()))
    done, outputs = dict.fromkeys(inputs, 0), {page: [] for page in inputs}
    for step in steps:
        spans = [range(done[page], done[page] + rows) for page, rows in step.items()]
        padding = 2 if set(step.values()) == {1} else 0
        batch = state_batch(spans + [range(1)] * padding, [*step, *[SPARE_PAGE] * padding], device)
        if kernels is gpu:  # a replayed graph sees only the device's
            batch = replace(batch, spans=batch.spans.to("meta"))
        x = torch.cat([inputs[page][span] for page, span in zip(step, spans, strict=True)])
        strided = pad(x, (0, 3, 0, padding), value=math.nan).to(device)[:, :-3]
        out = kernels.gated_delta_net(strided, weights, batch, recent, states).cpu()
        for page, rows in zip(step, out[: len(x)].split(list(step.values())), strict=True):
            outputs[page].append(rows)
            done[page] += len(rows)
    assert recent[3].isnan().all() and states[3].isnan().all()
    return {page: (torch.cat(parts), states[page].cpu()) for page, parts in outputs.items()}


def defined(x, weights, net):
    """Gives the rule's outputs, what the norm and the gate multiply them by, and the last state."""
    keys, heads = net.key_heads * net.key_dim, net.value_heads
    qkv, z, a, b = x.double().split([net.channels, net.value_width, heads, heads], 1)
    windows = pad(qkv, (0, 0, len(weights.taps) - 1, 0)).unfold(0, len(weights.taps), 1)
    state, outputs = torch.zeros(heads, net.key_dim, net.value_dim).double(), []
    key_head = torch.arange(heads) * net.key_heads // heads
    decays = torch.exp(-weights.rates * softplus(a + weights.biases))
    for row, decay, strength in zip(silu((windows * weights.taps.T).sum(-1)), decays, b.sigmoid(), strict=True):
        q, k, v = row.split([keys, keys, net.value_width])
        q, k = (part.view(net.key_heads, -1)[key_head] for part in (q, k))
        q, k = (part / (part.square().sum(1, keepdim=True) + 1e-6).sqrt() for part in (q, k))
        state = state * decay[:, None, None]
        error = v.view(heads, -1) - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("h,hk,hv->hkv", strength, k, error)
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / math.sqrt(net.key_dim))
    mixed = torch.stack(outputs)
    factors = (mixed.square().mean(2, keepdim=True) + weights.eps).rsqrt() * weights.norm * silu(z).view(mixed.shape)
    return mixed, factors, state


def largest_error(kernels, device, case, net=RAGGED, steps=STEPS):
    """Of any head's output or last state, beyond the output's rounding to BF16."""
    weights, inputs = random_layer(net, case, steps)
    expected = {page: defined(x, weights, net) for page, x in inputs.items()}
    usual = torch.cat([mixed for mixed, _, _ in expected.values()]).norm(dim=2).mean(0)
    errors = []
    for page, (out, state) in run_in_steps(kernels, device, net, weights, inputs, steps).items():
        mixed, factors, last = expected[page]
        beyond = ((out.view(mixed.shape) / factors - mixed).abs() - 2**-8 * mixed.abs()).clamp(min=0)
        errors.append((beyond.norm(dim=2) / mixed.norm(dim=2).maximum(usual)).max())
        errors.append(((state - last).norm(dim=(1, 2)) / last.norm(dim=(1, 2))).max())
    return torch.stack(errors).max()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_in_torch(case):
    assert largest_error(reference, CPU, case) < FP32


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * ("values" in name)) for name in CASES])
def test_in_triton(triton_device, name):
    assert largest_error(gpu, triton_device, CASES[name]) < FP16


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_in_the_engine(case):
    with closing(CpuBackend(Settings(model=""))) as kernels:
        native = SimpleNamespace(gated_delta_net=kernels.operation(reference.gated_delta_net))
        assert largest_error(native, CPU, case) < FP32
        assert largest_error(native, CPU, case, replace(PUBLISHED, key_heads=1, value_heads=4)) < FP32


def test_a_triton_decode_rounds_only_its_output(triton_device):
    assert largest_error(gpu, triton_device, Case(), steps=[{2: 1}] * 4 + [{1: 1, 2: 1}, {2: 1, 1: 1}]) < FP32


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_in_triton_at_the_published_size(case):
    assert largest_error(gpu, torch.device("cuda"), replace(case, taps=4), PUBLISHED, [{1: 700, 2: 5}, *STEPS]) < FP16


@pytest.mark.parametrize("kernels", [reference, gpu], ids=["torch", "triton"])
def test_a_prefill_stays_within_the_bytes_of_its_rows(kernels, monkeypatch):
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *args, **options: None)
    net = replace(PUBLISHED, key_heads=2, value_heads=4)
    weights, inputs = random_layer(net, Case(), [{1: 512}])
    recent, states = torch.empty(2, 4, net.channels), torch.empty(2, net.value_heads, net.key_dim, net.value_dim)
    with PeakBytes() as used:
        kernels.gated_delta_net(inputs[1].clone(), weights, state_batch([range(512)], [1], CPU), recent, states)
    assert 0.5 < used.peak / (512 * kernels.row_bytes(inputs[1].shape[1])) <= 1


@every_target
def test_a_decode_spills_no_registers_and_a_prefill_uses_tensor_cores(target):
    net = PUBLISHED
    weights, inputs = random_layer(net, Case(), [{1: 100}])
    recent, states = torch.empty(2, 4, net.channels), torch.empty(2, net.value_heads, net.key_dim, net.value_dim)
    with compiled_for(target) as kernels:
        for rows in (1, 100):
            gpu.gated_delta_net(inputs[1][:rows], weights, state_batch([range(rows)], [1], CPU), recent, states)
    spills = [resources(kernel)["STACK"] for kernel in kernels]
    assert len(spills) == 6 and spills[0] == 0 and max(spills) <= 32
    assert all("MMA" in machine_code(kernel) for kernel in kernels[3:5])
