"""The products of a few tokens with a dense matrix, on tensor cores. They add the bias or do the activation too.

A program takes a tile of 16 or 32 rows, and its warps share the columns. They leave the norm alone: every program would
compute it for every token, which takes at least as long as a launch.
"""
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service._engine import MatrixLayout
from kt_service.checkpoint.formats import PANEL_ROWS, Encoding
from kt_service.runner.kernels.gpu.block_formats import STEP, stack
from kt_service.runner.kernels.gpu.matrices import DeviceMatrix, Fp8Matrix, load_scales
from kt_service.runner.kernels.gpu.packed_matrices import (
    PackedMatrix,
    Pieces,
    RowMajor,
    find_panels,
    first_program,
    piece_count,
    piece_of,
    with_factors,
)
from kt_service.runner.kernels.gpu.panels import LANES, format_of
from kt_service.runner.kernels.gpu.rows import gated
from kt_service.runner.kernels.gpu.warp_dots import (
    FEW_TOKENS,
    SPAN,
    TEAM,
    TEAMS,
    add_span,
    load_span,
    load_tokens,
    output_rows,
    share_of,
    sum_warps,
    team_rows,
    teams_of,
    unscaled,
)

MAX_TOKENS = 64  # more are multiplied by the expanded matrix
BF16, FP8 = (format_of(MatrixLayout(Encoding(name), PANEL_ROWS, SPAN.value)) for name in ("bf16", "fp8_block"))

AnyMatrix = DeviceMatrix | PackedMatrix


class Tile(NamedTuple):
    tokens: int  # 8 to 32
    panels: int  # 1 or 2
    warps: int
    parts: int = 1  # programs that share the columns, where a matrix has too few rows to occupy the GPU


def choose_tile(tokens: int, matrix: AnyMatrix, rows: int) -> Tile:
    """Measured on an H200. A small matrix needs many warps to be read at once, and a tall one needs few."""
    spans, is_packed = triton.cdiv(matrix.shape[1], SPAN.value), isinstance(matrix, PackedMatrix)
    if tokens > FEW_TOKENS:
        tile = Tile(32, 1 if rows <= 6144 else 2, 8 if rows <= 4096 else 4 if rows <= 16384 else 2)
    elif is_packed and rows <= 512 and spans > 32:
        tile = Tile(8, 1, 8, triton.cdiv(spans, 8))
    elif rows <= (16384 if isinstance(matrix, Tensor) and spans % 8 == 0 else 6144):
        tile = Tile(8, 1, 16 if rows <= 2112 else 8)
    else:
        tile = Tile(8, 2 if is_packed and rows > 32768 else 1, 4)
    return tile._replace(warps=min(tile.warps, triton.next_power_of_2(spans)))


def max_tokens(matrix: AnyMatrix) -> int:
    """A row-major matrix has other products for more tokens, and for rows that a thread cannot read 16 columns of."""
    if isinstance(matrix, PackedMatrix):
        return MAX_TOKENS
    return 0 if matrix.shape[1] % 16 else FEW_TOKENS


def tile_product(x: Tensor, matrix: AnyMatrix, bias: Tensor | None, out: Tensor) -> Tensor:
    """A row may be several inputs end to end. Each then meets its own share of the matrix's rows, a multiple of 32."""
    (rows, depth), (operands, pieces) = matrix.shape, _operands(matrix)
    tile, parts, arrivals = choose_tile(len(x), matrix, rows), None, None
    tiles = sum(triton.cdiv(piece.rows, tile.panels * PANEL_ROWS) for piece in pieces.each)
    if isinstance(matrix, PackedMatrix) and tile.parts > 1:
        parts, arrivals = x.new_empty(tiles, tile.parts, PANEL_ROWS, tile.tokens, dtype=torch.float32), matrix.arrivals
    _tile_product[triton.cdiv(len(x), tile.tokens) * tile.parts, tiles](
        x.contiguous(), len(x), *operands, bias, out, out.stride(0), parts, arrivals, pieces, x.shape[1] // depth, tile,
        num_warps=tile.warps, num_stages=1, maxnreg=128,
    )  # fmt: skip
    return out


def gated_tile_product(x: Tensor, matrix: AnyMatrix, activation: str, limit: float) -> Tensor:
    """The matrix is gate and then up, each of whole panels if it is packed. Gives their activation in BF16."""
    width, (operands, pieces) = matrix.shape[0] // 2, _operands(matrix)
    out, tile = x.new_empty(len(x), width), choose_tile(len(x), matrix, width)._replace(panels=1, parts=1)
    assert len(x) <= tile.tokens and not (isinstance(matrix, PackedMatrix) and width % PANEL_ROWS)
    _gated_tile_product[(triton.cdiv(width, PANEL_ROWS),)](
        x.contiguous(), len(x), *operands, out, pieces.each[0], pieces.each[-1], width, activation, float(limit), tile,
        num_warps=tile.warps, num_stages=1, maxnreg=128,
    )  # fmt: skip
    return out


