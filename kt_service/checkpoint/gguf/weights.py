"""A model's weights as a GGUF holds them. They read as they were before the conversion, with no code changed."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from kt_service.checkpoint.formats import BF16, Matrix, exact_values, from_gguf
from kt_service.checkpoint.gguf.header import as_bytes
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.common.errors import StartError


class Order(NamedTuple):
    """From `start` on, the file has an axis as [any, outer, inner, run], and the model as [any, inner, outer, run]."""

    outer: int = 1
    inner: int = 1
    run: int = 1
    start: int = 0

    def places(self, count: int) -> np.ndarray:
        """Where the file has each of the model's `count` items."""
        places = np.arange(count)
        places[self.start :] = places[self.start :].reshape(-1, self.outer, self.inner, self.run).swapaxes(1, 2).ravel()
        return places


class Changes(NamedTuple):
    """What the conversion did to a weight."""

    rows: Order | None = None
    columns: Order | None = None
    values: Literal["plus one", "negated exp"] | None = None  # of a vector
    first_row: int = 0  # in a tensor that joins several weights


UNCHANGED = Changes()


@dataclass(frozen=True)
class GgufWeight(StoredWeight):
    """`codes` is the GGUF's tensor, scales and all."""

    changes: Changes = UNCHANGED

    def read_bf16(self) -> np.ndarray:
        return self.read_rows_bf16(0, slice(None)) if len(self.shape) == 2 else self.read_exact().astype(bfloat16)

    def read_exact(self) -> np.ndarray:
        if self.encoding != BF16:
            return exact_values(self.read_matrix(), np.float32)
        rows = self.codes.read().reshape(-1, *self.shape[1:])[self._rows_in_file(self.shape[0])]
        values = self._with_columns_back(rows).astype(np.int32 if rows.dtype.kind == "i" else np.float32)
        if self.changes.values == "negated exp":
            with np.errstate(divide="ignore", invalid="ignore"):  # a rate may have been rounded to 0
                return np.log(-values)
        return values - 1 if self.changes.values == "plus one" else values

    def read_matrix(self) -> Matrix:
        return self.read(0, slice(None))

    def read(self, place: int, rows: slice) -> Matrix:
        height, depth = self.shape[-2:]
        chosen = self._rows_in_file(height)[rows] + place * height
        first, count = int(chosen.min()), int(np.ptp(chosen)) + 1
        if self.encoding == BF16:
            span = self.codes.read_bf16(first * depth, count * depth)
        else:
            tensor = as_bytes(self.codes)
            span = tensor.read(first * tensor.shape[-1], count * tensor.shape[-1])
        stored = span.reshape(count, -1)
        if self.changes.rows or count > len(chosen):
            stored = stored[chosen - first]
        if self.encoding == BF16:
            return Matrix(BF16, self._with_columns_back(stored))

        try:
            matrix = from_gguf(self.codes.dtype, stored)
        except ValueError as error:
            raise StartError(f"{self.codes}: {error}; download the file again, or use another release") from None
        assert matrix.scales is not None
        factors = self._factors(self.factors, place, range(len(chosen))) if self.factors else matrix.factors
        codes, scales = map(self._with_columns_back, (matrix.codes, matrix.scales))
        return Matrix(matrix.encoding, codes, scales, factors)

    def _rows_in_file(self, height: int) -> np.ndarray:
        return (self.changes.rows.places(height) if self.changes.rows else np.arange(height)) + self.changes.first_row

    def _with_columns_back(self, rows: np.ndarray) -> np.ndarray:
        """A run of columns is whole groups, so codes and scales move alike."""
        if not (order := self.changes.columns):
            return rows
        runs = rows.reshape(len(rows), order.outer, order.inner, -1).swapaxes(1, 2)
        return np.ascontiguousarray(runs).reshape(rows.shape)
