"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's blocks on a gated residual, with sparse attention and an n-gram embedding."""

from typing import cast

from torch import Tensor

from kt_service.checkpoint.families import qwen4 as names
from kt_service.runner.kernels.gated_residual import new_residual, norm_streams
from kt_service.runner.kernels.hyper_connections import TAIL
from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.layers.batch import DraftHead, Experts, ForwardBatch, Mixer, materialized
from kt_service.runner.layers.delta_net import GatedDeltaNet
from kt_service.runner.layers.gated_residual import ResidualGate
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.moe import Moe
from kt_service.runner.layers.ngram_embedding import NGramEmbedding
from kt_service.runner.layers.sparse_attention import SparseAttention
from kt_service.runner.models.draft_head import Lent, MtpHead


class Qwen4Layer:
    mixer: Mixer

    def __init__(self, load: Loader, number: int) -> None:
        family, config = cast(names.Qwen4, load.family), cast(names.Qwen4Config, load.config)
        name, self._ranks = family.layer(number), load.group
        self._into_mixer, self._into_moe = (ResidualGate(load, f"{name}.{gate}") for gate in family.layer_gates)
        if number in config.recurrent_layers:
            self.mixer = GatedDeltaNet(load, f"{name}.{family.delta_net}", config.delta_net)
        else:
            self.mixer = SparseAttention(load, number, f"{name}.{family.indexer}", config.indexer)
        self._moe = Moe(load, number)
        has_ngrams = config.ngrams and number in config.ngrams.layers
        self._add_ngrams = NGramEmbedding(load, number, self.mixer) if has_ngrams else None

    def mix(self, residual: Tensor, delta: Tensor | None, batch: ForwardBatch) -> Tensor:
        if self._add_ngrams:
            self._add_ngrams(residual, delta, batch)
            delta = None
        return self._ranks.sum(self.mixer(self._into_mixer(residual, delta, batch.lora_slots), batch))

    def feed(self, residual: Tensor, delta: Tensor, batch: ForwardBatch) -> Tensor:
        return self._ranks.sum(self._moe(self._into_moe(residual, delta, batch.lora_slots), batch))


class Qwen4:
    def __init__(self, load: Loader) -> None:
        family = cast(names.Qwen4, load.family)
        self.takes_embeds = not family.config.ngrams
        self._embedding, self._head = load.embedding_and_head()
        self._into_head, self._streams = ResidualGate(load, family.head_gate, injects=False), family.config.streams
        self.layers = [self.load_layer(load, number) for number in range(load.config.num_layers)]

    def embed(self, batch: ForwardBatch) -> Tensor:
        return new_residual(self._embedding(batch), self._streams)

    def head(self, residual: Tensor, delta: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        return self._head(self._into_head(residual, delta, lora_slots), lora_slots)

    def load_layer(self, load: Loader, number: int) -> Qwen4Layer:
        return Qwen4Layer(load, number)

    def load_head(self, load: Loader, experts: Experts) -> DraftHead:
        return Qwen4Head(load, Lent(self.load_layer(load, 0), self._embedding, self._head), experts)


class Qwen4Head(MtpHead):
    """It reads all the streams, before the last gate."""

    def __init__(self, load: Loader, lent: Lent, experts: Experts) -> None:
        super().__init__(load, lent, experts)
        family = cast(names.Qwen4, load.family)
        self._into_head, self._streams = ResidualGate(load, family.head_gate, injects=False), family.config.streams
        self._norm, self._norm_streams = load.add_norm(self._names.state_norm), load.kernels.operation(norm_streams)
        # The norm takes one mean over all of them in vLLM's and SGLang's Flash-Next, and not in transformers' Qwen4.
        self._one_mean = family.config.model_type.startswith("qwen4_exp")

    def state_of(self, residual: Tensor, delta: Tensor | None) -> Tensor:
        each = self._norm_streams(residual, delta, self._norm.weight.view(self._streams, -1), self._norm.eps)
        return materialized(self._norm(residual[:, :-TAIL].contiguous(), None)) if self._one_mean else each

    def head(self, residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(self._into_head(residual, delta, None))
        return self.state_of(residual, None), logits
