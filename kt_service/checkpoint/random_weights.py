"""Seeded random weights, made directly in any format and fast enough for hundreds of gigabytes."""

import math
import zlib
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.formats import BF16, FP8_BLOCK, PANEL_ROWS, Encoding, Expert, Matrix, expand
from kt_service.checkpoint.layouts import ID_TABLES
from kt_service.checkpoint.release import Release

POOL_SIZE = 4_194_301  # a prime, so that the rows of a matrix longer than the pool do not repeat
FP8_DEVIATION = 64
NORMS_WITHOUT_OFFSET = (".linear_attn.norm.weight",)
WINDOW_STEP = 7
SCALE_CYCLE = 4093
CODE_DEVIATION = {"fp8": 64, "fp8_block": 64, "int8": 32, "mxfp4": 2, "nvfp4": 2, "int4": 2}


def weight_deviation(config: ModelConfig) -> float:
    """The embedding outweighs what the layers add. Otherwise attention makes all rows alike, and routing collapses."""
    return 0.5 / math.sqrt(config.hidden_size * config.num_layers)


def random_weights(family: Family, release: Release) -> dict[str, "RandomWeight"]:
    return {
        name: RandomWeight(name, shape, family.config, release.format_of(family, name, shape))
        for name, shape in family.dense_shapes().items()
    }


@dataclass(frozen=True)
class RandomWeight:
    """Norms multiply by one. The rest is a window into one pool of random numbers, at a place that the name picks."""

    name: str
    shape: tuple[int, ...]
    config: ModelConfig
    format: str  # bf16, fp8 or fp8_block

    def read_bf16(self) -> np.ndarray:
        if self.format != "bf16":
            return expand(self.read_matrix())[0]
        if len(self.shape) == 1 and "norm" in self.name:
            offset = 0 if self.name.endswith(NORMS_WITHOUT_OFFSET) else self.config.norm_offset
            return np.full(self.shape, 1 - offset, bfloat16)
        deviation = 1.0 if "embed" in self.name or "wte" in self.name else weight_deviation(self.config)
        return self._window(_pool(deviation, bfloat16))

    def read_exact(self) -> np.ndarray:
        if not self.name.endswith(ID_TABLES):
            return self.read_bf16().astype(np.float32)
        draws = np.random.default_rng(self._seed).random((self.shape[0], self.config.num_experts))
        return draws.argsort()[:, : self.shape[1]].astype(np.int32)

    def read_matrix(self) -> Matrix:
        if self.format == "bf16":
            return Matrix(BF16, self.read_bf16())
        rows, depth = self.shape
        codes = self._window(_pool(FP8_DEVIATION, float8_e4m3fn).view(np.uint8))
        grid = (rows,) if self.format == "fp8" else (math.ceil(rows / FP8_BLOCK), math.ceil(depth / FP8_BLOCK))
        varied = np.random.default_rng(self._seed).uniform(0.7, 1.3, grid)
        scales = (varied * weight_deviation(self.config) / FP8_DEVIATION).astype(np.float32)
        if self.format == "fp8":
            return Matrix(Encoding("fp8"), codes, factors=scales)
        return Matrix(Encoding("fp8_block"), codes, scales[np.arange(0, rows, PANEL_ROWS) // FP8_BLOCK])

    @property
    def _seed(self) -> int:
        return zlib.crc32(self.name.encode())

    def _window(self, pool: np.ndarray) -> np.ndarray:
        start = self._seed % POOL_SIZE
        laps, rest = divmod(start + math.prod(self.shape), POOL_SIZE)
        parts = [pool[start:], *[pool] * (laps - 1), pool[:rest]] if laps else [pool[start:rest]]
        return np.concatenate(parts).reshape(self.shape)


@cache
def _pool(deviation: float, dtype: type) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32) * deviation).astype(dtype)


class RandomExperts:
    """Each matrix is its own window into one pool of random codes, so making it copies nothing."""

    def __init__(self, config: ModelConfig, format: str) -> None:
        self.config, self.encoding = config, Encoding(format)

    def read(self, layer: int, expert: int) -> Expert:
        width, hidden = self.config.expert_width, self.config.hidden_size
        first = 3 * (layer * self.config.num_experts + expert)
        return Expert(
            self._matrix(first, width, hidden),
            self._matrix(first + 1, width, hidden),
            self._matrix(first + 2, hidden, width),
        )

    def origin(self, layer: int, expert: int) -> str:
        return f"random expert {expert} of layer {layer}"

    def _matrix(self, number: int, rows: int, depth: int) -> Matrix:
        format = self.encoding.format
        row_items = depth // 2 if format in ("mxfp4", "nvfp4", "int4") else depth
        codes = self._pool[number * WINDOW_STEP :][: rows * row_items].reshape(rows, row_items)
        scale = weight_deviation(self.config) / CODE_DEVIATION.get(format, 1)
        groups = math.ceil(depth / self.encoding.scale_depth)
        # Scales differ, so that reading the wrong one shows. A short cycle keeps that quick.
        varied = np.random.default_rng(number).uniform(0.7, 1.3, SCALE_CYCLE).astype(np.float32)

        def cycled(values: np.ndarray, rows: int) -> np.ndarray:
            return np.resize(values, (rows, groups))

        scales: np.ndarray | None = None
        if format == "fp8_block":
            scales = cycled(scale * varied, math.ceil(rows / FP8_BLOCK)).repeat(FP8_BLOCK // PANEL_ROWS, 0)
            scales = scales[: rows // PANEL_ROWS]
        elif format == "mxfp4":
            scales = cycled((127 + np.log2(scale * varied**2).round()).astype(np.uint8), rows)
        elif format == "nvfp4":
            scales = cycled(varied.astype(float8_e4m3fn), rows)
        elif format == "int4":
            scales = cycled((scale * varied).astype(bfloat16), rows)
        factors = np.full(rows, scale, np.float32) if format in ("fp8", "int8", "nvfp4") else None
        bias = np.zeros(rows, np.float32) if self.config.expert_bias else None
        return Matrix(self.encoding, codes, scales, factors, bias)

    @cached_property
    def _pool(self) -> np.ndarray:
        """It is made late, since only the sidecar needs it. Threads that race make equal ones."""
        config, format = self.config, self.encoding.format
        count = config.expert_width * config.hidden_size + 6 * config.num_layers * config.num_experts * WINDOW_STEP
        values = np.random.default_rng(1).standard_normal(count, np.float32).clip(-3.5, 3.5)
        values *= CODE_DEVIATION.get(format, weight_deviation(config))
        if format == "bf16":
            return values.astype(bfloat16)
        if format in ("fp8", "fp8_block"):
            return values.astype(float8_e4m3fn).view(np.uint8)
        if format == "int8":
            return values.round().astype(np.int8).view(np.uint8)
        codes = (values.round() + 8).astype(np.uint8) if format == "int4" else values.astype(float4_e2m1fn)
        nibbles = codes.view(np.uint8)
        return nibbles[::2] | nibbles[1::2] << 4
