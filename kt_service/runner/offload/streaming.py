"""A prompt's routed experts: those that are not resident cross PCIe, while the sidecar may compute a share of them.

Some of a layer's experts are fetched ahead, so that PCIe is busy before its routing is known. The routing then decides
the rest: the experts with the most rows follow, and the sidecar takes those with the fewest.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from kt_service.runner.offload.balance import Balance, Recent
from kt_service.runner.offload.dispatch import GpuExperts
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.offload.staging import Staging
from kt_service.runner.offload.stream import Event, TimedEvent

# From this many choices for each expert, so few go unchosen that waiting for the routing costs more than they do.
FETCH_ALL_CHOICES = 128
MIN_GROUPS = 4  # without another layer's copies to hide behind, a layer's computing overlaps its own
NONE = np.empty(0, np.int64)


@dataclass
class StreamedDispatch:
    """One step's routed experts, asked for layer by layer. Experts may leave the resident set in between."""

    link: ExpertLink
    gpu: GpuExperts
    staging: Staging
    balance: Balance | None  # None: no times are consulted, so results are repeatable
    shares: bool  # the sidecar may take experts. That needs a balance
    padding: Tensor | None = None  # as in `Dispatch`, and so is the next
    slots: Tensor | None = None

    def __post_init__(self) -> None:
        self._fetched, self._fetched_for = NONE, -1  # the experts that all ranks have fetched ahead, and their layer
        self._gap = Recent()  # from the end of one layer's experts to the start of the next one's
        self._ended: TimedEvent | None = None

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        if self.padding is not None:
            ids = ids | self.padding
        gpu, staging, stream = self.gpu, self.staging, self.staging.stream
        misses, absent = gpu.note_prompt(layer, ids), gpu.absent(layer)
        takes_all = not self.shares and ids.numel() >= FETCH_ALL_CHOICES * gpu.experts
        rest = np.setdiff1d(absent, self._fetched, assume_unique=True)
        if self._fetched_for != layer or len(rest) + len(self._fetched) > len(absent):
            staging.begin(layer)
            self._fetched, rest = NONE, absent

        needs_routing = len(rest) > 0 and not takes_all
        if needs_routing:
            misses, routed = stream.download(misses), stream.record_event()
        work = gpu.grouped.start(x, gpu.without_others(layer, ids), weights, gpu.deltas(layer, self.slots))
        self._posted = False
        if needs_routing:
            rest = self._divide(layer, x, misses, routed, weights)
        if self._ended:
            self._gap.note_span(self._ended, stream.record_time())
        staging.fetch(gpu.group.share_of(rest), 1 if takes_all or len(self._fetched) else MIN_GROUPS)
        if gpu.resident:
            work.run(gpu.resident.bank, gpu.resident.own_slot_of[layer])
        staging.run(work, gpu.resident)
        self._gpu_sums: Tensor | None = work.finish()
        if layer + 1 < gpu.grouped.layout.layers:
            self._fetch_ahead(layer + 1, takes_all)

    def wait(self) -> Tensor:
        sums, self._gpu_sums = self._gpu_sums, None
        assert sums is not None
        if self._posted:
            self.link.wait(sums)
        self._ended = self.staging.stream.record_time()
        return sums

    def _divide(self, layer: int, x: Tensor, misses: Tensor, routed: Event, weights: Tensor) -> np.ndarray:
        """Hands the sidecar its share of the misses, once they are on the host. Gives the experts still to be copied.

        The leader decides, since a near tie may fall the other way in another rank's routing.
        """
        group, ids = self.gpu.group, misses.numpy().ravel()
        if not group.leads:
            return group.agree(None)
        times = self._copy_seconds(layer), self._gap.median()
        routed.synchronize()  # from here to the hand-off, the sidecar waits for the host
        places = np.add(ids, 1, dtype=np.intp)
        rows = np.bincount(places, minlength=self.gpu.experts + 1)[1:]
        if not self.balance:
            return group.agree(np.flatnonzero(rows))
        self.balance.note_sidecar(*self.link.tally[:2].tolist())
        copied = self.balance.choose(layer, rows, self._fetched, len(x), *times, self.shares)
        rows[copied] = rows[self._fetched] = 0
        if len(left := rows.nonzero()[0]):
            id_at = np.full(len(rows) + 1, -1, np.int32)
            id_at[left + 1] = left
            id_at.take(places, out=ids, mode="clip")
            self.link.submit(layer, x, misses, weights, self.slots, always=True)
            self._posted = True
        return group.agree(np.sort(copied))

    def _fetch_ahead(self, layer: int, takes_all: bool) -> None:
        group, staging = self.gpu.group, self.staging
        experts = self.gpu.absent(layer) if takes_all else NONE
        if not takes_all and self.balance and staging.copier.reaches(layer):  # a relay would hold up the launches
            if group.leads:
                times, room = (self._copy_seconds(layer), self._gap.median()), 2 * staging.slots * group.size
                experts = np.sort(self.balance.ahead(layer, self.gpu.absent(layer), *times, room))
            experts = group.agree(experts)
        staging.begin(layer)
        staging.fetch(group.share_of(experts))
        self._fetched, self._fetched_for = experts, layer

    def _copy_seconds(self, layer: int) -> float:
        """The ranks copy side by side."""
        return self.staging.copy_seconds(layer) / self.gpu.group.size
