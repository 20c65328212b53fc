"""The grouped experts' LoRA. The conformance suite has every format and activation."""

import re
from collections import Counter

import numpy as np
import pytest
import torch

from kt_service import _engine
from kt_service.runner.kernels import experts as reference
from kt_service.runner.kernels.experts import Deltas
from kt_service.runner.kernels.gpu import experts as gpu
from kt_service.runner.offload.factors import entries_of
from tests.engine.harness import pack_adapter
from tests.runner.kernels.banks import POISON, adapter_of, bank_of, to_device
from tests.runner.kernels.peak_bytes import PeakBytes
from tests.runner.kernels.test_experts import (
    CPU,
    FP8,
    TOP_K,
    check_product,
    check_vectors,
    empty_batch,
    layer_of,
    tile_of,
)
from tests.runner.kernels.triton_harness import compiled_for, resources, variants_launched
from tests.support.reference import Encoding, assert_close, run_experts
from tests.support.simulated_gpu import NoHostReads

SLOTS, MAX_RANK = 5, 80  # more rank than one turn of the tasks that share an A
QWEN = {"layers": 48, "experts": 128, "hidden": 2048, "width": 768}


class Case:
    """Slot 2 is empty, and rows take the slots in turn."""

    def __init__(self, device, rows_per_expert, hidden=96, width=160):
        self.device = device
        self.experts, self.arena, self.batch = layer_of(FP8, rows_per_expert, hidden, width, biased=True)
        rng, layout = np.random.default_rng(1), self.arena.layout
        self.adapters = {
            1: adapter_of(rng, layout, [(3, 17, 0)]),
            3: adapter_of(rng, layout, [(8, 8, 4)], "fused"),
            4: adapter_of(rng, layout, [(0, 16, 70)], "shared outer"),
            5: adapter_of(rng, layout, [(70, 0, 16)], "shared outer"),
        }
        self.slots = (np.arange(len(self.batch[0])) % (SLOTS + 1)).astype(np.int32)
        self.versions = [
            module.GroupedExperts(layout, "swiglu", 0.75, TOP_K, device, SLOTS, MAX_RANK) for module in (reference, gpu)
        ]
        self.deltas = Deltas(torch.from_numpy(self.slots).to(device), self.versions[0].new_table(1)[0])
        self.stored = {}
        for slot, adapter in self.adapters.items():
            [layer] = (packed := pack_adapter(adapter, layout)).layers
            stored = torch.tensor(np.asarray(memoryview(packed))[layer.offset :][: layer.bytes])
            self.stored[slot] = stored = stored.pin_memory() if device.type == "cuda" else stored
            entries = entries_of(layer, stored.numpy(), stored.data_ptr(), layout.experts)
            self.deltas.table[slot - 1] = torch.from_numpy(entries)

    def run(self, grouped, *expert_sets, adapted=True):
        work = grouped.start(0, *to_device(*self.batch, self.device), self.deltas if adapted else None)
        for experts in expert_sets:
            work.run(*bank_of(self.arena, experts, self.device))
        return work.finish().cpu().numpy()

    def assert_right(self, out):
        adapters = [self.adapters[slot].layers[0] if slot in self.adapters else None for slot in range(1, SLOTS + 1)]
        assert_close(out, run_experts(self.experts, *self.batch, self.slots, adapters, limit=0.75))


@pytest.mark.parametrize(("rows_per_expert", "places"), [([13, 0, 7], 16), ([0, 131, 2], 128)], ids=["few", "many"])
def test_adapters_of_every_form_and_rank_share_tiles_with_the_base_model(triton_device, rows_per_expert, places):
    case = Case(triton_device, rows_per_expert, 160, 160)
    for grouped in case.versions:
        case.assert_right(out := case.run(grouped, [1], [0, 2]))
    assert tile_of(grouped, len(out)).places == places

    base, unadapted = case.run(grouped, [1], [0, 2], adapted=False)[:-1], np.isin(case.slots[:-1], (0, 2))
    np.testing.assert_array_equal(out[:-1][unadapted], base[unadapted])
    moved = np.linalg.norm(out[:-1] - base, axis=1) / np.linalg.norm(base, axis=1)
    assert moved[~unadapted].min() > 0.05


