"""Pins host memory for the GPU, and leaves some of the driver's allowance to others: in WSL2 it is small."""

import logging
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from kt_service._cuda import Registration

logger = logging.getLogger(__name__)

SPARE_BYTES = 512 << 20  # for the mailbox, the relay, and every small copy of a step


class PinnedPages:
    """New pages of host memory. A tensor that is made of them keeps them."""

    def __init__(self, size: int) -> None:
        self._pages = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self._registration = register(self._pages)
        self.__cuda_array_interface__ = self._registration.__cuda_array_interface__

    def __del__(self) -> None:
        vars(self).pop("_registration", None)  # before the pages are unmapped


def register(data: np.ndarray, read_only: bool = False) -> "Registration":
    """Pins the bytes where they lie, which must stay mapped. Raises RuntimeError if CUDA refuses."""
    from kt_service import _cuda

    return _cuda.Registration(data.ctypes.data, len(data), read_only)


@contextmanager
def leaving_spare(wanted: int) -> Iterator[None]:
    """The block may pin up to `wanted` bytes, or until CUDA refuses, and later callers still find room."""
    spare = PinnedPages(min(SPARE_BYTES, wanted))
    try:
        yield
    finally:
        del spare


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """A tensor of the GPU's that takes none of its memory: kernels read it across PCIe. Raises as `register` does."""
    with torch.cuda.device(device), leaving_spare(size):
        return torch.as_tensor(PinnedPages(size), device=device)


def in_host_memory(table: Tensor, device: torch.device) -> Tensor:
    """Gives a copy in `pinned_bytes`, or else on the GPU."""
    try:
        pinned = pinned_bytes(table.nbytes, device)
    except RuntimeError as error:
        logger.warning(f"the embedding table takes GPU memory, since it cannot be pinned in RAM ({error})")
        return table.to(device)
    return pinned.view(table.dtype).view(table.shape).copy_(table)
