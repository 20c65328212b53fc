"""The experts that stay on the GPU. Kernels find them through a table, so a captured graph follows every change."""

import time
from collections.abc import Generator, Iterator

import numpy as np
import torch

from kt_service.offload.copier import Copier
from kt_service.offload.popularity import REVIEW_STEPS, Popularity, Swaps
from kt_service.offload.profile import Profile
from kt_service.offload.queue import Mark, Queue

SAVE_SECONDS = 30  # a server may end by being killed


class ResidentExperts:
    def __init__(
        self,
        queue: Queue,
        copier: Copier,
        slots: int,
        top_k: int,
        profile: Profile | None,
        rates: np.ndarray | None = None,
    ) -> None:
        """`rates` choose the first set in place of the profile's."""
        self._queue, self._copier, self._top_k, self._profile = queue, copier, top_k, profile
        layers, experts = shape = copier.layout.layers, copier.layout.experts
        self.bank = copier.new_bank(slots)
        self.is_whole = slots == layers * experts
        self.slot_of, self.counts = torch.zeros(2, *shape, dtype=torch.int32, device=queue.device)
        self.hits = self.choices = self.swaps = 0  # up to the last review
        self._chosen = np.zeros(shape, np.int64)
        self._saved_at = -np.inf
        saved = profile.load(shape) if profile else None  # even if unused: a later release's must be left alone
        self.reset(next(first for first in (rates, saved, np.zeros(shape)) if first is not None))

    def reset(self, rates: np.ndarray, adapts: bool = True) -> None:
        """Fills the bank with the experts of the highest rates, and waits for that."""
        self._popularity, self._adapts = Popularity(rates, self._top_k), adapts
        self._slots = np.full(rates.shape, -1)
        best, slots = self._popularity.best(len(self.bank)), np.arange(len(self.bank))
        self._copy_in(best, slots).synchronize()
        self._publish(best, slots)
        self.counts.zero_()
        self._cycle = self._follow_routing()

    def absent(self, layer: int) -> np.ndarray:
        return np.flatnonzero(self._slots[layer] < 0)

    def census(self) -> tuple[np.ndarray, np.ndarray]:
        """For each expert, how often it was chosen up to the last review, and whether it is resident."""
        return self._chosen, self._slots >= 0

    def tend(self) -> None:
        """Call it between steps. It waits for the GPU only where copies go through pinned buffers."""
        next(self._cycle)

    def save(self) -> None:
        if self._profile and self.choices:
            self._profile.save(self._popularity.rates)
            self._saved_at = time.monotonic()

    def close(self) -> None:
        self._cycle.close()  # it refers to this object, and so would keep the bank
        self.save()

    def _follow_routing(self) -> Generator[None, None, None]:
        while True:
            yield from [None] * REVIEW_STEPS
            counts = self._queue.download(self.counts)
            self.counts.zero_()
            yield from _until(self._queue.mark())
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
        self._publish(swaps.outgoing, -1)
        yield from _until(self._copy_in(swaps.incoming, slots))
        self._publish(swaps.incoming, slots)
        self.swaps += len(slots)

    def _copy_in(self, numbers: np.ndarray, slots: np.ndarray) -> Mark:
        self._copier.queue.follow(self._queue.mark())  # steps that are under way may still read these slots
        self._copier.copy(self.bank, numbers, slots)
        return self._copier.queue.mark()

    def _publish(self, numbers: np.ndarray, slots: np.ndarray | int) -> None:
        self._slots.flat[numbers] = slots
        self._queue.write(self.slot_of, self._slots)


def _until(mark: Mark) -> Iterator[None]:
    while not mark.query():
        yield
