"""The experts of a few rows, as products of matrices and vectors: two launches, with no sort and no tensor core.

They have only to read the weights at the memory's rate. A thread reads a unit of four outputs at a time.
"""
# mypy: disable-error-code="assignment, var-annotated"

import math
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kt_service._engine import PANEL_ROWS
from kt_service.runner.kernels.experts import Rows
from kt_service.runner.kernels.gpu.bits import as_float
from kt_service.runner.kernels.gpu.experts_deltas import DOWN, FIELDS, entry_at, load_entry
from kt_service.runner.kernels.gpu.experts_packed import Bank, MatrixShape, Packing, Shape, find_panels
from kt_service.runner.kernels.gpu.launch import Launch
from kt_service.runner.kernels.gpu.panels import (
    LANES,
    LINE_THREADS,
    THREAD_LANES,
    dot_loaded,
    load_inputs,
    load_lanes,
    load_units,
)
from kt_service.runner.kernels.gpu.rows import gated
from kt_service.runner.kernels.gpu.word_formats import dot_words

UNALIGNED = ["slot_of", "ids", "weights", "lora_slots"]


class Sweep(NamedTuple):
    """How a program reads its panels."""

    choices: int  # that it takes at once; a power of two
    units: int  # of each panel, in a pass; a power of two
    unroll: int  # passes whose loads may be in flight together
    end: int  # the units, rounded up to whole runs of those passes
    eager: bool  # a barrier keeps ptxas from putting some of a pass's weights off until others have arrived
    far: bool  # see `load_units`


