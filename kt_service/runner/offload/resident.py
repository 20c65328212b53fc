"""The experts that are cached on the GPU. Kernels find them through a table, so a captured graph follows every change.

The tables on the device are the truth, since steps admit the experts that they pull. The host changes them only in
order with the steps, and closes a slot while it copies an expert there.
"""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service._engine import record_spans
from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.expert_cache import CLOSED, EMPTY, HITS, KEPT, CacheTables, Span, scores_of
from kt_service.runner.offload.copier import Copier
from kt_service.runner.offload.placement import Profile
from kt_service.runner.offload.popularity import Swapper, Swaps, best
from kt_service.runner.offload.stream import Event, Stream, until, upload

REVIEW_STEPS = 4
WHOLE_REVIEW_STEPS = 16  # such a review only gathers the statistics
LATE_STEPS = 2  # from the tables that a review has read until its changes
LATE_SHORT_WEIGHT = 0.1  # a copy lands some steps later, when little is left of a short burst of use
BATCH_BYTES = 384 << 20  # of one review's copies. They take about as long as the steps until the next
RELAYED_BATCH_BYTES = 32 << 20  # where they hold the host up
SAVE_SECONDS = 30  # a server may end by being killed


class Reading(NamedTuple):
    """The cache at one point among the steps. It is valid once the device has got there."""

    owners: np.ndarray
    rates: np.ndarray
    tally: np.ndarray

    @property
    def chosen(self) -> np.ndarray:
        return self.tally[:, :HITS]

    @property
    def choices(self) -> int:
        return int(self.chosen.sum())

    @property
    def hits(self) -> int:
        return int(self.tally[:, HITS].sum())

    @property
    def pulled(self) -> int:
        """How many experts have been pulled and kept."""
        return int(self.tally[:, KEPT].sum())

    @property
    def held(self) -> np.ndarray:
        """Which of [layers, experts] are resident."""
        held = np.zeros(self.chosen.shape, bool)
        held.flat[self.owners[self.owners >= 0]] = True
        return held


