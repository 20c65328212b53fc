import fcntl
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.common.errors import RequestError
from kt_service.sidecar import adapters as packing
from kt_service.sidecar.adapters import packed_file
from tests.engine.harness import SMALL_BLOCKS, Harness, arena_of, every_isa, pack_adapter
from tests.support.reference import (
    ENCODINGS,
    PARTS,
    RoutedAdapter,
    assert_close,
    random_batch,
    random_expert,
    random_factors,
    run_experts,
)

BF16, FP8_BLOCK, MXFP4 = ENCODINGS[0], ENCODINGS[2], ENCODINGS[4]
LAYOUT = _engine.Layout(layers=3, experts=3, hidden=96, width=160)


class Case:
    """Each of `adapters` is the arguments of `random_factors`. Rows get the base model or any of them."""

    def __init__(self, encoding, rows, *adapters, hidden=160, width=96, biased=False):
        rng = np.random.default_rng(0)
        self.experts = [random_expert(rng, encoding, hidden, width, biased) for _ in rows]
        self.arena, self.batch = arena_of(self.experts), random_batch(rng, rows, hidden)
        self.factors = [random_factors(rng, len(rows), hidden, width, **options) for options in adapters]
        self.slots = rng.permutation(len(self.batch[0])).astype(np.int32) % (len(adapters) + 1)

    def packed(self):
        return [pack_adapter(RoutedAdapter(parts), self.arena.layout) for parts in self.factors]

    def run(self, harness):
        return harness.run(*self.batch, slots=self.slots, adapters=self.packed())

    def check(self, isa, threads=(2,), tuning=(), **activation):
        out = self.run(Harness(self.arena, isa, threads, tuning, **activation))
        assert_close(out, run_experts(self.experts, *self.batch, self.slots, self.factors, **activation))
        adapted = (self.slots > 0) & (self.batch[1] >= 0).any(1)
        base = run_experts(self.experts, *self.batch, **activation)[adapted]
        assert (np.linalg.norm(out[adapted] - base, axis=1) > 0.04 * np.linalg.norm(base, axis=1)).all()
        return out


@every_isa
@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_adapters_of_different_ranks_share_a_batch_and_one_read_of_the_weights(isa, encoding):
    case = Case(encoding, [0, 1, 2, 5, 16, 40], {"rank": 16}, {"rank": 40}, biased=True)
    out, harness = case.check(isa), Harness(case.arena, isa)
    case.run(harness)
    counters = harness.engine.counters()
    assert counters["expert_reads"] == counters["tile_jobs"] + counters["vector_jobs"] == 5
    assert counters["adapted_rows"] == np.count_nonzero(case.slots[:-1])
    np.testing.assert_array_equal(out[case.slots == 0], harness.run(*case.batch)[case.slots == 0])


@every_isa
@pytest.mark.parametrize("rank", [3, 32, 136, 512, {"gate": 48, "up": 8, "down": 20}], ids=str)
def test_any_rank(isa, rank):
    Case(BF16, [2, 11], {"rank": rank}, hidden=96, width=64).check(isa)


@every_isa
def test_every_row_count_of_one_adapter(isa):
    case = Case(BF16, [1, 3, 4, 5, 8, 9, 16, 17, 32, 33, 50], {"rank": 16}, hidden=160, width=32)
    case.slots[:] = 1
    case.check(isa)


@every_isa
def test_each_part_alone_and_shared_outer_factors(isa):
    alone = [{"rank": 16, "parts": [part]} for part in PARTS]
    Case(MXFP4, [3, 9, 40], *alone, {"rank": 24, "shared_outer": True}).check(isa)


@every_isa
@pytest.mark.parametrize("same_scales", [True, False])
def test_gate_and_up_with_one_a_store_it_once_if_their_scales_agree(isa, same_scales):
    case = Case(BF16, [2, 20], {"rank": 16})
    gate, up = case.factors[0]["gate"], case.factors[0]["up"]
    case.factors[0]["up"] = up._replace(a=gate.a.copy(), scales=gate.scales if same_scales else up.scales)
    (layer,) = case.packed()[0].layers
    assert (layer.up.a_offset == layer.gate.a_offset) == same_scales
    case.check(isa)


@every_isa
@pytest.mark.parametrize(("activation", "limit"), [("swiglu", 1.5), ("gpt_oss", 1.5), ("gelu", 0), ("gelu_tanh", 0)])
def test_deltas_enter_before_the_clamp_and_the_activation(isa, activation, limit):
    Case(BF16, [2, 20], {"rank": 16, "size": 1}, biased=True).check(isa, activation=activation, limit=limit)


