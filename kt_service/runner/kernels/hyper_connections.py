"""A residual of several streams, which each block reads and writes through weights that depend on the row.

A row of it holds the streams end to end, and then each stream's weight for the output of the block that is running.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_service.checkpoint.families.deepseek_v4 import STREAMS
from kt_service.runner.kernels.torch_backend import rms_norm

TAIL = 16  # the columns after the streams: more than the weights need, so that rows stay aligned


@dataclass(frozen=True)
class StreamMix:
    """All are FP32. The mixes are the streams' weights in the input, those of the output, and a [from, to] matrix."""

    projection: Tensor  # [mixes, STREAMS * hidden]
    scales: Tensor  # [mixes]
    biases: Tensor  # [mixes]
    norm: Tensor  # [hidden]
    norm_eps: float
    rounds: int  # of Sinkhorn's iteration, which makes the matrix's rows and columns sum to 1
    eps: float


def start_streams(embeddings: Tensor) -> Tensor:
    return pad(embeddings.repeat(1, STREAMS), (0, TAIL))


def mix_streams(residual: Tensor, delta: Tensor | None, mix: StreamMix) -> Tensor:
    """Adds the last block's output to the streams and mixes them, in place. Returns the next block's BF16 input."""
    flat, out_weights = residual[:, :-TAIL], residual[:, -TAIL:][:, :STREAMS]
    streams = flat.unflatten(1, (STREAMS, -1))
    if delta is not None:
        streams.addcmul_(out_weights[:, :, None], delta[:, None])
    mean_square = torch.linalg.vector_norm(flat, dim=1, keepdim=True).square() / flat.shape[1]
    mixes = flat @ mix.projection.T * (mean_square + mix.norm_eps).rsqrt() * mix.scales + mix.biases
    into, out_of, among = mixes.split((STREAMS, STREAMS, STREAMS * STREAMS), 1)
    x = rms_norm(((into.sigmoid() + mix.eps)[:, None] @ streams)[:, 0], mix.norm, mix.norm_eps).bfloat16()

    matrix = among.unflatten(1, (STREAMS, STREAMS)).softmax(2) + mix.eps
    for summed in [1] + [2, 1] * (mix.rounds - 1):
        matrix /= matrix.sum(summed, keepdim=True).add_(mix.eps)
    for stream_rows, matrix_rows in zip(streams.split(1024), matrix.split(1024), strict=True):  # bounds the copy
        stream_rows.copy_(matrix_rows.mT @ stream_rows)
    out_weights.copy_(2 * out_of.sigmoid())
    return x
