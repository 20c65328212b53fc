"""Copies whole experts from the arena into banks on the GPU, beside its other work."""

import ctypes
import logging
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service import _engine
from kt_service.common.progress import with_progress
from kt_service.runner.kernels.pinning import leaving_spare, register
from kt_service.runner.offload.link import ExpertLink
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
        self._slice_offsets, self._record_bytes = np.array(_engine.record_spans(self.layout, 0)).T
        self._slice_pitch = np.diff(self._slice_offsets, append=self.layout.layer_bytes)[0]
        equal = np.count_nonzero(self._record_bytes == self._record_bytes[0])  # only the last may differ
        self._equal_slices = equal if self._slice_pitch <= MAX_PITCH else 1

    def reaches(self, layer: int) -> bool:
        """Whether the GPU reads the layer where it lies. If not, kernels may not, and copies hold the host up."""
        return layer < self.pinned_layers

    def new_bank(self, slots: int) -> Tensor:
        return torch.empty(slots, self.layout.expert_bytes, dtype=torch.uint8, device=self.stream.device)

    def copy(self, bank: Tensor, numbers: np.ndarray, slots: np.ndarray) -> None:
        """Experts are numbered through all layers. Neighbours in both a layer and the bank go together."""
        layers, experts = np.divmod(numbers, self.layout.experts)
        follows = (np.diff(numbers, prepend=-2) == 1) & (np.diff(slots, prepend=-2) == 1) & (experts > 0)
        starts = np.flatnonzero(~follows)
        lengths = np.diff(starts, append=len(numbers))
        offsets, sizes, size = self._slice_offsets, self._record_bytes, self.layout.expert_bytes
        sources = layers[:, None] * self.layout.layer_bytes + offsets + experts[:, None] * sizes
        targets = slots[:, None] * size + sizes.cumsum() - sizes
        # A copy takes one slice of neighbouring experts, or the equal slices of one expert: whichever needs fewer.
        equal = self._equal_slices
        is_short = lengths < equal
        alone, long = np.repeat(is_short, lengths), starts[~is_short]
        runs = (
            (sources[long], targets[long], sizes, lengths[~is_short, None], sizes, size),
            (sources[alone, 0], targets[alone, 0], sizes[0], equal, self._slice_pitch, sizes[0]),
            (sources[alone, equal:], targets[alone, equal:], sizes[equal:], 1, sizes[equal:], size),
        )
        self._move(bank, np.concatenate([np.stack(np.broadcast_arrays(*run), -1).reshape(-1, 6) for run in runs]))

    def layer_in_place(self, layer: int) -> Tensor:
        """The layer's bytes in the arena. They are read-only, which torch cannot express.

        Give a kernel the tensor itself: Triton finds the GPU's address for it, which in WSL2 is not the host's.
        """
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
        """Each run is an offset in the arena, one in the bank, a record's bytes, their number, and both pitches."""


class CudaCopier(Copier):
    def __init__(self, link: ExpertLink, device: torch.device) -> None:
        from kt_service import _cuda

        stream = torch.cuda.Stream(device)
        self._stream_handle = stream.cuda_stream
        read_only = _cuda.pins_read_only(stream.device.index)
        super().__init__(link.arena if read_only else _writable_arena(link), CudaStream(stream))
        self._registrations = self._pin_layers(read_only)
        self.pinned_layers, layers = len(self._registrations), self.layout.layers
        self._relay = _cuda.Relay(RELAY_BYTES) if self.pinned_layers < layers else None
        self.name = "by DMA from the arena"
        if self._relay:
            self.name += f" in {self.pinned_layers} of {layers} layers, and otherwise through two pinned buffers"

    def pin(self, data: np.ndarray) -> Reachable:
        with self.stream.current():  # this thread may be on another device
            registration = register(data)
            return Reachable(registration.device_address, registration)

    def pin_copy(self, data: np.ndarray) -> Reachable:
        copy = torch.empty(len(data), dtype=torch.uint8, device="cpu", pin_memory=True)
        copy.numpy()[:] = data
        return Reachable(copy.data_ptr(), copy)  # such memory has one address for the host and the GPU

    def close(self) -> None:
        self.stream.synchronize()
        del self._relay, self._registrations  # before the arena is unmapped
        super().close()

    def _pin_layers(self, read_only: bool) -> list["Registration"]:
        """Pins layer after layer, for as long as the driver allows."""
        registrations, layers = [], np.split(self._weights, self.layout.layers)
        try:
            with leaving_spare(len(self._weights)):
                for layer in with_progress(layers, "Pinning experts", len(layers)):
                    registrations.append(register(layer, read_only))
        except RuntimeError as error:
            logger.warning(
                f"the GPU cannot read the expert arena beyond {len(registrations)} of {len(layers)} layers ({error}), "
                "so the other layers' experts reach it more slowly, through the CPU"
            )
        return registrations

    def _move(self, bank: Tensor, runs: np.ndarray) -> None:
        from kt_service import _cuda

        is_pinned = runs[:, 0] < self.pinned_layers * self.layout.layer_bytes
        addresses = self._weights.ctypes.data, bank.data_ptr()
        _cuda.copy_runs(*addresses, runs[is_pinned].tolist(), None, self._stream_handle)
        if self._relay:
            _cuda.copy_runs(*addresses, runs[~is_pinned].tolist(), self._relay, self._stream_handle)


def _writable_arena(link: ExpertLink) -> _engine.Arena:
    """Maps the same pages again, for drivers that pin only writable mappings. Nothing writes through this one."""
    with open(f"/proc/self/fd/{link.arena_fd}", "r+b") as file:
        return _engine.Arena.open(file.fileno())
