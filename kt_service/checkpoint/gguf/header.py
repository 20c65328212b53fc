"""Reads GGUF's headers. `gguf.GGUFReader` maps the file, takes seconds for a vocabulary, and trusts every size."""

import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kt_service.checkpoint.config import reading, refuse_dead_link, refuse_lfs_pointer, shown
from kt_service.checkpoint.gguf.parts import part_paths
from kt_service.checkpoint.tensor_files import LARGEST_HEADER_BYTES, PIECE_BYTES, StoredTensor, Tensors, some
from kt_service.common.errors import StartError


class BlockType(NamedTuple):
    id: int
    weights: int
    bytes: int


TYPES = {
    "F32": BlockType(0, 1, 4),
    "F16": BlockType(1, 1, 2),
    "BF16": BlockType(30, 1, 2),
    "I32": BlockType(26, 1, 4),
    "I64": BlockType(27, 1, 8),
    "Q8_0": BlockType(8, 32, 34),
    "Q4_0": BlockType(2, 32, 18),
    "Q4_1": BlockType(3, 32, 20),
    "Q5_0": BlockType(6, 32, 22),
    "Q5_1": BlockType(7, 32, 24),
    "Q2_0": BlockType(42, 64, 18),
    "Q2_K": BlockType(10, 256, 84),
    "Q3_K": BlockType(11, 256, 110),
    "Q4_K": BlockType(12, 256, 144),
    "Q5_K": BlockType(13, 256, 176),
    "Q6_K": BlockType(14, 256, 210),
    "IQ4_NL": BlockType(20, 32, 18),
    "IQ4_XS": BlockType(23, 256, 136),
    "IQ3_S": BlockType(21, 256, 110),
    "IQ3_XXS": BlockType(18, 256, 98),
    "IQ2_S": BlockType(22, 256, 82),
    "IQ2_XS": BlockType(17, 256, 74),
    "IQ2_XXS": BlockType(16, 256, 66),
    "MXFP4": BlockType(39, 32, 17),
    "NVFP4": BlockType(40, 64, 36),
}
TYPE_NAMES = {block.id: name for name, block in TYPES.items()}
FIRST_IK_TYPE = 133  # ik_llama.cpp numbers its own types from here
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
FLOAT32, STRING, ARRAY = 6, 8, 9
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors. The largest models have 2,000 tensors
MAX_NAME_BYTES = 1024
MAX_RANK = 4
DEFAULT_ALIGNMENT = 32
GGML_MARKS = (b"lmgg", b"fmgg", b"tjgg")
AGAIN = "download it again"
LENGTH = struct.Struct("<Q")

Metadata = dict[str, Any]
Read = Callable[[int, int], bytes]  # at most so many bytes, from that offset


