"""Compressed attention on Triton: the indexer, attention over the entries, and the grouped output projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.compressor import Entries, Norm
from kt_service.runner.kernels.gpu.compressor import load_entries, max_visible, normalised, rotated, sequence_of
from kt_service.runner.kernels.gpu.matrices import TILE_PRODUCT_ROWS, Fp8Matrix, expand_rows, shape_of, tile_product
from kt_service.runner.kernels.gpu.rows import block_of, ordered_bits
from kt_service.runner.kernels.gpu.softmax import LOG2_E, add_tile
from kt_service.runner.kernels.gpu.vector_products import vector_product
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS, AttentionScoring, TorchBackend

SCORING_PROGRAMS = 512  # enough to fill a GPU
SCORED_KEYS = tl.constexpr(64)
BLOCK_SCORES = tl.constexpr(2048)
PROGRAMS = 256  # with fewer tokens than give this many, a token's entries are split among several
MAX_SPLITS = 32
MERGED_ITEMS = 4096  # by one program
BLOCK_HEADS = tl.constexpr(16)
BLOCK_KEYS = tl.constexpr(32)
TUNE = {"bisect": 0, "warps": 4}


def choose_entries(q: Tensor, cos_sin: Tensor, weights: Tensor, keys: Entries, top_k: int) -> Tensor:
    """The work follows each token's own context, however wide the page table is."""
    (tokens, heads, dim), batch = q.shape, keys.batch
    tiles = max(1, triton.cdiv(max_visible(keys), SCORED_KEYS.value))
    width = tiles * SCORED_KEYS.value
    scores = torch.empty(min(tokens, max(1, SCORE_ITEMS // width)), width, dtype=torch.float32, device=q.device)
    chosen = torch.empty(tokens, top_k, dtype=torch.int32, device=q.device)
    for first in range(0, tokens, len(scores)):
        count = min(len(scores), tokens - first)
        _score[count, min(tiles, triton.cdiv(SCORING_PROGRAMS, count))](
            q,
            q.stride(0),
            cos_sin,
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
            ROPE=cos_sin.shape[1],
            BLOCK_HEADS=block_of(heads),
            BLOCK_DIM=block_of(dim),
        )
        _choose[(count,)](
            scores,
            width,
            batch.positions,
            first,
            chosen,
            RATIO=keys.ratio,
            TOP_K=top_k,
            BISECT=TUNE["bisect"],
            num_warps=16,
        )
    return chosen


@triton.jit(do_not_specialize=["table_stride", "sequences", "first"])
def _score(
    q,
    q_stride,
    cos_sin,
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
    ROPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    token = first + tl.program_id(0)
    visible = (tl.load(positions + token) + 1) // RATIO
    if (visible > TOP_K) & (tl.program_id(1) * SCORED_KEYS < visible):
        table += sequence_of(token, spans, sequences) * table_stride
        heads, dims = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_DIM)[None, :]
        own = q + token.to(tl.int64) * q_stride + heads[:, None] * DIM + dims
        queries = tl.load(own, (heads[:, None] < HEADS) & (dims < DIM), 0.0)
        queries = rotated(queries, cos_sin + token * ROPE, 1.0, DIM, ROPE).to(tl.bfloat16).T
        factors = tl.load(weights + token.to(tl.int64) * weights_stride + heads, heads < HEADS, 0.0)[None, :]
        for start in range(tl.program_id(1) * SCORED_KEYS, visible, tl.num_programs(1) * SCORED_KEYS):
            numbers = start + tl.arange(0, SCORED_KEYS)
            keys = load_entries(pages, table, numbers, numbers < visible, PAGE, DIM, BLOCK_DIM)
            products = tl.maximum(tl.dot(keys, queries), 0.0)
            tl.store(scores + tl.program_id(0) * width + numbers, (products * factors).sum(1))


@triton.jit(do_not_specialize=["first"])
def _choose(scores, width, positions, first, chosen, RATIO: tl.constexpr, TOP_K: tl.constexpr, BISECT: tl.constexpr):
    """Writes the chosen numbers in rising order. Of equal scores, the earlier wins."""
    token = first + tl.program_id(0)
    visible = (tl.load(positions + token) + 1) // RATIO
    scores += tl.program_id(0) * width
    chosen += token.to(tl.int64) * TOP_K
    if visible <= TOP_K:
        for start in range(0, visible, BLOCK_SCORES):
            numbers = start + tl.arange(0, BLOCK_SCORES)
            tl.store(chosen + numbers, numbers, numbers < visible)
    else:
        if BISECT:
            lowest, ties = _bisect(scores, visible, TOP_K, BISECT)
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
    """The lowest chosen score's rank, found byte by byte, and how many scores of just that rank are chosen."""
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
def _bisect(scores, visible, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """A rank above which all scores are chosen, and how many of just that rank are."""
    numbers = tl.arange(0, BLOCK)
    held = tl.where(numbers < visible, _load_ranks(scores, numbers, visible), -(1 << 31))
    low, high, above = tl.full((), -(1 << 31), tl.int32), tl.full((), (1 << 31) - 1, tl.int32), 0
    while (low < high) & (above < TOP_K):
        middle = (low & high) + ((low ^ high) >> 1)
        counts = (held > middle).to(tl.int32)
        for start in range(BLOCK, visible, BLOCK):
            counts += ((_load_ranks(scores, start + numbers, visible) > middle) & (start + numbers < visible)).to(
                tl.int32
            )
        count = counts.sum(0)
        if count > TOP_K:
            low = middle + 1
        else:
            high, above = middle, count
    return high, TOP_K - above


@triton.jit
def _load_ranks(scores, numbers, visible):
    return ordered_bits(tl.load(scores + numbers, numbers < visible, 0.0))


def attend(
    q: Tensor,
    norm: Norm,
    scoring: AttentionScoring,
    cos_sin: Tensor,
    recent: Entries,
    compressed: Entries | None,
    chosen: Tensor | None,
) -> Tensor:
    """Each token gathers entries of its own, so the rows of a product's tile are heads."""
    (tokens, heads, dim), batch = q.shape, recent.batch
    max_compressed = 0 if compressed is None else max_visible(compressed) if chosen is None else chosen.shape[1]
    tiles = sum(triton.cdiv(count, BLOCK_KEYS.value) for count in (scoring.window, max_compressed))
    head_blocks = triton.cdiv(heads, BLOCK_HEADS.value)
    splits = min(MAX_SPLITS, tiles, triton.cdiv(PROGRAMS, tokens * head_blocks))
    means = torch.empty(tokens, splits, heads, dim, dtype=torch.float32, device=q.device)
    logits = torch.empty(tokens, splits, heads, dtype=torch.float32, device=q.device)
    sizes = {"HEADS": heads, "DIM": dim, "ROPE": cos_sin.shape[1], "BLOCK_DIM": block_of(dim)}
    _attend[tokens * head_blocks, splits](
        q,
        q.stride(0),
        norm.weight,
        norm.eps,
        cos_sin,
        scoring.scale * LOG2_E.value,
        batch.positions,
        batch.device_spans,
        0 if batch.is_decode else len(batch.spans),
        recent.pages,
        batch.page_table,
        batch.page_table.stride(0),
        compressed.pages if compressed else None,
        compressed.batch.page_table if compressed else None,
        compressed.batch.page_table.stride(0) if compressed else 0,
        chosen,
        means,
        logits,
        WINDOW=scoring.window,
        RECENT_PAGE=recent.pages.shape[1],
        RATIO=compressed.ratio if compressed else 0,
        COMPRESSED_PAGE=compressed.pages.shape[1] if compressed else 0,
        TOP_K=0 if chosen is None else chosen.shape[1],
        **sizes,
        num_stages=2,
        num_warps=TUNE["warps"],
    )
    out = q.new_empty(q.shape, dtype=torch.bfloat16)
    block_splits = MAX_SPLITS if splits > 1 else 1  # each value is one more kernel to compile
    merged_heads = min(triton.next_power_of_2(heads), triton.cdiv(MERGED_ITEMS, block_splits * block_of(dim)))
    _merge[tokens, triton.cdiv(heads, merged_heads)](
        means,
        logits,
        splits,
        scoring.sinks,
        cos_sin,
        out,
        BLOCK_SPLITS=block_splits,
        MERGED_HEADS=merged_heads,
        **sizes,
    )
    return out


@triton.jit(do_not_specialize=["sequences", "recent_stride", "compressed_stride"])
def _attend(
    q,
    q_stride,
    norm,
    eps,
    cos_sin,
    scale,
    positions,
    spans,
    sequences,
    recent,
    recent_table,
    recent_stride,
    compressed,
    compressed_table,
    compressed_stride,
    chosen,
    means,
    logits,
    WINDOW: tl.constexpr,
    RECENT_PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    COMPRESSED_PAGE: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Gives the mean of a split's entries, and the base-2 logit of one entry that would weigh as they do together."""
    head_blocks = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, split, splits = tl.program_id(0) // head_blocks, tl.program_id(1), tl.num_programs(1)
    heads = tl.program_id(0) % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (heads[:, None] < HEADS) & (dims < DIM)
    sequence, end = sequence_of(token, spans, sequences), tl.load(positions + token) + 1
    queries = tl.load(q + token.to(tl.int64) * q_stride + heads[:, None] * DIM + dims, inside, 0.0)
    queries = rotated(normalised(queries, norm, eps, DIM), cos_sin + token * ROPE, 1.0, DIM, ROPE).to(tl.bfloat16)

    top = tl.full((BLOCK_HEADS,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    weighted = tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32)
    recent_table += sequence * recent_stride
    # The window's tiles are dealt from the last split down, and the compressed ones from the first up.
    for start in range(tl.maximum(end - WINDOW, 0) + (splits - 1 - split) * BLOCK_KEYS, end, splits * BLOCK_KEYS):
        numbers = start + tl.arange(0, BLOCK_KEYS)
        keys = load_entries(recent, recent_table, numbers, numbers < end, RECENT_PAGE, DIM, BLOCK_DIM)
        top, total, weighted = _absorb(queries, keys, numbers < end, scale, top, total, weighted)
    if compressed is not None:
        compressed_table += sequence * compressed_stride
        count = end // RATIO
        if chosen is not None:
            count = tl.minimum(count, TOP_K)
        for start in range(split * BLOCK_KEYS, count, splits * BLOCK_KEYS):
            numbers = start + tl.arange(0, BLOCK_KEYS)
            live = numbers < count
            if chosen is not None:
                numbers = tl.load(chosen + token.to(tl.int64) * TOP_K + numbers, live, 0)
            keys = load_entries(compressed, compressed_table, numbers, live, COMPRESSED_PAGE, DIM, BLOCK_DIM)
            top, total, weighted = _absorb(queries, keys, live, scale, top, total, weighted)

    total = tl.where(total > 0, total, 1.0)  # a split may have no entries
    places = (token.to(tl.int64) * splits + split) * HEADS + heads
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
    ROPE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    MERGED_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS)
    splits, dims = tl.arange(0, BLOCK_SPLITS)[:, None], tl.arange(0, BLOCK_DIM)
    places = (token * count + splits) * HEADS + heads[None, :]
    live = (splits < count) & (heads[None, :] < HEADS)
    scores = tl.load(logits + places, live, float("-inf"))
    sink = tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E
    top = tl.maximum(scores.max(0), sink)
    weights = tl.exp2(scores - top[None, :])
    weights /= (weights.sum(0) + tl.exp2(sink - top))[None, :]

    parts = tl.load(means + places[:, :, None] * DIM + dims, live[:, :, None] & (dims < DIM), 0.0)
    result = rotated((parts * weights[:, :, None]).sum(0), cos_sin + token * ROPE, -1.0, DIM, ROPE)
    tl.store(out + (token * HEADS + heads[:, None]) * DIM + dims, result, (heads[:, None] < HEADS) & (dims < DIM))


class GroupedLinear:
    """It computes all the groups' products in one launch."""

    def __init__(self, kernels: TorchBackend, stacked: Matrix, groups: int) -> None:
        (self._matrix,), self._groups = kernels.load_matrix([stacked]), groups

    def __call__(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        if len(x) == 1:
            return vector_product(x, matrix, out=x.new_empty(1, shape_of(matrix)[0]))
        if isinstance(matrix, Fp8Matrix):
            if len(x) <= TILE_PRODUCT_ROWS:
                return tile_product(x, matrix, x.new_empty(len(x), len(matrix.codes)))
            matrix = expand_rows(matrix, torch.arange(len(matrix.codes), dtype=torch.int32, device=x.device))
        inputs = x.unflatten(1, (self._groups, -1)).transpose(0, 1)
        return torch.bmm(inputs, matrix.unflatten(0, (self._groups, -1)).mT).transpose(0, 1).flatten(1)
