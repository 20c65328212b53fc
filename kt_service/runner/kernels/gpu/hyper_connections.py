"""A hyper-connection in two launches. One program would take too long to read the projection, so many share it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.families import deepseek_v4
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.hyper_connections import HyperConnection

HC_MULT = tl.constexpr(deepseek_v4.HC_MULT)
MIXES = tl.constexpr(deepseek_v4.MIXES)
SUMS = tl.constexpr(32)  # that a program gives for a token: its share of each mix, then of the streams' squares
BLOCK_TOKENS, BLOCK_COLUMNS = 16, 64  # a lone token has half the columns, and so more programs


def hyper_connect(residual: Tensor, delta: Tensor | None, mix: HyperConnection) -> Tensor:
    tokens, hidden, stride = len(residual), len(mix.norm), residual.stride(0)
    block_tokens, columns = (1, BLOCK_COLUMNS // 2) if tokens == 1 else (BLOCK_TOKENS, BLOCK_COLUMNS)
    shares = triton.cdiv(hidden, columns)
    sums = torch.empty(tokens, shares, SUMS.value, dtype=torch.float32, device=residual.device)
    _add_and_project[triton.cdiv(tokens, block_tokens), shares](
        residual, stride, delta, 0 if delta is None else delta.stride(0), mix.projection, sums, tokens,
        hidden, block_tokens, columns,
    )  # fmt: skip
    out = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=residual.device)
    _weigh_streams[tokens, 2](
        residual, stride, sums, mix.scales, mix.biases, mix.norm, out, mix.norm_eps, mix.eps,
        mix.rounds, hidden, shares, num_warps=max(4, block_of(hidden) // 1024),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _add_and_project(
    residual, stride, delta, delta_stride, projection, sums, count,
    HIDDEN: tl.constexpr, BLOCK_TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    columns, mixes = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, SUMS)
    live, residual = tokens < count, residual + tokens * stride
    inside, used = live & (columns < HIDDEN), (mixes[:, None] < MIXES) & (columns < HIDDEN)
    projection += mixes[:, None] * HC_MULT * HIDDEN + columns
    streams, blocks = (), ()
    for stream in tl.static_range(HC_MULT):
        streams += (tl.load(residual + stream * HIDDEN + columns, inside, 0.0),)  # type: ignore[assignment]
        if BLOCK_TOKENS == 1:
            blocks += (tl.load(projection + stream * HIDDEN, used, 0.0),)  # type: ignore[assignment]
    if delta is not None:
        streams += (tl.load(delta + tokens * delta_stride + columns, inside, 0.0),)  # type: ignore[assignment]
        sources, streams = streams, ()
        for stream in tl.static_range(HC_MULT):
            x = tl.zeros(inside.shape, tl.float32)
            for source in tl.static_range(HC_MULT + 1):
                x += sources[source] * tl.load(residual + HC_MULT * (HIDDEN + source) + stream, live, 0.0)
            streams += (x,)  # type: ignore[assignment]
        tl.debug_barrier()  # every thread has read the old streams
        for stream in tl.static_range(HC_MULT):
            tl.store(residual + stream * HIDDEN + columns, streams[stream], inside)

    squares = tl.zeros(inside.shape, tl.float32)
    for stream in tl.static_range(HC_MULT):
        squares += streams[stream] * streams[stream]
    if BLOCK_TOKENS == 1:
        terms = tl.zeros((SUMS, COLUMNS), tl.float32)
        for stream in tl.static_range(HC_MULT):
            terms += streams[stream] * blocks[stream]
        products = terms.sum(1)[None, :]
    else:
        tl.debug_barrier()  # the new streams are read again, since a dot's operands would not all fit the registers
        products = tl.zeros((BLOCK_TOKENS, SUMS), tl.float32)
        for first in range(0, HC_MULT * HIDDEN, HIDDEN):
            block, rows = tl.load(projection + first, used, 0.0), tl.load(residual + first + columns, inside, 0.0)
            products = tl.dot(rows, tl.trans(block), products, input_precision="tf32x3")
    own = sums + (tokens * tl.num_programs(1) + tl.program_id(1)) * SUMS + mixes[None, :]
    tl.store(own, tl.where(mixes[None, :] < MIXES, products, squares.sum(1)[:, None]), live)


@triton.jit
def _weigh_streams(
    residual, stride, sums, scales, biases, norm, out, norm_eps, eps,
    ROUNDS: tl.constexpr, HIDDEN: tl.constexpr, SHARES: tl.constexpr,
):  # fmt: skip
    """One program makes a token's input to the block. Sinkhorn's iteration takes as long, so a second one does that."""
    token = tl.program_id(0).to(tl.int64)
    residual += token * stride
    streams, shares = tl.arange(0, HC_MULT), tl.arange(0, block_of(SHARES))
    sums += (token * SHARES + shares) * SUMS
    live = shares < SHARES
    if tl.program_id(1) == 0:
        columns = tl.arange(0, block_of(HIDDEN))
        inside, values = columns < HIDDEN, ()
        for stream in tl.static_range(HC_MULT):
            values += (tl.load(residual + stream * HIDDEN + columns, inside, 0.0),)  # type: ignore[assignment]
        gains = tl.load(norm + columns, inside, 0.0)
        into = tl.sigmoid(_mixes(sums, live, scales, biases, streams, norm_eps, HIDDEN)) + eps
        # It multiplies by scalars. A [streams, hidden] tile would get the weights' layout, whole in every thread.
        x = tl.zeros(columns.shape, tl.float32)
        for stream in tl.static_range(HC_MULT):
            x += values[stream] * tl.where(streams == stream, into, 0.0).sum(0)
        tl.store(out + token * HIDDEN + columns, x * tl.rsqrt((x * x).sum(0) / HIDDEN + norm_eps) * gains, inside)
    else:
        out_of = _mixes(sums, live, scales, biases, streams + HC_MULT, norm_eps, HIDDEN)
        among = _mixes(sums, live, scales, biases, tl.arange(0, HC_MULT * HC_MULT) + 2 * HC_MULT, norm_eps, HIDDEN)
        matrix = among.reshape(HC_MULT, HC_MULT)
        matrix = tl.exp(matrix - matrix.max(1)[:, None])
        matrix = matrix / matrix.sum(1)[:, None] + eps
        matrix /= matrix.sum(0)[None, :] + eps
        for _ in range(ROUNDS - 1):
            matrix = _divided(matrix, matrix.sum(1)[:, None] + eps)
            matrix = _divided(matrix, matrix.sum(0)[None, :] + eps)
        tl.store(residual + HC_MULT * (HIDDEN + streams[:, None]) + streams[None, :], matrix)
        tl.store(residual + HC_MULT * (HIDDEN + HC_MULT) + streams, 2 * tl.sigmoid(out_of))


@triton.jit
def _divided(x, positive):
    """A division would first check its range, which doubles the time of the iteration's long chain."""
    root = tl.rsqrt(positive)
    return x * (root * root)


@triton.jit
def _mixes(sums, live, scales, biases, numbers, norm_eps, HIDDEN: tl.constexpr):
    squares, products = tl.load(sums + MIXES, live, 0.0), tl.load(sums[:, None] + numbers[None, :], live[:, None], 0.0)
    scale, bias = tl.load(scales + numbers), tl.load(biases + numbers)
    return products.sum(0) * tl.rsqrt(squares.sum(0) / (HC_MULT * HIDDEN) + norm_eps) * scale + bias