class Strings(Sequence[str]):
    """An array of strings that is decoded at its first use: most processes need only a vocabulary's length."""

    def __init__(self, data: bytes, count: int) -> None:
        self.data, self._count = data, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    @cached_property
    def _items(self) -> list[str]:
        items, data, end = [], self.data, 0
        for _ in range(self._count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            items.append(data[start:end].decode(errors="replace"))
        return items


@dataclass(frozen=True)
class Gguf:
    """A model over all its parts. Callers share it, and must not change it."""

    name: Path  # for messages
    metadata: Metadata  # numbers, strings, lists of numbers, and Strings
    tensors: Tensors  # with GGUF's name of the type as dtype, and the shape in torch's order

    def error(self, problem: str) -> StartError:
        return StartError(f"{self.name}: {problem}")


def as_bytes(tensor: StoredTensor) -> StoredTensor:
    """The same tensor with each row as its bytes, in which form one of any type can be read."""
    block = TYPES[tensor.dtype]
    return replace(tensor, dtype="U8", shape=(*tensor.shape[:-1], tensor.shape[-1] // block.weights * block.bytes))


def read_gguf(model: Path) -> Gguf:
    """Reads and checks the headers of all parts. `model` is any of them."""
    paths = whole_parts(model)
    with reading(shown(model)):
        versions = tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, paths))
    return _read_parts(paths, versions)


def read_metadata(model: Path) -> Metadata:
    """A model's metadata, whatever its tensors are."""
    with _opened(whole_parts(model)[0]) as reader:
        return reader.metadata()


def whole_parts(model: Path) -> tuple[Path, ...]:
    """The paths of all parts; an error unless all are there."""
    with reading(shown(model)):
        paths = tuple(part_paths(model))
        if not (missing := [path for path in paths if not path.exists()]):
            return paths
        refuse_dead_link(missing[0])
    if len(missing) == len(paths):
        raise StartError(f"there is no file {model}; check the path")
    names = some([path.name for path in missing])
    raise StartError(f"{model.parent} lacks {names}, of that model's {len(paths)} parts; finish the download")


@lru_cache(maxsize=2)  # a start asks a dozen times, of the model and of --kt-weight-path
def _read_parts(paths: tuple[Path, ...], _versions: object) -> Gguf:
    first: Metadata = {}
    tensors: Tensors = {}
    for number, path in enumerate(paths):
        with _opened(path) as reader:
            metadata = reader.metadata()
            first = first if number else metadata
            _check_place(shown(path), metadata, first, number, len(paths))
            for tensor in reader.tensors(path, metadata):
                if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    raise StartError(f"{other} is also in {shown(path)}; download all parts of one release")
    name, promised = shown(paths[0]), first.get("split.tensors.count", len(tensors))
    if len(paths) > 1 and promised != len(tensors):
        raise StartError(
            f"{name} announces {promised} tensors, and its parts hold {len(tensors)}; download all parts of one release"
        )
    return Gguf(name, first, tensors)


def _check_place(name: Path, metadata: Metadata, first: Metadata, number: int, count: int) -> None:
    """A merged file keeps the keys, with a count of 0."""
    own_number, own_count = metadata.get("split.no", 0), metadata.get("split.count") or 1
    if type(own_number) is not int or type(own_count) is not int:
        raise StartError(f"{name} is damaged: split.no or split.count is not a number; {AGAIN}")
    if count == 1 and own_count > 1:
        raise StartError(
            f"{name} is part {own_number + 1} of {own_count}, and its name does not lead to the others; "
            f"put all in one folder, named like NAME-{own_number + 1:05}-of-{own_count:05}.gguf"
        )
    if count > 1 and (own_number, own_count) != (number, count):
        raise StartError(f"{name} is really part {own_number + 1} of {own_count}; download all parts of one release")
    if metadata.get("split.tensors.count") != first.get("split.tensors.count"):
        raise StartError(f"{name} belongs to another model than the first part; download all parts of one release")


@contextmanager
def _opened(path: Path) -> Iterator["HeaderReader"]:
    with reading(name := shown(path)), path.open("rb", buffering=0) as file:
        yield HeaderReader(name, partial(os.pread, file.fileno()), os.fstat(file.fileno()).st_size)


class HeaderReader:
    """Walks through one file's header, on a disk or on the hub. Ask for the metadata, then for the tensors."""

    def __init__(self, name: Path, read: Read, size: int) -> None:
        self._name, self._read, self._size = name, read, size
        self._data, self._at = bytearray(), 0
        self._fetch(min(size, LENGTH.size))
        self._check_kind()
        self._tensor_count, self._key_count = self._numbers("2Q")
        if max(self._tensor_count, self._key_count) > MAX_ENTRIES:
            raise self._damage(f"it claims {self._tensor_count:,} tensors and {self._key_count:,} keys")

    def metadata(self) -> Metadata:
        metadata: Metadata = {}
        for _ in range(self._key_count):
            if (key := self._label()) in metadata:
                raise self._damage(f"it has the key {key} twice")
            metadata[key] = self._value(key)
        return metadata

    def tensors(self, path: Path, metadata: Metadata) -> list[StoredTensor]:
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._damage("general.alignment is not a power of two")
        tensors = [self._tensor(path, alignment) for _ in range(self._tensor_count)]
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise self._damage("two tensors have the same name")
        data_start = -(-self._at // alignment) * alignment
        ordered = sorted(tensors, key=lambda tensor: (tensor.start, tensor.end))
        # Only padding lies between tensors, so a wrong shape or type shows in the next one's offset.
        if ordered and ordered[0].start:
            raise self._damage(f"its first tensor, {ordered[0].name}, does not begin where the data does")
        for before, after in pairwise(ordered):
            if after.start < before.end:
                raise self._damage(f"{before.name} overlaps {after.name}")
            if after.start >= before.end + alignment:
                raise self._damage(f"the shape and type of {before.name} do not fill its bytes")
        if ordered and (needed := data_start + ordered[-1].end) > self._size:
            raise StartError(f"{self._name} is truncated: it has {self._size:,} of {needed:,} bytes; {AGAIN}")
        return [replace(tensor, start=data_start + tensor.start, end=data_start + tensor.end) for tensor in tensors]

    def _check_kind(self) -> None:
        refuse_lfs_pointer(self._name, first := bytes(self._data[:64]))
        if first[:4] in GGML_MARKS:
            raise StartError(f"{self._name} is in GGML, the format before GGUF; download a newer release")
        if not b"GGUF".startswith(first[:4]):
            raise StartError(f"{self._name} is not a GGUF file; {AGAIN}, or give the folder of a safetensors model")
        _, version = self._numbers("4sI")
        if version and not version & 0xFFFF:
            raise StartError(f"{self._name} is big-endian; download the usual, little-endian file")
        if version not in (2, 3):
            raise StartError(f"{self._name} has version {version} of GGUF, not 2 or 3; download another release")

    def _value(self, key: str) -> Any:
        (kind,) = self._numbers("I")
        if kind == STRING:
            return self._take(*self._numbers("Q")).decode(errors="replace")
        if kind in NUMBERS:
            (number,) = self._numbers(NUMBERS[kind])
            return float(str(np.float32(number))) if kind == FLOAT32 else number  # 1e-6 as its author wrote it
        if kind == ARRAY:
            kind, count = self._numbers("IQ")
            if kind == STRING:
                return self._strings(count)
            if kind in NUMBERS:
                dtype = np.dtype(f"<{NUMBERS[kind]}")
                return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        raise self._damage(f"{key} has values of the unknown type {kind}")

    def _strings(self, count: int) -> Strings:
        self._fetch(self._at + count * LENGTH.size)
        data, end, length_at = self._data, self._at, LENGTH.unpack_from
        for _ in range(count):  # half a million times, so it calls as little as it can
            if end + 8 > len(data):
                self._fetch(end + 8)
            end += 8 + length_at(data, end)[0]
        return Strings(self._take(end - self._at), count)

    def _tensor(self, path: Path, alignment: int) -> StoredTensor:
        """Its offsets count from the start of the data."""
        name, (rank,) = self._label(), self._numbers("I")
        if rank > MAX_RANK:
            raise self._damage(f"{name} has {rank:,} dimensions")
        *sizes, type_id, offset = self._numbers(f"{rank}QIQ")
        if type_id not in TYPE_NAMES:
            raise StartError(f"{self._name}: {name} {_refusal_of_type(type_id)}")
        shape, block = tuple(reversed(sizes)) or (1,), TYPES[dtype := TYPE_NAMES[type_id]]
        if shape[-1] % block.weights:
            raise self._damage(f"the rows of {name} have {shape[-1]:,} weights, which are not whole blocks of {dtype}")
        if not 0 < (size := math.prod(shape) // block.weights * block.bytes) < 1 << 48:
            raise self._damage(f"{name} claims the shape {list(shape)}")
        if offset % alignment:
            raise self._damage(f"{name} does not begin at a multiple of {alignment} bytes")
        return StoredTensor(name, path, dtype, shape, offset, offset + size)

    def _label(self) -> str:
        (length,) = self._numbers("Q")
        if not 0 < length <= MAX_NAME_BYTES:
            raise self._damage(f"it claims a name of {length:,} bytes")
        if not (label := self._take(length).decode(errors="replace")).isprintable():
            raise self._damage("a name is not text")
        return label

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        self._fetch(self._at)
        return bytes(self._data[start : self._at])

    def _fetch(self, end: int) -> None:
        """Reads ahead in steps that grow, since each may be a request to the hub."""
        if end > LARGEST_HEADER_BYTES:
            raise self._damage(f"its header claims {end:,} bytes or more")
        while (have := len(self._data)) < end:
            wanted = min(max(end - have, have, PIECE_BYTES), self._size - have)
            if end > self._size or not (piece := self._read(wanted, have)):
                raise StartError(f"{self._name} is truncated: its {self._size:,} bytes end within the header; {AGAIN}")
            self._data += piece

    def _damage(self, problem: str) -> StartError:
        return StartError(f"{self._name} is damaged: {problem}; {AGAIN}")


def _refusal_of_type(type_id: int) -> str:
    from gguf import GGMLQuantizationType  # only a refusal waits for this import

    cure = "use another quantisation, such as Q4_K_M, IQ4_XS or Q2_K"
    if name := next((known.name for known in GGMLQuantizationType if known == type_id), None):
        return f"has the type {name}, which is not supported; {cure}"
    if FIRST_IK_TYPE <= type_id < 512:
        return f"has the type {type_id}, one of ik_llama.cpp's own (IQ4_K, IQ4_KS, IQ2_KT, the _R4 types, ...); {cure}"
    return f"has the unknown type {type_id}; {cure}"
