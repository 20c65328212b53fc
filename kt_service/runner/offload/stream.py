"""The order of work on a device, and small transfers that never make the host wait for it."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

POLL_SECONDS = 1e-4


class Event(Protocol):
    """A point in a stream's work, which the device reaches in time."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class TimedEvent(Protocol):
    """An event that notes when the device reaches it."""

    def query(self) -> bool: ...

    def elapsed_time(self, end: Any, /) -> float:
        """The milliseconds until a later event of the same stream. Both must have been reached."""


class ReachedEvent:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class HostTime(ReachedEvent):
    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "HostTime") -> float:
        return 1e3 * (end._seconds - self._seconds)


class Stream:
    """The CPU's stream, whose work is done by the time that each call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def current(self) -> AbstractContextManager[Any]:
        """Inside it, torch's operations join this stream."""
        return nullcontext()

    def record_event(self) -> Event:
        return ReachedEvent()

    def record_time(self) -> TimedEvent:
        return HostTime()

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def wait_event(self, event: Event) -> None:
        """Holds later work back until another stream has reached the event."""

    def write(self, target: Tensor, values: Any) -> None:
        with self.current():
            target.copy_(_ready_for(self.device, values, target.dtype), non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which is valid once the next event is reached."""
        with self.current():
            return tensor.to("cpu", non_blocking=True, copy=True)


class CudaStream(Stream):
    def __init__(self, stream: torch.cuda.Stream) -> None:
        super().__init__(stream.device)
        self.stream = stream

    def current(self) -> AbstractContextManager[Any]:
        index = self.device.index
        if torch.cuda.current_device() == index and torch.cuda.current_stream(index) == self.stream:
            return nullcontext()  # torch's context costs as much as three launches, and a step enters it many times
        return torch.cuda.stream(self.stream)

    def record_event(self) -> Event:
        return self.stream.record_event()

    def record_time(self) -> TimedEvent:
        return self.stream.record_event(torch.cuda.Event(enable_timing=True))

    def wait_event(self, event: Any) -> None:
        self.stream.wait_event(event)


def open_stream(device: torch.device) -> Stream:
    return CudaStream(torch.cuda.current_stream(device)) if device.type == "cuda" else Stream(device)


def sleep_until(event: Event) -> None:
    """Holds the host back, and leaves its core to the expert threads meanwhile."""
    while not event.query():  # CUDA's own wait spins, and its blocking one looks like a stall to the supervisor
        time.sleep(POLL_SECONDS)


def until(event: Event) -> Iterator[None]:
    """For a task that is polled between steps: it yields once, and then until the event is reached."""
    yield
    while not event.query():
        yield


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike `torch.tensor(values, device=...)`, or a list as an index, it does not wait for the GPU's earlier work."""
    return _ready_for(device, values, dtype).to(device, non_blocking=True)


def _ready_for(device: torch.device, values: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory() if device.type == "cuda" else tensor
