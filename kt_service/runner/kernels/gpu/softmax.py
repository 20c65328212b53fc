"""The softmax of every kind of attention: a running one over tiles of keys, and the join of a query's splits.

Scores and logarithms are to base 2.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

MAX_SPLITS = 64
MAX_JOINED = 128  # what GQA's decode needs to fill a GPU with two KV heads
LOG2_E = tl.constexpr(math.log2(math.e))


def join_splits(means: Tensor, log_totals: Tensor, out: Tensor, gate: Tensor | None = None) -> None:
    """means is [queries, splits, width]. A split whose log_total is -inf saw no key, and its mean is not read.

    The result passes the sigmoid of `gate`, FP32 [tokens, heads * width], if there is one.
    """
    queries, splits, width = means.shape
    # A program is one warp, which needs no barrier. The more splits there are, the fewer columns it takes.
    columns = 128 if splits <= 8 else 32 if splits <= 64 else 16
    heads, gate_stride = (1, 0) if gate is None else (queries // len(gate), gate.stride(0))
    _join[queries, triton.cdiv(width, columns)](
        means, log_totals, splits, gate, gate_stride, out, heads, width, num_warps=1
    )


@triton.jit
def add_tile(scores, values, top, total, sums):
    """One step of a running softmax. A row's first tile must have a score that is not masked."""
    top, total, parts = add_parts(scores, (values,), top, total, (sums,))
    return top, total, parts[0]


@triton.jit
def add_parts(scores, values, top, total, sums):
    """As `add_tile`, where the values and the sums are tuples, cut alike by their columns."""
    now = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - now[:, None]), tl.exp2(top - now)
    total, rounded, added = total * decay + tl.sum(weights, 1), weights.to(tl.bfloat16), ()
    for part in tl.static_range(len(values)):
        added += (tl.dot(rounded, values[part], sums[part] * decay[:, None]),)
    return now, total, added


@triton.jit(do_not_specialize=["splits"])
def _join(means, log_totals, splits, gate, gate_stride, out, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """One compilation has all three tiles, so that no length of context waits for the compiler."""
    if splits <= 8:
        _join_columns(means, log_totals, splits, gate, gate_stride, out, HEADS, WIDTH, 8, 128)
    elif splits <= 64:
        _join_columns(means, log_totals, splits, gate, gate_stride, out, HEADS, WIDTH, 64, 32)
    else:
        _join_columns(means, log_totals, splits, gate, gate_stride, out, HEADS, WIDTH, 128, 16)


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