@every_isa
@pytest.mark.parametrize("encoding", [FP8_BLOCK, MXFP4], ids=str)
def test_spans_passes_jobs_and_waves(isa, encoding):
    Case(encoding, [200, 170, 150, 3], {"rank": 16}, {"rank": 32}, hidden=160, width=64).check(isa, tuning=SMALL_BLOCKS)


@every_isa
def test_rows_too_long_for_one_span_of_a(isa):
    case = Case(BF16, [100], {"rank": 16, "parts": ["up"]}, hidden=5888, width=32)
    case.slots[:] = 1
    case.check(isa)


@every_isa
@pytest.mark.parametrize("pools", [1, 3])
def test_same_bits_on_any_number_of_threads(isa, pools):
    case = Case(FP8_BLOCK, [1, 4, 19], {"rank": 16}, {"rank": 48}, hidden=96, width=416)
    first = case.check(isa, (1,) * pools)
    for threads in (2, 5):
        np.testing.assert_array_equal(case.run(Harness(case.arena, isa, (threads,) * pools)), first)


@every_isa
def test_on_vectors_a_row_gets_the_bits_that_it_gets_alone(isa):
    case = Case(FP8_BLOCK, [25, 3], {"rank": 16}, {"rank": 40}, hidden=160, width=32)
    harness, packed = Harness(case.arena, isa, tuning={"tile_min_rows": 99}), case.packed()
    rows = [slice(row, row + 1) for row in range(len(case.slots))]
    alone = [harness.run(*(part[row] for part in case.batch), slots=case.slots[row], adapters=packed) for row in rows]
    np.testing.assert_array_equal(np.vstack(alone), case.run(harness))


@every_isa
def test_an_adapter_full_of_nan_spoils_only_its_own_rows_and_no_later_call(isa):
    case = Case(BF16, [4, 30], {"rank": 32}, {"rank": 16}, hidden=64, width=32)
    harness, (spoilt, sound) = Harness(case.arena, isa), case.packed()
    np.asarray(spoilt)[spoilt.layers[0].offset :] = 0xFF
    out = harness.run(*case.batch, slots=case.slots, adapters=[spoilt, sound])
    expected = run_experts(case.experts, *case.batch, case.slots, [case.factors[1]] * 2)
    assert np.isnan(out[:-1][case.slots[:-1] == 1]).all()
    assert_close(out[case.slots != 1], expected[case.slots != 1])
    assert_close(harness.run(*case.batch, slots=case.slots, adapters=[sound, sound]), expected)


def test_every_slot_on_one_expert():
    Case(BF16, [140], *[{"rank": 4}] * _engine.MAX_SLOTS, hidden=64, width=32).check("auto")


def test_layers_that_are_not_targeted_empty_slots_and_padding_rows_cost_nothing():
    rng = np.random.default_rng(0)
    layers = [[random_expert(rng, BF16, 96, 160) for _ in range(3)] for _ in range(3)]
    factors = [random_factors(rng, 3, 96, 160, 32), {}, random_factors(rng, 3, 96, 160, 8, ["down"])]
    harness, packed = Harness(arena_of(*layers), "auto"), pack_adapter(RoutedAdapter(*factors), LAYOUT)
    assert packed.layers[1] is None and packed.layers[2].gate is None and packed.rank == 32
    batch, slots = random_batch(rng, [4, 4, 4], 96), np.array([1, 2, 0, 1, 999], np.int32)
    for layer in range(3):
        out = harness.run(*batch, layer, slots, [packed, None])
        assert_close(out, run_experts(layers[layer], *batch, slots, [factors[layer]]))
    assert harness.engine.counters()["adapted_rows"] == 4


def test_bad_slots_and_adapters_of_another_model_are_refused():
    case = Case(BF16, [3, 3], {"rank": 16})
    harness = Harness(case.arena, "auto")
    for slot in (-1, 2):
        case.slots[0] = slot
        with pytest.raises(ValueError, match="no such adapter"):
            case.run(harness)
    with pytest.raises(ValueError, match="another shape"):
        harness.run(*case.batch, 0, np.ones(4, np.int32), [pack_adapter(RoutedAdapter({}, {}, {}), LAYOUT)])


def random_adapter(rank=20, **options):
    rng = np.random.default_rng(0)
    return RoutedAdapter(*(random_factors(rng, 3, 96, 160, rank, **options) for _ in range(3)))


