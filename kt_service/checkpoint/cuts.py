"""The terms in which a family says what part of a tensor a rank of a tensor-parallel group holds.

A block's first matrices are cut by rows and its last one by columns, so its output is a sum over the ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from kt_service.checkpoint.formats import PANEL_ROWS, Encoding, Matrix

COLUMN_STEP = 32  # the kernels take matrices whose columns are a multiple of it


@dataclass(frozen=True)
class Cut:
    """A part of a tensor: some spans of its rows, end to end, and one span of its columns."""

    rows: tuple[slice, ...] = (slice(None),)
    columns: slice | None = None

    def of(self, array: np.ndarray) -> np.ndarray:
        """The part of a contiguous array is a contiguous copy, which lets the whole be freed."""
        if self == WHOLE:
            return array
        spans = [array[rows] if self.columns is None else array[rows, self.columns] for rows in self.rows]
        return np.concatenate(spans) if array.flags.c_contiguous or len(spans) > 1 else spans[0]

    def of_matrix(self, matrix: Matrix) -> Matrix:
        """Cuts a matrix together with its scales, and keeps the columns in its `margins` too."""
        if self == WHOLE:
            return matrix
        storage = matrix.encoding.storage
        columns = self.columns and _widened(self.columns, column_step(matrix.encoding))

        def part(array: np.ndarray, rows: tuple[slice, ...], weights: int, size: int) -> np.ndarray:
            """Each run of so many weights takes `size` bytes of a row of the array."""
            runs, items = columns and _in_units(columns, weights), size // array.itemsize
            return Cut(rows, runs and slice(runs.start * items, runs.stop * items)).of(array)

        codes, scales = part(matrix.codes, self.rows, 8, storage.code_bits), matrix.scales
        if scales is not None:
            scale_rows = tuple(_in_units(rows, PANEL_ROWS // storage.scale_lanes) for rows in self.rows)
            scales = part(scales, scale_rows, storage.scale_depth, storage.scale_bytes)
        factors = None if matrix.factors is None else Cut(self.rows).of(matrix.factors)
        return Matrix(matrix.encoding, codes, scales, factors)

    def margins(self, encoding: Encoding, depth: int) -> tuple[int, int]:
        """Where the cut falls inside a group, `of_matrix` keeps so many more columns on the left and on the right.

        The rank multiplies those by zeros.
        """
        if self.columns is None:
            return 0, 0
        own, kept = range(depth)[self.columns], range(depth)[_widened(self.columns, column_step(encoding))]
        return own.start - kept.start, kept.stop - own.stop

    def of_pair(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The factors whose product is this cut of `b @ a`."""
        return Cut(columns=self.columns).of(a), Cut(self.rows).of(b)

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        height = sum(len(range(rows)[span]) for span in self.rows)
        return height, len(range(columns)[self.columns or slice(None)])


WHOLE = Cut()
Cuts = dict[str, Cut]
MixerCuts = tuple[Cuts, dict[str, Any]]  # with the config's fields that count something else on this rank


class IndivisibleError(Exception):
    """The model cannot be divided among that many ranks."""


class Rank:
    def __init__(self, number: int, size: int, num_heads: int) -> None:
        self.number, self.size = number, size
        self.heads = self.share(num_heads, "attention heads")

    def share(self, count: int, what: str, may_repeat: bool = False) -> range:
        """This rank's items among `count`. If they may repeat, several ranks can hold the same one."""
        if count % self.size and not (may_repeat and self.size % count == 0):
            raise IndivisibleError(f"the {count} {what} do not divide among {self.size} ranks")
        first = self.number * count // self.size
        return range(first, first + max(1, count // self.size))


def rows_of(items: range, width: int) -> Cut:
    return stacked_rows((0, items, width))


def columns_of(items: range, width: int) -> Cut:
    return Cut(columns=slice(items.start * width, items.stop * width))


def stacked_rows(*parts: tuple[int, range, int]) -> Cut:
    """Cuts parts that lie one above the other. Each is its count of heads, the rank's heads, and a head's rows."""
    spans, first = [], 0
    for count, items, width in parts:
        spans.append(slice(first + items.start * width, first + items.stop * width))
        first += count * width
    return Cut(tuple(spans))


def column_step(encoding: Encoding) -> int:
    """A matrix can be cut at the multiples of so many columns."""
    storage = encoding.storage
    return max(COLUMN_STEP, storage.scale_depth) if storage.scale_bytes else COLUMN_STEP


def take_rows(matrix: Matrix, rows: np.ndarray) -> Matrix:
    """Where a panel shares its scales, `rows` must be whole panels."""
    scale_rows = rows[::PANEL_ROWS] // PANEL_ROWS if matrix.encoding.storage.scale_lanes == 1 else rows
    scales = None if matrix.scales is None else matrix.scales[scale_rows]
    return Matrix(matrix.encoding, matrix.codes[rows], scales, None if matrix.factors is None else matrix.factors[rows])


def join_rows(parts: Sequence[Matrix]) -> Matrix:
    """Stacks matrices of one encoding. Where a panel shares its scales, all but the last must be whole panels."""
    arrays = ([getattr(part, name) for part in parts] for name in ("codes", "scales", "factors"))
    codes, scales, factors = (None if each[0] is None else np.concatenate(each) for each in arrays)
    return Matrix(parts[0].encoding, cast(np.ndarray, codes), scales, factors)


def _widened(span: slice, unit: int) -> slice:
    units = _in_units(span, unit)
    return slice(units.start * unit, units.stop * unit)


def _in_units(span: slice, unit: int) -> slice:
    return span if span.stop is None else slice(span.start // unit, -(-span.stop // unit))
