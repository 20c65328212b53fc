"""A matrix in one of the engine's formats, and the ways between those and BF16."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any, NamedTuple, Self

import numpy as np
from ml_dtypes import bfloat16, float8_e8m0fnu

from kt_service import _engine

QUANTIZER_FORMATS = ("bf16", "fp8", "int8", "mxfp4", "int4")
FP8_BLOCK = 128
PANEL_ROWS = _engine.PANEL_ROWS  # the engine takes block scales once for this many rows

E8M0 = np.arange(256, dtype=np.uint8).view(float8_e8m0fnu).astype(np.float32)


class GgufType(NamedTuple):
    weights: int  # of a block
    bytes: int
    first_half: int  # the byte at which its FP16 scales begin
    halves: int


FORMATS = tuple(_engine.FORMATS)
GGUF_TYPES = {name: GgufType(*sizes) for name, sizes in _engine.GGUF_TYPES.items()}  # GGUF's names, in lower case
BLOCK_FORMATS = tuple(name for name in GGUF_TYPES if name not in ("mxfp4", "nvfp4"))  # only GGUF has these


class Encoding(NamedTuple):
    """How one matrix is stored. `csrc/amx/encoding.h` lists the formats."""

    format: str
    int4_group: int = 32  # these two are for int4 and uint4
    int4_scale: str = "bfloat16"

    def __str__(self) -> str:
        details = f" (groups of {self.int4_group}, {self.int4_scale} scales)"
        return self.format + details * (self.format in ("int4", "uint4"))

    @property
    def storage(self) -> _engine.Storage:
        return _engine.Storage(self)

    @property
    def scale_depth(self) -> int:
        """How many weights of a row share one record of `Matrix.scales`."""
        return self.storage.scale_depth

    @property
    def bits(self) -> float:
        """For each weight, with its share of the scales."""
        storage = self.storage
        return storage.code_bits + 8 * storage.scale_bytes * storage.scale_lanes / PANEL_ROWS / storage.scale_depth

    def satisfies(self, wanted: str) -> bool:
        """Whether a user who asks for `wanted` gets these weights unchanged."""
        if wanted == "int4":
            return self.storage.code_bits <= 4 and not self.format.endswith("fp4")
        return wanted in ("auto", self.format) or (wanted, self.format) == ("fp8", "fp8_block")


BF16 = Encoding("bf16")


@dataclass(frozen=True)
class ExpertEncoding:
    """The encodings of gate, up and down in each MoE layer. A layer's experts are all alike."""

    layers: tuple[tuple[Encoding, ...], ...]

    @classmethod
    def of(cls, layers: Iterable[Iterable[Sequence[Any]]]) -> Self:
        """It also takes `layers` as JSON or the engine gives them."""
        return cls(tuple(tuple(Encoding(*part) for part in layer) for layer in layers))

    @classmethod
    def uniform(cls, encoding: Encoding, layers: int) -> Self:
        return cls(((encoding,) * 3,) * layers)

    @classmethod
    def parse(cls, text: str, layers: int) -> Self:
        """Reads a format, or those of gate, up and down with commas between. A slash parts layers that take turns."""
        turns = [[Encoding(name) for name in islice(cycle(turn.split(",")), 3)] for turn in text.split("/")]
        if unknown := next((it for it in chain(*turns) if it.format not in FORMATS), None):
            raise ValueError(f"there is no format {unknown.format!r}")
        return cls.of(islice(cycle(turns), layers))

    def __str__(self) -> str:
        return "+".join(map(str, self.distinct))

    @property
    def distinct(self) -> list[Encoding]:
        """The commonest comes first."""
        return [encoding for encoding, _ in Counter(chain(*self.layers)).most_common()]

    @property
    def format(self) -> str:
        """Such as `int8`, or `q4_k+q6_k`."""
        return "+".join(dict.fromkeys(encoding.format for encoding in self.distinct))

    def satisfies(self, wanted: str) -> bool:
        return all(encoding.satisfies(wanted) for encoding in self.distinct)


@dataclass(frozen=True)
class Matrix:
    """What `Arena.pack` takes. A weight is its code's value times its scale times its row's factor, less any offset."""

    encoding: Encoding
    codes: np.ndarray  # [rows, depth] of BF16, or the bytes of each row
    scales: np.ndarray | None = None  # [rows, groups], or the bytes of their records; for fp8_block, [panels, groups]
    factors: np.ndarray | None = None  # FP32 [rows]
    bias: np.ndarray | None = None  # FP32 [rows]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.codes.itemsize * 8 // self.encoding.storage.code_bits


