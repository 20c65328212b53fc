"""A weight matrix, in whatever form the kernels keep it, with its adapters' pairs beside it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kt_service.runner.kernels.lora import LoRASite, LoRASlots
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.batch import ForwardBatch


@dataclass(frozen=True)
class Linear:
    kernels: TorchBackend
    matrix: Any
    site: LoRASite
    bias: Tensor | None = None

    def __call__(self, x: Tensor, slots: LoRASlots | None) -> Tensor:
        """BF16 [tokens, in] to FP32 [tokens, out]."""
        if slots is None:
            out = self.kernels.linear(x, self.matrix)
        else:
            with slots.stream.fork():
                low = self.site.shrink(x, slots)
            out = self.kernels.linear(x, self.matrix)
            slots.stream.join()
            self.site.expand(low, out, slots)
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class Embedding:
    kernels: TorchBackend
    table: Any
    site: LoRASite

    def __call__(self, step: ForwardBatch) -> Tensor:
        """FP32 [tokens, hidden]."""
        return step.with_embeds(self.look_up(step.token_ids, step.lora_slots))

    def look_up(self, ids: Tensor, slots: LoRASlots | None) -> Tensor:
        rows = self.kernels.embed(ids, self.table)
        if slots:
            self.site.add_looked_up(ids, rows, slots)
        return rows
