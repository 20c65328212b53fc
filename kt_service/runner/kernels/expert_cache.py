"""The expert cache's tables and its policy, which live on the device, so that a step can keep what it pulls.

An expert's score mixes its rates of use over a short and a long half-life. The best-scoring misses of a layer are
pulled into the slots of the worst-scoring residents of their size. This version runs on the host, as the Triton
kernels' reference and to replay traces.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.kernels.choices import Pulls

# Chosen on traces of Qwen3-30B, Kimi-Linear, OLMoE and Granite. Nearby values move a hit rate by under a point.
SHORT_HALF_LIFE = 3  # tokens
LONG_HALF_LIFE = 128
SHORT_WEIGHT = 0.25
WAIT_DISCOUNT = 0.4  # of a resident's score, if a whole step lies before its layer's next turn
MAX_TOKENS = 256  # a longer prompt weighs as much as this one, so that the answers before it are not forgotten
MIN_RATE = 1e-20  # a lower one becomes 0, since denormal numbers are slow on the host
WINDOW = 1024  # slots among which a layer seeks its victims. The next layer takes the next, once none is empty
OFFER_MARGIN = 1.25  # a streamed expert replaces another only if it scores this many times as high

EMPTY, CLOSED = -1, -2  # owners of a slot. A closed one has no memory of its own, or is being filled by the host
HITS, KEPT = -2, -1  # the last columns of the tally


class Span(NamedTuple):
    """Where a source holds one run of each expert's bytes. A bank slot holds the runs end to end."""

    offset: int
    stride: int
    size: int


class Slots(NamedTuple):
    """One size class's part of the tables."""

    owners: Tensor
    open_slots: Tensor
    hand: Tensor


def scores_of(rates: np.ndarray, short_weight: float = SHORT_WEIGHT) -> np.ndarray:
    return short_weight * rates[0] + (1 - short_weight) * rates[1]


