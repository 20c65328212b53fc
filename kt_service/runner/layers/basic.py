"""The layers that every model has, and that the loader builds: projections, norms, the embedding and the head."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.lora import LoRASite, LoRASlots
from kt_service.runner.kernels.torch_backend import ResidualNorm, TorchBackend
from kt_service.runner.layers.batch import BlockInput, ForwardBatch, PendingNorm, materialized


@dataclass(frozen=True)
class Linear:
    """A weight matrix, in whatever form the backend keeps it, with its adapters' pairs beside it."""

    kernels: TorchBackend
    matrix: Any
    site: LoRASite
    bias: Tensor | None = None
    margins: tuple[int, int] = (0, 0)  # columns on either side that are another rank's

    def __call__(self, x: BlockInput, lora_slots: LoRASlots | None) -> Tensor:
        """BF16 [tokens, in] to FP32 [tokens, out]."""
        if lora_slots is not None:
            return self._adapted(materialized(x), lora_slots)
        if isinstance(x, PendingNorm) and x.result is None:
            x.result, out = self.kernels.norm_linear(x.norm, self.matrix, self.bias)
            return out
        return self._product(materialized(x))

    def activated(self, x: Tensor, lora_slots: LoRASlots | None, activation: str, limit: float) -> Tensor:
        """The activation of a matrix of gate and then up, as BF16 [tokens, out / 2]."""
        if lora_slots is None and self.bias is None:
            return self.kernels.gated_linear(x, self.matrix, activation, limit)
        return self.kernels.activate(self(x, lora_slots), activation, limit)

    def _product(self, x: Tensor) -> Tensor:
        return self.kernels.linear(pad(x, self.margins) if any(self.margins) else x, self.matrix, self.bias)

    def _adapted(self, x: Tensor, lora_slots: LoRASlots) -> Tensor:
        with lora_slots.stream.fork():
            low = self.site.shrink(x, lora_slots)
        out = self._product(x)
        lora_slots.stream.join()
        self.site.expand(low, out, lora_slots)
        return out


@dataclass(frozen=True)
class Embedding:
    kernels: TorchBackend
    table: Any
    site: LoRASite

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Returns FP32 [tokens, hidden]."""
        return batch.with_embeds(self.look_up(batch.token_ids, batch.lora_slots))

    def look_up(self, ids: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        rows = self.kernels.embed(ids, self.table)
        if lora_slots:
            self.site.add_looked_up(ids, rows, lora_slots)
        return rows


@dataclass(frozen=True)
class AddNorm:
    """The join between two blocks: the residual add and the RMS norm, as one operation."""

    kernels: TorchBackend
    weight: Tensor
    delta_scale: float
    eps: float

    def __call__(self, residual: Tensor, delta: Tensor | None) -> PendingNorm:
        """Gives the next block's input. When that is first read, the last block's output joins the residual."""
        return PendingNorm(self.kernels, ResidualNorm(residual, delta, self.delta_scale, self.weight, self.eps))


class AddCentredNorm(AddNorm):
    """LayerNorm without a bias. Only such norms read the residual, so it can lose its mean for good."""

    def __call__(self, residual: Tensor, delta: Tensor | None) -> PendingNorm:
        if delta is not None:
            residual.add_(delta, alpha=self.delta_scale)
        return super().__call__(residual.sub_(residual.mean(-1, keepdim=True)), None)


@dataclass(frozen=True)
class SharedEmbedding:
    """The embedding of a rank that holds a share of the vocabulary."""

    own: Embedding
    tokens: range  # that this rank holds
    group: Group

    def __call__(self, batch: ForwardBatch) -> Tensor:
        ids = batch.token_ids - self.tokens.start
        held = ids.clamp(0, len(self.tokens) - 1)
        rows = self.own.look_up(held, batch.lora_slots).masked_fill_((held != ids)[:, None], 0)
        return batch.with_embeds(self.group.sum(rows))


@dataclass(frozen=True)
class SharedHead:
    own: Linear
    share: int  # of the tokens, on each rank but perhaps the last
    vocabulary: int
    group: Group

    def __call__(self, x: BlockInput, lora_slots: LoRASlots | None) -> Tensor:
        """The logits of the whole vocabulary."""
        logits = self.own(x, lora_slots)
        shares = self.group.stack(pad(logits, (0, self.share - logits.shape[1])))
        return shares.transpose(0, 1).flatten(1)[:, : self.vocabulary].contiguous()
