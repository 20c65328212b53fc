"""MLA on Triton."""

from itertools import groupby

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels import mla
from kt_service.runner.kernels.gpu.compressor import entry_starts
from kt_service.runner.kernels.gpu.fp8_cache import dot_words, store_dims, unpacked
from kt_service.runner.kernels.gpu.latent_up import LatentUp
from kt_service.runner.kernels.gpu.prefill_attention import NO_SCORE, pages_of
from kt_service.runner.kernels.gpu.rows import FULL_GRID, block_of
from kt_service.runner.kernels.gpu.softmax import LOG2_E, MAX_SPLITS, add_parts, add_tile, join_splits
from kt_service.runner.kernels.mla import LatentPages, MLAShape, UpPairs, blocks_from_last
from kt_service.runner.kernels.torch_backend import PagedBatch

# The absorbed form gives a program up to this many queries of a token and its drafts, and a split of the context.
PROGRAM_QUERIES = 32
MAX_PROGRAMS = 512  # each leaves 64 KB of sums
MIN_SPLIT_POSITIONS = 32
READ_POSITIONS = 8  # that one program expands
# The expanded form's tokens, entries and warps. GLM-4.7-Flash's wide heads need smaller tiles to fit in 99 KB.
TILING, WIDE_TILING = (128, 32, 8), (32, 32, 4)


def cache_latents(
    x: Tensor,
    query_norm: Tensor | None,
    eps: float,
    cos_sin: Tensor,
    cache_slots: Tensor,
    cache: LatentPages,
) -> Tensor:
    rank, rope = len(cache.norm), cos_sin.shape[1]
    width = x.shape[1] - rank - rope
    q = x[:, :width] if query_norm is None else x.new_empty(len(x), width, dtype=torch.bfloat16)
    _cache_latents[(len(x),)](
        x, x.stride(0), query_norm, None if cache.is_fp8 else cache.norm, eps, cos_sin, cache_slots, cache.entries, q,
        width, rank, cache.latent_words, rope,
    )  # fmt: skip
    return q


def read_entries(cache: LatentPages, pages: Tensor, positions: range) -> Tensor:
    if not cache.is_fp8:
        return mla.read_entries(cache, pages, positions)
    words, rope = cache.latent_words, cache.entries.shape[2] - cache.latent_words
    out = cache.norm.new_empty(len(positions), 2 * words + rope, dtype=torch.bfloat16)
    _read_fp8[(triton.cdiv(len(positions), READ_POSITIONS),)](
        cache.entries, cache.norm, pages, positions.start, len(positions), out, words, rope, PAGE_TOKENS, READ_POSITIONS
    )
    return out


