"""GQA for a decode step: the head norms, RoPE, the cache write and attention in one launch.

A program takes the queries of one sequence that share a KV head, and folds blocks of cached keys into a running
softmax. To fill the GPU, the blocks are dealt out in turn among several programs, and a second launch joins their
results. The last of them also caches the new key and value, and takes those from its registers, so that no program
waits for the write. The grid depends on shapes alone.

With drafts, every program would rotate several tokens' queries, so a launch before it does that and writes the cache.
A program then takes the queries of several tokens, which share each read of the cache.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.gpu.fp8_cache import dot_words, store_dims, unpacked
from kt_service.runner.kernels.gpu.prefill_attention import pages_of
from kt_service.runner.kernels.gpu.rope import rope_and_cache, rotated_heads
from kt_service.runner.kernels.gpu.rows import FULL_GRID, block_of
from kt_service.runner.kernels.gpu.softmax import LOG2_E, MAX_JOINED, add_parts, join_splits
from kt_service.runner.kernels.torch_backend import AttentionScoring, KVPages, PagedBatch


class Tiling(NamedTuple):
    queries: int  # the most, with drafts
    keys: int
    warps: int
    stages: int


def choose_tiling(block_dims: int, is_fp8: bool) -> Tiling:
    """Tiles fit the registers, and 99 KB of shared memory: the queries, and up to three blocks of the cache."""
    if block_dims > 256:
        return Tiling(16, 16, 8 if is_fp8 else 4, 3)
    return Tiling(32, 64, 4, 3) if block_dims <= 128 else Tiling(16 if is_fp8 else 32, 32, 4, 3)


def decode_attention(
    qkv: Tensor,
    cos_sin: Tensor,
    head_norms: Tensor | None,
    eps: float,
    scoring: AttentionScoring,
    batch: PagedBatch,
    cache: KVPages,
    gate: Tensor | None,
) -> Tensor:
    (kv_heads, head_dim), words = cache.head_shape, cache.keys.shape[2]
    tokens, sequences, heads = len(qkv), len(batch.device_spans), qkv.shape[1] // head_dim - 2 * kv_heads
    tiling = choose_tiling(block_of(head_dim), words < head_dim)
    queries = batch.max_tokens * heads // kv_heads  # of a sequence, for each KV head
    block_queries = min(block_of(queries), tiling.queries) if batch.drafts else block_of(queries)
    tiles = kv_heads * triton.cdiv(queries, block_queries)
    max_keys = min(batch.page_table.shape[1] * PAGE_TOKENS, (scoring.window or math.inf) + batch.drafts)
    # Three such programs of FP8 fit a multiprocessor.
    is_small = words < head_dim <= 256 and (not batch.drafts or block_queries == 16)
    programs = FULL_GRID * 3 // 2 if is_small else FULL_GRID
    splits = min(MAX_JOINED, math.ceil(max_keys / tiling.keys), max(1, programs // (sequences * tiles)))

    out = torch.empty(tokens, heads * head_dim, dtype=torch.bfloat16, device=qkv.device)
    parts = torch.empty(tokens * heads if splits > 1 else 0, splits, head_dim, dtype=qkv.dtype, device=qkv.device)
    log_totals = parts.new_empty(parts.shape[:2])
    _attend[tiles, sequences, splits](
        rope_and_cache(qkv, cos_sin, head_norms, eps, batch, cache) if batch.drafts else None,
        batch.drafts,
        qkv,
        qkv.stride(0),
        cos_sin.contiguous(),
        head_norms,
        float(eps),
        cache.keys,
        cache.values,
        batch.page_table,
        batch.page_table.stride(0),
        batch.page_table.shape[1],
        batch.device_spans,
        batch.cache_slots,
        float(scoring.scale),
        scoring.sinks,
        gate,
        0 if gate is None else gate.stride(0),
        out,
        parts,
        log_totals,
        WINDOW=scoring.window,
        CAP=float(scoring.cap),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_DIM=head_dim,
        WORDS=words,
        PAIRS=cos_sin.shape[1] // 2,
        PAGE=PAGE_TOKENS,
        QUERIES=block_queries,
        BLOCK_KEYS=tiling.keys,
        BLOCK_WORDS=block_of(words),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        join_splits(parts, log_totals, out, gate)
    return out


@triton.jit(
    do_not_specialize=["drafts", "table_stride", "table_width"],
    do_not_specialize_on_alignment=["page_table", "spans", "cache_slots"],
)
def _attend(
    rotated,
    drafts,
    qkv,
    qkv_stride,
    cos_sin,
    head_norms,
    eps,
    keys,
    values,
    page_table,
    table_stride,
    table_width,
    spans,
    cache_slots,
    scale,
    sinks,
    gate,
    gate_stride,
    out,
    parts,
    log_totals,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WORDS: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
):
    HEADS: tl.constexpr = KV_HEADS * GROUP
    PARTS: tl.constexpr = HEAD_DIM // WORDS
    kv_head, sequence = tl.program_id(0), tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    members, length = tl.arange(0, QUERIES), tl.load(spans + 3 * sequence + 2)
    # The cached keys from `oldest` to `end` are read. Any other place may hold NaN, and any other page be unmapped.
    if rotated is None:
        slot = tl.load(cache_slots + sequence).to(tl.int64)
        heads, live, tokens = kv_head * GROUP + members, members < GROUP, sequence
        first_position, end = length - 1, length - 1
    else:
        kv_head, members = kv_head % KV_HEADS, kv_head // KV_HEADS * QUERIES + members
        heads, live = kv_head * GROUP + members % GROUP, members < (1 + drafts) * GROUP
        first_position, end, tokens = length - 1 - drafts, length, sequence * (1 + drafts) + members // GROUP
        positions = first_position + members // GROUP
    oldest = tl.maximum(0, first_position + 1 - WINDOW) if WINDOW else 0
    first_block, table = oldest // BLOCK_KEYS + split, page_table + sequence * table_stride
    # Pages are looked up a block ahead, or the compiler would spend one of its two stages of prefetch on them.
    # The lookup does not wait for the sequence's length, so pages beyond that are anything.
    pages = pages_of(first_block, table, table_width * PAGE, PAGE, BLOCK_KEYS)

    dims = tl.arange(0, PARTS * BLOCK_WORDS)
    if PARTS > 1 and WORDS < BLOCK_WORDS:  # each half of the dims is padded by itself
        dims = tl.where(dims % BLOCK_WORDS < WORDS, dims // BLOCK_WORDS * WORDS + dims % BLOCK_WORDS, HEAD_DIM)
    inside, queries = live[:, None] & (dims < HEAD_DIM)[None, :], tokens * HEADS + heads
    if rotated is None:
        row, angles = qkv + sequence * qkv_stride, cos_sin + sequence * 2 * PAIRS
        q = rotated_heads(row, heads[:, None], dims[None, :], inside, angles, head_norms, eps, HEADS, HEAD_DIM, PAIRS)
        q = q.to(tl.bfloat16)
    else:
        q = tl.load(rotated + queries[:, None] * HEAD_DIM + dims[None, :], inside, 0.0)
    # Rows that have seen no key yet have a finite `best`, so that no infinities are subtracted.
    best, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    if split == splits - 1:
        sink = -float("inf") if sinks is None else tl.load(sinks + heads, live, 0.0) * LOG2_E
        if rotated is None:
            own = dims[None, :] < HEAD_DIM
            v = tl.load(row + (HEADS + KV_HEADS + kv_head) * HEAD_DIM + dims[None, :], own, 0.0)
            k = rotated_heads(row, HEADS + kv_head, dims[None, :], own, angles, head_norms, eps, HEADS, HEAD_DIM, PAIRS)
            start = (slot // PAGE * KV_HEADS + kv_head) * (PAGE * WORDS)
            k = store_dims(keys + start + slot % PAGE, dims[None, :], k, own, HEAD_DIM, PAGE)
            v = store_dims(values + start + slot % PAGE * WORDS, dims[None, :], v, own, HEAD_DIM, 1)
            score = _scores(tl.sum(q.to(tl.float32) * k.to(tl.float32), 1), scale, CAP)
            best = tl.maximum(score, sink)
            weight = tl.exp2(score - best)
            total, mixed = weight + tl.exp2(sink - best), weight[:, None] * v.to(tl.float32)
        elif sinks is not None:
            best, total = tl.maximum(sink, best), total + 1
    elif first_block * BLOCK_KEYS >= end:
        tl.store(log_totals + queries * splits + split, -float("inf"), live)
        return

    within, words = tl.arange(0, BLOCK_KEYS), tl.arange(0, BLOCK_WORDS)
    key_places = keys + (kv_head * WORDS + words[:, None]) * PAGE + within[None, :] % PAGE
    value_places = values + (kv_head * PAGE + within[:, None] % PAGE) * WORDS + words[None, :]
    q_parts, sums = _cut(q, PARTS), _cut(mixed, PARTS)
    for block in range(first_block, tl.cdiv(end, BLOCK_KEYS), splits):
        places, starts = block * BLOCK_KEYS + within, pages.to(tl.int64) * (KV_HEADS * PAGE * WORDS)
        pages = pages_of(block + splits, table, table_width * PAGE, PAGE, BLOCK_KEYS)
        # Keys are read by whole pages, which keeps the loads wide. An unwanted one spoils only its own score.
        wanted, paged = (oldest <= places) & (places < end), places < tl.cdiv(end, PAGE) * PAGE
        block_keys = tl.load(key_places + starts[None, :], paged[None, :] & (words[:, None] < WORDS), 0)
        block_values = tl.load(value_places + starts[:, None], wanted[:, None] & (words[None, :] < WORDS), 0)
        if rotated is None:
            visible = wanted[None, :]
        else:
            ages = positions[:, None] - places[None, :]
            visible = (ages >= 0) & (ages < WINDOW) if WINDOW else ages >= 0
        scores = tl.where(visible, _scores(dot_words(q_parts, block_keys), scale, CAP), -float("inf"))
        best, total, sums = add_parts(scores, unpacked(block_values), best, total, sums)

    mixed = sums[0] if PARTS == 1 else tl.join(sums[0], sums[1]).permute(0, 2, 1).reshape(q.shape)
    mixed *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    if splits == 1:
        if gate is not None:
            gates = gate + tokens * gate_stride + heads * HEAD_DIM
            mixed *= tl.sigmoid(tl.load(gates[:, None] + dims[None, :], inside, 0.0))
        tl.store(out + queries[:, None] * HEAD_DIM + dims[None, :], mixed, inside)
    else:
        tl.store(parts + (queries[:, None] * splits + split) * HEAD_DIM + dims[None, :], mixed, inside)
        tl.store(log_totals + queries * splits + split, best + tl.log2(total), live)


@triton.jit
def _scores(products, scale, CAP: tl.constexpr):
    """Scores to base 2."""
    if CAP > 0:
        scores = (2 * tl.sigmoid(products * (2 * scale / CAP)) - 1) * (CAP * LOG2_E)  # tanh
    else:
        scores = products * (scale * LOG2_E)
    return scores


@triton.jit
def _cut(x, PARTS: tl.constexpr):
    """Cuts a matrix by its columns into a tuple of one or two."""
    return (x,) if PARTS == 1 else tl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))
