"""The experts that stay on the GPU. Kernels find them through a table, so a captured graph follows every change."""

import time
from collections.abc import Generator, Iterator

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.distributed.group import Group
from kt_service.runner.offload.copier import Copier
from kt_service.runner.offload.placement import Profile
from kt_service.runner.offload.popularity import REVIEW_STEPS, Popularity, Swaps
from kt_service.runner.offload.stream import Event, Stream

SAVE_SECONDS = 30  # a server may end by being killed


class ResidentExperts:
    """Slots are numbered through the ranks in turn, so that each layer's experts spread over them. Every rank knows
    the whole set, holds its own slots, and changes them when the leader says so.
    """

    def __init__(
        self,
        stream: Stream,
        copier: Copier,
        bank: Tensor,
        slots: int,
        top_k: int,
        profile: Profile | None,
        rates: np.ndarray | None = None,
        group: Group | None = None,
    ) -> None:
        """Only the first `slots` of a rank's bank have memory. `rates` choose the first set, not the profile's."""
        self._group = group = group or Group()
        self._stream, self._copier, self._top_k, self._profile = stream, copier, top_k, profile
        layers, experts = shape = copier.layout.layers, copier.layout.experts
        self.bank, self.slots = bank, slots
        self.all_slots = min(slots * group.size, layers * experts)
        self.is_whole = self.all_slots == layers * experts
        self.slot_of, self.counts = torch.zeros(2, *shape, dtype=torch.int32, device=stream.device)
        # This rank's slot in its bank, and that of an expert which another rank holds.
        self.own_slot_of, self.other_slot_of = self.slot_of, None
        if group.size > 1:
            self.own_slot_of, self.other_slot_of = torch.zeros(2, *shape, dtype=torch.int32, device=stream.device)
        self._held = np.zeros(self.all_slots, np.int64)  # the expert that was last copied to each slot
        self.hits = self.choices = self.swaps = 0  # up to the last review
        self._chosen = np.zeros(shape, np.int64)
        self._saved_at = -np.inf
        saved = profile.load(shape) if profile else None  # even if unused: a later release's must be left alone
        self._fill(group.agree(next(first for first in (rates, saved, np.zeros(shape)) if first is not None)), True)
        group.obey("fill_bank", self._fill)
        group.obey("copy_in", self._copy_in)
        group.obey("publish", self._publish_once_copied)

    @property
    def nbytes(self) -> int:
        return self.slots * self.bank.shape[1]

    def resize(self, slots: int) -> None:
        """Every rank calls it at once, between steps or layers. No later work touches a slot beyond the new number."""
        assert not self.is_whole or slots >= self.slots, "a whole set's graphs have no hand-off"
        self.slots, self.all_slots = slots, min(slots * self._group.size, self._slots.size)
        self._held = np.zeros(self.all_slots, np.int64)
        self._fill(self._group.agree(self._popularity.rates), self._adapts)

    def offer(self, layer: int, experts: np.ndarray, bank: Tensor, slots: np.ndarray) -> None:
        """Keeps those of a layer's streamed experts that deserve it, in place of others of the same layer.

        Call it after `GpuExperts.note_prompt` and the layer's run on this bank, and before that bank is filled again.
        """

    def reset(self, rates: np.ndarray, adapts: bool = True) -> None:
        """Fills the bank with the experts of the highest rates, and waits for that."""
        self._group.tell("fill_bank", rates, adapts)
        self._fill(rates, adapts)

    def refresh(self) -> None:
        """Copies this rank's experts from the arena again, and waits for that."""
        self._copy_in(self._held, np.arange(self.all_slots)).synchronize()

    def absent(self, layer: int) -> np.ndarray:
        return np.flatnonzero(self._slots[layer] < 0)

    def census(self) -> tuple[np.ndarray, np.ndarray]:
        """For each expert, how often it was chosen up to the last review, and whether it is resident."""
        return self._chosen, self._slots >= 0

    def poll(self) -> None:
        """Call it between steps. It waits for the GPU only where copies go through pinned buffers."""
        next(self._cycle)

    def save(self) -> None:
        if self._profile and self.choices:
            self._profile.save(self._popularity.rates)
            self._saved_at = time.monotonic()

    def close(self) -> None:
        self._cycle.close()  # it refers to this object, and so would keep the bank
        self.save()

    def _fill(self, rates: np.ndarray, adapts: bool) -> None:
        self._popularity, self._adapts = Popularity(rates, self._top_k), adapts
        self._slots = np.full(rates.shape, -1)
        self._held[:] = self._popularity.best(self.all_slots)
        self.refresh()
        self._publish(self._held, np.arange(self.all_slots))
        self.counts.zero_()
        self._cycle = self._follow_routing()

    def _follow_routing(self) -> Generator[None, None, None]:
        while True:
            yield from [None] * REVIEW_STEPS
            counts = self._stream.download(self.counts)
            self.counts.zero_()
            yield from _until(self._stream.record_event())
            self.hits += int(counts.numpy()[self._slots >= 0].sum())
            self.choices += int(counts.numpy().sum())
            self._chosen += counts.numpy()
            swaps = self._popularity.review(counts.numpy(), self._slots >= 0)
            if time.monotonic() - self._saved_at > SAVE_SECONDS:
                self.save()
            if self._adapts and len(swaps.incoming):
                yield from self._swap(swaps)

    def _swap(self, swaps: Swaps) -> Iterator[None]:
        """While a slot is rewritten, the CPU computes both its old expert and its new one."""
        slots = self._slots.flat[swaps.outgoing]
        self._group.tell("publish", swaps.outgoing, -1)
        self._publish(swaps.outgoing, -1)
        self._group.tell("copy_in", swaps.incoming, slots)
        yield from _until(self._copy_in(swaps.incoming, slots))
        self._group.tell("publish", swaps.incoming, slots)
        self._publish(swaps.incoming, slots)
        self.swaps += len(slots)

    def _copy_in(self, numbers: np.ndarray, slots: np.ndarray) -> Event:
        # Steps that are under way may still read these slots.
        self._copier.stream.wait_event(self._stream.record_event())
        self._held[slots] = numbers
        places, ranks = np.divmod(slots, self._group.size)
        if (own := ranks == self._group.rank).any():
            self._copier.copy(self.bank, numbers[own], places[own])
        self._copied = self._copier.stream.record_event()
        return self._copied

    def _publish_once_copied(self, numbers: np.ndarray, slots: np.ndarray | int) -> None:
        """The leader has seen only its own copies end."""
        self._stream.wait_event(self._copied)
        self._publish(numbers, slots)

    def _publish(self, numbers: np.ndarray, slots: np.ndarray | int) -> None:
        self._slots.flat[numbers] = slots
        self._stream.write(self.slot_of, self._slots)
        if self.other_slot_of is not None:
            places, ranks = np.divmod(self._slots, self._group.size)  # -1 stays
            self._stream.write(self.own_slot_of, np.where(ranks == self._group.rank, places, -1))
            self._stream.write(self.other_slot_of, np.where(ranks == self._group.rank, -1, places))


def _until(event: Event) -> Iterator[None]:
    while not event.query():
        yield
