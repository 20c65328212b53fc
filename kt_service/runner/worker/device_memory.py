"""The device's side of the pool: regions that grow and shrink in place, and what the process holds beside them."""

import gc
import logging
import math
from typing import Any

import torch
from torch import Tensor

from kt_service.common.settings import Settings
from kt_service.runner.worker.driver_memory import own_memory_reader
from kt_service.runner.worker.memory import CUDA_CONTEXT_BYTES, GIB, LATE_BYTES, SPARED_BYTES, in_pieces

logger = logging.getLogger(__name__)

MARGIN_BYTES = 32 << 20  # for the kernels that are compiled between two measurements


class Region:
    """Bytes at a fixed address, of which only the first `mapped` may be touched. This one is an ordinary tensor."""

    def __init__(self, data: Tensor, piece_bytes: int) -> None:
        self.data, self.piece_bytes, self.mapped = data, piece_bytes, piece_bytes

    def bytes_for(self, size: int) -> int:
        """The first piece always stays, since torch and Triton look a tensor's address up."""
        return in_pieces(max(1, size), self.piece_bytes)

    def resize(self, size: int) -> None:
        """New bytes hold anything. No queued work may touch those that go."""
        self.mapped = self.bytes_for(size)


class GpuRegion(Region):
    def __init__(self, device: torch.device, size: int, piece_bytes: int) -> None:
        from kt_service import _cuda

        self._range: Any = _cuda.AddressRange(device.index, in_pieces(size, piece_bytes), piece_bytes)
        self._range.resize(piece_bytes)
        super().__init__(torch.as_tensor(self._range, device=device)[:size], piece_bytes)

    def resize(self, size: int) -> None:
        try:
            self._range.resize(self.bytes_for(size))
        except RuntimeError as error:
            raise torch.OutOfMemoryError(f"another program has taken the GPU's memory ({error})") from None
        super().resize(size)


class DeviceMemory:
    """The CPU's, where only the pages that are touched take memory. Methods take the bytes that regions have mapped."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._size = device, 0
        self.page_tables = 0  # the bytes that mapping the arena has taken

    def new_region(self, size: int, piece_bytes: int) -> Region:
        return Region(torch.empty(size, dtype=torch.uint8, device=self.device), piece_bytes)

    def beyond_allowance(self) -> int:
        """What CUDA holds beyond CUDA_CONTEXT_BYTES, before there is any region."""
        return 0

    def allow(self, planned: int, sharers: int) -> None:
        """Sets the bound, before there is any region. So many ranks share the device."""
        self._size = planned

    def size(self, mapped: int) -> int:
        """The bytes that regions and temporary tensors can have together."""
        return self._size

    def temporary_bytes(self) -> int:
        """What torch holds beyond what it did at the last `trim` at rest."""
        return 0

    def trim(self, is_at_rest: bool) -> None:
        """Has torch free the blocks that it keeps for reuse. At rest, no large temporary tensor is alive."""

    def cap_torch(self, mapped: int, coming: int) -> None:
        """Keeps torch within --gpu-memory. Others will take `coming` more bytes."""

    def close(self) -> None:
        pass


class GpuMemory(DeviceMemory):
    def __init__(self, device: torch.device, settings: Settings) -> None:
        super().__init__(device)
        self._asked = self._limit = math.inf if settings.gpu_memory is None else settings.gpu_memory * GIB
        self._total = torch.cuda.mem_get_info(device)[1]  # which also starts CUDA
        torch.cuda.empty_cache()  # or one weight could pin a large idle block, which would then count as ours
        self._first_share = torch.cuda.get_per_process_memory_fraction(device)
        self._read_own, self._at_rest = own_memory_reader(device), 0
        if settings.gpu_memory and self._read_own() is None:
            logger.warning("the driver does not tell what this process holds, so --gpu-memory counts CUDA by estimate")

    def new_region(self, size: int, piece_bytes: int) -> Region:
        return GpuRegion(self.device, size, piece_bytes)

    def beyond_allowance(self) -> int:
        return max(self.page_tables, (self._read_own() or 0) - self._in_torch() - CUDA_CONTEXT_BYTES)

    def allow(self, planned: int, sharers: int) -> None:
        held = self._held(0)
        self._limit = held + min(self._asked - held, self._free() - SPARED_BYTES) // sharers

    def size(self, mapped: int) -> int:
        unused = min(self._limit - self._held(mapped), self._free() - SPARED_BYTES)
        return int(unused) + mapped + self.temporary_bytes() - MARGIN_BYTES

    def temporary_bytes(self) -> int:
        return max(0, self._in_torch() - self._at_rest)

    def trim(self, is_at_rest: bool) -> None:
        torch.cuda.empty_cache()
        if is_at_rest:
            self._at_rest = self._in_torch()

    def cap_torch(self, mapped: int, coming: int) -> None:
        """Torch frees its idle blocks before it would pass the cap."""
        if self._asked < math.inf:
            cap = self._asked - (self._held(mapped) - self._in_torch()) - coming - MARGIN_BYTES
            torch.cuda.set_per_process_memory_fraction(min(self._first_share, max(0.0, cap / self._total)), self.device)

    def close(self) -> None:
        torch.cuda.set_per_process_memory_fraction(self._first_share, self.device)
        gc.collect()
        torch.cuda.empty_cache()  # or torch would keep the weights and a fixed bank from other programs

    def _held(self, mapped: int) -> int:
        return self._read_own() or self._in_torch() + mapped + CUDA_CONTEXT_BYTES + LATE_BYTES + self.page_tables

    def _in_torch(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def _free(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]


def open_memory(device: torch.device, settings: Settings) -> DeviceMemory:
    return GpuMemory(device, settings) if device.type == "cuda" else DeviceMemory(device)
