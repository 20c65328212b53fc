"""The MLP and the MoE block. Routing and the shared expert happen here, and the routed experts elsewhere."""

import torch
from torch import Tensor

from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.loader import Loader

MLP_ROWS = 2048  # at a time, since a long prefill's gate and up would take gigabytes


class Mlp:
    """A gated MLP, which is a dense layer's or a shared expert."""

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

    def __call__(self, x: Tensor, step: ForwardBatch) -> Tensor:
        """BF16 [tokens, hidden] to FP32 [tokens, hidden], which is valid until the next MoE block runs."""
        ids, weights = self._route(self._router(x, step.lora_slots), step)
        self._kernels.rest()
        step.experts.submit(self._moe_index, x, ids, weights)
        if self._shared is None:
            return step.experts.wait()
        if x.is_cuda:  # while the sidecar works
            shared = self._run_shared(self._shared, x, step)
            return shared.add_(step.experts.wait())
        return step.experts.wait().add_(self._run_shared(self._shared, x, step))  # after it, on the same cores

    def _route(self, logits: Tensor, step: ForwardBatch) -> tuple[Tensor, Tensor]:
        return self._kernels.route(logits, self._config.top_k, self._config.routing, self._choice_bias)

    def _run_shared(self, shared: Mlp, x: Tensor, step: ForwardBatch) -> Tensor:
        out = shared(x, step.lora_slots)
        return out.mul_(self._shared_gate(x, step.lora_slots).sigmoid_()) if self._shared_gate else out
