"""A matrix in one of the engine's formats, and the ways between those and BF16."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu

from kt_service import _engine

QUANTIZER_FORMATS = ("bf16", "fp8", "int8", "mxfp4")
FP8_BLOCK = 128
PANEL_ROWS = _engine.PANEL_ROWS  # the engine takes block scales once for this many rows

BYTES = np.arange(256, dtype=np.uint8)
NIBBLES = np.stack((BYTES & 15, BYTES >> 4), 1)
E4M3 = BYTES.view(float8_e4m3fn).astype(np.float32)
E8M0 = BYTES.view(float8_e8m0fnu).astype(np.float32)
E2M1 = NIBBLES.view(float4_e2m1fn).astype(np.float32)
VALUES_OF_BYTE = {
    "fp8": E4M3,
    "fp8_block": E4M3,
    "int8": BYTES.view(np.int8).astype(np.float32),
    "mxfp4": E2M1,
    "nvfp4": E2M1,
    "int4": NIBBLES.astype(np.float32) - 8,
}


class Encoding(NamedTuple):
    format: str
    int4_group: int = 32
    int4_scale: str = "bfloat16"

    def __str__(self) -> str:
        return f"int4 (groups of {self.int4_group}, {self.int4_scale} scales)" if self.format == "int4" else self.format

    @property
    def scale_depth(self) -> int:
        """How many weights of a row share one of `Matrix.scales`."""
        return {"fp8_block": FP8_BLOCK, "mxfp4": 32, "nvfp4": 16}.get(self.format, self.int4_group)

    def satisfies(self, wanted: str) -> bool:
        """Whether a user who asks for `wanted` gets these weights unchanged."""
        return wanted in ("auto", self.format) or (wanted, self.format) == ("fp8", "fp8_block")


BF16 = Encoding("bf16")


@dataclass(frozen=True)
class Matrix:
    """What `Arena.pack` takes. A weight is its code's value times its scale times its row's factor."""

    encoding: Encoding
    codes: np.ndarray  # [rows, depth] of BF16, or the bytes of each row
    scales: np.ndarray | None = None  # [rows, groups]; for fp8_block, FP32 [panels, groups]
    factors: np.ndarray | None = None  # FP32 [rows]
    bias: np.ndarray | None = None  # FP32 [rows]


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


def expand(matrix: Matrix) -> tuple[np.ndarray, Loss]:
    """The weights, rounded to BF16. Raises ValueError if a quantised one is not finite."""
    if matrix.encoding == BF16:
        return matrix.codes, Loss()
    values = VALUES_OF_BYTE[matrix.encoding.format].reshape(len(BYTES), -1)
    rows, depth = len(matrix.codes), matrix.codes.shape[1] * values.shape[1]
    weights, group = np.empty((rows, depth), bfloat16), depth if matrix.scales is None else matrix.encoding.scale_depth
    return weights, Loss(*_engine.expand(matrix.codes, values, _whole_scales(matrix), group, weights))


def exact_values(matrix: Matrix) -> np.ndarray:
    """The weights in float64, to check results against."""
    if matrix.encoding == BF16:
        return matrix.codes.astype(np.float64)
    values = VALUES_OF_BYTE[matrix.encoding.format].take(matrix.codes, 0).reshape(len(matrix.codes), -1)
    scales = _whole_scales(matrix)
    if matrix.scales is not None:
        scales = scales.repeat(matrix.encoding.scale_depth, 1)[:, : values.shape[1]]
    return np.multiply(values, scales, dtype=np.float64)


def quantize(matrix: Matrix, format: str) -> tuple[Matrix, Loss]:
    """`format` is one of QUANTIZER_FORMATS. Raises ValueError if a weight is not finite."""
    weights, rounding = expand(matrix)
    if format == "bf16":
        return Matrix(BF16, weights, bias=matrix.bias), rounding
    rows, depth = weights.shape
    if format == "mxfp4":
        codes, scales = np.empty((rows, depth // 2), np.uint8), np.empty((rows, depth // 32), np.uint8)
        result, sums = Matrix(Encoding(format), codes, scales), _engine.quantize_mxfp4(weights, codes, scales)
    else:
        codes, factors = np.empty((rows, depth), np.uint8), np.empty(rows, np.float32)
        by_row = {"fp8": _engine.quantize_fp8, "int8": _engine.quantize_int8}[format]
        result, sums = Matrix(Encoding(format), codes, factors=factors), by_row(weights, codes, factors)
    return replace(result, bias=matrix.bias), Loss(*sums) + Loss(rounding.error)


@np.errstate(over="ignore", invalid="ignore")
def _whole_scales(matrix: Matrix) -> np.ndarray:
    """FP32 [rows, groups], with the rows' factors multiplied in."""
    format, rows = matrix.encoding.format, len(matrix.codes)
    if matrix.scales is None:
        scales = np.ones((rows, 1), np.float32)
    elif format == "fp8_block":
        scales = matrix.scales.repeat(PANEL_ROWS, 0)[:rows]
    elif format == "int4":
        scales = matrix.scales.astype(np.float32)
    else:
        scales = (E8M0 if format == "mxfp4" else E4M3).take(matrix.scales.view(np.uint8))
    return scales if matrix.factors is None else scales * matrix.factors[:, None]
