"""The terms in which a family says what part of a tensor a rank of a tensor-parallel group holds.

A block's first matrices are cut by rows and its last one by columns, so its output is a sum over the ranks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kt_service.checkpoint.formats import FP8_BLOCK, PANEL_ROWS, Matrix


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
        """Cuts a BF16 or FP8 matrix together with its scales."""
        if self == WHOLE:
            return matrix
        panels = tuple(_in_units(rows, PANEL_ROWS) for rows in self.rows)
        blocks = Cut(panels, self.columns and _in_units(self.columns, FP8_BLOCK))
        scales = None if matrix.scales is None else blocks.of(matrix.scales)
        factors = None if matrix.factors is None else Cut(self.rows).of(matrix.factors)
        return Matrix(matrix.encoding, self.of(matrix.codes), scales, factors)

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


def _in_units(span: slice, unit: int) -> slice:
    return span if span.stop is None else slice(span.start // unit, -(-span.stop // unit))
