"""The gate through which a block reads a residual of several streams. It takes the place of the norm before a block."""

from typing import cast

import torch
from torch import Tensor

from kt_service.checkpoint.families.qwen4 import Qwen4Config
from kt_service.runner.kernels.gated_residual import activate_gates, gated_mean, norm_streams
from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.moe import MLP_TOKENS


class ResidualGate:
    def __init__(self, load: Loader, name: str, injects: bool = True) -> None:
        """The head's gate does not inject, since the head's output joins no stream."""
        config = cast(Qwen4Config, load.config)
        self._streams, self._rank, self._eps = config.streams, config.gate_rank, config.norm_eps
        self._norm = load.norm_weight(f"{name}.hc_norm").view(config.streams, -1)
        self._down = load.linear(f"{name}.input_mix_weight_down", *[f"{name}.block_inject_weight"] * injects)
        self._up = load.linear(f"{name}.input_mix_weight_up")
        self._norm_streams = load.kernels.operation(norm_streams)
        self._activate, self._mean = load.kernels.operation(activate_gates), load.kernels.operation(gated_mean)

    def __call__(self, residual: Tensor, delta: Tensor | None, lora_slots: LoRASlots | None) -> Tensor:
        """Adds the last block's output to the streams, and gives the next block's input."""
        if len(residual) > MLP_TOKENS:  # a long prefill's gates would take gigabytes
            parts = [slice(first, first + MLP_TOKENS) for first in range(0, len(residual), MLP_TOKENS)]
            deltas = [None if delta is None else delta[part] for part in parts]
            slots = [lora_slots and lora_slots[part] for part in parts]
            return torch.cat(list(map(self, residual.split(MLP_TOKENS), deltas, slots)))
        normed = self._norm_streams(residual, delta, self._norm, self._eps)
        low = self._activate(self._down(normed, lora_slots), residual, self._rank, self._streams)
        return self._mean(normed, self._up(low, lora_slots), self._streams)
