"""Quantised dense matrices on the GPU, in the engine's packed panels, and the ways to get their values back."""
# mypy: disable-error-code="assignment"

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service import _engine
from kt_service.checkpoint.formats import PANEL_ROWS, Matrix
from kt_service.runner.kernels.gpu.bits import as_float
from kt_service.runner.kernels.gpu.block_formats import STEP
from kt_service.runner.kernels.gpu.panels import (
    LANES,
    Format,
    format_of,
    grids_for,
    load_floats,
    load_units,
    load_values,
)
from kt_service.runner.kernels.pinning import in_host_memory
from kt_service.runner.kernels.torch_backend import join_alike

BLOCK_DEPTH = 128  # no scale spans more columns


@dataclass(frozen=True)
class Piece:
    """What the compiler is told of some rows that have one encoding. Places and strides count 32-bit words."""

    format: Format
    first_row: int
    rows: int
    depth: int
    codes: int
    codes_stride: int
    scales: int
    scales_stride: int
    factors: int


@dataclass(frozen=True)
class RowMajor:
    """The same for a matrix in BF16 or FP8, which is not packed."""

    format: Format
    rows: int
    depth: int
    scale_rows: int = 0  # 0 for BF16
    scale_width: int = 0
    first_row: int = 0


@dataclass(frozen=True)
class Pieces:
    """Triton would take a tuple apart, and knows no type for what it finds."""

    each: tuple[Piece | RowMajor, ...]


