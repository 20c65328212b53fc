"""The experts of up to eight rows, on tensor cores: two launches with no sort, which read each expert once.

The first choice of an expert leads it. All rows pass by its gate and up, which costs no more than one row does, and
down takes those that chose it.
"""
# mypy: disable-error-code="assignment, var-annotated"

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service._engine import PANEL_ROWS
from kt_service.runner.kernels.experts import Rows
from kt_service.runner.kernels.gpu.bits import as_float
from kt_service.runner.kernels.gpu.experts_packed import Bank, MatrixShape, Packing, Shape, find_panels
from kt_service.runner.kernels.gpu.launch import Launch
from kt_service.runner.kernels.gpu.panels import LANES, load_lanes
from kt_service.runner.kernels.gpu.rows import gated
from kt_service.runner.kernels.gpu.warp_dots import (
    FEW_TOKENS,
    SPAN,
    TEAMS,
    add_span,
    by_output,
    by_token,
    load_span,
    load_tokens,
    output_rows,
    own_tokens,
    share_of,
    sum_warps,
    team_rows,
    teams_of,
    unscaled,
)

TOKENS = tl.constexpr(FEW_TOKENS)
CHOICE, SLOT, CHOOSERS, FIELDS = map(tl.constexpr, range(4))  # of a leader. Choosers has a bit for each row
UNALIGNED = ["slot_of", "ids", "weights", "padding"]


class Tile(NamedTuple):
    panels: int  # 1, or 2 for gate and up
    warps: int  # that share one expert's columns
    spans: int = 1  # that a warp reads at once
    experts: int = 1  # that a program takes at once


class Dots:
    def __init__(
        self, matrices: tuple[MatrixShape, MatrixShape], activation: str, limit: float, shape: Shape,
        device: torch.device,
    ) -> None:  # fmt: skip
        self._matrices, self._activation, self._top_k = matrices, (activation, limit), shape.top_k
        self._gate_up, self._down = cache(self._new_gate_up), cache(self._new_down)
        self._no_padding = torch.zeros(FEW_TOKENS, dtype=torch.int32, device=device)

    def run(self, rows: Rows, padding: Tensor | None, bank: Bank, sums: Tensor, accumulate: bool) -> None:
        (x, ids, weights, _), down = rows, self._matrices[1]
        (kind, memory, grids, records, slot_of, _), count, choices = bank, len(x), ids.numel()
        inner, shares = x.new_empty(choices, FEW_TOKENS, down.depth), weights.new_empty(choices, FEW_TOKENS)
        leaders = ids.new_empty(1 + choices, FIELDS.value)
        padding = self._no_padding if padding is None else padding.contiguous()
        launch, tile = self._gate_up(kind.gate, kind.up)
        grid = down.depth // (tile.panels * PANEL_ROWS), 1 + choices, 1
        launch(grid, x, count, inner, memory, grids, records[0], slot_of, ids, weights, padding, leaders, shares)
        grid = down.outputs // PANEL_ROWS, 1, 1
        self._down(kind.down)(grid, inner, count, sums, memory, grids, records[1], leaders, shares, int(accumulate))

    # These sizes were timed on an H200.
    def _new_gate_up(self, gate: Packing, up: Packing) -> tuple[Launch, Tile]:
        matrix, formats = self._matrices[0], (gate.format, up.format)
        if any(one.is_block for one in formats):
            tile, registers = Tile(2, 4 if matrix.depth % (8 * SPAN.value) else 8), 128
        else:
            tile, registers = Tile(1, 4), 128 if any(one.scale_bytes % 2 for one in formats) else 80
        fixed = matrix, gate, up, *self._activation, self._top_k, tile
        return Launch(gate_up_dots, *fixed, num_warps=tile.warps, num_stages=1, maxnreg=registers), tile

    def _new_down(self, down: Packing) -> Launch:
        """With few panels, a multiprocessor gets only one program, which then needs more warps."""
        matrix = self._matrices[1]
        spans, warps = triton.cdiv(matrix.depth, SPAN.value), 16 if matrix.outputs <= 2048 else 8
        sharing = 4 if spans > 6 else 1 if spans % 2 else 2
        tile = Tile(1, sharing, 2 if spans > 6 else spans // sharing, warps // sharing)
        return Launch(down_dots, matrix, down, tile, num_warps=warps, num_stages=1, maxnreg=128)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=UNALIGNED)
