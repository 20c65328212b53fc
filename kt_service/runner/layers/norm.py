"""The join between two blocks: the residual add and the RMS norm, as one operation."""

from dataclasses import dataclass

from torch import Tensor

from kt_service.runner.kernels.torch_backend import TorchBackend


@dataclass(frozen=True)
class AddNorm:
    kernels: TorchBackend
    weight: Tensor
    delta_scale: float
    eps: float

    def __call__(self, residual: Tensor, delta: Tensor | None) -> Tensor:
        """Adds the last block's output to the residual in place, and returns the next block's BF16 input."""
        return self.kernels.add_norm(residual, delta, self.delta_scale, self.weight, self.eps)


class AddCentredNorm(AddNorm):
    """LayerNorm without a bias. Only such norms read the residual, so it can lose its mean for good."""

    def __call__(self, residual: Tensor, delta: Tensor | None) -> Tensor:
        if delta is not None:
            residual.add_(delta, alpha=self.delta_scale)
        return super().__call__(residual.sub_(residual.mean(-1, keepdim=True)), None)
