"""The products of one token with a packed matrix. Like those in vector_products.py, they do their small neighbours too.

A program takes a panel. A thread takes a step, which is 32 columns, of four of its rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import PANEL_ROWS
from kt_service.runner.kernels.gpu.block_formats import STEP
from kt_service.runner.kernels.gpu.packed_matrices import (
    PackedMatrix,
    Pieces,
    first_program,
    load_step,
    piece_count,
    piece_of,
    with_factors,
)
from kt_service.runner.kernels.gpu.panels import LANES, LINE_THREADS, columns_of, dot_loaded, load_inputs
from kt_service.runner.kernels.gpu.rows import gated
from kt_service.runner.kernels.torch_backend import ResidualNorm

WARP_DEPTH = 256  # the columns that a warp takes at once


def choose_warps(rows: int, depth: int) -> int:
    """A small matrix is all latency, so its programs read their panels at once. A large one's leave no warp idle.

    A multiprocessor holds only one program of 16 warps. This was measured on an H200, over the projections of Qwen3,
    Qwen3.8-Flash-Next and DeepSeek-V3.
    """
    runs = triton.cdiv(depth, WARP_DEPTH)
    if rows > 4096:
        return min(8, max(runs & -runs, 2))
    return min(triton.next_power_of_2(runs), 16 if rows <= 2112 and runs <= 32 else 8)


def suits_norm(matrix: PackedMatrix) -> bool:
    """Each program computes the norm for itself. With longer rows or more of them, that costs more than a launch."""
    rows, depth = matrix.shape
    return depth <= 2048 and rows <= 8192


def vector_product(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, out: Tensor) -> Tensor:
    """x may be several inputs end to end. Each then meets its own share of the matrix's rows, in whole panels."""
    warps, groups = choose_warps(*matrix.shape), x.shape[1] // matrix.shape[1]
    _vector_product[(_panels(matrix),)](
        x.contiguous(), matrix.words, matrix.grids, bias, out, Pieces(matrix.pieces), groups, warps,
        num_warps=warps, maxnreg=_registers(matrix),
    )  # fmt: skip
    return out


