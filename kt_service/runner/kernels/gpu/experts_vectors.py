"""The experts of a few rows, as products of matrices and vectors: two launches, with no sort and no tensor core.

They have only to read the weights at the memory's rate. A thread reads a quad, which is 16 bytes of a line: one word
of each of four outputs. Tensors are [quads, ...], so that threads exchange nothing before their last sum.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kt_service._engine import PANEL_ROWS
from kt_service.runner.kernels.experts import Rows
from kt_service.runner.kernels.gpu.experts_deltas import DOWN, FIELDS, entry_at, load_entry
from kt_service.runner.kernels.gpu.experts_packed import (
    LANES,
    Layer,
    PackedMatrix,
    decode_scales,
    dot_words,
    find_piece,
    unsigned,
)
from kt_service.runner.kernels.gpu.launch import Launch
from kt_service.runner.kernels.gpu.rows import gated

QUAD = tl.constexpr(4)  # words in a quad, and quads in a line
UNALIGNED = ["slot_of", "ids", "weights", "lora_slots"]


class Sweep(NamedTuple):
    """How a program reads its panels."""

    choices: int  # that it takes at once; a power of two
    lines: int  # of each panel, in a step; a power of two that keeps a step within one slice
    unroll: int  # steps whose loads may be in flight together
    end: int  # the lines, rounded up to whole runs of those steps


class Vectors:
    """Runs each choice by itself, so an expert is read once for each row that chose it."""

    def __init__(self, layer: Layer) -> None:
        self._layer, (gate_up, down, activation, limit, shape) = layer, layer
        # These sizes were timed on an H100. Without a limit on registers, ptxas takes few, and fetches little ahead.
        sweep = _sweep(gate_up, 1, 64, 4)
        self._gate_up = Launch(gate_up_vectors, gate_up, activation, limit, shape, sweep, num_warps=8, maxnreg=80)
        choices = min(8, triton.next_power_of_2(shape.top_k))
        sweep = _sweep(down, choices, min(4 * down.code_bits, 128 // choices), 12)
        warps, registers = choices * sweep.lines // 8, 64 if sweep.unroll <= 6 else 128
        self._down = Launch(down_vectors, down, shape, sweep, num_warps=warps, maxnreg=registers)
        self._shrinks = [Launch(shrink_vectors, matrix, shape, 512, num_warps=16) for matrix in (gate_up, down)]

    def run(self, rows: Rows, bank: Tensor, slot_of: Tensor, sums: Tensor, accumulate: bool) -> None:
        (x, ids, weights, deltas), down, max_rank = rows, self._layer.down, self._layer.shape.max_rank
        choices = ids.numel()
        inner = x.new_empty(choices, down.depth)
        adapters = (x.new_empty(choices, 2, max_rank), *deltas) if deltas else (None, None, None)
        if deltas:
            self._shrinks[0]((max_rank // PANEL_ROWS, choices, 2), x, slot_of, ids, *adapters)
        self._gate_up((down.depth // PANEL_ROWS, choices, 1), x, inner, bank, slot_of, ids, *adapters)
        if deltas:
            self._shrinks[1]((max_rank // PANEL_ROWS, choices, 1), inner, slot_of, ids, *adapters)
        grid = down.outputs // PANEL_ROWS, x.shape[0], 1
        self._down(grid, inner, sums, bank, slot_of, ids, weights, int(accumulate), *adapters)


def _sweep(matrix: PackedMatrix, choices: int, lines: int, max_unroll: int) -> Sweep:
    steps = math.ceil(matrix.depth * matrix.code_bits / 32 / lines)
    runs = math.ceil(steps / max_unroll)
    unroll = math.ceil(steps / runs)
    return Sweep(choices, lines, unroll, runs * unroll * lines)


@triton.jit(do_not_specialize_on_alignment=UNALIGNED)
def gate_up_vectors(
    x,
    inner,
    bank,
    slot_of,
    ids,
    low,
    lora_slots,
    table,
    MATRIX: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SHAPE: tl.constexpr,
    SWEEP: tl.constexpr,
):
    """Writes the activation of each choice that has a slot, in BF16. The grid is gate's panels by the choices."""
    first_output, choice = tl.program_id(0) * 2 * LANES, tl.program_id(1)
    expert, row = tl.load(ids + choice), choice // SHAPE.top_k
    slot = tl.load(slot_of + expert, expert >= 0, -1)
    if slot >= 0:
        LINES: tl.constexpr = MATRIX.depth * MATRIX.code_bits // 32
        words, quads = bank.to(tl.pointer_type(tl.uint32)), tl.arange(0, SWEEP.lines * QUAD)
        record, piece = find_piece(words, slot.to(tl.int64), first_output // MATRIX.slice_span, MATRIX)
        panel, step_lines, every = first_output % MATRIX.slice_span // LANES, quads // QUAD, quads >= 0
        gate, up = _zeros(quads), _zeros(quads)
        for first in tl.range(0, SWEEP.end, SWEEP.lines, loop_unroll_factor=SWEEP.unroll):
            lines = first + step_lines
            live = lines < LINES if SWEEP.end > LINES else every
            inputs = _load_inputs(x + row * MATRIX.depth, lines, live, MATRIX.code_bits)
            gate += _multiply(inputs, record, piece, panel, lines, live, MATRIX)
            up += _multiply(inputs, record, piece, panel + 1, lines, live, MATRIX)
        gate = _finish(gate, record, piece, panel, step_lines, every, MATRIX)
        up = _finish(up, record, piece, panel + 1, step_lines, every, MATRIX)
        if SHAPE.max_rank:
            lora_slot, lows = tl.load(lora_slots + row), low + choice * 2 * SHAPE.max_rank
            if lora_slot > 0:
                entry = table + entry_at(lora_slot, expert, 0, SHAPE.experts)
                gate += _delta(entry, lows, 0, tl.program_id(0), step_lines, every, SHAPE, SWEEP)
                up += _delta(entry + FIELDS, lows, 1, tl.program_id(0), step_lines, every, SHAPE, SWEEP)
        gate, up = tl.sum(tl.join(gate, up).reshape(SWEEP.lines, LANES, 2), 0).split()
        targets = inner + (choice * MATRIX.outputs + first_output) // 2 + tl.arange(0, LANES)
        tl.store(targets, gated(gate, up, ACTIVATION, LIMIT).to(tl.bfloat16))


@triton.jit(do_not_specialize=["accumulate"], do_not_specialize_on_alignment=UNALIGNED)
def down_vectors(
    inner,
    sums,
    bank,
    slot_of,
    ids,
    weights,
    accumulate,
    low,
    lora_slots,
    table,
    MATRIX: tl.constexpr,
    SHAPE: tl.constexpr,
    SWEEP: tl.constexpr,
):
    """Adds the weighted outputs of the choices that have a slot to `sums`, or puts them there.

    The grid is the panels by the rows. A program takes all choices of its row, so their order is fixed.
    """
    LINES: tl.constexpr = MATRIX.depth * MATRIX.code_bits // 32
    SLICE_LINES: tl.constexpr = MATRIX.slice_span * MATRIX.code_bits // 32
    panel, row = tl.program_id(0), tl.program_id(1)
    words, quads = bank.to(tl.pointer_type(tl.uint32)), tl.arange(0, SWEEP.choices * SWEEP.lines * QUAD)
    targets, step_lines = sums + row * MATRIX.outputs + panel * LANES + tl.arange(0, LANES), quads // QUAD % SWEEP.lines
    total = tl.load(targets, accumulate != 0, 0.0)
    for first_rank in range(0, SHAPE.top_k, SWEEP.choices):
        choices, experts, slots = _find_slots(ids, slot_of, row, first_rank + quads // (SWEEP.lines * QUAD), SHAPE)
        present = slots >= 0
        weight = tl.load(weights + choices, present, 0.0)
        # Each warp looks for itself, which is quicker than asking the others.
        if tl.max(_find_slots(ids, slot_of, row, first_rank + tl.arange(0, SWEEP.choices), SHAPE)[2]) >= 0:
            outputs = _zeros(quads)
            for first in tl.range(0, SWEEP.end, SWEEP.lines, loop_unroll_factor=SWEEP.unroll):
                live = present & (first + step_lines < LINES) if SWEEP.end > LINES else present
                inputs = _load_inputs(inner + choices * MATRIX.depth, first + step_lines, live, MATRIX.code_bits)
                record, piece = find_piece(words, slots.to(tl.int64), first // SLICE_LINES, MATRIX)
                outputs += _multiply(inputs, record, piece, panel, first % SLICE_LINES + step_lines, live, MATRIX)
            record, piece = find_piece(words, slots.to(tl.int64), 0, MATRIX)
            outputs = _finish(outputs, record, piece, panel, step_lines, present, MATRIX)
            if SHAPE.max_rank:
                lora_slot, lows = tl.load(lora_slots + row), low + choices * 2 * SHAPE.max_rank
                if lora_slot > 0:
                    entries = table + entry_at(lora_slot, tl.maximum(experts, 0), DOWN, SHAPE.experts)
                    outputs += _delta(entries, lows, 0, panel, step_lines, present, SHAPE, SWEEP)
            total += tl.sum((outputs * weight[:, None]).reshape(SWEEP.choices * SWEEP.lines, LANES), 0)
    tl.store(targets, total)


@triton.jit(do_not_specialize_on_alignment=UNALIGNED)
def shrink_vectors(
    inputs, slot_of, ids, low, lora_slots, table, MATRIX: tl.constexpr, SHAPE: tl.constexpr, LINES: tl.constexpr
):
    """Does for choices what `shrink` does for places. The grid is A's panels, by the choices, by gate and up."""
    panel, choice, side = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    expert, lora_slot = tl.load(ids + choice), tl.load(lora_slots + choice // SHAPE.top_k)
    if (lora_slot > 0) & (tl.load(slot_of + expert, expert >= 0, -1) >= 0):
        rank, scale, a, _ = load_entry(table + entry_at(lora_slot, expert, side + DOWN * MATRIX.is_down, SHAPE.experts))
        if (a != 0) & (panel * LANES < rank):
            row = inputs + (choice if MATRIX.is_down else choice // SHAPE.top_k) * MATRIX.depth
            step_lines = tl.arange(0, LINES * QUAD) // QUAD
            sums = _zeros(step_lines)
            for first in range(0, MATRIX.depth // 2, LINES):
                lines = first + step_lines
                sums += _multiply_factor(a + panel * LANES * MATRIX.depth * 2, row, lines, lines < MATRIX.depth // 2)
            lows = tl.sum(sums.reshape(LINES, LANES), 0) * scale.to(tl.int32).to(tl.float32, bitcast=True)
            targets = low + (choice * 2 + side) * SHAPE.max_rank + panel * LANES + tl.arange(0, LANES)
            tl.store(targets, lows.to(tl.bfloat16))


@triton.jit
def _find_slots(ids, slot_of, row, ranks, SHAPE: tl.constexpr):
    """Gives those choices of the row, their experts and their slots."""
    choices = row * SHAPE.top_k + ranks
    experts = tl.load(ids + choices, ranks < SHAPE.top_k, -1)
    return choices, experts, tl.load(slot_of + experts, experts >= 0, -1)


@triton.jit
def _multiply(inputs, record, piece, panel, lines, live, MATRIX: tl.constexpr):
    """Each word's codes times their inputs, summed and scaled: FP32 [quads, QUAD]."""
    words = _load_lanes(record + piece.codes + panel * piece.panel_codes + lines * LANES, live, LANES)
    sums = dot_words(words, inputs, tl.constexpr(MATRIX.format))
    if MATRIX.scale_bytes:
        scales = record + piece.scales + panel * piece.panel_scales
        items = lines // (MATRIX.scale_depth * MATRIX.code_bits // 32) * MATRIX.scale_lanes
        bits = _load_lanes(
            scales.to(tl.pointer_type(unsigned(8 * MATRIX.scale_bytes))) + items, live, MATRIX.scale_lanes
        )
        sums *= decode_scales(bits.to(tl.uint32), tl.constexpr(MATRIX.scale_type)).to(tl.float32)
    return sums


@triton.jit
def _finish(sums, record, piece, panel, step_lines, live, MATRIX: tl.constexpr):
    """Applies the factors to all quads' sums, and adds the biases to those of the first line."""
    if MATRIX.factor_lanes:
        factors = _load_lanes(record + piece.factors + panel * MATRIX.factor_lanes, live, MATRIX.factor_lanes)
        sums *= factors.to(tl.float32, bitcast=True)
    if MATRIX.biased:
        biases = _load_lanes(record + piece.biases + panel * LANES, live & (step_lines == 0), LANES)
        sums += biases.to(tl.float32, bitcast=True)
    return sums


@triton.jit
def _delta(entry, lows, side, panel, step_lines, live, SHAPE: tl.constexpr, SWEEP: tl.constexpr):
    """Each quad's share of a panel of B times `low`. `entry` and `lows` are one for all quads, or one for each."""
    rank, _, a, b = load_entry(entry)
    lows += tl.where(a != 0, side * SHAPE.max_rank, 0)
    sums = _zeros(step_lines)
    for first in range(0, SHAPE.max_rank // 2, SWEEP.lines):
        lines = first + step_lines
        sums += _multiply_factor(b + panel * LANES * rank * 2, lows, lines, live & (lines < rank // 2))
    return sums


@triton.jit
def _multiply_factor(address, row, lines, live):
    """Does what `_multiply` does, for the panel of an adapter's factor that is at that address."""
    first = tl.multiple_of((address + lines * LANES * 4).to(tl.pointer_type(tl.uint32)), 16)
    return dot_words(_load_lanes(first, live, LANES), _load_inputs(row, lines, live, 16), "bf16")


@triton.jit
def _load_inputs(row, lines, live, BITS: tl.constexpr):
    """The inputs that meet the codes of each quad's words, as a tuple of FP32 [quads, 1]."""
    pairs = row.to(tl.pointer_type(tl.uint32)) + lines * (16 // BITS)
    return _columns(tl.load(pairs[:, None] + tl.arange(0, 16 // BITS)[None, :], live[:, None], 0))


@triton.jit
def _columns(pairs):
    if pairs.shape[1] == 1:
        columns = (pairs << 16).to(tl.float32, bitcast=True), (pairs & 0xFFFF0000).to(tl.float32, bitcast=True)
    else:
        first, second = pairs.reshape(pairs.shape[0], 2, pairs.shape[1] // 2).permute(0, 2, 1).split()
        columns = _columns(first) + _columns(second)
    return columns


@triton.jit
def _load_lanes(first, live, PANEL_LANES: tl.constexpr):
    """Loads the items of each quad's outputs, from where a panel has one for each output, or one for all."""
    quads = tl.arange(0, live.shape[0])
    if PANEL_LANES == 1:
        items = tl.load(first + tl.zeros_like(quads), live, 0)[:, None]
    else:
        lanes = (first + quads % QUAD * QUAD)[:, None] + tl.arange(0, QUAD)[None, :]
        items = tl.load(lanes, live[:, None], 0, eviction_policy="evict_first")  # it is read only once
    return items


@triton.jit
def _zeros(quads):
    return tl.zeros((quads.shape[0], QUAD), tl.float32)
