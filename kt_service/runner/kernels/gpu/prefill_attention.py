"""Causal GQA over the paged cache, for batches with prompts.

A query is one head of one token. A program takes a tile of one sequence's queries that share a KV head, and folds
blocks of keys into a running softmax. Where that makes too few programs to fill the GPU, as in a turn, each tile's
keys are split among several, and a second launch joins their results. The grid depends on shapes alone.

Only a tile's last blocks are careful: they mask, and rescale the sums whenever the best score rises. The quick blocks
before them keep that best score. A weight may then be far above 1, which loses no bit in floating point. Should one
come near to overflowing, the tile starts again, with every block careful.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.gpu.fp8_cache import dot_words, unpacked
from kt_service.runner.kernels.gpu.rows import FULL_GRID, block_of
from kt_service.runner.kernels.gpu.softmax import LOG2_E, MAX_SPLITS, join_splits
from kt_service.runner.kernels.torch_backend import AttentionScoring, KVPages, PagedBatch

LARGE_SHARED_BYTES = 228 << 10  # as on an H100

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query that has seen no key yet subtracts no infinities
MAX_TOTAL = tl.constexpr(2.0**90)  # of a query's weights; times any likely value, it is within FP32's range
SEARCH_BLOCK = tl.constexpr(128)


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    parts: int = 1  # of the values' words. Before Hopper, a warp keeps whole rows only of a product that is not wide


def choose_tiling(block_dims: int, shared_bytes: int, is_fp8: bool) -> Tiling:
    """The fastest on an H200, whose older instructions stood in for a consumer's card.

    Shared memory holds the queries, and up to three blocks of the cache.
    """
    if block_dims > 256:  # not timed: the most that fits, and too few queries for Hopper's own dots
        return Tiling(32, 16, 4)
    if is_fp8 and shared_bytes >= LARGE_SHARED_BYTES:
        # Hopper's dots read the expanded keys and values from one buffer in turn. Unless the rows of both are equally
        # long, ptxas 12.8 may give the dots wrong addresses.
        return Tiling(128, block_of(block_dims // 2), 4) if block_dims <= 128 else Tiling(128, 64, 8, parts=2)
    if block_dims <= 128:
        return Tiling(128, 64 if block_dims <= 64 else 32, 4)
    return Tiling(128, 32, 8) if shared_bytes >= LARGE_SHARED_BYTES else Tiling(128, 16, 8, parts=1 if is_fp8 else 2)


@cache
def shared_bytes_of(device: torch.device) -> int:
    """Of one multiprocessor. Off a GPU, kernels are interpreted or compiled as for a consumer's card."""
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor if device.type == "cuda" else 0


