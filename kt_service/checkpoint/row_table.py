"""A table that is too large for memory. It stays in its files, and is only ever read by rows."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.checkpoint.config import shown
from kt_service.checkpoint.formats import BF16, GGUF_TYPES
from kt_service.checkpoint.layouts import WRONG_CONFIG, match_weights
from kt_service.checkpoint.stored_weight import StoredWeight, finite_floats
from kt_service.checkpoint.tensor_files import StoredTensor, Tensors
from kt_service.common.errors import ServiceError, StartError
from kt_service.common.memory_file import new_memory_file, shared_path

Result = TypeVar("Result")

FORMATS = ("bf16", "fp8", "int8", "nvfp4")  # in safetensors
SHARED_SCALES = ("weight_scale", "weight_scale_2", "weight_global_scale")  # the shards may have one between them
RANDOM_ROWS = 32749  # a prime


@dataclass(frozen=True)
class RowTable:
    parts: tuple[StoredWeight, ...]  # end to end, and all in one encoding

    @classmethod
    def find(cls, module: str, width: int, tensors: Tensors) -> Self | None:
        """Finds `module.weight`, or its shards `module.shard_N.weight`, in the headers of safetensors files."""
        count = sum(name.startswith(f"{module}.shard_") and name.endswith(".weight") for name in tensors)
        shards = [f"{module}.shard_{number}" for number in range(count)] or [module] * (f"{module}.weight" in tensors)
        parts = tuple(_recognise(shard, module, width, tensors) for shard in shards)
        if odd := next((part for part in parts if part.codes.dtype != parts[0].codes.dtype), None):
            raise StartError(
                f"{odd.codes} is {odd.codes.dtype}, but the first shard is {parts[0].codes.dtype}; "
                "download the model again"
            )
        return cls(parts) if parts else None

    @classmethod
    def repeating(cls, tensor: StoredTensor, rows: int) -> Self:
        """A table of at least so many rows, which holds those of a tensor of floats over and over."""
        return cls((StoredWeight(tensor.shape, BF16, tensor),) * math.ceil(rows / tensor.shape[0]))

    @property
    def rows(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def bytes(self) -> int:
        return sum(tensor.size for part in self.parts for tensor in (part.codes, part.scales) if tensor)

    def open(self) -> _engine.RowReader:
        """The reader holds the files open, so they may then be moved or deleted."""
        first, distinct = self.parts[0], {id(part): part for part in self.parts}
        paths = list(dict.fromkeys(tensor.path for part in distinct.values() for tensor in part.tensors))

        def place(tensor: StoredTensor) -> tuple[int, int]:
            return paths.index(tensor.path), tensor.start

        fields = {
            key: (part.shape[0], place(part.codes), place(part.scales or part.codes), _factor(part))
            for key, part in distinct.items()
        }
        try:
            return _engine.RowReader(
                paths=list(map(os.fsencode, paths)),
                names=[str(shown(path)).encode(errors="backslashreplace") for path in paths],
                parts=[fields[id(part)] for part in self.parts],
                format=first.format,
                dtype=first.codes.dtype,
                is_gguf=first.codes.dtype.lower() in GGUF_TYPES,
                width=first.shape[1],
            )
        except RuntimeError as error:
            raise StartError(str(error)) from None


def random_rows(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((RANDOM_ROWS, width), np.float32).astype(bfloat16)


@contextmanager
def random_table(rows: int, width: int) -> Iterator[RowTable]:
    """Its few distinct rows lie in a file in memory. It must be opened inside the block."""
    values = random_rows(width)
    with os.fdopen(new_memory_file("kt-table"), "wb") as file:
        file.write(values.tobytes())
        file.flush()
        tensor = StoredTensor("random rows", shared_path(file.fileno()), "BF16", values.shape, 0, values.nbytes)
        yield RowTable.repeating(tensor, rows)


def wait_for_rows(reading: Future[Result]) -> Result:
    """Waits for a read in another thread. In this package, the watchdog takes a slow disk for work and not a stall."""
    try:
        return reading.result()
    except (RuntimeError, ValueError) as error:
        raise ServiceError(str(error)) from None


def _recognise(shard: str, module: str, width: int, tensors: Tensors) -> StoredWeight:
    name = f"{shard}.weight"
    if not (codes := tensors.get(name)):
        raise StartError(f"{name} is missing; download the model again")
    if len(codes.shape) != 2 or not codes.size:
        raise StartError(f"{codes} has shape {list(codes.shape)} where rows of {width} are expected; {WRONG_CONFIG}")
    own = {name: codes}
    for end in SHARED_SCALES:
        if scale := tensors.get(f"{shard}.{end}") or tensors.get(f"{module}.{end}"):
            own[f"{shard}.{end}"] = scale
    part = match_weights(codes.path, own, {name: (codes.shape[0], width)}, lambda _: True, set())[name]
    if part.format not in FORMATS or (part.factors and math.prod(part.factors.shape) > 1):
        raise StartError(
            f"{codes} is {part.encoding} with many scales, which is not supported for this table; "
            "use a release that has it in BF16, in NVFP4, or in FP8 with one scale"
        )
    return part


def _factor(part: StoredWeight) -> float:
    if not part.factors:
        return 1.0
    factor = float(finite_floats(part.factors.read(), part.factors)[0])
    return 1 / factor if part.factors_divide and factor else factor
