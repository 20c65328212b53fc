"""The decoder that most families share: a norm before each mixer, and one before each MLP or MoE block."""

from torch import Tensor

from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.layers.attention import Attention
from kt_service.runner.layers.basic import AddNorm
from kt_service.runner.layers.batch import DraftHead, Experts, ForwardBatch, Layer, Mixer, materialized
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.moe import Mlp, Moe
from kt_service.runner.models.draft_head import Lent, MtpHead


class DecoderLayer:
    def __init__(self, load: Loader, number: int, mixer: Mixer) -> None:
        name, (mixer_norm, mlp_norm, *_) = load.family.layer(number), load.family.layer_norms
        self._mixer_norm = load.add_norm(f"{name}.{mixer_norm}")
        self.mixer, self._ranks = mixer, load.group
        self._mlp_norm = load.add_norm(f"{name}.{mlp_norm}")
        self._mlp = Moe(load, number) if number in load.config.moe_layers else Mlp(load, f"{name}.mlp")

    def mix(self, residual: Tensor, delta: Tensor | None, batch: ForwardBatch) -> Tensor:
        return self._ranks.sum(self.mixer(self._mixer_norm(residual, delta), batch))

    def feed(self, residual: Tensor, delta: Tensor, batch: ForwardBatch) -> Tensor:
        x = self._mlp_norm(residual, delta)
        return self._ranks.sum(self._mlp(x, batch) if isinstance(self._mlp, Moe) else self._mlp(x, batch.lora_slots))


class Decoder:
    takes_embeds = True

    def __init__(self, load: Loader) -> None:
        config, family = load.config, load.family
        # The largest matrices come first: each exists twice for a moment, best while the sidecar is still small.
        self._embedding, self._head = load.embedding_and_head()
        self._embedding_scale = config.embedding_scale
        self._head_norm = load.add_norm(family.head_norm, config.logit_scale)  # saves a pass over the logits
        self.layers = [self.load_layer(load, number) for number in range(config.num_layers)]

    def embed(self, batch: ForwardBatch) -> Tensor:
        rows = self._embedding(batch)
        return rows if self._embedding_scale == 1 else rows.mul_(self._embedding_scale)

    def head(self, residual: Tensor, delta: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        return self._head(self._head_norm(residual, delta), lora_slots)

    def load_layer(self, load: Loader, number: int) -> Layer:
        return DecoderLayer(load, number, Attention(load, number))

    def load_head(self, load: Loader, experts: Experts) -> DraftHead:
        return DecoderHead(load, Lent(self.load_layer(load, 0), self._embedding, self._head), experts, self._head_norm)


class DecoderHead(MtpHead):
    """It reads what the output head reads: the model's state after its last norm, and then its own after its own."""

    def __init__(self, load: Loader, lent: Lent, experts: Experts, models_norm: AddNorm) -> None:
        super().__init__(load, lent, experts)
        self._models_norm, self._own_norm = models_norm, load.add_norm(load.family.head_norm)
        self._state_norm = load.add_norm(self._names.state_norm)

    def state_of(self, residual: Tensor, delta: Tensor) -> Tensor:
        return self._state(materialized(self._models_norm(residual, delta)))

    def head(self, residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        x = materialized(self._own_norm(residual, delta))
        return self._state(x), self._logits(x)

    def _state(self, x: Tensor) -> Tensor:
        return materialized(self._state_norm(x.float(), None))
