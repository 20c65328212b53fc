"""Gemma's further norms on the engine's kernels."""

from torch import Tensor

from kt_service.runner.kernels.cpu.backend import CpuBackend, as_bf16


def norm_values(kernels: CpuBackend, values: Tensor, head_dim: int, eps: float) -> None:
    kernels.dense.norm_heads(values.unflatten(1, (-1, head_dim)).numpy(), eps)


def split_branches(
    kernels: CpuBackend, residual: Tensor, delta: Tensor, weights: Tensor, eps: float
) -> tuple[Tensor, ...]:
    return tuple(map(as_bf16, kernels.dense.split_branches(residual.numpy(), delta.numpy(), weights.numpy(), eps)))


def join_branches(
    kernels: CpuBackend, residual: Tensor, dense: Tensor, routed: Tensor, weights: Tensor, scale: Tensor, eps: float
) -> Tensor:
    kernels.dense.join_branches(residual.numpy(), dense.numpy(), routed.numpy(), weights.numpy(), scale.item(), eps)
    return dense