def test_adapters_of_every_form_and_rank_run_as_vectors(triton_device, monkeypatch):
    monkeypatch.setattr(gpu.GroupedExperts, "vector_rows", 7)
    monkeypatch.setattr(gpu.GroupedExperts, "dot_rows", ())
    case = Case(triton_device, [6, 0, 2], 32, 64)
    case.assert_right(out := case.run(case.versions[1], [0, 2]))
    base = case.run(case.versions[1], [0, 2], adapted=False)
    assert [np.array_equal(*rows) for rows in zip(out, base, strict=True)] == [slot in (0, 2) for slot in case.slots]


def test_waves_and_few_programs(triton_device, monkeypatch):
    case = Case(triton_device, [20, 0, 9], 32, 32)
    monkeypatch.setattr(gpu, "POOL_BYTES", 5000)
    monkeypatch.setattr(gpu, "WAVE_BYTES", 5000 + 11 * (6 * 32 + 4 * MAX_RANK))
    monkeypatch.setattr(gpu, "PROGRAMS", 3)
    monkeypatch.setattr(reference, "ROWS_AT_ONCE", 7)
    for grouped in case.versions:
        case.assert_right(case.run(grouped, [2], [0, 1]))
    assert grouped.wave_places(len(case.slots), adapted=True) == 11


def test_only_factors_that_several_tiles_read_are_gathered(triton_device, monkeypatch):
    """The host's copy of those is poisoned once they are in the pool, and the others must stay where they are."""
    monkeypatch.setattr(gpu, "FEW_ROWS", 1000)  # tiles of 16 places
    case = Case(triton_device, [20], 32, 32)
    case.deltas.lora_slots[:] = torch.tensor([3, *[1] * 16, 4, 0, 3, 5])
    case.slots, gather = case.deltas.lora_slots.cpu().numpy(), gpu.Tiles._gather

    def gather_and_poison(tiles, deltas, places, slot_of):
        gathered = gather(tiles, deltas, places, slot_of)
        assert (gathered != deltas.table).flatten(1).any(1).tolist() == [True, False, True, False, False]
        case.stored[1].fill_(POISON)
        case.stored[3].fill_(POISON)
        return gathered

    monkeypatch.setattr(gpu.Tiles, "_gather", gather_and_poison)
    case.assert_right(case.run(case.versions[1], [0]))


def shaped(format="fp8", **adapters):
    return gpu.GroupedExperts(_engine.Layout(**QWEN, format=format), "swiglu", 0, 8, CPU, **adapters)


def launch(grouped, row_counts):
    layout, table = grouped.layout, grouped.new_table(2)
    bank, numbers = (
        torch.empty(2, layout.layer(0).expert_bytes, dtype=torch.uint8),
        torch.empty(20000, dtype=torch.int32),
    )
    for shift, rows in enumerate(row_counts):
        deltas = Deltas(numbers[shift:][:rows], table[shift % 2])
        grouped.start(0, *empty_batch(rows, layout.hidden, grouped.top_k), deltas).run(bank, numbers[shift:])


def test_the_warm_up_compiles_all_that_adapters_need_and_a_graph_can_hold_it():
    grouped = shaped(adapter_slots=3, max_rank=64)
    with variants_launched() as base:
        shaped().warm_up()
    with variants_launched() as warm:
        grouped.warm_up()
    with variants_launched() as served, NoHostReads():
        launch(grouped, [1, 3, 16, 129, 512, 513, 16001])
    assert served | base == warm
    tiles, vectors = {"shrink": 4, "multiply": 4, "gather_factors": 2}, {"gate_up_vectors": 1, "down_vectors": 1}
    assert Counter(name for _, name, _ in warm - base) == tiles | vectors | {"shrink_vectors": 2}