@pytest.mark.parametrize("shared_outer", [False, True])
def test_the_offsets_lead_to_factors_rounded_to_bf16(shared_outer):
    adapter = random_adapter(shared_outer=shared_outer)
    for a, b, _ in adapter.layers[2].values():
        a *= 1.003
        b *= 1.003
    packed = pack_adapter(adapter, LAYOUT)
    layer = packed.layers[2]
    data = np.asarray(packed)[layer.offset :]
    most_common, most_expert = _engine.adapter_layer_bounds(LAYOUT, 20)
    assert layer.common_bytes <= most_common and (layer.expert_bytes < most_expert) == shared_outer

    def check(matrix, offset, shared, expert):
        rows, depth = (size + -size % 16 for size in matrix.shape)
        start = offset + (0 if shared else layer.common_bytes + expert * layer.expert_bytes)
        panels = data[start : start + 2 * rows * depth].view(bfloat16).reshape(-1, depth // 2, 16, 2)
        padded = np.pad(matrix, [(0, -size % 16) for size in matrix.shape]).astype(bfloat16)
        assert (panels.transpose(0, 2, 1, 3).reshape(rows, depth) == padded).all()

    for name, (a, b, scales) in adapter.layers[2].items():
        part = getattr(layer, name)
        assert (part.rank, part.a_shared, part.b_shared) == (32, len(a) == 1, len(b) == 1)
        np.testing.assert_array_equal(data[part.scales_offset :][:12].view(np.float32), scales)
        for expert in range(3):
            check(a[expert % len(a)], part.a_offset, part.a_shared, expert)
            check(b[expert % len(b)], part.b_offset, part.b_shared, expert)


@pytest.mark.parametrize(("array", "value"), [(0, np.nan), (1, -np.inf), (1, 3.4e38), (2, np.nan)])
def test_a_value_that_is_not_finite_in_bf16_is_refused(array, value):
    adapter = random_adapter()
    adapter.layers[1]["up"][array].flat[-1] = value
    with pytest.raises(RequestError, match=r"MoE layer 1, a \w+ is NaN or infinite"):
        pack_adapter(adapter, LAYOUT)


def test_wrong_shapes_and_ranks_are_refused():
    with pytest.raises(RequestError, match="at most 512, not 513"):
        pack_adapter(random_adapter(513), LAYOUT)
    with pytest.raises(RequestError, match=r"a must have shape \[3, 20, 128\]"):
        pack_adapter(random_adapter(), _engine.Layout(layers=3, experts=3, hidden=128, width=160))


def test_too_little_ram_is_an_error_that_leaves_nothing(monkeypatch):
    left = iter([1 << 40, packing.SPARE_BYTES])
    monkeypatch.setattr(packing, "free_memory", lambda: next(left))
    descriptors = os.listdir("/proc/self/fd")
    with pytest.raises(RequestError, match=r"too little free RAM .* 1 of 3 layers .* unload an adapter"):
        pack_adapter(random_adapter(), LAYOUT)
    assert os.listdir("/proc/self/fd") == descriptors


def opened(data, size=None, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW):
    with os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING), "wb", buffering=0) as file:
        file.write(data)
        file.truncate(size or len(data))
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        return _engine.PackedAdapter(file.fileno(), LAYOUT)


def test_only_a_sealed_and_whole_adapter_opens():
    with packed_file(random_adapter(), LAYOUT) as memfd:
        with pytest.raises(PermissionError):
            os.ftruncate(memfd, 0)
        data = bytes(_engine.PackedAdapter(memfd, LAYOUT))
    assert opened(data).rank == 32
    for problem, arguments in [
        ("sealed", (data, None, 0)),
        ("not a packed adapter", (b"",)),
        ("not a packed adapter", (bytes(len(data)),)),
        ("contradicts", (data[:-4096],)),
        ("not all allocated", (data[:4096], 1 << 30)),
    ]:
        with pytest.raises(ValueError, match=problem):
            opened(*arguments)


def test_a_damaged_header_is_refused_or_stays_within_the_file():
    rng = np.random.default_rng(0)
    harness = Harness(arena_of(*[[random_expert(rng, BF16, 96, 160)] * 3] * 3), "auto")
    batch, refused = random_batch(rng, [2, 2, 2], 96), 0
    words = np.asarray(pack_adapter(random_adapter(), LAYOUT)).view(np.int32)
    for word in range(40):
        for value in (-16, 0, 1, 48, 1 << 30):
            damaged = words.copy()
            damaged[word] = value
            try:
                packed = opened(damaged.tobytes())
            except ValueError:
                refused += 1
            else:
                assert packed.layers[2].offset + packed.layers[2].bytes == packed.size
                harness.run(*batch, 2, np.ones(3, np.int32), [packed])
    assert 100 < refused < 200