class MLAHeads:
    def __init__(self, shape: MLAShape, up: LatentUp, scale: float, device: torch.device) -> None:
        self._shape, self._up, self._log2_scale = shape, up, scale * LOG2_E.value

    @property
    def row_bytes(self) -> int:
        shape = self._shape
        return shape.heads * (2 * shape.nope + 8 * shape.value + 4) + 4 * shape.entry

    def __call__(
        self, q: Tensor, cos_sin: Tensor, batch: PagedBatch, cache: LatentPages, pairs: UpPairs | None = None
    ) -> Tensor:
        shape = self._shape
        q = q.unflatten(1, (shape.heads, -1))
        out = q.new_empty(len(q), shape.heads, shape.value, dtype=torch.bfloat16)
        each = 1 + batch.drafts
        limit = MAX_PROGRAMS // triton.cdiv(each * shape.heads, PROGRAM_QUERIES)

        def absorb(first: int, page_table: Tensor) -> None:
            for number, pages in enumerate(page_table.split(limit)):
                own = slice(first + number * limit * each, first + (number * limit + len(pages)) * each)
                self._absorbed(q[own], cos_sin[own], cache, pages, batch.positions[own], out[own], pairs and pairs[own])

        if batch.is_uniform:
            absorb(0, batch.page_table)
            return out.flatten(1)
        for are_decodes, run in groupby(enumerate(batch.spans.tolist()), lambda numbered: numbered[1][1] == 1):
            spans = list(run)
            if are_decodes:
                sequence, (first, _, _) = spans[0]
                absorb(first, batch.page_table[sequence : sequence + len(spans)])
                continue
            for sequence, (first, tokens, length) in spans:
                pages, own = batch.page_table[sequence], slice(first, first + tokens)
                if shape.expands(tokens, length):
                    self._expanded(q[own], cos_sin[own], cache, pages, length, out[own], pairs and pairs[own])
                else:
                    absorb(first, pages.expand(tokens, -1))
        return out.flatten(1)

    def _absorbed(
        self,
        q: Tensor,
        cos_sin: Tensor,
        cache: LatentPages,
        page_table: Tensor,
        positions: Tensor,
        out: Tensor,
        pairs: UpPairs | None,
    ) -> None:
        """Each token has its own row of `page_table`, which its drafts share."""
        shape, tokens, rows = self._shape, len(q), len(page_table)
        drafts, queries = tokens // rows - 1, tokens // rows * shape.heads
        block = min(PROGRAM_QUERIES, block_of(queries))
        blocks = triton.cdiv(queries, block)
        splits = min(MAX_SPLITS, max(1, FULL_GRID // (rows * blocks)))
        latents = out.new_empty(tokens, shape.heads, shape.rank)  # the absorbed queries, and then what they attend to
        shares = q.new_empty(tokens * shape.heads, splits, shape.rank)
        log_totals = q.new_empty(tokens * shape.heads, splits)
        self._up.absorb(q[..., : shape.nope], latents)
        if pairs:
            pairs.absorb(q[..., : shape.nope], latents)
        stages = 3 if cache.is_fp8 or block == 16 else 2  # as many as fit in shared memory
        _attend_absorbed[blocks, splits, rows](
            latents, q, q.stride(0), cos_sin, cache.entries, cache.norm if cache.is_fp8 else None,
            page_table, page_table.stride(0), positions, drafts or None, shares, log_totals,
            self._log2_scale, shape.heads, shape.rank, cache.latent_words, shape.nope, shape.rope,
            block, MIN_SPLIT_POSITIONS, PAGE_TOKENS, TILE=32, num_stages=stages,
        )  # fmt: skip
        join_splits(shares, log_totals, latents)
        self._up.values(latents, out)
        if pairs:
            pairs.add_values(latents, out)

    def _expanded(
        self,
        q: Tensor,
        cos_sin: Tensor,
        cache: LatentPages,
        pages: Tensor,
        length: int,
        out: Tensor,
        pairs: UpPairs | None,
    ) -> None:
        shape, tokens = self._shape, len(q)
        tile_tokens, tile_entries, warps = WIDE_TILING if max(shape.nope, shape.value) > 128 else TILING
        made = out.new_empty(tokens, shape.heads, shape.nope + shape.value)
        mixed, log_totals = q.new_empty(out.shape), q.new_empty(tokens, shape.heads)
        for block, positions in enumerate(blocks_from_last(length, tokens)):
            entries = read_entries(cache, pages, positions)
            self._up.expand(entries[:, : shape.rank], made[: len(entries)])
            if pairs:
                pairs.expand(entries[:, : shape.rank], made[: len(entries)].flatten(1))
            target = mixed if (block + 1) * tokens < length else out
            _attend_expanded[triton.cdiv(tokens, tile_tokens), shape.heads](
                q, q.stride(0), cos_sin, entries, made, mixed, log_totals, target,
                tokens, len(entries), block * tokens, self._log2_scale,
                shape.heads, shape.rank, shape.nope, shape.rope, shape.value,
                tile_tokens, TILE=tile_entries, num_warps=warps, num_stages=2,
            )  # fmt: skip


@triton.jit
def _load_rows(starts, live, WIDTH: tl.constexpr):
    columns = tl.arange(0, block_of(WIDTH))[None, :]
    return tl.load(starts[:, None] + columns, live[:, None] & (columns < WIDTH), 0)


@triton.jit
def _store_rows(starts, live, values, WIDTH: tl.constexpr):
    columns = tl.arange(0, block_of(WIDTH))[None, :]
    tl.store(starts[:, None] + columns, values, live[:, None] & (columns < WIDTH))


@triton.jit
def _load_rotated(starts, cos_sin_starts, live, ROPE: tl.constexpr):
    """Loads vectors and applies RoPE to them, giving BF16."""
    x = _load_rows(starts, live, ROPE)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    pairs = tl.arange(0, x.shape[1] // 2)[None, :]
    wanted = live[:, None] & (pairs < ROPE // 2)
    cos = tl.load(cos_sin_starts[:, None] + pairs, wanted, 0.0)
    sin = tl.load(cos_sin_starts[:, None] + ROPE // 2 + pairs, wanted, 0.0)
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape).to(tl.bfloat16)


@triton.jit
def _normalise(x, weight, eps, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, block_of(WIDTH))
    live = columns < WIDTH
    values = tl.load(x + columns, live, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    if weight is not None:
        values *= tl.load(weight + columns, live, 0.0)
    store_dims(out, columns, values, live, WIDTH, 1)


@triton.jit
def _weighted(x, weight, WIDTH: tl.constexpr):
    """Multiplies each row by the weight, in FP32."""
    columns = tl.arange(0, block_of(WIDTH))[None, :]
    return x.to(tl.float32) * tl.load(weight + columns, columns < WIDTH, 0.0)


@triton.jit
def _keys_of(entries, WORDS: tl.constexpr):
    return (entries + WORDS).to(tl.pointer_type(tl.bfloat16))


@triton.jit(do_not_specialize=["cache_slots"])
def _cache_latents(
    x, x_stride, query_norm, latent_norm, eps, cos_sin, cache_slots, cache, q,
    QUERY: tl.constexpr, RANK: tl.constexpr, WORDS: tl.constexpr, ROPE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    x += token * x_stride
    entry = cache + tl.load(cache_slots + token).to(tl.int64) * (WORDS + ROPE)
    if query_norm is not None:
        _normalise(x, query_norm, eps, q + token * QUERY, QUERY)
    _normalise(x + QUERY, latent_norm, eps, entry, RANK)
    lone = tl.arange(0, 1)
    key = _load_rotated(x + QUERY + RANK + lone, cos_sin + token * ROPE + lone, lone == 0, ROPE)
    _store_rows(_keys_of(entry + lone, WORDS), lone == 0, key, ROPE)


@triton.jit(do_not_specialize=["pages", "first", "count"])
def _read_fp8(
    cache, norm, pages, first, count, out,
    WORDS: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    numbers = tl.program_id(0) * TILE + tl.arange(0, TILE)
    places, live = first + numbers, numbers < count
    entries = entry_starts(cache, tl.load(pages + places // PAGE, live, 0), places, PAGE, WORDS + ROPE)
    halves = unpacked(_load_rows(entries, live, WORDS))
    out += numbers * (2 * WORDS + ROPE)
    for half in tl.static_range(2):
        _store_rows(out + half * WORDS, live, _weighted(halves[half], norm + half * WORDS, WORDS), WORDS)
    _store_rows(out + 2 * WORDS, live, _load_rows(_keys_of(entries, WORDS), live, ROPE), ROPE)


@triton.jit(do_not_specialize=["page_table", "table_stride", "positions", "drafts"])
def _attend_absorbed(
    absorbed, q, q_stride, cos_sin, cache, norm, page_table, table_stride, positions, drafts, shares, log_totals, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, WORDS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr,
    QUERIES: tl.constexpr, MIN_POSITIONS: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A weight `norm` that the cached latents lack goes to the queries and the sums instead."""
    queries = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    split, splits, row = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    if drafts is None:
        token, heads, live = row, queries, queries < HEADS
        length = tl.load(positions + row) + 1
    else:
        token, heads, live = row * (1 + drafts) + queries // HEADS, queries % HEADS, queries < (1 + drafts) * HEADS
        length = tl.load(positions + row * (1 + drafts)) + 1 + drafts
        ends = length - drafts + queries // HEADS
    stretch = tl.maximum(tl.cdiv(length, splits * TILE) * TILE, MIN_POSITIONS)
    start, end = split * stretch, tl.minimum((split + 1) * stretch, length)
    share = (token * HEADS + heads) * splits + split
    if start >= length:
        tl.store(log_totals + share, -float("inf"), live)
    else:
        # Pages are looked up a tile ahead, or the compiler would spend one of its stages of prefetch on them.
        page_table += row * table_stride
        pages = pages_of(start // TILE, page_table, end, PAGE, TILE)
        q_latent, sums = (), ()
        for part in tl.static_range(RANK // WORDS):
            own = _load_rows(absorbed + (token * HEADS + heads) * RANK + part * WORDS, live, WORDS)
            if norm is not None:
                own = _weighted(own, norm + part * WORDS, WORDS).to(tl.bfloat16)
            q_latent += (own,)  # type: ignore[assignment]
            sums += (tl.zeros(own.shape, tl.float32),)  # type: ignore[assignment]
        angles = cos_sin + token * ROPE + tl.zeros_like(heads)
        q_rope = _load_rotated(q + token * q_stride + heads * (NOPE + ROPE) + NOPE, angles, live, ROPE)
        top = tl.full((QUERIES,), NO_SCORE, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        for first in range(start, end, TILE):
            places = first + tl.arange(0, TILE)
            seen = places < end
            entries = entry_starts(cache, pages, places, PAGE, WORDS + ROPE)
            pages = pages_of(first // TILE + 1, page_table, end, PAGE, TILE)
            latents, keys = _load_rows(entries, seen, WORDS), _load_rows(_keys_of(entries, WORDS), seen, ROPE)
            scores = tl.dot(q_rope, tl.trans(keys), dot_words(q_latent, tl.trans(latents)))
            visible = seen[None, :] if drafts is None else places[None, :] < ends[:, None]
            scores = tl.where(visible, scores * scale, -float("inf"))
            top, total, sums = add_parts(scores, unpacked(latents), top, total, sums)
        for part in tl.static_range(RANK // WORDS):
            means = sums[part] / total[:, None]
            if norm is not None:
                means = _weighted(means, norm + part * WORDS, WORDS)
            _store_rows(shares + share * RANK + part * WORDS, live, means, WORDS)
        tl.store(log_totals + share, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["token_count", "entry_count", "lead"])
def _attend_expanded(
    q, q_stride, cos_sin, entries, made, mixed, log_totals, out, token_count, entry_count, lead, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Token i sees the entries up to i + lead. With a lead, the result is joined to `mixed` and `log_totals`."""
    first_token = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_TOKENS  # the tokens that see most go first
    tokens, head = first_token + tl.arange(0, TILE_TOKENS), tl.program_id(1)
    live, ends = tokens < token_count, tl.minimum(tokens + lead + 1, entry_count)
    queries = tokens.to(tl.int64) * HEADS + head
    q += tokens.to(tl.int64) * q_stride + head * (NOPE + ROPE)
    q_nope = _load_rows(q, live, NOPE).to(tl.bfloat16)
    q_rope = _load_rotated(q + NOPE, cos_sin + tokens * ROPE, live, ROPE)
    top = tl.full((TILE_TOKENS,), -float("inf"), tl.float32)
    total = tl.zeros((TILE_TOKENS,), tl.float32)
    sums = tl.zeros((TILE_TOKENS, block_of(VALUE)), tl.float32)
    for first in range(0, tl.minimum(first_token + TILE_TOKENS + lead, entry_count), TILE):
        places = first + tl.arange(0, TILE)
        there = places < entry_count
        own = made + (places.to(tl.int64) * HEADS + head) * (NOPE + VALUE)
        shared_keys = _load_rows(entries + places * (RANK + ROPE) + RANK, there, ROPE)
        scores = tl.dot(q_rope, tl.trans(shared_keys), tl.dot(q_nope, tl.trans(_load_rows(own, there, NOPE))))
        scores = tl.where(places[None, :] < ends[:, None], scores * scale, -float("inf"))
        top, total, sums = add_tile(scores, _load_rows(own + NOPE, there, VALUE), top, total, sums)
    if lead > 0:
        before = tl.load(log_totals + queries, live, 0.0)
        now = tl.maximum(top, before)
        own_weight, weight = tl.exp2(top - now), tl.exp2(before - now)
        sums = sums * own_weight[:, None] + _load_rows(mixed + queries * VALUE, live, VALUE) * weight[:, None]
        top, total = now, total * own_weight + weight
        tl.debug_barrier()  # what was just read is overwritten next
    _store_rows(out + queries * VALUE, live, sums / total[:, None], VALUE)
    tl.store(log_totals + queries, top + tl.log2(total), live)
