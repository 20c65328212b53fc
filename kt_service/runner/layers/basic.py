"""The layers that every model has, and that the loader builds: projections, norms, the embedding and the head."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.lora import LoRASite, LoRASlots
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.batch import ForwardBatch


@dataclass(frozen=True)
class Linear:
    """A weight matrix, in whatever form the backend keeps it, with its adapters' pairs beside it."""

    kernels: TorchBackend
    matrix: Any
    site: LoRASite
    bias: Tensor | None = None

    def __call__(self, x: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        """BF16 [tokens, in] to FP32 [tokens, out]."""
        if lora_slots is None:
            out = self.kernels.linear(x, self.matrix)
        else:
            with lora_slots.stream.fork():
                low = self.site.shrink(x, lora_slots)
            out = self.kernels.linear(x, self.matrix)
            lora_slots.stream.join()
            self.site.expand(low, out, lora_slots)
        return out if self.bias is None else out.add_(self.bias)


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

    def __call__(self, residual: Tensor, delta: Tensor | None) -> Tensor:
        """Adds the last block's output to the residual in place, and returns the next block's BF16 input."""
        return self.kernels.add_norm(residual, delta, self.delta_scale, self.weight, self.eps)


class AddCentredNorm(AddNorm):
    """LayerNorm without a bias. Only such norms read the residual, so it can lose its mean for good."""

    def __call__(self, residual: Tensor, delta: Tensor | None) -> Tensor:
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

    def __call__(self, x: Tensor, lora_slots: LoRASlots | None) -> Tensor:
        """The logits of the whole vocabulary."""
        logits = self.own(x, lora_slots)
        shares = self.group.stack(pad(logits, (0, self.share - logits.shape[1])))
        return shares.transpose(0, 1).flatten(1)[:, : self.vocabulary].contiguous()
