"""Gemma's norms beyond those before each block: on the values, on each block's output, and on each branch of the MoE.

All arguments are FP32, and their rows are contiguous.
"""

import torch
from torch import Tensor


def norm_values(values: Tensor, head_dim: int, eps: float) -> None:
    """Gives each head of values [tokens, heads * head_dim] an RMS of 1, in place."""
    heads = values.unflatten(1, (-1, head_dim))
    heads.mul_(_inverse_rms(heads, eps))


def with_keys_as_values(qk: Tensor, kv_heads: int, head_dim: int, eps: float) -> Tensor:
    """Gives FP32 rows of q and k with values behind them: each key, as `norm_values` would leave it."""
    qkv = torch.cat((qk, qk[:, -kv_heads * head_dim :]), 1)
    norm_values(qkv[:, qk.shape[1] :], head_dim, eps)
    return qkv


def split_branches(residual: Tensor, delta: Tensor, weights: Tensor, eps: float) -> tuple[Tensor, ...]:
    """Adds delta's norm to the residual in place, and gives three norms of that in BF16. It may change delta.

    `weights` is [4, hidden]: that of delta's norm, and then one for each result.
    """
    residual.addcmul_(delta.mul_(_inverse_rms(delta, eps)), weights[0])
    unit = torch.mul(residual, _inverse_rms(residual, eps), out=delta)
    return tuple((unit * weight).bfloat16() for weight in weights[1:])


def join_branches(
    residual: Tensor, dense: Tensor, routed: Tensor, weights: Tensor, scale: Tensor, eps: float
) -> Tensor:
    """Gives the norm of the sum of the two branches' norms, in dense's memory. It may change `routed`.

    `weights` is [3, hidden]: dense's, routed's and the sum's. The layer's `scale` multiplies the result, and the
    residual in place.
    """
    residual.mul_(scale)
    dense.mul_(_inverse_rms(dense, eps)).mul_(weights[0]).addcmul_(routed.mul_(_inverse_rms(routed, eps)), weights[1])
    return dense.mul_(_inverse_rms(dense, eps) * scale).mul_(weights[2])


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
