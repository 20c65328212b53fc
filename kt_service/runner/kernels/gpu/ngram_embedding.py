"""The n-gram embedding on Triton.

A decode step is one launch. With drafts, one gates into the rings, which have room for them, and another convolves.
A prefill gates, convolves, and then fills the rings.
"""

import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels import ngram_embedding as reference
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.ngram_embedding import NGramWeights
from kt_service.runner.kernels.torch_backend import PagedBatch

MIN_SCORE = tl.constexpr(reference.MIN_SCORE)
COLUMNS = 1024  # for each program of a prefill's convolution


def row_bytes(width: int) -> int:
    return 16 * width


def add_ngrams(
    residual: Tensor, queries: Tensor, projected: Tensor, weights: NGramWeights, batch: PagedBatch, recent: Tensor
) -> None:
    tokens, (streams, hidden), (taps, width) = len(residual), weights.key_norm.shape, weights.taps.shape
    normed = None if batch.is_uniform else residual.new_empty(tokens, width)
    rings = recent, batch.positions, batch.cache_slots, recent.shape[1]
    _gate[tokens, streams](
        residual, residual.stride(0), queries, projected, projected.stride(0), weights.key_norm, weights.conv_norm,
        float(weights.eps), normed, weights.taps, *rings, taps, weights.dilation, streams, hidden, batch.is_decode,
        num_warps=min(16, max(1, block_of(hidden) // 256)),
    )  # fmt: skip
    grid = tokens, triton.cdiv(width, COLUMNS)
    if not batch.is_decode:
        _convolve[grid](
            residual, residual.stride(0), normed, weights.taps, *rings, taps, weights.dilation, width, COLUMNS
        )
    if normed is not None:
        _remember[grid](normed, tokens, *rings, width, COLUMNS)


@triton.jit
def _normed(x, gains, eps, HIDDEN: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * gains


@triton.jit(do_not_specialize_on_alignment=["positions", "cache_slots"])
def _gate(
    residual, stride, queries, projected, projected_stride, key_norm, conv_norm, eps, normed, taps,
    recent, positions, cache_slots, RING: tl.constexpr,
    TAPS: tl.constexpr, DILATION: tl.constexpr, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, CONVOLVES: tl.constexpr,
):  # fmt: skip
    """Without `normed`, it writes the ring. The token's place in the ring is one that no tap reads."""
    WIDTH: tl.constexpr = STREAMS * HIDDEN
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block_of(HIDDEN))
    own, inside = tl.program_id(1) * HIDDEN + columns, columns < HIDDEN
    residual, projected = residual + token * stride + own, projected + token * projected_stride
    key = _normed(tl.load(projected + own, inside, 0.0), tl.load(key_norm + own, inside, 0.0), eps, HIDDEN)
    score = tl.sum(key * tl.load(queries + token * WIDTH + own, inside, 0.0).to(tl.float32)) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), MIN_SCORE))
    gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, score)))
    added = gate * tl.load(projected + WIDTH + columns, inside, 0.0)
    x = _normed(added, tl.load(conv_norm + own, inside, 0.0), eps, HIDDEN)
    if normed is not None:
        tl.store(normed + token * WIDTH + own, x, inside)
    else:
        position = tl.load(positions + token)
        ring = recent + tl.load(cache_slots + token).to(tl.int64) * (RING * WIDTH) + own
        if CONVOLVES:
            sums = x * tl.load(taps + (TAPS - 1) * WIDTH + own, inside, 0.0)
            for back in tl.static_range(1, TAPS):
                then = position - back * DILATION
                earlier = tl.load(ring + (then + RING) % RING * WIDTH, inside & (then >= 0), 0.0)
                sums += earlier * tl.load(taps + (TAPS - 1 - back) * WIDTH + own, inside, 0.0)
            added += sums * tl.sigmoid(sums)
        tl.store(ring + position % RING * WIDTH, x, inside)
    tl.store(residual, tl.load(residual, inside, 0.0) + added, inside)


@triton.jit(do_not_specialize_on_alignment=["positions", "cache_slots"])
def _convolve(
    residual, stride, normed, taps, recent, positions, cache_slots, RING: tl.constexpr,
    TAPS: tl.constexpr, DILATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An earlier token of the batch is of the same sequence if it has the same page."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position, page, inside = tl.load(positions + token), tl.load(cache_slots + token), columns < WIDTH
    ring = recent + page.to(tl.int64) * (RING * WIDTH) + columns
    sums = tl.zeros((BLOCK,), tl.float32)
    for back in tl.static_range(TAPS):
        other, then = token - back * DILATION, position - back * DILATION
        kept, exists = ring + (then + RING) % RING * WIDTH, inside & (then >= 0)
        if normed is None:
            x = tl.load(kept, exists, 0.0)
        else:
            is_here = tl.load(cache_slots + other, other >= 0, -1) == page
            x = tl.load(normed + other * WIDTH + columns, exists & is_here, 0.0) + tl.load(kept, exists & ~is_here, 0.0)
        sums += x * tl.load(taps + (TAPS - 1 - back) * WIDTH + columns, inside, 0.0)
    residual += token * stride + columns
    tl.store(residual, tl.load(residual, inside, 0.0) + sums * tl.sigmoid(sums), inside)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions", "cache_slots"])
def _remember(
    normed, tokens, recent, positions, cache_slots, RING: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Each sequence's last tokens go into its ring."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(cache_slots + token)
    stays = (columns < WIDTH) & (tl.load(cache_slots + token + RING, token + RING < tokens, -1) != page)
    place = page.to(tl.int64) * RING + tl.load(positions + token) % RING
    tl.store(recent + place * WIDTH + columns, tl.load(normed + token * WIDTH + columns, stays, 0.0), stays)
