"""The gated residual on the engine's kernels."""

from torch import Tensor

from kt_service.runner.kernels.cpu.backend import CpuBackend, array_of, as_bf16, bits_of
from kt_service.runner.kernels.hyper_connections import TAIL


def norm_streams(kernels: CpuBackend, residual: Tensor, delta: Tensor | None, norm: Tensor, eps: float) -> Tensor:
    return as_bf16(kernels.dense.norm_streams(residual.numpy(), array_of(delta), norm.numpy(), eps))


def activate_gates(kernels: CpuBackend, projected: Tensor, residual: Tensor, rank: int, streams: int) -> Tensor:
    return as_bf16(kernels.dense.activate_gates(projected.numpy(), residual.numpy()[:, -TAIL:], rank, streams))


def gated_mean(kernels: CpuBackend, normed: Tensor, gates: Tensor, streams: int) -> Tensor:
    return as_bf16(kernels.dense.gated_mean(bits_of(normed), gates.numpy(), streams))