class Vectors:
    """Runs each choice by itself, so an expert is read once for each row that chose it."""

    def __init__(self, matrices: tuple[MatrixShape, MatrixShape], activation: str, limit: float, shape: Shape) -> None:
        self._matrices, self._activation, self._shape = matrices, (activation, limit), shape
        self._gate_up, self._down = cache(self._new_gate_up), cache(self._new_down)
        self._shrinks = [Launch(shrink_vectors, matrix, shape, 512, num_warps=16) for matrix in matrices]

    def run(self, rows: Rows, bank: Bank, sums: Tensor, accumulate: bool) -> None:
        (x, ids, weights, deltas), down, max_rank = rows, self._matrices[1], self._shape.max_rank
        (kind, memory, grids, records, slot_of, is_arena), choices = bank, ids.numel()
        inner = x.new_empty(choices, down.depth)
        adapters = (x.new_empty(choices, 2, max_rank), *deltas) if deltas else (None, None, None)
        if deltas:
            self._shrinks[0]((max_rank // PANEL_ROWS, choices, 2), x, slot_of, ids, *adapters)
        grid = down.depth // PANEL_ROWS, choices, 1
        launch = self._gate_up(kind.gate, kind.up, is_arena)
        launch(grid, x, inner, memory, grids, records[0], slot_of, ids, *adapters)
        if deltas:
            self._shrinks[1]((max_rank // PANEL_ROWS, choices, 1), inner, slot_of, ids, *adapters)
        grid = down.outputs // PANEL_ROWS, x.shape[0], 1
        launch = self._down(kind.down, is_arena)
        launch(grid, inner, sums, memory, grids, records[1], slot_of, ids, weights, int(accumulate), *adapters)

    # These sizes were timed on Hopper. Without a limit on registers, ptxas takes few, and fetches little ahead.
    def _new_gate_up(self, gate: Packing, up: Packing, in_arena: bool) -> Launch:
        matrix = self._matrices[0]
        units, registers = (32, 128) if gate.format.is_block or up.format.is_block else (64, 80)
        sweeps = [_sweep(matrix, one, in_arena, 1, units, 1 if one.format.is_block else 4) for one in (gate, up)]
        fixed = matrix, gate, up, *self._activation, self._shape, *sweeps
        return Launch(gate_up_vectors, *fixed, num_warps=units // 8, maxnreg=registers)

    def _new_down(self, down: Packing, in_arena: bool) -> Launch:
        matrix, choices = self._matrices[1], min(8, triton.next_power_of_2(self._shape.top_k))
        if down.format.is_block:
            units = 64 // choices
            is_short = matrix.depth <= 3 * units * down.format.unit_depth
            sweep, registers = (
                _sweep(matrix, down, in_arena, choices, units, 3 if is_short else 1),
                255 if is_short else 128,
            )
        else:
            sweep = _sweep(matrix, down, in_arena, choices, min(4 * down.format.code_bits, 128 // choices), 12)
            registers = 64 if sweep.unroll <= 6 else 128
        warps = choices * sweep.units // 8
        return Launch(down_vectors, matrix, down, self._shape, sweep, num_warps=warps, maxnreg=registers)


def _sweep(matrix: MatrixShape, packing: Packing, in_arena: bool, choices: int, units: int, max_unroll: int) -> Sweep:
    passes = math.ceil(matrix.depth / packing.format.unit_depth / units)
    runs = math.ceil(passes / max_unroll)
    unroll = math.ceil(passes / runs)
    is_block = packing.format.is_block
    return Sweep(choices, units, unroll, runs * unroll * units, is_block and unroll == 1, is_block and in_arena)


@triton.jit(do_not_specialize_on_alignment=UNALIGNED)
def gate_up_vectors(
    x,
    inner,
    bank,
    grids,
    records,
    slot_of,
    ids,
    low,
    lora_slots,
    table,
    MATRIX: tl.constexpr,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SHAPE: tl.constexpr,
    SWEEP: tl.constexpr,
    UP_SWEEP: tl.constexpr,
):
    """Writes the activation of each choice that has a slot, in BF16. The grid is gate's panels by the choices."""
    first_output, choice = tl.program_id(0) * 2 * LANES, tl.program_id(1)
    expert, row = tl.load(ids + choice), choice // SHAPE.top_k
    slot = tl.load(slot_of + expert, expert >= 0, -1)
    if slot >= 0:
        own_units = tl.arange(0, SWEEP.units * LINE_THREADS) // LINE_THREADS
        number, panel = first_output // MATRIX.slice_span, first_output % MATRIX.slice_span // (2 * LANES)
        gates = find_panels(bank, records, slot, number, panel, MATRIX, GATE)
        ups = find_panels(bank, records, slot, number, panel, MATRIX, UP)
        inputs, every = x + row * MATRIX.depth, own_units >= 0
        if GATE.format.unit_depth == UP.format.unit_depth:
            gate, up = _sweep_panels(inputs, gates, ups, grids, own_units, MATRIX, GATE, UP, SWEEP)
        else:
            gate, _ = _sweep_panels(inputs, gates, None, grids, own_units, MATRIX, GATE, None, SWEEP)
            up, _ = _sweep_panels(inputs, ups, None, grids, own_units, MATRIX, UP, None, UP_SWEEP)
        gate, up = _finish(gate, gates, own_units, every, MATRIX, GATE), _finish(up, ups, own_units, every, MATRIX, UP)
        if SHAPE.max_rank:
            lora_slot, lows = tl.load(lora_slots + row), low + choice * 2 * SHAPE.max_rank
            if lora_slot > 0:
                entry = table + entry_at(lora_slot, expert, 0, SHAPE.experts)
                gate += _delta(entry, lows, 0, tl.program_id(0), own_units, every, SHAPE, SWEEP)
                up += _delta(entry + FIELDS, lows, 1, tl.program_id(0), own_units, every, SHAPE, SWEEP)
        gate, up = tl.sum(tl.join(gate, up).reshape(SWEEP.units, LANES, 2), 0).split()
        targets = inner + (choice * MATRIX.outputs + first_output) // 2 + tl.arange(0, LANES)
        tl.store(targets, gated(gate, up, ACTIVATION, LIMIT).to(tl.bfloat16))


@triton.jit(do_not_specialize=["accumulate"], do_not_specialize_on_alignment=UNALIGNED)
def down_vectors(
    inner,
    sums,
    bank,
    grids,
    records,
    slot_of,
    ids,
    weights,
    accumulate,
    low,
    lora_slots,
    table,
    MATRIX: tl.constexpr,
    PACKING: tl.constexpr,
    SHAPE: tl.constexpr,
    SWEEP: tl.constexpr,
):
    """Adds the weighted outputs of the choices that have a slot to `sums`, or puts them there.

    The grid is the panels by the rows. A program takes all choices of its row, so their order is fixed.
    """
    FORMAT: tl.constexpr = PACKING.format
    UNITS: tl.constexpr = MATRIX.depth // FORMAT.unit_depth
    SLICE_UNITS: tl.constexpr = MATRIX.slice_span // FORMAT.unit_depth
    panel, row = tl.program_id(0), tl.program_id(1)
    lines = tl.arange(0, SWEEP.choices * SWEEP.units * LINE_THREADS) // LINE_THREADS
    targets, own_units = sums + row * MATRIX.outputs + panel * LANES + tl.arange(0, LANES), lines % SWEEP.units
    total = tl.load(targets, accumulate != 0, 0.0)
    for first_rank in range(0, SHAPE.top_k, SWEEP.choices):
        choices, experts, slots = _find_slots(ids, slot_of, row, first_rank + lines // SWEEP.units, SHAPE)
        present = slots >= 0
        weight = tl.load(weights + choices, present, 0.0)
        # Each warp looks for itself, which is quicker than asking the others.
        if tl.max(_find_slots(ids, slot_of, row, first_rank + tl.arange(0, SWEEP.choices), SHAPE)[2]) >= 0:
            outputs = _zeros(lines)
            for first in tl.range(0, SWEEP.end, SWEEP.units, loop_unroll_factor=SWEEP.unroll):
                live = present & (first + own_units < UNITS) if SWEEP.end > UNITS else present
                if SLICE_UNITS % SWEEP.units:
                    number, units = (first + own_units) // SLICE_UNITS, (first + own_units) % SLICE_UNITS
                else:  # a pass stays within one slice
                    number, units = first // SLICE_UNITS, first % SLICE_UNITS + own_units
                parts = find_panels(bank, records, slots, number, panel, MATRIX, PACKING)
                loaded = load_units(parts[0], parts[1], units, live, FORMAT, FAR=SWEEP.far)
                if SWEEP.eager:
                    tl.debug_barrier()
                inputs = load_inputs(inner + choices * MATRIX.depth, first + own_units, live, FORMAT.unit_depth)
                outputs += dot_loaded(inputs, loaded, grids, units, FORMAT)
            parts = find_panels(bank, records, slots, 0, panel, MATRIX, PACKING)
            outputs = _finish(outputs, parts, own_units, present, MATRIX, PACKING)
            if SHAPE.max_rank:
                lora_slot, lows = tl.load(lora_slots + row), low + choices * 2 * SHAPE.max_rank
                if lora_slot > 0:
                    entries = table + entry_at(lora_slot, tl.maximum(experts, 0), DOWN, SHAPE.experts)
                    outputs += _delta(entries, lows, 0, panel, own_units, present, SHAPE, SWEEP)
            total += tl.sum((outputs * weight[:, None]).reshape(SWEEP.choices * SWEEP.units, LANES), 0)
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
            own_lines = tl.arange(0, LINES * LINE_THREADS) // LINE_THREADS
            sums = _zeros(own_lines)
            for first in range(0, MATRIX.depth // 2, LINES):
                lines = first + own_lines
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
def _sweep_panels(
    row,
    parts,
    other_parts,
    grids,
    own_units,
    MATRIX: tl.constexpr,
    PACKING: tl.constexpr,
    OTHER: tl.constexpr,
    SWEEP: tl.constexpr,
):
    """Each thread's share of a panel's product with the row, and of another's with equal units, if there is one."""
    FORMAT: tl.constexpr = PACKING.format
    OTHER_FORMAT: tl.constexpr = None if OTHER is None else OTHER.format
    UNITS: tl.constexpr = MATRIX.depth // FORMAT.unit_depth
    sums, other_sums = _zeros(own_units), _zeros(own_units)
    for first in tl.range(0, SWEEP.end, SWEEP.units, loop_unroll_factor=SWEEP.unroll):
        units = first + own_units
        live = units < UNITS if SWEEP.end > UNITS else own_units >= 0
        loaded = load_units(parts[0], parts[1], units, live, FORMAT, FAR=SWEEP.far)
        if OTHER is not None:
            other_loaded = load_units(other_parts[0], other_parts[1], units, live, OTHER_FORMAT, FAR=SWEEP.far)
        if SWEEP.eager:
            tl.debug_barrier()
        inputs = load_inputs(row, units, live, FORMAT.unit_depth)
        sums += dot_loaded(inputs, loaded, grids, units, FORMAT)
        if OTHER is not None:
            other_sums += dot_loaded(inputs, other_loaded, grids, units, OTHER_FORMAT)
    return sums, other_sums


@triton.jit
def _finish(sums, parts, own_units, live, MATRIX: tl.constexpr, PACKING: tl.constexpr):
    """Applies the factors to all threads' sums, and adds the biases to those of the first unit."""
    _, _, factors, biases = parts
    if PACKING.format.factor_lanes:
        sums *= as_float(load_lanes(factors, live, PACKING.format.factor_lanes))
    if MATRIX.biased:
        sums += as_float(load_lanes(biases, live & (own_units == 0), LANES))
    return sums


@triton.jit
def _delta(entry, lows, side, panel, own_lines, live, SHAPE: tl.constexpr, SWEEP: tl.constexpr):
    """Each thread's share of a panel of B times `low`. `entry` and `lows` are one for all threads, or one for each."""
    rank, _, a, b = load_entry(entry)
    lows += tl.where(a != 0, side * SHAPE.max_rank, 0)
    sums = _zeros(own_lines)
    for first in range(0, SHAPE.max_rank // 2, SWEEP.units):
        lines = first + own_lines
        sums += _multiply_factor(b + panel * LANES * rank * 2, lows, lines, live & (lines < rank // 2))
    return sums


@triton.jit
def _multiply_factor(address, row, lines, live):
    """Does what `dot_loaded` does, for the panel of an adapter's factor that is at that address."""
    first = tl.multiple_of((address + lines * LANES * 4).to(tl.pointer_type(tl.uint32)), 16)
    return dot_words(load_lanes(first, live, LANES), None, load_inputs(row, lines, live, 2), "bf16")


@triton.jit
def _zeros(threads):
    return tl.zeros((threads.shape[0], THREAD_LANES), tl.float32)
