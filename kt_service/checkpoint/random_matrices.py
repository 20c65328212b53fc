"""Seeded random matrices in any encoding. Each is a window into one pool of codes, so making it copies little."""

import math
from functools import cache, cached_property

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from kt_service.checkpoint.formats import (
    BLOCK_FORMATS,
    FP8_BLOCK,
    GGUF_TYPES,
    PANEL_ROWS,
    Encoding,
    Matrix,
    exact_values,
    from_gguf,
)

WINDOW_STEP = 7
SCALE_CYCLE = 4093
CODE_DEVIATION = {"fp8": 64, "fp8_block": 64, "int8": 32, "mxfp4": 2, "nvfp4": 2, "int4": 2, "uint4": 2}


def random_blocks(rng: np.random.Generator, type: str, rows: int, depth: int, deviation: float) -> np.ndarray:
    """The bytes of each row of a GGUF tensor in one of BLOCK_FORMATS, whose weights have a mean of about zero."""
    weights, size, first, halves = GGUF_TYPES[type]
    blocks = rng.integers(0, 256, (rows * depth // weights, size), np.uint8)
    scales = rng.uniform(0.7, 1.3, (len(blocks), 1)) * deviation * _unit_scales(type)
    blocks[:, first : first + 2 * halves] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


@cache
def _unit_scales(type: str) -> np.ndarray:
    """The d, and dmin or m, that give random bytes a mean of zero and a deviation of one."""
    _, size, first, halves = GGUF_TYPES[type]
    blocks = np.random.default_rng(0).integers(0, 256, (1024, size), np.uint8)

    def values(scales: np.ndarray) -> np.ndarray:
        blocks[:, first : first + 2 * halves] = scales.astype(np.float16).view(np.uint8)
        return exact_values(from_gguf(type, blocks))

    means = [values(one).mean() for one in np.eye(halves)]
    scales = np.array([1, -means[0] / means[-1]][:halves])
    return scales / values(scales).std()


class RandomMatrices:
    """Up to `count` different matrices, of up to `size` weights each."""

    def __init__(self, encoding: Encoding, deviation: float, size: int, count: int) -> None:
        self._encoding, self._deviation, self._size, self._count = encoding, deviation, size, count

    def matrix(self, number: int, rows: int, depth: int, biased: bool = False) -> Matrix:
        bias, storage = np.zeros(rows, np.float32) if biased else None, self._encoding.storage
        if self._encoding.format in BLOCK_FORMATS:
            groups = rows * depth // storage.scale_depth
            codes, scales = (array[number:][:groups].reshape(rows, -1) for array in self._groups)
            return Matrix(self._encoding, codes, scales, bias=bias)
        row_items = depth // 2 if storage.code_bits == 4 else depth
        codes = self._codes[number * WINDOW_STEP :][: rows * row_items].reshape(rows, row_items)
        scale = self._deviation / CODE_DEVIATION.get(self._encoding.format, 1)
        factors = np.full(rows, scale, np.float32) if storage.factor_lanes else None
        return Matrix(self._encoding, codes, self._scales(number, rows, depth, scale), factors, bias)

    def _scales(self, number: int, rows: int, depth: int, scale: float) -> np.ndarray | None:
        """Scales differ, so that reading the wrong one shows. A short cycle keeps that quick."""
        rng = np.random.default_rng(number)
        varied = rng.uniform(0.7, 1.3, SCALE_CYCLE).astype(np.float32)
        grid = rows, math.ceil(depth / self._encoding.scale_depth)
        match self._encoding.format:
            case "fp8_block":
                blocks = np.resize(scale * varied, (math.ceil(rows / FP8_BLOCK), grid[1]))
                return blocks.repeat(FP8_BLOCK // PANEL_ROWS, 0)[: math.ceil(rows / PANEL_ROWS)]
            case "mxfp4":
                return np.resize((127 + np.log2(scale * varied**2).round()).astype(np.uint8), grid)
            case "nvfp4":
                return np.resize(varied.astype(float8_e4m3fn), grid)
            case "int4":
                return np.resize((scale * varied).astype(self._encoding.int4_scale), grid)
            case "uint4":
                scales = (scale * varied[:, None]).astype(self._encoding.int4_scale).view(np.uint8)
                records = np.column_stack((scales, rng.integers(7, 10, SCALE_CYCLE, np.uint8)))
                return np.resize(records, (rows, grid[1] * records.shape[1]))
        return None

    # These two are made late, since only the process that packs needs them. Threads that race make equal ones.

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        """The codes and the scale records of a block format, group by group."""
        format, group = self._encoding.format, self._encoding.scale_depth
        rows = math.ceil((self._size + self._count * group) / 256)
        pool = from_gguf(format, random_blocks(np.random.default_rng(1), format, rows, 256, self._deviation))
        assert pool.scales is not None
        return pool.codes.reshape(rows * 256 // group, -1), pool.scales.reshape(rows * 256 // group, -1)

    @cached_property
    def _codes(self) -> np.ndarray:
        format, count = self._encoding.format, self._size + 2 * self._count * WINDOW_STEP
        values = np.random.default_rng(1).standard_normal(count, np.float32).clip(-3.5, 3.5)
        values *= CODE_DEVIATION.get(format, self._deviation)
        if format == "bf16":
            return values.astype(bfloat16)
        if format in ("fp8", "fp8_block"):
            return values.astype(float8_e4m3fn).view(np.uint8)
        if format == "int8":
            return values.round().astype(np.int8).view(np.uint8)
        codes = values.astype(float4_e2m1fn) if format.endswith("fp4") else (values.round() + 8).astype(np.uint8)
        nibbles = codes.view(np.uint8)
        return nibbles[::2] | nibbles[1::2] << 4
