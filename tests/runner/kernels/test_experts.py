import itertools
import re
from collections import Counter

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from ml_dtypes import bfloat16, float8_e4m3fn

from kt_service import _engine
from kt_service.runner.kernels import experts as reference
from kt_service.runner.kernels.gpu import experts as gpu
from kt_service.runner.kernels.gpu.panels import format_of
from kt_service.runner.kernels.gpu.word_formats import dot_words
from tests.engine.harness import arena_of
from tests.engine.test_formats import DEPTH, ROWS, every_code, picker
from tests.runner.kernels.banks import bank_of, records_of, run_banks, to_device
from tests.runner.kernels.peak_bytes import PeakBytes
from tests.runner.kernels.triton_harness import compiled_for, resources, variants_launched
from tests.support.reference import (
    BLOCK_ENCODINGS,
    E2M1,
    ENCODINGS,
    OTHER_INT4,
    UINT4,
    Encoding,
    activate,
    assert_close,
    random_batch,
    random_expert,
    run_experts,
)
from tests.support.rounding import bound_for

CPU = torch.device("cpu")
FP8 = Encoding("fp8")
ACTIVATIONS = [("swiglu", 0), ("swiglu", 0.75), ("gpt_oss", 0.75), ("gelu", 0), ("gelu_tanh", 0)]
EVERY_INT4 = [Encoding("int4", *kind) for kind in itertools.product((32, 64, 128), ("bfloat16", "float16", "float32"))]
TOP_K = 3


def layer_of(encoding, rows_per_expert, hidden=96, width=160, biased=False):
    """Rows and weights that no expert is chosen for are NaN."""
    rng = np.random.default_rng(0)
    experts = [random_expert(rng, encoding, hidden, width, biased) for _ in rows_per_expert]
    x, ids, weights = random_batch(rng, rows_per_expert, hidden, TOP_K)
    x[(ids < 0).all(1)], weights[ids < 0] = np.nan, np.nan
    return experts, arena_of(experts), (x, ids, weights)


def versions(layout, device, activation="swiglu", limit=0, top_k=TOP_K):
    return [module.GroupedExperts(layout, activation, limit, top_k, device) for module in (reference, gpu)]


def tile_of(grouped, rows):
    return gpu.choose_tile([format_of(grouped.layout.layer(0).slices[0].down)], grouped.has_many_rows(rows))


@pytest.fixture(params=["vectors", "tiles"])
def path(request, monkeypatch):
    """Sends any number of rows the one way, and then the other."""
    monkeypatch.setattr(gpu.GroupedExperts, "dot_rows", ())
    monkeypatch.setattr(gpu.GroupedExperts, "vector_rows", 1000 if request.param == "vectors" else 0)
    return request.param


def format_cases():
    """With many rows, the quick suite takes one format for each way of scaling: none, the codes', and the sums'."""
    for encoding in ENCODINGS + OTHER_INT4:
        yield pytest.param(encoding, [17, 0, 1, 0], range(1, 17), True, id=f"few-{encoding}")
        marks = () if encoding.format in ("bf16", "nvfp4", "fp8_block") else pytest.mark.long
        yield pytest.param(encoding, [0, 131, 0], range(64, 257), False, id=f"many-{encoding}", marks=marks)


@pytest.mark.parametrize(("encoding", "rows_per_expert", "places", "biased"), list(format_cases()))
def test_every_format(triton_device, encoding, rows_per_expert, places, biased):
    experts, arena, batch = layer_of(encoding, rows_per_expert, 160, 160, biased)
    for grouped in versions(arena.layout, triton_device):
        assert_close(run_banks(grouped, arena, batch, [1], [0, 2]), run_experts(experts, *batch))
    assert tile_of(grouped, len(batch[0])).places in places