@pytest.mark.parametrize("other", [{"hidden": 1024}, {"width": 512}, {"experts": 64}, {"max_rank": 32}], ids=str)
def test_no_product_is_shared_by_models_of_other_shapes(other):
    def products(max_rank=64, **sizes):
        with variants_launched() as variants:
            launch(
                gpu.GroupedExperts(_engine.Layout(**QWEN | sizes, format="fp8"), "swiglu", 0, 8, CPU, 3, max_rank),
                [1, 16],
            )
        return {variant for variant in variants if variant[1] in ("multiply", "gate_up_vectors", "down_vectors")}

    assert len(products() | products(**other)) == 8


@pytest.mark.parametrize(("rows", "most"), [(1, 7 << 20), (2048, 106 << 20), (4096, 7 << 20), (32768, 7 << 20)])
def test_being_ready_for_adapters_takes_little_memory(rows, most):
    grouped = shaped(adapter_slots=4, max_rank=64)
    assert grouped.scratch_bytes(rows) - shaped().scratch_bytes(rows) < most
    batch, bank = empty_batch(rows, 2048, 8), torch.empty(2, grouped.layout.layer(0).expert_bytes, dtype=torch.uint8)
    with variants_launched(), PeakBytes() as memory:
        table = grouped.new_table(48)
        grouped.start(0, *batch, Deltas(batch[1][:, 0].contiguous(), table[0])).run(bank, batch[1].new_empty(128))
    assert memory.peak <= grouped.scratch_bytes(rows)


@pytest.mark.parametrize(
    ("target", "encoding", "row_counts"),
    [
        (86, FP8, [1]),
        pytest.param(86, FP8, [16, 4096], marks=pytest.mark.long),
        pytest.param(89, Encoding("int4"), [1, 16, 4096], marks=pytest.mark.long),
        pytest.param(90, Encoding("fp8_block"), [1, 16, 4096], marks=pytest.mark.long),
        pytest.param(120, Encoding("mxfp4"), [1, 16, 4096], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_they_compile(target, encoding, row_counts):
    """At gpt-oss's sizes, which have a short slice, ragged tiles and biases."""
    layout = _engine.Layout(layers=1, experts=32, hidden=2880, width=2880, biased=True, **encoding._asdict())
    with compiled_for(target) as kernels:
        launch(gpu.GroupedExperts(layout, "gpt_oss", 7, 4, CPU, 4, 64), row_counts)
    for kernel in kernels:
        ptx = kernel.asm["ptx"]
        if kernel.name == "multiply":
            check_product(kernel, target)
        if kernel.name in ("multiply", "shrink", "gather_factors", "shrink_vectors"):
            assert not re.search(r"ld\.global\S*\.b16", ptx), "factors must cross PCIe in wide loads"
        if kernel.name == "shrink":
            assert "cp.async" in ptx and resources(kernel)["STACK"] <= 32
        if kernel.name in ("gate_up_vectors", "down_vectors"):
            check_vectors(kernel)
    assert [kernel.name for kernel in kernels].count("shrink") == 2 * sum(rows > 1 for rows in row_counts)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rows_per_expert", [[6, 0, 1, 6], [9, 0, 1, 6], [300, 7, 700, 129]], ids=["vectors", "few", "many"]
)
def test_a_graph_replays_with_adapters_that_were_set_after_its_capture(rows_per_expert, monkeypatch):
    monkeypatch.setattr(gpu.GroupedExperts, "vector_rows", 7)
    case = Case(torch.device("cuda"), rows_per_expert, 2080, 1184)
    grouped, inputs = case.versions[1], to_device(*case.batch, case.device)
    case.assert_right(eager := case.run(grouped, range(4)))
    bank, graph = bank_of(case.arena, range(4), case.device), torch.cuda.CUDAGraph()
    held = Deltas(*map(torch.zeros_like, case.deltas))
    with torch.cuda.graph(graph):
        work = grouped.start(0, *inputs, held)
        work.run(*bank)
        out = work.finish()
    for target, values in zip(held, case.deltas, strict=True):
        target.copy_(values)
    for _ in range(20):
        out.fill_(torch.nan)
        graph.replay()
        np.testing.assert_array_equal(out.cpu().numpy(), eager)
