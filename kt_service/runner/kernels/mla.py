"""Multi-head latent attention (MLA) in torch.

The cache has an entry for each position: its latent, then its rotated key. A matrix, `up`, makes each head's value and
the rest of its key from the latent. Attention has two forms, which differ only in rounding and cost:

- Absorbed: `up` is applied to queries and outputs instead, so that the heads attend to the cache as it is.
- Expanded: keys and values are made, a block of positions at a time. That costs much for each position, but makes
  each score and its share of the output several times cheaper.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.fp8_cache import FP8_PAIRS, dims_in_word, from_words, to_words
from kt_service.runner.kernels.latent_up import LatentUp, mla_dtype
from kt_service.runner.kernels.lora import Columns, LoRASite, LoRASlots
from kt_service.runner.kernels.torch_backend import PagedBatch, rms_norm, rotate_pairs

Share = tuple[Tensor, Tensor]  # FP32: the attention to some positions, and the logarithm of its softmax's divisor

# The most of each that the absorbed form holds at once.
ABSORBED_QUERIES = 2048
ABSORBED_POSITIONS = 8192
ABSORBED_SCORES = 1 << 22

# What `scaled_dot_product_attention` calls. It drops the divisors, which joining blocks needs.
FLASH_ATTENTION = {
    "cpu": torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    "cuda": torch.ops.aten._scaled_dot_product_flash_attention,
}


@dataclass(frozen=True)
class MLAShape:
    heads: int
    rank: int  # of the latent
    nope: int  # of a query or key, the first dims, which RoPE leaves alone
    rope: int
    value: int

    @property
    def entry(self) -> int:
        return self.rank + self.rope

    def expands(self, tokens: int, length: int) -> bool:
        """Whether the expanded form is cheaper. Absorbing a token multiplies as much as expanding a position."""
        earlier = length - tokens
        saved_by_pair = 2 * self.rank - self.nope - self.value
        expanding = earlier * self.rank * (self.nope + self.value)
        return tokens > 1 and tokens * (earlier + tokens / 2) * saved_by_pair > expanding


@dataclass(frozen=True)
class LatentPages:
    """One layer's cache.

    In FP8, a latent is stored without its norm's weight, so it is in E4M3's range whatever that weight is. The key
    passes no norm and is a ninth of the entry, so it stays BF16.
    """

    entries: Tensor  # BF16 or FP8_PAIRS [pages, PAGE_TOKENS, the latent's words + rope]
    norm: Tensor  # FP32 [rank]

    @property
    def is_fp8(self) -> bool:
        return self.entries.dtype == FP8_PAIRS

    @property
    def latent_words(self) -> int:
        return len(self.norm) // dims_in_word(self.entries.dtype)


@dataclass(frozen=True)
class UpPairs:
    """What the tokens' adapters add to `up`, in each of its uses. Tensors are [tokens, heads, dims]."""

    shape: MLAShape
    site: LoRASite
    lora_slots: LoRASlots

    def __getitem__(self, tokens: slice) -> "UpPairs":
        return replace(self, lora_slots=self.lora_slots[tokens])

    def absorb(self, q_nope: Tensor, absorbed: Tensor) -> None:
        self.site.add_by_head(q_nope, self._of_heads(0), Columns(0), absorbed, self.lora_slots)

    def add_values(self, latents: Tensor, values: Tensor) -> None:
        self.site.add_by_head(latents, Columns(0), self._of_heads(self.shape.nope), values, self.lora_slots)

    def expand(self, latents: Tensor, made: Tensor) -> None:
        """Adds to the keys and values that were made for one sequence's positions, which have no dim for heads."""
        slots = self.lora_slots.first_repeated(len(latents))
        self.site.expand(self.site.shrink(latents, slots), made, slots)

    def _of_heads(self, first_row: int) -> Columns:
        return Columns(self.shape.rank + first_row, step=self.shape.nope + self.shape.value)


def cache_latents(
    x: Tensor,
    query_norm: Tensor | None,
    eps: float,
    cos_sin: Tensor,
    cache_slots: Tensor,
    cache: LatentPages,
) -> Tensor:
    """Each row of x, FP32, is a query, a latent and a key. Caches the latent normalised and the key rotated.

    Returns the query: normalised and in BF16 if it has a norm, and otherwise as it is.
    """
    rank, rope, dtype = len(cache.norm), cos_sin.shape[1], cache.entries.dtype
    q, latent, key = x.split((x.shape[1] - rank - rope, rank, rope), 1)
    latent = rms_norm(latent, torch.ones_like(cache.norm) if cache.is_fp8 else cache.norm, eps)
    key = rotate_pairs(key[:, None], cos_sin)[:, 0].bfloat16()
    cache.entries.flatten(0, 1)[cache_slots] = torch.cat((to_words(latent, dtype), key.view(dtype)), 1)
    return q if query_norm is None else rms_norm(q, query_norm, eps).bfloat16()


