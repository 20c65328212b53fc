"""Counts a layer's chosen experts, and divides them among the executors, without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.choices import LOG_FIELDS, Pulls

ID_BLOCK = tl.constexpr(256)
COMPARED_IDS = tl.constexpr(8)  # with every expert at once
FIELDS = tl.constexpr(LOG_FIELDS)


def count_choices(ids: Tensor, counts: Tensor) -> None:
    choices = ids[0].numel()
    _count_choices[triton.cdiv(choices, ID_BLOCK.value), len(ids)](ids, choices, counts, counts.shape[1])


def skip_resident(ids: Tensor, slot_of: Tensor, counts: Tensor) -> Tensor:
    rest = torch.empty_like(ids)
    _skip_resident[(triton.cdiv(ids.numel(), ID_BLOCK.value),)](ids, slot_of, counts, rest, ids.numel())
    return rest


def take_share(ids: Tensor, pulls: Pulls) -> tuple[Tensor, Tensor]:
    experts = pulls.table.shape[1] - 1
    rest, slot_of = torch.empty_like(ids), ids.new_empty(experts)
    _take_share[(1,)](ids, ids.numel(), *pulls, len(pulls.log), rest, slot_of, experts)
    return rest, slot_of


@triton.jit(do_not_specialize=["choices"], do_not_specialize_on_alignment=["ids", "counts"])
def _count_choices(ids, choices, counts, EXPERTS: tl.constexpr):
    layer, places = tl.program_id(1), tl.program_id(0) * ID_BLOCK + tl.arange(0, ID_BLOCK)
    experts = tl.load(ids + layer * choices + places, places < choices, other=-1)
    tl.atomic_add(counts + layer * EXPERTS + experts, 1, experts >= 0, sem="relaxed")


@triton.jit(do_not_specialize=["choices"], do_not_specialize_on_alignment=["ids", "slot_of", "counts"])
def _skip_resident(ids, slot_of, counts, rest, choices):
    places = tl.program_id(0) * ID_BLOCK + tl.arange(0, ID_BLOCK)
    experts = tl.load(ids + places, places < choices, other=-1)
    tl.atomic_add(counts + experts, 1, experts >= 0, sem="relaxed")
    slots = tl.load(slot_of + experts, experts >= 0, other=-1)
    tl.store(rest + places, tl.where(slots >= 0, -1, experts), places < choices)


@triton.jit(do_not_specialize=["choices", "layer"], do_not_specialize_on_alignment=["ids"])
def _take_share(ids, choices, layer, table, log, log_rows, rest, slot_of, EXPERTS: tl.constexpr):
    now, logged = clock(), tl.load(log)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    chosen = (histogram(ids, choices, experts) > 0).to(tl.int32)
    misses = tl.sum(chosen)
    pulled = tl.load(table + layer * (1 + EXPERTS) + misses)
    slots = tl.where((chosen > 0) & (tl.cumsum(chosen, 0) <= pulled), experts, -1)
    tl.store(slot_of + experts, slots, experts < EXPERTS)
    last = tl.max(slots)
    for first in range(0, choices, ID_BLOCK):
        places = first + tl.arange(0, ID_BLOCK)
        own = tl.load(ids + places, places < choices, -1)
        tl.store(rest + places, tl.where(own <= last, -1, own), places < choices)
    note(log, log_rows, logged, now, layer, choices, misses, pulled)


@triton.jit
def histogram(ids, choices, experts):
    """How many of the ids choose each of the experts."""
    meets = tl.zeros((experts.shape[0], COMPARED_IDS), tl.int32)
    for first in range(0, choices, COMPARED_IDS):
        some = first + tl.arange(0, COMPARED_IDS)[None, :]
        meets += (tl.load(ids + some, some < choices, -1) == experts[:, None]).to(tl.int32)
    return tl.sum(meets, 1)


@triton.jit
def clock():
    return tl.extra.cuda.globaltimer().to(tl.int32)


@triton.jit
def note(log, log_rows, logged, now, layer, choices, misses, pulled):
    """`Pulls.note`, for a kernel of one program that has read the count of entries before its last barrier."""
    if logged + 1 < log_rows:
        tl.store(log, logged + 1)
        entry = log + (logged + 1) * FIELDS
        tl.store(entry, now)
        tl.store(entry + 1, layer)
        tl.store(entry + 2, choices)
        tl.store(entry + 3, misses)
        tl.store(entry + 4, pulled)
