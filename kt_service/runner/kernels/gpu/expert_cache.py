"""The expert cache's tables on Triton kernels. Nothing here waits for the device, so a CUDA graph can hold it.

One program decides for a layer. Its threads meet at a barrier before they read what others have stored.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels import expert_cache as reference
from kt_service.runner.kernels.choices import Pulls
from kt_service.runner.kernels.expert_cache import Span
from kt_service.runner.kernels.gpu.choices import ID_BLOCK, clock, histogram, note

SHORT_HALF_LIFE = tl.constexpr(reference.SHORT_HALF_LIFE)
LONG_HALF_LIFE = tl.constexpr(reference.LONG_HALF_LIFE)
SHORT_WEIGHT = tl.constexpr(reference.SHORT_WEIGHT)
WAIT_DISCOUNT = tl.constexpr(reference.WAIT_DISCOUNT)
MAX_TOKENS = tl.constexpr(reference.MAX_TOKENS)
MIN_RATE = tl.constexpr(reference.MIN_RATE)
WINDOW = tl.constexpr(reference.WINDOW)
OFFER_MARGIN = tl.constexpr(reference.OFFER_MARGIN)
EMPTY = tl.constexpr(reference.EMPTY)
CLOSED = tl.constexpr(reference.CLOSED)
NEVER = tl.constexpr(1e30)  # the worth of a slot that cannot be taken
UNIT_BYTES = 16  # of one thread's load
# On an H100, these copy an expert of 1.7 MB across PCIe 5 in 36 us, and four warps decide in 2 us, or 4 with a pull.
COPY_UNITS = 256  # that a program has in flight
COPY_PROGRAMS = 512
DECIDING_WARPS = 4


class CacheTables(reference.CacheTables):
    def __init__(self, class_of: Sequence[int], experts: int, top_k: int, max_slots: int, device: torch.device) -> None:
        super().__init__(class_of, experts, top_k, max_slots, device)
        self._sizes = {"LAYERS": len(class_of), "EXPERTS": experts}

    def learn(self, layers: range) -> None:
        tables = self.slot_of, self.rates, self.tally
        _learn_counts[(len(layers),)](self.counts, layers.start, *tables, TOP_K=self.top_k, **self._sizes)

    def admit(self, ids: Tensor, pulls: Pulls) -> tuple[Tensor, Tensor]:
        rest, moves, scratch = torch.empty_like(ids), self._new_moves(), ids.new_empty(self.experts)
        tables = self.slot_of, self.rates, self.tally, *self._slots[pulls.layer]
        given = ids, ids.numel(), *pulls, len(pulls.log)
        _admit[(1,)](*given, *tables, scratch, rest, moves, TOP_K=self.top_k, num_warps=DECIDING_WARPS, **self._sizes)
        return rest, moves

    def admit_offered(self, layer: int, offered: Tensor) -> Tensor:
        moves, owners = self._new_moves(), self._slots[layer].owners
        _admit_offered[(1,)](layer, offered, self.slot_of, owners, self.rates, moves, num_warps=1, **self._sizes)
        return moves

    def assign(self, changes: Tensor) -> None:
        count = changes.shape[1]
        _assign[(triton.cdiv(count, ID_BLOCK.value),)](changes, count, self.slot_of, self.owners, self.max_slots)

    def copy(self, source: Tensor, spans: tuple[Span, ...], bank: Tensor, moves: Tensor) -> None:
        offsets, strides, sizes = (tuple(size // UNIT_BYTES for size in column) for column in zip(*spans, strict=True))
        starts = tuple(accumulate(sizes, initial=0))
        programs = min(COPY_PROGRAMS, triton.cdiv(starts[-1], COPY_UNITS))
        slot_units = bank.stride(0) // UNIT_BYTES
        _copy[(programs,)](source, bank, moves, offsets, strides, starts, len(spans), slot_units, COPY_UNITS)

    def _new_moves(self) -> Tensor:
        return self.slot_of.new_empty(1 + 2 * self.experts)


@triton.jit
def _scores(rates, numbers, mask, TOTAL: tl.constexpr):
    return _mixed(tl.load(rates + numbers, mask, 0.0), tl.load(rates + TOTAL + numbers, mask, 0.0))


@triton.jit
def _mixed(short, long):
    return SHORT_WEIGHT * short + (1 - SHORT_WEIGHT) * long


@triton.jit
def _followed(rate, counts, tokens, HALF_LIFE: tl.constexpr):
    kept = tl.exp2(-tl.minimum(tokens, MAX_TOKENS) / HALF_LIFE)
    rate = kept * rate + (1 - kept) * (counts / tl.maximum(tokens, MIN_RATE))
    return tl.where(rate < MIN_RATE, 0.0, rate)


@triton.jit
def _learn(layer, counts, slots, rates, tally, LAYERS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Gives the layer's new scores."""
    experts = tl.arange(0, counts.shape[0])
    inside, short_at = experts < EXPERTS, rates + layer * EXPERTS + experts
    short, long = tl.load(short_at, inside, 0.0), tl.load(short_at + LAYERS * EXPERTS, inside, 0.0)
    tokens = tl.sum(counts) / TOP_K
    short, long = _followed(short, counts, tokens, SHORT_HALF_LIFE), _followed(long, counts, tokens, LONG_HALF_LIFE)
    tl.store(short_at, short, inside)
    tl.store(short_at + LAYERS * EXPERTS, long, inside)
    tally += layer * (EXPERTS + 2)
    tl.atomic_add(tally + experts, counts.to(tl.int64), counts > 0, sem="relaxed")
    tl.atomic_add(tally + EXPERTS, tl.sum(tl.where(slots >= 0, counts, 0)).to(tl.int64), sem="relaxed")
    return _mixed(short, long)


