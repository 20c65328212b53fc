"""The experts of two to eight rows, against float64, and what is read for them."""

import numpy as np
import pytest
import torch

from kt_service import _engine
from kt_service.runner.kernels.gpu import experts as gpu
from tests.engine.harness import arena_of
from tests.runner.kernels.banks import bank_of, run_banks, to_device
from tests.runner.kernels.test_experts import CPU, empty_batch, versions
from tests.runner.kernels.triton_harness import bytes_loaded, compiled_for, every_target, machine_code, resources
from tests.support.reference import (
    BLOCK_ENCODINGS,
    ENCODINGS,
    OTHER_INT4,
    UINT4,
    Encoding,
    assert_close,
    random_expert,
    run_experts,
)
from tests.support.rounding import bound_for

EVERY_ENCODING = [*ENCODINGS, *OTHER_INT4, *UINT4, *BLOCK_ENCODINGS]
SHARED = [[1, -1], [0, 1], [-1, -1], [1, 1]]


def layer_for(ids, encoding, hidden, width):
    """Rows and weights that no expert is chosen for are NaN."""
    rng, ids = np.random.default_rng(0), np.array(ids, np.int32)
    experts = [random_expert(rng, encoding, hidden, width, biased=True) for _ in range(ids.max() + 1)]
    x, weights = rng.normal(size=(len(ids), hidden)).astype("bfloat16"), rng.random(ids.shape, np.float32)
    x[(ids < 0).all(1)], weights[ids < 0] = np.nan, np.nan
    return experts, arena_of(experts), (x, ids, weights)


def check(device, ids, encoding, hidden, width, *expert_sets):
    experts, arena, batch = layer_for(ids, encoding, hidden, width)
    grouped = gpu.GroupedExperts(arena.layout, "gpt_oss", 7, len(ids[0]), device)
    expected = run_experts(experts, *batch, activation="gpt_oss", limit=7)
    bound = bound_for(expected, experts, *batch, activation="gpt_oss", limit=7)
    assert_close(run_banks(grouped, arena, batch, *expert_sets), expected, bound)


@pytest.mark.long
@pytest.mark.parametrize("encoding", EVERY_ENCODING, ids=str)
def test_every_encoding(triton_device, encoding):
    is_whole = encoding in BLOCK_ENCODINGS and _engine.Storage(encoding).scale_depth > 32
    check(triton_device, SHARED, encoding, *((128, 128) if is_whole else (96, 160)), [0, 1])


@pytest.mark.parametrize(
    ("names", "hidden", "width"),
    [("q5_0,nvfp4,int4", 32, 32), pytest.param("int8,bf16,fp8_block", 672, 928, marks=pytest.mark.long)],
)
def test_each_matrix_has_its_own_encoding_and_runs_add_up(triton_device, names, hidden, width):
    check(triton_device, SHARED, [*map(Encoding, names.split(","))], hidden, width, [1], [], [0])


@pytest.mark.long
def test_eight_rows_choose_more_experts_than_a_program_takes_at_once(triton_device):
    rng = np.random.default_rng(0)
    check(triton_device, [rng.permutation(19)[:5] for _ in range(8)], Encoding("int8"), 32, 32, range(19))


@pytest.mark.parametrize("rows", [1, 4, 9])
def test_padding_rows_choose_nothing(triton_device, rows):
    experts, arena, (x, ids, weights) = layer_for([[1, 0], *[[0, 2]] * (rows - 1)], Encoding("fp8"), 32, 32)
    padding = -(np.arange(rows, dtype=np.int32)[:, None] % 3 == 0).astype(np.int32)
    for grouped in versions(arena.layout, triton_device, top_k=2):
        work = grouped.start(
            0, *to_device(x, ids, weights, triton_device), padding=torch.from_numpy(padding).to(triton_device)
        )
        work.run(*bank_of(arena, range(len(experts)), triton_device))
        assert_close(work.finish().cpu().numpy(), run_experts(experts, x, ids | padding, weights))


@pytest.mark.parametrize("in_arena", [False, True], ids=["in a bank", "across PCIe"])
def test_an_expert_is_read_once_however_many_rows_chose_it(in_arena):
    def read_for(ids):
        _, arena, batch = layer_for([*ids, [2, 2]], Encoding("int8"), 32, 32)
        memory, slot_of = bank_of(arena, [0, 1])
        if in_arena:
            memory, slot_of = torch.tensor(np.frombuffer(arena, np.uint8)), torch.tensor([0, 1, -1], dtype=torch.int32)
        with bytes_loaded(memory) as loaded:
            work = gpu.GroupedExperts(arena.layout, "swiglu", 0, 2, CPU).start(0, *to_device(*batch))
            (work.run_in_arena if in_arena else work.run)(memory, slot_of)
        return sum(loaded)

    once = 3 * 32 * (32 + 4 + 4)  # each row's codes, its factor and its bias
    assert read_for([[-1, -1]] * 3) == 0
    assert read_for([[0, -1], [-1, -1], [2, 0]]) == once
    assert read_for([[0, 1], [1, 0]] * 3) == 2 * once


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "hidden", "width"), [("int4", 2048, 512), ("q4_k", 2560, 640), ("fp8", 1056, 1184)])
def test_a_graph_replays_with_new_routing_and_the_same_bits(format, hidden, width):
    device, rng = torch.device("cuda"), np.random.default_rng(0)
    experts, arena, batch = layer_for([rng.permutation(18)[:8] for _ in range(7)], Encoding(format), hidden, width)
    grouped, inputs = gpu.GroupedExperts(arena.layout, "swiglu", 0, 8, device), to_device(*batch, device)
    bank, graph = bank_of(arena, range(len(experts)), device), torch.cuda.CUDAGraph()
    eager, expected = run_banks(grouped, arena, batch, range(len(experts))), run_experts(experts, *batch)
    assert_close(eager, expected, bound_for(expected, experts, *batch))
    ids = torch.full_like(inputs[1], -1)
    with torch.cuda.graph(graph):
        work = grouped.start(0, inputs[0], ids, inputs[2])
        work.run(*bank)
        out = work.finish()
    ids.copy_(inputs[1])
    for _ in range(20):
        out.fill_(torch.nan)
        graph.replay()
        np.testing.assert_array_equal(out.cpu().numpy(), eager)


@pytest.mark.long
@every_target
@pytest.mark.parametrize("format", ["int4", "q4_k", "mxfp4", "bf16"])
def test_nothing_passes_through_shared_memory_but_the_sums(target, format):
    layout = _engine.Layout(layers=1, experts=256, hidden=2048, width=512, format=format)
    grouped = gpu.GroupedExperts(layout, "swiglu", 0, 8, CPU)
    bank, slots = torch.empty(2, layout.layer(0).expert_bytes, dtype=torch.uint8), torch.empty(260, dtype=torch.int32)
    with compiled_for(target) as kernels:
        for shift, rows in enumerate((2, 3, 8)):
            grouped.start(0, *empty_batch(rows, 2048, 8), padding=slots[shift:]).run(bank, slots[shift:])
    assert [kernel.name for kernel in kernels] == ["gate_up_dots", "down_dots"]
    for kernel in kernels:
        code = machine_code(kernel)
        assert "HMMA" in code and "LDSM" not in code and code.count("SHFL") < 64
        assert resources(kernel)["STACK"] <= 64
