"""GatedDeltaNet's kernels, in torch and Triton, against its definition: one row at a time, in float64."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn.functional import pad, silu, softplus

from kt_service.checkpoint.families.qwen3_5_moe import DeltaNetConfig
from kt_service.runner.kernels import delta_net as reference
from kt_service.runner.kernels.gpu import delta_net as gpu
from kt_service.runner.scheduler.groups import SPARE_PAGE
from tests.runner.kernels.batches import batch_of
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources

RAGGED = DeltaNetConfig(key_heads=2, key_dim=24, value_heads=4, value_dim=40, taps=4)
PUBLISHED = DeltaNetConfig(key_heads=16, key_dim=128, value_heads=32, value_dim=128, taps=4)
PAGES = 6
# Each step gives the rows of the sequences that own these pages. The first and third have edges of both chunk sizes.
STEPS = [{4: 67, 1: 2, 2: 1}, {4: 1, 1: 1, 2: 1, 5: 1}, {5: 2, 1: 32, 4: 1, 2: 33}, {2: 1, 1: 1, 5: 1, 4: 1}]
CPU = torch.device("cpu")
FP32, TF32 = 2e-5, 6e-3  # of a head's error in one row, as a share of its usual size


def state_batch(spans, pages, device):
    """`spans` holds each sequence's positions."""
    table = torch.tensor(pages, device=device)[:, None]
    return batch_of(table, [span.start for span in spans], [span.stop for span in spans], page_tokens=0)


def run_in_steps(operation, inputs, page_shape, device, steps=STEPS):
    """Each page's outputs. Pages start as NaN, rows are strided, and a decode has two rows of padding."""
    pages = torch.full((PAGES, *page_shape), math.nan, device=device)
    done, outputs = dict.fromkeys(inputs, 0), {page: [] for page in inputs}
    for step in steps:
        spans = [range(done[page], done[page] + rows) for page, rows in step.items()]
        padding = 2 if set(step.values()) == {1} else 0
        batch = state_batch(spans + [range(1)] * padding, [*step, *[SPARE_PAGE] * padding], device)
        x = torch.cat([inputs[page][span] for page, span in zip(step, spans, strict=True)])
        out = operation(pad(x, (0, 3, 0, padding), value=math.nan).to(device)[:, :-3], batch, pages).cpu()
        for page, rows in zip(step, out[: len(x)].split(list(step.values())), strict=True):
            outputs[page].append(rows)
            done[page] += len(rows)
    assert pages[3].isnan().all()
    return {page: torch.cat(parts) for page, parts in outputs.items()}


def random_inputs(width, steps=STEPS):
    torch.manual_seed(0)
    return {page: torch.randn(sum(step.get(page, 0) for step in steps), width) for page in steps[-1]}


def check_convolution(kernels, device, count):
    inputs = random_inputs(RAGGED.channels + 7)
    taps = torch.randn(count, RAGGED.channels + 7)
    outputs = run_in_steps(lambda x, *rest: kernels.convolve(x, taps.to(device), *rest), inputs, taps[1:].shape, device)
    for page, x in inputs.items():
        windows = pad(x.double(), (0, 0, count - 1, 0)).unfold(0, count, 1)
        torch.testing.assert_close(outputs[page], silu((windows * taps.T).sum(-1)).float())


@dataclass(frozen=True)
class Case:
    rates: tuple = (0.001, 0.02, 0.5, 300.0)
    shared: float = 0.0  # added to every k. Keys that are nearly equal make the triangular system hard
    strength: float = 0.0  # added to every b


CASES = {"all speeds of decay": Case(), "a repeated key": Case((1e-4,) * 4, shared=10, strength=4)}


def defined_delta_rule(x, rates, biases, net):
    keys = net.key_heads * net.key_dim
    state, outputs = torch.zeros(net.value_heads, net.key_dim, net.value_dim).double(), []
    key_head = torch.arange(net.value_heads) * net.key_heads // net.value_heads
    for row in x.double():
        q, k, v, a, b = row.split([keys, keys, net.value_width, net.value_heads, net.value_heads])
        q, k = (part.view(net.key_heads, -1)[key_head] for part in (q, k))
        q, k = (part / (part.square().sum(1, keepdim=True) + 1e-6).sqrt() for part in (q, k))
        state = state * torch.exp(-rates * softplus(a + biases))[:, None, None]
        error = v.view(net.value_heads, -1) - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("h,hk,hv->hkv", b.sigmoid(), k, error)
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / math.sqrt(net.key_dim))
    return torch.stack(outputs)