def _operands(matrix: AnyMatrix) -> tuple[tuple[Tensor, Tensor | None], Pieces]:
    """The weights with their table, which holds a packed matrix's grids or FP8's scales; and what describes them."""
    if isinstance(matrix, PackedMatrix):
        return (matrix.words, matrix.grids), Pieces(matrix.pieces)
    rows, depth = matrix.shape
    if isinstance(matrix, Fp8Matrix):
        piece = RowMajor(FP8, rows, depth, matrix.scale_rows, matrix.scales.shape[1])
        return (matrix.codes, matrix.scales), Pieces((piece,))
    return (matrix, None), Pieces((RowMajor(BF16, rows, depth),))


@triton.constexpr_function
def _is_packed(piece):
    return not isinstance(piece, RowMajor)


@triton.constexpr_function
def _share(piece):
    """A row-major matrix is read 16 bytes at a time."""
    return share_of(piece.format.is_block) if _is_packed(piece) else 4 * piece.format.unit_depth


@triton.jit(do_not_specialize=["count", "out_stride"])
def _tile_product(
    x, count, weights, table, bias, out, out_stride, parts, arrivals,
    PIECES: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    first_token = tl.program_id(0) // TILE.parts * TILE.tokens
    x, count = x + first_token * GROUPS * piece_of(PIECES, 0).depth, count - first_token
    out += first_token.to(tl.int64) * out_stride
    for number in tl.static_range(piece_count(PIECES)):
        first = (tl.program_id(1) - first_program(PIECES, number, TILE.panels * LANES)) * TILE.panels * LANES
        if (first >= 0) & (first < piece_of(PIECES, number).rows):
            sums, _ = _sweep(x, count, weights, table, first, 0, piece_of(PIECES, number), None, GROUPS, TILE)
            sums, is_last = sum_warps(sums), True
            if TILE.parts > 1:
                sums, is_last = _add_parts(sums, parts, arrivals, tl.constexpr(TILE.parts))
            if is_last:
                _store(out, out_stride, count, bias, sums, weights, first, piece_of(PIECES, number))


@triton.jit(do_not_specialize=["count"])
def _gated_tile_product(
    x, count, weights, table, out,
    GATE: tl.constexpr, UP: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Gate and up may be one piece."""
    first = tl.program_id(0) * LANES
    first_up = first + (WIDTH - UP.first_row)
    gate, up = _sweep(x, count, weights, table, first, first_up, GATE, UP, 1, TILE)
    gate, up = sum_warps(tl.join(gate, up)).split()
    gate, up = _finish(gate, weights, first, GATE), _finish(up, weights, first_up, UP)
    rows, tokens = first + output_rows(LANES), tl.arange(0, TILE.tokens)[None, :]
    tl.store(out + tokens * WIDTH + rows, gated(gate, up, ACTIVATION, LIMIT), (tokens < count) & (rows < WIDTH))


@triton.jit
def _sweep(
    x, count, weights, table, first, other_first,
    PIECE: tl.constexpr, OTHER: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each warp's share of a tile's product, and of another piece's tile if there is one."""
    DEPTH: tl.constexpr = PIECE.depth
    if GROUPS > 1:
        x += first * GROUPS // PIECE.rows * DEPTH
    sums, other_sums = _zeros(TILE), _zeros(TILE)
    own = tl.program_id(0) % TILE.parts * TILE.warps + tl.arange(0, 32 * TILE.warps) // 32
    for start in range(0, triton.cdiv(DEPTH, SPAN), TILE.warps * TILE.parts):
        spans = start + own
        firsts, left = x + spans * SPAN, DEPTH - spans * SPAN
        loaded = _load(weights, table, first, spans, left, PIECE, TILE)
        if OTHER is not None:
            other_loaded = _load(weights, table, other_first, spans, left, OTHER, TILE)
        inputs = load_tokens(firsts, count, left, GROUPS * DEPTH, _share(PIECE), TILE.tokens)
        sums = _add(sums, inputs, loaded, table, spans, PIECE)
        if OTHER is not None:
            inputs = load_tokens(firsts, count, left, GROUPS * DEPTH, _share(OTHER), TILE.tokens)
            other_sums = _add(other_sums, inputs, other_loaded, table, spans, OTHER)
    return sums, other_sums


@triton.jit
def _load(weights, table, first, spans, left, PIECE: tl.constexpr, TILE: tl.constexpr):
    """Starts to read each warp's span of the tile that begins at that row."""
    FORMAT: tl.constexpr = PIECE.format
    ROWS: tl.constexpr = TILE.panels * LANES // TEAMS  # of a team
    threads = tl.arange(0, 32 * TILE.warps)
    if _is_packed(PIECE):
        panels, lanes = team_rows(threads, ROWS)
        codes, scales, _ = find_panels(weights, first // LANES + panels, PIECE)
        loaded = load_span(codes, scales, lanes, spans, left, FORMAT)
    else:
        loaded = _load_row_major(weights, table, first + teams_of(threads) * ROWS, spans, left, PIECE, ROWS)
    return loaded


@triton.jit
def _load_row_major(weights, scales, first_rows, spans, left, PIECE: tl.constexpr, ROWS: tl.constexpr):
    """Gives what `load_span` would, if the matrix were packed."""
    UNIT: tl.constexpr = PIECE.format.unit_depth
    threads, words, by_row, row_scales = tl.arange(0, spans.shape[0]), weights.to(tl.pointer_type(tl.uint32)), (), ()
    for row in tl.static_range(ROWS):
        rows, own = tl.minimum(first_rows + row, PIECE.rows - 1), ()
        firsts = words + rows.to(tl.int64) * (PIECE.depth // UNIT) + spans * (SPAN // UNIT)
        for at in tl.static_range(0, SPAN // UNIT, 4 * TEAM):
            units = at + threads % TEAM * 4
            places = (firsts + units)[:, None] + tl.arange(0, 4)[None, :]
            four = tl.load(places, (units * UNIT < left)[:, None], 0, eviction_policy="evict_first")
            even, odd = four.reshape(threads.shape[0], 2, 2).split()
            even, odd = even.split(), odd.split()
            own += (even[0], odd[0], even[1], odd[1])
        by_row += (own,)
        if PIECE.scale_rows:
            row_scales += (load_scales(scales, rows, spans * SPAN, left > 0, PIECE.scale_rows, PIECE.scale_width),)
    record, loaded = (_across(row_scales).to(tl.uint32, bitcast=True),) if PIECE.scale_rows else (), ()
    for unit in tl.static_range(STEP // UNIT):
        loaded += (((_across([own[unit] for own in by_row]),), record),)
    return loaded


@triton.jit
def _across(rows):
    return stack(rows, 0, 1).reshape(rows[0].shape[0], len(rows))


@triton.jit
def _add(sums, inputs, loaded, table, spans, PIECE: tl.constexpr):
    FORMAT: tl.constexpr = PIECE.format
    return add_span(sums, inputs, loaded, table, spans, FORMAT)


@triton.jit
def _add_parts(sums, parts, arrivals, PARTS: tl.constexpr):
    """Gives the sums of all of a tile's programs to the last that arrives, and tells whether this is that one.

    `parts` is scratch for each program's sums. `arrivals` has a zero for each tile, and is left so.
    """
    SIZE: tl.constexpr = sums.numel
    places = parts + tl.program_id(1) * (PARTS * SIZE) + tl.arange(0, SIZE).reshape(sums.shape)
    tl.store(places + tl.program_id(0) * SIZE, sums)
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + tl.program_id(1), 1, sem="acq_rel") == PARTS - 1
    total = tl.zeros(sums.shape, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(places + part * SIZE, is_last, 0.0, cache_modifier=".cg")
    tl.store(arrivals + tl.program_id(1), 0, is_last)
    return total, is_last


@triton.jit
def _zeros(TILE: tl.constexpr):
    WARPS: tl.constexpr = TILE.warps
    TOKENS: tl.constexpr = TILE.tokens
    return tl.zeros((WARPS, TILE.panels * LANES, TOKENS), tl.float32)


@triton.jit
def _finish(sums, weights, first, PIECE: tl.constexpr):
    FORMAT: tl.constexpr = PIECE.format
    return with_factors(unscaled(sums, FORMAT), weights, first + output_rows(sums.shape[0]), PIECE)


@triton.jit
def _store(out, out_stride, count, bias, sums, weights, first, PIECE: tl.constexpr):
    rows, tokens = first + output_rows(sums.shape[0]), tl.arange(0, sums.shape[1])[None, :]
    sums = _finish(sums, weights, first, PIECE)
    if bias is not None:
        sums += tl.load(bias + PIECE.first_row + rows, rows < PIECE.rows, 0.0)
    tl.store(out + tokens * out_stride + PIECE.first_row + rows, sums, (tokens < count) & (rows < PIECE.rows))
