"""Plays a trace through the product's own expert cache, with no weights and with a GPU's delays."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from kt_service.runner.kernels.choices import LOG_FIELDS, Pulls
from kt_service.runner.kernels.expert_cache import CacheTables
from kt_service.runner.offload.resident import ResidentExperts
from kt_service.runner.offload.stream import Event, ReachedEvent, Stream

EXPERT_BYTES = 2 << 20  # which bound the copies of one review
COPY_STEPS = 2  # a copy waits for the step that is under way, and runs beside the next
CPU = torch.device("cpu")


class Outcome(NamedTuple):
    choices: int
    hits: int
    pulled: int  # and kept
    swaps: int  # copied in by the host


class _Copy(ReachedEvent):
    _polls = 0

    def query(self) -> bool:
        self._polls += 1
        return self._polls >= COPY_STEPS


class _CopyStream(Stream):
    def record_event(self) -> Event:
        return _Copy()


class SimulatedCache:
    """One request decodes, and the GPU pulls a share of each layer's misses."""

    def __init__(self, rates: np.ndarray, top_k: int, slots: int, pull_share: float, adapts: bool = True) -> None:
        layers, experts = rates.shape
        layout = SimpleNamespace(layers=layers, experts=experts, expert_bytes=EXPERT_BYTES)
        copier: Any = SimpleNamespace(
            layout=layout, stream=_CopyStream(CPU), copy=lambda *moves: None, reaches=lambda layer: True
        )
        tables, bank = CacheTables(layers, experts, top_k, slots, CPU), torch.empty(slots, 0, dtype=torch.uint8)
        self._resident = ResidentExperts(Stream(CPU), copier, tables, bank, slots, rates=rates)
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
        counts = after.choices - before.choices, after.hits - before.hits, after.pulled - before.pulled
        return Outcome(*counts, resident.swaps - swaps)
