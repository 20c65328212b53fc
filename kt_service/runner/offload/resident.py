"""The experts that are cached on the GPU. Kernels find them through a table, so a captured graph follows every change.

The tables on the device are the truth, since steps admit the experts that they pull. The host changes them only in
order with the steps, and closes a slot while it copies an expert there.
"""

import time
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.expert_cache import CLOSED, EMPTY, HITS, KEPT, CacheTables, Span, scores_of
from kt_service.runner.offload.copier import Copier
from kt_service.runner.offload.placement import Profile
from kt_service.runner.offload.popularity import Swapper, Swaps, best
from kt_service.runner.offload.size_classes import SizeClasses, moves_between
from kt_service.runner.offload.stream import Event, Stream, until, upload

REVIEW_STEPS = 4
WHOLE_REVIEW_STEPS = 16  # such a review only gathers the statistics
LATE_STEPS = 2  # from the tables that a review has read until its changes
LATE_SHORT_WEIGHT = 0.1  # a copy lands some steps later, when little is left of a short burst of use
BATCH_BYTES = 384 << 20  # of one review's copies. They take about as long as the steps until the next
RELAYED_BATCH_BYTES = 32 << 20  # where they hold the host up
DIVISION_REVIEWS = 16  # between two looks at how the size classes share the bank
MIN_DIVISION_GAIN = 0.001  # of the experts' bytes that a token reads. A new division waits for the GPU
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


