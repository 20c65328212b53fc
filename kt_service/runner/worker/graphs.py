"""Decode steps as CUDA graphs, hand-offs included: for each of a few batch sizes, one with adapters and one without."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from kt_service.common.progress import with_progress
from kt_service.common.settings import Settings
from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.kernels.side_stream import IN_ORDER, SideStream
from kt_service.runner.layers.batch import Experts, ForwardBatch
from kt_service.runner.lora.adapters import TRIAL_SLOT
from kt_service.runner.offload.stream import upload
from kt_service.runner.scheduler.groups import SPARE_PAGE, CacheGroup
from kt_service.runner.worker.inputs import make_batch

Result = TypeVar("Result")

TIMED_REPLAYS = 7
Hidden = tuple[Tensor, Tensor]  # the last residual and delta
Replay = Callable[[], Hidden]


class CudaSideStream(SideStream):
    """Each fork follows all earlier work and is joined, so tensors need no `record_stream`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)  # or its few blocks would queue behind the product's many

    def fork(self) -> AbstractContextManager[Any]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return torch.cuda.stream(self._stream)

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)


class Recorder:
    """Captures CUDA graphs. They share one pool of memory, so one's results are valid until the next one runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.MemPool()
        self.side_stream: SideStream = CudaSideStream(device)
        self.allocations_in_capture = 0

    def record(self, run: Callable[[], Result]) -> Callable[[], Result]:
        device, graph = self._device, torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            run()  # compiles the kernels, and makes the libraries' workspaces
            with torch.cuda.use_mem_pool(self._pool, device):
                run()  # leaves in the pool the blocks that the capture will ask for
        pool: Any = self._pool.id
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            before = torch.cuda.memory_stats(device)["num_device_alloc"]
            results = run()
            self.allocations_in_capture += torch.cuda.memory_stats(device)["num_device_alloc"] - before

        def replay() -> Result:
            graph.replay()
            return results

        return replay

    def seconds(self, run: Callable[[], object]) -> float:
        """Times the quickest replay. The graph is not kept, so the pool must have another that is."""
        replay, stream = self.record(run), torch.cuda.current_stream(self._device)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_REPLAYS + 1)]
        for event in events:
            replay()
            event.record(stream)
        stream.synchronize()
        return min(before.elapsed_time(after) for before, after in pairwise(events)) / 1e3


def batch_sizes(settings: Settings, max_size: int) -> list[int]:
    """Padding tokens choose no experts, so they cost little, and the sizes may lie far apart."""
    if settings.cuda_graph_bs:
        return sorted({min(size, max_size) for size in settings.cuda_graph_bs})
    max_size = min(max_size, settings.cuda_graph_max_bs or max_size)
    return [*(1 << power for power in range((max_size - 1).bit_length())), max_size]


@dataclass
class Graph:
    inputs: ForwardBatch
    padding: Tensor | None
    replay: Replay
    live_tokens: int = 0  # by what `padding` now holds


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[ForwardBatch], Hidden],
        experts: Callable[[Tensor | None, LoRASlots | None], Experts],
        groups: list[CacheGroup],
        sizes: list[int],
        with_adapters: bool,
        context_length: int,
        device: torch.device,
        ngram_size: int = 0,
    ) -> None:
        """`experts` takes the mask of the padding tokens, and the slots. With adapters, TRIAL_SLOT must hold one."""
        self._forward, self._experts, self._groups, self._device = forward, experts, groups, device
        self._context_length, self._ngram_size = context_length, ngram_size
        self.sizes = sizes
        self.recorder = Recorder(device)
        self.overlapped: list[int] = []  # the sizes whose products with A run beside the base products
        self._graphs: dict[tuple[int, bool], Graph] = {}
        for size in with_progress(reversed(sizes), "Recording CUDA graphs", len(sizes)):  # small ones reuse blocks
            self._graphs[size, False] = self._record(size, None)
            if with_adapters:
                lora_stream = min(IN_ORDER, self.recorder.side_stream, key=partial(self._trial_seconds, size))
                self._graphs[size, True] = self._record(size, self._slots(size, 0, lora_stream))
                if lora_stream is not IN_ORDER:
                    self.overlapped.insert(0, size)
        self.replays = 0

    def size_for(self, rows: int) -> int:
        return next(size for size in self.sizes if size >= rows)

    def run(self, batch: ForwardBatch, live_tokens: int) -> Hidden:
        """The batch must be padded to one of the sizes."""
        size = len(batch.token_ids)
        graph = self._graphs[size, batch.lora_slots is not None]
        targets, sources = [graph.inputs.token_ids, graph.inputs.positions], [batch.token_ids, batch.positions]
        if graph.inputs.ngram_ids and batch.ngram_ids:
            targets, sources = [*targets, graph.inputs.ngram_ids.earlier], [*sources, batch.ngram_ids.earlier]
        for group, paged in batch.paged.items():
            held = graph.inputs.paged[group]
            targets, sources = [*targets, held.cache_slots], [*sources, paged.cache_slots]
            held.page_table[:, : paged.page_table.shape[1]].copy_(paged.page_table)
        torch._foreach_copy_([*targets, held.device_spans], [*sources, paged.device_spans])  # groups share the spans
        if graph.inputs.lora_slots and batch.lora_slots:
            graph.inputs.lora_slots.on_device.copy_(batch.lora_slots.on_device)
            graph.inputs.lora_slots.on_host.copy_(batch.lora_slots.on_host)
        if graph.padding is not None and graph.live_tokens != live_tokens:
            graph.live_tokens = live_tokens
            graph.padding.copy_(upload([[-(row >= live_tokens)] for row in range(size)], torch.int32, self._device))
        self.replays += 1
        return graph.replay()

    def close(self) -> None:
        """The pool goes after its graphs, and now: left to the collector, it could go during another's capture."""
        self._graphs.clear()
        del self.recorder

    def _record(self, size: int, slots: LoRASlots | None) -> Graph:
        padding = self._filled(-1, size, 1) if size > 1 else None
        inputs = self._padding_batch(size, self._experts(padding, slots), slots)
        if size == 1 and slots is None:  # LoRA has its own use for it, and cuBLAS would need another workspace
            inputs = replace(inputs, side_stream=self.recorder.side_stream)
        return Graph(inputs, padding, self.recorder.record(partial(self._forward_anew, inputs)))

    def _trial_seconds(self, size: int, lora_stream: SideStream) -> float:
        """Times a graph in which no expert is chosen, since the sidecar's time varies more than the streams'."""
        no_experts = self._experts(self._filled(-1, size, 1), None)
        inputs = self._padding_batch(size, no_experts, self._slots(size, TRIAL_SLOT, lora_stream))
        return self.recorder.seconds(partial(self._forward_anew, inputs))

    def _forward_anew(self, inputs: ForwardBatch) -> Hidden:
        """A batch remembers what its layers derive from its inputs, so each run gets a new one."""
        return self._forward(replace(inputs, lora_slots=inputs.lora_slots and replace(inputs.lora_slots)))

    def _padding_batch(self, size: int, experts: Experts, slots: LoRASlots | None) -> ForwardBatch:
        """Makes a batch of padding alone, with page tables for the longest context."""
        batch = make_batch([], self._groups, experts, self._device, None, size, slots, self._ngram_size)
        batches = {
            group: replace(paged, page_table=self._filled(SPARE_PAGE, size, group.pages_for(self._context_length)))
            for group, paged in batch.paged.items()
        }
        return replace(batch, paged=batches)

    def _slots(self, size: int, slot: int, lora_stream: SideStream) -> LoRASlots:
        return LoRASlots(self._filled(slot, size), torch.full((size,), slot, dtype=torch.int32), lora_stream)

    def _filled(self, value: int, *shape: int) -> Tensor:
        return torch.full(shape, value, dtype=torch.int32, device=self._device)