@pytest.mark.parametrize("encoding", ENCODINGS + OTHER_INT4, ids=str)
def test_every_format_as_vectors(triton_device, encoding):
    """One expert is read in the arena, where the two slices' records lie apart."""
    experts, arena, (x, _, _) = layer_of(encoding, [1, 1, 1], 96, 160, biased=True)
    batch = x[:1], np.array([[2, 0, 1]], np.int32), np.array([[0.5, 0.2, 0.9]], np.float32)
    layer = torch.tensor(np.frombuffer(arena, np.uint8), device=triton_device)
    work = gpu.GroupedExperts(arena.layout, "swiglu", 0, TOP_K, triton_device).start(
        0, *to_device(*batch, triton_device)
    )
    work.run(*bank_of(arena, [0, 1], triton_device))
    work.run_in_arena(layer, torch.tensor([-1, -1, 2], dtype=torch.int32, device=triton_device))
    assert_close(work.finish().cpu().numpy(), run_experts(experts, *batch))


@pytest.mark.parametrize(
    ("names", "hidden", "width"),
    [
        ("q4_k,q4_k,q6_k", 128, 128),
        ("q5_0,nvfp4,uint4", 96, 160),
        ("q4_0,q4_0,q4_0", 32, 96),  # a lone slice with an odd number of steps
        pytest.param("q8_0,q4_1,iq4_nl", 96, 160, marks=pytest.mark.long),
        pytest.param("uint4,int8,q2_0", 32, 320, marks=pytest.mark.long),
    ],
)
def test_each_matrix_has_its_own_encoding(triton_device, path, names, hidden, width):
    """One expert is read in the arena, and one in a bank whose slots are wider than it."""
    experts, arena, (x, ids, weights) = layer_of([*map(Encoding, names.split(","))], [1, 1], hidden, width, biased=True)
    batch, layer = (x[:1], ids[:1], weights[:1]), torch.tensor(np.frombuffer(arena, np.uint8), device=triton_device)
    (bank, slot_of), expected = bank_of(arena, [0], triton_device), run_experts(experts, *batch)
    for grouped in versions(arena.layout, triton_device):
        work = grouped.start(0, *to_device(*batch, triton_device))
        work.run(torch.cat((bank, bank[:, :64]), 1), slot_of)
        work.run_in_arena(layer, torch.tensor([-1, 1], dtype=torch.int32, device=triton_device))
        assert_close(work.finish().cpu().numpy(), expected, bound_for(expected, experts, *batch))


def test_a_row_has_more_choices_than_a_program_takes_at_once(triton_device):
    experts, arena, (x, _, _) = layer_of(Encoding("int8"), [1] * 11, 32, 32, biased=True)
    rng = np.random.default_rng(0)
    batch = x[:2], np.stack([rng.permutation(11)[:10] for _ in range(2)], dtype=np.int32), rng.random((2, 10), "f")
    for grouped in versions(arena.layout, triton_device, top_k=10):
        assert_close(run_banks(grouped, arena, batch, range(11)), run_experts(experts, *batch))


@pytest.mark.parametrize(("rows", "kernel"), [(1, "gate_up_vectors"), (2, "multiply")])
def test_an_expert_in_the_arena_is_read_once_for_all_its_rows(rows, kernel):
    layout = _engine.Layout(layers=1, experts=8, hidden=64, width=64)
    with variants_launched() as variants:
        work = gpu.GroupedExperts(layout, "swiglu", 0, 2, CPU).start(0, *empty_batch(rows, 64, 2))
        work.run_in_arena(torch.empty(layout.bytes, dtype=torch.uint8), torch.empty(8, dtype=torch.int32))
    assert {name for _, name, _ in variants} & {"gate_up_vectors", "multiply"} == {kernel}


@pytest.mark.long
@pytest.mark.parametrize("encoding", [one for one in EVERY_INT4 if one not in ENCODINGS + OTHER_INT4], ids=str)
def test_any_int4_group_goes_with_any_scale_type(triton_device, path, encoding):
    experts, arena, batch = layer_of(encoding, [2], 160, 32)
    for grouped in versions(arena.layout, triton_device):
        assert_close(run_banks(grouped, arena, batch, [0]), run_experts(experts, *batch))


