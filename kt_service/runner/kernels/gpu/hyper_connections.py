"""A hyper-connection in two launches. One program would take too long to read the projection, so many share it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.families import deepseek_v4
from kt_service.runner.kernels.hyper_connections import HyperConnection

HC_MULT = tl.constexpr(deepseek_v4.HC_MULT)
MIXES = tl.constexpr(deepseek_v4.MIXES)
SUMS = tl.constexpr(32)  # that a program gives for a token: its share of each mix, then of the streams' squares
BLOCK_TOKENS = tl.constexpr(16)
BLOCK_COLUMNS = tl.constexpr(64)


def hyper_connect(residual: Tensor, delta: Tensor | None, mix: HyperConnection) -> Tensor:
    tokens, hidden, stride = len(residual), len(mix.norm), residual.stride(0)
    shares, block = triton.cdiv(hidden, BLOCK_COLUMNS.value), triton.next_power_of_2(hidden)
    sums = torch.empty(tokens, shares, SUMS.value, dtype=torch.float32, device=residual.device)
    _add_and_project[triton.cdiv(tokens, BLOCK_TOKENS.value), shares](
        residual, stride, delta, 0 if delta is None else delta.stride(0), mix.projection, sums, tokens, HIDDEN=hidden
    )
    out = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=residual.device)
    _mix[(tokens,)](
        residual,
        stride,
        sums,
        mix.scales,
        mix.biases,
        mix.norm,
        out,
        mix.norm_eps,
        mix.eps,
        ROUNDS=mix.rounds,
        HIDDEN=hidden,
        BLOCK_HIDDEN=block,
        SHARES=shares,
        BLOCK_SHARES=triton.next_power_of_2(shares),
        num_warps=min(16, max(1, block // 512)),
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _add_and_project(residual, stride, delta, delta_stride, projection, sums, count, HIDDEN: tl.constexpr):
    tokens = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    mixes = tl.arange(0, SUMS)[None, :]
    inside = (tokens < count) & (columns[None, :] < HIDDEN)
    if delta is not None:
        added = tl.load(delta + tokens * delta_stride + columns[None, :], inside, 0.0)
    products = tl.zeros((BLOCK_TOKENS, SUMS), tl.float32)
    squares = tl.zeros((BLOCK_TOKENS, BLOCK_COLUMNS), tl.float32)
    for stream in tl.static_range(HC_MULT):
        places = residual + tokens * stride + stream * HIDDEN + columns[None, :]
        x = tl.load(places, inside, 0.0)
        weights = projection + (mixes * HC_MULT + stream) * HIDDEN + columns[:, None]
        block = tl.load(weights, (mixes < MIXES) & (columns[:, None] < HIDDEN), 0.0)
        if delta is not None:
            x += added * tl.load(residual + tokens * stride + HC_MULT * HIDDEN + stream, tokens < count, 0.0)
            tl.store(places, x, inside)
        products = tl.dot(x, block, products, input_precision="tf32x3")
        squares += x * x
    own = sums + (tokens * tl.num_programs(1) + tl.program_id(1)) * SUMS
    tl.store(own + mixes, tl.where(mixes < MIXES, products, squares.sum(1)[:, None]), tokens < count)


@triton.jit
def _mix(
    residual,
    stride,
    sums,
    scales,
    biases,
    norm,
    out,
    norm_eps,
    eps,
    ROUNDS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCK_SHARES: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    residual += token * stride
    streams, columns, shares = tl.arange(0, HC_MULT), tl.arange(0, BLOCK_HIDDEN), tl.arange(0, BLOCK_SHARES)
    inside = columns < HIDDEN
    values = ()
    for stream in tl.static_range(HC_MULT):
        values += (tl.load(residual + stream * HIDDEN + columns, inside, 0.0),)  # type: ignore[assignment]

    sums += (token * SHARES + shares) * SUMS
    live = shares < SHARES
    factor = tl.rsqrt(tl.load(sums + MIXES, live, 0.0).sum(0) / (HC_MULT * HIDDEN) + norm_eps)
    into = _mixes(sums, live, factor, scales, biases, streams)
    out_of = _mixes(sums, live, factor, scales, biases, streams + HC_MULT)
    among = _mixes(sums, live, factor, scales, biases, tl.arange(0, HC_MULT * HC_MULT) + 2 * HC_MULT)

    x = _weighted_sum(values, tl.sigmoid(into) + eps)
    x *= tl.rsqrt((x * x).sum(0) / HIDDEN + norm_eps) * tl.load(norm + columns, inside, 0.0)
    tl.store(out + token * HIDDEN + columns, x, inside)

    matrix = among.reshape(HC_MULT, HC_MULT)
    matrix = tl.exp(matrix - matrix.max(1)[:, None])
    matrix = matrix / matrix.sum(1)[:, None] + eps
    matrix /= matrix.sum(0)[None, :] + eps
    for _ in range(ROUNDS - 1):
        matrix /= matrix.sum(1)[:, None] + eps
        matrix /= matrix.sum(0)[None, :] + eps

    tl.debug_barrier()  # every thread has read the old streams
    for stream in tl.static_range(HC_MULT):
        weights = tl.where(streams[None, :] == stream, matrix, 0.0).sum(1)
        tl.store(residual + stream * HIDDEN + columns, _weighted_sum(values, weights), inside)
    tl.store(residual + HC_MULT * HIDDEN + streams, 2 * tl.sigmoid(out_of))


@triton.jit
def _mixes(sums, live, factor, scales, biases, numbers):
    projected = tl.load(sums[:, None] + numbers[None, :], live[:, None], 0.0).sum(0)
    return projected * factor * tl.load(scales + numbers) + tl.load(biases + numbers)


@triton.jit
def _weighted_sum(values, weights):
    """Multiplies by scalars. A [streams, hidden] tile would get the weights' layout, whole in every thread."""
    total = tl.zeros_like(values[0])
    for stream in tl.static_range(HC_MULT):
        total += values[stream] * tl.where(tl.arange(0, HC_MULT) == stream, weights, 0.0).sum(0)
    return total
