"""Divides a layer's chosen experts among the executors, without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ID_BLOCK = 256
SHARE_BLOCK = 16  # ids that are compared with every expert at once


def skip_resident(ids: Tensor, slot_of: Tensor, counts: Tensor) -> Tensor:
    rest = torch.empty_like(ids)
    _skip_resident[(triton.cdiv(ids.numel(), ID_BLOCK),)](ids, slot_of, counts, rest, ids.numel(), ID_BLOCK)
    return rest


def take_share(ids: Tensor, experts: int, share: float) -> tuple[Tensor, Tensor]:
    rest, slot_of = torch.empty_like(ids), ids.new_empty(experts)
    _take_share[(1,)](ids, ids.numel(), float(share), rest, slot_of, experts, SHARE_BLOCK, ID_BLOCK)
    return rest, slot_of


@triton.jit(do_not_specialize=["choices"])
def _skip_resident(ids, slot_of, counts, rest, choices, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.load(ids + places, places < choices, other=-1)
    tl.atomic_add(counts + experts, 1, experts >= 0, sem="relaxed")
    lora_slots = tl.load(slot_of + experts, experts >= 0, other=-1)
    tl.store(rest + places, tl.where(lora_slots >= 0, -1, experts), places < choices)


@triton.jit(do_not_specialize=["choices"], do_not_specialize_on_alignment=["ids"])
def _take_share(ids, choices, share, rest, slot_of, EXPERTS: tl.constexpr, COMPARED: tl.constexpr, BLOCK: tl.constexpr):
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    meets = tl.zeros((experts.shape[0], COMPARED), tl.int32)
    for first in range(0, choices, COMPARED):
        some = first + tl.arange(0, COMPARED)[None, :]
        meets |= (tl.load(ids + some, some < choices, -1) == experts[:, None]).to(tl.int32)
    chosen = tl.max(meets, 1)
    taken = (chosen > 0) & (tl.cumsum(chosen, 0) <= (tl.sum(chosen) + 1) * share)
    lora_slots = tl.where(taken, experts, -1)
    tl.store(slot_of + experts, lora_slots, experts < EXPERTS)
    last = tl.max(lora_slots)
    for first in range(0, choices, BLOCK):
        places = first + tl.arange(0, BLOCK)
        own = tl.load(ids + places, places < choices, -1)
        tl.store(rest + places, tl.where(own <= last, -1, own), places < choices)