@pytest.mark.parametrize("encoding", [Encoding("fp8_block"), Encoding("nvfp4")], ids=str)
def test_slices_of_several_blocks(triton_device, path, encoding):
    experts, arena, batch = layer_of(encoding, [1], 32, 1184, biased=True)
    assert [part.columns for part in arena.layout.layer(0).slices] == [256, 256, 256, 256, 160]
    for grouped in versions(arena.layout, triton_device):
        assert_close(run_banks(grouped, arena, batch, [0]), run_experts(experts, *batch))


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_every_code_and_scale_is_exact(triton_device, encoding):
    """Row k makes gate = up = 32 in column k alone, so its output is 1024 * down[:, k]."""
    batch = np.eye(DEPTH, ROWS).astype(bfloat16), np.zeros((DEPTH, 1), np.int32), np.ones((DEPTH, 1), np.float32)
    for down in itertools.islice(every_code(encoding), 0, None, 9):  # both parities of the codes' rotation
        arena = arena_of([[picker(encoding), picker(encoding), down]])
        for grouped in versions(arena.layout, triton_device, top_k=1):
            np.testing.assert_array_equal(run_banks(grouped, arena, batch, [0]).T / np.float64(1024), down.values())


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_every_scale_is_exact_in_vectors(triton_device, encoding):
    batch = np.eye(1, ROWS, 21).astype(bfloat16), np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)
    arena = arena_of([[picker(encoding), picker(encoding), down := next(every_code(encoding))]])
    out = run_banks(gpu.GroupedExperts(arena.layout, "swiglu", 0, 1, triton_device), arena, batch, [0])
    np.testing.assert_array_equal(out[0] / np.float64(1024), down.values()[:, 21])


@triton.jit
def pick_code(words, out, size, FORMAT: tl.constexpr, CODES: tl.constexpr):
    """Program j gives each word's code j, times `size`."""
    inputs, items = (), tl.arange(0, 256)
    for code in tl.static_range(CODES):
        inputs += (tl.where(tl.program_id(0) == code, size, 0.0),)
    tl.store(out + items * CODES + tl.program_id(0), dot_words(tl.load(words + items), None, inputs, FORMAT))


@pytest.mark.parametrize("size", [2.0**-40, -1.5, 2.0**59])
@pytest.mark.parametrize("format", ["fp8", "int8", "mxfp4", "int4"])
def test_every_code_is_exact_at_every_place_in_a_word(triton_device, format, size):
    stored = np.stack([np.random.default_rng(byte).permutation(256) for byte in range(4)], 1).astype(np.uint8)
    if format == "fp8":
        stored[stored & 0x7F == 0x7F] = 0  # the loader refuses NaN
    nibbles = np.stack((stored & 15, stored >> 4), -1).reshape(256, -1)
    of_format = {"fp8": stored.view(float8_e4m3fn), "int8": stored.view(np.int8), "mxfp4": E2M1[nibbles]}
    values = of_format.get(format, nibbles - 8.0).astype(np.float32)
    words, out = (
        torch.from_numpy(stored).view(torch.uint32).to(triton_device),
        torch.empty(values.shape, device=triton_device),
    )
    pick_code[(values.shape[1],)](words, out, size, format, values.shape[1])
    np.testing.assert_array_equal(out.cpu().numpy(), values * size)


@pytest.mark.parametrize(("activation", "limit"), ACTIVATIONS)
def test_every_activation(triton_device, path, activation, limit):
    """With the rounding to BF16 in the reference too, the bound is tight enough to tell the two GELUs apart."""
    experts, arena, (x, ids, weights) = layer_of(FP8, [9 if path == "tiles" else 3], width=64, biased=True)
    gate, up, down = experts[0]
    wide = x[:-1].astype(np.float64)
    inner = activate(gate.apply(wide), up.apply(wide), activation, limit).astype(bfloat16)
    expected = down.apply(inner.astype(np.float64)) * np.nansum(weights[:-1], 1, keepdims=True)
    for grouped in versions(arena.layout, triton_device, activation, limit):
        out = run_banks(grouped, arena, (x, ids, weights), [0])[:-1]
        assert np.median(np.abs(out - expected)) < 1e-5
        assert_close(out, expected)


@pytest.mark.parametrize("expert_sets", [[], [[]], [[3], [], [0]]], ids=str)
def test_experts_that_no_run_computes_add_nothing(triton_device, path, expert_sets):
    experts, arena, (x, ids, weights) = layer_of(FP8, [2, 5, 1, 3], 32, 32)
    computed = np.where(np.isin(ids, list(itertools.chain(*expert_sets))), ids, -1)
    for grouped in versions(arena.layout, triton_device):
        assert_close(
            run_banks(grouped, arena, (x, ids, weights), *expert_sets), run_experts(experts, x, computed, weights)
        )


