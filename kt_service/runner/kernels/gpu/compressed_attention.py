"""Attention over gathered entries. Each row has its own, so the rows of a product's tile are heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.entries import Entries
from kt_service.runner.kernels.gpu.entries import load_entries, most_visible, sequence_of, turned
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.gpu.softmax import LOG2_E, add_tile
from kt_service.runner.kernels.torch_backend import AttentionScoring

PROGRAMS = 256  # with fewer rows than give this many, a row's entries are split among several
MAX_SPLITS = 16
MERGED_ITEMS = 4096  # by one program
BLOCK_HEADS = tl.constexpr(16)
BLOCK_KEYS = tl.constexpr(32)


def attend(
    q: Tensor,
    scoring: AttentionScoring,
    cos_sin: Tensor,
    recent: Entries,
    pooled: Entries | None,
    chosen: Tensor | None,
) -> Tensor:
    (rows, heads, dim), batch = q.shape, recent.batch
    most_pooled = 0 if pooled is None else most_visible(pooled) if chosen is None else chosen.shape[1]
    tiles = sum(triton.cdiv(count, BLOCK_KEYS.value) for count in (scoring.window, most_pooled))
    head_blocks = triton.cdiv(heads, BLOCK_HEADS.value)
    splits = min(MAX_SPLITS, tiles, triton.cdiv(PROGRAMS, rows * head_blocks))
    means = torch.empty(rows, splits, heads, dim, dtype=torch.float32, device=q.device)
    logits = torch.empty(rows, splits, heads, dtype=torch.float32, device=q.device)
    sizes = {"HEADS": heads, "DIM": dim, "BLOCK_DIM": block_of(dim)}
    _attend[rows * head_blocks, splits](
        q,
        scoring.scale * LOG2_E.value,
        batch.positions,
        batch.device_spans,
        0 if batch.is_decode else len(batch.spans),
        recent.pages,
        batch.page_table,
        batch.page_table.stride(0),
        pooled.pages if pooled else None,
        pooled.batch.page_table if pooled else None,
        pooled.batch.page_table.stride(0) if pooled else 0,
        chosen,
        means,
        logits,
        WINDOW=scoring.window,
        RECENT_PAGE=recent.pages.shape[1],
        RATIO=pooled.ratio if pooled else 0,
        POOLED_PAGE=pooled.pages.shape[1] if pooled else 0,
        TOP_K=0 if chosen is None else chosen.shape[1],
        **sizes,
        num_stages=2,
    )
    out = torch.empty_like(q)
    block_splits = MAX_SPLITS if splits > 1 else 1  # each value is one more kernel to compile
    merged_heads = min(triton.next_power_of_2(heads), triton.cdiv(MERGED_ITEMS, block_splits * block_of(dim)))
    _merge[rows, triton.cdiv(heads, merged_heads)](
        means,
        logits,
        splits,
        scoring.sinks,
        cos_sin,
        out,
        TURNED=cos_sin.shape[1],
        BLOCK_SPLITS=block_splits,
        MERGED_HEADS=merged_heads,
        **sizes,
    )
    return out


@triton.jit(do_not_specialize=["sequences", "recent_stride", "pooled_stride"])
def _attend(
    q,
    scale,
    positions,
    spans,
    sequences,
    recent,
    recent_table,
    recent_stride,
    pooled,
    pooled_table,
    pooled_stride,
    chosen,
    means,
    logits,
    WINDOW: tl.constexpr,
    RECENT_PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    POOLED_PAGE: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Gives the mean of a split's entries, and the base-2 logit of one entry that would weigh as they do together."""
    head_blocks = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row, split, splits = tl.program_id(0) // head_blocks, tl.program_id(1), tl.num_programs(1)
    heads = tl.program_id(0) % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (heads[:, None] < HEADS) & (dims < DIM)
    queries = tl.load(q + (row.to(tl.int64) * HEADS + heads[:, None]) * DIM + dims, inside, 0.0)
    sequence, end = sequence_of(row, spans, sequences), tl.load(positions + row) + 1

    top = tl.full((BLOCK_HEADS,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    weighted = tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32)
    recent_table += sequence * recent_stride
    # The window's tiles are dealt from the last split down, and the pooled ones from the first up.
    for start in range(tl.maximum(end - WINDOW, 0) + (splits - 1 - split) * BLOCK_KEYS, end, splits * BLOCK_KEYS):
        numbers = start + tl.arange(0, BLOCK_KEYS)
        keys = load_entries(recent, recent_table, numbers, numbers < end, RECENT_PAGE, DIM, BLOCK_DIM)
        top, total, weighted = _absorb(queries, keys, numbers < end, scale, top, total, weighted)
    if pooled is not None:
        pooled_table += sequence * pooled_stride
        count = end // RATIO
        if chosen is not None:
            count = tl.minimum(count, TOP_K)
        for start in range(split * BLOCK_KEYS, count, splits * BLOCK_KEYS):
            numbers = start + tl.arange(0, BLOCK_KEYS)
            live = numbers < count
            if chosen is not None:
                numbers = tl.load(chosen + row.to(tl.int64) * TOP_K + numbers, live, 0)
            keys = load_entries(pooled, pooled_table, numbers, live, POOLED_PAGE, DIM, BLOCK_DIM)
            top, total, weighted = _absorb(queries, keys, live, scale, top, total, weighted)

    total = tl.where(total > 0, total, 1.0)  # a split may have no entries
    places = (row.to(tl.int64) * splits + split) * HEADS + heads
    tl.store(logits + places, top + tl.log2(total), heads < HEADS)
    tl.store(means + places[:, None] * DIM + dims, weighted / total[:, None], inside)


@triton.jit
def _absorb(queries, keys, live, scale, top, total, weighted):
    scores = tl.where(live[None, :], tl.dot(queries, keys.T) * scale, float("-inf"))
    return add_tile(scores, keys, top, total, weighted)


@triton.jit(do_not_specialize=["count"])
def _merge(
    means,
    logits,
    count,
    sinks,
    cos_sin,
    out,
    TURNED: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    MERGED_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS)
    splits, dims = tl.arange(0, BLOCK_SPLITS)[:, None], tl.arange(0, BLOCK_DIM)
    places = (row * count + splits) * HEADS + heads[None, :]
    live = (splits < count) & (heads[None, :] < HEADS)
    scores = tl.load(logits + places, live, float("-inf"))
    sink = tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E
    top = tl.maximum(scores.max(0), sink)
    weights = tl.exp2(scores - top[None, :])
    weights /= (weights.sum(0) + tl.exp2(sink - top))[None, :]

    parts = tl.load(means + places[:, :, None] * DIM + dims, live[:, :, None] & (dims < DIM), 0.0)
    result = turned((parts * weights[:, :, None]).sum(0), cos_sin + row * TURNED, -1.0, DIM, TURNED)
    tl.store(out + (row * HEADS + heads[:, None]) * DIM + dims, result, (heads[:, None] < HEADS) & (dims < DIM))