def prefill_attention(q: Tensor, scoring: AttentionScoring, batch: PagedBatch, cache: KVPages) -> Tensor:
    tokens, heads, head_dim = q.shape
    sequences, (_, kv_heads, words, _) = len(batch.device_spans), cache.keys.shape
    group, tiling = heads // kv_heads, choose_tiling(block_of(head_dim), shared_bytes_of(q.device), words < head_dim)
    tiles = (tokens * group - 1) // tiling.queries + sequences
    max_keys = min(batch.page_table.shape[1] * PAGE_TOKENS, scoring.window or math.inf)
    splits = min(MAX_SPLITS, math.ceil(max_keys / tiling.keys), max(1, FULL_GRID // (tiles * kv_heads)))

    out = torch.empty(tokens, heads * head_dim, dtype=torch.bfloat16, device=q.device)
    parts = torch.empty(tokens * heads if splits > 1 else 0, splits, head_dim, dtype=torch.float32, device=q.device)
    log_totals = parts.new_empty(parts.shape[:2])
    _attend_prompts[tiles, kv_heads, splits](
        q.bfloat16().contiguous(),  # rounded in the kernel, it would be kept in registers
        cache.keys,
        cache.values,
        batch.page_table,
        batch.page_table.stride(0),
        batch.device_spans,
        sequences,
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
        WORDS=words,
        PAGE=PAGE_TOKENS,
        BLOCK_QUERIES=tiling.queries,
        BLOCK_KEYS=tiling.keys,
        BLOCK_WORDS=block_of(words),
        PARTS=tiling.parts,
        num_warps=tiling.warps,
        num_stages=3,
    )
    if splits > 1:
        join_splits(parts, log_totals, out)
    return out


@triton.jit(do_not_specialize=["table_stride", "sequences"], do_not_specialize_on_alignment=["page_table", "spans"])
def _attend_prompts(
    q,
    keys,
    values,
    page_table,
    table_stride,
    spans,
    sequences,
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
    WORDS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    PARTS: tl.constexpr,
):
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they start first
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    sequence, first_query = locate(tile, spans, sequences, GROUP, BLOCK_QUERIES)
    first_token = tl.load(spans + 3 * sequence)
    tokens = tl.load(spans + 3 * sequence + 1)
    length = tl.load(spans + 3 * sequence + 2)
    if first_query >= tokens * GROUP:
        return

    HALVES: tl.constexpr = HEAD_DIM // WORDS  # that `unpacked` makes of a tile
    queries, words = first_query + tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_WORDS)
    live = queries < tokens * GROUP
    inside = live[:, None] & (words < WORDS)[None, :]
    heads, positions = kv_head * GROUP + queries % GROUP, length - tokens + queries // GROUP
    indices = (first_token + queries // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    q += indices[:, None] * HEAD_DIM + words[None, :]
    tile_q = (tl.load(q, inside, 0.0), tl.load(q + WORDS, inside, 0.0)) if HALVES == 2 else (tl.load(q, inside, 0.0),)

    # The tile reads the keys from `oldest` to `end`; any other place may hold NaN.
    first_position = length - tokens + first_query // GROUP
    end = tl.minimum(length, length - tokens + (first_query + BLOCK_QUERIES - 1) // GROUP + 1)
    oldest = tl.maximum(0, first_position + 1 - WINDOW) if WINDOW else 0
    end_block = tl.cdiv(end, BLOCK_KEYS)
    share = tl.cdiv(end_block - oldest // BLOCK_KEYS, splits)
    first_block = oldest // BLOCK_KEYS + split * share
    stop = tl.minimum(first_block + share, end_block)

    WIDTH: tl.constexpr = BLOCK_WORDS // PARTS
    table = page_table + sequence.to(tl.int64) * table_stride
    within, columns = tl.arange(0, BLOCK_KEYS) % PAGE, tl.arange(0, WIDTH)[None, :]
    key_places = keys + (kv_head * WORDS + words[:, None]) * PAGE + within[None, :]
    value_places = values + (kv_head * PAGE + within[:, None]) * WORDS + columns
    factor = (CAP if CAP > 0 else scale) * LOG2_E
    # From the edge on, blocks are careful. That includes one that every query sees, so that each has a best score.
    edge = first_block if WINDOW else tl.maximum(tl.minimum((first_position + 1) // BLOCK_KEYS, stop) - 1, first_block)

    best, total, mixed = _no_keys(BLOCK_QUERIES, WIDTH, PARTS * HALVES)  # like every logarithm, best is to base 2
    is_done = tl.full((), False, tl.int1)
    while not is_done:
        best, total, mixed = _no_keys(BLOCK_QUERIES, WIDTH, PARTS * HALVES)
        if sinks is not None:
            best = tl.where(split == 0, tl.maximum(tl.load(sinks + heads) * LOG2_E, best), best)
            total += (split == 0).to(tl.float32)
        for QUICK in tl.static_range(1 if WINDOW else 2):
            # Pages are looked up a block ahead, or the compiler would spend one of its stages of prefetch on them.
            pages = pages_of(first_block if QUICK else edge, table, end, PAGE, BLOCK_KEYS)
            for block in range(first_block if QUICK else edge, edge if QUICK else stop):
                places = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
                starts = pages.to(tl.int64) * (KV_HEADS * PAGE * WORDS)
                pages = pages_of(block + 1, table, end, PAGE, BLOCK_KEYS)
                # Keys are read by whole pages, which keeps the loads wide. An unwanted one spoils only its own score.
                scores = dot_words(tile_q, tl.load(key_places + starts[None, :], words[:, None] < WORDS, 0))
                if CAP > 0:
                    scores = 2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1  # tanh
                if not QUICK:
                    ages = positions[:, None] - places[None, :]
                    scores = tl.where((ages >= 0) & (ages < WINDOW) if WINDOW else ages >= 0, scores, -float("inf"))
                    new_best = tl.maximum(best, tl.max(scores, 1) * factor)
                    best, decay = new_best, tl.exp2(best - new_best)
                    total *= decay
                weights, new_mixed = tl.exp2(scores * factor - best[:, None]), ()
                total += tl.sum(weights, 1)
                for part in tl.static_range(PARTS):
                    wanted = columns < WORDS - part * WIDTH
                    if not QUICK:
                        wanted &= ((oldest <= places) & (places < end))[:, None]
                    block_values = unpacked(tl.load(value_places + starts[:, None] + part * WIDTH, wanted, 0))
                    for half in tl.static_range(HALVES):
                        sums = mixed[part * HALVES + half]
                        if not QUICK:
                            sums *= decay[:, None]
                        sums = tl.dot(weights.to(tl.bfloat16), block_values[half], sums)
                        new_mixed += (sums,)  # type: ignore[assignment]
                mixed = new_mixed
        is_done, edge = (edge == first_block) | (tl.max(total) < MAX_TOTAL), first_block

    for piece in tl.static_range(PARTS * HALVES):
        means, own = mixed[piece] * tl.where(total == 0, 0.0, 1 / total)[:, None], piece // HALVES * WIDTH + columns
        stored, own = live[:, None] & (own < WORDS), piece % HALVES * WORDS + own
        if splits == 1:
            tl.store(out + indices[:, None] * HEAD_DIM + own, means, stored)
        else:
            tl.store(parts + (indices[:, None] * splits + split) * HEAD_DIM + own, means, stored)
    if splits > 1:
        tl.store(log_totals + indices * splits + split, best + tl.log2(total), live)


@triton.jit
def _no_keys(QUERIES: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    mixed = ()
    for _ in tl.static_range(PARTS):
        mixed += (tl.zeros((QUERIES, WIDTH), tl.float32),)  # type: ignore[assignment]
    return tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32), mixed


@triton.jit
def pages_of(block, table, end, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    """Each key's page. Read as a vector, the table would cost every thread a load for each of its keys."""
    numbers, pages = tl.arange(0, BLOCK_KEYS) // PAGE, tl.zeros((BLOCK_KEYS,), tl.int32)
    for number in tl.static_range(BLOCK_KEYS // PAGE):
        page = tl.load(table + tl.minimum(block * (BLOCK_KEYS // PAGE) + number, (end - 1) // PAGE))
        pages = tl.where(numbers == number, page, pages)
    return pages


@triton.jit
def locate(tile, spans, sequences, GROUP: tl.constexpr, BLOCK_QUERIES: tl.constexpr):
    """A tile's sequence, and its first query there. Each sequence is allowed one tile more than its queries fill."""
    sequence, first_tile = 0, 0
    for start in range(0, sequences, SEARCH_BLOCK):
        numbers = start + tl.arange(0, SEARCH_BLOCK)
        first_tiles = tl.load(spans + 3 * numbers, numbers < sequences, 0) * GROUP // BLOCK_QUERIES + numbers
        has_begun = (numbers < sequences) & (first_tiles <= tile)
        sequence = tl.maximum(sequence, tl.max(tl.where(has_begun, numbers, 0)))
        first_tile = tl.maximum(first_tile, tl.max(tl.where(has_begun, first_tiles, 0)))
    return sequence, (tile - first_tile) * BLOCK_QUERIES