@pytest.mark.parametrize("rows", [0, 2])
def test_no_row_chooses_an_expert(triton_device, path, rows):
    _, arena, batch = layer_of(FP8, [0, 0], 32, 32)
    for grouped in versions(arena.layout, triton_device):
        grouped.warm_up()
        out = run_banks(grouped, arena, [part.repeat(rows, 0) for part in batch], [0, 1])
        np.testing.assert_array_equal(out, np.zeros((rows, 32), np.float32), strict=True)


def test_a_row_may_choose_an_expert_twice(triton_device, path):
    experts, arena, (x, ids, weights) = layer_of(FP8, [4, 4, 4], 32, 32)
    batch = x, np.minimum(ids, 1), weights
    for grouped in versions(arena.layout, triton_device):
        assert_close(run_banks(grouped, arena, batch, [0, 1]), run_experts(experts, *batch))


def test_waves_cut_through_experts_and_few_programs_take_all_tiles(triton_device, monkeypatch):
    experts, arena, batch = layer_of(FP8, [20, 0, 35, 3, 9], 544, 32)
    monkeypatch.setattr(gpu, "WAVE_BYTES", 25 * (4 * 544 + 2 * 32))
    monkeypatch.setattr(gpu, "PROGRAMS", 2)
    monkeypatch.setattr(reference, "ROWS_AT_ONCE", 16)
    for grouped in versions(arena.layout, triton_device):
        assert_close(run_banks(grouped, arena, batch, [2, 4], [0, 1, 3]), run_experts(experts, *batch))
    assert grouped.wave_places(len(batch[0])) == 25


@pytest.mark.parametrize("encoding", [FP8, Encoding("int4")], ids=str)
def test_a_last_tile_of_every_size(triton_device, encoding):
    for rows_per_expert in [8, 9, 17, 0, 0], [1, 16, 17, 32, 33, 64, 65, 129]:
        experts, arena, batch = layer_of(encoding, rows_per_expert, 32, 32)
        grouped = gpu.GroupedExperts(arena.layout, "swiglu", 0, TOP_K, triton_device)
        assert_close(run_banks(grouped, arena, batch, range(len(experts))), run_experts(experts, *batch))


