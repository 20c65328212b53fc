"""A gated MLP: a dense layer's, or a shared expert."""

import torch
from torch import Tensor

from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.layers.loader import Loader

MLP_ROWS = 2048  # at a time, since a long prefill's gate and up would take gigabytes


class Mlp:
    def __init__(self, load: Loader, name: str) -> None:
        gate, up, down = (f"{name}.{part}" for part in load.family.mlp_parts)
        self._kernels, self._config = load.kernels, load.config
        self._gate_up = load.linear(gate, up)
        self._down = load.linear(down)

    def __call__(self, x: Tensor, slots: LoRASlots | None) -> Tensor:
        """BF16 [tokens, hidden] to FP32 [tokens, hidden]."""
        if len(x) > MLP_ROWS:
            blocks = [slice(first, first + MLP_ROWS) for first in range(0, len(x), MLP_ROWS)]
            return torch.cat([self(x[rows], slots and slots[rows]) for rows in blocks])
        config = self._config
        return self._down(
            self._kernels.activate(self._gate_up(x, slots), config.activation, config.activation_limit), slots
        )
