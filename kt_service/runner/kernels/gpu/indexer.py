"""The indexer's scores and choice. Their work follows each row's own context, however wide the page table is."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.entries import Entries
from kt_service.runner.kernels.gpu.entries import load_entries, most_visible, sequence_of
from kt_service.runner.kernels.gpu.rows import block_of, ordered_bits
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS

SCORING_PROGRAMS = 512  # enough to fill a GPU
BLOCK_KEYS = tl.constexpr(64)
BLOCK_SCORES = tl.constexpr(2048)


def choose_entries(q: Tensor, weights: Tensor, keys: Entries, top_k: int) -> Tensor:
    (rows, heads, dim), batch = q.shape, keys.batch
    tiles = max(1, triton.cdiv(most_visible(keys), BLOCK_KEYS.value))
    width = tiles * BLOCK_KEYS.value
    scores = torch.empty(min(rows, max(1, SCORE_ITEMS // width)), width, dtype=torch.float32, device=q.device)
    chosen = torch.empty(rows, top_k, dtype=torch.int32, device=q.device)
    for first in range(0, rows, len(scores)):
        count = min(len(scores), rows - first)
        _score[count, min(tiles, triton.cdiv(SCORING_PROGRAMS, count))](
            q,
            weights,
            weights.stride(0),
            keys.pages,
            batch.page_table,
            batch.page_table.stride(0),
            batch.device_spans,
            0 if batch.is_decode else len(batch.spans),
            batch.positions,
            first,
            scores,
            width,
            RATIO=keys.ratio,
            TOP_K=top_k,
            PAGE=keys.pages.shape[1],
            HEADS=heads,
            DIM=dim,
            BLOCK_HEADS=block_of(heads),
            BLOCK_DIM=block_of(dim),
        )
        _choose[(count,)](scores, width, batch.positions, first, chosen, RATIO=keys.ratio, TOP_K=top_k, num_warps=16)
    return chosen


@triton.jit(do_not_specialize=["table_stride", "sequences", "first"])
def _score(
    q,
    weights,
    weights_stride,
    pages,
    table,
    table_stride,
    spans,
    sequences,
    positions,
    first,
    scores,
    width,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    row = first + tl.program_id(0)
    visible = (tl.load(positions + row) + 1) // RATIO
    if (visible > TOP_K) & (tl.program_id(1) * BLOCK_KEYS < visible):
        table += sequence_of(row, spans, sequences) * table_stride
        heads, dims = tl.arange(0, BLOCK_HEADS)[None, :], tl.arange(0, BLOCK_DIM)[:, None]
        queries = tl.load(q + (row.to(tl.int64) * HEADS + heads) * DIM + dims, (heads < HEADS) & (dims < DIM), 0.0)
        factors = tl.load(weights + row.to(tl.int64) * weights_stride + heads, heads < HEADS, 0.0)
        for start in range(tl.program_id(1) * BLOCK_KEYS, visible, tl.num_programs(1) * BLOCK_KEYS):
            numbers = start + tl.arange(0, BLOCK_KEYS)
            keys = load_entries(pages, table, numbers, numbers < visible, PAGE, DIM, BLOCK_DIM)
            products = tl.maximum(tl.dot(keys, queries), 0.0)
            tl.store(scores + tl.program_id(0) * width + numbers, (products * factors).sum(1))


@triton.jit(do_not_specialize=["first"])
def _choose(scores, width, positions, first, chosen, RATIO: tl.constexpr, TOP_K: tl.constexpr):
    """Writes the chosen numbers in rising order. Of equal scores, the earlier wins."""
    row = first + tl.program_id(0)
    visible = (tl.load(positions + row) + 1) // RATIO
    scores += tl.program_id(0) * width
    chosen += row.to(tl.int64) * TOP_K
    if visible <= TOP_K:
        for start in range(0, visible, BLOCK_SCORES):
            numbers = start + tl.arange(0, BLOCK_SCORES)
            tl.store(chosen + numbers, numbers, numbers < visible)
    else:
        lowest, ties = _lowest_chosen(scores, visible, TOP_K)
        taken = 0
        for start in range(0, visible, BLOCK_SCORES):
            numbers = start + tl.arange(0, BLOCK_SCORES)
            ranks = _load_ranks(scores, numbers, visible)
            tied = ((ranks == lowest) & (numbers < visible)).to(tl.int32)
            takes = tl.where(tied.cumsum(0) <= ties, tied, 0) + ((ranks > lowest) & (numbers < visible)).to(tl.int32)
            tl.store(chosen + taken + takes.cumsum(0) - 1, numbers, takes > 0)
            ties -= tied.sum(0)
            taken += takes.sum(0)


@triton.jit
def _lowest_chosen(scores, visible, TOP_K: tl.constexpr):
    """Its rank, found byte by byte from the top, and how many of the scores with just that rank are chosen."""
    digits = tl.arange(0, 256)
    wanted, base, found = tl.full((), TOP_K, tl.int32), tl.full((), -128, tl.int32), tl.full((), 0, tl.int32)
    for byte in range(4):
        counts = tl.zeros((256,), tl.int32)
        for start in range(0, visible, BLOCK_SCORES):
            numbers = start + tl.arange(0, BLOCK_SCORES)
            own = (_load_ranks(scores, numbers, visible) >> (24 - 8 * byte)) - base
            # Those with other leading bytes count as zeros: only the counts of higher digits decide.
            counts += tl.histogram(tl.where((own >= 0) & (own < 256) & (numbers < visible), own, 0), 256)
        at_least = counts.sum(0) - counts.cumsum(0) + counts
        digit = tl.where(at_least >= wanted, digits, 0).max(0)
        wanted -= tl.where(digits > digit, counts, 0).sum(0)
        found = base + digit
        base = found << 8
    return found, wanted


@triton.jit
def _load_ranks(scores, numbers, visible):
    return ordered_bits(tl.load(scores + numbers, numbers < visible, 0.0))
