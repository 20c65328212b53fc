"""The mixture-of-experts block: routing and the shared expert happen here, the routed experts elsewhere."""

from torch import Tensor

from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.mlp import Mlp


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
