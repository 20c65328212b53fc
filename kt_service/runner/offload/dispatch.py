"""Sends each chosen expert to one executor: the resident bank, the sidecar, or the GPU across PCIe."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.choices import count_choices, skip_resident, take_share
from kt_service.runner.kernels.experts import Deltas, GroupedExperts
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.offload.factors import GpuAdapters
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.offload.pulling import Pulling
from kt_service.runner.offload.resident import ResidentExperts

MAX_HELD_TOKENS = 1024  # of a step whose ids wait for the last layer to be counted


@dataclass
class GpuExperts:
    grouped: GroupedExperts
    kernels: TorchBackend
    resident: ResidentExperts | None
    factors: GpuAdapters | None = None
    group: Group = field(default_factory=Group)
    pulling: Pulling | None = None

    def __post_init__(self) -> None:
        self.count_choices, self.skip_resident, self.take_share = (
            self.kernels.operation(count_choices),
            self.kernels.operation(skip_resident),
            self.kernels.operation(take_share),
        )
        self._uncounted = torch.zeros(self.experts, dtype=torch.int32, device=self.grouped.device)

    @property
    def experts(self) -> int:
        return self.grouped.layout.experts

    def absent(self, layer: int) -> np.ndarray:
        """The experts that are resident on no rank."""
        return self.resident.absent(layer) if self.resident else np.arange(self.experts)

    def note_prompt(self, layer: int, ids: Tensor) -> Tensor:
        """Counts a streamed layer's choices, and gives the ids with -1 for the resident experts of all ranks."""
        if not (resident := self.resident):
            return ids
        rest = self.skip_resident(ids, resident.slot_of[layer], resident.counts[layer])
        resident.tables.learn(range(layer, layer + 1))  # so that an offer knows of this prompt
        return rest

    def without_others(self, layer: int, ids: Tensor) -> Tensor:
        """Gives the ids with -1 for the experts that are resident on another rank."""
        if not self.resident or self.resident.other_slot_of is None:
            return ids
        return self.skip_resident(ids, self.resident.other_slot_of[layer], self._uncounted)

    def deltas(self, layer: int, slots: Tensor | None) -> Deltas | None:
        if slots is None:
            return None
        assert self.factors, "the GPU's executors were set up without adapter slots"
        return Deltas(slots, self.factors.table[layer])


@dataclass
class Dispatch:
    """One step's routed experts. They are asked for layer by layer.
    With several ranks, each gives the sum over its own experts, and the leader adds the sidecar's.

    It reads nothing on the host, so a graph can hold it.
    """

    link: ExpertLink
    gpu: GpuExperts | None = None
    padding: Tensor | None = None  # int32 [tokens, 1]: -1 for a padding token, else 0
    slots: Tensor | None = None  # int32 [tokens]: each token's LoRA slot, or 0
    _uncounted: list[Tensor] = field(default_factory=list, init=False)

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._gpu_sums: Tensor | None = None
        self._posted = False
        gpu, padding = self.gpu, self.padding
        if not (gpu and gpu.resident and gpu.resident.is_whole):  # there, the experts' kernels save this launch
            ids, padding = self._padded(ids), None
        pulling = gpu.pulling if gpu and gpu.pulling and gpu.pulling.suits(layer, ids) else None
        if gpu is None or not (gpu.resident or pulling):
            return self._post(layer, x, ids, weights)

        resident, in_arena = gpu.resident, None
        if resident and resident.is_whole:
            self._count(gpu, resident.counts, layer, ids)
        elif resident and resident.keeps_pulled and pulling:
            rest, moves = resident.tables.admit(ids, pulling.pulls(layer))
            self._post(layer, x, rest, weights)
            resident.pull(layer, moves)
        else:
            rest = gpu.skip_resident(ids, resident.slot_of[layer], resident.counts[layer]) if resident else ids
            if pulling:
                rest, in_arena = gpu.take_share(rest, pulling.pulls(layer))
            self._post(layer, x, rest, weights)
        own, deltas = gpu.without_others(layer, ids), gpu.deltas(layer, self.slots)
        work = gpu.grouped.start(layer, x, own, weights, deltas, padding)
        if resident:
            work.run(resident.banks[layer], resident.own_slot_of[layer])
        if pulling and in_arena is not None:
            work.run_in_arena(pulling.copier.layer_in_place(layer), in_arena)
        self._gpu_sums = work.finish()

    def wait(self) -> Tensor:
        sums, self._gpu_sums = self._gpu_sums, None
        if sums is None:
            return self.link.wait()
        return self.link.wait(sums) if self._posted else sums

    def _count(self, gpu: GpuExperts, counts: Tensor, layer: int, ids: Tensor) -> None:
        """Where nothing is missed, a short step counts all its layers' choices at once."""
        if len(ids) > MAX_HELD_TOKENS:
            return gpu.count_choices(self._padded(ids)[None], counts[layer : layer + 1])
        self._uncounted.append(ids)
        if layer == len(counts) - 1:
            gpu.count_choices(self._padded(torch.stack(self._uncounted)), counts[-len(self._uncounted) :])
            self._uncounted.clear()

    def _padded(self, ids: Tensor) -> Tensor:
        return ids if self.padding is None else ids | self.padding

    def _post(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self.link.submit(layer, x, ids, weights, self.slots)
        self._posted = True
