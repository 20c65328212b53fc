"""The native operations against the torch reference."""

import os
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.checkpoint.config import Routing
from kt_service.checkpoint.formats import BF16, Matrix
from kt_service.common.records import PAGE_TOKENS
from kt_service.common.settings import Settings
from kt_service.runner.kernels import gated_residual
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.hyper_connections import TAIL
from kt_service.runner.kernels.mla import MLAHeads
from kt_service.runner.kernels.sampling import logprobs_of
from kt_service.runner.kernels.torch_backend import AttentionScoring, KVPages, TorchBackend
from tests.engine.harness import CPUS, every_isa
from tests.runner.kernels.batches import assert_same_pages, batch_of, every_cache, poison_of, poisoned_pages
from tests.runner.kernels.stacks import STACKS, random_stack

TORCH = TorchBackend(torch.device("cpu"))


@pytest.fixture
def native(isa):
    kernels = CpuBackend(Settings(model=""))
    kernels.dense = _engine.Dense(isa, CPUS[:2])  # the flag does not offer every build
    torch.manual_seed(0)
    return kernels


def assert_same_bf16(ours, theirs):
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=2**-7, atol=1e-5)


@every_isa
@pytest.mark.parametrize(("tokens", "rows", "depth"), [(1, 131, 96), (3, 64, 160), (37, 203, 288), (700, 7, 32)])
def test_linear_and_embed(native, tokens, rows, depth):
    x, weight = torch.randn(tokens, depth).bfloat16(), torch.randn(rows, depth).bfloat16()
    matrix = native.load_matrix([Matrix(BF16, weight.view(torch.int16).numpy().view(bfloat16))])
    torch.testing.assert_close(native.linear(x, matrix).double(), x.double() @ weight.double().T, rtol=1e-5, atol=1e-4)
    ids = torch.tensor([rows - 1, 0, rows // 2], dtype=torch.int32)
    assert torch.equal(native.embed(ids, matrix), TORCH.embed(ids, weight))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        native.embed(ids + 1, matrix)


@every_isa
@pytest.mark.parametrize("tokens", [1, 3, 300])
@pytest.mark.parametrize("stack", STACKS)
def test_a_stack_of_several_encodings(native, stack, tokens):
    parts, values = random_stack(*STACKS[stack])
    x = torch.randn(tokens, values.shape[1]).bfloat16()
    errors = native.linear(x, native.load_matrix(parts)) - x.double() @ values.T
    assert (errors.abs() <= 0.004 * x.double().abs() @ values.abs().T).all()  # block formats round their inputs


@every_isa
def test_a_lone_row_is_prepared_anew_for_each_format(isa):
    parts, _ = random_stack(128, [(format, 64) for format in ("mxfp4", "nvfp4", "int4", "uint4", "q4_0", "q4_k")])
    x, dense = torch.randn(1, 128).bfloat16(), _engine.Dense(isa, CPUS[:1])
    bits, matrices = x.view(torch.int16).numpy(), list(map(_engine.DenseMatrix, parts))
    alone = [torch.from_numpy(dense.linear(bits, [matrix])) for matrix in matrices]
    assert torch.equal(torch.from_numpy(dense.linear(bits, matrices)), torch.cat(alone, 1))


@every_isa
@pytest.mark.parametrize("has_delta", [False, True])
def test_add_norm(native, has_delta):
    ours, weight = torch.randn(35, 96), torch.randn(96)
    theirs, delta = ours.clone(), torch.randn(35, 128)[:, :96] if has_delta else None
    assert_same_bf16(native.add_norm(ours, delta, 0.3, weight, 0.1), TORCH.add_norm(theirs, delta, 0.3, weight, 0.1))
    torch.testing.assert_close(ours, theirs)


@every_isa
@pytest.mark.parametrize(
    ("routing", "has_bias"),
    [
        (Routing(False), False),
        (Routing(True), False),
        (Routing(True), True),
        (Routing(False, scale=16, groups=6, kept_groups=3), False),
        (Routing(True, "sigmoid", 2.5, 6, 2, 2), True),
        (Routing(False, "sigmoid"), False),
        (Routing(True, "sqrt_softplus", 1.5), True),
    ],
)
def test_route(native, routing, has_bias):
    logits = (torch.randn(140, 64) * 3)[:, :18]
    options = 5, routing, torch.rand(18) if has_bias else None
    for ours, theirs in zip(native.route(logits, *options), TORCH.route(logits, *options), strict=True):
        torch.testing.assert_close(ours, theirs)
    ids, _ = native.route(torch.full((1, 18), torch.nan), *options)
    assert ids.tolist() == [[0, 1, 2, 3, 4]]


@every_isa
@pytest.mark.parametrize(("activation", "limit"), [("swiglu", 0), ("gpt_oss", 1.5), ("gelu", 0), ("gelu_tanh", 2)])
def test_activate(native, activation, limit):
    gate_up = torch.randn(5, 100)[:, :86] * 2
    assert_same_bf16(native.activate(gate_up, activation, limit), TORCH.activate(gate_up, activation, limit))


@every_isa
def test_gates(native):
    x, gate, routed = torch.randn(3, 5, 43)
    assert_same_bf16(native.sigmoid_gate(x.bfloat16(), gate), TORCH.sigmoid_gate(x.bfloat16(), gate))
    torch.testing.assert_close(*(each.add_shared(x.clone(), gate[:, -1:], routed) for each in (native, TORCH)))


@every_isa
def test_the_gated_residual(native):
    streams, width, rank = 4, 43, 10
    start, delta, norm = torch.randn(5, streams * width + TAIL), torch.randn(5, width), torch.randn(streams, width)
    projected, gates, results = torch.randn(5, rank + streams), torch.randn(5, streams * width), []
    for kernels in (native, TORCH):
        residual = start.clone()
        normed = kernels.operation(gated_residual.norm_streams)(residual, delta, norm, 0.1)
        low = kernels.operation(gated_residual.activate_gates)(projected, residual, rank, streams)
        mean = kernels.operation(gated_residual.gated_mean)(start[:, :-TAIL].bfloat16(), gates.clone(), streams)
        results.append((residual, torch.cat((normed, low, mean), 1)))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert_same_bf16(results[0][1], results[1][1])


def test_operations_are_found_by_name():
    with closing(CpuBackend(Settings(model=""))) as kernels:
        assert kernels.operation(gated_residual.gated_mean).func.__module__.endswith("cpu.gated_residual")
        assert kernels.operation(MLAHeads).__module__.endswith("cpu.mla")
        assert kernels.operation(gated_residual.new_residual) is gated_residual.new_residual
        assert kernels.operation(logprobs_of) is logprobs_of


def poisoned_behind(cache, page_table, starts, window):
    """A copy with NaN at every position that the window has passed."""
    keys, values = cache.keys.clone(), cache.values.clone()
    for pages, start in zip(page_table, starts, strict=True):
        behind = torch.arange(max(0, start + 1 - window) if window else 0)
        page, place = pages[behind // PAGE_TOKENS], behind % PAGE_TOKENS
        keys[page, :, :, place] = values[page, :, place] = poison_of(keys.dtype)
    return KVPages(keys, values)


@every_isa
@every_cache
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rope_dims", "has_norms", "scoring"),
    [
        (6, 2, 80, 80, True, AttentionScoring(0.4)),
        (2, 2, 16, 16, False, AttentionScoring(0.4)),
        (8, 1, 32, 12, True, AttentionScoring(0.4, cap=1.5)),
        (6, 3, 48, 24, False, AttentionScoring(0.4, 21, sinks=torch.tensor([3.0, -2, 0, 90, 1, -90]))),
        (2, 2, 16, 16, False, AttentionScoring(0.4, 1)),
        pytest.param(8, 1, 512, 512, True, AttentionScoring(0.1), marks=pytest.mark.long),
        (2, 2, 16, 2, True, AttentionScoring(0.4, 260, 30.0, torch.tensor([4.0, 6]))),
    ],
)
def test_attention_over_scattered_poisoned_pages(native, heads, kv_heads, dim, rope_dims, has_norms, scoring, dtype):
    page_table = torch.randperm(60).view(3, 20)
    ours, theirs = (poisoned_pages(60, kv_heads, dim, dtype) for _ in range(2))
    norms = torch.randn(2, dim) if has_norms else None
    for starts, ends in (((0, 0, 0), (250, 17, 1)), ((250, 17, 1), (271, 18, 16)), ((271, 18, 16), (272, 19, 17))):
        batch = batch_of(page_table, starts, ends)
        qkv, angles = (
            torch.randn(len(batch.cache_slots), (heads + 2 * kv_heads) * dim),
            torch.randn(len(batch.cache_slots), rope_dims // 2),
        )
        cos_sin = torch.cat((angles.cos(), angles.sin()), 1)
        q = native.rope_and_cache(qkv, cos_sin, norms, 0.1, batch, ours)
        torch.testing.assert_close(q, TORCH.rope_and_cache(qkv, cos_sin, norms, 0.1, batch, theirs))
        assert_same_pages(ours, theirs)
        seen = poisoned_behind(ours, page_table, starts, scoring.window)
        assert_same_bf16(native.attention(q, scoring, batch, seen), TORCH.attention(q, scoring, batch, ours))
    with pytest.raises(ValueError, match="outside the cache"):
        native.attention(q, AttentionScoring(0.4), replace(batch, page_table=batch.page_table + 60), ours)
    with pytest.raises(ValueError, match="sinks must have shape"):
        native.attention(q, AttentionScoring(0.4, sinks=torch.zeros(heads + 1)), batch, ours)
    with pytest.raises(ValueError, match="at most the head size"):
        native.rope_and_cache(qkv, torch.zeros(len(qkv), dim + 2), norms, 0.1, batch, ours)


def test_a_step_gives_the_caller_its_cpus_and_threads_back():
    before = os.sched_getaffinity(0), torch.get_num_threads()
    with pytest.raises(KeyError), CpuBackend(Settings(model="")).step():
        assert (len(os.sched_getaffinity(0)), torch.get_num_threads()) == (1, 1)
        raise KeyError
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == before
