"""Gemma's further norms on the engine's kernels."""

import torch
from torch import Tensor

from kt_service.runner.kernels.cpu.backend import CpuBackend, as_bf16


def norm_values(kernels: CpuBackend, values: Tensor, head_dim: int, eps: float) -> None:
    kernels.dense.norm_heads(values.unflatten(1, (-1, head_dim)).numpy(), eps)


def with_keys_as_values(kernels: CpuBackend, qk: Tensor, kv_heads: int, head_dim: int, eps: float) -> Tensor:
    qkv = torch.cat((qk, qk[:, -kv_heads * head_dim :]), 1)
    norm_values(kernels, qkv[:, qk.shape[1] :], head_dim, eps)
    return qkv


def split_branches(
    kernels: CpuBackend, residual: Tensor, delta: Tensor, weights: Tensor, eps: float
) -> tuple[Tensor, ...]:
    return tuple(map(as_bf16, kernels.dense.split_branches(residual.numpy(), delta.numpy(), weights.numpy(), eps)))


def join_branches(
    kernels: CpuBackend, residual: Tensor, dense: Tensor, routed: Tensor, weights: Tensor, scale: Tensor, eps: float
) -> Tensor:
    kernels.dense.join_branches(residual.numpy(), dense.numpy(), routed.numpy(), weights.numpy(), scale.item(), eps)
    return dense