def check_delta_rule(kernels, device, case, bound, net=RAGGED, steps=STEPS):
    inputs, keys = random_inputs(net.channels + 2 * net.value_heads, steps), net.key_heads * net.key_dim
    for x in inputs.values():
        x[:, keys : 2 * keys] += case.shared
        x[:, -net.value_heads :] += case.strength
    rates, biases = torch.tensor(case.rates).repeat(net.value_heads // 4), torch.randn(net.value_heads)
    decay = reference.Decay(rates.to(device), biases.to(device))

    def operation(x, *rest):
        return kernels.delta_rule(x[:, : net.channels], x[:, net.channels :], decay, *rest)

    outputs = run_in_steps(operation, inputs, (net.value_heads, net.key_dim, net.value_dim), device, steps)
    expected = torch.cat([defined_delta_rule(x, rates, biases, net) for x in inputs.values()])
    errors = (torch.cat(list(outputs.values())) - expected).norm(dim=2)
    sizes = expected.norm(dim=2)
    assert (errors / sizes.maximum(sizes.mean(0))).max() < bound


@pytest.mark.parametrize("taps", [2, 4, 6])
def test_the_torch_convolution(taps):
    check_convolution(reference, CPU, taps)


@pytest.mark.parametrize("taps", [2, 4, 6])
def test_the_triton_convolution(triton_device, taps):
    check_convolution(gpu, triton_device, taps)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_torch_delta_rule(case):
    check_delta_rule(reference, CPU, case, FP32)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_triton_delta_rule(triton_device, case):
    check_delta_rule(gpu, triton_device, case, TF32)


def test_a_triton_decode_rounds_nothing(triton_device):
    check_delta_rule(gpu, triton_device, Case(), FP32, steps=[{2: 1}, {1: 1, 2: 1}, {2: 1, 1: 1}])


@pytest.mark.gpu
def test_the_triton_delta_rule_at_the_published_size():
    check_delta_rule(gpu, torch.device("cuda"), Case(), TF32, PUBLISHED, [{1: 700, 2: 5}, *STEPS])


def test_a_triton_decode_reads_no_spans_on_the_host(triton_device):
    """As in the replay of a graph that was captured on padding."""
    net, results = RAGGED, []
    x, ab, taps = torch.randn(2, net.channels), torch.randn(2, 8), torch.randn(4, net.channels)
    tails, states = torch.randn(PAGES, 3, net.channels), torch.randn(PAGES, 4, net.key_dim, net.value_dim)
    for kernels, device in ((reference, CPU), (gpu, triton_device)):
        batch = state_batch([range(9, 10), range(1)], [2, 1], device)
        if kernels is gpu:
            batch = replace(batch, spans=batch.spans.to("meta"))
        decay = reference.Decay(*torch.full((2, 4), 0.1, device=device))
        qkv = kernels.convolve(x.to(device), taps.to(device), batch, tails.to(device, copy=True))
        results.append(kernels.delta_rule(qkv, ab.to(device), decay, batch, states.to(device, copy=True)).cpu())
    torch.testing.assert_close(*results)


@every_target
def test_they_compile_and_a_decode_spills_no_registers(target):
    net = PUBLISHED
    taps, tails = torch.empty(net.taps, net.channels), torch.empty(2, net.taps - 1, net.channels)
    states, decay = torch.empty(2, net.value_heads, net.key_dim, net.value_dim), reference.Decay(*torch.empty(2, 32))
    with compiled_for(target) as kernels:
        for rows in (1, 100):
            batch, qkvz = state_batch([range(rows)], [1], CPU), torch.empty(rows, net.channels + net.value_width)
            qkv = gpu.convolve(qkvz[:, : net.channels], taps, batch, tails)
            gpu.delta_rule(qkv, torch.empty(rows, 2 * net.value_heads), decay, batch, states)
    spills = [resources(kernel)["STACK"] for kernel in kernels]
    assert len(spills) == 5 and spills[:2] == [0, 0] and max(spills) <= 256
