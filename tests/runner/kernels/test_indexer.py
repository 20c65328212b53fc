"""The indexer's queries, keys and choice on each backend, against float64."""

from itertools import pairwise

import pytest
import torch

from kt_service.runner.kernels import compressor, indexer
from kt_service.runner.kernels.compressor import Entries, Norm, Pooling, Unfinished
from kt_service.runner.kernels.gpu import compressor as gpu_compressor
from kt_service.runner.kernels.gpu import indexer as gpu_indexer
from tests.runner.kernels.batches import batch_of, random_angles
from tests.runner.kernels.test_compressed_attention import BF16, DIM, ROPE, columns, random_entries, replayed
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources

TOP_K = 9
CHUNKS = {  # where each sequence's tokens start and end
    "prefill": [(0, 4), (36, 45), (90, 91), (600, 619)],
    "decode": [(0, 1), (2900, 2901), (70, 71)],
}


@pytest.fixture
def device(triton_device):
    torch.manual_seed(0)
    with triton_device:
        yield triton_device


def rotated_by_halves(x, norm, cos_sin):
    """x is [vectors, dim], and so is the float64 result."""
    x = x.double() * (x.double().square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    pairs = torch.complex(*x[:, :ROPE].chunk(2, -1)) * torch.complex(*cos_sin.double().chunk(2, -1))
    return torch.cat((pairs.real, pairs.imag, x[:, ROPE:]), -1)


def check_queries(rope_heads):
    x, norm, angles = columns(4, 3 * DIM).unflatten(1, (3, DIM)), Norm(torch.randn(DIM), 0.1), random_angles(4, ROPE)
    expected = rotated_by_halves(x.flatten(0, 1), norm, angles.repeat_interleave(3, 0))
    torch.testing.assert_close(rope_heads(x, norm, angles, True).flatten(0, 1).double(), expected, **BF16)


@pytest.mark.parametrize("backend", [compressor, gpu_compressor], ids=["torch", "triton"])
def test_queries_rotated_by_halves(device, backend):
    check_queries(backend.rope_heads)


def check_plain_means(compress):
    ends = [(0, 0), (1, 6), (2, 7), (3, 8), (4, 9), (21, 11), (24, 24)]
    x, angles, norm = [columns(24, DIM) for _ in range(2)], random_angles(24, ROPE), Norm(torch.randn(DIM), 0.1)
    table, own_pages = torch.randperm(6).view(2, 3).int(), torch.tensor([2, 1], dtype=torch.int32)
    pages, kept = torch.full((6, 2, DIM), torch.nan, dtype=torch.bfloat16), torch.full((3, 1, 1, 2, DIM), torch.nan)
    for bounds in pairwise(ends):
        entries = Entries(pages, 4, batch_of(table, *bounds, 8))
        rows = torch.cat([own[start:end] for own, start, end in zip(x, *bounds, strict=True)])
        unfinished = Unfinished(kept, own_pages.repeat_interleave(entries.batch.device_spans[:, 1]))
        arguments = rows, Pooling(norm, by_halves=True), angles[entries.batch.positions // 4 * 4], unfinished
        compress(*arguments, replayed(entries) if compress is gpu_compressor.compress else entries)
    for own, numbers in zip(x, table, strict=True):
        expected = rotated_by_halves(own.unflatten(0, (6, 4)).mean(1), norm, angles[::4])
        torch.testing.assert_close(pages[numbers].flatten(0, 1).double(), expected, **BF16)


@pytest.mark.parametrize("backend", [compressor, gpu_compressor], ids=["torch", "triton"])
def test_plain_means_in_chunks_that_cut_blocks(device, backend):
    check_plain_means(backend.compress)


def check_choice(choose, chunks, heads, is_weighted, dim=DIM, top_k=TOP_K, page_entries=4):
    """Small integers make every score exact, and many of them equal, so only one choice is right."""
    keys = random_entries(chunks, 4, page_entries, dim=dim)
    tokens = len(keys.batch.positions)
    keys.pages.round_()
    q, weights = torch.randn(tokens, heads, dim).round().bfloat16(), columns(tokens, heads).round_()
    q[-1, :, 1:], q[-2] = 0, 0
    weights[-3] = -weights[-3].abs()
    chosen = choose(q, weights if is_weighted else None, keys, top_k)
    for token, sequence in enumerate(torch.repeat_interleave(keys.batch.device_spans[:, 1]).tolist()):
        visible = keys.vectors[keys.cache_slots(sequence, torch.arange((int(keys.batch.positions[token]) + 1) // 4))]
        products = (q[token].double() @ visible.double().T).relu()
        scores = (weights[token].double() @ products if is_weighted else products.sum(0)).tolist()
        best = sorted(range(len(scores)), key=lambda number: -scores[number])[:top_k]
        assert chosen[token, : len(best)].tolist() == sorted(best)


def choose_on_triton(q, weights, keys, top_k):
    return gpu_indexer.choose_entries(q, weights, replayed(keys), top_k)


@pytest.mark.parametrize("chunks", CHUNKS.values(), ids=CHUNKS)
@pytest.mark.parametrize(("heads", "is_weighted"), [(3, False), (5, True)])
@pytest.mark.parametrize("choose", [indexer.choose_entries, choose_on_triton], ids=["torch", "triton"])
def test_the_best_visible_entries_win_and_of_equal_ones_the_earlier(
    device, monkeypatch, choose, heads, is_weighted, chunks
):
    monkeypatch.setattr(indexer, "SCORE_ITEMS", 4000)
    monkeypatch.setattr(indexer, "SCORED_ENTRIES", 100)
    monkeypatch.setattr(gpu_indexer, "SCORE_ITEMS", 4000)
    monkeypatch.setattr(gpu_indexer, "SCORING_PROGRAMS", 4)
    monkeypatch.setattr(gpu_indexer, "SHORTLISTS", 2)
    monkeypatch.setattr(gpu_indexer, "BLOCK_SCORES", 128)  # so that there are several shortlists, and longer ones
    check_choice(choose, chunks, heads, is_weighted)


@pytest.mark.long
@pytest.mark.parametrize("chunks", [[(2040, 2060), (33000, 33003)], [(5, 6), (2051, 2052), (70000, 70001)]], ids=str)
@pytest.mark.parametrize(("heads", "dim"), [(4, 128), (4, 256), (64, 128)])
def test_the_choice_at_full_size(device, heads, dim, chunks):
    check_choice(choose_on_triton, chunks, heads, heads == 64, dim, 512, 64 if heads == 64 else 4)


def check_any_scores(choose):
    keys = random_entries([(200, 206)], 4, 8)
    keys.vectors[::2] = torch.nan
    weights = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0, 1])[:, None]
    chosen = choose(torch.randn(6, 1, DIM).bfloat16(), weights, keys, TOP_K)
    for numbers, position in zip(chosen.tolist(), range(200, 206), strict=True):
        assert len(set(numbers) & set(range((position + 1) // 4))) == TOP_K


@pytest.mark.parametrize("choose", [indexer.choose_entries, choose_on_triton], ids=["torch", "triton"])
def test_any_scores_give_distinct_visible_entries(device, choose):
    """The warm-up's prompts read a page that nothing has written."""
    check_any_scores(choose)


@every_target
@pytest.mark.parametrize(
    ("heads", "dim"), [(4, 128), *(pytest.param(*sizes, marks=pytest.mark.long) for sizes in [(4, 256), (64, 128)])]
)
def test_it_compiles_at_full_size_without_spilling(target, heads, dim):
    pages, norm = torch.empty(2, 4, dim, dtype=torch.bfloat16), Norm(torch.empty(dim), 1e-6)
    with compiled_for(target) as kernels:
        for tokens in (1, 64):
            keys = Entries(pages, 4, batch_of(torch.zeros(1, 512), [4096], [4096 + tokens]))
            unfinished, angles = (
                Unfinished(torch.empty(2, 8, 1, 2, dim), keys.batch.cache_slots),
                torch.empty(tokens, 64),
            )
            keys.batch.cache_slots.zero_()
            gpu_compressor.compress(torch.empty(tokens, dim), Pooling(norm, by_halves=True), angles, unfinished, keys)
            q = gpu_compressor.rope_heads(torch.empty(tokens, heads, dim), norm, angles, by_halves=True)
            gpu_indexer.choose_entries(q, torch.empty(tokens, heads) if heads == 64 else None, keys, 512)
    assert not [kernel.name for kernel in kernels if resources(kernel)["STACK"]]
