"""The products of a few tokens with a packed matrix, on tensor cores.

Each warp has a dot of its own, over its own 128 columns. A thread unpacks a step of a few rows, as it does for one
token. A dot does not care about the order of its rows or of its columns, so both are declared to be in the order in
which a tensor core takes them from the threads, and nothing passes through shared memory.
"""
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import PANEL_ROWS
from kt_service.runner.kernels.gpu.block_formats import STEP, TINY, stack, tiny_values
from kt_service.runner.kernels.gpu.packed_matrices import (
    PackedMatrix,
    Pieces,
    first_program,
    load_step,
    piece_count,
    piece_of,
    with_factors,
)
from kt_service.runner.kernels.gpu.panels import LANES
from kt_service.runner.kernels.gpu.word_formats import decode_pairs, decode_scales

MAX_TOKENS = 64  # more are multiplied by the expanded matrix
WARP_DEPTH = 128
# A warp is 8 teams of 4 threads. A team has the same rows or the same token, and its threads take columns in turn.
TEAMS, TEAM, TURN = tl.constexpr(8), tl.constexpr(4), tl.constexpr(4)


class Tile(NamedTuple):
    tokens: int  # 8 to 32
    panels: int  # 1 or 2
    warps: int


def choose_tile(tokens: int, rows: int, depth: int) -> Tile:
    """Measured on an H200. A small matrix needs many warps to be read at once, though adding their sums takes time."""
    warps = 8 if rows <= 4096 else 4 if rows <= 16384 or tokens <= 8 else 2
    warps = min(warps, triton.next_power_of_2(triton.cdiv(depth, WARP_DEPTH)))
    return Tile(8, 1, warps) if tokens <= 8 else Tile(32, 1 if rows <= 6144 else 2, warps)


