"""Decode steps as CUDA graphs, hand-offs included: for a few batch sizes and depths, with adapters and without."""

from collections.abc import Callable, Mapping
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


class Graph:
    """A function of a batch and some tensors, recorded with arguments of its own, into which each run's are copied."""

    def __init__(self, recorder: Recorder, function: Callable[..., Any], batch: ForwardBatch, *tensors: Tensor) -> None:
        self._batch, self._tensors = batch, tensors
        self.replay = recorder.record(partial(_anew, function, batch, *tensors))

    def run(self, batch: ForwardBatch, *tensors: Tensor) -> Any:
        """The batch must be padded to the graph's size. A tensor may lack the padding's rows."""
        own = self._batch
        targets, sources = [own.token_ids, own.positions], [batch.token_ids, batch.positions]
        if own.ngram_ids and batch.ngram_ids:
            targets, sources = [*targets, own.ngram_ids.earlier], [*sources, batch.ngram_ids.earlier]
        for group, paged in batch.paged.items():
            held = own.paged[group]
            targets, sources = [*targets, held.cache_slots], [*sources, paged.cache_slots]
            held.page_table[:, : paged.page_table.shape[1]].copy_(paged.page_table)
        torch._foreach_copy_([*targets, held.device_spans], [*sources, paged.device_spans])  # groups share the spans
        if own.lora_slots and batch.lora_slots:
            own.lora_slots.on_device.copy_(batch.lora_slots.on_device)
            own.lora_slots.on_host.copy_(batch.lora_slots.on_host)
        for target, source in zip(self._tensors, tensors, strict=True):
            target[: len(source)].copy_(source)
        return self.replay()


def _anew(function: Callable[..., Result], batch: ForwardBatch, *tensors: Tensor) -> Result:
    """A batch remembers what its layers derive from its inputs, so each run gets a new one."""
    return function(replace(batch, lora_slots=batch.lora_slots and replace(batch.lora_slots)), *tensors)


