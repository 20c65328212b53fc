"""The products of several tokens with a packed matrix, on tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import PANEL_ROWS
from kt_service.runner.kernels.gpu.packed_matrices import PackedMatrix, find_panels, first_program, piece_of
from kt_service.runner.kernels.gpu.panels import LANES, add_tile, finish_tile, load_floats, load_values
from kt_service.runner.kernels.gpu.rows import FULL_GRID

MAX_SPLITS = 8


class Tile(NamedTuple):
    """What a program takes in one pass. The sizes are powers of two."""

    tokens: int
    panels: int
    depth: int  # 32 to 128
    slices: int  # of the depth. A small tile cannot be shared among warps, so each takes a slice of its own
    warps: int
    stages: int
    splits: int = 1  # programs that share the depth


def choose_tile(tokens: int, rows: int, depth: int) -> Tile:
    """A few tokens and a small matrix make too few tiles to occupy the GPU, so several programs share each."""
    if tokens > 32:
        return Tile(64, 4, 128, 1, 4, 3)
    splits = max(1, min(MAX_SPLITS, FULL_GRID // triton.cdiv(rows, 64), depth // 512))
    return Tile(16, 4, 128, 1, 4, 3, 1 << splits.bit_length() - 1)


def tile_product(x: Tensor, matrix: PackedMatrix, out: Tensor) -> Tensor:
    """A row may be several inputs end to end. Each then meets its own share of the matrix's rows, a multiple of 64."""
    tile, groups = choose_tile(len(x), *matrix.shape), x.shape[1] // matrix.shape[1]
    programs = sum(triton.cdiv(piece.rows, tile.panels * PANEL_ROWS) for piece in matrix.pieces)
    tiles = triton.cdiv(len(x), tile.tokens), programs
    shape = tiles[0] * programs, tile.splits, tile.panels * PANEL_ROWS, tile.tokens
    shares = x.new_empty(shape, dtype=torch.float32) if tile.splits > 1 else None
    assert tile.splits == 1 or shape[0] <= len(matrix.arrivals)
    _tile_product[tiles[0] * tile.splits, programs](
        x.contiguous(), matrix.words, matrix.grids, shares, matrix.arrivals, out, out.stride(0), len(x),
        matrix.pieces, groups, tile, num_warps=tile.warps,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _tile_product(
    x, words, grids, shares, arrivals, out, out_stride, count,
    PIECES: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = TILE.panels * LANES
    tokens = (tl.program_id(0) // TILE.splits * TILE.tokens + tl.arange(0, TILE.tokens)).to(tl.int64)
    for number in tl.static_range(len(PIECES)):
        first = (tl.program_id(1) - first_program(PIECES, number, OUTPUTS)) * OUTPUTS
        if (first >= 0) & (first < PIECES[number].rows):
            group = first * GROUPS // PIECES[number].rows if GROUPS > 1 else 0
            rows = x + (tokens * GROUPS + group) * PIECES[number].depth
            if TILE.slices == 1:
                sums = _sums(rows, tokens < count, words, grids, first // LANES, piece_of(PIECES, number), TILE)
            else:
                sums = _sliced_sums(rows, tokens < count, words, grids, first // LANES, piece_of(PIECES, number), TILE)
            columns = (first + tl.arange(0, OUTPUTS))[:, None]
            live = (tokens[None, :] < count) & (columns < PIECES[number].rows)
            if TILE.splits > 1:
                sums, live = _join_splits(sums, live, shares, arrivals, TILE)
            tl.store(out + tokens[None, :] * out_stride + PIECES[number].first_row + columns, sums, live)


@triton.jit
def _sums(rows, live, words, grids, first_panel, PIECE: tl.constexpr, TILE: tl.constexpr):
    """This split's FP32 [outputs, tokens]. A packed piece has whole groups of four panels."""
    STEPS: tl.constexpr = triton.cdiv(PIECE.depth, TILE.depth)
    FORMAT: tl.constexpr = PIECE.format
    codes, scales, factors = find_panels(words, first_panel + tl.arange(0, TILE.panels), PIECE)
    split = tl.program_id(0) % TILE.splits
    sums = tl.zeros((codes.shape[0] * LANES, rows.shape[0]), tl.float32)
    for step in tl.range(split * STEPS // TILE.splits, (split + 1) * STEPS // TILE.splits, num_stages=TILE.stages):
        left = PIECE.depth - step * TILE.depth if PIECE.depth % TILE.depth else TILE.depth
        sums = add_tile(sums, rows + step * TILE.depth, live, codes, scales, grids, step, left, FORMAT, TILE.depth)
    return finish_tile(sums, factors, FORMAT)


@triton.jit
def _join_splits(sums, live, shares, arrivals, TILE: tl.constexpr):
    """The last of a tile's programs to get here adds all their sums, in a fixed order. The others have nothing live."""
    SIZE: tl.constexpr = sums.shape[0] * sums.shape[1]
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    places = tl.arange(0, sums.shape[0])[:, None] + tl.arange(0, sums.shape[1])[None, :] * sums.shape[0]
    tl.store(shares + program * SIZE + places, sums, live)
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + program // TILE.splits, 1, sem="acq_rel") == TILE.splits - 1
    tl.store(arrivals + program // TILE.splits, 0, is_last)
    shares, live = shares + program // TILE.splits * TILE.splits * SIZE, live & is_last
    total = tl.zeros(sums.shape, tl.float32)
    for split in tl.static_range(tl.constexpr(TILE.splits)):
        total += tl.load(shares + split * SIZE + places, live, 0.0, cache_modifier=".cg")
    return total, live


@triton.jit
def _sliced_sums(rows, live, words, grids, first_panel, PIECE: tl.constexpr, TILE: tl.constexpr):
    """Each slice is a run of whole blocks, and is read as if it were further panels."""
    SPAN: tl.constexpr = PIECE.depth // TILE.slices
    FORMAT: tl.constexpr = PIECE.format
    SLICES: tl.constexpr = TILE.slices
    OUTPUTS: tl.constexpr = TILE.panels * LANES
    own = tl.arange(0, TILE.slices * TILE.panels)
    codes, scales, _ = find_panels(words, first_panel + own % TILE.panels, PIECE)
    codes += own // TILE.panels * (PIECE.codes_stride // TILE.slices)
    scales += own // TILE.panels * (PIECE.scales_stride // TILE.slices)
    inputs = (
        rows[None, :, None] + tl.arange(0, TILE.slices)[:, None, None] * SPAN + tl.arange(0, TILE.depth)[None, None, :]
    )
    sums = tl.zeros((SLICES, OUTPUTS, rows.shape[0]), tl.float32)
    for step in tl.range(SPAN // TILE.depth, num_stages=TILE.stages):
        weights = load_values(codes, scales, grids, step, TILE.depth, FORMAT, TILE.depth).to(tl.bfloat16)
        x = tl.load(inputs + step * TILE.depth, live[None, :, None], 0.0).permute(0, 2, 1)
        sums = tl.dot(weights.reshape(SLICES, OUTPUTS, weights.shape[1]), x, sums)
    total = tl.sum(sums, 0)
    if FORMAT.factor_lanes:
        total *= load_floats(find_panels(words, first_panel + tl.arange(0, TILE.panels), PIECE)[2], FORMAT.factor_lanes)
    return total