def gate_up_dots(
    x, count, inner, bank, grids, records, slot_of, ids, weights, padding, leaders, shares,
    MATRIX: tl.constexpr, GATE: tl.constexpr, UP: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    TOP_K: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Writes all rows' activations for each leader that has a slot, in BF16.

    The grid is gate's tiles by the choices, after one row whose programs prepare down's work.
    """
    GATE_FORMAT: tl.constexpr = GATE.format
    UP_FORMAT: tl.constexpr = UP.format
    OUTPUTS: tl.constexpr = TILE.panels * LANES
    first_output, choice = tl.program_id(0) * 2 * OUTPUTS, tl.program_id(1) - 1
    if choice < 0:
        if tl.program_id(0) == 0:
            _list_leaders(slot_of, ids, weights, padding, count, leaders, shares, TOP_K)
    else:
        expert, threads = _experts_of(ids, padding, choice, count, TOP_K), tl.arange(0, 32 * TILE.warps)
        slot = tl.load(slot_of + expert, expert >= 0, -1)
        choices = tl.arange(0, triton.next_power_of_2(TOKENS * TOP_K))
        leader = tl.min(tl.where(_experts_of(ids, padding, choices, count, TOP_K) == expert, choices, choice))
        if (slot >= 0) & (leader == choice):
            panels, lanes = team_rows(threads, OUTPUTS // TEAMS)
            number = first_output // MATRIX.slice_span
            panels += first_output % MATRIX.slice_span // (2 * LANES)
            gates = find_panels(bank, records, slot, number, panels, MATRIX, GATE)
            ups = find_panels(bank, records, slot, number, panels, MATRIX, UP)
            gate, up = _zeros(TILE), _zeros(TILE)
            for start in range(0, triton.cdiv(MATRIX.depth, SPAN), TILE.warps):
                spans = start + threads // 32
                firsts, left = x + spans * SPAN, _left(spans, MATRIX, TILE)
                loaded = load_span(gates[0], gates[1], lanes, spans, left, GATE_FORMAT)
                up_loaded = load_span(ups[0], ups[1], lanes, spans, left, UP_FORMAT)
                inputs = load_tokens(firsts, count, left, MATRIX.depth, share_of(GATE_FORMAT.is_block), TOKENS)
                gate = add_span(gate, inputs, loaded, grids, spans, GATE_FORMAT)
                inputs = load_tokens(firsts, count, left, MATRIX.depth, share_of(UP_FORMAT.is_block), TOKENS)
                up = add_span(up, inputs, up_loaded, grids, spans, UP_FORMAT)
            gate = _finish(gate, gates, lanes, threads >= 0, threads < 32, MATRIX, GATE)
            up = _finish(up, ups, lanes, threads >= 0, threads < 32, MATRIX, UP)
            gate, up = sum_warps(tl.join(gate, up)).split()
            tokens = tl.arange(0, TOKENS)[None, :]
            targets = inner + ((choice * TOKENS + tokens) * MATRIX.outputs + first_output) // 2 + output_rows(OUTPUTS)
            tl.store(targets, gated(gate, up, ACTIVATION, LIMIT).to(tl.bfloat16), tokens < count)


@triton.jit(do_not_specialize=["count", "accumulate"])
def down_dots(
    inner, count, sums, bank, grids, records, leaders, shares, accumulate,
    MATRIX: tl.constexpr, PACKING: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Adds the leaders' weighted outputs to `sums`, or puts them there. A program takes all, in a fixed order."""
    FORMAT: tl.constexpr = PACKING.format
    SLICE_SPANS: tl.constexpr = MATRIX.slice_span // SPAN
    PASSES: tl.constexpr = triton.cdiv(MATRIX.depth, SPAN.value * TILE.warps * TILE.spans)  # for each expert
    threads, listed = tl.arange(0, 32 * TILE.warps * TILE.experts), tl.load(leaders)
    panels, lanes = team_rows(threads, LANES // TEAMS)
    panels, total = panels + tl.program_id(0), _zeros(TILE)
    for number in range(0, tl.cdiv(listed, TILE.experts) * PASSES):
        entries = number // PASSES * TILE.experts + threads // (32 * TILE.warps)
        own = number % PASSES * (TILE.warps * TILE.spans) + threads // 32 % TILE.warps
        entry, present = leaders + (1 + entries) * FIELDS, entries < listed
        slots, loaded = tl.load(entry + SLOT, present, 0), ()
        for turn in tl.static_range(tl.constexpr(TILE.spans)):
            spans = own + turn * TILE.warps
            left = tl.where(present, _left(spans, MATRIX, TILE), 0)
            parts = find_panels(bank, records, slots, spans // SLICE_SPANS, panels, MATRIX, PACKING)
            loaded += (load_span(parts[0], parts[1], lanes, spans % SLICE_SPANS, left, FORMAT),)
        rows = inner + tl.load(entry + CHOICE, present, 0) * (TOKENS * MATRIX.depth)
        has_chosen = (tl.load(entry + CHOOSERS, present, 0) >> teams_of(threads)) % 2 == 1
        weights = tl.load(shares + (entries * TOKENS)[:, None] + own_tokens(threads), present[:, None], 0.0)
        outputs = _zeros(TILE)
        for turn in tl.static_range(tl.constexpr(TILE.spans)):
            spans = own + turn * TILE.warps
            left = tl.where(has_chosen, _left(spans, MATRIX, TILE), 0)
            inputs = load_tokens(rows + spans * SPAN, count, left, MATRIX.depth, share_of(FORMAT.is_block), TOKENS)
            outputs = add_span(outputs, inputs, loaded[turn], grids, spans % SLICE_SPANS, FORMAT)
        parts = find_panels(bank, records, slots, 0, panels, MATRIX, PACKING)
        total += _finish(outputs, parts, lanes, present, own == 0, MATRIX, PACKING) * by_token(weights, total)
    tokens = tl.arange(0, TOKENS)[None, :]
    targets = sums + tokens * MATRIX.outputs + tl.program_id(0) * LANES + output_rows(LANES)
    before = tl.load(targets, (tokens < count) & (accumulate != 0), 0.0)
    tl.store(targets, before + sum_warps(total), tokens < count)


@triton.jit
def _experts_of(ids, padding, choices, count, TOP_K: tl.constexpr):
    exists = choices < count * TOP_K
    return tl.load(ids + choices, exists, -1) | tl.load(padding + choices // TOP_K, exists, 0)


@triton.jit
def _list_leaders(slot_of, ids, weights, padding, count, leaders, shares, TOP_K: tl.constexpr):
    """`leaders` gets the count of those that have a slot, and then each one's fields.

    `shares` gets the weight that each row gives each of their experts.
    """
    CHOICES: tl.constexpr = triton.next_power_of_2(TOKENS * TOP_K)
    pairs, choices = tl.arange(0, CHOICES * TOKENS), tl.arange(0, CHOICES)
    experts, firsts = _experts_of(ids, padding, pairs // TOKENS, count, TOP_K), pairs // TOKENS
    own, choosers = tl.zeros(pairs.shape, tl.float32), tl.zeros(pairs.shape, tl.int32)
    for rank in range(TOP_K):
        others = pairs % TOKENS * TOP_K + rank
        agrees = _experts_of(ids, padding, others, count, TOP_K) == experts
        own += tl.where(agrees, tl.load(weights + others, others < count * TOP_K, 0.0), 0.0)
        firsts = tl.where(agrees, tl.minimum(firsts, others), firsts)
        choosers |= agrees.to(tl.int32)
    choosers = tl.sum((choosers << pairs % TOKENS).reshape(CHOICES, TOKENS), 1)

    experts = _experts_of(ids, padding, choices, count, TOP_K)
    slots = tl.load(slot_of + experts, experts >= 0, -1)
    leads = (slots >= 0) & (tl.min(firsts.reshape(CHOICES, TOKENS), 1) == choices)
    ends = tl.cumsum(leads.to(tl.int32), 0)
    tl.store(leaders, tl.max(ends))
    tl.store(leaders + ends * FIELDS + CHOICE, choices, leads)
    tl.store(leaders + ends * FIELDS + SLOT, slots, leads)
    tl.store(leaders + ends * FIELDS + CHOOSERS, choosers, leads)
    places = shares + (ends - 1)[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :]
    tl.store(places, own.reshape(CHOICES, TOKENS), leads[:, None])


@triton.jit
def _left(spans, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """Where all passes are whole, the compiler can drop the masks."""
    DEPTH: tl.constexpr = MATRIX.depth
    return (
        tl.full(spans.shape, SPAN, tl.int32)
        if DEPTH % (SPAN.value * TILE.warps * TILE.spans) == 0
        else DEPTH - spans * SPAN
    )


@triton.jit
def _finish(sums, parts, lanes, live, is_first, MATRIX: tl.constexpr, PACKING: tl.constexpr):
    """Applies the factors to all warps' sums, and adds the biases to those of each expert's first."""
    FORMAT: tl.constexpr = PACKING.format
    _, _, factors, biases = parts
    sums = unscaled(sums, FORMAT)
    if FORMAT.factor_lanes:
        sums *= by_output(as_float(load_lanes(factors, live, FORMAT.factor_lanes, lanes)), sums)
    if MATRIX.biased:
        sums += by_output(as_float(load_lanes(biases, live & is_first, LANES, lanes)), sums)
    return sums


@triton.jit
def _zeros(TILE: tl.constexpr):
    WARPS: tl.constexpr = TILE.warps * TILE.experts
    return tl.zeros((WARPS, TILE.panels * LANES, TOKENS), tl.float32)
