"""The softmax of every kind of attention: a running one over tiles of keys, and the join of a query's splits.

Scores and logarithms are to base 2.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

MAX_SPLITS = 64
LOG2_E = tl.constexpr(math.log2(math.e))


# A join's program is one warp, which needs no barrier. It takes more columns where there are few splits.
FEW_SPLITS, WIDE_COLUMNS, NARROW_COLUMNS = tl.constexpr(8), tl.constexpr(128), tl.constexpr(32)


def join_splits(means: Tensor, log_totals: Tensor, out: Tensor, gate: Tensor | None = None) -> None:
    """means is [queries, splits, width]. A split whose log_total is -inf saw no key, and its mean is not read.

    The result passes the sigmoid of `gate`, FP32 [tokens, heads * width], if there is one.
    """
    queries, splits, width = means.shape
    columns = (WIDE_COLUMNS if splits <= FEW_SPLITS else NARROW_COLUMNS).value
    heads, gate_stride = (1, 0) if gate is None else (queries // len(gate), gate.stride(0))
    _join[queries, triton.cdiv(width, columns)](
        means, log_totals, splits, gate, gate_stride, out, heads, width, MAX_SPLITS, num_warps=1
    )


@triton.jit
def add_tile(scores, values, top, total, sums):
    """One step of a running softmax. A row's first tile must have a score that is not masked."""
    now = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - now[:, None]), tl.exp2(top - now)
    return now, total * decay + tl.sum(weights, 1), tl.dot(weights.to(tl.bfloat16), values, sums * decay[:, None])


@triton.jit(do_not_specialize=["splits"])
def _join(
    means,
    log_totals,
    splits,
    gate,
    gate_stride,
    out,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    if splits <= FEW_SPLITS:
        _join_columns(means, log_totals, splits, gate, gate_stride, out, HEADS, WIDTH, FEW_SPLITS, WIDE_COLUMNS)
    else:
        _join_columns(means, log_totals, splits, gate, gate_stride, out, HEADS, WIDTH, MAX_SPLITS, NARROW_COLUMNS)


@triton.jit
def _join_columns(
    means,
    log_totals,
    splits,
    gate,
    gate_stride,
    out,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    query, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    numbers = tl.arange(0, BLOCK_SPLITS)
    indices = query * splits + numbers
    logs = tl.load(log_totals + indices, numbers < splits, -float("inf"))
    if gate is not None:
        gates = tl.load(gate + query // HEADS * gate_stride + query % HEADS * WIDTH + columns, columns < WIDTH, 0.0)
    written = (logs != -float("inf"))[:, None] & (columns < WIDTH)[None, :]
    values = tl.load(means + indices[:, None] * WIDTH + columns[None, :], written, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    joined = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    if gate is not None:
        joined *= tl.sigmoid(gates)
    tl.store(out + query * WIDTH + columns, joined, columns < WIDTH)
