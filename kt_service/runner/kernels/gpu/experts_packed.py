"""Where a packed expert's parts lie, in a bank or in a layer of the arena.

What depends on a layer's other matrices is told at run time, so a kernel serves all layers that share its own formats.
"""
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kt_service import _engine
from kt_service.runner.kernels.gpu.panels import Format, format_of


class Shape(NamedTuple):
    """What the compiler is told of the choices."""

    experts: int
    top_k: int
    max_rank: int  # 0 in kernels for rows without adapters


class MatrixShape(NamedTuple):
    """The sizes of down, or of gate and up as one matrix. They hold for all layers, and all slices but the last."""

    is_down: bool  # slices cut down along its depth, and gate and up along their outputs
    outputs: int
    depth: int
    slice_span: int  # of the dimension that is cut
    last_slice: int
    biased: bool


class Piece(NamedTuple):
    """Where one slice's part of a matrix lies, and how far it is from panel to panel, in 32-bit words."""

    codes: int
    codes_stride: int
    scales: int
    scales_stride: int
    factors: int
    factors_stride: int
    biases: int
    biases_stride: int


class Packing(NamedTuple):
    """What the compiler is told of one encoding of a matrix."""

    format: Format
    piece: Piece
    last_piece: Piece


class Records(NamedTuple):
    """How to find a matrix's pieces, in words. All are multiples of 16, so Triton compiles once for any values."""

    slice_words: int  # from an expert's record of one slice to that of the next
    slot_words: int  # from a record to the same one of the next slot
    last_slot_words: int  # the same in the last slice
    start: int  # of the piece in its record
    last_start: int


class Kind(NamedTuple):
    """What all layers with the same encodings have in common."""

    gate: Packing
    up: Packing
    down: Packing
    gate_up: Packing | None  # both as one matrix, if they have one encoding
    record_words: int  # of all slices but the last
    in_arena: tuple[Records, Records]  # for gate and up, and for down

    def in_bank(self, slot_bytes: int) -> tuple[Records, Records]:
        """A bank keeps each expert's records together, and the arena each slice's."""
        strides, down = (self.record_words, slot_bytes // 4, slot_bytes // 4), self.in_arena[1]
        return Records(*strides, 0, 0), Records(*strides, down.start, down.last_start)


class Bank(NamedTuple):
    """The experts that one run computes. They lie in a bank, or in a layer of the arena."""

    kind: Kind
    memory: Tensor
    grids: Tensor | None
    records: tuple[Records, Records]
    slot_of: Tensor
    is_arena: bool


def matrix_shapes(layout: _engine.Layout) -> tuple[MatrixShape, MatrixShape]:
    columns, last = layout.layer(0).slices[0].columns, layout.slice_count - 1
    columns += -columns % 128  # even a lone slice spans whole blocks, so two steps that trade lines are both in it
    return (
        MatrixShape(False, 2 * layout.width, layout.hidden, 2 * columns, last, layout.biased),
        MatrixShape(True, layout.hidden, layout.width, columns, last, layout.biased),
    )


def describe(layer: _engine.LayerLayout) -> Kind:
    slices = layer.slices
    first, last = slices[0], slices[-1]
    down_starts = first.down.codes_offset // 4, last.down.codes_offset // 4
    slice_bytes = layer.record_spans(0)[-1][0] // max(1, len(slices) - 1)
    strides = slice_bytes // 4, first.record_bytes // 4, last.record_bytes // 4
    return Kind(
        gate=_packing(first.gate, last.gate),
        up=_packing(first.up, last.up),
        down=_packing(first.down, last.down, *down_starts),
        gate_up=_packing(first.gate_up, last.gate_up) if first.gate_up and last.gate_up else None,
        record_words=first.record_bytes // 4,
        in_arena=(Records(*strides, 0, 0), Records(*strides, *down_starts)),
    )


def _packing(first: _engine.MatrixLayout, last: _engine.MatrixLayout, start: int = 0, last_start: int = 0) -> Packing:
    return Packing(format_of(first), _piece(first, start), _piece(last, last_start))


def _piece(matrix: _engine.MatrixLayout, start: int) -> Piece:
    return Piece(
        codes=matrix.codes_offset // 4 - start,
        codes_stride=matrix.codes_stride // 4,
        scales=matrix.scales_offset // 4 - start,
        scales_stride=matrix.scales_stride // 4,
        factors=matrix.factors_offset // 4 - start,
        factors_stride=matrix.factors_stride // 4,
        biases=matrix.bias_offset // 4 - start,
        biases_stride=matrix.bias_stride // 4,
    )


@triton.jit
def find_panels(bank, records, slots, number, panels, MATRIX: tl.constexpr, PACKING: tl.constexpr):
    """Points to the codes, scales, factors and biases of those panels, in the slots' records of that slice."""
    is_last = number == MATRIX.last_slice
    piece = bank.to(tl.pointer_type(tl.uint32)) + tl.where(is_last, records.last_start, records.start)
    piece += tl.cast(number, tl.int64) * records.slice_words
    piece += slots.to(tl.int64) * tl.where(is_last, records.last_slot_words, records.slot_words)
    parts = ()
    for at in tl.static_range(0, len(PACKING.piece), 2):
        first = tl.where(is_last, PACKING.last_piece[at], PACKING.piece[at])
        parts += (piece + first + panels * tl.where(is_last, PACKING.last_piece[at + 1], PACKING.piece[at + 1]),)
    return parts
