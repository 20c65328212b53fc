"""The MLP and the MoE block. Routing and the shared expert happen here, and the routed experts elsewhere."""

import torch
from torch import Tensor

from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.loader import Loader

MLP_TOKENS = 2048  # at a time, since a long prefill's gate and up would take gigabytes


class Mlp:
    """A gated MLP, which is a dense layer's or a shared expert."""

    def __init__(self, load: Loader, name: str) -> None:
        gate, up, down = (f"{name}.{part}" for part in load.family.mlp_parts)
        self._kernels, self._config = load.kernels, load.config
        self._gate_up = load.linear(gate, up)
        self._down = load.linear(down)

    def __call__(self, x: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        """BF16 [tokens, hidden] to FP32 [tokens, hidden]."""
        if len(x) > MLP_TOKENS:
            blocks = [slice(first, first + MLP_TOKENS) for first in range(0, len(x), MLP_TOKENS)]
            return torch.cat([self(x[tokens], lora_slots and lora_slots[tokens]) for tokens in blocks])
        config = self._config
        return self._down(
            self._kernels.activate(self._gate_up(x, lora_slots), config.activation, config.activation_limit), lora_slots
        )


class Moe:
    def __init__(self, load: Loader, layer: int) -> None:
        self._kernels, self._config, family = load.kernels, load.config, load.family
        name = family.layer(layer)
        self._moe_index = self._config.moe_layers.index(layer)
        self._router = load.linear(f"{name}.{family.router}", bias=self._config.router_bias)
        choice_bias = family.choice_bias_tensor(layer)
        self._choice_bias = load.tensor(choice_bias) if choice_bias else None
        self._shared = Mlp(load, f"{name}.{family.shared_expert}") if self._config.shared_width else None
        self._shared_gate = load.linear(f"{name}.{family.shared_gate}") if family.shared_gate else None

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """BF16 [tokens, hidden] to FP32 [tokens, hidden], which is valid until the next MoE block runs."""
        ids, weights = self._route(self._router(x, batch.lora_slots), batch)
        self._kernels.rest()
        batch.experts.submit(self._moe_index, x, ids, weights)
        if self._shared is None:
            return batch.experts.wait()
        if x.is_cuda:  # while the sidecar works
            shared = self._run_shared(self._shared, x, batch)
            return shared.add_(batch.experts.wait())
        return batch.experts.wait().add_(self._run_shared(self._shared, x, batch))  # after it, on the same cores

    def _route(self, logits: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        return self._kernels.route(logits, self._config.top_k, self._config.routing, self._choice_bias)

    def _run_shared(self, shared: Mlp, x: Tensor, batch: ForwardBatch) -> Tensor:
        out = shared(x, batch.lora_slots)
        return out.mul_(self._shared_gate(x, batch.lora_slots).sigmoid_()) if self._shared_gate else out
