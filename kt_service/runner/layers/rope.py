"""Rotary position angles, computed for each batch's positions: a table for a whole context would be large."""

import math

import torch
from torch import Tensor

from kt_service.checkpoint.config import RopeConfig, Yarn


class Rope:
    def __init__(self, config: RopeConfig, device: torch.device) -> None:
        frequencies = 1 / config.theta ** (torch.arange(0, config.dims, 2, dtype=torch.float32) / config.dims)
        if config.yarn:
            frequencies = frequencies.lerp(frequencies / config.yarn.factor, _stretched_share(config, config.yarn))
        frequencies[len(frequencies) - config.still_pairs :] = 0
        self._frequencies = frequencies.to(device)
        self._magnitude = config.yarn.magnitude if config.yarn else 1.0

    def __call__(self, positions: Tensor) -> Tensor:
        """FP32 [tokens, dims]: cosines, then sines."""
        angles = positions[:, None] * self._frequencies
        cos_sin = torch.cat((angles.cos(), angles.sin()), 1)
        return cos_sin if self._magnitude == 1 else cos_sin.mul_(self._magnitude)


def _stretched_share(config: RopeConfig, yarn: Yarn) -> Tensor:
    """0 for the pairs that rotate often within the original context, 1 for those that hardly do, and a ramp between."""

    def pair_that_rotates(times: float) -> float:
        return config.dims * math.log(yarn.original_positions / (2 * math.pi * times)) / (2 * math.log(config.theta))

    first, last = pair_that_rotates(yarn.beta_fast), pair_that_rotates(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.dims - 1)
    return ((torch.arange(config.dims // 2, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)
