"""Captures work as CUDA graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, TypeVar

import torch

from kt_service.runner.kernels.lora import LoRAStream

Result = TypeVar("Result")

TIMED_REPLAYS = 7


class SideStream(LoRAStream):
    """What it reads or allocates needs no `record_stream`: each fork follows all earlier work, and is joined."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)  # or its few blocks would queue behind the product's many

    def fork(self) -> AbstractContextManager[Any]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return torch.cuda.stream(self._stream)

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)


class Recorder:
    """Its graphs share one pool of memory, so one's results are valid until the next one runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.MemPool()
        self.side_stream: LoRAStream = SideStream(device)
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
        """Of its quickest replay. The graph is not kept, so the pool must have another that is."""
        replay, stream = self.record(run), torch.cuda.current_stream(self._device)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_REPLAYS + 1)]
        for mark in marks:
            replay()
            mark.record(stream)
        stream.synchronize()
        return min(before.elapsed_time(after) for before, after in pairwise(marks)) / 1e3