@triton.jit(do_not_specialize=["first"])
def _learn_counts(
    counts, first, slot_of, rates, tally, LAYERS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr
):
    layer, experts = first + tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    numbers, inside = layer * EXPERTS + experts, experts < EXPERTS
    own, slots = tl.load(counts + numbers, inside, 0), tl.load(slot_of + numbers, inside, -1)
    _learn(layer, own, slots, rates, tally, LAYERS, EXPERTS, TOP_K)
    tl.store(counts + numbers, 0, inside)


@triton.jit
def _wrapped(slots, count):
    return tl.where(slots < count, slots, slots - count)


@triton.jit
def _move(moves, move, source, number, slot, slot_of, owners):
    tl.store(moves + 1 + 2 * move, source)
    tl.store(moves + 2 + 2 * move, slot)
    tl.store(slot_of + number, slot)
    tl.store(owners + slot, number)


@triton.jit(do_not_specialize=["choices", "layer"], do_not_specialize_on_alignment=["ids", *reference.Slots._fields])
def _admit(
    ids,
    choices,
    layer,
    table,
    log,
    log_rows,
    slot_of,
    rates,
    tally,
    owners,
    open_slots,
    hand,
    scratch,
    rest,
    moves,
    LAYERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
):
    now, logged, hand_at = clock(), tl.load(log), tl.load(hand)
    first_open, open_count = tl.load(open_slots), tl.load(open_slots + 1)
    experts, first = tl.arange(0, triton.next_power_of_2(EXPERTS)), layer * EXPERTS
    slots = tl.load(slot_of + first + experts, experts < EXPERTS, -1)
    counts = histogram(ids, choices, experts)
    missed = (counts > 0) & (slots < 0)
    misses = tl.sum(missed.to(tl.int32))
    wanted = tl.load(table + layer * (1 + EXPERTS) + misses)
    scores = _learn(layer, counts, slots, rates, tally, LAYERS, EXPERTS, TOP_K)

    pulled = misses * 0
    if (wanted > 0) & (open_count > 0):
        lanes, start = tl.arange(0, WINDOW), hand_at % open_count
        held = tl.load(owners + first_open + _wrapped(start + lanes, open_count), lanes < open_count, CLOSED)
        tl.store(scratch + experts, counts, experts < EXPERTS)
        tl.debug_barrier()
        is_hit = tl.load(scratch + held - first, (held >= first) & (held < first + EXPERTS), 0) > 0
        waits = (held // EXPERTS + LAYERS - layer - 1) % LAYERS
        worth = _scores(rates, held, held >= 0, LAYERS * EXPERTS) * (1 - WAIT_DISCOUNT / LAYERS * waits)
        worth = tl.where(held == EMPTY, -1.0, worth)
        may_go = (held != CLOSED) & ~is_hit
        pulled = tl.minimum(wanted, tl.sum(may_go.to(tl.int32)))
        worth, scores = tl.where(may_go, worth, NEVER), tl.where(missed, scores, -1.0)
        for move in range(pulled):
            best, worst = tl.argmax(scores, 0), tl.argmin(worth, 0)
            _move(moves, move, best, first + best, first_open + _wrapped(start + worst, open_count), slot_of, owners)
            worth, scores = tl.where(lanes == worst, NEVER, worth), tl.where(experts == best, -1.0, scores)
        tl.store(slot_of + held, -1, may_go & (worth == NEVER) & (held >= 0))
        tl.store(hand, (start + tl.where(tl.min(worth) < 0, 0, WINDOW)) % open_count)
        tl.atomic_add(tally + layer * (EXPERTS + 2) + EXPERTS + 1, pulled.to(tl.int64), sem="relaxed")
    tl.debug_barrier()

    tl.store(moves, pulled)
    for done in range(0, choices, ID_BLOCK):
        places = done + tl.arange(0, ID_BLOCK)
        own = tl.load(ids + places, places < choices, -1)
        has_slot = tl.load(slot_of + first + own, own >= 0, -1) >= 0
        tl.store(rest + places, tl.where(has_slot, -1, own), places < choices)
    if open_count > 0:
        note(log, log_rows, logged, now, layer, choices, misses, pulled)


@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["offered", "owners"])
def _admit_offered(layer, offered, slot_of, owners, rates, moves, LAYERS: tl.constexpr, EXPERTS: tl.constexpr):
    experts, first = tl.arange(0, triton.next_power_of_2(EXPERTS)), layer * EXPERTS
    slots = tl.load(slot_of + first + experts, experts < EXPERTS, -1)
    sources = tl.load(offered + experts, experts < EXPERTS, -1)
    scores = _scores(rates, first + experts, experts < EXPERTS, LAYERS * EXPERTS)
    outside, inside = tl.where((sources >= 0) & (slots < 0), scores, -1.0), tl.where(slots >= 0, scores, NEVER)
    count = layer * 0
    while tl.max(outside) > OFFER_MARGIN * tl.min(inside):
        best, worst = tl.argmax(outside, 0), tl.argmin(inside, 0)
        source, slot = tl.max(tl.where(experts == best, sources, -1)), tl.max(tl.where(experts == worst, slots, -1))
        _move(moves, count, source, first + best, slot, slot_of, owners)
        tl.store(slot_of + first + worst, -1)
        outside, inside = tl.where(experts == best, -1.0, outside), tl.where(experts == worst, NEVER, inside)
        count += 1
    tl.store(moves, count)