class ResidentExperts:
    """Slots are numbered through the ranks in turn, so that each layer's experts spread over them. Every rank knows
    the whole set, holds its own slots, and changes them when the leader says so.
    """

    def __init__(
        self,
        stream: Stream,
        copier: Copier,
        tables: CacheTables,
        bank: Tensor,
        slots: int,
        profile: Profile | None = None,
        rates: np.ndarray | None = None,
        group: Group | None = None,
    ) -> None:
        """Only the first `slots` of a rank's bank have memory. `rates` choose the first set, not the profile's."""
        self._group = group = group or Group()
        self._stream, self._copier, self._profile = stream, copier, profile
        self.tables, self.bank, self.slots = tables, bank, slots
        self.slot_of, self.counts = tables.slot_of, tables.counts
        layers, experts = shape = copier.layout.layers, copier.layout.experts
        self.is_whole = self.all_slots == layers * experts
        # This rank's slot in its bank, and that of an expert which another rank holds.
        self.own_slot_of, self.other_slot_of = self.slot_of, None
        if group.size > 1:
            self.own_slot_of, self.other_slot_of = torch.full((2, *shape), -1, dtype=torch.int32, device=stream.device)
        self._in_bank = (Span(0, bank.stride(0), bank.shape[1]),)
        self._incoming: tuple[Swaps, Event] | None = None
        self._is_frozen = False  # steps pull nothing, so that the host can know the set
        self._held: np.ndarray | None = None  # which experts are resident, if it does
        self._offered: set[int] = set()  # the layers in which that is out of date
        self._saved_at = -np.inf
        self._cycle: Iterator[None]
        saved = profile.load(shape) if profile else None  # even if unused: a later release's must be left alone
        self._fill(group.agree(next(first for first in (rates, saved, np.zeros(shape)) if first is not None)), True)
        group.obey("fill_bank", self._fill)
        group.obey("copy_in", self._copy_in)
        group.obey("publish", self._publish)

    @property
    def all_slots(self) -> int:
        """Those of all ranks."""
        return min(self.slots * self._group.size, self.slot_of.numel())

    @property
    def nbytes(self) -> int:
        return self.slots * self.bank.shape[1]

    @property
    def keeps_pulled(self) -> bool:
        """With several ranks, steps cannot change the set, since the others would not learn of it."""
        return self._adapts and self._group.size == 1

    @cached_property
    def _in_arena(self) -> tuple[Span, ...]:
        return tuple(Span(offset, size, size) for offset, size in record_spans(self._copier.layout, 0))

    def reading(self) -> Reading:
        """Queues a reading, and does not wait for it. `reviewed` is the last that a review has taken."""
        tables = self.tables
        tables.learn(range(len(self.slot_of)))
        return Reading(*(self._stream.download(table).numpy() for table in (tables.owners, tables.rates, tables.tally)))

    def warm_up(self) -> None:
        """Compiles what no made-up step launches."""
        self.tables.copy(self.bank, self._in_bank, self.bank, self.tables.admit_offered(0, self.slot_of[0]))

    def pull(self, layer: int, moves: Tensor) -> None:
        """Copies the experts that `tables.admit` has given slots from the arena, on the steps' stream."""
        self.tables.copy(self._copier.layer_in_place(layer), self._in_arena, self.bank, moves)

    def offer(self, layer: int, bank: Tensor, slot_of: Tensor) -> None:
        """Keeps those of a layer's streamed experts that deserve it, in place of others of the same layer.

        Call it after `GpuExperts.note_prompt` and the layer's runs on both banks, and before that one is filled again.
        """
        if self.keeps_pulled and self.slots and not self.is_whole:
            spans = (Span(0, bank.stride(0), bank.shape[1]),)
            self.tables.copy(bank, spans, self.bank, self.tables.admit_offered(layer, slot_of))
            self._offered.add(layer)

    def absent(self, layer: int) -> np.ndarray:
        """The answer holds until the next `poll`, `resize` or `offer` of this layer, and no step pulls meanwhile.

        The first call after any of those may wait for the device.
        """
        if self._held is None or layer in self._offered:
            self._freeze(not self.is_whole)
            self._held, self._offered = self._read().held, set()
        return np.flatnonzero(~self._held[layer])

    def poll(self) -> None:
        """Call it between steps. It waits for the GPU only where copies go through pinned buffers."""
        if self._is_frozen:
            self._freeze(False)
        next(self._cycle)

    def resize(self, slots: int) -> None:
        """Every rank calls it at once, between steps or layers. No later work touches a slot beyond the new number.

        Shrinking waits for the device, and keeps the best experts. New slots are filled at the next reviews.
        """
        assert not self.is_whole or slots >= self.slots, "a whole set's graphs have no hand-off"
        before, self.slots = self.all_slots, slots
        if self.all_slots > before:
            self.tables.owners[before : self.all_slots] = EMPTY
        elif self.all_slots < before:
            self._publish(discards=True)  # a prefill may already be streaming those experts
            self._move_down(before)
        self._freeze(self._is_frozen)

    def reset(self, rates: np.ndarray, adapts: bool = True) -> None:
        """Forgets all routing, fills the bank with the experts of the highest rates, and waits for that.

        Graphs must be recorded again if `adapts` changes.
        """
        self._group.tell("fill_bank", rates, adapts)
        self._fill(rates, adapts)

    def rewind(self) -> None:
        """Repeats the last reset, or that of the start, on the slots that there are now. Every rank calls it."""
        self._fill(self._first_rates, self._adapts)

    def refresh(self) -> None:
        """Copies this rank's experts from the arena again, and waits for that."""
        self._publish()
        owners = self._read().owners
        self._copy(Swaps(owners[owners >= 0], np.flatnonzero(owners >= 0))).synchronize()

    def save(self) -> None:
        if self._profile and self.reviewed.choices:
            self._profile.save(self.reviewed.rates[1].astype(np.float64))
            self._saved_at = time.monotonic()

    def close(self) -> None:
        self._cycle = iter(())  # it refers to this object, and so would keep the bank
        self.save()

    def _fill(self, rates: np.ndarray, adapts: bool) -> None:
        tables, self._first_rates, self._adapts = self.tables, rates, adapts
        self._publish()
        tables.owners[: self.all_slots].clamp_(min=EMPTY)
        owners, wanted = self._read().owners[: self.all_slots], best(rates, self.all_slots)
        self._copy_in(np.setdiff1d(wanted, owners), np.flatnonzero(~np.isin(owners, wanted)))
        self._publish()
        self._stream.write(tables.rates, np.stack([rates, rates]))
        tables.tally.zero_()
        self._freeze(False)
        self.reviewed, self.swaps = self._read(), 0
        self._held = self.reviewed.held if self.is_whole else None
        self._swapper, self._cycle = Swapper(tables.top_k), self._follow_routing()

    def _freeze(self, is_frozen: bool) -> None:
        self.tables.open_slots.fill_(0 if is_frozen else self.all_slots)
        self._is_frozen, self._held = is_frozen, self._held if is_frozen else None

    def _follow_routing(self) -> Iterator[None]:
        while True:
            slots, reading = self.all_slots, self.reading()
            yield from until(self._stream.record_event())
            before, self.reviewed = self.reviewed, reading
            if time.monotonic() - self._saved_at > SAVE_SECONDS:
                self.save()
            if self.is_whole or not self._adapts:
                yield from [None] * (WHOLE_REVIEW_STEPS - 1)
                continue
            if len((swaps := self._choose(before, reading, slots)).slots):
                self._group.tell("copy_in", *swaps)
                self._copy_in(*swaps)
            for _ in range(REVIEW_STEPS - 1):
                yield
                self._publish_if_copied()
            while self._incoming:
                yield
                self._publish_if_copied()

    def _choose(self, before: Reading, now: Reading, slots: int) -> Swaps:
        news = now._replace(tally=now.tally - before.tally)
        self._swapper.observe(news.chosen, news.choices - news.hits, news.pulled)
        is_pinned = self._copier.reaches(len(self.slot_of) - 1)
        most = max(1, (BATCH_BYTES if is_pinned else RELAYED_BATCH_BYTES) // self._copier.layout.expert_bytes)
        spoken_for = news.pulled * LATE_STEPS // REVIEW_STEPS
        swaps = self._swapper.review(scores_of(now.rates, LATE_SHORT_WEIGHT), now.owners[:slots], spoken_for, most)
        self.swaps += int(np.count_nonzero(now.owners[swaps.slots] >= 0))
        return swaps

    def _copy_in(self, incoming: np.ndarray, slots: np.ndarray) -> None:
        """While a slot is rewritten, both its old expert and its new one are misses."""
        self._assign(slots, CLOSED)
        self._incoming = (swaps := Swaps(incoming, slots)), self._copy(swaps)

    def _copy(self, swaps: Swaps) -> Event:
        # Steps that are under way may still use these slots.
        self._copier.stream.wait_event(self._stream.record_event())
        places, ranks = np.divmod(swaps.slots, self._group.size)
        if (own := ranks == self._group.rank).any():
            self._copier.copy(self.bank, swaps.incoming[own], places[own])
        return self._copier.stream.record_event()

    def _publish_if_copied(self) -> None:
        if self._incoming and self._incoming[1].query():
            self._group.tell("publish")
            self._publish()

    def _publish(self, discards: bool = False) -> None:
        """Opens the slots that the host was filling, if any, to the work that is queued from now on."""
        if self._incoming:
            (swaps, copied), self._incoming = self._incoming, None
            self._stream.wait_event(copied)
            self._assign(swaps.slots, EMPTY if discards else swaps.incoming)

    def _move_down(self, before: int) -> None:
        """Each rank keeps the best experts of its own slots."""
        (owners, rates, _), size, after = self._read(), self._group.size, self.all_slots
        worth = np.where(owners >= 0, scores_of(rates).ravel()[owners], -1)
        sources, targets = [], []
        for rank in range(size):
            own = np.arange(rank, before, size)
            kept = own[np.argsort(-worth[own], kind="stable")[: self.slots]]
            sources.append(kept[kept >= after])
            targets.append(np.setdiff1d(own[: self.slots], kept))
        source, target = self._group.agree([np.concatenate(sources), np.concatenate(targets)])
        moved = np.stack([source, target], 1)[source % size == self._group.rank] // size
        if len(moved):
            moves = upload(np.append(len(moved), moved), torch.int32, self._stream.device)
            self.tables.copy(self.bank, self._in_bank, self.bank, moves)
        self._assign(np.arange(after, before), CLOSED)
        self._assign(target, owners[source])
        self._cycle = self._follow_routing()  # a review under way has seen the old slots

    def _assign(self, slots: np.ndarray, owners: np.ndarray | int) -> None:
        if not len(slots):
            return
        self._held = None
        self.tables.assign(upload(np.stack(np.broadcast_arrays(slots, owners)), torch.int32, self._stream.device))
        if self.other_slot_of is not None:
            size = self._group.size
            places, is_own = self.slot_of // size, self.slot_of % size == self._group.rank  # -1 stays
            self.own_slot_of.copy_(places.masked_fill(~is_own, -1))
            self.other_slot_of.copy_(places.masked_fill(is_own, -1))

    def _read(self) -> Reading:
        reading = self.reading()
        self._stream.synchronize()
        return reading
