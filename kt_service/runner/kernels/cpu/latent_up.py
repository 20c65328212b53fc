"""MLA's products with `up`, on the engine's matrices."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from torch import Tensor

from kt_service import _engine
from kt_service.checkpoint.cuts import COLUMN_STEP, Cut
from kt_service.checkpoint.formats import BF16, Matrix, expand
from kt_service.runner.kernels import latent_up as reference
from kt_service.runner.kernels.cpu.backend import CpuBackend, Stack
from kt_service.runner.kernels.latent_up import Halves, matrices_of
from kt_service.runner.kernels.torch_backend import TorchBackend, stored_bytes


class LatentUp(reference.LatentUp):
    """Each head has three of the engine's matrices: its values', its keys', and the transpose of that.

    The engine cannot multiply by a transpose. So whichever the checkpoint lacks is made while loading, in BF16.
    """

    def __init__(self, kernels: CpuBackend, up: Matrix | Halves, heads: int, nope: int) -> None:
        self.kernels = kernels
        parts = matrices_of(up)
        if not _cuts_into_heads(up, heads, nope):
            parts = tuple(Matrix(BF16, expand(part)[0]) for part in parts)
        if isinstance(up, Halves):
            absorbing, values = (list(_of_each_head(half, heads, slice(None))) for half in parts)
            keys = list(map(_transposed, absorbing))
        else:
            keys, values = (list(_of_each_head(parts[0], heads, rows)) for rows in (slice(nope), slice(nope, None)))
            absorbing = list(map(_transposed, keys))
        self._absorbing, self._values = list(map(_loaded, absorbing)), list(map(_loaded, values))
        self._expanding = list(chain.from_iterable(zip(map(_loaded, keys), self._values, strict=True)))

    @staticmethod
    def bytes_for(kernels: TorchBackend, up: Matrix | Halves, heads: int, nope: int) -> int:
        parts, cuts = matrices_of(up), _cuts_into_heads(up, heads, nope)
        stored = sum(stored_bytes(part) if cuts else 2 * part.shape[0] * part.shape[1] for part in parts)
        return stored + 2 * heads * nope * parts[-1].shape[1]

    def absorb(self, q_nope: Tensor, out: Tensor) -> None:
        self._multiply(q_nope.numpy(), self._absorbing, out)

    def values(self, latents: Tensor, out: Tensor) -> None:
        self._multiply(latents.numpy(), self._values, out)

    def expand(self, latents: Tensor, out: Tensor) -> None:
        self._multiply(latents.numpy()[:, None], self._expanding, out)

    def _multiply(self, x: np.ndarray, matrices: Stack, out: Tensor) -> None:
        """Both are FP32, and `out` is contiguous."""
        dense = self.kernels.dense
        dense.linear(dense.round_to_bf16(_padded(x)), matrices, out.view(len(x), -1).numpy())


def _cuts_into_heads(up: Matrix | Halves, heads: int, nope: int) -> bool:
    """Whether it can stay in its encoding. Every published model's sizes allow that."""
    rows, rank = matrices_of(up)[-1].shape
    return not (nope % COLUMN_STEP or rank % COLUMN_STEP or rows // heads % _engine.PANEL_ROWS)


def _of_each_head(matrix: Matrix, heads: int, rows: slice) -> Iterator[Matrix]:
    height = len(matrix.codes) // heads
    for first in range(0, heads * height, height):
        own = range(first, first + height)[rows]
        yield Cut((slice(own.start, own.stop),)).of_matrix(matrix)


def _transposed(matrix: Matrix) -> Matrix:
    return Matrix(BF16, np.ascontiguousarray(expand(matrix)[0].T))


def _loaded(matrix: Matrix) -> _engine.DenseMatrix:
    return _engine.DenseMatrix(Matrix(BF16, _padded(matrix.codes)) if matrix.encoding == BF16 else matrix)


def _padded(rows: np.ndarray) -> np.ndarray:
    missing = -rows.shape[-1] % COLUMN_STEP
    return np.concatenate((rows, np.zeros((*rows.shape[:-1], missing), rows.dtype)), -1) if missing else rows
