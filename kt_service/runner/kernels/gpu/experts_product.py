"""The grouped matrix product over packed experts, in a bank or in a layer of the arena.

Weights are the left operand. They are then decoded in registers, and a tile may hold as few as 8 rows of input.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kt_service.runner.kernels.gpu.experts_deltas import add_deltas
from kt_service.runner.kernels.gpu.experts_packed import LANES, decode_pairs, decode_scales, find_piece, unsigned
from kt_service.runner.kernels.gpu.experts_places import count_tiles, find_tile
from kt_service.runner.kernels.gpu.rows import gated


class Tile(NamedTuple):
    """What one task of the product computes. The sizes are powers of two."""

    places: int
    min_places: int  # at least 8. An expert's last tile is halved, down to this size, for as long as its rows fit
    outputs: int  # 32 to 256: a gate panel stays with its up panel, and a tile within one slice
    depth: int  # 32 to 128: a step stays within one slice
    warps: int
    stages: int


@triton.jit(do_not_specialize=["wave_start", "wave_end"], do_not_specialize_on_alignment=["slot_of", "lora_slots"])
def multiply(
    inputs,
    out,
    bank,
    slot_of,
    starts,
    row_at,
    wave_start,
    wave_end,
    low,
    lora_slots,
    table,
    MATRIX: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Computes those places of a wave whose experts have a slot. Buffers hold a row for each place of the wave.

    Gate and up read x and write the activation in BF16; down reads that and writes FP32.
    Only the device knows how many tiles there are, so programs take them in turn, and any grid will do.
    With adapters, the deltas whose first half `shrink` has left in `low` are added too.
    """
    tile_counts, tile_ends = count_tiles(slot_of, starts, wave_start, wave_end, SHAPE.experts, TILE.places)
    BLOCKS: tl.constexpr = triton.cdiv(MATRIX.outputs, TILE.outputs)
    for task in range(tl.program_id(0), tl.sum(tile_counts) * BLOCKS, tl.num_programs(0)):
        tile, first_output = task // BLOCKS, task % BLOCKS * TILE.outputs
        expert, first, count = find_tile(tile, tile_counts, tile_ends, starts, wave_start, wave_end, TILE.places)
        words, slot = bank.to(tl.pointer_type(tl.uint32)), tl.load(slot_of + expert).to(tl.int64)
        needed = tl.maximum(count, TILE.min_places)
        for halvings in tl.static_range(_sizes(TILE.places, TILE.min_places)):
            if (needed - 1) // (TILE.places // 2 >> halvings) == 1:
                places = tl.arange(0, TILE.places >> halvings)
                live, in_wave = places < count, first - wave_start + places
                rows = tl.load(row_at + first + places, live, 0)
                sources = inputs + (in_wave if MATRIX.is_down else rows).to(tl.int64) * MATRIX.depth
                sums = _product(sources, live, words, slot, first_output, MATRIX, TILE)
                if SHAPE.max_rank:
                    lows, token_slots = low + in_wave * 2 * SHAPE.max_rank, tl.load(lora_slots + rows, live, 0)
                    sums = add_deltas(sums, lows, token_slots, table, expert, first_output, MATRIX, SHAPE)
                if MATRIX.is_down:
                    _store(out, sums, in_wave, live, first_output, MATRIX.outputs)
                else:
                    _store(
                        out, _activate(sums, ACTIVATION, LIMIT), in_wave, live, first_output // 2, MATRIX.outputs // 2
                    )


