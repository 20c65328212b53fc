"""The gated residual on Triton: one launch before, between and after the gate's two products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.hyper_connections import TAIL

MEAN_COLUMNS = 512  # for each program


def norm_streams(residual: Tensor, delta: Tensor | None, norm: Tensor, eps: float) -> Tensor:
    (streams, hidden), delta_stride = norm.shape, 0 if delta is None else delta.stride(0)
    out = residual.new_empty(len(residual), streams * hidden, dtype=torch.bfloat16)
    _norm_streams[len(residual), streams](
        residual, residual.stride(0), delta, delta_stride, norm, float(eps), out, streams, hidden,
        num_warps=min(16, max(1, block_of(hidden) // 512)),
    )  # fmt: skip
    return out


def activate_gates(projected: Tensor, residual: Tensor, rank: int, streams: int) -> Tensor:
    out = projected.new_empty(len(projected), rank, dtype=torch.bfloat16)
    _activate_gates[(len(out),)](
        projected, projected.stride(0), residual[:, -TAIL:], residual.stride(0), out, projected.shape[1], rank, streams
    )
    return out


def gated_mean(normed: Tensor, gates: Tensor, streams: int) -> Tensor:
    tokens, hidden = len(normed), normed.shape[1] // streams
    out = normed.new_empty(tokens, hidden)
    grid = tokens, triton.cdiv(hidden, MEAN_COLUMNS)
    _gated_mean[grid](normed, gates, gates.stride(0), out, streams, hidden, MEAN_COLUMNS)
    return out


@triton.jit
def _norm_streams(residual, stride, delta, delta_stride, norm, eps, out, STREAMS: tl.constexpr, HIDDEN: tl.constexpr):
    token, stream, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, block_of(HIDDEN))
    residual, own, inside = residual + token * stride, stream * HIDDEN + columns, columns < HIDDEN
    x, gains = tl.load(residual + own, inside, 0.0), tl.load(norm + own, inside, 0.0)
    if delta is not None:
        x += tl.load(residual + STREAMS * HIDDEN + stream) * tl.load(
            delta + token * delta_stride + columns, inside, 0.0
        )
        tl.store(residual + own, x, inside)
    tl.store(out + token * (STREAMS * HIDDEN) + own, x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * gains, inside)


@triton.jit
def _activate_gates(
    projected, stride, weights, weights_stride, out, WIDTH: tl.constexpr, RANK: tl.constexpr, STREAMS: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block_of(WIDTH))
    x = tl.load(projected + token * stride + columns, columns < WIDTH, 0.0) / STREAMS
    share = tl.sigmoid(x)
    tl.store(out + token * RANK + columns, x * share, columns < RANK)
    tl.store(weights + token * weights_stride + columns - RANK, 2 * share, (columns >= RANK) & (columns < WIDTH))


@triton.jit
def _gated_mean(normed, gates, stride, out, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < HIDDEN, tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(STREAMS):
        values = tl.load(normed + (token * STREAMS + stream) * HIDDEN + columns, inside, 0.0).to(tl.float32)
        total += values * tl.sigmoid(tl.load(gates + token * stride + stream * HIDDEN + columns, inside, 0.0))
    tl.store(out + token * HIDDEN + columns, total / STREAMS, inside)
