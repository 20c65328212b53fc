"""All the groups' products in one launch."""

import torch
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.gpu.backend import TILE_PRODUCT_ROWS, TritonBackend
from kt_service.runner.kernels.gpu.matrices import Fp8Matrix, expand_rows, tile_product, vector_product


class GroupedLinear:
    def __init__(self, kernels: TritonBackend, stacked: Matrix, groups: int) -> None:
        (self._matrix,), self._groups = kernels.load_matrix([stacked]), groups

    def __call__(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        if len(x) == 1:
            return vector_product(x, matrix).bfloat16()
        if isinstance(matrix, Fp8Matrix):
            if len(x) <= TILE_PRODUCT_ROWS:
                return tile_product(x, matrix).bfloat16()
            matrix = expand_rows(matrix, torch.arange(len(matrix.codes), dtype=torch.int32, device=x.device))
        inputs = x.unflatten(1, (self._groups, -1)).transpose(0, 1)
        return torch.bmm(inputs, matrix.unflatten(0, (self._groups, -1)).mT).transpose(0, 1).flatten(1)