def test_choices_are_sorted_stably(triton_device):
    ids = torch.from_numpy(np.random.default_rng(0).integers(-1, 5, 201, np.int32)).to(triton_device)
    starts, row_at, place_of = ids.new_full((7,), -7), ids.new_full((201,), -7), ids.new_full((201,), -7)
    gpu.sort_choices[(6,)](ids, 201, starts, row_at, place_of, TOP_K=3, BLOCK=64)
    order = ids.argsort(stable=True)[int((ids < 0).sum()) :]
    assert starts.tolist() == [int(((ids >= 0) & (ids < expert)).sum()) for expert in range(7)]
    assert row_at[: len(order)].tolist() == (order // 3).tolist()
    assert place_of[order].tolist() == list(range(len(order)))


def test_a_slot_may_lie_past_two_gib(triton_device, path):
    experts, arena, batch = layer_of(FP8, [2], 32, 32)
    slot = 2**31 // arena.layout.layer(0).expert_bytes + 1
    bank = torch.from_numpy(
        np.zeros((slot + 1, arena.layout.layer(0).expert_bytes), np.uint8)
    )  # untouched pages cost nothing
    bank[slot] = torch.from_numpy(records_of(arena, 0))
    work = gpu.GroupedExperts(arena.layout, "swiglu", 0, TOP_K, triton_device).start(
        0, *to_device(*batch, triton_device)
    )
    work.run(bank.to(triton_device), torch.tensor([slot], dtype=torch.int32, device=triton_device))
    assert_close(work.finish().cpu().numpy(), run_experts(experts, *batch))


@pytest.mark.parametrize("rows", [1, 3000])
def test_the_torch_version_stays_within_its_scratch(rows):
    _, arena, batch = layer_of(Encoding("nvfp4"), [rows], 256, 256)
    grouped = reference.GroupedExperts(arena.layout, "gpt_oss", 1, TOP_K, CPU)
    batch, bank = to_device(*batch), bank_of(arena, [0])
    with PeakBytes() as memory:
        grouped.start(0, *batch).run(*bank)
    assert grouped.scratch_bytes(rows + 1) / 4 < memory.peak <= grouped.scratch_bytes(rows + 1)


def empty_batch(rows, hidden, top_k):
    return [
        torch.empty(rows, size, dtype=dtype)
        for size, dtype in ((hidden, torch.bfloat16), (top_k, torch.int32), (top_k, torch.float32))
    ]


def test_a_long_prefill_of_a_wide_model_takes_little_scratch():
    layout = _engine.Layout(layers=1, experts=256, hidden=7168, width=2048, format="fp8_block")
    grouped, batch = gpu.GroupedExperts(layout, "swiglu", 0, 8, CPU), empty_batch(16384, 7168, 8)
    with compiled_for(86), PeakBytes() as memory:
        grouped.start(0, *batch)
    assert 0.95 * grouped.scratch_bytes(16384) < memory.peak <= grouped.scratch_bytes(16384) < 0.75 * 2**30


def test_the_warm_up_compiles_vectors_dots_and_every_tile():
    layout = _engine.Layout(layers=1, experts=256, hidden=7168, width=2048, format="fp8_block")
    grouped = gpu.GroupedExperts(layout, "swiglu", 0, 8, CPU)
    bank, slot_of = torch.empty(2, layout.layer(0).expert_bytes, dtype=torch.uint8), torch.empty(256, dtype=torch.int32)
    with variants_launched() as warm:
        grouped.warm_up()
    with variants_launched() as served:
        for rows in (1, 3, *(2**n + 1 for n in range(16))):
            grouped.start(0, *empty_batch(rows, 7168, 8)).run(bank, slot_of)
    assert served == warm and len(warm) == 10


def test_layers_share_the_kernels_of_the_matrices_in_which_they_agree():
    kinds = [
        [Encoding(name) for name in (first, first, down)] for first in ("q4_k", "q5_k") for down in ("q6_k", "q8_0")
    ]
    layout = _engine.Layout(layers=8, experts=128, hidden=2048, width=768, encodings=kinds * 2)
    grouped, memory = gpu.GroupedExperts(layout, "swiglu", 0, 8, CPU), torch.empty(2, 1 << 20, dtype=torch.uint8)
    with variants_launched() as warm:
        grouped.warm_up()
    with variants_launched() as served:
        for layer, rows in itertools.product(range(8), (1, 4, 100, 1000)):
            work = grouped.start(layer, *empty_batch(rows, 2048, 8))
            work.run(memory, torch.empty(128, dtype=torch.int32))
            work.run_in_arena(memory[0], torch.empty(128, dtype=torch.int32))
    assert served == warm
    products = {"gate_up_vectors": 4, "down_vectors": 4, "multiply": 8}  # vectors read the arena in their own way
    products |= {"gate_up_dots": 2, "down_dots": 2}
    assert Counter(name for _, name, _ in warm) == products | {"sort_choices": 1, "add_outputs": 1}


@pytest.mark.parametrize(
    ("sizes", "top_k", "rows"),
    [((128, 2048, 768), 8, 5), ((256, 2048, 512), 8, 8), ((8, 4096, 14336), 2, 1), ((64, 64, 64), 8, 4)],
    ids=["qwen3-30b", "qwen3.5-35b", "mixtral", "tiny"],
)
def test_rows_with_adapters_run_as_vectors_while_they_share_few_experts(sizes, top_k, rows):
    layout = _engine.Layout(layers=1, **dict(zip(("experts", "hidden", "width"), sizes, strict=True)), format="int4")
    assert gpu.GroupedExperts(layout, "swiglu", 0, top_k, CPU).vector_rows == rows


def compile_layer(target, encoding, activation, limit, row_counts):
    """At gpt-oss's sizes, which have a short slice, ragged tiles and biases."""
    size = 2944 if encoding in BLOCK_ENCODINGS and _engine.Storage(encoding).scale_depth == 128 else 2880
    layout = _engine.Layout(layers=1, experts=32, hidden=size, width=size, biased=True, **encoding._asdict())
    grouped = gpu.GroupedExperts(layout, activation, limit, 4, CPU)
    bank, slots = torch.empty(2, layout.layer(0).expert_bytes, dtype=torch.uint8), torch.empty(40, dtype=torch.int32)
    with compiled_for(target) as kernels:
        for shift, rows in enumerate(row_counts):
            work = grouped.start(0, *empty_batch(rows, layout.hidden, 4))
            work.run(bank, slots[shift:])
            work.run(bank[1:], slots)
    return kernels


def check_product(kernel, target):
    ptx = kernel.asm["ptx"]
    fetched = set(re.findall(r"async_copy_global_to_local .*!tt\.ptr<(\w+)>", kernel.asm["ttgir"]))
    assert fetched > {"bf16"}, "lines and inputs must be fetched ahead"
    assert ("wgmma.mma_async" if target == 90 and kernel.metadata.num_warps >= 4 else "mma.sync") in ptx
    assert resources(kernel)["STACK"] <= 256


def check_vectors(kernel):
    ptx = kernel.asm["ptx"]
    assert re.search(r"ld\.global\S*evict_first\S*\.v4", ptx), "quads must be read whole"
    assert ptx.count("fma.rn.f32") > ptx.count("fma.rn.ftz"), "codes are read as subnormal numbers"  # erf flushes them
    assert kernel.metadata.shared <= 2048, "threads must exchange nothing but their last sums"
    assert resources(kernel)["STACK"] <= 128


QUICK = {(86, "fp8")}


@pytest.mark.parametrize(
    ("target", "encoding", "activation"),
    [
        pytest.param(target, encoding, activation, marks=() if (target, str(encoding)) in QUICK else pytest.mark.long)
        for target in (86, 89, 90, 120)
        for encoding, activation in zip(ENCODINGS + OTHER_INT4, itertools.cycle(ACTIVATIONS))
    ]
    + [
        pytest.param(target, Encoding(format), ACTIVATIONS[0], marks=pytest.mark.long)
        for target, format in ((86, "q4_k"), (86, "iq2_xs"), (120, "iq4_nl"))
    ],
    ids=str,
)
def test_one_compilation_for_each_tile_serves_any_rows(target, encoding, activation):
    kernels = compile_layer(target, encoding, *activation, [1, 9, 16, 64, 257, 4096, 16001])
    names = Counter(kernel.name for kernel in kernels)
    assert names.pop("multiply") == 4
    assert names == dict.fromkeys(["gate_up_vectors", "down_vectors", "sort_choices", "add_outputs"], 1)
    for kernel in kernels:
        if kernel.name == "multiply":
            check_product(kernel, target)
        if kernel.name.endswith("_vectors"):
            check_vectors(kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", [*ENCODINGS, UINT4[0], *map(Encoding, ("q4_k", "iq3_s", "q5_0"))], ids=str)
@pytest.mark.parametrize(
    "rows_per_expert", [[1, 0, 1, 1], [30, 7, 40, 1], [300, 7, 700, 129]], ids=["few", "some", "many"]
)
def test_a_graph_replays_with_new_routing_and_the_same_bits(encoding, path, rows_per_expert):
    """The loops are long here, so that a fault in their pipelines has room to show."""
    device = torch.device("cuda")
    sizes = (2176, 1152) if encoding.format in ("q4_k", "iq3_s") else (2080, 1184)
    experts, arena, batch = layer_of(encoding, rows_per_expert, *sizes, biased=True)
    grouped, inputs = gpu.GroupedExperts(arena.layout, "gpt_oss", 7, TOP_K, device), to_device(*batch, device)
    bank, slot_of = bank_of(arena, range(4), device)

    def compute():
        work = grouped.start(0, *inputs)
        work.run(bank, slot_of)
        return work.finish()

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    eager = compute()
    assert torch.cuda.max_memory_allocated() - before <= grouped.scratch_bytes(len(eager))
    expected = run_experts(experts, *batch, activation="gpt_oss", limit=7)
    assert_close(eager.cpu().numpy(), expected, bound_for(expected, experts, *batch, activation="gpt_oss", limit=7))

    ids, graph = inputs[1].clone(), torch.cuda.CUDAGraph()
    inputs[1].fill_(-1)
    with torch.cuda.graph(graph):
        out = compute()
    inputs[1].copy_(ids)
    for _ in range(20):
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, eager)
