"""Sets up the executors of routed experts that the memory plan allows, and owns them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kt_service._engine import Layout, PackedAdapter
from kt_service.checkpoint.adapter.adapter import Adapter
from kt_service.checkpoint.config import ModelConfig
from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.expert_cache import CacheTables
from kt_service.runner.kernels.experts import GroupedExperts
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.offload.balance import Balance, SidecarTimes
from kt_service.runner.offload.copier import Copier, CudaCopier
from kt_service.runner.offload.dispatch import Dispatch, GpuExperts
from kt_service.runner.offload.factors import GpuAdapters, Placed
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.offload.placement import Profile
from kt_service.runner.offload.pulling import Pulling
from kt_service.runner.offload.resident import ResidentExperts
from kt_service.runner.offload.size_classes import SizeClasses
from kt_service.runner.offload.staging import Staging
from kt_service.runner.offload.stream import Stream
from kt_service.runner.offload.streaming import StreamedDispatch
from kt_service.runner.offload.switch import MeasuredSwitch, Switch, Threshold, time_copies, time_sidecar


@dataclass(frozen=True)
class ExpertPlan:
    # Like all of these, on each rank. The bank has the bytes of so many experts, taken from the layers in turn.
    resident_slots: int = 0
    staging_slots: int = 0  # for the largest experts, in each of two buffers; 0: nothing is streamed
    prefill_tokens: int = 0  # the most that share one pass of the streamed weights
    spare_bytes: int = 0  # that nothing else needs. Adapters are kept on the GPU as far as they fit in them


@dataclass(frozen=True)
class RoutedAdapter:
    """An adapter's part for the routed experts."""

    packed: PackedAdapter
    placed: Placed | None  # None: no routed expert runs on the GPU


def grouped_experts(
    kernels: TorchBackend, layout: Layout, config: ModelConfig, adapter_slots: int = 0, max_rank: int = 0
) -> GroupedExperts:
    grouped = kernels.operation(GroupedExperts)
    activation = config.activation, config.activation_limit
    return grouped(layout, *activation, config.top_k, kernels.device, adapter_slots, max_rank)


