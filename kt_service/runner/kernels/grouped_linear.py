"""Several matrices of one shape, each with an input of its own."""

from dataclasses import replace

import torch
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.torch_backend import TorchBackend


class GroupedLinear:
    def __init__(self, kernels: TorchBackend, stacked: Matrix, groups: int) -> None:
        def part(group: int) -> Matrix:
            arrays = {name: getattr(stacked, name) for name in ("codes", "scales", "factors")}
            rows = {name: a.reshape(groups, -1, *a.shape[1:])[group] for name, a in arrays.items() if a is not None}
            return replace(stacked, **rows)

        self._kernels = kernels
        self._matrices = [kernels.load_matrix([part(group)]) for group in range(groups)]

    def __call__(self, x: Tensor) -> Tensor:
        """BF16 [rows, groups * in] to BF16 [rows, groups * out]."""
        inputs = zip(x.chunk(len(self._matrices), 1), self._matrices, strict=True)
        return torch.cat([self._kernels.linear(part.contiguous(), matrix) for part, matrix in inputs], 1).bfloat16()
