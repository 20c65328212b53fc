"""Plays a trace through the product's own expert cache, with no weights and with a GPU's delays."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from kt_service.runner.kernels.choices import LOG_FIELDS, Pulls
from kt_service.runner.kernels.expert_cache import HITS, CacheTables
from kt_service.runner.offload.resident import ResidentExperts
from kt_service.runner.offload.size_classes import SizeClasses
from kt_service.runner.offload.stream import Event, ReachedEvent, Stream

COPY_STEPS = 2  # a copy waits for the step that is under way, and runs beside the next
CPU = torch.device("cpu")


class Outcome(NamedTuple):
    choices: int
    hits: int
    pulled: int  # and kept
    swaps: int  # copied in by the host
    byte_hit_rate: float  # of the bytes of the chosen experts
    filled_share: float  # of the bank's bytes, those that hold weights at the end


class _Copy(ReachedEvent):
    _polls = 0

    def query(self) -> bool:
        self._polls += 1
        return self._polls >= COPY_STEPS


class _CopyStream(Stream):
    def record_event(self) -> Event:
        return _Copy()


class _Tables(CacheTables):
    def copy(self, *moves: Any) -> None:
        pass


class SimulatedCache:
    """One request decodes, and the GPU pulls a share of each layer's misses."""

    def __init__(
        self,
        rates: np.ndarray,
        top_k: int,
        slots: int,
        pull_share: float,
        adapts: bool = True,
        sizes: Sequence[int] = (2 << 20,),
    ) -> None:
        """The layers take the experts' `sizes` in turn. The bank has the bytes of `slots` experts from all alike."""
        layers, experts = rates.shape
        self._sizes = np.resize(sizes, layers)
        copier: Any = SimpleNamespace(
            layout=SimpleNamespace(layers=layers, experts=experts),
            expert_bytes=self._sizes.tolist(),
            stream=_CopyStream(CPU),
            copy=lambda *moves: None,
            reaches=lambda layer: True,
        )
        classes = SizeClasses(copier.expert_bytes, experts)
        bank = torch.empty(size := classes.bank_bytes(slots), dtype=torch.uint8, device="meta")
        tables = _Tables(classes.class_of.tolist(), experts, top_k, classes.max_slots(size), CPU)
        self._resident = ResidentExperts(Stream(CPU), copier, classes, tables, bank, size, rates=rates)
        self._resident.reset(rates, adapts)
        self._share = pull_share * adapts
        self._table = torch.zeros(layers, 1 + experts, dtype=torch.int32)
        self._no_log = torch.zeros(1, LOG_FIELDS, dtype=torch.int32)

    def decode(self, trace: np.ndarray) -> Outcome:
        resident, table, due = self._resident, self._table.numpy(), 0.0
        before, swaps, slot_of = resident.reading(), resident.swaps, resident.slot_of.numpy()
        for token in trace:
            for layer, ids in enumerate(token):
                misses = np.count_nonzero(slot_of[layer, ids] < 0)
                pulls, due = divmod(due + self._share * misses, 1)  # the next layer gets what rounding leaves
                table[layer] = pulls
                resident.tables.admit(torch.from_numpy(ids), Pulls(layer, self._table, self._no_log))
            resident.poll()
        after = resident.reading()
        news = after._replace(tally=after.tally - before.tally)
        byte_hit_rate = news.tally[:, HITS] @ self._sizes / (news.chosen.sum(1) @ self._sizes)
        filled_share = after.held.sum(1) @ self._sizes / resident.capacity
        return Outcome(news.choices, news.hits, news.pulled, resident.swaps - swaps, byte_hit_rate, filled_share)