@dataclass(frozen=True)
class PackedMatrix:
    """A stacked matrix. Its pieces lie in one tensor, so that one launch multiplies them all."""

    words: Tensor  # int32
    grids: Tensor | None
    pieces: tuple[Piece, ...]
    folds: int = 1  # how many of the packed rows make up one of the matrix's

    @staticmethod
    def suits(parts: Sequence[Matrix]) -> bool:
        """BF16 and FP8 have row-major kernels, which divide a small matrix more finely, and BF16 has cuBLAS."""
        return any(part.encoding.format not in ("bf16", "fp8", "fp8_block") for part in parts)

    @classmethod
    def stack(cls, parts: Sequence[Matrix], device: torch.device) -> "PackedMatrix":
        words, pieces = _pack(parts)
        return cls(words.to(device), _grids(pieces, device), pieces)

    @classmethod
    def table(cls, matrix: Matrix, device: torch.device) -> "PackedMatrix":
        """A matrix for `look_up` alone, in RAM.

        A panel mixes 16 rows, which would all cross PCIe. So each row is folded into several of one block each.
        """
        depth, storage = matrix.shape[1], matrix.encoding.storage
        block = math.gcd(depth, BLOCK_DEPTH)
        keeps_groups = not storage.scale_bytes or (storage.scale_lanes > 1 and block % storage.scale_depth == 0)
        folds = depth // block if keeps_groups else 1
        words, pieces = _pack([_folded(matrix, folds)])
        words = in_host_memory(words, device) if device.type == "cuda" else words
        return cls(words, _grids(pieces, device), pieces, folds)

    def view_rows(self, rows: range) -> "PackedMatrix":
        (whole,), panel = self.pieces, rows.start // PANEL_ROWS
        codes, scales = whole.codes + panel * whole.codes_stride, whole.scales + panel * whole.scales_stride
        factors = whole.factors + panel * whole.format.factor_lanes
        return replace(self, pieces=(replace(whole, rows=len(rows), codes=codes, scales=scales, factors=factors),))

    @cached_property
    def arrivals(self) -> Tensor:
        """Counts the programs that share each panel in `tile_product`."""
        return self.words.new_zeros(sum(triton.cdiv(piece.rows, PANEL_ROWS) for piece in self.pieces))

    @property
    def shape(self) -> torch.Size:
        last = self.pieces[-1]
        return torch.Size(((last.first_row + last.rows) // self.folds, last.depth * self.folds))


def _pack(parts: Sequence[Matrix]) -> tuple[Tensor, tuple[Piece, ...]]:
    parts = join_alike(parts)
    layouts = [_engine.MatrixLayout(part.encoding, *part.shape) for part in parts]
    packed = torch.zeros(sum(layout.bytes for layout in layouts), dtype=torch.uint8, device="cpu")
    pieces, at, first_row = [], 0, 0
    for part, layout in zip(parts, layouts, strict=True):
        layout.pack(part, packed.numpy()[at:])
        codes, scales = at + layout.codes_offset, at + layout.scales_offset
        places = codes, layout.codes_stride, scales, layout.scales_stride, at + layout.factors_offset
        pieces.append(Piece(format_of(layout), first_row, *part.shape, *(place // 4 for place in places)))
        at, first_row = at + layout.bytes, first_row + len(part.codes)
    return packed.view(torch.int32), tuple(pieces)


def _grids(pieces: Sequence[Piece], device: torch.device) -> Tensor | None:
    return next((grids for piece in pieces if (grids := grids_for(piece.format, device)) is not None), None)


def _folded(matrix: Matrix, folds: int) -> Matrix:
    rows = len(matrix.codes) * folds
    scales = matrix.scales if matrix.scales is None or folds == 1 else matrix.scales.reshape(rows, -1)
    factors = None if matrix.factors is None else matrix.factors.repeat(folds)
    return replace(matrix, codes=matrix.codes.reshape(rows, -1), scales=scales, factors=factors)


def expand_piece(matrix: PackedMatrix, piece: Piece, rows: range) -> Tensor:
    """Those rows of the piece, rounded to BF16. They start at a panel."""
    out = torch.empty(len(rows), piece.depth, dtype=torch.bfloat16, device=matrix.words.device)
    grid = triton.cdiv(len(rows), 2 * PANEL_ROWS), triton.cdiv(piece.depth, BLOCK_DEPTH)
    _expand[grid](matrix.words, matrix.grids, out, rows.start, len(rows), piece, BLOCK_DEPTH, PANELS=2)
    return out


def look_up(matrix: PackedMatrix, ids: Tensor) -> Tensor:
    """Rows `ids` of a matrix of one piece, in FP32."""
    (piece,), folds = matrix.pieces, matrix.folds
    out = torch.empty(len(ids), matrix.shape[1], dtype=torch.float32, device=ids.device)
    panels = triton.cdiv(folds + PANEL_ROWS - math.gcd(folds, PANEL_ROWS), PANEL_ROWS)  # the most that a row touches
    grid = len(ids), panels * triton.cdiv(piece.depth, BLOCK_DEPTH)
    _look_up[grid](matrix.words, matrix.grids, ids.contiguous(), out, piece, BLOCK_DEPTH, folds, num_warps=2)
    return out


@triton.constexpr_function
def piece_count(pieces):
    return len(pieces.each)


@triton.constexpr_function
def piece_of(pieces, number):
    return pieces.each[number]


@triton.constexpr_function
def first_program(pieces, number, program_rows):
    """Each piece has programs of its own, which follow those of the pieces before it."""
    return sum(-(-piece.rows // program_rows) for piece in pieces.each[:number])


@triton.jit
def find_panels(words, panels, PIECE: tl.constexpr):
    """Where the codes, the scales and the factors of those panels begin."""
    words = words.to(tl.pointer_type(tl.uint32))
    return (
        words + PIECE.codes + panels * PIECE.codes_stride,
        words + PIECE.scales + panels * PIECE.scales_stride,
        words + PIECE.factors + panels * PIECE.format.factor_lanes,
    )


@triton.jit
def load_step(words, panels, steps, live, PIECE: tl.constexpr, lanes=None):
    """Starts to read the units that make up each thread's step, which is 32 columns."""
    FORMAT: tl.constexpr = PIECE.format
    UNITS: tl.constexpr = STEP // FORMAT.unit_depth
    codes, scales, _ = find_panels(words, panels, PIECE)
    loaded = ()
    for unit in tl.static_range(UNITS):
        loaded += (load_units(codes, scales, steps * UNITS + unit, live, FORMAT, lanes),)
    return loaded


@triton.jit
def with_factors(sums, words, rows, PIECE: tl.constexpr):
    if PIECE.format.factor_lanes:
        factors = find_panels(words, rows // LANES, PIECE)[2]
        sums *= as_float(tl.load(factors + rows % PIECE.format.factor_lanes))
    return sums


@triton.jit
def load_weights(words, grids, panels, step, PIECE: tl.constexpr, DEPTH: tl.constexpr):
    """The panels' `step`-th DEPTH columns, as FP32 [rows, DEPTH]. Panels past the end repeat the last.

    The unpackers rely on a grid of at most two dimensions.
    """
    FORMAT: tl.constexpr = PIECE.format
    codes, scales, factors = find_panels(words, tl.minimum(panels, (PIECE.rows - 1) // LANES), PIECE)
    left = PIECE.depth - step * DEPTH if PIECE.depth % DEPTH else DEPTH
    weights = load_values(codes, scales, grids, step, left, FORMAT, DEPTH)
    if FORMAT.factor_lanes:
        weights *= load_floats(factors, FORMAT.factor_lanes)
    return weights


@triton.jit(do_not_specialize=["first_row", "count"])
def _expand(words, grids, out, first_row, count, PIECE: tl.constexpr, BLOCK: tl.constexpr, PANELS: tl.constexpr):
    panels = first_row // LANES + tl.program_id(0) * PANELS + tl.arange(0, PANELS)
    weights = load_weights(words, grids, panels, tl.program_id(1), PIECE, BLOCK)
    rows = (tl.program_id(0) * PANELS * LANES + tl.arange(0, PANELS * LANES)).to(tl.int64)[:, None]
    depths = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + rows * PIECE.depth + depths, weights, (rows < count) & (depths < PIECE.depth))


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _look_up(words, grids, ids, out, PIECE: tl.constexpr, BLOCK: tl.constexpr, FOLDS: tl.constexpr):
    """Decodes a block of a whole panel, and keeps the rows that are the token's."""
    BLOCKS: tl.constexpr = triton.cdiv(PIECE.depth, BLOCK)
    token, block = tl.program_id(0), tl.program_id(1) % BLOCKS
    first_row = tl.load(ids + token) * FOLDS
    panel = first_row // LANES + tl.program_id(1) // BLOCKS
    weights = load_weights(words, grids, panel + tl.arange(0, 1), block, PIECE, BLOCK)
    folds = (panel * LANES - first_row + tl.arange(0, LANES))[:, None]
    depths = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    own = (folds >= 0) & (folds < FOLDS) & (depths < PIECE.depth)
    tl.store(out + (token.to(tl.int64) * FOLDS + folds) * PIECE.depth + depths, weights, own)