def as_bank(memory: Tensor, expert_bytes: int) -> Tensor:
    """Views bytes as the slots that fit in them."""
    return memory.as_strided((len(memory) // expert_bytes, expert_bytes), (expert_bytes, 1))


class ResidentExperts:
    """Slots are numbered through the ranks in turn, so that each layer's experts spread over them. Every rank knows
    the whole set, holds its own slots, and changes them when the leader says so.

    Here a slot is a place in the tables' owners, so it tells its size class too.
    """

    def __init__(
        self,
        stream: Stream,
        copier: Copier,
        classes: SizeClasses,
        tables: CacheTables,
        memory: Tensor,
        capacity: int,
        profile: Profile | None = None,
        rates: np.ndarray | None = None,
        group: Group | None = None,
    ) -> None:
        """Only the first `capacity` bytes of a rank's bank exist. `rates` choose the first set, not the profile's."""
        self._group = group = group or Group()
        self._stream, self._copier, self._profile = stream, copier, profile
        self.classes, self.tables, self.memory, self.capacity = classes, tables, memory, capacity
        self._banks = [as_bank(memory, size) for size in classes.sizes]
        self.banks = [self._banks[number] for number in classes.class_of]  # as each layer sees the memory
        self.division = [0] * len(self._banks)
        self._runs = self._runs_of(self.division)  # each class's slots on all ranks
        self.slot_of, self.counts = tables.slot_of, tables.counts
        layers, experts = shape = copier.layout.layers, copier.layout.experts
        self.is_whole = capacity >= classes.bank_bytes(classes.all_slots)
        # Each class is reviewed as a model of its own, whose experts have these numbers in the whole one.
        self._numbers = [np.arange(layers * experts).reshape(shape)[own].ravel() for own in classes.layers]
        self._own_numbers = np.zeros(layers * experts, int)
        for numbers in self._numbers:
            self._own_numbers[numbers] = np.arange(len(numbers))
        # This rank's slot in its bank, and that of an expert which another rank holds.
        self.own_slot_of, self.other_slot_of = self.slot_of, None
        if group.size > 1:
            self.own_slot_of, self.other_slot_of = torch.full((2, *shape), -1, dtype=torch.int32, device=stream.device)
        self._incoming: tuple[Swaps, Event] | None = None
        self._is_frozen = False  # steps pull nothing, so that the host can know the set
        self._held: np.ndarray | None = None  # which experts are resident, if it does
        self._offered: set[int] = set()  # the layers in which that is out of date
        self._saved_at = -np.inf
        self._cycle: Iterator[None]
        saved = profile.load(shape) if profile else None  # even if unused: a later release's must be left alone
        self._fill(group.agree(next(first for first in (rates, saved, np.zeros(shape)) if first is not None)), True)
        group.obey("fill_bank", self._fill)
        group.obey("divide_bank", self._divide)
        group.obey("copy_in", self._copy_in)
        group.obey("publish", self._publish)

    @property
    def slots(self) -> int:
        return sum(self.division)

    @property
    def all_slots(self) -> int:
        """Those of all ranks."""
        return sum(map(len, self._runs))

    @property
    def all_bytes(self) -> int:
        """What those slots hold when they are full."""
        return sum(len(run) * size for run, size in zip(self._runs, self.classes.sizes, strict=True))

    @property
    def keeps_pulled(self) -> bool:
        """With several ranks, steps cannot change the set, since the others would not learn of it."""
        return self._adapts and self._group.size == 1

    @cached_property
    def _in_arena(self) -> list[tuple[Span, ...]]:
        layers = map(self._copier.layout.layer, range(len(self.banks)))
        return [tuple(Span(offset, size, size) for offset, size in layer.record_spans(0)) for layer in layers]

    def reading(self) -> Reading:
        """Queues a reading, and does not wait for it. `reviewed` is the last that a review has taken."""
        tables = self.tables
        tables.learn(range(len(self.slot_of)))
        return Reading(*(self._stream.download(table).numpy() for table in (tables.owners, tables.rates, tables.tally)))

    def warm_up(self) -> None:
        """Compiles what no made-up step launches."""
        for bank in self._banks:
            self._copy_between(bank, bank, self.tables.admit_offered(0, self.slot_of[0]))

    def pull(self, layer: int, moves: Tensor) -> None:
        """Copies the experts that `tables.admit` has given slots from the arena, on the steps' stream."""
        self.tables.copy(self._copier.layer_in_place(layer), self._in_arena[layer], self.banks[layer], moves)

    def offer(self, layer: int, bank: Tensor, slot_of: Tensor) -> None:
        """Keeps those of a layer's streamed experts that deserve it, in place of others of the same layer.

        Call it after `GpuExperts.note_prompt` and the layer's runs on both banks, and before that one is filled again.
        """
        if self.keeps_pulled and self.slots and not self.is_whole:
            self._copy_between(bank, self.banks[layer], self.tables.admit_offered(layer, slot_of))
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
        """Call it between steps. It waits for the GPU only to divide the bank anew, or to relay a copy."""
        if self._is_frozen:
            self._freeze(False)
        next(self._cycle)

    def resize(self, capacity: int) -> None:
        """Every rank calls it at once, between steps or layers. No later work touches a byte beyond the new capacity.

        Where slots are lost, it waits for the device, and keeps the best experts. The next reviews fill new slots.
        """
        assert not self.is_whole or capacity >= self.capacity, "a whole set's graphs have no hand-off"
        self.capacity = capacity
        self._divide_by(scores_of(self.reviewed.rates, LATE_SHORT_WEIGHT))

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
        self._divide_by(rates)
        owners, swaps = self._read().owners, []
        for run, layers, numbers in zip(self._runs, self.classes.layers, self._numbers, strict=True):
            held, wanted = owners[run.start : run.stop], numbers[best(rates[layers], len(run))]
            swaps.append(Swaps(np.setdiff1d(wanted, held), run.start + np.flatnonzero(~np.isin(held, wanted))))
        self._copy_in(*map(np.concatenate, zip(*swaps, strict=True)))
        self._publish()
        self._stream.write(tables.rates, np.stack([rates, rates]))
        tables.tally.zero_()
        self._freeze(False)
        self.reviewed, self.swaps = self._read(), 0
        self._held = self.reviewed.held if self.is_whole else None
        self._swappers, self._cycle = [Swapper(tables.top_k) for _ in self._runs], self._follow_routing()

    def _freeze(self, is_frozen: bool) -> None:
        if is_frozen:
            self.tables.open_slots.zero_()
        else:
            runs = self.classes.runs(self.division)  # only a lone rank's steps take slots
            self._stream.write(self.tables.open_slots, [(run.start, len(run)) for run in runs])
        self._is_frozen, self._held = is_frozen, self._held if is_frozen else None

    def _follow_routing(self) -> Iterator[None]:
        for review in count(1):
            runs, reading = self._runs, self.reading()
            yield from until(self._stream.record_event())
            before, self.reviewed = self.reviewed, reading
            if time.monotonic() - self._saved_at > SAVE_SECONDS:
                self.save()
            if self.is_whole or not self._adapts:
                yield from [None] * (WHOLE_REVIEW_STEPS - 1)
                continue
            scores = scores_of(reading.rates, LATE_SHORT_WEIGHT)
            if review % DIVISION_REVIEWS == 0 and (division := self._better_division(scores)):
                self._group.tell("divide_bank", division)
                self._divide(division)
            elif len((swaps := self._choose(before, reading, scores, runs)).slots):
                self._group.tell("copy_in", *swaps)
                self._copy_in(*swaps)
            for _ in range(REVIEW_STEPS - 1):
                yield
                self._publish_if_copied()
            while self._incoming:
                yield
                self._publish_if_copied()

    def _choose(self, before: Reading, now: Reading, scores: np.ndarray, runs: list[range]) -> Swaps:
        batch = BATCH_BYTES if self._copier.reaches(len(scores) - 1) else RELAYED_BATCH_BYTES
        tally, found = now.tally - before.tally, []
        for swapper, run, layers, numbers in zip(self._swappers, runs, self.classes.layers, self._numbers, strict=True):
            news, held = now._replace(tally=tally[layers]), now.owners[run.start : run.stop]
            swapper.observe(news.chosen, news.choices - news.hits, news.pulled)
            most = max(1, batch * len(layers) // sum(self._copier.expert_bytes))
            spoken_for = news.pulled * LATE_STEPS // REVIEW_STEPS
            held = np.where(held >= 0, self._own_numbers[held], held)
            incoming, slots = swapper.review(scores[layers], held, spoken_for, most)
            found.append(Swaps(numbers[incoming], run.start + slots))
        swaps = Swaps(*map(np.concatenate, zip(*found, strict=True)))
        self.swaps += int(np.count_nonzero(now.owners[swaps.slots] >= 0))
        return swaps

    def _copy_in(self, incoming: np.ndarray, slots: np.ndarray) -> None:
        """While a slot is rewritten, both its old expert and its new one are misses."""
        self._assign(slots, CLOSED)
        self._incoming = (swaps := Swaps(incoming, slots)), self._copy(swaps)

    def _copy(self, swaps: Swaps) -> Event:
        # Steps that are under way may still use these slots.
        self._copier.stream.wait_event(self._stream.record_event())
        is_own = swaps.slots % self._group.size == self._group.rank
        for number, bank in enumerate(self._banks):
            if (own := is_own & (swaps.slots // self.tables.max_slots == number)).any():
                self._copier.copy(bank, swaps.incoming[own], self._in_bank(swaps.slots[own]))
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

    def _best_division(self, scores: np.ndarray) -> list[int]:
        """A layer can pull only into slots of its own size, and a pull saves more than a rare hit does."""
        return self.classes.divide(scores, self.capacity, self.tables.top_k // 2 * self.keeps_pulled)

    def _better_division(self, scores: np.ndarray) -> list[int] | None:
        if (division := self._best_division(scores)) == self.division:
            return None
        gain = self.classes.hit_share(scores, division) - self.classes.hit_share(scores, self.division)
        return division if gain > MIN_DIVISION_GAIN else None

    def _divide_by(self, scores: np.ndarray) -> None:
        """Only the leader reviews, so only its scores are up to date."""
        self._divide(self._group.agree(self._best_division(scores) if self._group.leads else None))

    def _divide(self, division: list[int]) -> None:
        """Every rank calls it at once, with the same division."""
        before, self._runs, self.division = self._runs, self._runs_of(division), division
        was_open, is_open = masks = np.zeros((2, len(self.tables.owners)), bool)
        for mask, runs in zip(masks, (before, self._runs), strict=True):
            for run in runs:
                mask[run.start : run.stop] = True
        self._assign(np.flatnonzero(is_open & ~was_open), EMPTY)
        if len(lost := np.flatnonzero(was_open & ~is_open)):
            self._publish(discards=True)  # a prefill may already be streaming those experts
            self._move(before, lost)
            self._cycle = self._follow_routing()  # a review under way has seen the old slots
        self._freeze(self._is_frozen)

    def _move(self, before: list[range], lost: np.ndarray) -> None:
        """Brings the experts that are kept into their class's new run, and closes the lost slots."""
        owners, rates, _ = self._read()
        worth, group = np.where(owners >= 0, scores_of(rates).ravel()[owners], -1), self._group
        moves = group.agree(moves_between(before, self._runs, worth, group.size) if group.leads else None)
        for pairs in moves:
            if len(own := pairs[pairs[:, 0] % group.size == group.rank]):
                bank, places = self._banks[own[0, 0] // self.tables.max_slots], np.append(len(own), self._in_bank(own))
                self._copy_between(bank, bank, upload(places, torch.int32, self._stream.device))
        sources, targets = np.concatenate(moves).T
        self._assign(lost, CLOSED)
        self._assign(targets, owners[sources])

    def _copy_between(self, source: Tensor, bank: Tensor, moves: Tensor) -> None:
        self.tables.copy(source, (Span(0, source.stride(0), source.shape[1]),), bank, moves)

    def _runs_of(self, division: list[int]) -> list[range]:
        ranks, runs = self._group.size, []
        for number, (run, layers) in enumerate(zip(self.classes.runs(division), self.classes.layers, strict=True)):
            first = number * self.tables.max_slots + run.start * ranks
            runs.append(range(first, first + min(len(run) * ranks, len(layers) * self.tables.experts)))
        return runs

    def _in_bank(self, slots: np.ndarray) -> np.ndarray:
        return slots % self.tables.max_slots // self._group.size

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
