"""The head norms and RoPE of GQA, and the write to its cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.gpu.fp8_cache import store_dims
from kt_service.runner.kernels.torch_backend import KVPages, PagedBatch

ROPE_ITEMS = 1024  # values that one program rotates


def rope_and_cache(
    qkv: Tensor, cos_sin: Tensor, head_norms: Tensor | None, eps: float, batch: PagedBatch, cache: KVPages
) -> Tensor:
    """The head norms, RoPE and the cache write are one launch. It gives q in BF16, as attention would round it."""
    kv_heads, head_dim = cache.head_shape
    all_heads = qkv.shape[1] // head_dim
    q = torch.empty(len(qkv), all_heads - 2 * kv_heads, head_dim, dtype=torch.bfloat16, device=qkv.device)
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
        WORDS=cache.keys.shape[2],
        PAIRS=cos_sin.shape[1] // 2,
        PAGE=PAGE_TOKENS,
        WORD_STRIDE=cache.keys.stride(2),
        PLACE_STRIDE=cache.keys.stride(3),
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
    WORDS: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    WORD_STRIDE: tl.constexpr,
    PLACE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(cache_slots + token).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]  # of q, then of k, then of v
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    inside = (heads < HEADS + 2 * KV_HEADS) & (dims < HEAD_DIM)
    is_q, is_v = heads < HEADS, heads >= HEADS + KV_HEADS
    row, angles = qkv + token * qkv_stride, cos_sin + token * 2 * PAIRS
    raw = tl.load(row + heads * HEAD_DIM + dims, inside & is_v, 0.0)
    x = rotated_heads(row, heads, dims, inside & ~is_v, angles, head_norms, eps, HEADS, HEAD_DIM, PAIRS)

    tl.store(q + (token * HEADS + heads) * HEAD_DIM + dims, x, inside & is_q)
    page, place = slot // PAGE, slot % PAGE
    starts = (page * KV_HEADS + heads - tl.where(is_v, HEADS + KV_HEADS, HEADS)) * (PAGE * WORDS)
    store_dims(keys + starts + place * PLACE_STRIDE, dims, x, inside & ~is_q & ~is_v, HEAD_DIM, WORD_STRIDE)
    store_dims(values + starts + place * WORDS, dims, raw, inside & is_v, HEAD_DIM, 1)


@triton.jit
def rotated_heads(
    row, heads, dims, inside, cos_sin, head_norms, eps, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr
):
    """Some heads of q or k from a token's row of qkv, normalised and rotated, as FP32 [heads, dims]."""
    is_low, rotates = dims < PAIRS, dims < 2 * PAIRS
    partners = tl.where(is_low, dims + PAIRS, dims - PAIRS)
    x = tl.load(row + heads * HEAD_DIM + dims, inside, 0.0)
    partner = tl.load(row + heads * HEAD_DIM + partners, inside & rotates, 0.0)
    angles = cos_sin + tl.where(is_low, dims, partners)
    cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + PAIRS, rotates, 0.0)
    if head_norms is not None:
        weights = head_norms + tl.where(heads < HEADS, 0, HEAD_DIM)
        own, partners_own = tl.load(weights + dims, inside, 0.0), tl.load(weights + partners, inside & rotates, 0.0)
        factors = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        x, partner = x * (factors * own), partner * (factors * partners_own)
    return x * cos + partner * tl.where(is_low, -sin, sin)
