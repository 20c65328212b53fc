"""GQA in which a token reads only the blocks of positions that were chosen for it, and its own unfinished block."""

import torch
from torch import Tensor

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.fp8_cache import from_words
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS, KVPages, PagedBatch


def attend_blocks(
    q: Tensor, scale: float, chosen: Tensor, block: int, batch: PagedBatch, cache: KVPages, gate: Tensor
) -> Tensor:
    """Gives BF16 [tokens, heads * head_dim], times the sigmoid of `gate`, which is FP32 of that shape.

    q is what `rope_and_cache` gave, and `chosen` what `choose_entries` did. The cache's keys must lie in rows.
    """
    (tokens, heads, dim), kv_heads, top_k = q.shape, cache.head_shape[0], chosen.shape[1]
    sequences = torch.repeat_interleave(batch.device_spans[:, 1], output_size=tokens)[:, None]
    places = torch.arange(min((top_k + 1) * block, batch.page_table.shape[1] * PAGE_TOKENS), device=q.device)
    ranks, out = places // block, torch.empty_like(gate, dtype=torch.bfloat16)
    max_tokens = max(1, SCORE_ITEMS // (len(places) * (heads + 2 * kv_heads * dim)))
    for token in range(0, tokens, max_tokens):
        some = slice(token, token + max_tokens)
        ends = batch.positions[some, None] + 1
        whole = (ends // block).clamp(max=top_k)
        hidden = places >= whole * block + ends % block
        blocks = torch.where(ranks < whole, chosen[some][:, ranks.clamp(max=top_k - 1)], ends // block)
        positions = blocks * block + places % block
        positions = torch.where(hidden, positions[:, :1], positions)  # a weight of zero would not hide a NaN
        pages, offsets = batch.page_table[sequences[some], positions // PAGE_TOKENS], positions % PAGE_TOKENS
        keys, values = (
            from_words(rows[pages, :, offsets]).transpose(1, 2).float() for rows in (cache.keys.mT, cache.values)
        )
        scores = (q[some].float().unflatten(1, (kv_heads, -1)) @ keys.mT).mul_(scale)
        mixed = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(-1) @ values
        out[some] = mixed.flatten(1) * gate[some].sigmoid()
    return out
