"""DeepSeek-V4's kernels. The parity test judges the torch ones, and these hold the Triton ones to them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from kt_service.checkpoint.formats import Encoding, Matrix
from kt_service.runner.kernels import compressed_attention as attention
from kt_service.runner.kernels import compressor, hyper_connections
from kt_service.runner.kernels.compressed_attention import GroupedLinear
from kt_service.runner.kernels.compressor import Entries, Norm, Pooling
from kt_service.runner.kernels.gpu import compressed_attention as gpu_attention
from kt_service.runner.kernels.gpu import compressor as gpu_compressor
from kt_service.runner.kernels.gpu import hyper_connections as gpu_hyper_connections
from kt_service.runner.kernels.gpu import indexer as gpu_indexer
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.gpu.matrices import TILE_PRODUCT_ROWS
from kt_service.runner.kernels.torch_backend import AttentionScoring, TorchBackend
from tests.runner.kernels.batches import batch_of, random_angles
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources
from tests.support.reference import assert_close, random_matrix

DIM, ROPE = 40, 12
BF16 = {"atol": 1e-2, "rtol": 1e-2}


@pytest.fixture
def device(triton_device):
    torch.manual_seed(0)
    with triton_device:
        yield triton_device


def replayed(entries):
    """As in a graph, where the host spans of a decode step are another step's."""
    if not entries or not entries.batch.is_uniform:
        return entries
    return replace(entries, batch=replace(entries.batch, spans=torch.zeros_like(entries.batch.spans)))


