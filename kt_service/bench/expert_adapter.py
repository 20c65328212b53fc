"""A random adapter on the routed experts alone, for `kt-bench experts`."""

import numpy as np
from ml_dtypes import bfloat16

from kt_service.checkpoint.adapter.adapter import Adapter, ExpertPairs, Pair, expert_targets
from kt_service.checkpoint.adapter.random_adapter import GAIN
from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.random_weights import weight_deviation


class ExpertAdapter(Adapter):
    """Its values are exact in BF16, and the same in every layer and expert. Packed, each has its own copy."""

    def __init__(self, config: ModelConfig, rank: int, seed: int) -> None:
        super().__init__({}, rank)
        rng = np.random.default_rng(seed)

        def factor(rows: int, depth: int) -> np.ndarray:
            return rng.standard_normal((rows, depth), np.float32).astype(bfloat16).astype(np.float32)

        scale = GAIN * weight_deviation(config) / rank**0.5
        self._experts = config.num_experts
        self.pairs = {
            part: Pair(factor(rank, depth), factor(rows, rank), scale)
            for part, (rows, depth) in expert_targets(config).items()
        }

    def read_dense(self, name: str) -> Pair:
        raise KeyError(name)

    def read_experts(self, moe_index: int) -> dict[str, ExpertPairs]:
        stack = (self._experts, 1, 1)
        return {
            part: ExpertPairs(np.tile(a, stack), np.tile(b, stack), np.full(self._experts, scale, np.float32))
            for part, (a, b, scale) in self.pairs.items()
        }
