"""MLA's products with `up`, on the engine's matrices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kt_service import _engine
from kt_service.checkpoint.cuts import COLUMN_STEP, Cut
from kt_service.checkpoint.formats import BF16, Matrix, expand
from kt_service.runner.kernels import latent_up as reference
from kt_service.runner.kernels.cpu.backend import CpuBackend, Stack
from kt_service.runner.kernels.latent_up import Halves
from kt_service.runner.kernels.torch_backend import TorchBackend, stored_bytes


class LatentUp(reference.LatentUp):
    """Each head has two of the engine's matrices, laid out as `Halves`, since those are what decoding multiplies by.

    The engine cannot multiply by a transpose. So the keys of a whole `up` are transposed while loading, into BF16.
    """

    def __new__(cls, kernels: CpuBackend, up: Matrix | Halves, heads: int, nope: int) -> Any:
        return super().__new__(cls) if _fits_engine(up, heads, nope) else reference.LatentUp(kernels, up, heads, nope)

    def __init__(self, kernels: CpuBackend, up: Matrix | Halves, heads: int, nope: int) -> None:
        self._kernels, self._nope = kernels, nope
        if isinstance(up, Halves):
            keys, values = (_of_each_head(half, heads, slice(None)) for half in up)
        else:
            rows = _of_each_head(up, heads, slice(nope))
            keys = (Matrix(BF16, np.ascontiguousarray(expand(part)[0].T)) for part in rows)
            values = _of_each_head(up, heads, slice(nope, None))
        self._keys, self._values = list(map(_engine.DenseMatrix, keys)), list(map(_engine.DenseMatrix, values))

    @staticmethod
    def bytes_for(kernels: TorchBackend, up: Matrix | Halves, heads: int, nope: int) -> int:
        if not _fits_engine(up, heads, nope):
            return reference.LatentUp.bytes_for(kernels, up, heads, nope)
        if isinstance(up, Halves):
            return sum(map(stored_bytes, up))
        rows, rank = up.shape
        return 2 * heads * nope * rank + stored_bytes(up) * (rows - heads * nope) // rows

    def absorb(self, q_nope: Tensor, out: Tensor) -> None:
        self._multiply(q_nope, self._keys, out)

    def values(self, latents: Tensor, out: Tensor) -> None:
        self._multiply(latents, self._values, out)

    def expand(self, latents: Tensor, out: Tensor) -> None:
        every_row = np.arange(latents.shape[1], dtype=np.int32)
        for head, keys in enumerate(self._keys):
            torch.mm(latents, torch.from_numpy(keys.embed(every_row)), out=out[:, head, : self._nope])
        self._multiply(latents, self._values, out[..., self._nope :])

    def _multiply(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        rows = x.to(torch.bfloat16, memory_format=torch.contiguous_format).flatten(1)
        out.copy_(self._kernels.linear(rows, matrices).view(out.shape))


def _fits_engine(up: Matrix | Halves, heads: int, nope: int) -> bool:
    """Every published model's sizes do."""
    rows, rank = (up.values if isinstance(up, Halves) else up).shape
    return not (nope % COLUMN_STEP or rank % COLUMN_STEP or rows // heads % _engine.PANEL_ROWS)


def _of_each_head(matrix: Matrix, heads: int, rows: slice) -> Iterator[Matrix]:
    height = len(matrix.codes) // heads
    for first in range(0, heads * height, height):
        own = range(first, first + height)[rows]
        yield Cut((slice(own.start, own.stop),)).of_matrix(matrix)
