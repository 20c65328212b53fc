"""Copies whole experts from the arena into banks on the GPU, beside its other work."""

import ctypes
import logging
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service import _engine
from kt_service.common.progress import with_progress
from kt_service.runner.kernels.pinning import leaving_spare, register
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.offload.size_classes import expert_bytes_of
from kt_service.runner.offload.stream import CudaStream, Stream

if TYPE_CHECKING:
    from kt_service._cuda import Registration

logger = logging.getLogger(__name__)

RELAY_BYTES = 32 << 20
MAX_PITCH = 2**31 - 1  # between the rows of one copy, in CUDA


class Reachable(NamedTuple):
    """Bytes that kernels may read at the address for as long as this lives."""

    address: int
    owner: object


class Copier(ABC):
    name: str

    def __init__(self, arena: _engine.Arena, stream: Stream) -> None:
        self.layout = arena.layout
        self.stream = stream
        self._weights = np.asarray(memoryview(arena))
        self.pinned_layers = self.layout.layers  # the first so many
        self.expert_bytes = expert_bytes_of(self.layout)
        layers = [self.layout.layer(layer) for layer in range(self.layout.layers)]
        self._bounds = np.array(self.layout.layer_offsets)
        # The runs of each layer's first expert into slot 0: one for each slice, and with its equal slices in one.
        offsets, sizes = np.array([layer.record_spans(0) for layer in layers]).transpose(2, 0, 1)
        offsets += self._bounds[:-1, None]
        fields = offsets, sizes.cumsum(1) - sizes, sizes, 1, sizes, sizes.sum(1, keepdims=True)
        self._by_slice = np.stack(np.broadcast_arrays(*fields), -1)
        pitches = np.diff(offsets, append=self._bounds[1:, None])[:, 0]
        equal_slices = np.count_nonzero((sizes == sizes[:, :1]).all(0))  # the last may differ
        self._equal_slices = equal_slices if pitches.max() <= MAX_PITCH else 1
        first = offsets[:, 0], 0, sizes[:, 0], self._equal_slices, pitches, sizes[:, 0]
        equal_run = np.stack(np.broadcast_arrays(*first), -1)
        self._by_expert = np.hstack([equal_run[:, None], self._by_slice[:, self._equal_slices :]])

    def reaches(self, layer: int) -> bool:
        """Whether the GPU reads the layer where it lies. If not, kernels may not, and copies hold the host up."""
        return layer < self.pinned_layers

    def copy(self, bank: Tensor, numbers: np.ndarray, slots: np.ndarray) -> None:
        """Experts are numbered through all layers, and have the size of the bank's slots.

        Neighbours in both a layer and the bank go together.
        """
        layers, experts = np.divmod(numbers, self.layout.experts)
        is_edge = np.ones(len(numbers) + 1, bool)
        is_edge[1:-1] = (numbers[1:] - numbers[:-1] != 1) | (slots[1:] - slots[:-1] != 1) | (experts[1:] == 0)
        edges = is_edge.nonzero()[0]
        lengths = edges[1:] - edges[:-1]

        def runs_of(first: np.ndarray, taken: np.ndarray) -> np.ndarray:
            runs = first[layers[taken]]
            runs[..., 0] += experts[taken, None] * runs[..., 2]
            runs[..., 1] += slots[taken, None] * bank.stride(0)
            return runs.reshape(-1, 6)

        # A copy takes one slice of neighbouring experts, or the equal slices of one expert: whichever needs fewer.
        is_long = lengths >= self._equal_slices
        together = runs_of(self._by_slice, edges[:-1][is_long])
        together[:, 3] = lengths[is_long].repeat(self._by_slice.shape[1])
        self._move(bank, np.concatenate([together, runs_of(self._by_expert, (~is_long).repeat(lengths).nonzero()[0])]))

    def layer_in_place(self, layer: int) -> Tensor:
        """The layer's bytes in the arena. They are read-only, which torch cannot express.

        Give a kernel the tensor itself: Triton finds the GPU's address for it, which in WSL2 is not the host's.
        """
        start, end = self._bounds[layer : layer + 2].tolist()
        stored = (ctypes.c_uint8 * (end - start)).from_address(self._weights[start:].ctypes.data)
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
        """Each run is an offset in the arena, one in the bank, a record's bytes, their number, and both pitches."""


