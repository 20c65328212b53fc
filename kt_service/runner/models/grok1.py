"""Grok-1: each block's output has a norm of its own before it joins the residual."""

from torch import Tensor
from torch.nn.functional import rms_norm

from kt_service.runner.layers.attention import Attention
from kt_service.runner.layers.batch import ForwardBatch, Layer
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models.decoder import Decoder, DecoderLayer


class Grok1Layer(DecoderLayer):
    def __init__(self, load: Loader, number: int) -> None:
        super().__init__(load, number, Attention(load, number))
        self._after_mixer = load.norm_weight(f"{load.family.layer(number)}.post_attn_norm")
        self._after_mlp = load.norm_weight(f"{load.family.layer(number)}.post_moe_norm")
        self._eps = load.config.norm_eps

    def mix(self, residual: Tensor, delta: Tensor | None, batch: ForwardBatch) -> Tensor:
        return rms_norm(super().mix(residual, delta, batch), self._after_mixer.shape, self._after_mixer, self._eps)

    def feed(self, residual: Tensor, delta: Tensor, batch: ForwardBatch) -> Tensor:
        return rms_norm(super().feed(residual, delta, batch), self._after_mlp.shape, self._after_mlp, self._eps)


class Grok1Decoder(Decoder):
    def embed(self, batch: ForwardBatch) -> Tensor:
        """Unlike Granite, it takes given embeddings as scaled already."""
        return batch.with_embeds(super().embed(batch))

    def load_layer(self, load: Loader, number: int) -> Layer:
        return Grok1Layer(load, number)
