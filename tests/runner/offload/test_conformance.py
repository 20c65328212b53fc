"""Every executor of experts, and every mixture of them, with and without adapters, against float64.

GGUF's types are made as real blocks, and `gguf.dequantize` gives their values.
"""

from contextlib import closing, contextmanager
from functools import lru_cache, partial
from itertools import chain, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.common.errors import RequestError
from kt_service.runner.kernels import experts as plain
from kt_service.runner.kernels.experts import GroupedExperts
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.offload import copier, executors, streaming
from kt_service.runner.offload.executors import Executors, ExpertPlan
from kt_service.runner.offload.factors import IN_PLACE, ON_THE_GPU, PINNED_COPY
from kt_service.runner.offload.stream import open_stream
from tests.engine.harness import Harness, arena_of, pack_adapter
from tests.runner.kernels.banks import adapter_of, to_device
from tests.support.balance import even_balance
from tests.support.reference import (
    BLOCK_ENCODINGS,
    ENCODINGS,
    OTHER_INT4,
    UINT4,
    Encoding,
    assert_close,
    random_batch,
    random_expert,
    run_experts,
)
from tests.support.rounding import bound_for, error_of, inputs_to_bytes, weights_to_bf16
from tests.support.simulated_gpu import LateCopier, LateEvent, LateStream, Watched, poisoned

HIDDEN, WIDTH, TOP_K, LAYERS = 96, 160, 3, 2  # two unequal slices
SIZES_BY_GROUP = {32: (HIDDEN, WIDTH), 64: (64, 192), 128: (128, 256)}  # a block format takes only whole groups
SIDECAR_ROUNDINGS = weights_to_bf16, inputs_to_bytes  # of block formats, on tiles and on vectors
ROWS_PER_EXPERT = (1, 0, 9, 2, 3)
EXPERTS = len(ROWS_PER_EXPERT)
SLOTS, MAX_RANK, ROOM_FOR_ONE = 3, 20, 300_000
# Their forms, and the ranks of gate, up and down in each layer.
ADAPTERS = {
    "per expert": [(4, 20, 8), (0, 0, 0)],
    "fused": [(16, 16, 0), (8, 8, 4)],
    "shared outer": [(0, 5, 16), (5, 0, 20)],
}
ACTIVATIONS = [("swiglu", 0), ("swiglu", 0.7), ("gpt_oss", 0.9), ("gelu", 0), ("gelu_tanh", 0)]
# Gate, up and down of one layer, and of the other. Together they have every format.
MIXES = [
    "q4_k,q4_k,q6_k/q4_k,q4_k,q4_k",
    "q8_0,q4_1,uint4/int8,iq4_nl,q5_0",
    "iq2_xxs,iq2_xs,iq3_xxs/iq2_s,iq3_s,q3_k",
    "q2_k,q5_k,iq4_xs/mxfp4,q2_0,q5_1",
    "nvfp4,fp8,q4_0/int4,bf16,fp8_block",
]
# Resident slots, the streamed share, whether it fetches ahead; and the executors that must then run.
MIXTURES = {
    "sidecar": (0, 0, False, {"sidecar"}),
    "resident": (LAYERS * EXPERTS, 0, False, {"resident"}),
    "streamed": (0, 1, False, {"streamed"}),
    "resident and sidecar": (3, 0, False, {"resident", "sidecar"}),
    "resident and streamed ahead": (3, 1, True, {"resident", "streamed"}),
    "all three": (3, 0.5, False, {"resident", "streamed", "sidecar"}),
    "pulled and kept": (6, 0, False, {"resident", "pulled", "sidecar"}),
    "pulled": (0, 0, False, {"pulled", "sidecar"}),
}


