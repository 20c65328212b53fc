"""Tensors that came while serving. They lie in one sparse file in RAM, so they are read as a checkpoint's are."""

import math
import mmap
import os
from collections.abc import Iterable

import numpy as np

from kt_service.checkpoint.formats import GGUF_TYPES
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import DTYPES, PIECE_BYTES, StoredTensor
from kt_service.common.errors import StartError
from kt_service.common.memory_file import new_memory_file, shared_path

# A value is NaN or infinite if it has all these bits.
NOT_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000, "F8_E4M3": 0x7F, "F8_E8M0": 0xFF}


class SpooledTensor(StoredTensor):
    def __str__(self) -> str:
        return self.name


class Spool:
    """The file that holds the tensors of weight updates. The user's other processes can read it too."""

    def __init__(self) -> None:
        self._file = new_memory_file("kt-weights")
        self.path, self._end = shared_path(self._file), 0
        self._tensors: dict[int, StoredTensor] = {}  # by their starts

    def reserve(self, name: str, dtype: str, shape: tuple[int, ...], size: int = 0) -> StoredTensor:
        """It takes memory only once it is written. A type of GGUF's needs its `size`."""
        start, size = self._end, size or math.prod(shape) * DTYPES[dtype].itemsize
        self._end += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        os.ftruncate(self._file, self._end)
        self._tensors[start] = SpooledTensor(name, self.path, dtype, shape, start, start + size)
        return self._tensors[start]

    def bytes_of(self, tensor: StoredTensor) -> np.ndarray:
        return np.frombuffer(self._map(tensor), np.uint8)

    def copy(self, weight: StoredWeight) -> StoredWeight:
        return weight.moved(self._copy)

    def require_finite(self, tensor: StoredTensor) -> None:
        if bits := NOT_FINITE.get(tensor.dtype):
            values = self.bytes_of(tensor).view(f"u{DTYPES[tensor.dtype].itemsize}")
            if any((values[at : at + PIECE_BYTES] & bits).max() == bits for at in range(0, len(values), PIECE_BYTES)):
                raise StartError(f"{tensor} holds a NaN or an infinity; check whether the training has diverged")
        elif block := GGUF_TYPES.get(tensor.dtype.lower()):
            halves = self.bytes_of(tensor).reshape(-1, block.bytes)[:, block.first_half :][:, : 2 * block.halves]
            if not np.isfinite(halves.view(np.float16)).all():
                raise StartError(f"{tensor} holds a NaN or an infinite scale; quantise the model again")

    def keep_only(self, tensors: Iterable[StoredTensor]) -> None:
        """Frees every tensor but these."""
        kept = {tensor.start for tensor in tensors if tensor.path == self.path}
        self.free([tensor for start, tensor in self._tensors.items() if start not in kept])

    def free(self, tensors: Iterable[StoredTensor]) -> None:
        for tensor in tensors:
            self._map(self._tensors.pop(tensor.start)).madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        os.close(self._file)

    def _copy(self, tensor: StoredTensor) -> StoredTensor:
        target = self._map(copy := self.reserve(tensor.name, tensor.dtype, tensor.shape, tensor.size))
        for piece in tensor.pieces(0, tensor.size):
            target.write(piece)
        return copy

    def _map(self, tensor: StoredTensor) -> mmap.mmap:
        return mmap.mmap(self._file, tensor.size, offset=tensor.start)
