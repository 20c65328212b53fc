"""Writes compressed entries, and finds a token's entries in their pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.compressor import Entries, Norm, Pooling, Unfinished
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.torch_backend import PagedBatch

ROPE_ITEMS = 2048  # by one program


def rope_heads(x: Tensor, norm: Norm | None, cos_sin: Tensor, by_halves: bool = False) -> Tensor:
    out = torch.empty(x.shape, dtype=torch.bfloat16, device=x.device)
    _rope_into(x, norm, cos_sin, by_halves, out, None)
    return out


def cache_tokens(x: Tensor, norm: Norm, cos_sin: Tensor, recent: Entries) -> None:
    _rope_into(x[:, None], norm, cos_sin, False, recent.pages, recent.batch.cache_slots)


def max_visible(entries: Entries) -> int:
    """A bound on the entries that a token sees. That of a decode step holds for every replay."""
    batch = entries.batch
    if batch.is_uniform:
        return batch.page_table.shape[1] * entries.pages.shape[1]
    return int(batch.spans[:, 2].max()) // entries.ratio


def _rope_into(
    x: Tensor, norm: Norm | None, cos_sin: Tensor, by_halves: bool, out: Tensor, cache_slots: Tensor | None
) -> None:
    tokens, heads, dim = x.shape
    block_heads = min(triton.next_power_of_2(heads), triton.cdiv(ROPE_ITEMS, block_of(dim)))
    _rope_heads[tokens, triton.cdiv(heads, block_heads)](
        x,
        x.stride(0),
        norm.weight if norm else None,
        norm.eps if norm else 0.0,
        cos_sin,
        out,
        cache_slots,
        HEADS=heads,
        DIM=dim,
        ROPE=cos_sin.shape[1],
        BY_HALVES=by_halves,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_of(dim),
    )


def spans_to_search(batch: PagedBatch) -> int:
    """What `sequence_of` takes as `sequences`. A uniform batch needs no search, and gives its drafts, negated."""
    return -batch.drafts if batch.is_uniform else len(batch.spans)


@triton.jit
def sequence_of(token, spans, sequences):
    """The last of the spans that start at or before the token."""
    count = tl.where(sequences == 0, token + 1, 0)
    if sequences < 0:
        count = token // (1 - sequences) + 1
    for first in range(0, sequences, 128):
        numbers = first + tl.arange(0, 128)
        count += (tl.load(spans + 3 * numbers, numbers < sequences, token + 1) <= token).to(tl.int32).sum(0)
    return count - 1


@triton.jit
def entry_starts(cache, pages, numbers, PAGE: tl.constexpr, DIM: tl.constexpr):
    """With DIM factored out, Triton 3.6 would take every entry to be as aligned as a page is."""
    return cache + pages.to(tl.int64) * (PAGE * DIM) + numbers % PAGE * DIM


@triton.jit
def _paired_dims(DIM: tl.constexpr, ROPE: tl.constexpr, BY_HALVES: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """The dims in the order that `rotated` needs, in which RoPE's pairs are neighbours at the end."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    if BY_HALVES:
        paired = dims - (DIM - ROPE)
        dims = tl.where(paired < 0, dims + ROPE, tl.where(dims < DIM, paired // 2 + paired % 2 * (ROPE // 2), dims))
    return dims


@triton.jit
def _normalised(x, dims, weight, eps, DIM: tl.constexpr):
    """The RMS norm of x, which is [heads, those dims] and zero beyond DIM."""
    return x * tl.rsqrt((x * x).sum(1) / DIM + eps)[:, None] * tl.load(weight + dims, dims < DIM, 0.0)


@triton.jit
def rotated(x, cos_sin, direction, DIM: tl.constexpr, ROPE: tl.constexpr):
    """Applies RoPE to x, [heads, at least DIM]. cos_sin is its token's."""
    pairs = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROPE) // 2
    rotates = (pairs >= 0) & (pairs < ROPE // 2)
    cos = tl.load(cos_sin + pairs, rotates, 1.0)
    sin = tl.load(cos_sin + ROPE // 2 + pairs, rotates, 0.0) * direction
    even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape[0], x.shape[1])


@triton.jit
def _rope_heads(
    x,
    stride,
    weight,
    eps,
    cos_sin,
    out,
    cache_slots,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    BY_HALVES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = _paired_dims(DIM, ROPE, BY_HALVES, BLOCK_DIM)
    inside = (heads < HEADS) & (dims < DIM)
    values = tl.load(x + token * stride + heads * DIM + dims, inside, 0.0)
    if weight is not None:
        values = _normalised(values, dims, weight, eps, DIM)
    values = rotated(values, cos_sin + token * ROPE, 1.0, DIM, ROPE)
    if cache_slots is not None:
        token = tl.load(cache_slots + token).to(tl.int64)
    tl.store(out + (token * HEADS + heads) * DIM + dims, values, inside)


def compress(x: Tensor, pooling: Pooling, cos_sin: Tensor, unfinished: Unfinished, entries: Entries) -> None:
    """In a prefill, one program serves each entry that the batch's tokens add to.

    One would then overwrite what another has yet to read, so they read a copy. A decode step needs none, since there a
    program serves all the entries that share their places in the ring.
    """
    batch, ratio, parts, dim = entries.batch, entries.ratio, pooling.parts, entries.pages.shape[2]
    before = None if batch.is_uniform else unfinished.pages[unfinished.cache_slots[batch.device_spans[:, 0]]]
    programs = parts if batch.is_uniform else parts + triton.cdiv(batch.max_tokens - 1, ratio)
    _compress[programs, len(batch.spans)](
        x,
        x.stride(0),
        pooling.gate_bias,
        pooling.norm.weight,
        pooling.norm.eps,
        cos_sin,
        before,
        unfinished.pages,
        unfinished.cache_slots,
        entries.pages,
        batch.page_table,
        batch.page_table.stride(0),
        batch.device_spans,
        RATIO=ratio,
        PARTS=parts,
        RING=unfinished.pages.shape[1],
        PAGE=entries.pages.shape[1],
        DIM=dim,
        ROPE=cos_sin.shape[1],
        BY_HALVES=pooling.by_halves,
        BLOCK_DIM=block_of(dim),
    )


@triton.jit(do_not_specialize=["table_stride"])
def _compress(
    x,
    stride,
    gate_bias,
    weight,
    eps,
    cos_sin,
    before,
    after,
    cache_slots,
    pages,
    table,
    table_stride,
    spans,
    RATIO: tl.constexpr,
    PARTS: tl.constexpr,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    BY_HALVES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    sequence = tl.program_id(1)
    first, end = tl.load(spans + 3 * sequence), tl.load(spans + 3 * sequence + 2)
    start = end - tl.load(spans + 3 * sequence + 1)
    dims = _paired_dims(DIM, ROPE, BY_HALVES, BLOCK_DIM)
    inside = dims < DIM
    ring = after + tl.load(cache_slots + first).to(tl.int64) * (RING * PARTS * 2 * DIM)
    source = ring if before is None else before + sequence * (RING * PARTS * 2 * DIM)
    for number in tl.range(
        start // RATIO + tl.program_id(0), (end - 1) // RATIO + PARTS, tl.num_programs(0), num_stages=1
    ):
        opens, closes = (number + 1 - PARTS) * RATIO, (number + 1) * RATIO
        resumed = inside & (opens < start) & (start > 0)
        found = source + ((start + RING - 1) % RING * PARTS + number % PARTS) * 2 * DIM + dims
        weighted, top = tl.load(found, resumed, 0.0), tl.load(found + DIM, resumed, float("-inf"))
        total = resumed.to(tl.float32)
        for position in range(tl.maximum(opens, start), tl.minimum(closes, end)):
            channels = (position - opens) // RATIO * DIM + dims
            projected = x + (first + position - start).to(tl.int64) * stride + channels
            if gate_bias is None:
                gate = tl.zeros((1, BLOCK_DIM), tl.float32)
            else:
                gate = tl.load(projected + PARTS * DIM, inside, 0.0)
                gate += tl.load(gate_bias + position % RATIO * PARTS * DIM + channels, inside, 0.0)
            new_top = tl.maximum(top, gate)
            old, new = tl.exp(top - new_top), tl.exp(gate - new_top)
            weighted = weighted * old + tl.load(projected, inside, 0.0) * new
            total, top = total * old + new, new_top
            if (position >= end - RING) & (position + 1 < closes):
                tl.debug_barrier()  # in a decode step, other threads may still be reading that place
                kept = ring + (position % RING * PARTS + number % PARTS) * 2 * DIM + dims
                tl.store(kept, weighted / total, inside)
                tl.store(kept + DIM, top + tl.log(total), inside)

        if closes <= end:
            angles = cos_sin + (first + closes - 1 - start).to(tl.int64) * ROPE
            entry = rotated(_normalised(weighted / total, dims, weight, eps, DIM), angles, 1.0, DIM, ROPE)
            page = tl.load(table + sequence * table_stride + number // PAGE).to(tl.int64)
            tl.store(pages + (page * PAGE + number % PAGE) * DIM + dims, entry, inside)
