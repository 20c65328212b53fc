"""The MLP and the MoE block. Routing and the shared expert happen here, and the routed experts elsewhere."""

import torch
from torch import Tensor

from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.kernels.side_stream import IN_ORDER
from kt_service.runner.layers.batch import BlockInput, ForwardBatch, materialized
from kt_service.runner.layers.loader import Loader

MLP_TOKENS = 2048  # at a time, since a long prefill's gate and up would take gigabytes
MAX_FORKED_WEIGHTS = 1 << 22  # a larger shared expert would fill the GPU, and hold up the hand-off to the sidecar


class Mlp:
    """A gated MLP, which is a dense layer's or a shared expert."""

    def __init__(self, load: Loader, name: str) -> None:
        gate, up, down = (f"{name}.{part}" for part in load.family.mlp_parts)
        self._activation = load.config.activation, load.config.activation_limit
        self._gate_up = load.linear(gate, up)
        self._down = load.linear(down)

    def __call__(self, x: BlockInput, lora_slots: LoRASlots | None) -> Tensor:
        """BF16 [tokens, hidden] to FP32 [tokens, hidden]."""
        x = materialized(x)
        if len(x) > MLP_TOKENS:
            blocks = [slice(first, first + MLP_TOKENS) for first in range(0, len(x), MLP_TOKENS)]
            return torch.cat([self(x[tokens], lora_slots and lora_slots[tokens]) for tokens in blocks])
        return self._down(self._gate_up.activated(x, lora_slots, *self._activation), lora_slots)


class Moe:
    def __init__(self, load: Loader, layer: int) -> None:
        self._kernels, self._config, family = load.kernels, load.config, load.family
        name = family.layer(layer)
        self._moe_index = self._config.moe_layers.index(layer)
        self._has_shared_gate = family.shared_gate is not None  # whose one row then follows the router's
        gates = (f"{name}.{module}" for module in (family.router, family.shared_gate) if module)
        self.router = load.linear(*gates, bias=self._config.router_bias)
        choice_bias = family.choice_bias_tensor(layer)
        self._choice_bias = load.tensor(choice_bias) if choice_bias else None
        self._shared = Mlp(load, f"{name}.{family.shared_expert}") if self._config.shared_width else None
        self._forks = 3 * self._config.shared_width * self._config.hidden_size <= MAX_FORKED_WEIGHTS

    def __call__(self, x: BlockInput, batch: ForwardBatch) -> Tensor:
        """BF16 [tokens, hidden] to FP32 [tokens, hidden], which is valid until the next MoE block runs."""
        logits, gate = self.router(x, batch.lora_slots), None
        if self._has_shared_gate:
            logits, gate = logits[:, :-1], logits[:, -1:]
        x = materialized(x)
        if self._shared is None:
            self._submit(x, logits, batch)
            return self._wait(batch)
        shared, routed = self.branches(x, x, logits, batch)
        return self._kernels.add_shared(shared, gate, routed)

    def branches(self, for_shared: Tensor, x: Tensor, logits: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """The outputs of the shared expert and of the routed ones, each from an input of its own."""
        assert self._shared is not None
        if self._forks and batch.side_stream is not IN_ORDER:  # beside the routing and the routed experts
            with batch.side_stream.fork():
                shared = self._shared(for_shared, batch.lora_slots)
            self._submit(x, logits, batch)
            routed = batch.experts.wait()
            batch.side_stream.join()
        elif x.is_cuda:  # while the sidecar works
            self._submit(x, logits, batch)
            shared, routed = self._shared(for_shared, batch.lora_slots), batch.experts.wait()
        else:  # after it, on the same cores
            self._submit(x, logits, batch)
            routed, shared = self._wait(batch), self._shared(for_shared, batch.lora_slots)
        return shared, routed

    def _submit(self, x: Tensor, logits: Tensor, batch: ForwardBatch) -> None:
        ids, weights = self._route(logits, batch)
        self._kernels.rest()
        batch.experts.submit(self._moe_index, x, ids, weights)

    def _wait(self, batch: ForwardBatch) -> Tensor:
        routed = batch.experts.wait()
        self._kernels.wake()
        return routed

    def _route(self, logits: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        return self._kernels.route(logits, self._config.top_k, self._config.routing, self._choice_bias)
