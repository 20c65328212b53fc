"""The n-gram embedding's arithmetic: each stream takes the value as far as it matches its key, and convolves that."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from kt_service.runner.kernels.hyper_connections import TAIL
from kt_service.runner.kernels.rings import pass_through
from kt_service.runner.kernels.torch_backend import PagedBatch, rms_norm

MIN_SCORE = 1e-6  # under the gate's root


@dataclass(frozen=True)
class NGramWeights:
    key_norm: Tensor  # [streams, hidden]
    conv_norm: Tensor  # the same
    taps: Tensor  # [count, streams * hidden], the oldest token's first
    dilation: int
    eps: float

    @property
    def span(self) -> int:
        """The positions that the convolution covers, a token's own included."""
        return (len(self.taps) - 1) * self.dilation + 1


def row_bytes(width: int) -> int:
    """Bounds a token's arguments and temporaries in `add_ngrams`, for streams of that width together."""
    return 32 * width


def add_ngrams(
    residual: Tensor, queries: Tensor, projected: Tensor, weights: NGramWeights, batch: PagedBatch, recent: Tensor
) -> None:
    """Adds the embedding to the streams in place.

    `queries` are the streams' norms, in BF16. A row of `projected` holds each stream's key, and then the value.
    `recent`, [pages, span + max_drafts, streams * hidden], has the convolution's rings.
    """
    shape, streams = weights.key_norm.shape, residual[:, :-TAIL]
    keys, value = projected.tensor_split([-shape[1]], 1)
    keys = rms_norm(keys.unflatten(1, shape), weights.key_norm, weights.eps)
    scores = keys.mul_(queries.unflatten(1, shape)).sum(-1, keepdim=True) * shape[1] ** -0.5
    gated = (scores.abs().clamp_(min=MIN_SCORE).sqrt_() * scores.sign()).sigmoid_() * value[:, None]
    streams += gated.flatten(1)
    x = rms_norm(gated, weights.conv_norm, weights.eps).flatten(1)
    del keys, gated

    for page, (first, count, length) in zip(batch.page_table[:, 0].tolist(), batch.spans.tolist(), strict=True):
        own = slice(first, first + count)
        joined = pass_through(recent[page], x[own], length, weights.span - 1)
        sums = torch.zeros_like(x[own])
        for number, tap in enumerate(weights.taps):
            sums.addcmul_(joined[number * weights.dilation :][:count], tap)
        streams[own] += silu(sums, inplace=True)
