"""Pools blocks of positions into entries: each channel is a mean of values, weighted by the softmax of their gates.

An entry pools its own block and the `parts - 1` before it, and a position has a value and a gate for each part that it
plays. Between steps, the positions so far of an unfinished entry are kept as one position that weighs as they do:
its value is their mean, and its gate the log of their summed weights.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kt_service.runner.kernels.torch_backend import PagedBatch, rms_norm, turn_pairs


@dataclass(frozen=True)
class Entries:
    """Entry n stands for the n-th block of `ratio` positions, and is visible from that block's last position on."""

    pages: Tensor  # BF16 [pages, entries in a page, dim]
    ratio: int
    batch: PagedBatch

    def slots(self, sequences: Tensor | int, numbers: Tensor) -> Tensor:
        """Rows of `vectors`."""
        size = self.pages.shape[1]
        return self.batch.page_table[sequences, numbers // size].long() * size + numbers % size

    @property
    def vectors(self) -> Tensor:
        return self.pages.flatten(0, 1)


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # FP32 [dim]
    eps: float


def turn_heads(x: Tensor, norm: Norm | None, cos_sin: Tensor) -> Tensor:
    """Normalises and turns FP32 [rows, heads, dim], and rounds it to BF16."""
    return turn_pairs(rms_norm(x, norm.weight, norm.eps) if norm else x, cos_sin).bfloat16()


def cache_rows(x: Tensor, norm: Norm, cos_sin: Tensor, recent: Entries) -> None:
    """Normalises and turns FP32 [rows, dim], and makes each row the entry of its position."""
    recent.vectors[recent.batch.cache_slots] = turn_heads(x[:, None], norm, cos_sin)[:, 0]


@dataclass(frozen=True)
class Unfinished:
    pages: Tensor  # FP32 [pages, parts, 2, dim]: the value and gate of entry n are at n % parts
    slots: Tensor  # int32 [rows]: the page of each row's sequence


def pool(x: Tensor, gate_bias: Tensor, norm: Norm, cos_sin: Tensor, unfinished: Unfinished, entries: Entries) -> None:
    """Writes the entries that a step's rows finish, normalised and turned, and keeps what they add to the others.

    x is FP32 [rows, 2 * parts * dim], values first, and gate_bias is FP32 [ratio, parts, dim]. cos_sin has the angles
    of the first position in each row's block.
    """
    ratio, parts, dim = gate_bias.shape
    x = x.unflatten(1, (2, parts, dim))
    places = torch.arange(parts * ratio, device=x.device)
    biases = gate_bias.transpose(0, 1).flatten(0, 1)
    for sequence, (first, rows, end) in enumerate(entries.batch.spans.tolist()):
        start, page = end - rows, unfinished.slots[first : first + 1]
        numbers = torch.arange(start // ratio, (end - 1) // ratio + parts, device=x.device)
        offsets = (numbers[:, None] + 1 - parts) * ratio + places - start  # [entries, places]: rows of the sequence
        values, gates = x[first + offsets.clamp(0, rows - 1), :, places // ratio].unbind(2)
        gates = (gates + biases).masked_fill_(((offsets < 0) | (offsets >= rows))[..., None], -torch.inf)

        kept = unfinished.pages[page, numbers % parts]
        is_new = (offsets[:, :1, None] >= 0) | (start == 0)
        values = torch.cat((values, kept[:, :1].masked_fill(is_new, 0)), 1)
        gates = torch.cat((gates, kept[:, 1:].masked_fill(is_new, -torch.inf)), 1)
        means = (values * gates.softmax(1)).sum(1)

        done = end // ratio - start // ratio
        unfinished.pages[page, numbers[done:] % parts] = torch.stack((means[done:], gates[done:].logsumexp(1)), 1)
        if done:
            finished = turn_heads(means[:done, None], norm, cos_sin[first + offsets[:done, -1]])
            entries.vectors[entries.slots(sequence, numbers[:done])] = finished[:, 0]