class EngineLink:
    """The engine in this process, where a test can choose its weights and its activation."""

    def __init__(self, arena, gpu_arena, activation, limit):
        self._harness = Harness(arena, "auto", (1,), activation=activation, limit=limit)
        self.arena, self.choices, self.added, self._slots = gpu_arena, 0, [], [None] * SLOTS
        self.begin_step = self.end_step = lambda: None
        self.tally = np.zeros(3)

    def add_adapter(self, adapter, share):
        self.added.append(pack_adapter(adapter, self.arena.layout))
        return self.added[-1]

    def remove_adapter(self, packed):
        self.added.remove(packed)

    def set_slot(self, slot, packed):
        self._slots[slot - 1] = packed

    def submit(self, layer, x, ids, weights, slots, always=False):
        self.choices += int((ids >= 0).sum())
        rows = x.cpu().view(torch.int16).numpy(), ids.cpu().numpy(), weights.cpu().numpy()
        sums = self._harness.run(*rows, layer, None if slots is None else slots.cpu().numpy(), self._slots)
        self._sums = torch.from_numpy(sums).to(x.device)

    def wait(self, into=None):
        return self._sums if into is None else into.add_(self._sums)


class Rig:
    """Executors on random experts, and what float64 expects of them."""

    def __init__(self, executors, layers, activation, share, device):
        self.executors, self._layers, self._activation, self._share = executors, layers, activation, share
        self.choices = 0
        self._device, self._rng, self._slots = device, np.random.default_rng(1), [None] * SLOTS

    def load(self, form):
        factors = adapter_of(self._rng, self.executors.link.arena.layout, ADAPTERS[form], form)
        return SimpleNamespace(factors=factors, routed=self.executors.load_adapter(factors))

    def set_slot(self, slot, adapter):
        self.executors.set_slot(slot, adapter and adapter.routed)
        self._slots[slot - 1] = adapter

    @torch.inference_mode()
    def step(self, adapted=True, between_layers=lambda: None):
        link = self.executors.link
        batches = [random_batch(self._rng, ROWS_PER_EXPERT, link.arena.layout.hidden, TOP_K) for _ in self._layers]
        slots = np.arange(1, len(batches[0][0]) + 1, dtype=np.int32) % (SLOTS + 1) * adapted
        experts = self.executors.dispatch(self._share, slots=torch.tensor(slots).to(self._device) if adapted else None)
        for layer, (weights, (x, ids, routing)) in enumerate(zip(self._layers, batches, strict=True)):
            in_slots = [adapter and adapter.factors.layers[layer] for adapter in self._slots]
            batch, earlier = (x.copy(), ids, routing, slots, in_slots), link.choices
            expected = run_experts(weights, *batch, **self._activation)
            self.choices += (ids >= 0).sum()
            x[-1] = np.nan  # the row that chooses nothing
            experts.submit(layer, *to_device(x, ids, routing, self._device))
            out = experts.wait().cpu().numpy()
            roundings = SIDECAR_ROUNDINGS if link.choices > earlier else [weights_to_bf16]
            assert_close(out, expected, bound_for(expected, weights, *batch, roundings=roundings, **self._activation))
            between_layers()


@lru_cache(1)
def random_layers(encoding, biased):
    """`encoding` may be one of MIXES."""
    kinds = [[encoding] * 3] * LAYERS if isinstance(encoding, Encoding) else [*map(encodings_of, encoding.split("/"))]
    group = max((_engine.Storage(one).scale_depth for one in chain(*kinds) if one in BLOCK_ENCODINGS), default=32)
    rng = np.random.default_rng(0)
    return [[random_expert(rng, kind, *SIZES_BY_GROUP[group], biased) for _ in range(EXPERTS)] for kind in kinds]


def encodings_of(names):
    return [Encoding(name) for name in names.split(",")]