def random_entries(chunks, ratio, page_entries, window=0, dim=DIM):
    """Shuffled pages, with NaN wherever no row of the chunks may read."""
    width = max(end for _, end in chunks) // (ratio * page_entries) + 3
    table = torch.randperm(len(chunks) * width).view(-1, width).int()
    pages = torch.full((table.numel(), page_entries, dim), torch.nan, dtype=torch.bfloat16)
    made = Entries(pages, ratio, batch_of(table, *zip(*chunks, strict=True), ratio * page_entries))
    for sequence, (start, end) in enumerate(chunks):
        numbers = torch.arange(max(0, start + 1 - window) if window else 0, end // ratio)
        made.vectors[made.cache_slots(sequence, numbers)] = torch.randn(len(numbers), dim).bfloat16()
    return made


def columns(rows, width):
    """Random ones, cut from a wider product."""
    return torch.randn(rows, width + 5)[:, 2:-3]


def random_mix(hidden, rounds=20):
    projection = torch.randn(24, 4 * hidden) * hidden**-0.5
    return hyper_connections.HyperConnection(
        projection, torch.rand(24) + 0.5, torch.randn(24), torch.randn(hidden), 0.1, rounds, 0.01
    )


@pytest.mark.parametrize(("rows", "rounds"), [(1, 20), (18, 2)])
def test_a_hyper_connection(device, rows, rounds):
    ours = hyper_connections.expand_residual(torch.randn(rows, 150))
    theirs = ours.clone()
    for delta in (None, columns(rows, 150), columns(rows, 150)):
        mix = random_mix(150, rounds)
        x = gpu_hyper_connections.hyper_connect(ours, delta, mix)
        torch.testing.assert_close(x, hyper_connections.hyper_connect(theirs, delta, mix), **BF16)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("normalises", [True, False])
def test_rope_on_heads(device, normalises):
    norm = Norm(torch.randn(DIM), 0.1) if normalises else None
    arguments = columns(3, 35 * DIM).unflatten(1, (35, DIM)), norm, random_angles(3, ROPE)
    torch.testing.assert_close(gpu_compressor.rope_heads(*arguments), compressor.rope_heads(*arguments), **BF16)


def test_caching_rows(device):
    ours = random_entries([(14, 18), (0, 1)], 1, 16)
    theirs = replace(ours, pages=ours.pages.clone())
    arguments = columns(5, DIM), Norm(torch.randn(DIM), 0.1), random_angles(5, ROPE)
    gpu_compressor.cache_tokens(*arguments, ours)
    compressor.cache_tokens(*arguments, theirs)
    torch.testing.assert_close(ours.pages, theirs.pages, equal_nan=True, **BF16)


def check_compressing(compress, ratio, parts):
    ends = [(0, 0), (1, 6), (3, 7), (4, 8), (5, 9), (23, 10), (24, 26)]
    x, angles = [columns(26, 2 * parts * DIM) * 3 for _ in range(2)], random_angles(26, ROPE)
    bias, norm = torch.randn(ratio, parts, DIM), Norm(torch.randn(DIM), 0.1)
    table, own_pages = torch.randperm(8).view(2, 4).int(), torch.tensor([2, 1], dtype=torch.int32)
    pages, kept = torch.full((8, 2, DIM), torch.nan, dtype=torch.bfloat16), torch.full((3, 1, parts, 2, DIM), torch.nan)
    for bounds in pairwise(ends):
        ours = Entries(pages, ratio, batch_of(table, *bounds, 2 * ratio))
        rows = torch.cat([own[start:end] for own, start, end in zip(x, *bounds, strict=True)])
        unfinished = compressor.Unfinished(kept, own_pages.repeat_interleave(ours.batch.device_spans[:, 1]))
        cos_sin = angles[ours.batch.positions // ratio * ratio]
        ours = replayed(ours) if compress is gpu_compressor.compress else ours
        compress(rows, Pooling(norm, bias), cos_sin, unfinished, ours)

    expected = torch.full_like(pages, torch.nan)
    for sequence, end in enumerate(ends[-1]):
        values, gates = x[sequence].double().view(26, 2, parts, DIM).unbind(1)
        for number in range(end // ratio):
            positions = torch.arange(max(0, (number + 1 - parts) * ratio), (number + 1) * ratio)
            part = parts - 1 - (number - positions // ratio)
            mean = ((gates[positions, part] + bias[positions % ratio, part]).softmax(0) * values[positions, part]).sum(
                0
            )
            entry = compressor.rope_heads(mean[None, None], norm, angles[None, number * ratio])
            expected[table[sequence, number // 2], number % 2] = entry[0, 0]
    torch.testing.assert_close(pages, expected, equal_nan=True, **BF16)


@pytest.mark.parametrize(("ratio", "parts"), [(4, 2), (8, 1)])
@pytest.mark.parametrize("backend", [compressor, gpu_compressor], ids=["torch", "triton"])
def test_compressing_in_any_chunks_gives_the_entries_of_the_whole(device, backend, ratio, parts):
    check_compressing(backend.compress, ratio, parts)


@pytest.mark.parametrize("chunks", [[(0, 2), (298, 301)], [(300, 301), (0, 1), (38, 39)]], ids=["prefill", "decode"])
@pytest.mark.parametrize("reads", ["window", "all", "chosen"])
def test_attention(device, monkeypatch, reads, chunks):
    monkeypatch.setattr(gpu_attention, "PROGRAMS", 1 if len(chunks) == 2 else 18)
    monkeypatch.setattr(attention, "SCORE_ITEMS", 15000)
    recent = random_entries(chunks, 1, 16, window=37)
    compressed = None if reads == "window" else random_entries(chunks, 4, 8)
    positions, chosen = recent.batch.positions.tolist(), None
    if reads == "chosen":
        orders = [
            torch.cat((torch.randperm((position + 1) // 4), torch.full((35,), 1 << 30))) for position in positions
        ]
        chosen = torch.stack([order[:35] for order in orders]).int()
    q, norm = columns(len(positions), 19 * DIM).unflatten(1, (19, DIM)) * 3, Norm(torch.rand(DIM) + 0.5, 0.1)
    arguments = q, norm, AttentionScoring(0.3, 37, sinks=torch.randn(19) * 3), random_angles(len(q), ROPE)
    ours = gpu_attention.attend(*arguments, replayed(recent), replayed(compressed), chosen)
    torch.testing.assert_close(ours, attention.attend(*arguments, recent, compressed, chosen), **BF16)
    assert not ours.isnan().any()


@pytest.mark.parametrize("rows", [1, 5, 40, TILE_PRODUCT_ROWS + 1])
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_block"])
def test_grouped_products(device, format, rows):
    made = random_matrix(np.random.default_rng(0), Encoding(format), 3 * 64, 160)
    codes = made.codes if format == "bf16" else made.codes.view(np.uint8)
    x = torch.randn(rows, 3, 160).bfloat16()
    expected = np.einsum("rgi,goi->rgo", x.double().cpu().numpy(), made.values().reshape(3, 64, 160))
    for kernels in (TorchBackend(device), TritonBackend(device)):
        product = kernels.operation(GroupedLinear)(
            kernels, Matrix(Encoding(format), codes, made.scales, made.factors), 3
        )
        assert_close(product(x.flatten(1)).double().cpu().numpy(), expected.reshape(rows, -1))


@every_target
def test_they_compile_at_full_size_without_spilling(target):
    def cache(ratio, dim, page_tokens=256):
        table = torch.zeros(1, (1 << 20) // page_tokens, dtype=torch.int32)
        pages = torch.empty(2, page_tokens // ratio, dim, dtype=torch.bfloat16)
        return Entries(pages, ratio, batch_of(table, [4096], [4097], page_tokens))

    angles, norm, recent = torch.empty(1, 64), Norm(torch.empty(512), 1e-6), cache(1, 512, 16)
    scoring = AttentionScoring(0.1, 128, sinks=torch.empty(64))
    with compiled_for(target) as kernels:
        for rows in (1, 2):
            residual = hyper_connections.expand_residual(torch.empty(rows, 4096))
            gpu_hyper_connections.hyper_connect(residual, torch.empty(rows, 4096), random_mix(4096))
        gpu_compressor.cache_tokens(torch.empty(1, 512), norm, angles, recent)
        q = torch.empty(1, 64, 512)
        unfinished = compressor.Unfinished(torch.empty(2, 8, 2, 2, 512), recent.batch.cache_slots)
        pooling = Pooling(norm, torch.empty(4, 2, 512))
        gpu_compressor.compress(torch.empty(1, 2048), pooling, angles, unfinished, cache(4, 512))
        index_q = gpu_compressor.rope_heads(torch.empty(1, 64, 128), None, angles)
        chosen = gpu_indexer.choose_entries(index_q, torch.empty(1, 64), cache(4, 128), 512)
        gpu_attention.attend(q, norm, scoring, angles, recent, cache(4, 512), chosen)
        gpu_attention.attend(q, norm, scoring, angles, recent, cache(128, 512), None)
        gpu_attention.attend(q, norm, scoring, angles, recent, None, None)
        backend, codes = TritonBackend(torch.device("cpu")), np.empty((8192, 4096), np.uint8)
        stacked = Matrix(Encoding("fp8_block"), codes, np.empty((512, 32), np.float32))
        for rows in (1, 2):
            backend.operation(GroupedLinear)(backend, stacked, 8)(q.flatten(1).bfloat16().repeat(rows, 1))
    assert not [kernel.name for kernel in kernels if resources(kernel)["STACK"]]


@pytest.mark.long
@every_target
def test_a_prompts_attention_compiles_at_full_size(target):
    batch = batch_of(torch.zeros(1, 512), [4096], [4160])
    recent, far = (Entries(torch.empty(2, size, 512).bfloat16(), ratio, batch) for size, ratio in ((16, 1), (64, 4)))
    q, norm, scoring = (
        torch.empty(64, 64, 512),
        Norm(torch.empty(512), 1e-6),
        AttentionScoring(0.1, 128, 0, torch.empty(64)),
    )
    with compiled_for(target) as kernels:
        gpu_attention.attend(q, norm, scoring, torch.empty(64, 64), recent, far, torch.zeros(64, 512).int())
    assert max(resources(kernel)["STACK"] for kernel in kernels) <= 64  # its sums take half the registers
