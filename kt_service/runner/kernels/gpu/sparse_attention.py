"""Block-sparse GQA on Triton, for prompts and decodes alike.

Each token gathers keys of its own, so a program takes one token's queries that share a KV head. With too few tokens to
fill the GPU, the tiles of keys are dealt out in turn among several programs, and a second launch joins their results.
The grid depends on shapes alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.gpu.compressor import sequence_of, spans_to_search
from kt_service.runner.kernels.gpu.fp8_cache import dot_words, unpacked
from kt_service.runner.kernels.gpu.prefill_attention import NO_SCORE
from kt_service.runner.kernels.gpu.rows import FULL_GRID, block_of
from kt_service.runner.kernels.gpu.softmax import LOG2_E, MAX_JOINED, add_parts, join_splits
from kt_service.runner.kernels.torch_backend import KVPages, PagedBatch

BLOCK_KEYS, WARPS, STAGES = 32, 4, 3


def attend_blocks(
    q: Tensor, scale: float, chosen: Tensor, block: int, batch: PagedBatch, cache: KVPages, gate: Tensor
) -> Tensor:
    (tokens, heads, head_dim), (_, kv_heads, words, _), top_k = q.shape, cache.keys.shape, chosen.shape[1]
    max_keys = min((top_k + 1) * block - 1, batch.page_table.shape[1] * PAGE_TOKENS)
    splits = min(MAX_JOINED, triton.cdiv(max_keys, BLOCK_KEYS), max(1, FULL_GRID // (tokens * kv_heads)))
    out = torch.empty(tokens, heads * head_dim, dtype=torch.bfloat16, device=q.device)
    parts = torch.empty(tokens * heads if splits > 1 else 0, splits, head_dim, dtype=torch.float32, device=q.device)
    log_totals = parts.new_empty(parts.shape[:2])
    # Tokens come first, so that the programs under way read one KV head, more of which then stays in L2.
    _attend_blocks[tokens, kv_heads, splits](
        q,
        scale * LOG2_E.value,
        chosen,
        batch.positions,
        batch.device_spans,
        spans_to_search(batch),
        cache.keys,
        cache.values,
        batch.page_table,
        batch.page_table.stride(0),
        gate,
        gate.stride(0),
        out,
        parts,
        log_totals,
        TOP_K=top_k,
        BLOCK=block,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_DIM=head_dim,
        WORDS=words,
        PAGE=PAGE_TOKENS,
        BLOCK_GROUP=block_of(heads // kv_heads),
        KEYS=BLOCK_KEYS,
        BLOCK_WORDS=block_of(words),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    if splits > 1:
        join_splits(parts, log_totals, out, gate)
    return out


@triton.jit(
    do_not_specialize=["sequences", "table_stride"], do_not_specialize_on_alignment=["positions", "spans", "table"]
)
def _attend_blocks(
    q,
    scale,
    chosen,
    positions,
    spans,
    sequences,
    keys,
    values,
    table,
    table_stride,
    gate,
    gate_stride,
    out,
    parts,
    log_totals,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WORDS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
):
    HALVES: tl.constexpr = HEAD_DIM // WORDS  # that `unpacked` makes of a tile
    token, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    end = tl.load(positions + token) + 1
    count = tl.minimum(end // BLOCK, TOP_K) * BLOCK + end % BLOCK
    members, words = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_WORDS)[None, :]
    heads, live = kv_head * GROUP + members, members < GROUP
    queries = token.to(tl.int64) * (KV_HEADS * GROUP) + heads
    if split * KEYS >= count:
        tl.store(log_totals + queries * splits + split, -float("inf"), live)
        return

    table += sequence_of(token, spans, sequences).to(tl.int64) * table_stride
    chosen += token.to(tl.int64) * TOP_K
    # Rows are looked up a tile ahead, so that the compiler can prefetch them.
    rows = _rows_of(split, count, end, chosen, table, TOP_K, BLOCK, KV_HEADS, PAGE, KEYS)
    inside = live[:, None] & (words < WORDS)
    q += queries[:, None] * HEAD_DIM + words
    tile_q = (tl.load(q, inside, 0.0), tl.load(q + WORDS, inside, 0.0)) if HALVES == 2 else (tl.load(q, inside, 0.0),)
    best, total = tl.full((BLOCK_GROUP,), NO_SCORE, tl.float32), tl.zeros((BLOCK_GROUP,), tl.float32)
    zeros = tl.zeros((BLOCK_GROUP, BLOCK_WORDS), tl.float32)
    sums = (zeros, zeros) if HALVES == 2 else (zeros,)
    for tile in range(split, tl.cdiv(count, KEYS), splits):
        wanted = tile * KEYS + tl.arange(0, KEYS) < count
        places = (rows + kv_head * PAGE).to(tl.int64)[:, None] * WORDS + words
        rows = _rows_of(tile + splits, count, end, chosen, table, TOP_K, BLOCK, KV_HEADS, PAGE, KEYS)
        tile_keys = tl.load(keys + places, wanted[:, None] & (words < WORDS), 0)
        tile_values = tl.load(values + places, wanted[:, None] & (words < WORDS), 0)
        scores = tl.where(wanted[None, :], dot_words(tile_q, tl.trans(tile_keys)) * scale, -float("inf"))
        best, total, sums = add_parts(scores, unpacked(tile_values), best, total, sums)

    for half in tl.static_range(HALVES):
        means, dims = sums[half] * (1 / total)[:, None], half * WORDS + words
        if splits == 1:
            gates = tl.load(gate + token.to(tl.int64) * gate_stride + heads[:, None] * HEAD_DIM + dims, inside, 0.0)
            tl.store(out + queries[:, None] * HEAD_DIM + dims, means * tl.sigmoid(gates), inside)
        else:
            tl.store(parts + (queries[:, None] * splits + split) * HEAD_DIM + dims, means, inside)
    if splits > 1:
        tl.store(log_totals + queries * splits + split, best + tl.log2(total), live)


@triton.jit
def _rows_of(
    tile, count, end, chosen, table,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Which rows of the cache hold a tile's keys for the first KV head. The unfinished block follows the chosen."""
    places = tile * KEYS + tl.arange(0, KEYS)
    is_chosen = places // BLOCK < tl.minimum(end // BLOCK, TOP_K)
    blocks = tl.where(is_chosen, tl.load(chosen + places // BLOCK, is_chosen, 0), end // BLOCK)
    positions = blocks * BLOCK + places % BLOCK
    return tl.load(table + positions // PAGE, places < count, 0) * (KV_HEADS * PAGE) + positions % PAGE
