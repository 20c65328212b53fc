"""One weight of a model as the tensors that hold it, read into the engine's form with no code changed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kt_service import _engine
from kt_service.checkpoint.formats import BF16, E8M0, FP8_BLOCK, PANEL_ROWS, Encoding, Matrix, exact_values, expand
from kt_service.checkpoint.tensor_files import StoredTensor
from kt_service.common.errors import StartError


@dataclass(frozen=True)
class StoredWeight:
    shape: tuple[int, ...]  # [..., rows, depth], however the tensors are shaped
    encoding: Encoding
    codes: StoredTensor
    scales: StoredTensor | None = None
    factors: StoredTensor | None = None  # one for each row, for each matrix, or for all
    factors_divide: bool = False
    transposed: bool = False

    @property
    def format(self) -> str:
        return self.encoding.format

    @property
    def tensors(self) -> list[StoredTensor]:
        return [tensor for tensor in (self.codes, self.scales, self.factors) if tensor]

    def moved(self, move: Callable[[StoredTensor], StoredTensor]) -> Self:
        """The same weight, with each tensor replaced by a copy."""
        held: dict[str, Any] = {name: move(it) for name, it in vars(self).items() if isinstance(it, StoredTensor)}
        return replace(self, **held)

    def read_bf16(self) -> np.ndarray:
        """The whole of a vector or of a single matrix."""
        if self.encoding == BF16:
            return self.codes.read_bf16(0, math.prod(self.shape)).reshape(self.shape)
        return self.read_rows_bf16(0, slice(None))

    def read_exact(self) -> np.ndarray:
        if self.encoding != BF16:
            return exact_values(self.read(0, slice(None))).astype(np.float32)
        return self.codes.read().astype(np.int32 if self.codes.dtype == "I64" else np.float32).reshape(self.shape)

    def read_matrix(self) -> Matrix:
        """The whole of a single matrix, in its own encoding."""
        if self.encoding == BF16:
            return Matrix(BF16, self.read_bf16())
        matrix = self.read(0, slice(None))
        try:
            _engine.check_finite(matrix)
        except ValueError as error:
            raise StartError(f"{self.codes}: {error}; download the file again, or use another release") from None
        return matrix

    def read_rows_bf16(self, place: int, rows: slice) -> np.ndarray:
        try:
            return expand(self.read(place, rows))[0]
        except ValueError as error:
            raise StartError(f"{self.codes}: {error}; download the file again, or use another release") from None

    def read(self, place: int, rows: slice) -> Matrix:
        """Some rows of the matrix at `place`."""
        height, depth = self.shape[-2:]
        if self.transposed:
            whole = self.codes.read_bf16(place * height * depth, height * depth).reshape(depth, height)
            return Matrix(BF16, np.ascontiguousarray(whole.T[rows]))
        chosen = range(height)[rows]
        if self.encoding == BF16:
            return Matrix(BF16, self._rows(self.codes, place, chosen, as_bf16=True))
        codes = self._rows(self.codes, place, chosen).view(np.uint8)
        scales = self._scales(self.scales, place, chosen) if self.scales else None
        factors = self._factors(self.factors, place, chosen) if self.factors else None
        return Matrix(self.encoding, codes, scales, factors)

    def _rows(self, tensor: StoredTensor, place: int, rows: range, as_bf16: bool = False) -> np.ndarray:
        width = math.prod(tensor.shape) // math.prod(self.shape[:-1])
        read = tensor.read_bf16 if as_bf16 else tensor.read
        span = read((place * self.shape[-2] + rows.start) * width, (rows.stop - rows.start) * width)
        return np.ascontiguousarray(span.reshape(-1, width)[:: rows.step])

    def _scales(self, tensor: StoredTensor, place: int, rows: range) -> np.ndarray:
        if self.encoding.format == "fp8_block":
            height, width = tensor.shape[-2:]
            grid = tensor.read(place * height * width, height * width).reshape(height, width)
            return finite_floats(grid, tensor)[np.array(rows[::PANEL_ROWS]) // FP8_BLOCK]
        scales = self._rows(tensor, place, rows)
        if self.encoding.format == "int4":
            finite_floats(scales, tensor)
            if scales.shape[1] == 1:
                return scales.repeat(math.ceil(self.shape[-1] / self.encoding.int4_group), 1)
        return scales

    def _factors(self, tensor: StoredTensor, place: int, rows: range) -> np.ndarray:
        count = math.prod(tensor.shape)
        if count == math.prod(self.shape[:-1]):
            factors = finite_floats(self._rows(tensor, place, rows).ravel(), tensor)
        else:
            factors = finite_floats(tensor.read(place % count, 1), tensor).repeat(len(rows))
        with np.errstate(divide="ignore", over="ignore"):
            return finite_floats(1 / factors, tensor) if self.factors_divide else factors


def finite_floats(scales: np.ndarray, tensor: StoredTensor) -> np.ndarray:
    floats = E8M0[scales.view(np.uint8)] if scales.itemsize == 1 else scales.astype(np.float32)
    if not np.isfinite(floats).all():
        raise StartError(f"{tensor} gives a NaN or infinite scale; download the file again, or use another release")
    return floats