@dataclass
class ModelGraph:
    graph: Graph
    padding: Tensor | None
    live_tokens: int = 0  # by what `padding` now holds, if there are no drafts


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[ForwardBatch], Hidden],
        experts: Callable[[Tensor | None, LoRASlots | None], Experts],
        groups: list[CacheGroup],
        depths: Mapping[int, list[int]],
        with_adapters: bool,
        context_length: int,
        device: torch.device,
        ngram_size: int = 0,
    ) -> None:
        """`experts` takes the mask of the padding tokens, and the slots. `depths` gives each size's counts of drafts.

        With adapters, TRIAL_SLOT must hold one.
        """
        self._forward, self._experts, self._groups, self._device = forward, experts, groups, device
        self._context_length, self._ngram_size = context_length, ngram_size
        self.sizes, self.depths = list(depths), depths
        shapes = [(size, drafts) for size in depths for drafts in (0, *depths[size])]
        self.shapes = sorted(shapes, key=lambda shape: -shape[0] * (1 + shape[1]))  # small ones reuse blocks
        self.recorder = Recorder(device)
        self.overlapped: list[int] = []  # the sizes whose products with A run beside the base products
        self._graphs: dict[tuple[int, int, bool], ModelGraph] = {}
        self._added: dict[tuple[Callable[..., Any], int, int], Graph] = {}
        for size, drafts in with_progress(self.shapes, "Recording CUDA graphs", len(shapes)):
            self._graphs[size, drafts, False] = self._record(size, drafts, None)
            if with_adapters and not drafts:
                lora_stream = min(IN_ORDER, self.recorder.side_stream, key=partial(self._trial_seconds, size))
                self._graphs[size, 0, True] = self._record(size, 0, self._slots(size, 0, lora_stream))
                if lora_stream is not IN_ORDER:
                    self.overlapped.insert(0, size)
        for size, drafts in self.shapes:
            if with_adapters and drafts:  # these take the stream that was quicker without drafts
                lora_stream = self.recorder.side_stream if size in self.overlapped else IN_ORDER
                slots = self._slots(size * (1 + drafts), 0, lora_stream)
                self._graphs[size, drafts, True] = self._record(size, drafts, slots)
        self.replays = 0

    def size_for(self, sequences: int) -> int:
        return next(size for size in self.sizes if size >= sequences)

    def holds(self, sequences: int, drafts: int) -> bool:
        return sequences <= self.sizes[-1] and drafts in (0, *self.depths[self.size_for(sequences)])

    def run(self, batch: ForwardBatch, live_tokens: int, padding: Tensor | None = None) -> Hidden:
        """The batch must be padded to one of the sizes. With drafts, `padding` takes the place of `live_tokens`."""
        size, drafts = _shape_of(batch)
        own = self._graphs[size, drafts, batch.lora_slots is not None]
        if own.padding is not None and padding is not None:
            own.padding.copy_(padding)
        elif own.padding is not None and own.live_tokens != live_tokens:
            own.live_tokens = live_tokens
            own.padding.copy_(upload([[-(row >= live_tokens)] for row in range(size)], torch.int32, self._device))
        self.replays += 1
        return own.graph.run(batch)

    def hidden_like(self, size: int, drafts: int) -> Hidden:
        """Zeros in the shape of that graph's results."""
        residual, delta = self._graphs[size, drafts, False].graph.replay()
        return torch.zeros_like(residual), torch.zeros_like(delta)

    def add(self, function: Callable[..., Result], size: int, drafts: int, *tensors: Tensor) -> Result:
        """Records another function for batches of that shape, and gives its results for those tensors."""
        batch = self._padding_batch(size, drafts, self._experts(None, None), None)
        graph = self._added[function, size, drafts] = Graph(self.recorder, function, batch, *tensors)
        return graph.replay()

    def call(self, function: Callable[..., Result], batch: ForwardBatch, *tensors: Tensor) -> Result:
        """Replays what `add` has recorded."""
        return self._added[function, *_shape_of(batch)].run(batch, *tensors)

    def close(self) -> None:
        """The pool goes after its graphs, and now: left to the collector, it could go during another's capture."""
        self._graphs.clear()
        self._added.clear()
        del self.recorder

    def _record(self, size: int, drafts: int, slots: LoRASlots | None) -> ModelGraph:
        tokens = size * (1 + drafts)
        padding = self._filled(-1, tokens, 1) if tokens > 1 else None
        inputs = self._padding_batch(size, drafts, self._experts(padding, slots), slots)
        if size == 1 and slots is None:  # LoRA has its own use for it, and cuBLAS would need another workspace
            inputs = replace(inputs, side_stream=self.recorder.side_stream)
        return ModelGraph(Graph(self.recorder, self._forward, inputs), padding)

    def _trial_seconds(self, size: int, lora_stream: SideStream) -> float:
        """Times a graph in which no expert is chosen, since the sidecar's time varies more than the streams'."""
        no_experts = self._experts(self._filled(-1, size, 1), None)
        inputs = self._padding_batch(size, 0, no_experts, self._slots(size, TRIAL_SLOT, lora_stream))
        return self.recorder.seconds(partial(_anew, self._forward, inputs))

    def _padding_batch(self, size: int, drafts: int, experts: Experts, slots: LoRASlots | None) -> ForwardBatch:
        """Makes a batch of padding alone, with page tables for the longest context."""
        batch = make_batch([], self._groups, experts, self._device, None, size, slots, self._ngram_size, drafts)
        batches = {
            group: replace(paged, page_table=self._filled(SPARE_PAGE, size, group.pages_for(self._context_length)))
            for group, paged in batch.paged.items()
        }
        return replace(batch, paged=batches)

    def _slots(self, size: int, slot: int, lora_stream: SideStream) -> LoRASlots:
        return LoRASlots(self._filled(slot, size), torch.full((size,), slot, dtype=torch.int32), lora_stream)

    def _filled(self, value: int, *shape: int) -> Tensor:
        return torch.full(shape, value, dtype=torch.int32, device=self._device)


def _shape_of(batch: ForwardBatch) -> tuple[int, int]:
    paged = next(iter(batch.paged.values()))
    return len(paged.spans), paged.drafts
