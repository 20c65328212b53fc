"""A seeded adapter on every target, for benchmarks."""

import math
import zlib

import numpy as np

from kt_service.checkpoint.adapter.adapter import Adapter, ExpertPairs, Pair, dense_targets, expert_targets
from kt_service.checkpoint.random_weights import weight_deviation
from kt_service.checkpoint.weights import Checkpoint

POOL_SIZE = 262_139  # a prime, so that the rows of a factor longer than the pool do not repeat
GAIN = 0.3  # the deviation of a delta, as a share of a random weight's


class RandomAdapter(Adapter):
    """Each factor is a window into one pool of random numbers, at a place that its name picks."""

    def __init__(self, checkpoint: Checkpoint, rank: int, seed: int = 0) -> None:
        self._config, self._shapes = checkpoint.config, dense_targets(checkpoint.family)
        super().__init__(dict.fromkeys(self._shapes, rank), rank)
        deviation = math.sqrt(GAIN * weight_deviation(self._config) / math.sqrt(rank))
        self._pool = np.random.default_rng(seed).standard_normal(POOL_SIZE, np.float32) * deviation

    def read_dense(self, name: str) -> Pair:
        return Pair(*self._factors(name, self._shapes[name]), 1.0)

    def read_experts(self, moe_index: int) -> dict[str, ExpertPairs]:
        experts = self._config.num_experts
        return {
            part: ExpertPairs(*self._factors(f"{moe_index}.{part}", shape, experts), np.ones(experts, np.float32))
            for part, shape in expert_targets(self._config).items()
        }

    def _factors(self, name: str, shape: tuple[int, int], *stack: int) -> tuple[np.ndarray, np.ndarray]:
        rows, depth = shape
        return self._window(f"{name}.a", *stack, self.rank, depth), self._window(f"{name}.b", *stack, rows, self.rank)

    def _window(self, name: str, *shape: int) -> np.ndarray:
        return np.resize(np.roll(self._pool, zlib.crc32(name.encode()) % POOL_SIZE), shape)
