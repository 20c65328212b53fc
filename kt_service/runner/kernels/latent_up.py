"""MLA's products with `up`, the matrix that makes each head's key and value from the latent."""

import torch
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.torch_backend import TorchBackend, stack_bf16


def mla_dtype(device: torch.device) -> torch.dtype:
    """Few CPUs multiply BF16 quickly."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


class LatentUp:
    """`up` is [heads * (nope + value), rank]: for each head, the key's rows and then the value's.

    Each product fills `out`, which is [tokens, heads, dims].
    """

    def __init__(self, kernels: TorchBackend, up: Matrix, heads: int, nope: int) -> None:
        self._up = stack_bf16([up]).to(kernels.device, mla_dtype(kernels.device)).unflatten(0, (heads, -1))
        self._nope = nope

    def absorb(self, q_nope: Tensor, out: Tensor) -> None:
        """Takes each head's query into the latent's space."""
        torch.bmm(q_nope.transpose(0, 1), self._up[:, : self._nope], out=out.transpose(0, 1))

    def values(self, latents: Tensor, out: Tensor) -> None:
        """Makes each head's value from a latent of its own."""
        torch.bmm(latents.transpose(0, 1), self._up[:, self._nope :].mT, out=out.transpose(0, 1))

    def expand(self, latents: Tensor, out: Tensor) -> None:
        """Makes every head's key and value from latents [tokens, rank]."""
        torch.mm(latents, self._up.flatten(0, 1).T, out=out.flatten(1))
