"""Gemma 4: a dense MLP beside the experts, a norm on each side of every block and branch, and capped logits."""

from typing import cast

import torch
from torch import Tensor

from kt_service.checkpoint.families import gemma4 as names
from kt_service.runner.kernels.block_norms import join_branches, norm_values, split_branches, with_keys_as_values
from kt_service.runner.kernels.logit_cap import cap_logits
from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.kernels.routing import scaled_route
from kt_service.runner.layers.attention import Attention
from kt_service.runner.layers.basic import Linear
from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.moe import Moe
from kt_service.runner.models.decoder import Decoder


class Gemma4Attention(Attention):
    """The values have a norm without weights. In some layers they are what k_proj gives."""

    def __init__(self, load: Loader, layer: int) -> None:
        self._has_v_proj = cast(names.Gemma4, load.family).value_part(layer) == "v_proj"
        super().__init__(load, layer)
        self._norm_values = load.kernels.operation(norm_values)
        self._with_keys_as_values = load.kernels.operation(with_keys_as_values)

    def _load_projections(self, load: Loader, name: str) -> tuple[Linear, Linear]:
        parts = "qkv" if self._has_v_proj else "qk"
        return load.linear(*(f"{name}.{part}_proj" for part in parts)), load.linear(f"{name}.o_proj")

    def _attend(self, qkv: Tensor, batch: ForwardBatch, gate: Tensor | None = None) -> Tensor:
        config = self._config
        if self._has_v_proj:
            self._norm_values(qkv[:, -config.num_kv_heads * config.head_dim :], config.head_dim, config.norm_eps)
        else:
            qkv = self._with_keys_as_values(qkv, config.num_kv_heads, config.head_dim, config.norm_eps)
        return super()._attend(qkv, batch, gate)


class ScaledMoe(Moe):
    """Each expert's weight is multiplied by a scale of its own."""

    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer)
        family, self._scaled_route = cast(names.Gemma4, load.family), load.kernels.operation(scaled_route)
        if layer in family.config.prescaled_layers:
            self._scales = torch.ones(family.config.num_experts, device=load.kernels.device)
        else:
            self._scales = load.tensor(f"{family.layer(layer)}.{family.expert_scales}")

    def _route(self, logits: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        return self._scaled_route(logits, self._config.top_k, self._scales)


class Gemma4Layer:
    def __init__(self, load: Loader, number: int) -> None:
        family, config = cast(names.Gemma4, load.family), load.config
        name, self._ranks, self._eps = family.layer(number), load.group, config.norm_eps
        self._mixer_norm = load.add_norm(f"{name}.{family.layer_norms[0]}")
        self.mixer, self._moe = Gemma4Attention(load, number), ScaledMoe(load, number)
        after_mixer, dense, routed, *after = (load.norm_weight(f"{name}.{norm}") for norm in family.layer_norms[1:])
        router = load.tensor(f"{name}.{family.router_scale}") * config.hidden_size**-0.5
        self._before, self._after = torch.stack((after_mixer, router, dense, routed)), torch.stack(after)
        self._scale = load.tensor(f"{name}.{family.layer_scale}")
        self._split, self._join = load.kernels.operation(split_branches), load.kernels.operation(join_branches)

    def mix(self, residual: Tensor, delta: Tensor | None, batch: ForwardBatch) -> Tensor:
        return self._ranks.sum(self.mixer(self._mixer_norm(residual, delta), batch))

    def feed(self, residual: Tensor, delta: Tensor, batch: ForwardBatch) -> Tensor:
        for_router, for_dense, for_routed = self._split(residual, delta, self._before, self._eps)
        logits = self._moe.router(for_router, batch.lora_slots)
        del for_router  # a long prefill's is large
        dense, routed = map(self._ranks.sum, self._moe.branches(for_dense, for_routed, logits, batch))
        return self._join(residual, dense, routed, self._after, self._scale, self._eps)


class Gemma4(Decoder):
    def __init__(self, load: Loader) -> None:
        super().__init__(load)
        self._cap, self._cap_logits = (
            cast(names.Gemma4Config, load.config).logit_cap,
            load.kernels.operation(cap_logits),
        )

    def embed(self, batch: ForwardBatch) -> Tensor:
        """It takes given embeddings as scaled already."""
        return batch.with_embeds(super().embed(batch))

    def head(self, residual: Tensor, delta: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        logits = super().head(residual, delta, lora_slots)
        return self._cap_logits(logits, self._cap) if self._cap else logits

    def load_layer(self, load: Loader, number: int) -> Gemma4Layer:
        return Gemma4Layer(load, number)