@triton.jit(do_not_specialize=["count", "max_slots"])
def _assign(changes, count, slot_of, owners, max_slots):
    places = tl.program_id(0) * ID_BLOCK + tl.arange(0, ID_BLOCK)
    inside = places < count
    slots, numbers = tl.load(changes + places, inside, 0), tl.load(changes + count + places, inside, EMPTY)
    leaving = tl.load(owners + slots, inside, EMPTY)
    numbers = tl.where(tl.load(slot_of + numbers, numbers >= 0, -1) >= 0, EMPTY, numbers)
    tl.store(slot_of + leaving, -1, leaving >= 0)
    tl.store(slot_of + numbers, slots % max_slots, numbers >= 0)
    tl.store(owners + slots, numbers, inside)


@triton.jit
def _copy(
    source,
    bank,
    moves,
    OFFSETS: tl.constexpr,
    STRIDES: tl.constexpr,
    STARTS: tl.constexpr,
    SPANS: tl.constexpr,
    SLOT_UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """All sizes are in units of four words. The programs take the blocks of all moves in turn."""
    source, bank = source.to(tl.pointer_type(tl.int32)), bank.to(tl.pointer_type(tl.int32))
    blocks, words = tl.cdiv(STARTS[SPANS], BLOCK), tl.arange(0, 4)[None, :]
    for task in range(tl.program_id(0), tl.load(moves) * blocks, tl.num_programs(0)):
        move, units = moves + 1 + task // blocks * 2, task % blocks * BLOCK + tl.arange(0, BLOCK)
        index, slot = tl.load(move).to(tl.int64), tl.load(move + 1).to(tl.int64)
        shifts = tl.zeros((BLOCK,), tl.int64)
        for span in tl.static_range(SPANS):
            shifts = tl.where(units >= STARTS[span], index * STRIDES[span] + OFFSETS[span] - STARTS[span], shifts)
        inside = (units < STARTS[SPANS])[:, None]
        values = tl.load(source + (shifts + units)[:, None] * 4 + words, inside)
        tl.store(bank + (slot * SLOT_UNITS + units)[:, None] * 4 + words, values, inside)