@triton.constexpr_function
def _sizes(places, min_places):
    return (places // min_places).bit_length()


@triton.jit
def _activate(sums, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr):
    """Gate's and up's panels alternate in `sums`."""
    WIDTH: tl.constexpr = sums.shape[0] // 2
    gate, up = sums.reshape(WIDTH // LANES, 2, LANES, sums.shape[1]).permute(0, 2, 3, 1).split()
    return gated(gate, up, ACTIVATION, LIMIT).reshape(WIDTH, sums.shape[1]).to(tl.bfloat16)


@triton.jit
def _product(rows, live, words, slot, first_output, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """FP32 [OUTPUTS, rows], with factors and biases. `rows` are pointers. Panels past the end repeat the last."""
    OUTPUTS: tl.constexpr = TILE.outputs
    DEPTH: tl.constexpr = TILE.depth
    DOT: tl.constexpr = min(DEPTH, MATRIX.scale_depth) if MATRIX.scales_sums else DEPTH  # under one scale
    own_slice = 0 if MATRIX.is_down else first_output // MATRIX.slice_span
    slice_start = own_slice * MATRIX.slice_span
    last_panel = (MATRIX.outputs - slice_start) // LANES - 1
    panels = tl.minimum((first_output - slice_start) // LANES + tl.arange(0, OUTPUTS // LANES), last_panel)

    sums = tl.zeros((OUTPUTS, rows.shape[0]), tl.float32)
    # Stages given at the launch would fetch only a dot's operands ahead, and not the scales of its sums.
    for step in tl.range(triton.cdiv(MATRIX.depth, DEPTH), num_stages=TILE.stages):
        left = MATRIX.depth - step * DEPTH if MATRIX.depth % DEPTH else DEPTH
        if MATRIX.is_down:
            SLICE_STEPS: tl.constexpr = triton.cdiv(MATRIX.slice_span, DEPTH)
            number, own_step = step // SLICE_STEPS, step % SLICE_STEPS
        else:
            number, own_step = own_slice, step
        record, piece = find_piece(words, slot, number, MATRIX)
        codes = record + piece.codes + panels * piece.panel_codes
        panel_scales = record + piece.scales + panels * piece.panel_scales
        for part in tl.static_range(DEPTH // DOT):
            depths, own_part = tl.arange(0, DOT)[None, :] + part * DOT, own_step * (DEPTH // DOT) + part
            x = tl.load(rows[:, None] + step * DEPTH + depths, live[:, None] & (depths < left), 0.0).T
            weights = _load_codes(codes, own_part, left - part * DOT, MATRIX, DOT)
            if MATRIX.scale_bytes:
                scales = _load_scales(panel_scales, own_part, left - part * DOT, MATRIX, DOT)
            if MATRIX.scales_sums:
                sums += tl.dot(weights, x) * scales
            else:
                if MATRIX.scale_bytes:
                    weights *= _repeat(scales, MATRIX.scale_depth)
                # The select costs nothing, but makes Hopper wait for each dot. Otherwise Triton lets the next step
                # decode into registers that the dot is still reading (triton-lang/triton#9433).
                sums = tl.where(step >= 0, tl.dot(weights, x, sums), sums)

    record, piece = find_piece(words, slot, own_slice, MATRIX)
    if MATRIX.factor_lanes:
        sums *= _load_floats(record + piece.factors, panels, MATRIX.factor_lanes)
    if MATRIX.biased:
        sums += _load_floats(record + piece.biases, panels, LANES)
    return sums


@triton.jit
def _load_codes(panels, step, left, MATRIX: tl.constexpr, DEPTH: tl.constexpr):
    """BF16 [outputs, DEPTH], of which the matrix has `left` columns. Each panel's lines are one run of memory.

    A tensor core gives each thread two neighbours, so codes are loaded in pairs.
    """
    PANELS: tl.constexpr = panels.shape[0]
    BITS: tl.constexpr = MATRIX.code_bits
    LINES: tl.constexpr = DEPTH * BITS // 32
    firsts = (panels + step * LINES * LANES).to(tl.pointer_type(unsigned(2 * BITS)))
    run = tl.arange(0, DEPTH // 2 * LANES)[None, :]
    pairs = tl.load(firsts[:, None] + run, run < left // 32 * 16 * LANES, 0)
    pairs = pairs.reshape(PANELS, LINES, LANES, 16 // BITS).permute(0, 2, 1, 3).reshape(PANELS * LANES, DEPTH // 2)
    # Without the detour through a third axis, Triton decodes first, and then rearranges in shared memory.
    pairs = pairs[:, :, None].to(tl.uint32).reshape(pairs.shape)
    if BITS == 4:
        pairs *= 0x1001
    elif BITS == 8:
        pairs |= pairs << 8
    return decode_pairs(pairs, tl.constexpr(MATRIX.format))


@triton.jit
def _load_scales(panels, step, left, MATRIX: tl.constexpr, DEPTH: tl.constexpr):
    """Gives [outputs, the step's groups]. Whole words are loaded, since nothing smaller can be fetched ahead."""
    PANELS: tl.constexpr = panels.shape[0]
    GROUPS: tl.constexpr = triton.cdiv(DEPTH, MATRIX.scale_depth)
    groups, lanes = tl.arange(0, GROUPS)[None, :, None], tl.arange(0, LANES)[None, None, :] % MATRIX.scale_lanes
    items = (step * DEPTH // MATRIX.scale_depth + groups) * MATRIX.scale_lanes + lanes
    words = tl.load(panels[:, None, None] + items * MATRIX.scale_bytes // 4, groups * MATRIX.scale_depth < left, 0)
    bits = words >> (lanes * MATRIX.scale_bytes % 4 * 8).to(tl.uint32)
    return decode_scales(bits, tl.constexpr(MATRIX.scale_type)).permute(0, 2, 1).reshape(PANELS * LANES, GROUPS)


@triton.jit
def _repeat(scales, TIMES: tl.constexpr):
    repeated = scales[:, :, None].broadcast_to(scales.shape[0], scales.shape[1], TIMES)
    return repeated.reshape(scales.shape[0], scales.shape[1] * TIMES)


@triton.jit
def _load_floats(words, panels, PANEL_LANES: tl.constexpr):
    """Loads each output's factor or bias, as FP32 [outputs, 1]."""
    items = panels[:, None] * PANEL_LANES + tl.arange(0, LANES)[None, :] % PANEL_LANES
    return tl.load(words + items.reshape(panels.shape[0] * LANES)).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _store(out, values, rows, live, first_column, COLUMNS: tl.constexpr):
    columns = first_column + tl.arange(0, values.shape[0])[:, None]
    tl.store(out + rows[None, :] * COLUMNS + columns, values, live[None, :] & (columns < COLUMNS))
