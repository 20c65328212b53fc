"""The runner's operations on Triton kernels, for `--gpu-kernels triton`."""

from collections.abc import Sequence
from importlib import import_module
from itertools import groupby

import torch
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.gpu import attention as gqa
from kt_service.runner.kernels.gpu import routing, rows
from kt_service.runner.kernels.gpu.matrices import (
    TILE_PRODUCT_ROWS,
    Fp8Matrix,
    expand_rows,
    tile_product,
    vector_product,
)
from kt_service.runner.kernels.torch_backend import Operation, TorchBackend

SLAB_WEIGHTS = 1 << 25  # the most that are expanded at once

StackedMatrix = list[Tensor | Fp8Matrix]  # a stacked matrix, cut where its parts change between BF16 and FP8


class TritonBackend(TorchBackend):
    name = "triton"
    add_norm = staticmethod(rows.add_norm)
    activate = staticmethod(rows.activate)
    rope_and_cache = staticmethod(gqa.rope_and_cache)
    attention = staticmethod(gqa.attention)
    route = staticmethod(routing.route)

    def operation(self, reference: Operation) -> Operation:
        package, _, file = reference.__module__.rpartition(".")
        return getattr(import_module(f"{package}.gpu.{file}"), reference.__name__)

    def load_matrix(self, parts: Sequence[Matrix]) -> StackedMatrix:
        pieces: StackedMatrix = []
        for is_fp8, run in groupby(parts, lambda part: part.encoding.format in ("fp8", "fp8_block")):
            alike = list(run)
            pieces.append(Fp8Matrix.stack(alike, self.device) if is_fp8 else super().load_matrix(alike))
        return pieces

    def load_table(self, matrix: Matrix) -> StackedMatrix:
        return [super().load_table(matrix)]

    def embed(self, ids: Tensor, matrix: StackedMatrix) -> Tensor:
        (table,) = matrix
        return expand_rows(table, ids).float() if isinstance(table, Fp8Matrix) else super().embed(ids, table)

    def linear(self, x: Tensor, matrix: StackedMatrix) -> Tensor:
        products = [self._product(x, piece) for piece in matrix]
        return products[0] if len(products) == 1 else torch.cat(products, 1)

    def _product(self, x: Tensor, matrix: Tensor | Fp8Matrix) -> Tensor:
        if len(x) == 1:
            return vector_product(x, matrix)
        if not isinstance(matrix, Fp8Matrix):
            return super().linear(x, matrix)
        if len(x) <= TILE_PRODUCT_ROWS:
            return tile_product(x, matrix)
        width, depth = matrix.codes.shape
        slabs = torch.arange(width, dtype=torch.int32, device=x.device).split(SLAB_WEIGHTS // depth // 128 * 128)
        if len(slabs) == 1:
            return super().linear(x, expand_rows(matrix, slabs[0]))
        out = torch.empty(len(x), width, dtype=torch.float32, device=x.device)
        for ids, columns in zip(slabs, out.split(len(slabs[0]), 1), strict=True):
            columns.copy_(super().linear(x, expand_rows(matrix, ids)))
        return out
