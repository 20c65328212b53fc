"""Banks of experts, cut from arenas that the engine packed, and adapters for them."""

import numpy as np
import torch

from tests.support.reference import PARTS, RoutedAdapter, random_factors

POISON = 0xFF  # NaN as a float of any width, as an FP8 code and as a scale


def records_of(arena, expert):
    stored = np.frombuffer(arena, np.uint8)
    return np.concatenate([stored[at : at + size] for at, size in arena.layout.layer(0).record_spans(expert)])


def bank_of(arena, experts, device="cpu"):
    """A bank with these experts in its odd slots, last first, and their slot_of."""
    bank = np.full((2 * len(experts) + 1, arena.layout.layer(0).expert_bytes), POISON, np.uint8)
    slot_of = np.full(arena.layout.experts, -1, np.int32)
    for place, expert in enumerate(reversed(experts)):
        slot_of[expert] = 2 * place + 1
        bank[slot_of[expert]] = records_of(arena, expert)
    return torch.from_numpy(bank).to(device), torch.from_numpy(slot_of).to(device)


def adapter_of(rng, layout, ranks, form="per expert"):
    """`ranks` has gate's, up's and down's for each layer; 0 leaves one alone."""
    layers, shape = [], (layout.experts, layout.hidden, layout.width)
    for own in ranks:
        targeted = {part: rank for part, rank in zip(PARTS, own, strict=True) if rank}
        layers.append(parts := random_factors(rng, *shape, targeted, targeted, shared_outer=form == "shared outer"))
        if form == "fused":
            parts["up"] = parts["gate"]._replace(b=parts["up"].b)
    return RoutedAdapter(*layers)


def to_device(x, ids, weights, device="cpu"):
    x = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return x.to(device), torch.from_numpy(ids).to(device), torch.from_numpy(weights).to(device)


def run_banks(grouped, arena, batch, *expert_sets):
    """One `run` for each set. Each bank is spoilt right after its run, as a staging buffer would be."""
    work = grouped.start(0, *to_device(*batch, grouped.device))
    for experts in expert_sets:
        bank, slot_of = bank_of(arena, experts, grouped.device)
        work.run(bank, slot_of)
        bank.fill_(POISON)
        slot_of.fill_(0)
    return work.finish().cpu().numpy()
