"""Seeded random weights, made directly in any format and fast enough for hundreds of gigabytes."""

import math
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.cuts import take_rows
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.formats import (
    BF16,
    FP8_BLOCK,
    GGUF_TYPES,
    PANEL_ROWS,
    Encoding,
    Expert,
    ExpertEncoding,
    Matrix,
    expand,
)
from kt_service.checkpoint.layouts import ID_TABLES
from kt_service.checkpoint.random_matrices import RandomMatrices
from kt_service.checkpoint.release import Release

POOL_SIZE = 4_194_301  # a prime, so that the rows of a matrix longer than the pool do not repeat
POOL_ROWS = 509  # of a matrix in one of GGUF's types; later rows repeat them
FP8_DEVIATION = 64
MULTIPLIERS = (".layer_scalar", ".router.scale", ".per_expert_scale")  # which are ones, as norms are
NORMS_WITHOUT_OFFSET = (".linear_attn.norm.weight",)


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
    format: str  # bf16, fp8, fp8_block, or a GGUF's

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.format)

    def read_bf16(self) -> np.ndarray:
        if self.format != "bf16":
            return expand(self.read_matrix())[0]
        if len(self.shape) == 1 and ("norm" in self.name or self.name.endswith(MULTIPLIERS)):
            offset = 0 if self.name.endswith(NORMS_WITHOUT_OFFSET) else self.config.norm_offset
            return np.full(self.shape, 1 - offset, bfloat16)
        return self._window(_pool(self._deviation, bfloat16))

    def read_exact(self) -> np.ndarray:
        if not self.name.endswith(ID_TABLES):
            return self.read_bf16().astype(np.float32)
        draws = np.random.default_rng(self._seed).random((self.shape[0], self.config.num_experts))
        return draws.argsort()[:, : self.shape[1]].astype(np.int32)

    def read_matrix(self) -> Matrix:
        if self.format == "bf16":
            return Matrix(BF16, self.read_bf16())
        rows, depth = self.shape
        if self.format in GGUF_TYPES:
            pool = RandomMatrices(self.encoding, self._deviation, POOL_ROWS * depth, POOL_ROWS)
            some = pool.matrix(self._seed % POOL_ROWS, POOL_ROWS, depth)
            return take_rows(some, np.arange(rows) % POOL_ROWS)
        codes = self._window(_pool(FP8_DEVIATION, float8_e4m3fn).view(np.uint8))
        grid = (rows,) if self.format == "fp8" else (math.ceil(rows / FP8_BLOCK), math.ceil(depth / FP8_BLOCK))
        varied = np.random.default_rng(self._seed).uniform(0.7, 1.3, grid)
        scales = (varied * weight_deviation(self.config) / FP8_DEVIATION).astype(np.float32)
        if self.format == "fp8":
            return Matrix(Encoding("fp8"), codes, factors=scales)
        return Matrix(Encoding("fp8_block"), codes, scales[np.arange(0, rows, PANEL_ROWS) // FP8_BLOCK])

    @property
    def _deviation(self) -> float:
        return 1.0 if "embed" in self.name or "wte" in self.name else weight_deviation(self.config)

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
    def __init__(self, config: ModelConfig, encoding: ExpertEncoding | str) -> None:
        """Text is read by `ExpertEncoding.parse`."""
        self.config = config
        self.encoding = (
            ExpertEncoding.parse(encoding, len(config.moe_layers)) if isinstance(encoding, str) else encoding
        )
        size, count = config.expert_width * config.hidden_size, 3 * config.num_layers * config.num_experts
        self._pools = {it: RandomMatrices(it, weight_deviation(config), size, count) for it in self.encoding.distinct}

    def read(self, layer: int, expert: int) -> Expert:
        config = self.config
        shapes = [(config.expert_width, config.hidden_size)] * 2 + [(config.hidden_size, config.expert_width)]
        first, encodings = (
            3 * (layer * config.num_experts + expert),
            self.encoding.layers[config.moe_layers.index(layer)],
        )
        return Expert(
            *(self._pools[encodings[part]].matrix(first + part, *shapes[part], config.expert_bias) for part in range(3))
        )

    def origin(self, layer: int, expert: int) -> str:
        return f"random expert {expert} of layer {layer}"