def tile_product(x: Tensor, matrix: PackedMatrix, out: Tensor) -> Tensor:
    """A row may be several inputs end to end. Each then meets its own share of the matrix's rows, a multiple of 32."""
    tile, groups = choose_tile(len(x), *matrix.shape), x.shape[1] // matrix.shape[1]
    programs = sum(triton.cdiv(piece.rows, tile.panels * PANEL_ROWS) for piece in matrix.pieces)
    _tile_product[triton.cdiv(len(x), tile.tokens), programs](
        x.contiguous(), matrix.words, matrix.grids, out, out.stride(0), len(x), Pieces(matrix.pieces), groups, tile,
        num_warps=tile.warps, num_stages=1, maxnreg=128,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _tile_product(
    x, words, grids, out, out_stride, count, PIECES: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr
):
    for number in tl.static_range(piece_count(PIECES)):
        first = (tl.program_id(1) - first_program(PIECES, number, TILE.panels * LANES)) * TILE.panels * LANES
        if (first >= 0) & (first < piece_of(PIECES, number).rows):
            _piece_product(x, words, grids, out, out_stride, count, first, piece_of(PIECES, number), GROUPS, TILE)


@triton.jit
def _piece_product(
    x, words, grids, out, out_stride, count, first_row, PIECE: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr
):
    OUTPUTS: tl.constexpr = TILE.panels * LANES
    first_token = tl.program_id(0) * TILE.tokens
    x += (first_token * GROUPS + (first_row * GROUPS // PIECE.rows if GROUPS > 1 else 0)) * PIECE.depth
    sums = _sums(x, count - first_token, words, grids, first_row, PIECE, GROUPS, TILE)
    tokens, places = first_token + tl.arange(0, TILE.tokens)[None, :], tl.arange(0, OUTPUTS)[:, None]
    rows = first_row + places % TEAMS * (OUTPUTS // TEAMS) + places // TEAMS
    live = (tokens < count) & (rows < PIECE.rows)
    tl.store(out + tokens * out_stride + PIECE.first_row + rows, with_factors(sums, words, rows, PIECE), live)


@triton.jit
def _sums(x, count, words, grids, first_row, PIECE: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr):
    """FP32 [outputs, tokens], without factors. The teams' first rows come first, then their second ones, and so on."""
    WARPS: tl.constexpr = TILE.warps
    TOKENS: tl.constexpr = TILE.tokens
    ROWS: tl.constexpr = TILE.panels * LANES // TEAMS  # of a team
    threads = tl.arange(0, 32 * WARPS)
    teams = threads // TEAM % TEAMS
    panels, lanes = (first_row + teams * ROWS) // LANES, (teams * ROWS % LANES)[:, None] + tl.arange(0, ROWS)[None, :]
    sums = tl.zeros((WARPS, TEAMS * ROWS, TOKENS), tl.float32)
    for first in range(0, PIECE.depth // STEP, WARPS * TEAM):
        steps = first + threads // 32 * TEAM + threads % TEAM
        live = steps < PIECE.depth // STEP
        loaded = load_step(words, panels, steps, live, PIECE, lanes)
        inputs = _load_inputs(x + steps * STEP, GROUPS * PIECE.depth, teams, count, live, TOKENS)
        weights = _weights(loaded, grids, steps, PIECE).reshape(WARPS, TEAMS, TEAM, ROWS, STEP // TURN, TURN)
        sums = tl.dot(weights.permute(0, 3, 1, 4, 2, 5).reshape(WARPS, TEAMS * ROWS, TEAM * STEP), inputs, sums)
    return tl.sum(sums, 0) * (1 / TINY if PIECE.format.is_block else 1.0)


@triton.jit
def _load_inputs(firsts, STRIDE: tl.constexpr, teams, count, live, TOKENS: tl.constexpr):
    """A thread loads its step of every eighth token. Gives BF16 [warps, columns, tokens]."""
    WARPS: tl.constexpr = teams.shape[0] // 32
    runs = ()
    for first_token in tl.static_range(0, TOKENS, TEAMS):
        tokens = first_token + teams
        for at in tl.static_range(0, STEP, 8):
            places = (firsts + tokens * STRIDE + at)[:, None] + tl.arange(0, 8)[None, :]
            runs += (tl.load(places, (live & (tokens < count))[:, None], 0.0),)
    inputs = stack(runs, 0, 1).reshape(32 * WARPS, 8, TOKENS // TEAMS, STEP // 8).permute(0, 2, 3, 1)
    inputs = inputs.reshape(WARPS, TEAMS, TEAM, TOKENS // TEAMS, STEP // TURN, TURN)
    return inputs.permute(0, 4, 2, 5, 3, 1).reshape(WARPS, TEAM * STEP, TOKENS)


@triton.jit
def _weights(loaded, grids, steps, PIECE: tl.constexpr):
    """Rounds each thread's step to BF16 [threads, rows, STEP]. A block format's weights are times TINY."""
    FORMAT: tl.constexpr = PIECE.format
    if FORMAT.is_block:
        words, record = loaded[0]
        own_steps = (steps % (FORMAT.scale_depth // STEP))[:, None]
        weights = tiny_values(words, record, own_steps, grids, tl.constexpr(FORMAT.name))
    else:
        BITS: tl.constexpr = FORMAT.code_bits
        pairs, scales, zeros = (), (), ()
        for unit in tl.static_range(len(loaded)):
            words, record = loaded[unit]
            for at in tl.static_range(0, 32, 2 * BITS):
                pair = words[0] >> at
                pairs += (pair if BITS == 16 else pair & (1 << BITS) - 1 | pair >> BITS << 16,)
                if FORMAT.scale_bytes:
                    scale = decode_scales(record[0], tl.constexpr(FORMAT.scale_type)).to(tl.float32)
                    scales += (scale.broadcast_to(pair.shape), scale.broadcast_to(pair.shape))
                if len(record) > 1:
                    zeros += (record[1],)
        weights = decode_pairs(_along(pairs), _along(zeros) if len(zeros) else None, tl.constexpr(FORMAT.name))
        if FORMAT.scale_bytes:
            weights = weights.to(tl.float32) * _along(scales)
    return weights.to(tl.bfloat16)


@triton.jit
def _along(values):
    return stack(values, 0, 1).reshape(values[0].shape[0], values[0].shape[1], len(values))
