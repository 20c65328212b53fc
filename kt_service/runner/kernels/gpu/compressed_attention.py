"""Compressed attention on Triton: attention over the entries, and the grouped output projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.compressor import Entries, Norm
from kt_service.runner.kernels.gpu import tile_products
from kt_service.runner.kernels.gpu.backend import vectors_for
from kt_service.runner.kernels.gpu.compressor import max_visible, rope_heads, rotated, sequence_of, spans_to_search
from kt_service.runner.kernels.gpu.matrices import TILE_PRODUCT_ROWS, Fp8Matrix, expand_rows, tile_product
from kt_service.runner.kernels.gpu.packed_matrices import PackedMatrix, expand_piece
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.gpu.softmax import LOG2_E, add_tile
from kt_service.runner.kernels.torch_backend import AttentionScoring, TorchBackend

PROGRAMS = 256  # with fewer tokens than give this many, a token's entries are split among several
MAX_SPLITS = 16
MERGED_ITEMS = 4096  # by one program
BLOCK_KEYS = tl.constexpr(32)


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
    block_heads = 16 if batch.is_uniform else min(32, block_of(heads))  # a decode needs more programs
    head_blocks = triton.cdiv(heads, block_heads)
    splits = min(MAX_SPLITS, tiles, triton.cdiv(PROGRAMS, tokens * head_blocks))
    means = torch.empty(tokens, splits, heads, dim, dtype=torch.float32, device=q.device)
    logits = torch.empty(tokens, splits, heads, dtype=torch.float32, device=q.device)
    sizes = {"HEADS": heads, "DIM": dim, "BLOCK_DIM": block_of(dim)}
    _attend[tokens * head_blocks, splits](
        rope_heads(q, norm, cos_sin),
        scoring.scale * LOG2_E.value,
        batch.positions,
        batch.device_spans,
        spans_to_search(batch),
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
        BLOCK_HEADS=block_heads,
        **sizes,
        num_stages=2,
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
        ROPE=cos_sin.shape[1],
        BLOCK_SPLITS=block_splits,
        MERGED_HEADS=merged_heads,
        **sizes,
    )
    return out


@triton.jit(do_not_specialize=["sequences", "recent_stride", "compressed_stride"])
def _attend(
    q,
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
    BLOCK_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Gives the mean of a split's entries, and the base-2 logit of one entry that would weigh as they do together."""
    head_blocks = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, split, splits = tl.program_id(0) // head_blocks, tl.program_id(1), tl.num_programs(1)
    heads = tl.program_id(0) % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (heads[:, None] < HEADS) & (dims < DIM)
    sequence, end = sequence_of(token, spans, sequences), tl.load(positions + token) + 1
    queries = tl.load(q + (token.to(tl.int64) * HEADS + heads[:, None]) * DIM + dims, inside, 0.0)

    top = tl.full((BLOCK_HEADS,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    weighted = tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32)
    oldest, count = tl.maximum(end - WINDOW, 0), 0
    if compressed is not None:
        count = end // RATIO if chosen is None else tl.minimum(end // RATIO, TOP_K)
    near = recent_table + sequence * recent_stride, oldest, end
    far = None if compressed is None else (compressed_table + sequence * compressed_stride, count)
    if chosen is not None:
        chosen += token.to(tl.int64) * TOP_K
    recent_tiles = tl.cdiv(end - oldest, BLOCK_KEYS)
    # Entries are looked up a tile ahead, so that the compiler can prefetch them.
    slots = _slots_of(split, recent_tiles, near, far, chosen, RECENT_PAGE, COMPRESSED_PAGE)
    for tile in range(split, recent_tiles + tl.cdiv(count, BLOCK_KEYS), splits):
        pages = recent if compressed is None else tl.where(tile < recent_tiles, recent, compressed)
        starts = pages + slots.to(tl.int64) * DIM
        keys = tl.load(starts[:, None] + dims, (slots >= 0)[:, None] & (dims < DIM), 0.0)
        slots = _slots_of(tile + splits, recent_tiles, near, far, chosen, RECENT_PAGE, COMPRESSED_PAGE)
        left = tl.where(tile < recent_tiles, end - oldest, count + recent_tiles * BLOCK_KEYS) - tile * BLOCK_KEYS
        live = tl.arange(0, BLOCK_KEYS) < left
        scores = tl.where(live[None, :], tl.dot(queries, keys.T) * scale, float("-inf"))
        top, total, weighted = add_tile(scores, keys, top, total, weighted)

    total = tl.where(total > 0, total, 1.0)  # a split may have no entries
    places = (token.to(tl.int64) * splits + split) * HEADS + heads
    tl.store(logits + places, top + tl.log2(total), heads < HEADS)
    tl.store(means + places[:, None] * DIM + dims, weighted / total[:, None], inside)


@triton.jit
def _slots_of(tile, recent_tiles, near, far, chosen, RECENT_PAGE: tl.constexpr, COMPRESSED_PAGE: tl.constexpr):
    """Where a tile's entries lie in their cache, or -1. The window's tiles come first, and then the compressed ones."""
    table, oldest, end = near
    numbers = oldest + tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    pages = tl.load(table + numbers // RECENT_PAGE, numbers < end, 0)
    slots = tl.where(numbers < end, pages * RECENT_PAGE + numbers % RECENT_PAGE, -1)
    if far is not None:
        table, count = far
        numbers = (tile - recent_tiles) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        live = (numbers >= 0) & (numbers < count)
        if chosen is not None:
            numbers = tl.load(chosen + numbers, live, 0)
        pages = tl.load(table + numbers // COMPRESSED_PAGE, live, 0)
        slots = tl.where(live, pages * COMPRESSED_PAGE + numbers % COMPRESSED_PAGE, slots)
    return slots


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
            return vectors_for(matrix).vector_product(x, matrix, None, x.new_empty(1, matrix.shape[0]))
        if len(x) <= tile_products.max_tokens(matrix):
            return tile_products.tile_product(x, matrix, None, x.new_empty(len(x), matrix.shape[0]))
        if isinstance(matrix, PackedMatrix):
            matrix = expand_piece(matrix, matrix.pieces[0], range(matrix.shape[0]))
        elif isinstance(matrix, Fp8Matrix):
            if len(x) <= TILE_PRODUCT_ROWS:
                return tile_product(x, matrix, x.new_empty(len(x), len(matrix.codes)))
            matrix = expand_rows(matrix, torch.arange(len(matrix.codes), dtype=torch.int32, device=x.device))
        inputs = x.unflatten(1, (self._groups, -1)).transpose(0, 1)
        return torch.bmm(inputs, matrix.unflatten(0, (self._groups, -1)).mT).transpose(0, 1).flatten(1)