@contextmanager
def rig_of(kernels, encoding, activation, limit, mixture, gpu_limit=None, spoil=None, spare_bytes=0):
    device = kernels.device
    layers = random_layers(encoding, biased=activation == "gpt_oss")
    link = EngineLink(arena_of(*layers), arena := arena_of(*layers), activation, limit)
    if spoil:
        spoil(arena)
    slots, share, ahead, expected = MIXTURES[mixture]
    grouped = kernels.operation(GroupedExperts)(
        arena.layout, activation, limit if gpu_limit is None else gpu_limit, TOP_K, device, SLOTS, MAX_RANK
    )
    grouped.warm_up = lambda: None  # slow in the interpreter
    stream = open_stream(device) if device.type == "cuda" else LateStream(device)
    with pytest.MonkeyPatch.context() as patch, closing(Executors(link, stream)) as all_three:
        patch.setattr(streaming, "FETCH_ALL_CHOICES", 0 if ahead else 1000)
        if device.type == "cpu":
            patch.setattr(executors, "CudaCopier", lambda link, *_: LateCopier(link.arena, stream))
            grouped = Watched(grouped, stream)
        with torch.inference_mode():
            all_three.open_copier()
            plan = ExpertPlan(slots, staging_slots=2, spare_bytes=spare_bytes)
            all_three.add_gpu(grouped, kernels, plan, None)
            all_three.set_pulling(0.4 * ("pulled" in expected))
            if 0 < share < 1:
                all_three.balance = even_balance(arena.layout)
            for buffer in all_three.staging.buffers:
                poisoned(buffer.memory)
                buffer.ready = stream.record_event()
        yield Rig(all_three, layers, {"activation": activation, "limit": limit}, share, device)


@torch.inference_mode()
def read(resident):
    return resident._read()


def check(kernels, encoding, activation, limit, mixture, adapted=False, **faults):
    with rig_of(kernels, encoding, activation, limit, mixture, **faults) as rig:
        for slot, form in enumerate(ADAPTERS if adapted else [], 1):
            rig.set_slot(slot, rig.load(form))
        rig.step(adapted)
        resident, staging = rig.executors.resident, rig.executors.staging
        hits = read(resident).hits if resident else 0
        ran = {"sidecar": rig.executors.link.choices, "resident": hits, "streamed": staging.experts_moved}
        ran["pulled"] = not staging.experts_moved and rig.choices - ran["sidecar"] - hits
        assert {name for name, work in ran.items() if work} == MIXTURES[mixture][-1]
        return rig.executors.paths[-2]


BF16 = Encoding("bf16")
PLAIN = TorchBackend(torch.device("cpu"))


def cases(quick=ENCODINGS + OTHER_INT4):
    """CI takes each format and each activation at least once."""
    for (e, encoding), (a, activation) in product(enumerate(ENCODINGS + OTHER_INT4), enumerate(ACTIVATIONS)):
        marks = [] if e % len(ACTIVATIONS) == a and encoding in quick else [pytest.mark.long]
        yield pytest.param(encoding, activation, marks=marks, id=f"{encoding}-{activation[0]}-{activation[1]}")


@pytest.mark.parametrize("mixture", ["resident and streamed ahead", "all three"])
@pytest.mark.parametrize("shift", [-1, 1])
def test_the_resident_set_may_change_after_experts_were_fetched_ahead(mixture, shift):
    with rig_of(PLAIN, BF16, "swiglu", 0, mixture) as rig, torch.inference_mode():
        rates = np.arange(LAYERS * EXPERTS).reshape(LAYERS, EXPERTS) % EXPERTS + [[0], [EXPERTS]]
        rig.executors.resident.reset(np.roll(rates, shift, 1))
        rig.step(False, lambda: rig.executors.resident.reset(np.roll(rates, -shift, 1)))


@pytest.mark.parametrize(("encoding", "activation"), list(cases()))
def test_on_plain_kernels(encoding, activation):
    for mixture, adapted in product(MIXTURES, (False, True)):
        check(PLAIN, encoding, *activation, mixture, adapted)


@pytest.mark.parametrize(("encoding", "activation"), list(cases(ENCODINGS)))  # the kernels' tests take the other INT4s
def test_on_triton_kernels(triton_device, encoding, activation):
    for mixture in MIXTURES if triton_device.type == "cuda" else ["all three", "pulled and kept", "pulled"]:
        check(TritonBackend(triton_device), encoding, *activation, mixture)


