"""What the families' heads for multi-token prediction (MTP) share: the way into their layer, and the way out.

A state is BF16, and has passed the head's norm for it.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_service.checkpoint.families.family import HeadNames
from kt_service.runner.kernels.hyper_connections import TAIL
from kt_service.runner.layers.basic import Embedding, Linear, SharedEmbedding, SharedHead
from kt_service.runner.layers.batch import Experts, ForwardBatch, Layer, materialized
from kt_service.runner.layers.loader import Loader


class Lent(NamedTuple):
    """What a head has from its model."""

    layer: Layer  # built as the model's are, from the head's weights
    embedding: Embedding | SharedEmbedding
    output: Linear | SharedHead  # a Linear, since only a lone rank loads a head


class MtpHead(ABC):
    def __init__(self, load: Loader, lent: Lent, experts: Experts) -> None:
        self._names = names = cast(HeadNames, load.family.mtp)
        self.layer, self._embedding, self.experts = lent.layer, lent.embedding, experts
        self._kernels, ranges = load.kernels, load.family.draft_tokens()
        self._outputs = [load.kernels.view_rows(cast(Linear, lent.output).matrix, rows) for rows in ranges]
        self.tokens = torch.cat([torch.arange(it.start, it.stop) for it in ranges]).to(load.kernels.device, torch.int32)
        self._embedding_norm = load.add_norm(names.embedding_norm)
        self._projections = [load.linear(name) for name in names.projections]

    @abstractmethod
    def state_of(self, residual: Tensor, delta: Tensor) -> Tensor: ...

    @abstractmethod
    def head(self, residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]: ...

    def embed(self, state: Tensor, batch: ForwardBatch) -> Tensor:
        """Projects the embedding together with each of the state's streams. Most families have only one."""
        embedded = materialized(self._embedding_norm(self._embedding(batch), None))
        streams = state.unflatten(1, (-1, embedded.shape[1]))
        if len(self._projections) == 1:
            both = torch.cat((embedded[:, None].expand_as(streams), streams), 2)
            projected = self._projections[0](both.flatten(0, 1), None).view(streams.shape)
        else:
            of_embedding, of_stream = self._projections
            projected = of_stream(streams.flatten(0, 1), None).view(streams.shape)
            projected.add_(of_embedding(embedded, None)[:, None])
        return projected.squeeze(1) if streams.shape[1] == 1 else pad(projected.flatten(1), (0, TAIL))

    def _logits(self, x: Tensor) -> Tensor:
        parts = [self._kernels.linear(x, rows) for rows in self._outputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
