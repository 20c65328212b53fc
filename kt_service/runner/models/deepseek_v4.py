"""DeepSeek-V4: hyper-connections join the blocks, and the first layers route by token id."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_service.checkpoint.families import deepseek_v4 as names
from kt_service.checkpoint.families.deepseek_v4 import HC_MULT, MIXES, DeepseekV4Config
from kt_service.common.errors import StartError
from kt_service.runner.kernels.gated_residual import norm_streams
from kt_service.runner.kernels.hyper_connections import HyperConnection, expand_residual, hyper_connect
from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.kernels.torch_backend import expert_scores, routing_weights
from kt_service.runner.layers.batch import DraftHead, Experts, ForwardBatch
from kt_service.runner.layers.compressed_attention import CompressedAttention
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.moe import Moe
from kt_service.runner.models.draft_head import Lent, MtpHead

Connection = Callable[[Tensor, Tensor | None], Tensor]


class HashMoe(Moe):
    """A table gives each token's experts, and the router only weighs them."""

    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer)
        name = f"{load.family.layer(layer)}.{names.DeepseekV4.hash_table}"
        self._table = load.tensor(name).int()
        if self._table.min() < 0 or self._table.max() >= load.config.num_experts:
            raise StartError(f"{name} names experts beyond the model's {load.config.num_experts}; download it again")

    def _route(self, logits: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        ids, routing = self._table.index_select(0, batch.token_ids), self._config.routing
        return ids, routing_weights(expert_scores(logits, routing), ids, routing)


class HyperConnectedLayer:
    def __init__(self, load: Loader, number: int) -> None:
        family = cast(names.DeepseekV4, load.family)
        self._into_mixer, self._into_moe = (
            _load_hyper_connection(load, f"{family.layer(number)}.{mix}", f"{family.layer(number)}.{norm}")
            for mix, norm in zip(family.layer_mixes, family.layer_norms, strict=True)
        )
        self.mixer, self._ranks = CompressedAttention(load, number), load.group
        self._moe = (HashMoe if number in family.config.hash_layers else Moe)(load, number)

    def mix(self, residual: Tensor, delta: Tensor | None, batch: ForwardBatch) -> Tensor:
        return self._ranks.sum(self.mixer(self._into_mixer(residual, delta), batch))

    def feed(self, residual: Tensor, delta: Tensor, batch: ForwardBatch) -> Tensor:
        return self._ranks.sum(self._moe(self._into_moe(residual, delta), batch))


class DeepseekV4:
    def __init__(self, load: Loader) -> None:
        family = cast(names.DeepseekV4, load.family)
        self._embedding, self._head = load.embedding_and_head()
        self._into_head = _load_hyper_connection(load, family.head_mix, family.head_norm)
        self.layers = [self.load_layer(load, number) for number in range(load.config.num_layers)]
        self.takes_embeds = not family.config.hash_layers

    def embed(self, batch: ForwardBatch) -> Tensor:
        return expand_residual(self._embedding(batch))

    def head(self, residual: Tensor, delta: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        return self._head(self._into_head(residual, delta), lora_slots)

    def load_layer(self, load: Loader, number: int) -> HyperConnectedLayer:
        return HyperConnectedLayer(load, number)

    def load_head(self, load: Loader, experts: Experts) -> DraftHead:
        return DeepseekV4Head(load, Lent(self.load_layer(load, 0), self._embedding, self._head), experts)


class DeepseekV4Head(MtpHead):
    """It reads all the streams, before they are mixed into one. They have the same norm."""

    def __init__(self, load: Loader, lent: Lent, experts: Experts) -> None:
        super().__init__(load, lent, experts)
        family = cast(names.DeepseekV4, load.family)
        self._into_head = _load_hyper_connection(load, family.head_mix, family.head_norm)
        norm = load.norm_weight(self._names.state_norm).repeat(HC_MULT, 1)
        self._norm_streams = partial(load.kernels.operation(norm_streams), norm=norm, eps=load.config.norm_eps)

    def state_of(self, residual: Tensor, delta: Tensor) -> Tensor:
        self._into_head(residual, delta)  # only to finish the streams, which any connection does alike
        return self._norm_streams(residual, None)

    def head(self, residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(self._into_head(residual, delta))
        return self._norm_streams(residual, None), logits


def _load_hyper_connection(load: Loader, name: str, norm: str) -> Connection:
    """The head has only the mixes of its input. Zeros stand in for the others, whose results nothing reads."""
    config = cast(DeepseekV4Config, load.config)
    projection, biases, scales = (load.tensor(f"{name}_{part}") for part in ("fn", "base", "scale"))
    scales = torch.cat([s.expand(n) for s, n in zip(scales, (HC_MULT, HC_MULT, HC_MULT * HC_MULT), strict=False)])
    lacking = MIXES - len(biases)
    mix = HyperConnection(
        projection=pad(projection, (0, 0, 0, lacking)),
        scales=pad(scales, (0, lacking)),
        biases=pad(biases, (0, lacking)),
        norm=load.norm_weight(norm),
        norm_eps=config.norm_eps,
        rounds=config.sinkhorn_rounds,
        eps=config.hc_eps,
    )
    return partial(load.kernels.operation(hyper_connect), mix=mix)