@pytest.mark.long
@pytest.mark.parametrize("adapted", [False, True], ids=["base", "adapted"])
def test_on_triton_vectors(triton_device, adapted, monkeypatch):
    """A step here has too many rows to run as vectors by itself. The kernels' tests take the other formats."""
    kernels = TritonBackend(triton_device)
    monkeypatch.setattr(kernels.operation(GroupedExperts), "vector_rows", 100)
    for mixture in MIXTURES if triton_device.type == "cuda" else ["all three"]:
        check(kernels, Encoding("int4"), "gpt_oss", 0.9, mixture, adapted)


def adapted_triton_cases():
    """The interpreter is slow, so it takes each format and each activation once, and a GPU takes every pair."""
    for (e, encoding), (a, activation) in product(enumerate(ENCODINGS + OTHER_INT4), enumerate(ACTIVATIONS)):
        name = f"{encoding}-{activation[0]}-{activation[1]}"
        yield pytest.param("cuda", encoding, activation, marks=pytest.mark.gpu, id=f"cuda-{name}")
        if e % len(ACTIVATIONS) == a:
            yield pytest.param("interpreter", encoding, activation, marks=[] if e == 2 else pytest.mark.long, id=name)


@pytest.mark.parametrize(
    ("triton_device", "encoding", "activation"), list(adapted_triton_cases()), indirect=["triton_device"]
)
def test_adapters_on_triton_kernels(triton_device, encoding, activation):
    for mixture in MIXTURES if triton_device.type == "cuda" else ["all three"]:
        check(TritonBackend(triton_device), encoding, *activation, mixture, adapted=True)


def with_an_activation(encodings):
    return [pytest.param(one, ACTIVATIONS[n % len(ACTIVATIONS)], id=str(one)) for n, one in enumerate(encodings)]


@pytest.mark.parametrize(
    "mixtures",
    [["sidecar", "resident and streamed ahead"], pytest.param(MIXTURES, marks=pytest.mark.long)],
    ids=["two", "all"],
)
@pytest.mark.parametrize(("encoding", "activation"), with_an_activation(BLOCK_ENCODINGS + UINT4 + MIXES))
def test_offsets_blocks_and_mixes_on_plain_kernels(encoding, activation, mixtures):
    for mixture in mixtures:
        check(PLAIN, encoding, *activation, mixture, adapted=encoding in MIXES)


@pytest.mark.gpu
@pytest.mark.parametrize(("encoding", "activation"), with_an_activation(BLOCK_ENCODINGS + UINT4))
def test_offsets_and_blocks_on_a_gpu(encoding, activation):
    for mixture in MIXTURES:
        check(TritonBackend(torch.device("cuda", 0)), encoding, *activation, mixture)


@pytest.mark.long
@pytest.mark.parametrize(("mix", "activation"), with_an_activation(MIXES))
def test_mixes_on_triton_kernels(triton_device, mix, activation, monkeypatch):
    """The interpreter is slow, so it takes only tiles without adapters. The kernels' tests take the rest."""
    kernels = TritonBackend(triton_device)
    if triton_device.type == "cpu":
        check(kernels, mix, *activation, "pulled and kept")
        return
    for vector_rows, adapted in (0, True), (100, False):
        monkeypatch.setattr(kernels.operation(GroupedExperts), "vector_rows", vector_rows)
        for mixture in MIXTURES:
            check(kernels, mix, *activation, mixture, adapted)


@pytest.mark.parametrize("encoding", BLOCK_ENCODINGS[::4], ids=str)
def test_the_bounds_refuse_coarser_rounding(encoding):
    experts, _ = random_layers(encoding, biased=False)
    batch = random_batch(np.random.default_rng(0), ROWS_PER_EXPERT, experts[0][0].values().shape[1], TOP_K)
    work = run_experts(experts, *batch), experts, *batch
    assert error_of(partial(inputs_to_bytes, largest=63), *work) > bound_for(*work, roundings=SIDECAR_ROUNDINGS)
    assert error_of(inputs_to_bytes, *work) > bound_for(*work)


