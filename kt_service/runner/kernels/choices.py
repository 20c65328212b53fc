"""Divides a layer's chosen experts among the executors."""

import torch
from torch import Tensor


def skip_resident(ids: Tensor, slot_of: Tensor, counts: Tensor) -> Tensor:
    """The ids, with -1 for experts with a bank slot. Adds every choice to `counts`. All are int32; id -1 stays."""
    experts = ids.clamp(min=0)
    counts.index_add_(0, experts.flatten(), (ids >= 0).flatten().int())
    return torch.where(slot_of[experts] >= 0, -1, ids)


def take_share(ids: Tensor, experts: int, share: float) -> tuple[Tensor, Tensor]:
    """Takes that share of the chosen experts, the lowest first. Gives the ids with -1 for those, and their `slot_of`.

    The count is rounded so that the slower side ends soonest, if `share` is the taker's share of both sides' rate.
    """
    chosen = ids[ids >= 0].unique()
    taken = chosen[: int((len(chosen) + 1) * torch.tensor(share))]
    slot_of = ids.new_full((experts,), -1)
    slot_of[taken] = taken
    return torch.where(torch.isin(ids, taken), -1, ids), slot_of
