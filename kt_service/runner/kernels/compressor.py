"""Compresses blocks of positions into entries: each channel is a mean, weighted by the softmax of gates.

An entry covers its own block and the `parts - 1` before it, and a position has a value and a gate for each part that it
plays. Between steps, the positions so far of an unfinished entry are kept as one position that weighs as they do:
its value is their mean, and its gate the log of their summed weights. That is kept as of each of the last few
positions, so that a batch may begin after any of them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_service.runner.kernels.torch_backend import PagedBatch, rms_norm, rotate_halves, rotate_pairs


@dataclass(frozen=True)
class Entries:
    """Cached vectors: an indexer's keys, or those of compressed attention, which are its values too.

    Entry n stands for the n-th block of `ratio` positions, and is visible from that block's last position on.
    """

    pages: Tensor  # BF16 [pages, entries in a page, dim]
    ratio: int
    batch: PagedBatch

    def cache_slots(self, sequences: Tensor | int, numbers: Tensor) -> Tensor:
        """Which rows of `vectors` hold those entries of those sequences."""
        size = self.pages.shape[1]
        return self.batch.page_table[sequences, numbers // size].long() * size + numbers % size

    @property
    def vectors(self) -> Tensor:
        return self.pages.flatten(0, 1)


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # FP32 [dim]
    eps: float


@dataclass(frozen=True)
class Pooling:
    """How a block's positions become an entry."""

    norm: Norm
    gate_bias: Tensor | None = None  # FP32 [ratio, parts, dim]. None: there are no gates, and the mean is a plain one
    by_halves: bool = False  # as in `rope_heads`

    @property
    def parts(self) -> int:
        return 1 if self.gate_bias is None else self.gate_bias.shape[1]


def rope_heads(x: Tensor, norm: Norm | None, cos_sin: Tensor, by_halves: bool = False) -> Tensor:
    """Normalises FP32 [tokens, heads, dim], applies RoPE, and rounds the result to BF16.

    RoPE pairs neighbours among the last dims, or `by_halves`, one half of the first dims with the other, as GQA does.
    """
    x = rms_norm(x, norm.weight, norm.eps) if norm else x
    return (rotate_halves(x, cos_sin) if by_halves else rotate_pairs(x, cos_sin)).bfloat16()


def cache_tokens(x: Tensor, norm: Norm, cos_sin: Tensor, recent: Entries) -> None:
    """Normalises FP32 [tokens, dim], applies RoPE, and stores each vector as the entry of its position."""
    recent.vectors[recent.batch.cache_slots] = rope_heads(x[:, None], norm, cos_sin)[:, 0]


@dataclass(frozen=True)
class Unfinished:
    """The value and gate of entry n, as of position p, are at p % places and n % parts."""

    pages: Tensor  # FP32 [pages, places, parts, 2, dim], with 1 + max_drafts places
    cache_slots: Tensor  # int32 [tokens]: the page of each token's sequence


def compress(x: Tensor, pooling: Pooling, cos_sin: Tensor, unfinished: Unfinished, entries: Entries) -> None:
    """Writes the entries that a batch finishes, normalised and rotated, and keeps what it adds to the others.

    x is FP32 [tokens, 2 * parts * dim], values first, or without gates [tokens, dim]. cos_sin has the angles of the
    first position in each token's block.
    """
    gate_bias = pooling.gate_bias
    if gate_bias is None:
        x, gate_bias = pad(x, (0, x.shape[1])), x.new_zeros(entries.ratio, 1, x.shape[1])
    ratio, parts, dim = gate_bias.shape
    x = x.unflatten(1, (2, parts, dim))
    places = torch.arange(parts * ratio, device=x.device)
    biases = gate_bias.transpose(0, 1).flatten(0, 1)
    ring = unfinished.pages.shape[1]
    for sequence, (first, tokens, end) in enumerate(entries.batch.spans.tolist()):
        start, page = end - tokens, unfinished.cache_slots[first : first + 1]
        numbers = torch.arange(start // ratio, (end - 1) // ratio + parts, device=x.device)
        offsets = (numbers[:, None] + 1 - parts) * ratio + places - start  # [entries, places]: tokens of the sequence
        values, gates = x[first + offsets.clamp(0, tokens - 1), :, places // ratio].unbind(2)
        gates = (gates + biases).masked_fill_((offsets < 0)[..., None], -torch.inf)

        kept = unfinished.pages[page, (start - 1) % ring, numbers % parts]
        is_new = (offsets[:, :1, None] >= 0) | (start == 0)
        values = torch.cat((values, kept[:, :1].masked_fill(is_new, 0)), 1)
        gates = torch.cat((gates, kept[:, 1:].masked_fill(is_new, -torch.inf)), 1)

        for position in range(max(start, end - ring), end):
            own = slice((position + 1) // ratio - start // ratio, position // ratio + parts - start // ratio)
            so_far = gates[own].masked_fill(pad(offsets[own] > position - start, (0, 1))[..., None], -torch.inf)
            pooled = (values[own] * so_far.softmax(1)).sum(1), so_far.logsumexp(1)
            unfinished.pages[page, position % ring, numbers[own] % parts] = torch.stack(pooled, 1)
        if done := end // ratio - start // ratio:
            means = (values[:done] * gates[:done].softmax(1)).sum(1, keepdim=True)
            finished = rope_heads(means, pooling.norm, cos_sin[first + offsets[:done, -1]], pooling.by_halves)
            entries.vectors[entries.cache_slots(sequence, numbers[:done])] = finished[:, 0]