class Expert(NamedTuple):
    gate: Matrix  # [expert_width, hidden_size]
    up: Matrix  # [expert_width, hidden_size]
    down: Matrix  # [hidden_size, expert_width]


@dataclass(frozen=True)
class Loss:
    """Sums of squares: of what a change of format did to some weights, and of those weights."""

    error: float = 0.0
    size: float = 0.0

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.error + other.error, self.size + other.size)

    @property
    def relative(self) -> float:
        return math.sqrt(self.error / self.size) if self.size else 0.0


def empty_matrix(encoding: Encoding, rows: int, depth: int, biased: bool = False) -> Matrix:
    storage = encoding.storage
    codes = np.empty((rows, depth * storage.code_bits // 8), np.uint8).view(bfloat16 if encoding == BF16 else np.uint8)
    records = math.ceil(rows * storage.scale_lanes / PANEL_ROWS), math.ceil(depth / storage.scale_depth)
    dtype = {"int4": encoding.int4_scale, "fp8_block": "float32"}.get(encoding.format, "uint8")
    scales = np.empty((records[0], records[1] * storage.scale_bytes), np.uint8).view(dtype)
    factors, bias = (np.empty(rows, np.float32) if has else None for has in (storage.factor_lanes, biased))
    return Matrix(encoding, codes, scales if storage.scale_bytes else None, factors, bias)


def from_gguf(type: str, blocks: np.ndarray) -> Matrix:
    """`blocks` holds the bytes of each row. NVFP4's factors are one. Raises ValueError if a scale is not finite."""
    format = type.lower()
    weights, size, *_ = GGUF_TYPES[format]
    matrix = empty_matrix(Encoding(format), len(blocks), blocks.shape[1] // size * weights)
    _engine.from_gguf(format, blocks, matrix.codes, matrix.scales)
    if matrix.factors is not None:
        matrix.factors.fill(1)
    return matrix


def expand(matrix: Matrix) -> tuple[np.ndarray, Loss]:
    """The weights, rounded to BF16. Raises ValueError if a quantised one is not finite."""
    if matrix.encoding == BF16:
        return matrix.codes, Loss()
    weights = np.empty(matrix.shape, bfloat16)
    return weights, Loss(*_engine.expand(_contiguous(matrix), weights))


def exact_values(matrix: Matrix, dtype: type = np.float64) -> np.ndarray:
    """The weights in float64, to check results against, or in float32."""
    if matrix.encoding == BF16:
        return matrix.codes.astype(dtype)
    values: np.ndarray = np.empty(matrix.shape, dtype)
    _engine.decode(_contiguous(matrix), values)
    return values


def quantized_encoding(format: str, depth: int) -> Encoding:
    """What `quantize` makes. Four-bit integers need an offset to be accurate, which q4_k stores compactly."""
    if format != "int4":
        return Encoding(format)
    return Encoding("q4_1" if depth % Encoding("q4_k").scale_depth else "q4_k")


def quantize(matrix: Matrix, format: str) -> tuple[Matrix, Loss]:
    """`format` is one of QUANTIZER_FORMATS. Raises ValueError if a weight is not finite."""
    weights, rounding = expand(matrix)
    if format == "bf16":
        return Matrix(BF16, weights, bias=matrix.bias), rounding
    result = empty_matrix(quantized_encoding(format, weights.shape[1]), *weights.shape)
    codes, scales, factors = result.codes, result.scales, result.factors
    if format == "int4":
        sums = _engine.quantize_int4(weights, result)
    elif scales is not None:
        sums = _engine.quantize_mxfp4(weights, codes, scales)
    else:
        assert factors is not None
        sums = {"fp8": _engine.quantize_fp8, "int8": _engine.quantize_int8}[format](weights, codes, factors)
    return replace(result, bias=matrix.bias), Loss(*sums) + Loss(rounding.error)


def _contiguous(matrix: Matrix) -> Matrix:
    codes = np.ascontiguousarray(matrix.codes)
    scales, factors = (
        None if array is None else np.ascontiguousarray(array) for array in (matrix.scales, matrix.factors)
    )
    return Matrix(matrix.encoding, codes, scales, factors)
