"""Pools blocks of positions into entries: each channel is a mean of values, weighted by the softmax of their gates.

An entry pools its own block and the `parts - 1` before it, and a position has a value and a gate for each part that it
plays. Between steps, the positions so far of an unfinished entry are kept as one position that weighs as they do:
its value is their mean, and its gate the log of their summed weights.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kt_service.runner.kernels.entries import Entries, Norm, turn_heads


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
