"""Gemma's further norms on Triton: one launch for the values, one before the MoE's branches and one after them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.gpu.rows import block_of


def norm_values(values: Tensor, head_dim: int, eps: float) -> None:
    _norm_values[len(values), values.shape[1] // head_dim](values, values.stride(0), float(eps), head_dim, num_warps=1)


def with_keys_as_values(qk: Tensor, kv_heads: int, head_dim: int, eps: float) -> Tensor:
    heads = qk.shape[1] // head_dim
    qkv = qk.new_empty(len(qk), (heads + kv_heads) * head_dim)
    _with_keys_as_values[len(qk), heads](qk, qk.stride(0), float(eps), qkv, heads, kv_heads, head_dim, num_warps=1)
    return qkv


def split_branches(residual: Tensor, delta: Tensor, weights: Tensor, eps: float) -> tuple[Tensor, ...]:
    tokens, hidden = residual.shape
    outs = tuple(residual.new_empty(tokens, hidden, dtype=torch.bfloat16) for _ in range(3))
    _split_branches[(tokens,)](
        residual, residual.stride(0), delta, delta.stride(0), weights, float(eps), *outs, hidden,
        num_warps=_warps_for(hidden),
    )  # fmt: skip
    return outs


def join_branches(
    residual: Tensor, dense: Tensor, routed: Tensor, weights: Tensor, scale: Tensor, eps: float
) -> Tensor:
    tokens, hidden = residual.shape
    _join_branches[(tokens,)](
        residual, residual.stride(0), dense, dense.stride(0), routed, routed.stride(0), weights, scale, float(eps),
        hidden, num_warps=_warps_for(hidden),
    )  # fmt: skip
    return dense


def _warps_for(hidden: int) -> int:
    return min(16, max(1, block_of(hidden) // 256))


@triton.jit
def _unit(x, eps, WIDTH: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


@triton.jit
def _norm_values(values, stride, eps, HEAD_DIM: tl.constexpr):
    dims = tl.arange(0, block_of(HEAD_DIM))
    values += tl.program_id(0).to(tl.int64) * stride + tl.program_id(1) * HEAD_DIM + dims
    tl.store(values, _unit(tl.load(values, dims < HEAD_DIM, 0.0), eps, HEAD_DIM), dims < HEAD_DIM)


@triton.jit
def _with_keys_as_values(qk, stride, eps, qkv, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, block_of(HEAD_DIM))
    x = tl.load(qk + token * stride + head * HEAD_DIM + dims, dims < HEAD_DIM, 0.0)
    qkv += (token * (HEADS + KV_HEADS) + head) * HEAD_DIM + dims
    tl.store(qkv, x, dims < HEAD_DIM)
    tl.store(qkv + KV_HEADS * HEAD_DIM, _unit(x, eps, HEAD_DIM), (dims < HEAD_DIM) & (head >= HEADS - KV_HEADS))


@triton.jit
def _split_branches(residual, stride, delta, delta_stride, weights, eps, first, second, third, HIDDEN: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block_of(HIDDEN))
    residual, weights, inside = residual + token * stride + columns, weights + columns, columns < HIDDEN
    # Every load comes before the first sum, so that their latencies overlap.
    x, added = tl.load(residual, inside, 0.0), tl.load(delta + token * delta_stride + columns, inside, 0.0)
    added_gain, first_gain = tl.load(weights, inside, 0.0), tl.load(weights + HIDDEN, inside, 0.0)
    second_gain, third_gain = tl.load(weights + 2 * HIDDEN, inside, 0.0), tl.load(weights + 3 * HIDDEN, inside, 0.0)
    x += _unit(added, eps, HIDDEN) * added_gain
    tl.store(residual, x, inside)
    x, places = _unit(x, eps, HIDDEN), token * HIDDEN + columns
    tl.store(first + places, x * first_gain, inside)
    tl.store(second + places, x * second_gain, inside)
    tl.store(third + places, x * third_gain, inside)


@triton.jit
def _join_branches(
    residual, stride, dense, dense_stride, routed, routed_stride, weights, scale, eps, HIDDEN: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block_of(HIDDEN))
    residual, dense = residual + token * stride + columns, dense + token * dense_stride + columns
    weights, inside = weights + columns, columns < HIDDEN
    x, factor = tl.load(residual, inside, 0.0), tl.load(scale)
    own, others = tl.load(dense, inside, 0.0), tl.load(routed + token * routed_stride + columns, inside, 0.0)
    own_gain, others_gain = tl.load(weights, inside, 0.0), tl.load(weights + HIDDEN, inside, 0.0)
    gain = tl.load(weights + 2 * HIDDEN, inside, 0.0) * factor
    both = _unit(own, eps, HIDDEN) * own_gain + _unit(others, eps, HIDDEN) * others_gain
    tl.store(dense, _unit(both, eps, HIDDEN) * gain, inside)
    tl.store(residual, x * factor, inside)
