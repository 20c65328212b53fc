"""Dense matrices in BF16 and FP8 on the GPU, and the products of several rows with those in FP8.

No FP8 instruction is used: sm_86 has none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import FP8_BLOCK, PANEL_ROWS, Matrix

# Above this many rows, an FP8 matrix is expanded to BF16 for cuBLAS. An estimate: a product of this size takes about
# twice as long as the expansion.
TILE_PRODUCT_ROWS = 256
SCALE_DEPTH = tl.constexpr(FP8_BLOCK)
RUN = tl.constexpr(8)  # the BF16 values that a thread reads with one instruction


@dataclass(frozen=True)
class Fp8Matrix:
    codes: Tensor  # int8 [out, in], holding E4M3
    scales: Tensor  # FP32 [out / scale_rows, in / 128 or 1]
    scale_rows: int

    @classmethod
    def stack(cls, parts: Sequence[Matrix], device: torch.device) -> "Fp8Matrix":
        """Scales are kept for each panel where all parts allow it, and for each row otherwise."""
        by_panel = all(part.factors is None for part in parts) and not any(
            len(part.codes) % PANEL_ROWS for part in parts[:-1]
        )
        grids = [part.scales if by_panel and part.scales is not None else _row_scales(part) for part in parts]
        width = max(grid.shape[1] for grid in grids)
        scales = np.concatenate([np.broadcast_to(grid, (len(grid), width)) for grid in grids], dtype=np.float32)
        codes = parts[0].codes if len(parts) == 1 else np.concatenate([part.codes for part in parts])
        return cls(_upload(codes.view(np.int8), device), _upload(scales, device), PANEL_ROWS if by_panel else 1)

    def view_rows(self, rows: range) -> "Fp8Matrix":
        scales = self.scales[rows.start // self.scale_rows : -(-rows.stop // self.scale_rows)]
        return Fp8Matrix(self.codes[rows.start : rows.stop], scales, self.scale_rows)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def layout(self) -> dict[str, int]:
        return {"DEPTH": self.codes.shape[1], "SCALE_ROWS": self.scale_rows, "SCALE_WIDTH": self.scales.shape[1]}


DeviceMatrix = Tensor | Fp8Matrix  # a tensor is BF16 [out, in]


def weight_bytes_of(matrix: DeviceMatrix) -> int:
    return 1 if isinstance(matrix, Fp8Matrix) else 2


def operands(matrix: DeviceMatrix) -> dict[str, Any]:
    """The arguments that a kernel hands on to `load_runs`."""
    if isinstance(matrix, Fp8Matrix):
        return {"weights": matrix.codes, "scales": matrix.scales, **matrix.layout}
    return {"weights": matrix, "scales": None, "DEPTH": matrix.shape[1], "SCALE_ROWS": 1, "SCALE_WIDTH": 1}


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(device)


def _row_scales(part: Matrix) -> np.ndarray:
    rows = len(part.codes)
    scales = np.ones((rows, 1), np.float32) if part.scales is None else part.scales.repeat(PANEL_ROWS, 0)[:rows]
    return scales if part.factors is None else scales * part.factors[:, None]


def tile_product(x: Tensor, matrix: Fp8Matrix, out: Tensor | None = None) -> Tensor:
    """The product for some rows, on tensor cores. Scales multiply FP32 sums, so no weight is rounded.

    A row may be several inputs end to end. Each then meets its own share of the matrix's rows, a multiple of 64.
    """
    rows, width = len(x), len(matrix.codes)
    if out is None:
        out = torch.empty(rows, width, dtype=torch.float32, device=x.device)
    arguments = x.contiguous(), matrix.codes, matrix.scales, out, out.stride(0), rows, width
    layout = matrix.layout | {"GROUPS": x.shape[1] // matrix.codes.shape[1]}
    if rows <= 32:
        columns = 16 if width <= 4096 else 32
        grid = triton.cdiv(rows, 16), triton.cdiv(width, columns)
        _sliced_product[grid](*arguments, **layout, SLICES=4, BLOCK_ROWS=16, BLOCK_WIDTH=columns, num_stages=3)
    else:
        grid = triton.cdiv(rows, 64), triton.cdiv(width, 64)
        _tile_product[grid](*arguments, **layout, BLOCK_ROWS=64, BLOCK_WIDTH=64, num_stages=3)
    return out


def expand_rows(matrix: Fp8Matrix, ids: Tensor) -> Tensor:
    """Rows `ids` of the matrix, rounded to BF16."""
    depth = matrix.codes.shape[1]
    out = torch.empty(len(ids), depth, dtype=torch.bfloat16, device=ids.device)
    _expand_rows[triton.cdiv(len(ids), 32), triton.cdiv(depth, FP8_BLOCK)](
        matrix.codes, matrix.scales, ids.contiguous(), len(ids), out, **matrix.layout, BLOCK_ROWS=32
    )
    return out


@triton.jit
def e4m3_to_bf16(codes):
    """Decodes E4M3 held in int8. It is exact for all codes but the two NaN, which the loader refuses.

    With its sign, exponent and fraction moved into a wider float's, a code is its value times 2^-120; subnormal codes
    become subnormal numbers, which multiplications keep but tensor cores may not.
    """
    small = ((codes.to(tl.int16) << 4) & ~0x780F).to(tl.bfloat16, bitcast=True)
    return small * tl.full((), 2.0**120, tl.bfloat16)


@triton.jit
def load_scales(scales, rows, depths, inside, SCALE_ROWS: tl.constexpr, SCALE_WIDTH: tl.constexpr):
    """The scale of each weight at `rows` and `depths`. Depths past the matrix's end wrap around."""
    return tl.load(scales + rows // SCALE_ROWS * SCALE_WIDTH + depths // SCALE_DEPTH % SCALE_WIDTH, inside, 0.0)


@triton.jit
def load_runs(
    weights, scales, rows, inside, starts, DEPTH: tl.constexpr, SCALE_ROWS: tl.constexpr, SCALE_WIDTH: tl.constexpr
):
    """Starts to read RUN weights of `rows` [1, rows, 1] from each of `starts` [runs, 1, 1], for `multiply_runs`."""
    depths = starts + tl.arange(0, RUN)[None, None, :]
    places = weights + rows.to(tl.int64) * DEPTH + depths
    # A step reads each weight once, so they should not displace what the GPU's cache holds.
    block = tl.load(places, inside & (depths < DEPTH), 0.0, eviction_policy="evict_first")
    return (block,) if scales is None else (block, load_scales(scales, rows, starts, inside, SCALE_ROWS, SCALE_WIDTH))


@triton.jit
def multiply_runs(runs, inputs):
    """The sum of each run's products with FP32 inputs [runs, 1, RUN], as [runs, rows, 1]."""
    if runs[0].dtype == tl.bfloat16:
        sums = tl.sum(runs[0].to(tl.float32) * inputs, 2, keep_dims=True)
    else:
        # As in `e4m3_to_bf16`. The missing 2^120 comes in two halves, so that nothing leaves the range of FP32.
        small = ((runs[0].to(tl.int32) << 20) & ~0x780FFFFF).to(tl.float32, bitcast=True)
        sums = tl.sum(small * (inputs * 2.0**60), 2, keep_dims=True) * (runs[1] * 2.0**60)
    return sums


@triton.jit(do_not_specialize=["rows"])
def _tile_product(
    x,
    codes,
    scales,
    out,
    out_stride,
    rows,
    width,
    DEPTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    if GROUPS > 1:
        x += tl.program_id(1) * BLOCK_WIDTH * GROUPS // width * DEPTH
    tokens = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[None, :]
    columns = (tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH))[:, None]
    sums = tl.zeros((BLOCK_WIDTH, BLOCK_ROWS), tl.float32)
    for start in range(0, DEPTH, SCALE_DEPTH):
        depths = start + tl.arange(0, SCALE_DEPTH)
        block = tl.load(
            codes + columns.to(tl.int64) * DEPTH + depths[None, :], (columns < width) & (depths[None, :] < DEPTH), 0
        )
        inputs = tl.load(
            x + tokens * GROUPS * DEPTH + depths[:, None], (tokens < rows) & (depths[:, None] < DEPTH), 0.0
        )
        factors = load_scales(scales, columns, start, columns < width, SCALE_ROWS, SCALE_WIDTH)
        sums += tl.dot(e4m3_to_bf16(block), inputs) * factors
    tl.store(out + tokens * out_stride + columns, sums, (tokens < rows) & (columns < width))


@triton.jit(do_not_specialize=["rows"])
def _sliced_product(
    x,
    codes,
    scales,
    out,
    out_stride,
    rows,
    width,
    DEPTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """With few rows, a tile is too small to share among warps, so each takes its own slices of the depth."""
    if GROUPS > 1:
        x += tl.program_id(1) * BLOCK_WIDTH * GROUPS // width * DEPTH
    tokens = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[None, None, :]
    columns = (tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH))[None, :, None]
    within = tl.arange(0, SCALE_DEPTH)
    sums = tl.zeros((SLICES, BLOCK_WIDTH, BLOCK_ROWS), tl.float32)
    for start in range(0, DEPTH, SLICES * SCALE_DEPTH):
        starts = start + SCALE_DEPTH * tl.arange(0, SLICES)[:, None, None]
        along, down = starts + within[None, None, :], starts + within[None, :, None]
        block = tl.load(codes + columns.to(tl.int64) * DEPTH + along, (columns < width) & (along < DEPTH), 0)
        inputs = tl.load(x + tokens * GROUPS * DEPTH + down, (tokens < rows) & (down < DEPTH), 0.0)
        factors = load_scales(scales, columns, starts, columns < width, SCALE_ROWS, SCALE_WIDTH)
        sums += tl.dot(e4m3_to_bf16(block), inputs) * factors
    tl.store(out + tokens * out_stride + columns, tl.sum(sums, 0, keep_dims=True), (tokens < rows) & (columns < width))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def _expand_rows(
    codes,
    scales,
    ids,
    count,
    out,
    DEPTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    numbers = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    start = tl.program_id(1) * SCALE_DEPTH
    depths = start + tl.arange(0, SCALE_DEPTH)[None, :]
    inside = (numbers < count) & (depths < DEPTH)
    rows = tl.load(ids + numbers, numbers < count, 0)
    block = e4m3_to_bf16(tl.load(codes + rows.to(tl.int64) * DEPTH + depths, inside, 0)).to(tl.float32)
    factors = load_scales(scales, rows, start, numbers < count, SCALE_ROWS, SCALE_WIDTH)
    tl.store(out + numbers * DEPTH + depths, block * factors, inside)