def write_scales_as_bf16(arena):
    layout, weights = arena.layout, np.frombuffer(arena, np.uint8)
    for layer, expert in product(range(LAYERS), range(EXPERTS)):
        for part, (offset, _) in zip(layout.layer(layer).slices, layout.layer(layer).record_spans(expert), strict=True):
            start = layout.layer_offsets[layer] + offset + part.gate_up.scales_offset
            scales = weights[start:][: part.gate_up.panels * part.gate_up.panel_scale_bytes]
            narrow = scales.view(np.float32).astype(bfloat16).view(np.uint8)
            scales[:] = np.pad(narrow, (0, len(narrow)))


@pytest.mark.parametrize("mixture", ["resident and sidecar", "streamed"])
@pytest.mark.parametrize("fault", [{"spoil": write_scales_as_bf16}, {"gpu_limit": 0}], ids=["scales", "clamp"])
def test_a_planted_fault_fails(triton_device, mixture, fault):
    with pytest.raises(AssertionError) as failure:
        check(TritonBackend(triton_device), Encoding("fp8_block"), "swiglu", 0.7, mixture, **fault)
    assert failure.traceback[-1].name == "assert_close"


@pytest.mark.parametrize("mixture", ["resident and sidecar", "streamed"])
def test_a_delta_that_is_added_after_the_clamp_fails(monkeypatch, mixture):
    """The same late delta passes where the clamp is out of reach, so it is the clamp that tells."""
    delta, activate, held = plain.Work._delta, plain.activate, []

    def hold_back(work, expert, part, rows, x):
        values = delta(work, expert, part, rows, x)
        if part == plain.DOWN:
            return values
        held.append(values)
        return torch.zeros_like(values)

    def add_late(gate, up, activation, limit):
        columns = slice(0, 128) if gate.shape[1] == 128 else slice(128, WIDTH)
        up = up.clamp(-limit, limit) + held.pop()[:, columns]
        return activate(gate.clamp(max=limit) + held.pop()[:, columns], up, activation, 0)

    monkeypatch.setattr(plain.Work, "_delta", hold_back)
    monkeypatch.setattr(plain, "activate", add_late)
    check(PLAIN, BF16, "swiglu", 100, mixture, adapted=True)
    with pytest.raises(AssertionError) as failure:
        check(PLAIN, BF16, "swiglu", 0.7, mixture, adapted=True)
    assert failure.traceback[-1].name == "assert_close"


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request):
    return TritonBackend(torch.device("cuda", 0)) if request.param == "cuda" else PLAIN


def test_adapters_take_turns_and_give_their_memory_back(kernels):
    with rig_of(kernels, BF16, "swiglu", 0.7, "all three", spare_bytes=ROOM_FOR_ONE) as rig:
        first, second = rig.load("fused"), rig.load("shared outer")
        assert (first.routed.placed.place, second.routed.placed.place) == (ON_THE_GPU, IN_PLACE)
        for in_slots in [(first, None, second), (second, first, first), (second, None, None)]:
            for slot, adapter in enumerate(in_slots, 1):
                rig.set_slot(slot, adapter)
            rig.step()
        with pytest.raises(ValueError, match="leave its slot"):
            rig.executors.unload_adapter(second.routed)
        rig.executors.unload_adapter(first.routed)
        rig.set_slot(3, third := rig.load("fused"))
        assert third.routed.placed.place == ON_THE_GPU
        rig.step()
        rig.step(adapted=False)
        rig.set_slot(1, None)
        rig.executors.unload_adapter(second.routed)
        rig.step()
        assert rig.executors.link.added == [third.routed.packed]


def test_adapters_stay_right_while_resident_experts_are_swapped(kernels):
    with rig_of(kernels, BF16, "swiglu", 0.7, "resident and sidecar") as rig:
        for slot, form in enumerate(ADAPTERS, 1):
            rig.set_slot(slot, rig.load(form))
        for _ in range(16):
            rig.step()
            with torch.inference_mode():
                rig.executors.resident.poll()
        assert rig.executors.resident.swaps
        hits, total = rig.executors.resident.reviewed.hits, rig.executors.resident.reviewed.choices
        assert 0 < hits < total and total % (LAYERS * sum(ROWS_PER_EXPERT)) == 0