def read_entries(cache: LatentPages, pages: Tensor, positions: range) -> Tensor:
    """Some of a sequence's entries, as BF16 [positions, entry]."""
    used = pages[positions.start // PAGE_TOKENS : -(-positions.stop // PAGE_TOKENS)]
    entries = cache.entries.index_select(0, used).flatten(0, 1).narrow(0, positions.start % PAGE_TOKENS, len(positions))
    if not cache.is_fp8:
        return entries
    latents, keys = entries.tensor_split([cache.latent_words], 1)
    return torch.cat((from_words(latents).mul_(cache.norm), keys.view(torch.bfloat16)), 1)


def blocks_from_last(length: int, size: int) -> Iterator[range]:
    """A sequence's positions, `size` at a time. If that is at least its tokens, only the first block needs a mask."""
    return (range(max(0, end - size), end) for end in range(length, 0, -size))


class MLAHeads:
    """MLA's attention."""

    def __init__(self, shape: MLAShape, up: LatentUp, scale: float, device: torch.device) -> None:
        self._shape, self._up, self._scale, self._dtype = shape, up, scale, mla_dtype(device)

    @property
    def row_bytes(self) -> int:
        """Bounds the temporaries at any context length, but for under 100 MB that does not grow with the tokens."""
        return self._shape.heads * self._padded_dims * (8 + 6 * self._dtype.itemsize)

    @property
    def _padded_dims(self) -> int:
        """Flash attention wants one size for keys and values, and a multiple of 8."""
        return -(-max(self._shape.nope + self._shape.rope, self._shape.value) // 8) * 8

    def __call__(
        self, q: Tensor, cos_sin: Tensor, batch: PagedBatch, cache: LatentPages, pairs: UpPairs | None = None
    ) -> Tensor:
        """q is FP32 [tokens, heads * (nope + rope)], not yet rotated. Gives BF16 [tokens, heads * value]."""
        shape = self._shape
        q = rotate_pairs(q.unflatten(1, (shape.heads, -1)), cos_sin).to(self._dtype)
        out = q.new_empty(len(q), shape.heads, shape.value, dtype=torch.bfloat16)
        for pages, (first, tokens, length) in zip(batch.page_table, batch.spans.tolist(), strict=True):
            attend, limit = self._absorbed, max(1, ABSORBED_QUERIES // shape.heads)
            if shape.expands(tokens, length):
                attend, limit = self._expanded, tokens
            for start in range(0, tokens, limit):
                end = min(start + limit, tokens)
                piece = slice(first + start, first + end)
                mixed = attend(q[piece].transpose(0, 1), cache, pages, length - tokens + end, pairs and pairs[piece])
                out[piece] = mixed.transpose(0, 1)
        return out.flatten(1)

    def _absorbed(self, q: Tensor, cache: LatentPages, pages: Tensor, length: int, pairs: UpPairs | None) -> Tensor:
        """Both forms take and give [heads, tokens, dims]. The last token is at the last of `length` positions."""
        shape, (heads, tokens, _) = self._shape, q.shape
        absorbed = q.new_empty(heads, tokens, shape.rank)
        self._up.absorb(q[..., : shape.nope].transpose(0, 1), absorbed.transpose(0, 1))
        if pairs:
            pairs.absorb(q[..., : shape.nope].transpose(0, 1), absorbed.transpose(0, 1))
        q = torch.cat((absorbed, q[..., shape.nope :]), 2).flatten(0, 1)
        del absorbed

        def attend(entries: Tensor, is_last: bool) -> Share:
            scores = _product(q, entries.T).mul_(self._scale)
            if is_last and tokens > 1:
                ahead = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu_(1)
                scores.view(heads, tokens, -1)[..., -tokens:].masked_fill_(ahead, -torch.inf)
            log_total = scores.logsumexp(1, keepdim=True)
            return _product(scores.sub_(log_total).exp_().to(q.dtype), entries[:, : shape.rank]), log_total

        size = max(tokens, min(ABSORBED_POSITIONS, ABSORBED_SCORES // len(q)))
        mixed = self._over_blocks(attend, cache, pages, blocks_from_last(length, size))
        latents = mixed.to(q.dtype).unflatten(0, (heads, tokens))
        values = q.new_empty(heads, tokens, shape.value)
        self._up.values(latents.transpose(0, 1), values.transpose(0, 1))
        if pairs:
            pairs.add_values(latents.transpose(0, 1), values.transpose(0, 1))
        return values

    def _expanded(self, q: Tensor, cache: LatentPages, pages: Tensor, length: int, pairs: UpPairs | None) -> Tensor:
        shape, (heads, tokens, _) = self._shape, q.shape

        def padded(x: Tensor) -> Tensor:
            return (pad(x, (0, self._padded_dims - x.shape[2])) if x.shape[2] < self._padded_dims else x)[None]

        def attend(entries: Tensor, is_last: bool) -> Share:
            made = q.new_empty(len(entries), heads, shape.nope + shape.value)
            self._up.expand(entries[:, : shape.rank], made)
            if pairs:
                pairs.expand(entries[:, : shape.rank], made.flatten(1))
            made = made.transpose(0, 1)
            keys = torch.cat((made[..., : shape.nope], entries[:, shape.rank :].expand(heads, -1, -1)), 2)
            mixed, log_total, *_ = FLASH_ATTENTION[q.device.type](
                padded(q), padded(keys), padded(made[..., shape.nope :]), is_causal=is_last, scale=self._scale
            )
            return mixed[0, ..., : shape.value].float(), log_total[0, ..., None]

        return self._over_blocks(attend, cache, pages, blocks_from_last(length, tokens))

    def _over_blocks(
        self, attend: Callable[[Tensor, bool], Share], cache: LatentPages, pages: Tensor, blocks: Iterator[range]
    ) -> Tensor:
        mixed, log_total = attend(read_entries(cache, pages, next(blocks)).to(self._dtype), True)
        for positions in blocks:
            more, log_more = attend(read_entries(cache, pages, positions).to(self._dtype), False)
            mixed.lerp_(more, (log_more - log_total).sigmoid_())
            log_total = log_total.logaddexp(log_more)
            del more
        return mixed


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left @ right
