"""The products of one token, which have only to read their matrix at the memory's rate.

A small matrix is all latency, and stays in the GPU's cache. So a few tokens may each have programs of their own.

A launch costs as much as several megabytes of weights, so these also do the small operations before and after them.
Tiles are [runs, columns, RUN]. In that order a thread keeps its runs to the end, and no barrier is needed on the way.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import FP8_BLOCK
from kt_service.runner.kernels.gpu.matrices import (
    RUN,
    DeviceMatrix,
    load_runs,
    multiply_runs,
    operands,
    weight_bytes_of,
)
from kt_service.runner.kernels.gpu.rows import FULL_GRID, gated
from kt_service.runner.kernels.torch_backend import ResidualNorm

# The tilings were measured on an H100 and an H200, over the projections of Qwen3, Qwen3.5 and DeepSeek-V3.
TILE_BYTES = 8192  # that a program reads at a time
SMALL_WIDTH = 512  # a router's, whose product is all latency


class Tiling(NamedTuple):
    columns: int
    depth: int
    warps: int
    tiles: int = 1  # that one program takes in turn


def choose_tiling(width: int, depth: int, weight_bytes: int) -> Tiling:
    dividing = next((size for size in (2048, 1024, 512) if depth % size == 0), 1024 if depth > 2048 else 2048)
    block_depth = min(dividing, max(FP8_BLOCK, triton.next_power_of_2(depth)))
    columns = min(TILE_BYTES // (block_depth * weight_bytes), _columns_for(width, FULL_GRID))
    return Tiling(min(columns, 4), block_depth, 4) if block_depth > 512 else Tiling(columns, block_depth, 2)


def suits_norm(matrix: DeviceMatrix) -> bool:
    """Each program computes the norm for itself. With many or long rows, or FP8, that costs more than a launch."""
    width, depth = matrix.shape
    return depth <= 8192 if width <= SMALL_WIDTH else depth <= 2048 and width <= 8192 and weight_bytes_of(matrix) == 2


def choose_norm_tiling(width: int, depth: int) -> Tiling:
    """Every program reads the norm's inputs, so it takes several tiles of whole rows unless the matrix is small."""
    block_depth = max(FP8_BLOCK, triton.next_power_of_2(depth))
    if width <= SMALL_WIDTH:
        return Tiling(_columns_for(width, FULL_GRID // 2), block_depth, 8 if block_depth <= 4096 else 16)
    columns = min(16, TILE_BYTES // (2 * block_depth))
    return Tiling(columns, block_depth, 4, min(4, triton.cdiv(width, columns * FULL_GRID)))


def _columns_for(width: int, programs: int) -> int:
    """Keeps a small matrix's tiles narrow, so that every multiprocessor reads some of it."""
    return 1 << ((width - 1) // programs).bit_length()


def vector_product(x: Tensor, matrix: DeviceMatrix, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """x may be several inputs end to end. Each then meets its own share of the matrix's rows, a multiple of 64."""
    if out is None:
        out = torch.empty(len(x), matrix.shape[0], dtype=torch.float32, device=x.device)
    return _launch(x, matrix, bias, out, None, 0.0)


def gated_vector_product(x: Tensor, matrix: DeviceMatrix, activation: str, limit: float) -> Tensor:
    """The matrix is gate and then up. Gives their activation in BF16."""
    out = torch.empty(len(x), matrix.shape[0] // 2, dtype=torch.bfloat16, device=x.device)
    return _launch(x, matrix, None, out, activation, float(limit))


def _launch(
    x: Tensor, matrix: DeviceMatrix, bias: Tensor | None, out: Tensor, activation: str | None, limit: float
) -> Tensor:
    rows, depth = matrix.shape
    tiling = choose_tiling(rows, depth, weight_bytes_of(matrix))
    columns = min(tiling.columns, 4) if activation else tiling.columns  # it reads each column in two matrices
    _vector_product[triton.cdiv(out.shape[1], columns), len(x)](
        x.contiguous(),
        bias=bias,
        out=out,
        out_stride=out.stride(0),
        width=out.shape[1],
        **operands(matrix),
        GROUPS=x.shape[1] // depth,
        ACTIVATION=activation,
        LIMIT=limit,
        BLOCK_WIDTH=columns,
        BLOCK_DEPTH=tiling.depth,
        num_warps=tiling.warps,
        maxnreg=128,  # without it, ptxas stops at 72 on sm_120, and spills
    )
    return out


def norm_vector_product(
    norm: ResidualNorm, matrix: DeviceMatrix, bias: Tensor | None, out: Tensor, arrivals: Tensor
) -> Tensor:
    """Does the add and the norm too, and returns the norm's BF16 rows. `arrivals` are int32 zeros, and are left so."""
    width, depth = matrix.shape
    tiling = choose_norm_tiling(width, depth)
    x = torch.empty(len(out), depth, dtype=torch.bfloat16, device=out.device)
    assert norm.residual.stride(1) == 1
    _norm_vector_product[triton.cdiv(width, tiling.columns * tiling.tiles), len(x)](
        norm.residual,
        norm.residual.stride(0),
        None if norm.delta is None else norm.delta.contiguous(),
        float(norm.scale),
        norm.weight,
        float(norm.eps),
        arrivals,
        x,
        bias=bias,
        out=out,
        out_stride=out.stride(0),
        width=width,
        **operands(matrix),
        TILES=tiling.tiles,
        BLOCK_WIDTH=tiling.columns,
        BLOCK_DEPTH=tiling.depth,
        num_warps=tiling.warps,
        maxnreg=128,
    )
    return x


@triton.jit(do_not_specialize=["out_stride"])
def _vector_product(
    x,
    weights,
    scales,
    bias,
    out,
    out_stride,
    width,
    DEPTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):
    x, out = x + tl.program_id(1) * (GROUPS * DEPTH), out + tl.program_id(1) * out_stride
    if GROUPS > 1:
        x += tl.program_id(0) * BLOCK_WIDTH * GROUPS // width * DEPTH
    columns = tl.program_id(0) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :, None]
    inside = columns < width
    offsets = 0.0 if bias is None else tl.load(bias + columns, inside, 0.0)
    sums = tl.zeros((BLOCK_DEPTH // RUN, BLOCK_WIDTH, 1), tl.float32)
    ups = tl.zeros(sums.shape, tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        starts = start + RUN * tl.arange(0, BLOCK_DEPTH // RUN)[:, None, None]
        depths = starts + tl.arange(0, RUN)[None, None, :]
        runs = load_runs(weights, scales, columns, inside, starts, DEPTH, SCALE_ROWS, SCALE_WIDTH)
        inputs = tl.load(x + depths, depths < DEPTH, 0.0).to(tl.float32)
        if ACTIVATION is not None:
            up_runs = load_runs(weights, scales, width + columns, inside, starts, DEPTH, SCALE_ROWS, SCALE_WIDTH)
            ups += multiply_runs(up_runs, inputs)
        sums += multiply_runs(runs, inputs)
    if ACTIVATION is None:
        results = tl.sum(sums, 0, keep_dims=True) + offsets
    else:
        gates, ups = tl.split(tl.sum(tl.join(sums, ups), 0, keep_dims=True))
        results = gated(gates, ups, ACTIVATION, LIMIT)
    tl.store(out + columns, results, inside)


@triton.jit(do_not_specialize=["out_stride"])
def _norm_vector_product(
    residual,
    residual_stride,
    delta,
    scale,
    norm_weight,
    eps,
    arrivals,
    x,
    weights,
    scales,
    bias,
    out,
    out_stride,
    width,
    DEPTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):
    token, places = tl.program_id(1), tl.arange(0, BLOCK_DEPTH)
    residual, arrivals = residual + token * residual_stride, arrivals + token
    x, out = x + token * DEPTH, out + token * out_stride
    row = tl.load(residual + places, places < DEPTH, 0.0)
    if delta is not None:
        added = tl.load(delta + token * DEPTH + places, places < DEPTH, 0.0)
    gains = tl.load(norm_weight + places, places < DEPTH, 0.0)
    # The first weights are on their way while the norm is computed, and each later tile's during the tile before.
    columns = tl.program_id(0) * TILES * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :, None]
    starts = RUN * tl.arange(0, BLOCK_DEPTH // RUN)[:, None, None]
    runs = load_runs(weights, scales, columns, columns < width, starts, DEPTH, SCALE_ROWS, SCALE_WIDTH)

    if delta is not None:
        row += scale * added
    normed = (row * tl.rsqrt(tl.sum(row * row) / DEPTH + eps) * gains).to(tl.bfloat16)
    tl.store(x + places, normed, (places < DEPTH) & (tl.program_id(0) == 0))
    inputs = normed.reshape(BLOCK_DEPTH // RUN, 1, RUN).to(tl.float32)

    for tile in tl.static_range(TILES):
        present, later = runs, columns + BLOCK_WIDTH
        if tile + 1 < TILES:
            runs = load_runs(weights, scales, later, later < width, starts, DEPTH, SCALE_ROWS, SCALE_WIDTH)
            tl.debug_barrier()  # or ptxas would put those loads off until this tile has been multiplied
        if tile == 0 and delta is not None:
            # A program that has the norm has read the residual, so the last to get here may overwrite it.
            is_last = tl.atomic_add(arrivals, 1, sem="relaxed") == tl.num_programs(0) - 1
            tl.store(residual + places, row, (places < DEPTH) & is_last)
            tl.store(arrivals, 0, is_last)
        offsets = 0.0 if bias is None else tl.load(bias + columns, columns < width, 0.0)
        tl.store(out + columns, tl.sum(multiply_runs(present, inputs), 0, keep_dims=True) + offsets, columns < width)
        columns = later
