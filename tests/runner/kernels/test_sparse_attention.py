"""Attention over chosen blocks, and the write to its cache, on each backend against float64."""

from dataclasses import replace

import pytest
import torch

from kt_service.runner.kernels import sparse_attention
from kt_service.runner.kernels.fp8_cache import from_words, to_words
from kt_service.runner.kernels.gpu import sparse_attention as gpu_sparse_attention
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import PAGE_TOKENS, KVPages, TorchBackend
from tests.runner.kernels.batches import assert_same_pages, batch_of, every_cache, poisoned_pages, random_angles
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources

CHUNKS = {  # where each sequence's tokens start and end
    "prefill": [(0, 2), (74, 81), (298, 301)],
    "decode": [(300, 301), (0, 1), (39, 40)],
}
every_step = pytest.mark.parametrize("chunks", CHUNKS.values(), ids=CHUNKS)


@pytest.fixture
def device(triton_device):
    torch.manual_seed(0)
    with triton_device:
        yield triton_device


def pages_in_rows(pages, kv_heads, dim, dtype):
    values = poisoned_pages(pages, kv_heads, dim, dtype).values
    return KVPages(values.clone().mT, values, keys_in_rows=True)


def check_cache_write(kernels, dtype):
    batch, ours = batch_of(torch.randperm(6).view(2, -1), (30, 0), (33, 1)), pages_in_rows(6, 2, 48, dtype)
    arguments = torch.randn(4, 10 * 48), random_angles(4, 12), torch.randn(2, 48), 0.1, batch
    transposed = poisoned_pages(6, 2, 48, dtype)
    TorchBackend(kernels.device).rope_and_cache(*arguments, transposed)
    kernels.rope_and_cache(*arguments, ours)
    assert_same_pages(ours, KVPages(transposed.keys.cpu(), transposed.values.cpu()))


@every_cache
def test_keys_are_written_in_rows(device, dtype):
    check_cache_write(TritonBackend(device), dtype)


def check_attention(attend, chunks, dtype, heads=10, kv_heads=2, dim=48, top_k=18, block=4):
    """The cache holds NaN wherever no token looks, and the choice is followed by numbers that would fault."""
    width = max(end for _, end in chunks) // PAGE_TOKENS + 2
    batch = batch_of(torch.randperm(len(chunks) * width).view(-1, width), *zip(*chunks, strict=True))
    cache, tokens = pages_in_rows(len(chunks) * width, kv_heads, dim, dtype), len(batch.positions)
    chosen, places = torch.full((tokens, top_k), 1 << 28, dtype=torch.int32), []
    for token, sequence in enumerate(torch.repeat_interleave(batch.device_spans[:, 1]).tolist()):
        end = int(batch.positions[token]) + 1
        blocks = torch.randperm(end // block)[:top_k].sort().values
        chosen[token, : len(blocks)] = blocks
        positions = torch.arange(end)
        positions = positions[torch.isin(positions // block, blocks) | (positions // block == end // block)]
        places.append((batch.page_table[sequence, positions // PAGE_TOKENS], slice(None), positions % PAGE_TOKENS))
        for rows in (cache.keys.mT, cache.values):
            rows[places[-1]] = to_words(torch.randn(len(positions), kv_heads, dim), dtype)
    q, gate = torch.randn(tokens, heads, dim).bfloat16(), torch.randn(tokens, heads * dim + 16)[:, 16:]
    ours = attend(q, 2 * dim**-0.5, chosen, block, batch, cache, gate).double()

    for token, own in enumerate(places):
        keys, values = (
            from_words(rows[own]).double().repeat_interleave(heads // kv_heads, 1)
            for rows in (cache.keys.mT, cache.values)
        )
        weights = (torch.einsum("hd,khd->hk", q[token].double(), keys) * 2 * dim**-0.5).softmax(1)
        exact, sizes = (torch.einsum("hk,khd->hd", weights, x).flatten() for x in (values, values.abs()))
        errors = (ours[token] / gate[token].double().sigmoid() - exact).abs()
        assert (errors <= 2**-8 * (sizes + exact.abs())).all()  # each weight is rounded to BF16, and the result


def attend_on_triton(q, scale, chosen, block, batch, cache, gate):
    """As in a graph, where the host spans of a decode step are another step's."""
    batch = replace(batch, spans=torch.zeros_like(batch.spans))
    return gpu_sparse_attention.attend_blocks(q, scale, chosen, block, batch, cache, gate)


@every_step
@every_cache
@pytest.mark.parametrize("attend", [sparse_attention.attend_blocks, attend_on_triton], ids=["torch", "triton"])
def test_a_token_reads_its_chosen_blocks_and_its_unfinished_one(device, monkeypatch, attend, dtype, chunks):
    monkeypatch.setattr(sparse_attention, "SCORE_ITEMS", 80000)
    monkeypatch.setattr(gpu_sparse_attention, "FULL_GRID", 12)  # a decode then has two splits, and a prompt one
    check_attention(attend, chunks, dtype)


@pytest.mark.long
@pytest.mark.parametrize("block", [1, 16])
def test_other_sizes_of_block(device, block):
    for attend in (sparse_attention.attend_blocks, attend_on_triton):
        check_attention(attend, CHUNKS["prefill"], torch.bfloat16, heads=3, kv_heads=1, top_k=3, block=block)


@pytest.mark.long
@every_cache
@pytest.mark.parametrize("chunks", [[(0, 60), (9000, 9005)], [(9001, 9002)]], ids=CHUNKS)
def test_attention_at_full_size(device, chunks, dtype):
    check_attention(attend_on_triton, chunks, dtype, heads=24, dim=256, top_k=512)


@every_target
@every_cache
def test_it_compiles_at_full_size_and_prefetches_whole_rows(target, dtype):
    batch, cache = batch_of(torch.zeros(1, 512), [4096], [4096 + 128]), pages_in_rows(1, 2, 256, dtype)
    q, chosen = torch.empty(128, 24, 256).bfloat16(), torch.empty(128, 512).int()
    with compiled_for(target) as kernels:
        gpu_sparse_attention.attend_blocks(q, 0.1, chosen, 4, batch, cache, torch.empty(128, 24 * 256))
    assert "cp.async.cg" in kernels[0].asm["ptx"] and not resources(kernels[0])["STACK"]
