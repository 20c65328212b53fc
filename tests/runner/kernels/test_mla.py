"""Each backend's MLA against its definition in float64, with every key and value made."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from kt_service.checkpoint.formats import Encoding, Matrix
from kt_service.common.records import PAGE_TOKENS
from kt_service.common.settings import Settings
from kt_service.runner.kernels import mla as reference
from kt_service.runner.kernels.cpu import mla as cpu
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.fp8_cache import FP8_PAIRS, dims_in_word, from_words, to_words
from kt_service.runner.kernels.gpu import mla as gpu
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.latent_up import LatentUp
from kt_service.runner.kernels.lora import LoRASlots, PairStore
from kt_service.runner.kernels.mla import LatentPages, MLAShape, UpPairs
from kt_service.runner.kernels.torch_backend import TorchBackend
from tests.runner.kernels.batches import batch_of, every_cache, poison_of, random_angles
from tests.runner.kernels.peak_bytes import PeakBytes
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources
from tests.support.reference import assert_close, random_matrix

SMALL = MLAShape(heads=3, rank=160, nope=40, rope=12, value=56)
TWO_GROUPS = MLAShape(heads=34, rank=48, nope=24, rope=8, value=16)
V3 = MLAShape(heads=128, rank=512, nope=128, rope=64, value=128)
GLM_FLASH = MLAShape(heads=20, rank=512, nope=192, rope=64, value=256)
SCALE, MAGNITUDE = 0.3, 1.1
# Rows and context length of each sequence.
DECODES = [(1, 1), (1, 16), (1, 17), (1, 129), (1, 300)]
MIXED = [(1, 40), (1, 1), (2, 2), (3, 150), (140, 140), (1, 33), (70, 171)]


def random_up(shape, format):
    """As it is read, and its values."""
    up = random_matrix(np.random.default_rng(0), Encoding(format), shape.heads * (shape.nope + shape.value), shape.rank)
    codes = up.codes if format == "bf16" else up.codes.view(np.uint8)
    return Matrix(up.encoding, codes, up.scales, up.factors), torch.from_numpy(up.values())


@pytest.fixture
def engine():
    with closing(CpuBackend(Settings(model=""))) as kernels:
        yield kernels


def heads_of(module, shape, up, device):
    if module is cpu:
        kernels = CpuBackend(Settings(model=""))
    else:
        kernels = (TritonBackend if module is gpu else TorchBackend)(torch.device(device))
    up = kernels.operation(LatentUp)(kernels, up, shape.heads, shape.nope)
    return module.MLAHeads(shape, up, SCALE, kernels.device)


def rotated(x, cos_sin):
    turns = torch.complex(*cos_sin.double().chunk(2, -1))
    return torch.view_as_real(torch.view_as_complex(x.double().unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)


def poisoned_entries(shape, pages, dtype):
    return torch.full(
        (pages, PAGE_TOKENS, shape.rank // dims_in_word(dtype) + shape.rope), poison_of(dtype), dtype=dtype
    )


def random_step(shape, spans, device, dtype=torch.bfloat16):
    """The arguments of `MLAHeads`, and each sequence's entries. Pages are shuffled, and NaN where unwritten."""
    torch.manual_seed(0)
    width = max(length for _, length in spans) // PAGE_TOKENS + 2
    table = torch.randperm(len(spans) * width, dtype=torch.int32).view(len(spans), width)
    stored, norm, entries = poisoned_entries(shape, table.numel(), dtype), torch.rand(shape.rank) + 0.3, []
    for pages, (_, length) in zip(table, spans, strict=True):
        places = torch.arange(length)
        latents, keys = to_words(torch.randn(length, shape.rank), dtype), torch.randn(length, shape.rope).bfloat16()
        stored[pages[places // PAGE_TOKENS], places % PAGE_TOKENS] = torch.cat((latents, keys.view(dtype)), 1)
        entries.append(torch.cat((from_words(latents) * (norm if dtype == FP8_PAIRS else 1), keys), 1))
    cache = LatentPages(stored.to(device), norm.to(device))
    batch = batch_of(table.to(device), [length - rows for rows, length in spans], [length for _, length in spans])
    q = torch.randn(len(batch.positions), shape.heads * (shape.nope + shape.rope) + 16).to(device)[:, :-16]
    return (q, random_angles(len(q), shape.rope).to(device) * MAGNITUDE, batch, cache), entries


def definition(shape, up, q, cos_sin, spans, entries):
    q, counts, out = q.cpu().double().unflatten(1, (shape.heads, -1)), [rows for rows, _ in spans], []
    q = torch.cat((q[..., : shape.nope], rotated(q[..., shape.nope :], cos_sin.cpu()[:, None])), 2)
    for queries, own in zip(q.split(counts), entries, strict=True):
        latents, shared_key = own.double().split((shape.rank, shape.rope), 1)
        keys, values = (latents @ up.T).unflatten(1, (shape.heads, -1)).split((shape.nope, shape.value), 2)
        keys = torch.cat((keys, shared_key[:, None].expand(-1, shape.heads, -1)), 2)
        ahead = torch.ones(len(queries), len(own), dtype=torch.bool).triu(len(own) - len(queries) + 1)
        scores = (torch.einsum("rhd,phd->hrp", queries, keys) * SCALE).masked_fill(ahead, -torch.inf)
        out.append(torch.einsum("hrp,phd->rhd", scores.softmax(-1), values).flatten(1))
    return torch.cat(out)


def check_attention(module, device, shape, format, spans, dtype=torch.bfloat16, change_batch=lambda batch: batch):
    up, values = random_up(shape, format)
    (q, cos_sin, batch, cache), entries = random_step(shape, spans, device, dtype)
    out = heads_of(module, shape, up, device)(q, cos_sin, change_batch(batch), cache)
    assert out.dtype == torch.bfloat16
    assert_close(out.cpu().double().numpy(), definition(shape, values, q, cos_sin, spans, entries).numpy(), 0.01)


def check_adapters(kernels, dtype):
    """Base and two adapters meet both forms in one step. The definition has each one's `up` merged."""
    shape, device = SMALL, kernels.device
    spans, slots = [(1, 40), (1, 9), (3, 70), (20, 20), (50, 65)], [2, 0, 1, 2, 1]
    assert [shape.expands(*span) for span in spans] == [False, False, False, True, True]
    up, values = random_up(shape, "fp8_block")
    store, merged = kernels.operation(PairStore)(kernels), [values]
    site = store.add_site(shape.rank, (len(values),), by_rows=False)
    store.allocate(2, 20)
    for slot, rank in ((1, 20), (2, 3)):
        pair = (np.random.default_rng(rank).normal(size=(rank, shape.rank + len(values))) * 0.15).astype(bfloat16)
        store.set_slot(slot, store.pack([(site, [pair])]))
        a, b = torch.from_numpy(pair.astype(float)).tensor_split([shape.rank], 1)
        merged.append(values + b.T @ a)

    (q, cos_sin, batch, cache), entries = random_step(shape, spans, device, dtype)
    row_slots = torch.tensor(slots, dtype=torch.int32).repeat_interleave(torch.tensor([rows for rows, _ in spans]))
    pairs = UpPairs(shape, site, LoRASlots(row_slots.to(device), row_slots))
    up = kernels.operation(LatentUp)(kernels, up, shape.heads, shape.nope)
    out = kernels.operation(reference.MLAHeads)(shape, up, SCALE, device)(q, cos_sin, batch, cache, pairs)
    exact = torch.stack([definition(shape, own, q, cos_sin, spans, entries) for own in merged])
    expected = exact[row_slots, torch.arange(len(q))]
    assert_close(out.cpu().double().numpy(), expected.numpy(), 0.015)
    assert ((expected - exact[0]).norm(dim=1) > 0.075 * expected.norm(dim=1))[row_slots > 0].all()


def check_caching(module, device, has_norm, dtype):
    torch.manual_seed(0)
    shape, width, eps, slots = SMALL, 72, 0.2, torch.tensor([37, 0, 15, 16], dtype=torch.int32)
    x, cos_sin = torch.randn(4, width + shape.entry + 4), random_angles(4, shape.rope) * MAGNITUDE
    query_norm, latent_norm = torch.rand(width) + 0.5, torch.rand(shape.rank) + 0.5
    latent_norm *= 2.0 ** torch.randint(-14, 14, latent_norm.shape)  # far beyond E4M3's range, both ways
    x[:, -10] = 3000
    cache = LatentPages(poisoned_entries(shape, 3, dtype).to(device), latent_norm.to(device))
    norm = query_norm.to(device) if has_norm else None
    q = module.cache_latents(x.to(device)[:, :-4], norm, eps, cos_sin.to(device), slots.to(device), cache)

    def normalised(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    query, latent, key, _ = x.split((width, shape.rank, shape.rope, 4), 1)
    expected = torch.full((3 * PAGE_TOKENS, shape.entry), torch.nan, dtype=torch.bfloat16)
    latent = normalised(latent, torch.ones(shape.rank))
    latent = latent.to(torch.float8_e4m3fn).float() if dtype == FP8_PAIRS else latent
    expected[slots] = torch.cat((latent * latent_norm, rotated(key, cos_sin)), 1).bfloat16()
    pages = torch.arange(3, dtype=torch.int32, device=device)
    read = reference.read_entries(cache, pages, range(len(expected))).cpu()
    torch.testing.assert_close(read, expected, equal_nan=True)
    torch.testing.assert_close(module.read_entries(cache, pages, range(15, 17)).cpu(), expected[15:17])
    torch.testing.assert_close(q.cpu(), normalised(query, query_norm).bfloat16() if has_norm else query)


every_torch_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
every_case = pytest.mark.parametrize(
    ("shape", "format", "spans"),
    [(SMALL, "fp8_block", MIXED), (SMALL, "fp8", [(1, 20), (5, 5)]), (TWO_GROUPS, "bf16", [(1, 140), (2, 35), (9, 9)])],
)


def test_the_cheaper_form_is_chosen():
    assert [SMALL.expands(*span) for span in MIXED] == [False, False, True, False, True, False, True]
    assert V3.expands(2, 2) and V3.expands(180, 100_000) and not V3.expands(160, 100_000) and not V3.expands(1, 1)


@every_torch_device
@pytest.mark.parametrize("has_norm", [True, False])
@every_cache
def test_torch_caching(device, has_norm, dtype):
    check_caching(reference, device, has_norm, dtype)


@pytest.mark.parametrize("has_norm", [True, False])
@every_cache
def test_triton_caching(triton_device, has_norm, dtype):
    check_caching(gpu, triton_device, has_norm, dtype)


@every_torch_device
@every_case
@every_cache
def test_torch_attention(device, shape, format, spans, dtype):
    check_attention(reference, device, shape, format, spans, dtype)


@every_case
def test_triton_attention(triton_device, shape, format, spans):
    check_attention(gpu, triton_device, shape, format, spans)


@pytest.mark.parametrize("shape", [SMALL, TWO_GROUPS])
def test_triton_attention_over_fp8(triton_device, shape):
    check_attention(gpu, triton_device, shape, "bf16", [(1, 70), (2, 35), (9, 9)], FP8_PAIRS)


@every_torch_device
@every_cache
def test_torch_adapters(device, dtype):
    check_adapters(TorchBackend(torch.device(device)), dtype)


@every_cache
def test_triton_adapters(triton_device, dtype):
    check_adapters(TritonBackend(triton_device), dtype)


@pytest.mark.parametrize("has_norm", [True, False])
@every_cache
def test_engine_caching(engine, has_norm, dtype):
    own = SimpleNamespace(cache_latents=engine.operation(reference.cache_latents), read_entries=reference.read_entries)
    check_caching(own, "cpu", has_norm, dtype)


@every_case
@every_cache
def test_engine_attention(shape, format, spans, dtype):
    check_attention(cpu, "cpu", shape, format, spans, dtype)


@every_cache
def test_engine_adapters(engine, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "EXPANDED_VALUES", 30 * SMALL.heads * (SMALL.nope + SMALL.value))
    check_adapters(engine, dtype)


def test_the_engine_attends_in_pieces_and_blocks(monkeypatch):
    monkeypatch.setattr(cpu, "ABSORBED_QUERIES", 4 * SMALL.heads)
    monkeypatch.setattr(cpu, "EXPANDED_VALUES", 50 * SMALL.heads * (SMALL.nope + SMALL.value))
    check_attention(cpu, "cpu", SMALL, "bf16", [*DECODES, (11, 205), (70, 171), (1, 5)])


@pytest.mark.parametrize("shape", [MLAShape(20, 512, 192, 64, 256), pytest.param(V3, marks=pytest.mark.long)])
def test_the_engine_at_a_true_width(shape):
    check_attention(cpu, "cpu", shape, "fp8_block", [(1, 130), (3, 50), (20, 20)])


@every_torch_device
def test_torch_absorbs_in_pieces_and_blocks(device, monkeypatch):
    monkeypatch.setattr(reference, "ABSORBED_QUERIES", 4 * SMALL.heads)
    monkeypatch.setattr(reference, "ABSORBED_POSITIONS", 50)
    check_attention(reference, device, SMALL, "bf16", [*DECODES, (11, 205)])


@pytest.mark.parametrize("most_programs", [4, 32])
def test_triton_decodes_without_the_spans_on_the_host(triton_device, most_programs, monkeypatch):
    """With few programs, the rows go in two pieces, and the first has one split."""
    monkeypatch.setattr(gpu, "MAX_PROGRAMS", most_programs)
    monkeypatch.setattr(gpu, "FULL_GRID", most_programs)
    check_attention(
        gpu, triton_device, SMALL, "fp8_block", DECODES, change_batch=lambda b: replace(b, spans=b.spans.to("meta"))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("module", [reference, gpu])
@pytest.mark.parametrize("spans", [[(1, 4096)], [*DECODES, (40, 900), (300, 1000), (200, 200)]])
@every_cache
def test_the_true_width(module, spans, dtype):
    check_attention(module, "cuda", V3, "fp8_block", spans, dtype)


@pytest.mark.long
def test_wide_heads(triton_device, monkeypatch):
    """The interpreter is too slow for all the heads, and for prompts that are expanded of themselves."""
    monkeypatch.setattr(MLAShape, "expands", lambda shape, tokens, length: tokens > 2)
    shape = GLM_FLASH if triton_device.type == "cuda" else replace(GLM_FLASH, heads=2)
    check_attention(gpu, triton_device, shape, "bf16", [(1, 40), (2, 70), (45, 100)])


@pytest.mark.parametrize("module", [reference, gpu])
@every_cache
def test_a_long_context_stays_within_the_bytes_of_the_rows(module, monkeypatch, dtype):
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *args, **options: None)
    shape, rows = replace(V3, heads=4), 256
    heads = heads_of(module, shape, random_up(shape, "bf16")[0], "cpu")
    arguments, _ = random_step(shape, [(rows, 10 * rows)], "cpu", dtype)
    with PeakBytes() as used:
        heads(*arguments)
    assert 0.5 < used.peak / (rows * heads.row_bytes) <= 1


@every_target
@pytest.mark.parametrize(
    ("shape", "format", "dtype"),
    [
        pytest.param(V3, "fp8_block", torch.bfloat16, id="v3"),
        pytest.param(V3, "bf16", FP8_PAIRS, marks=pytest.mark.long, id="v3-fp8"),
        pytest.param(GLM_FLASH, "bf16", torch.bfloat16, marks=pytest.mark.long, id="glm"),
        pytest.param(GLM_FLASH, "fp8_block", FP8_PAIRS, marks=pytest.mark.long, id="glm-fp8"),
    ],
)
def test_the_true_width_compiles(target, shape, format, dtype):
    rows = shape.heads * (shape.nope + shape.value)
    codes, scales = np.zeros((rows, shape.rank), np.uint8), np.ones((rows // 16, 4), np.float32)
    up = Matrix(Encoding(format), *((codes, scales) if format == "fp8_block" else (codes.astype(np.int16),)))
    heads = heads_of(gpu, shape, up, "cpu")
    (q, cos_sin, batch, cache), _ = random_step(shape, [(1, 64), (400, 800), (100, 400)], "cpu", dtype)
    with compiled_for(target) as kernels:
        gpu.cache_latents(
            torch.empty(len(q), 1536 + shape.entry), torch.empty(1536), 1e-6, cos_sin, batch.cache_slots, cache
        )
        heads(q, cos_sin, batch, cache)
    allowed = {"_attend_absorbed": 96}  # its sums take half the registers, and a few values wait outside its loop
    if (target, shape, format) == (120, GLM_FLASH, "bf16"):  # there, ptxas spills six values to stay at 128 registers
        allowed["_multiply"] = 24
    for kernel in kernels:
        assert resources(kernel)["STACK"] <= allowed.get(kernel.name, 0)
