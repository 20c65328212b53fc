"""Routing with a scale for each expert, on the engine's kernels."""

from torch import Tensor

from kt_service.checkpoint.config import Routing
from kt_service.runner.kernels.cpu.backend import CpuBackend


def scaled_route(kernels: CpuBackend, logits: Tensor, top_k: int, scales: Tensor) -> tuple[Tensor, Tensor]:
    ids, weights = kernels.route(logits, top_k, Routing(), None)
    return ids, weights.mul_(scales[ids])