def gated_vector_product(x: Tensor, matrix: PackedMatrix, activation: str, limit: float) -> Tensor:
    """The matrix is gate and then up, each of whole panels. Gives their activation in BF16."""
    width, depth = matrix.shape[0] // 2, matrix.shape[1]
    out, warps = x.new_empty(1, width), choose_warps(width, depth)
    gate, up = matrix.pieces[0], matrix.pieces[-1]
    assert width % PANEL_ROWS == 0
    _gated_vector_product[(width // PANEL_ROWS,)](
        x.contiguous(), matrix.words, matrix.grids, out, gate, up, activation, float(limit), warps,
        num_warps=warps, maxnreg=128,
    )  # fmt: skip
    return out


def norm_vector_product(
    norm: ResidualNorm, matrix: PackedMatrix, bias: Tensor | None, out: Tensor, arrivals: Tensor
) -> Tensor:
    """Does the add and the norm too, and returns the norm's BF16 row. `arrivals` is an int32 zero, and is left so."""
    depth = matrix.shape[1]
    x = torch.empty(1, depth, dtype=torch.bfloat16, device=out.device)
    delta = None if norm.delta is None else norm.delta.contiguous()
    warps = triton.next_power_of_2(triton.cdiv(depth, WARP_DEPTH))
    assert norm.residual.stride(1) == 1
    _norm_vector_product[(_panels(matrix),)](
        norm.residual, delta, float(norm.scale), norm.weight, float(norm.eps), arrivals, x,
        matrix.words, matrix.grids, bias, out, Pieces(matrix.pieces), warps,
        num_warps=warps, maxnreg=_registers(matrix),
    )  # fmt: skip
    return x


def _registers(matrix: PackedMatrix) -> int:
    """With 80, a tall matrix has three programs of eight warps on a multiprocessor. BF16 and grids would spill."""
    is_plain = matrix.grids is None and all(piece.format.code_bits <= 8 for piece in matrix.pieces)
    return 80 if is_plain and matrix.shape[0] > 4096 else 128


def _panels(matrix: PackedMatrix) -> int:
    return sum(triton.cdiv(piece.rows, PANEL_ROWS) for piece in matrix.pieces)


@triton.jit
def _vector_product(x, words, grids, bias, out, PIECES: tl.constexpr, GROUPS: tl.constexpr, WARPS: tl.constexpr):
    for number in tl.static_range(piece_count(PIECES)):
        panel = tl.program_id(0) - first_program(PIECES, number, LANES)
        if (panel >= 0) & (panel * LANES < piece_of(PIECES, number).rows):
            sums = _sweep(x, words, grids, panel, piece_of(PIECES, number), GROUPS, WARPS)
            _store(out, bias, sums, words, panel, piece_of(PIECES, number))


@triton.jit
def _gated_vector_product(
    x, words, grids, out,
    GATE: tl.constexpr, UP: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """Gate and up may be one piece."""
    panel = tl.program_id(0)
    up_panel = panel + tl.num_programs(0) - UP.first_row // LANES
    own = tl.arange(0, 32 * WARPS) // LINE_THREADS
    gate = tl.zeros((own.shape[0], LANES // LINE_THREADS), tl.float32)
    up = tl.zeros(gate.shape, tl.float32)
    for first in range(0, GATE.depth // STEP, own.shape[0] // LINE_THREADS):
        steps, live = first + own, first + own < GATE.depth // STEP
        gates, ups = load_step(words, panel, steps, live, GATE), load_step(words, up_panel, steps, live, UP)
        inputs = load_inputs(x, steps, live, STEP)
        gate += _dot_step(inputs, gates, grids, steps, GATE)
        up += _dot_step(inputs, ups, grids, steps, UP)
    gate, up = tl.sum(tl.join(gate, up).reshape(own.shape[0] // LINE_THREADS, LANES, 2), 0).split()
    rows = panel * LANES + tl.arange(0, LANES)
    gate, up = with_factors(gate, words, rows, GATE), with_factors(up, words, rows + (up_panel - panel) * LANES, UP)
    tl.store(out + rows, gated(gate, up, ACTIVATION, LIMIT))


@triton.jit
def _norm_vector_product(
    residual, delta, scale, norm_weight, eps, arrivals, x, words, grids, bias, out,
    PIECES: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    DEPTH: tl.constexpr = piece_of(PIECES, 0).depth
    STEPS: tl.constexpr = 32 * WARPS // LINE_THREADS
    places, steps = tl.arange(0, STEPS * STEP), tl.arange(0, 32 * WARPS) // LINE_THREADS
    for number in tl.static_range(piece_count(PIECES)):
        panel = tl.program_id(0) - first_program(PIECES, number, LANES)
        if (panel >= 0) & (panel * LANES < piece_of(PIECES, number).rows):
            row = tl.load(residual + places, places < DEPTH, 0.0)
            if delta is not None:
                added = tl.load(delta + places, places < DEPTH, 0.0)
            gains = tl.load(norm_weight + places, places < DEPTH, 0.0)
            # The weights are on their way while the norm is computed.
            loaded = load_step(words, panel, steps, steps < DEPTH // STEP, piece_of(PIECES, number))
            tl.debug_barrier()  # or ptxas would put those loads off
            if delta is not None:
                row += scale * added
            normed = (row * tl.rsqrt(tl.sum(row * row) / DEPTH + eps) * gains).to(tl.bfloat16)
            tl.store(x + places, normed, (places < DEPTH) & (tl.program_id(0) == 0))
            if delta is not None:
                # A program that has the norm has read the residual, so the last to get here may overwrite it.
                is_last = tl.atomic_add(arrivals, 1, sem="relaxed") == tl.num_programs(0) - 1
                tl.store(residual + places, row, (places < DEPTH) & is_last)
                tl.store(arrivals, 0, is_last)
            sums = _dot_step(_spread(normed), loaded, grids, steps, piece_of(PIECES, number))
            _store(out, bias, sums, words, panel, piece_of(PIECES, number))


@triton.jit
def _sweep(x, words, grids, panel, PIECE: tl.constexpr, GROUPS: tl.constexpr, WARPS: tl.constexpr):
    """Each thread's share of the panel's product: FP32 [threads, 4]."""
    if GROUPS > 1:
        x += panel * LANES * GROUPS // PIECE.rows * PIECE.depth
    own = tl.arange(0, 32 * WARPS) // LINE_THREADS
    sums = tl.zeros((own.shape[0], LANES // LINE_THREADS), tl.float32)
    for first in range(0, PIECE.depth // STEP, own.shape[0] // LINE_THREADS):
        steps, live = first + own, first + own < PIECE.depth // STEP
        loaded = load_step(words, panel, steps, live, PIECE)
        sums += _dot_step(load_inputs(x, steps, live, STEP), loaded, grids, steps, PIECE)
    return sums


@triton.jit
def _dot_step(inputs, loaded, grids, steps, PIECE: tl.constexpr):
    FORMAT: tl.constexpr = PIECE.format
    UNITS: tl.constexpr = len(loaded)
    sums = 0.0
    for unit in tl.static_range(UNITS):
        own = inputs[unit * STEP // UNITS : (unit + 1) * STEP // UNITS]
        sums += dot_loaded(own, loaded[unit], grids, steps * UNITS + unit, FORMAT)
    return sums


@triton.jit
def _spread(row):
    """Gives each thread its step of a BF16 row, as `load_inputs` would."""
    STEPS: tl.constexpr = row.shape[0] // STEP
    low, high = row.to(tl.uint16, bitcast=True).to(tl.uint32).reshape(STEPS, 1, STEP // 2, 2).split()
    pairs = (low | high << 16).broadcast_to(STEPS, LINE_THREADS, STEP // 2)
    return columns_of(pairs.reshape(STEPS * LINE_THREADS, STEP // 2))


@triton.jit
def _store(out, bias, sums, words, panel, PIECE: tl.constexpr):
    rows = panel * LANES + tl.arange(0, LANES)
    sums = with_factors(tl.sum(sums.reshape(sums.shape[0] // LINE_THREADS, LANES), 0), words, rows, PIECE)
    if bias is not None:
        sums += tl.load(bias + PIECE.first_row + rows, rows < PIECE.rows, 0.0)
    tl.store(out + PIECE.first_row + rows, sums, rows < PIECE.rows)
