"""The Triton cache write and attention against the torch reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kt_service.runner.kernels.fp8_cache import FP8_PAIRS, to_words
from kt_service.runner.kernels.gpu import attention, prefill_attention
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.gpu.softmax import MAX_JOINED, join_splits
from kt_service.runner.kernels.torch_backend import PAGE_TOKENS, AttentionScoring, KVPages, TorchBackend
from kt_service.runner.scheduler.groups import SPARE_PAGE
from tests.runner.kernels.batches import (
    assert_same_pages,
    batch_of,
    every_cache,
    poison_of,
    poisoned_pages,
    random_angles,
)
from tests.runner.kernels.triton_harness import compiled_for, every_target, machine_code, resources

TORCH = TorchBackend(torch.device("cpu"))
PAGES = 64
STEPS = {  # where each sequence's rows start and end
    "prefill": ((0,), (141,)),
    "mixed": ((199, 0, 64, 0), (243, 1, 65, 17)),
}
DECODE = (300, 0, 64), (301, 1, 65)


@pytest.fixture
def kernels(triton_device):
    torch.manual_seed(0)
    return TritonBackend(triton_device)


def moved(value, device):
    """A copy of a tensor, or of a record of tensors."""
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    tensors = {k: v for k, v in getattr(value, "__dict__", {}).items() if torch.is_tensor(v) and k != "spans"}
    return replace(value, **{name: moved(tensor, device) for name, tensor in tensors.items()}) if tensors else value


def magnitudes(words):
    return words & 0x7F7F if words.dtype == FP8_PAIRS else words.abs()


def scattered_step(starts, ends, kv_heads, dim, window=0, dtype=torch.bfloat16):
    """A batch, and a cache that holds NaN wherever none of its rows looks."""
    table = 1 + torch.randperm(PAGES)[: PAGES // len(ends) * len(ends)].view(len(ends), -1)
    oldest = [max(0, start + 1 - window) if window else 0 for start in starts]
    for pages, first, end in zip(table, oldest, ends, strict=True):
        pages[: first // PAGE_TOKENS] = pages[-(-end // PAGE_TOKENS) :] = SPARE_PAGE
    cache, slots = poisoned_pages(PAGES + 1, kv_heads, dim, dtype), batch_of(table, oldest, ends).cache_slots
    pages, places = slots // PAGE_TOKENS, slots % PAGE_TOKENS
    cache.keys[pages, :, :, places], cache.values[pages, :, places] = to_words(
        torch.randn(2, len(slots), kv_heads, dim), dtype
    )
    return batch_of(table, starts, ends), cache


def check_attention(kernels, heads, scoring, batch, cache, mean=0):
    q = (torch.randn(len(batch.cache_slots), heads, cache.head_shape[1]) + mean).bfloat16().float()
    ours = kernels.attention(*(moved(x, kernels.device) for x in (q, scoring, batch, cache))).cpu().float()
    theirs = TORCH.attention(q, scoring, batch, cache).float()
    # Each weight is rounded to BF16, and each of the two results.
    sizes = TORCH.attention(q, scoring, batch, replace(cache, values=magnitudes(cache.values))).float()
    assert ((ours - theirs).abs() <= 2**-8 * sizes + 2**-7 * theirs.abs()).all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rope_dims", "has_norms"),
    [
        (8, 2, 64, 64, False),
        (6, 3, 80, 32, True),
        (9, 1, 96, 96, True),
        (12, 2, 128, 64, False),
        (4, 2, 256, 64, True),
        (3, 1, 10, 6, True),
        (2, 2, 24, 0, False),
    ],
)
@every_cache
def test_rope_and_cache(kernels, heads, kv_heads, dim, rope_dims, has_norms, dtype):
    batch = batch_of(torch.randperm(PAGES).view(2, -1), (30, 0), (33, 1))
    qkv, angles = torch.randn(4, (heads + 2 * kv_heads) * dim), torch.randn(4, rope_dims // 2)
    inputs = qkv, torch.cat((angles.cos(), angles.sin()), 1), torch.randn(2, dim) if has_norms else None, 0.1, batch
    theirs = poisoned_pages(PAGES + 1, kv_heads, dim, dtype)
    ours = moved(theirs, kernels.device)
    q = kernels.rope_and_cache(*(moved(x, kernels.device) for x in inputs), ours)
    torch.testing.assert_close(q.cpu().float(), TORCH.rope_and_cache(*inputs, theirs), rtol=2**-8 + 1e-5, atol=1e-6)
    assert_same_pages(ours, theirs)


@pytest.mark.parametrize(
    ("step", "dtype"), [*((step, torch.bfloat16) for step in STEPS), ("mixed", FP8_PAIRS)], ids=str
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "cap", "has_sinks", "full_grid"),
    [
        (6, 2, 80, 0, 0, False, 1),
        (2, 1, 128, 0, 0, True, 18),
        (5, 1, 64, 128, 0, True, 18),
        (2, 2, 10, 5, 2.0, False, 1),
        (2, 1, 256, 70, 30.0, False, 18),
        pytest.param(8, 1, 512, 0, 0, False, 64, marks=pytest.mark.long),
        pytest.param(20, 1, 96, 0, 0, False, 256, marks=pytest.mark.long),
    ],
)
def test_attention(kernels, monkeypatch, step, heads, kv_heads, dim, window, cap, has_sinks, full_grid, dtype):
    monkeypatch.setattr(prefill_attention, "FULL_GRID", full_grid)  # 1 splits nothing
    scoring = AttentionScoring(2 / dim**0.5, window, cap, torch.randn(heads) + 3 if has_sinks else None)
    check_attention(kernels, heads, scoring, *scattered_step(*STEPS[step], kv_heads, dim, window, dtype))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rope_dims", "window", "cap", "extras", "full_grid"),
    [
        (6, 2, 80, 32, 0, 0, "norms gate", 1),
        (8, 1, 128, 128, 0, 0, "norms gate", 256),
        (5, 1, 64, 64, 128, 0, "sinks", 8),
        (2, 2, 10, 0, 1, 2.0, "sinks", 1),
        (4, 2, 256, 64, 70, 30.0, "norms gate", 24),
        (16, 2, 512, 512, 0, 0, "norms", 24),
        (20, 1, 96, 96, 0, 0, "", 12),
    ],
)
@every_cache
def test_a_decode(kernels, monkeypatch, heads, kv_heads, dim, rope_dims, window, cap, extras, full_grid, dtype):
    monkeypatch.setattr(attention, "FULL_GRID", full_grid)
    scoring = AttentionScoring(2 / dim**0.5, window, cap, torch.randn(heads) + 3 if "sinks" in extras else None)
    batch, cache = scattered_step(*DECODE, kv_heads, dim, window, dtype)
    pages, places = batch.cache_slots // PAGE_TOKENS, batch.cache_slots % PAGE_TOKENS
    cache.keys[pages, :, :, places] = cache.values[pages, :, places] = poison_of(dtype)
    edge = (heads + 2 * kv_heads) * dim
    projected, angles = torch.randn(3, edge + heads * dim), random_angles(3, rope_dims)
    norms = torch.randn(2, dim) if "norms" in extras else None

    # A replayed graph has stale spans on the host, and stale pages beyond a sequence's end.
    beyond = torch.arange(batch.page_table.shape[1]) * PAGE_TOKENS >= batch.spans[:, 2:]
    stale = replace(
        batch, spans=torch.zeros_like(batch.spans), page_table=batch.page_table.masked_fill(beyond, 1 << 20)
    )
    qkv, gate = projected.to(kernels.device).tensor_split([edge], 1)
    *inputs, written = (moved(x, kernels.device) for x in (angles, norms, 0.1, scoring, stale, cache))
    ours = kernels.self_attention(qkv, *inputs, written, gate if "gate" in extras else None).cpu().float()

    q = TORCH.rope_and_cache(projected[:, :edge], angles, norms, 0.1, batch, cache).bfloat16().float()
    written = moved(written, "cpu")
    assert_same_pages(written, cache)
    shares = projected[:, edge:].sigmoid() if "gate" in extras else 1
    theirs, sizes = (
        TORCH.attention(q, scoring, batch, replace(written, values=values)).float() * shares
        for values in (written.values, magnitudes(written.values))
    )
    assert ((ours - theirs).abs() <= 2**-8 * sizes + 2**-7 * theirs.abs()).all()


@pytest.mark.parametrize("dim", [48, 200])
def test_hoppers_tiles_of_fp8(kernels, monkeypatch, dim):
    if kernels.device.type == "cpu":
        monkeypatch.setattr(prefill_attention, "shared_bytes_of", lambda device: prefill_attention.LARGE_SHARED_BYTES)
    check_attention(kernels, 3, AttentionScoring(0.2), *scattered_step((140,), (149,), 1, dim, dtype=FP8_PAIRS))


@pytest.mark.parametrize("splits", [2, 8, 9, 64, 65, MAX_JOINED])
def test_splits_are_joined_by_their_totals(kernels, splits):
    means, logs = torch.randn(2, splits, 140), 3 * torch.randn(2, splits)
    logs[1, ::2], out = -torch.inf, torch.full((2, 140), torch.nan, device=kernels.device)
    exact = ((logs.double() * np.log(2)).softmax(1)[:, :, None] * means).sum(1)
    means[1, ::2] = torch.nan
    join_splits(means.to(kernels.device), logs.to(kernels.device), out)
    torch.testing.assert_close(out.cpu(), exact.float())


@pytest.mark.parametrize("full_grid", [1, 2])
@pytest.mark.parametrize("lead", [25, 80, 1000], ids=["large weights", "near overflow", "overflow"])
def test_early_keys_that_score_far_above_a_prompts_own(kernels, monkeypatch, lead, full_grid):
    monkeypatch.setattr(prefill_attention, "FULL_GRID", full_grid)
    batch, cache = scattered_step((400,), (409,), 1, 16)
    cache.keys[batch.page_table[0, 1]] += lead / 16
    check_attention(kernels, 3, AttentionScoring(0.25, sinks=torch.randn(3)), batch, cache, mean=4)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
@pytest.mark.parametrize("shared_bytes", [None, 0], ids=["own tiles", "small tiles"])
@every_cache
def test_a_long_prompt_at_the_published_sizes(monkeypatch, dim, shared_bytes, dtype):
    if shared_bytes is not None and dtype == FP8_PAIRS and torch.cuda.get_device_capability()[0] == 9:
        pytest.skip("Hopper cannot compile FP8's small tiles safely")
    if shared_bytes is not None:
        monkeypatch.setattr(prefill_attention, "shared_bytes_of", lambda device: shared_bytes)
    torch.manual_seed(0)
    batch, cache = scattered_step((300,), (1001,), 2, dim, dtype=dtype)
    check_attention(TritonBackend(torch.device("cuda")), 16, AttentionScoring(2 / dim**0.5), batch, cache)


@pytest.mark.long
def test_more_sequences_than_one_search_covers(kernels):
    cache = KVPages(*torch.randn(2, 132, 1, 16, 16).bfloat16())
    batch = batch_of(torch.randperm(132)[:, None], [2] * 132, [3 + n % 5 for n in range(132)])
    check_attention(kernels, 3, AttentionScoring(0.3), batch, cache)


def test_a_cache_of_more_than_2_to_the_31_items(kernels):
    pages = (1 << 31) // (PAGE_TOKENS * 16) + 2
    if kernels.device.type == "cpu":  # numpy leaves the pages untouched
        whole = torch.from_numpy(np.empty((pages, 1, 16, 16), np.int16)).view(torch.bfloat16)
    else:
        whole = torch.empty(pages, 1, 16, 16, dtype=torch.bfloat16, device=kernels.device)
    qkv, cache = torch.randn(1, 48).to(kernels.device), KVPages(whole[:-1], whole[1:])
    batch = moved(batch_of(torch.tensor([[pages - 2]]), [0], [1]), kernels.device)
    q = kernels.rope_and_cache(qkv, qkv[:, :0], None, 0, batch, cache)
    assert torch.equal(whole[-2, 0, :, 0], qkv[0, 16:32].bfloat16())
    assert torch.equal(kernels.attention(q, AttentionScoring(1), batch, cache), qkv[:, 32:].bfloat16())
    batch = moved(batch_of(torch.tensor([[pages - 2]]), [1], [2]), kernels.device)
    out = kernels.self_attention(qkv, qkv[:, :0], None, 0, AttentionScoring(0), batch, cache)
    assert torch.equal(out, qkv[:, 32:].bfloat16()) and torch.equal(whole[-2, 0, :, 1], whole[-2, 0, :, 0])


@every_target
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rope_dims", "scoring", "dtype"),
    [
        (32, 4, 128, 128, AttentionScoring(0.1), torch.bfloat16),
        (48, 8, 128, 64, AttentionScoring(0.1), FP8_PAIRS),
        pytest.param(
            64, 8, 64, 64, AttentionScoring(0.1, 128, 30.0, torch.empty(64)), torch.bfloat16, marks=pytest.mark.long
        ),
        pytest.param(16, 2, 256, 64, AttentionScoring(0.1), torch.bfloat16, marks=pytest.mark.long),
        pytest.param(16, 2, 256, 64, AttentionScoring(0.1), FP8_PAIRS, marks=pytest.mark.long),
        pytest.param(16, 8, 256, 256, AttentionScoring(1, 1024), torch.bfloat16, marks=pytest.mark.long),
        pytest.param(16, 8, 256, 256, AttentionScoring(1, 1024), FP8_PAIRS, marks=pytest.mark.long),
        pytest.param(16, 2, 512, 512, AttentionScoring(1), torch.bfloat16, marks=pytest.mark.long),
        pytest.param(16, 2, 512, 512, AttentionScoring(1), FP8_PAIRS, marks=pytest.mark.long),
    ],
    ids=["128", "128-fp8", "64", "256", "256-fp8", "256-window", "256-window-fp8", "512", "512-fp8"],
)
def test_they_compile_once_to_wide_loads_and_tensor_cores(
    monkeypatch, target, heads, kv_heads, dim, rope_dims, scoring, dtype
):
    if target == 90 and (dim == 256 or (dtype == FP8_PAIRS and dim < 256)):  # the tilings that depend on the GPU
        monkeypatch.setattr(prefill_attention, "shared_bytes_of", lambda device: prefill_attention.LARGE_SHARED_BYTES)
        monkeypatch.setattr("tests.runner.kernels.triton_harness.SHARED_BYTES", 227 * 1024)
    backend, cache = TritonBackend(torch.device("cpu")), poisoned_pages(1, kv_heads, dim, dtype)
    with compiled_for(target) as kernels:
        for pages, rows in ((512, [1]), (17, [1] * 16), (1, [16]), (300, [2000, 1, 47])):
            batch = batch_of(torch.zeros(len(rows), pages), [0] * len(rows), rows)
            qkv, cos_sin = torch.empty(sum(rows), (heads + 2 * kv_heads) * dim), torch.empty(sum(rows), rope_dims)
            backend.self_attention(qkv, cos_sin, torch.empty(2, dim), 1e-6, scoring, batch, cache)
    assert [kernel.name for kernel in kernels] == ["_attend", "_join", "_rope_and_cache", "_attend_prompts"]
    for kernel in kernels[::3]:
        code = machine_code(kernel)
        assert ("HMMA" in code or "HGMMA" in code) and "LDGSTS.E.BYPASS.128" in code and "LDG.E.U16" not in code
    *others, prompts = (resources(kernel)["STACK"] for kernel in kernels)
    assert not any(others) and prompts <= 256  # a few values that wait outside its loops