def refuse(*args, **options):
    raise RuntimeError("not supported")


def test_factors_that_cannot_be_registered_are_copied_or_refused(kernels, monkeypatch, capsys):
    copies = LateCopier if kernels is PLAIN else copier.CudaCopier
    with rig_of(kernels, BF16, "swiglu", 0.7, "all three") as rig:
        monkeypatch.setattr(copies, "pin", refuse)
        rig.set_slot(1, adapter := rig.load("fused"))
        assert adapter.routed.placed.place == PINNED_COPY and "not supported" in capsys.readouterr().err
        monkeypatch.setattr(copies, "pin_copy", refuse)
        with pytest.raises(RequestError, match=r"cannot be pinned for the GPU \(not supported\); unload another"):
            rig.load("per expert")
        with pytest.raises(RequestError, match="rank 48, over 32; raise --max-lora-rank"):
            layout = rig.executors.link.arena.layout
            rig.executors.load_adapter(adapter_of(np.random.default_rng(0), layout, [(0, 0, 33)] * LAYERS))
        assert rig.executors.link.added == [adapter.routed.packed]
        rig.step()


@pytest.mark.parametrize("hasty", ["upload", "release"])
def test_the_simulation_notices_an_adapter_that_is_not_waited_for(monkeypatch, hasty):
    owner = {"upload": copier.Copier, "release": executors.GpuAdapters}[hasty]
    careful = getattr(owner, hasty)

    def without_waiting(*args):
        with monkeypatch.context() as patch:
            patch.setattr(LateEvent, "synchronize", lambda event: None)
            return careful(*args)

    monkeypatch.setattr(owner, hasty, without_waiting)
    with (
        pytest.raises(AssertionError, match={"upload": "nan", "release": "let go"}[hasty]),
        rig_of(PLAIN, BF16, "swiglu", 0, "resident", spare_bytes=ROOM_FOR_ONE) as rig,
    ):
        rig.set_slot(1, adapter := rig.load("fused"))
        rig.step()
        rig.set_slot(1, None)
        rig.executors.unload_adapter(adapter.routed)


def test_the_simulation_notices_a_slot_that_is_written_beside_the_steps():
    with rig_of(PLAIN, BF16, "swiglu", 0, "resident") as rig:
        rig.executors._factors._stream = rig.executors._copier.stream
        rig.set_slot(1, rig.load("fused"))
        with pytest.raises(AssertionError, match="being written"):
            rig.step()


@pytest.mark.parametrize("side", ["computing", "copying"])
def test_the_simulation_notices_a_stream_that_does_not_wait(monkeypatch, side):
    follow = LateStream.wait_event
    waits = {"computing": lambda stream: type(stream) is not LateStream, "copying": lambda stream: not stream.followed}[
        side
    ]
    monkeypatch.setattr(LateStream, "wait_event", lambda stream, event: waits(stream) and follow(stream, event))
    with pytest.raises(AssertionError):
        check(PLAIN, BF16, "swiglu", 0, "streamed")


@pytest.mark.gpu
@pytest.mark.parametrize("relay_bytes", [10_000, 1 << 20], ids=["parts of records", "whole records"])
def test_an_arena_that_cannot_be_registered_goes_through_pinned_buffers(monkeypatch, capsys, relay_bytes):
    kernels = TritonBackend(torch.device("cuda", 0))
    assert "DMA" in check(kernels, Encoding("fp8"), "swiglu", 0, "streamed")
    monkeypatch.setattr("kt_service._cuda.Registration", refuse)
    monkeypatch.setattr(copier, "RELAY_BYTES", relay_bytes)
    for mixture in MIXTURES.keys() - {"pulled", "pulled and kept"}:
        assert "pinned" in check(kernels, Encoding("fp8"), "swiglu", 0, mixture, adapted=True)
    assert "cannot read the expert arena" in capsys.readouterr().err
