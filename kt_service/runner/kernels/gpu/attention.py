"""Causal GQA over the paged cache, for decode, and the write to that cache.

A query is one head of one token. A program takes a tile of one sequence's queries that share a KV head, and folds
blocks of keys into a running softmax. Where that makes too few programs to fill the GPU, as in decode, each tile's
keys are split among several, and a second launch joins their results. The grid depends on shapes alone.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.gpu.prefill_attention import NO_SCORE, pages_of, prefill_attention
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.gpu.softmax import LOG2_E, MAX_SPLITS, join_splits
from kt_service.runner.kernels.torch_backend import AttentionScoring, KVPages, PagedBatch

FULL_GRID = 256  # programs: two for each multiprocessor of a large GPU

ROPE_ITEMS = 1024  # values that one program rotates


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int


def choose_tiling(block_dims: int, group: int) -> Tiling:
    """Tiles fit the registers, and 99 KB of shared memory: the queries, and up to three blocks of the cache."""
    return Tiling(block_of(group), 64 if block_dims <= 128 else 32, 4)


def attention(q: Tensor, scoring: AttentionScoring, batch: PagedBatch, cache: KVPages) -> Tensor:
    if not batch.is_decode:
        return prefill_attention(q, scoring, batch, cache)
    tokens, heads, head_dim = q.shape
    sequences, kv_heads = len(batch.device_spans), cache.keys.shape[1]
    group, block_dims = heads // kv_heads, block_of(head_dim)
    tiling = choose_tiling(block_dims, group)
    max_keys = min(batch.page_table.shape[1] * PAGE_TOKENS, scoring.window or math.inf)
    splits = min(MAX_SPLITS, math.ceil(max_keys / tiling.keys), max(1, FULL_GRID // (sequences * kv_heads)))

    out = torch.empty(tokens, heads * head_dim, dtype=torch.bfloat16, device=q.device)
    parts = torch.empty(tokens * heads if splits > 1 else 0, splits, head_dim, dtype=torch.float32, device=q.device)
    log_totals = parts.new_empty(parts.shape[:2])
    _attend[sequences, kv_heads, splits](
        q.contiguous(),
        cache.keys,
        cache.values,
        batch.page_table,
        batch.page_table.stride(0),
        batch.device_spans,
        float(scoring.scale),
        scoring.sinks,
        out,
        parts,
        log_totals,
        WINDOW=scoring.window,
        CAP=float(scoring.cap),
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        PAGE=PAGE_TOKENS,
        BLOCK_QUERIES=tiling.queries,
        BLOCK_KEYS=tiling.keys,
        BLOCK_DIMS=block_dims,
        num_warps=tiling.warps,
        num_stages=3,
    )
    if splits > 1:
        join_splits(parts, log_totals, out)
    return out


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["page_table", "spans"])
def _attend(
    q,
    keys,
    values,
    page_table,
    table_stride,
    spans,
    scale,
    sinks,
    out,
    parts,
    log_totals,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    sequence, first_query = tl.program_id(0), 0
    first_token = tl.load(spans + 3 * sequence)
    tokens = tl.load(spans + 3 * sequence + 1)
    length = tl.load(spans + 3 * sequence + 2)
    if first_query >= tokens * GROUP:
        return

    queries, dims = first_query + tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIMS)
    live = queries < tokens * GROUP
    inside = live[:, None] & (dims < HEAD_DIM)[None, :]
    heads, positions = kv_head * GROUP + queries % GROUP, length - tokens + queries // GROUP
    indices = (first_token + queries // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    tile_q = tl.load(q + indices[:, None] * HEAD_DIM + dims[None, :], inside, 0.0).to(tl.bfloat16)

    # The tile reads the keys from `oldest` to `end`; any other place may hold NaN.
    first_position = length - tokens + first_query // GROUP
    end = tl.minimum(length, length - tokens + (first_query + BLOCK_QUERIES - 1) // GROUP + 1)
    oldest = tl.maximum(0, first_position + 1 - WINDOW) if WINDOW else 0
    end_block = tl.cdiv(end, BLOCK_KEYS)
    share = tl.cdiv(end_block - oldest // BLOCK_KEYS, splits)
    first_block = oldest // BLOCK_KEYS + split * share
    stop = tl.minimum(first_block + share, end_block)

    best = tl.full((BLOCK_QUERIES,), NO_SCORE, tl.float32)  # like every logarithm here, to base 2
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    if sinks is not None:
        best = tl.where(split == 0, tl.maximum(tl.load(sinks + heads) * LOG2_E, best), best)
        total += (split == 0).to(tl.float32)
    mixed = tl.zeros((BLOCK_QUERIES, BLOCK_DIMS), tl.float32)
    table = page_table + sequence.to(tl.int64) * table_stride
    within = tl.arange(0, BLOCK_KEYS) % PAGE
    key_places = keys + (kv_head * HEAD_DIM + dims[:, None]) * PAGE + within[None, :]
    value_places = values + (kv_head * PAGE + within[:, None]) * HEAD_DIM + dims[None, :]
    factor = (CAP if CAP > 0 else scale) * LOG2_E
    # Pages are looked up a block ahead, or the compiler would spend one of its two stages of prefetch on them.
    pages = pages_of(first_block, table, end, PAGE, BLOCK_KEYS)
    for block in range(first_block, stop):
        places = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        starts = pages.to(tl.int64) * (KV_HEADS * PAGE * HEAD_DIM)
        pages = pages_of(block + 1, table, end, PAGE, BLOCK_KEYS)
        # Keys are read by whole pages, which keeps the loads wide. An unwanted one spoils only its own score.
        scores = tl.dot(tile_q, tl.load(key_places + starts[None, :], dims[:, None] < HEAD_DIM, 0.0))
        if CAP > 0:
            scores = 2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1  # tanh
        wanted = (dims[None, :] < HEAD_DIM) & ((oldest <= places) & (places < end))[:, None]
        ages = positions[:, None] - places[None, :]
        scores = tl.where((ages >= 0) & (ages < WINDOW) if WINDOW else ages >= 0, scores, -float("inf"))
        block_values = tl.load(value_places + starts[:, None], wanted, 0.0)
        new_best = tl.maximum(best, tl.max(scores, 1) * factor)
        weights, decay = tl.exp2(scores * factor - new_best[:, None]), tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tl.bfloat16), block_values, mixed * decay[:, None])
        best = new_best

    mixed *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    if splits == 1:
        tl.store(out + indices[:, None] * HEAD_DIM + dims[None, :], mixed, inside)
    else:
        tl.store(parts + (indices[:, None] * splits + split) * HEAD_DIM + dims[None, :], mixed, inside)
        tl.store(log_totals + indices * splits + split, best + tl.log2(total), live)


def rope_and_cache(
    qkv: Tensor, cos_sin: Tensor, head_norms: Tensor | None, eps: float, batch: PagedBatch, cache: KVPages
) -> Tensor:
    """The head norms, RoPE and the cache write are one launch."""
    _, kv_heads, head_dim, _ = cache.keys.shape
    all_heads = qkv.shape[1] // head_dim
    q = torch.empty(len(qkv), all_heads - 2 * kv_heads, head_dim, dtype=torch.float32, device=qkv.device)
    block_dims = triton.next_power_of_2(head_dim)
    block_heads = max(1, ROPE_ITEMS // block_dims)
    _rope_and_cache[len(qkv), triton.cdiv(all_heads, block_heads)](
        qkv,
        qkv.stride(0),
        cos_sin.contiguous(),
        head_norms,
        float(eps),
        batch.cache_slots,
        q,
        cache.keys,
        cache.values,
        HEADS=q.shape[1],
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PAIRS=cos_sin.shape[1] // 2,
        PAGE=PAGE_TOKENS,
        BLOCK_HEADS=block_heads,
        BLOCK_DIMS=block_dims,
    )
    return q


@triton.jit(do_not_specialize_on_alignment=["cache_slots"])
def _rope_and_cache(
    qkv,
    qkv_stride,
    cos_sin,
    head_norms,
    eps,
    cache_slots,
    q,
    keys,
    values,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(cache_slots + token).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]  # of q, then of k, then of v
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    inside = (heads < HEADS + 2 * KV_HEADS) & (dims < HEAD_DIM)
    is_q, is_v = heads < HEADS, heads >= HEADS + KV_HEADS
    is_low, rotates = dims < PAIRS, dims < 2 * PAIRS
    partners = tl.where(is_low, dims + PAIRS, dims - PAIRS)

    source = qkv + token * qkv_stride + heads * HEAD_DIM
    raw = tl.load(source + dims, inside, 0.0)
    x, partner = raw, tl.load(source + partners, inside & rotates, 0.0)
    angles = cos_sin + token * 2 * PAIRS + tl.where(is_low, dims, partners)
    cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + PAIRS, rotates, 0.0)
    if head_norms is not None:
        weights = head_norms + tl.where(is_q, 0, HEAD_DIM)
        factors = tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / HEAD_DIM + eps)
        x *= factors * tl.load(weights + dims, inside, 0.0)
        partner *= factors * tl.load(weights + partners, inside & rotates, 0.0)
    x = x * cos + partner * tl.where(is_low, -sin, sin)

    tl.store(q + (token * HEADS + heads) * HEAD_DIM + dims, x, inside & is_q)
    page, place = slot // PAGE, slot % PAGE
    starts = (page * KV_HEADS + heads - tl.where(is_v, HEADS + KV_HEADS, HEADS)) * (PAGE * HEAD_DIM)
    tl.store(keys + starts + dims * PAGE + place, x, inside & ~is_q & ~is_v)
    tl.store(values + starts + place * HEAD_DIM + dims, raw, inside & is_v)
