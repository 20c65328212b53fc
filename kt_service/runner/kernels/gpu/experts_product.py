"""The grouped matrix product over packed experts, in a bank or in a layer of the arena."""

from typing import NamedTuple

import triton
import triton.language as tl

from kt_service.runner.kernels.gpu.experts_deltas import add_deltas
from kt_service.runner.kernels.gpu.experts_packed import find_panels
from kt_service.runner.kernels.gpu.experts_places import count_tiles, find_tile
from kt_service.runner.kernels.gpu.panels import LANES, add_tile, finish_tile, load_floats
from kt_service.runner.kernels.gpu.rows import gated


class Tile(NamedTuple):
    """What one task of the product computes. The sizes are powers of two."""

    places: int
    min_places: int  # at least 8. An expert's last tile is halved, down to this size, for as long as its rows fit
    outputs: int  # 32 to 256: a gate panel stays with its up panel, and a tile within one slice
    depth: int  # 32 to 128: a step stays within one slice
    warps: int
    stages: int
    run: int = 32  # see `add_tile`


@triton.jit(do_not_specialize=["wave_start", "wave_end"], do_not_specialize_on_alignment=["slot_of", "lora_slots"])
def multiply(
    inputs,
    out,
    bank,
    grids,
    records,
    slot_of,
    starts,
    row_at,
    wave_start,
    wave_end,
    low,
    lora_slots,
    table,
    MATRIX: tl.constexpr,
    PACKING: tl.constexpr,
    UP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Computes those places of a wave whose experts have a slot. Buffers hold a row for each place of the wave.

    Gate and up read x and write the activation in BF16; down reads that and writes FP32.
    Where gate and up differ in their encodings, PACKING is gate's alone, and UP is given too.
    Only the device knows how many tiles there are, so programs take them in turn, and any grid will do.
    With adapters, the deltas whose first half `shrink` has left in `low` are added too.
    """
    tile_counts, tile_ends = count_tiles(slot_of, starts, wave_start, wave_end, SHAPE.experts, TILE.places)
    BLOCKS: tl.constexpr = triton.cdiv(MATRIX.outputs, TILE.outputs)
    for task in range(tl.program_id(0), tl.sum(tile_counts) * BLOCKS, tl.num_programs(0)):
        tile, first_output = task // BLOCKS, task % BLOCKS * TILE.outputs
        expert, first, count = find_tile(tile, tile_counts, tile_ends, starts, wave_start, wave_end, TILE.places)
        weights = bank, records, tl.load(slot_of + expert)
        needed = tl.maximum(count, TILE.min_places)
        for halvings in tl.static_range(_sizes(TILE.places, TILE.min_places)):
            if (needed - 1) // (TILE.places // 2 >> halvings) == 1:
                places = tl.arange(0, TILE.places >> halvings)
                live, in_wave = places < count, first - wave_start + places
                rows = tl.load(row_at + first + places, live, 0)
                sources = inputs + (in_wave if MATRIX.is_down else rows).to(tl.int64) * MATRIX.depth
                if UP is None:
                    sums = _product(sources, live, weights, grids, first_output, MATRIX, PACKING, TILE, 1)
                else:
                    gate = _product(sources, live, weights, grids, first_output, MATRIX, PACKING, TILE, 2)
                    up = _product(sources, live, weights, grids, first_output, MATRIX, UP, TILE, 2)
                    sums = _alternate(gate, up)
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
def _alternate(gate, up):
    both = tl.join(gate, up).reshape(gate.shape[0] // LANES, LANES, gate.shape[1], 2)
    return both.permute(0, 3, 1, 2).reshape(2 * gate.shape[0], gate.shape[1])


@triton.jit
def _product(
    rows,
    live,
    weights,
    grids,
    first_output,
    MATRIX: tl.constexpr,
    PACKING: tl.constexpr,
    TILE: tl.constexpr,
    SHARES: tl.constexpr,
):
    """FP32 [outputs, rows], with factors and biases. `rows` are pointers. Panels past the end repeat the last.

    If there are two shares, the packing holds only every other panel of the matrix.
    """
    FORMAT: tl.constexpr = PACKING.format
    PANELS: tl.constexpr = TILE.outputs // LANES // SHARES
    DEPTH: tl.constexpr = TILE.depth
    bank, records, slot = weights
    own_slice = 0 if MATRIX.is_down else first_output // MATRIX.slice_span
    slice_start = own_slice * MATRIX.slice_span
    last_panel = (MATRIX.outputs - slice_start) // (LANES * SHARES) - 1
    panels = tl.minimum((first_output - slice_start) // (LANES * SHARES) + tl.arange(0, PANELS), last_panel)

    sums = tl.zeros((PANELS * LANES, rows.shape[0]), tl.float32)
    # Stages given at the launch would fetch only a dot's operands ahead, and not the scales of its sums.
    for step in tl.range(triton.cdiv(MATRIX.depth, DEPTH), num_stages=TILE.stages):
        left = MATRIX.depth - step * DEPTH if MATRIX.depth % DEPTH else DEPTH
        if MATRIX.is_down:
            SLICE_STEPS: tl.constexpr = triton.cdiv(MATRIX.slice_span, DEPTH)
            number, own_step = step // SLICE_STEPS, step % SLICE_STEPS
        else:
            number, own_step = own_slice, step
        parts = find_panels(bank, records, slot, number, panels, MATRIX, PACKING)
        inputs = rows + step * DEPTH
        sums = add_tile(sums, inputs, live, parts[0], parts[1], grids, own_step, left, FORMAT, DEPTH, TILE.run)

    parts = find_panels(bank, records, slot, own_slice, panels, MATRIX, PACKING)
    sums = finish_tile(sums, parts[2], FORMAT)
    if MATRIX.biased:
        sums += load_floats(parts[3], LANES)
    return sums


@triton.jit
def _store(out, values, rows, live, first_column, COLUMNS: tl.constexpr):
    columns = first_column + tl.arange(0, values.shape[0])[:, None]
    tl.store(out + rows[None, :] * COLUMNS + columns, values, live[None, :] & (columns < COLUMNS))
