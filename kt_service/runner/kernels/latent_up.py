"""MLA's products with `up`, the matrix that makes each head's key and value from the latent."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.torch_backend import TorchBackend, stack_bf16


class Halves(NamedTuple):
    """`up` as a GGUF has it."""

    keys: Matrix  # [heads * rank, nope]: each head's rows are transposed
    values: Matrix  # [heads * value, rank]


def matrices_of(up: Matrix | Halves) -> tuple[Matrix, ...]:
    return up if isinstance(up, Halves) else (up,)


def mla_dtype(device: torch.device) -> torch.dtype:
    """Few CPUs multiply BF16 quickly."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


class LatentUp:
    """`up` is [heads * (nope + value), rank]: for each head, the key's rows and then the value's.

    Each product fills `out`, which is [tokens, heads, dims].
    """

    def __init__(self, kernels: TorchBackend, up: Matrix | Halves, heads: int, nope: int) -> None:
        def by_head(matrix: Matrix) -> Tensor:
            return stack_bf16([matrix]).unflatten(0, (heads, -1))

        whole = torch.cat((by_head(up.keys).mT, by_head(up.values)), 1) if isinstance(up, Halves) else by_head(up)
        self._up, self._nope = whole.to(kernels.device, mla_dtype(kernels.device)), nope

    @staticmethod
    def bytes_for(kernels: TorchBackend, up: Matrix | Halves, heads: int, nope: int) -> int:
        """What one that is made with these arguments holds."""
        return sum(math.prod(matrix.shape) for matrix in matrices_of(up)) * mla_dtype(kernels.device).itemsize

    def absorb(self, q_nope: Tensor, out: Tensor) -> None:
        """Takes each head's query into the latent's space."""
        torch.bmm(q_nope.transpose(0, 1), self._up[:, : self._nope], out=out.transpose(0, 1))

    def values(self, latents: Tensor, out: Tensor) -> None:
        """Makes each head's value from a latent of its own."""
        torch.bmm(latents.transpose(0, 1), self._up[:, self._nope :].mT, out=out.transpose(0, 1))

    def expand(self, latents: Tensor, out: Tensor) -> None:
        """Makes every head's key and value from latents [tokens, rank]."""
        torch.mm(latents, self._up.flatten(0, 1).T, out=out.flatten(1))