class CudaCopier(Copier):
    def __init__(self, link: ExpertLink, device: torch.device, adapter_bytes: int = 0) -> None:
        """If not all layers can be pinned, it leaves `adapter_bytes` of the cap to adapters, and at most half."""
        from kt_service import _cuda

        stream = torch.cuda.Stream(device)
        self._stream_handle = stream.cuda_stream
        read_only = _cuda.pins_read_only(stream.device.index)
        super().__init__(link.arena if read_only else _writable_arena(link), CudaStream(stream))
        self._registrations = self._pin_layers(read_only, adapter_bytes)
        self.pinned_layers, layers = len(self._registrations), self.layout.layers
        self._relay = _cuda.Relay(RELAY_BYTES) if self.pinned_layers < layers else None
        self.name = "by DMA from the arena"
        if self._relay:
            self.name += f" in {self.pinned_layers} of {layers} layers, and otherwise through two pinned buffers"

    def pin(self, data: np.ndarray) -> Reachable:
        with self.stream.current(), self._sparing(data):  # this thread may be on another device
            registration = register(data)
            return Reachable(registration.device_address, registration)

    def pin_copy(self, data: np.ndarray) -> Reachable:
        with self.stream.current(), self._sparing(data):
            copy = torch.empty(len(data), dtype=torch.uint8, device="cpu", pin_memory=True)
        copy.numpy()[:] = data
        return Reachable(copy.data_ptr(), copy)  # such memory has one address for the host and the GPU

    def close(self) -> None:
        self.stream.synchronize()
        del self._relay, self._registrations  # before the arena is unmapped
        super().close()

    def _sparing(self, data: np.ndarray) -> AbstractContextManager[None]:
        """Under a cap, an adapter must not take the room that the steps' own copies need."""
        return leaving_spare(len(data)) if 0 < self.pinned_layers < self.layout.layers else nullcontext()

    def _pin_layers(self, read_only: bool, adapter_bytes: int) -> list["Registration"]:
        """Pins layer after layer, for as long as the driver allows."""
        registrations, layers = [], np.split(self._weights, self._bounds[1:-1])
        try:
            with leaving_spare(len(self._weights)):
                for layer in with_progress(layers, "Pinning experts", len(layers)):
                    registrations.append(register(layer, read_only))
        except RuntimeError as error:
            for _ in range(len(registrations) // 2):
                if adapter_bytes > 0:
                    registrations.pop()
                    adapter_bytes -= len(layers[len(registrations)])
            logger.warning(
                f"the GPU cannot read the expert arena beyond {len(registrations)} of {len(layers)} layers ({error}), "
                "so the other layers' experts reach it more slowly, through the CPU"
            )
        return registrations

    def _move(self, bank: Tensor, runs: np.ndarray) -> None:
        from kt_service import _cuda

        is_pinned = runs[:, 0] < self._bounds[self.pinned_layers]
        addresses = self._weights.ctypes.data, bank.data_ptr()
        _cuda.copy_runs(*addresses, runs[is_pinned].tolist(), None, self._stream_handle)
        if self._relay:
            _cuda.copy_runs(*addresses, runs[~is_pinned].tolist(), self._relay, self._stream_handle)


def _writable_arena(link: ExpertLink) -> _engine.Arena:
    """Maps the same pages again, for drivers that pin only writable mappings. Nothing writes through this one."""
    with open(f"/proc/self/fd/{link.arena_fd}", "r+b") as file:
        return _engine.Arena.open(file.fileno())
