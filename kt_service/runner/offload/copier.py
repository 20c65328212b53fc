"""Copies whole experts from the arena into banks on the GPU, beside its other work."""

import ctypes
import logging
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service import _engine
from kt_service.common.progress import with_progress
from kt_service.runner.offload.stream import CudaStream, Stream

logger = logging.getLogger(__name__)

RELAY_BYTES = 32 << 20
REGISTERED_BYTES = 32 << 30  # at once: recent drivers refuse 512 GiB in one call


class Reachable(NamedTuple):
    """Bytes that kernels may read at the address for as long as this lives."""

    address: int
    owner: object


class Copier(ABC):
    name: str
    reaches_arena = True  # kernels may read it in place

    def __init__(self, arena: _engine.Arena, stream: Stream) -> None:
        self.layout = arena.layout
        self.stream = stream
        self._weights = np.asarray(memoryview(arena))
        self._slice_offsets, self._record_bytes = np.array(_engine.record_spans(self.layout, 0)).T

    def new_bank(self, slots: int) -> Tensor:
        return torch.empty(slots, self.layout.expert_bytes, dtype=torch.uint8, device=self.stream.device)

    def copy(self, bank: Tensor, numbers: np.ndarray, slots: np.ndarray) -> None:
        """Experts are numbered through all layers. Neighbours in both a layer and the bank go together."""
        layers, experts = np.divmod(numbers, self.layout.experts)
        follows = (np.diff(numbers, prepend=-2) == 1) & (np.diff(slots, prepend=-2) == 1) & (experts > 0)
        firsts, sizes = np.flatnonzero(~follows)[:, None], self._record_bytes
        sources = layers[firsts] * self.layout.layer_bytes + self._slice_offsets + experts[firsts] * sizes
        targets = slots[firsts] * self.layout.expert_bytes + sizes.cumsum() - sizes
        counts = np.diff(firsts, axis=0, append=len(numbers))
        self._move(bank, np.stack(np.broadcast_arrays(sources, targets, sizes, counts), -1).reshape(-1, 4))

    def layer_in_place(self, layer: int) -> Tensor:
        """The layer's bytes in the arena. They are read-only, which torch cannot express."""
        size = self.layout.layer_bytes
        stored = (ctypes.c_uint8 * size).from_address(self._weights[layer * size :].ctypes.data)
        return torch.frombuffer(stored, dtype=torch.uint8)

    def upload(self, data: np.ndarray) -> Reachable:
        """Copies the bytes to the GPU, and waits for that."""
        with self.stream.current():  # so that the block is not one that queued steps still use
            copy = torch.empty(len(data), dtype=torch.uint8, device=self.stream.device)
        self.stream.write(copy, data)
        self.stream.synchronize()
        return Reachable(copy.data_ptr(), copy)

    @abstractmethod
    def pin(self, data: np.ndarray) -> Reachable:
        """Pins the bytes where they lie, which must stay mapped. Raises RuntimeError if CUDA refuses."""

    @abstractmethod
    def pin_copy(self, data: np.ndarray) -> Reachable:
        """Copies the bytes to pinned host memory that CUDA allocates."""

    def close(self) -> None:
        self.stream.synchronize()
        del self._weights

    @abstractmethod
    def _move(self, bank: Tensor, runs: np.ndarray) -> None:
        """Each run is an offset in the arena, one in the bank, the bytes of a record, and the number of records."""


class CudaCopier(Copier):
    def __init__(self, arena: _engine.Arena, device: torch.device) -> None:
        from kt_service import _cuda

        stream = torch.cuda.Stream(device)
        super().__init__(arena, CudaStream(stream))
        self._stream_handle = stream.cuda_stream
        self._registrations, self._relay = [], None
        self.name = "by DMA from the arena"
        size = max(1, REGISTERED_BYTES // self.layout.layer_bytes) * self.layout.layer_bytes  # no copy spans layers
        parts = np.split(self._weights, range(size, len(self._weights), size))
        try:
            for part in with_progress(parts, "Pinning experts", len(parts)):
                self._registrations.append(_cuda.Registration(part.ctypes.data, len(part), read_only=True))
        except RuntimeError as error:
            logger.warning(
                f"the GPU cannot read the expert arena ({error}), so experts reach it more slowly, through the CPU"
            )
            self._registrations, self._relay = [], _cuda.Relay(RELAY_BYTES)
            self.name, self.reaches_arena = "through two pinned buffers", False

    def pin(self, data: np.ndarray) -> Reachable:
        from kt_service import _cuda

        with self.stream.current():  # this thread may be on another device
            registration = _cuda.Registration(data.ctypes.data, len(data), read_only=not data.flags.writeable)
            return Reachable(registration.device_address, registration)

    def pin_copy(self, data: np.ndarray) -> Reachable:
        copy = torch.empty(len(data), dtype=torch.uint8, device="cpu", pin_memory=True)
        copy.numpy()[:] = data
        return Reachable(copy.data_ptr(), copy)  # such memory has one address for the host and the GPU

    def close(self) -> None:
        self.stream.synchronize()
        del self._relay, self._registrations  # before the arena is unmapped
        super().close()

    def _move(self, bank: Tensor, runs: np.ndarray) -> None:
        from kt_service import _cuda

        _cuda.copy_runs(
            self._weights.ctypes.data, bank.data_ptr(), bank.stride(0), runs.tolist(), self._relay, self._stream_handle
        )
