"""Gates on a mixer's output. Each gives BF16 [rows, width], for the projection that follows."""

from torch import Tensor
from torch.nn.functional import silu

from kt_service.runner.kernels.torch_backend import rms_norm


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x is BF16 and gate FP32, both [rows, width]."""
    return gate.sigmoid().mul_(x).bfloat16()


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The RMS norm of each head of x, [rows, heads, dim], times the SiLU of gate, [rows, heads * dim]. All are FP32."""
    return silu(gate).mul_(rms_norm(x, weight, eps).flatten(1)).bfloat16()
