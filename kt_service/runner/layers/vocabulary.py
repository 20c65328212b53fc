"""The embedding and the head of a rank that holds a share of the vocabulary."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.lora import LoRASlots
from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.linear import Embedding, Linear


@dataclass(frozen=True)
class SharedEmbedding:
    own: Embedding
    tokens: range  # that this rank holds
    group: Group

    def __call__(self, step: ForwardBatch) -> Tensor:
        ids = step.token_ids - self.tokens.start
        held = ids.clamp(0, len(self.tokens) - 1)
        rows = self.own.look_up(held, step.lora_slots).masked_fill_((held != ids)[:, None], 0)
        return step.with_embeds(self.group.sum(rows))


@dataclass(frozen=True)
class SharedHead:
    own: Linear
    share: int  # of the tokens, on each rank but perhaps the last
    vocabulary: int
    group: Group

    def __call__(self, x: Tensor, slots: LoRASlots | None) -> Tensor:
        """The logits of the whole vocabulary."""
        logits = self.own(x, slots)
        shares = self.group.stack(pad(logits, (0, self.share - logits.shape[1])))
        return shares.transpose(0, 1).flatten(1)[:, : self.vocabulary].contiguous()