class CacheTables:
    """Experts are numbered through all layers. Moves are int32: their count, then a source and a slot for each.

    Each size class has `max_slots` of the owners, in turn. `slot_of` and moves count from its first.
    """

    def __init__(self, class_of: Sequence[int], experts: int, top_k: int, max_slots: int, device: torch.device) -> None:
        """`class_of` has each layer's size class."""
        self.experts, self.top_k, self.max_slots = experts, top_k, max_slots
        layers, classes = len(class_of), max(class_of) + 1
        self.slot_of = torch.full((layers, experts), -1, dtype=torch.int32, device=device)
        self.owners = torch.full((classes * max_slots,), CLOSED, dtype=torch.int32, device=device)
        self.rates = torch.zeros(2, layers, experts, dtype=torch.float32, device=device)  # short, then long
        self.counts = torch.zeros_like(self.slot_of)  # the choices that `learn` has not yet seen
        self.tally = torch.zeros(layers, experts + 2, dtype=torch.int64, device=device)  # each one's choices in all
        # For each class: the first slot that a pulled expert may take, and how many; and where the next window starts.
        self.open_slots = torch.zeros(classes, 2, dtype=torch.int32, device=device)
        tables = self.owners.view(classes, max_slots), self.open_slots, self.open_slots.new_zeros(classes, 1)
        self._slots = [Slots(*(table[number] for table in tables)) for number in class_of]  # for each layer

    def learn(self, layers: range) -> None:
        """Moves those layers' counts into the rates and the tally."""
        counts = self.counts.numpy()
        for layer in layers:
            self._learn(layer, counts[layer])
            counts[layer] = 0

    def admit(self, ids: Tensor, pulls: Pulls) -> tuple[Tensor, Tensor]:
        """Learns from a layer's ids, and gives slots to the misses that are to be pulled. No hit loses its slot.

        Gives the ids with -1 for all that now have a slot, and the moves from the arena that must precede their run.
        """
        layer, chosen, slot_of = pulls.layer, ids.numpy(), self.slot_of.numpy()[pulls.layer]
        counts = np.bincount(chosen[chosen >= 0], minlength=self.experts)
        scores = self._learn(layer, counts)
        missed = np.flatnonzero((counts > 0) & (slot_of < 0))
        best = missed[np.argsort(-scores[missed], kind="stable")[: pulls.table.numpy()[layer, len(missed)]]]
        victims, (owners, (first, open_slots), hand) = best[:0], (table.numpy() for table in self._slots[layer])
        if len(best) and open_slots:
            window = first + (hand + np.arange(min(WINDOW, open_slots))) % open_slots
            hand[:] = (hand + WINDOW * (np.sum(owners[window] == EMPTY) <= len(best))) % open_slots
            window = window[(owners[window] != CLOSED) & ~np.isin(window, slot_of[counts > 0])]
            victims = window[np.argsort(self._worth(owners[window], layer), kind="stable")[: len(best)]]
        best = best[: len(victims)]
        self._assign(owners, victims, layer * self.experts + best)
        self.tally.numpy()[layer, KEPT] += len(best)
        if open_slots:
            pulls.note(chosen.size, len(missed), len(best))
        return torch.from_numpy(np.where(slot_of[chosen] >= 0, -1, chosen)), _moves(best, victims)

    def admit_offered(self, layer: int, offered: Tensor) -> Tensor:
        """Lets the experts with a slot in `offered` replace worse ones of their layer. Gives the moves from there."""
        slot_of, scores = self.slot_of.numpy()[layer], scores_of(self.rates.numpy()[:, layer])
        outside, inside = np.flatnonzero((offered.numpy() >= 0) & (slot_of < 0)), np.flatnonzero(slot_of >= 0)
        best = outside[np.argsort(-scores[outside], kind="stable")[: len(inside)]]
        worst = inside[np.argsort(scores[inside], kind="stable")[: len(best)]]
        pays = scores[best] > OFFER_MARGIN * scores[worst]
        victims = slot_of[worst[pays]]
        self._assign(self._slots[layer].owners.numpy(), victims, layer * self.experts + best[pays])
        return _moves(offered.numpy()[best[pays]], victims)

    def assign(self, changes: Tensor) -> None:
        """Takes int32 [2, n]: distinct places in `owners`, and their new owners, none of which may be leaving those.

        A slot stays empty if its expert has meanwhile got another.
        """
        self._assign(self.owners.numpy(), *changes.numpy())

    def copy(self, source: Tensor, spans: tuple[Span, ...], bank: Tensor, moves: Tensor) -> None:
        """The source is uint8, on the device or in pinned memory."""
        for index, slot in moves[1 : 1 + 2 * moves[0]].view(-1, 2).tolist():
            bank[slot] = torch.cat([source.flatten()[at + index * stride :][:size] for at, stride, size in spans])

    def _learn(self, layer: int, counts: np.ndarray) -> np.ndarray:
        rates, tally = self.rates.numpy()[:, layer], self.tally.numpy()[layer]
        if tokens := counts.sum() / self.top_k:
            kept = 0.5 ** (min(tokens, MAX_TOKENS) / np.array([[SHORT_HALF_LIFE], [LONG_HALF_LIFE]]))
            rates[:] = kept * rates + (1 - kept) * (counts / tokens)
            rates[rates < MIN_RATE] = 0
            tally[: self.experts] += counts
            tally[HITS] += counts[self.slot_of.numpy()[layer] >= 0].sum()
        return scores_of(rates)

    def _worth(self, owners: np.ndarray, layer: int) -> np.ndarray:
        layers, scores = len(self.slot_of), scores_of(self.rates.numpy().reshape(2, -1)[:, owners])
        waits = (owners // self.experts - layer - 1) % layers
        return np.where(owners == EMPTY, -1, scores * (1 - WAIT_DISCOUNT / layers * waits))

    def _assign(self, owners: np.ndarray, slots: np.ndarray, numbers: np.ndarray) -> None:
        slot_of = self.slot_of.numpy().ravel()
        slot_of[owners[slots][owners[slots] >= 0]] = -1
        owners[slots] = numbers = np.where((numbers >= 0) & (slot_of[numbers.clip(0)] >= 0), EMPTY, numbers)
        slot_of[numbers[numbers >= 0]] = slots[numbers >= 0] % self.max_slots


def _moves(sources: np.ndarray, slots: np.ndarray) -> Tensor:
    return torch.from_numpy(np.append(len(slots), np.stack([sources, slots], 1)).astype(np.int32))
