"""The indexer on Triton: one launch scores the entries, and two choose the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.compressor import Entries
from kt_service.runner.kernels.gpu.compressor import entry_starts, max_visible, sequence_of, spans_to_search
from kt_service.runner.kernels.gpu.rows import block_of, ordered_bits
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS

SCORING_PROGRAMS = 512  # enough to fill a GPU
SCORED_KEYS = tl.constexpr(64)
QUERY_ITEMS = 8192  # of a program's queries, which stay in shared memory beside the keys
BLOCK_SCORES = 4096  # that a program holds in its registers while it chooses
SHORTLISTS = 8
MIN_RANK = tl.constexpr(-(1 << 31))


def choose_entries(q: Tensor, weights: Tensor | None, keys: Entries, top_k: int) -> Tensor:
    """The work follows each token's own context, however wide the page table is."""
    (tokens, heads, dim), batch = q.shape, keys.batch
    tiles = max(1, triton.cdiv(max_visible(keys), SCORED_KEYS.value))
    width = tiles * SCORED_KEYS.value
    scores = torch.empty(min(tokens, max(1, SCORE_ITEMS // width)), width, dtype=torch.float32, device=q.device)
    chosen = torch.empty(tokens, top_k, dtype=torch.int32, device=q.device)
    listed = chosen.new_empty(len(scores), SHORTLISTS * top_k)
    sizes = {"RATIO": keys.ratio, "TOP_K": top_k, "LISTS": SHORTLISTS, "BLOCK": max(BLOCK_SCORES, block_of(top_k))}
    # Where there are few heads, a sequence's tokens share each read of the keys.
    block_heads = triton.next_power_of_2(heads)
    block_tokens = max(1, min(64, QUERY_ITEMS // block_of(dim)) // block_heads)
    if batch.is_uniform:
        block_tokens = min(block_tokens, triton.next_power_of_2(batch.max_tokens))
    for first in range(0, tokens, len(scores)):
        count = min(len(scores), tokens - first)
        programs = triton.cdiv(count, block_tokens)
        _score[programs, min(tiles, triton.cdiv(SCORING_PROGRAMS, programs))](
            q,
            weights,
            0 if weights is None else weights.stride(0),
            keys.pages,
            batch.page_table,
            batch.page_table.stride(0),
            batch.device_spans,
            spans_to_search(batch),
            batch.positions,
            first,
            first + count,
            scores,
            width,
            RATIO=keys.ratio,
            TOP_K=top_k,
            PAGE=keys.pages.shape[1],
            HEADS=heads,
            DIM=dim,
            TOKENS=block_tokens,
            BLOCK_HEADS=block_of(block_tokens * block_heads) // block_tokens,
            BLOCK_DIM=block_of(dim),
        )
        _shortlist[count, SHORTLISTS](scores, width, batch.positions, first, listed, **sizes, num_warps=8)
        _choose[(count,)](scores, width, batch.positions, first, listed, chosen, **sizes, num_warps=8)
    return chosen


@triton.jit(do_not_specialize=["table_stride", "sequences", "first", "end"])
def _score(
    q,
    weights,
    weights_stride,
    pages,
    page_table,
    table_stride,
    spans,
    sequences,
    positions,
    first,
    end,
    scores,
    width,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """A program takes consecutive tokens, a sequence at a time. It may also score entries that a token cannot see."""
    token = first + tl.program_id(0) * TOKENS
    end = tl.minimum(end, token + TOKENS)
    columns, dims = tl.arange(0, TOKENS * BLOCK_HEADS), tl.arange(0, BLOCK_DIM)[None, :]
    owners, heads = (token + columns // BLOCK_HEADS).to(tl.int64), columns % BLOCK_HEADS
    live, tokens = (owners < end) & (heads < HEADS), token + tl.arange(0, TOKENS)[None, :]
    for sequence in range(sequence_of(token, spans, sequences), sequence_of(end - 1, spans, sequences) + 1):
        opens = tl.load(spans + 3 * sequence)
        closes = tl.minimum(end, opens + tl.load(spans + 3 * sequence + 1))
        visible = (tl.load(positions + closes - 1) + 1) // RATIO
        if (visible > TOP_K) & (tl.program_id(1) * SCORED_KEYS < visible):
            table = page_table + sequence * table_stride
            queries = tl.load(q + (owners * HEADS + heads)[:, None] * DIM + dims, live[:, None] & (dims < DIM), 0.0).T
            if weights is not None:
                factors = tl.load(weights + owners * weights_stride + heads, live, 0.0)[None, :]
            for start in range(tl.program_id(1) * SCORED_KEYS, visible, tl.num_programs(1) * SCORED_KEYS):
                numbers = start + tl.arange(0, SCORED_KEYS)
                starts = entry_starts(pages, tl.load(table + numbers // PAGE, numbers < visible, 0), numbers, PAGE, DIM)
                keys = tl.load(starts[:, None] + dims, (numbers < visible)[:, None] & (dims < DIM), 0.0)
                products = tl.maximum(tl.dot(keys, queries), 0.0)
                if weights is not None:
                    products *= factors
                if TOKENS == 1:
                    tl.store(scores + tl.program_id(0) * width + numbers, products.sum(1))
                else:
                    sums = products.reshape(SCORED_KEYS, TOKENS, BLOCK_HEADS).sum(2)
                    is_own = (opens <= tokens) & (tokens < closes)
                    tl.store(scores + (tokens - first) * width + numbers[:, None], sums, is_own)


@triton.jit(do_not_specialize=["first"])
def _shortlist(
    scores, width, positions, first, listed,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, LISTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Several programs each keep the best of a stretch of entries. Only the last list that has any can be short."""
    row, part = tl.program_id(0), tl.program_id(1)
    visible = (tl.load(positions + first + row) + 1) // RATIO
    stretch = tl.maximum(tl.cdiv(visible, LISTS), BLOCK)
    start, end = part * stretch, tl.minimum((part + 1) * stretch, visible)
    _keep_best(scores + row * width, None, start, end, listed + (row * LISTS + part) * TOP_K, TOP_K, BLOCK)


@triton.jit(do_not_specialize=["first"])
def _choose(
    scores, width, positions, first, listed, chosen,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, LISTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    visible = (tl.load(positions + first + row) + 1) // RATIO
    stretch = tl.maximum(tl.cdiv(visible, LISTS), BLOCK)
    count = visible // stretch * TOP_K + tl.minimum(visible % stretch, TOP_K)
    chosen += (first + row).to(tl.int64) * TOP_K
    _keep_best(scores + row * width, listed + row * LISTS * TOP_K, 0, count, chosen, TOP_K, BLOCK)


@triton.jit
def _keep_best(scores, listed, start, end, out, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the numbers of the best candidates, in their order. Of equal scores, the earlier wins."""
    places = start + tl.arange(0, BLOCK)
    if end - start <= TOP_K:  # their scores may not have been computed
        few = start + tl.arange(0, block_of(TOP_K))
        tl.store(out + few - start, few if listed is None else tl.load(listed + few, few < end), few < end)
    else:
        # Bisects for the rank above which all are kept.
        held = _candidates(scores, listed, places, end)[1]
        low, high, above = tl.full((), MIN_RANK, tl.int32), tl.full((), -1 - MIN_RANK, tl.int32), 0
        while (low < high) & (above < TOP_K):
            middle = (low & high) + ((low ^ high) >> 1)
            count = (held > middle).to(tl.int32).sum(0)
            for offset in range(BLOCK, end - start, BLOCK):
                count += (_candidates(scores, listed, places + offset, end)[1] > middle).to(tl.int32).sum(0)
            if count > TOP_K:
                low = middle + 1
            else:
                high, above = middle, count

        ties = TOP_K - above
        for offset in range(0, end - start, BLOCK):
            numbers, ranks = _candidates(scores, listed, places + offset, end)
            marks = tl.where(ranks == high, 1 << 16, (ranks > high).to(tl.int32))  # one scan counts both kinds
            before, total = marks.cumsum(0) - marks, marks.sum(0)
            is_kept = (ranks > high) | ((ranks == high) & (before >> 16 < ties))
            tl.store(out + (before & 0xFFFF) + tl.minimum(before >> 16, ties), numbers, is_kept)
            out += (total & 0xFFFF) + tl.minimum(total >> 16, ties)
            ties = tl.maximum(ties - (total >> 16), 0)


@triton.jit
def _candidates(scores, listed, places, end):
    """Gives their numbers and their scores' ranks. Places from `end` on have the lowest rank."""
    numbers = places if listed is None else tl.load(listed + places, places < end, 0)
    return numbers, tl.where(places < end, ordered_bits(tl.load(scores + numbers, places < end, 0.0)), MIN_RANK)