class Executors:
    """Starts with the sidecar as the only executor, and gains the GPU's in `add_gpu`."""

    def __init__(self, link: ExpertLink, stream: Stream, group: Group | None = None) -> None:
        self._group = group or Group()
        self.link, self._stream = link, stream
        self._copier: Copier | None = None
        self._gpu: GpuExperts | None = None
        self._factors: GpuAdapters | None = None
        self._resources = ExitStack()
        self.resident: ResidentExperts | None = None
        self.staging: Staging | None = None
        self.pulling: Pulling | None = None
        self.switch: Switch = Threshold(None)
        self.balance: Balance | None = None
        self.paths: list[str] = []
        self._group.obey("refresh_experts", self.refresh_experts)

    def open_copier(self, adapter_bytes: int = 0) -> None:
        self._copier = CudaCopier(self.link, self._stream.device, adapter_bytes)
        self._resources.callback(self._copier.close)

    def add_gpu(
        self,
        grouped: GroupedExperts,
        kernels: TorchBackend,
        plan: ExpertPlan,
        profile: Profile | None,
        rates: np.ndarray | None = None,
        bank: Tensor | None = None,
        staging: Tensor | None = None,
    ) -> None:
        """`rates` choose the first resident experts in place of the profile's.

        Of a given `bank`, only the bytes of the plan's slots have memory, until `resident.resize` says otherwise.
        """
        if (copier := self._copier) is None:
            return
        classes = SizeClasses(copier.expert_bytes, copier.layout.experts, self._group.size)
        size = classes.bank_bytes(plan.resident_slots)
        if bank is None and size:
            bank = torch.empty(size, dtype=torch.uint8, device=self._stream.device)
        if bank is not None:
            shape = classes.class_of.tolist(), copier.layout.experts, grouped.top_k, classes.max_slots(len(bank))
            tables = kernels.operation(CacheTables)(*shape, self._stream.device)
            self.resident = ResidentExperts(
                self._stream, copier, classes, tables, bank, size, profile, rates, self._group
            )
            self.resident.warm_up()
            self._resources.callback(self.resident.close)
        if plan.staging_slots:
            self.staging = Staging(self._stream, copier, plan.staging_slots, staging)
        self.paths.append(f"experts reach the GPU {copier.name}")
        if grouped.adapter_slots:
            self._factors = GpuAdapters(self._stream, copier, grouped, plan.spare_bytes)
            self._resources.callback(self._factors.close)
        grouped.warm_up()
        self._gpu = GpuExperts(grouped, kernels, self.resident, self._factors, self._group)

    def set_pulling(self, share: float | None) -> None:
        """Without a share, it follows the timings of the steps."""
        gpu, copier = self._gpu, self._copier
        if not (gpu and copier and copier.reaches(0)) or share == 0 or (self.resident and self.resident.is_whole):
            self.paths.append("no experts are pulled in decode")
            return
        self.pulling = gpu.pulling = Pulling(self._stream, copier, share)
        self._resources.callback(self.pulling.close)
        part = "a share (measured while serving)" if share is None else f"{share:.0%}"
        self.paths.append(f"in decode, the GPU pulls {part} of the sidecar's experts across PCIe")

    def set_switch(self, threshold: int | None, step_tokens: int, prefill_tokens: int) -> None:
        if self._gpu is None or self.staging is None:
            self.paths.append("no streamed prefill")
            return
        if threshold:
            self.switch = Threshold(threshold)
        else:
            self._measure_switch(self._gpu.grouped, self.staging, step_tokens, prefill_tokens)
        start = f"from {self.switch.point:,} tokens" if self.switch.point else "never beats the CPU"
        self.paths.append(f"streamed prefill {start}{'' if threshold else ' (measured)'}, {prefill_tokens:,} at once")

    def _measure_switch(self, grouped: GroupedExperts, staging: Staging, step_tokens: int, prefill_tokens: int) -> None:
        group, layout, resident = self._group, grouped.layout, self.resident

        def load() -> float:
            resident_share = (resident.all_slots if resident else 0) / (layout.layers * layout.experts)
            return (1 - resident_share) * balance.slowdown.median()

        group.gather(None)  # all ranks copy at once, as they will, and the slowest counts
        copy = max(group.gather(time_copies(staging))) / group.size
        times = time_sidecar(self.link, grouped, self._stream, step_tokens, copy) if group.leads else None
        times = SidecarTimes(*group.agree(times))
        self.balance = balance = Balance(times, layout)
        sizes = layout.experts, grouped.top_k, step_tokens, prefill_tokens
        self.switch = MeasuredSwitch(times, copy, *sizes, load)

    def load_adapter(self, adapter: Adapter, share: Callable[[int], None] | None = None) -> RoutedAdapter | None:
        """Any thread may call it while steps run. It gives None if the adapter leaves the routed experts alone."""
        if not adapter.expert_rank:
            return None
        packed = self.link.add_adapter(adapter, share)
        try:
            return RoutedAdapter(packed, self._factors.place(packed) if self._factors else None)
        except BaseException:
            self.link.remove_adapter(packed)
            raise

    def unload_adapter(self, adapter: RoutedAdapter | None) -> None:
        """Any thread may call it once the adapter is in no slot. It waits for the steps under way."""
        if adapter:
            if self._factors and adapter.placed:
                self._factors.release(adapter.placed)
            self.link.remove_adapter(adapter.packed)

    def set_slot(self, slot: int, adapter: RoutedAdapter | None) -> None:
        """No step under way may use the slot."""
        self.link.set_slot(slot, adapter.packed if adapter else None)
        if self._factors:
            self._factors.set_slot(slot, adapter.placed if adapter else None)

    def dispatch(
        self, streamed_share: float = 0.0, padding: Tensor | None = None, slots: Tensor | None = None
    ) -> Dispatch | StreamedDispatch:
        if not streamed_share:
            return Dispatch(self.link, self._gpu, padding, slots)
        assert self._gpu and self.staging
        return StreamedDispatch(self.link, self._gpu, self.staging, self.balance, streamed_share < 1, padding, slots)

    def refresh_experts(self) -> None:
        """Has every rank copy its resident experts in again. Call it on rank 0 once the arena has changed."""
        self._group.tell("refresh_experts")
        if self.resident:
            self.resident.refresh()
        self._group.gather(None)

    def forget_counts(self) -> None:
        """Call it on every rank after made-up tokens, whose routing says nothing. It leaves the cache full."""
        if self.resident:
            self.resident.rewind()
        if self.pulling:
            self.pulling.forget_timings()

    def poll(self) -> None:
        """Lets the resident experts and the pulled share change. Call it between steps, but not in a long prefill."""
        for part in (self.pulling, self.resident):
            if part:
                part.poll()

    @property
    def switch_point(self) -> int | None:
        return self.switch.point

    def streamed_share(self, tokens: int) -> float:
        return self.switch.streamed_share(tokens)

    @property
    def streamed_experts(self) -> int:
        return self.staging.experts_moved if self.staging else 0

    @property
    def streamed_bytes(self) -> int:
        return self.staging.bytes_moved if self.staging else 0

    def synchronize(self) -> None:
        """Waits for all the queued computing and copying."""
        self._stream.synchronize()
        if self._copier:
            self._copier.stream.synchronize()

    def close(self) -> None:
        self._stream.synchronize()
        self._resources.close()
        self._copier = self._gpu = self._factors = self.resident = self.staging = self.pulling = None
