"""Hyper-connections: each block reads and writes several residual streams, with weights that depend on the token.

A token's residual holds the streams end to end, and then the weights that will make the next ones: a row for each
stream, and one for the running block's output. Applying both at once saves a pass over the streams.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_service.checkpoint.families.deepseek_v4 import HC_MULT
from kt_service.runner.kernels.torch_backend import rms_norm

TAIL = 32  # the columns after the streams: more than the weights need, so that rows stay aligned


@dataclass(frozen=True)
class HyperConnection:
    """One block's FP32 parameters. Its mixes weigh the streams in its input, in its output, and among themselves."""

    projection: Tensor  # [mixes, HC_MULT * hidden]
    scales: Tensor  # [mixes]
    biases: Tensor  # [mixes]
    norm: Tensor  # [hidden]
    norm_eps: float
    rounds: int  # of Sinkhorn's iteration, which makes the matrix's rows and columns sum to 1
    eps: float


def expand_residual(embeddings: Tensor) -> Tensor:
    return pad(embeddings.repeat(1, HC_MULT), (0, TAIL))


def hyper_connect(residual: Tensor, delta: Tensor | None, mix: HyperConnection) -> Tensor:
    """Mixes the streams and adds the last block's output, in place. Returns the next block's BF16 input."""
    flat, weights = residual[:, :-TAIL], residual[:, -TAIL:].unflatten(1, (-1, HC_MULT))
    streams, matrix, out_weights = flat.unflatten(1, (HC_MULT, -1)), weights[:, :HC_MULT], weights[:, HC_MULT]
    if delta is not None:
        for some_streams, their_matrices in zip(streams.split(1024), matrix.split(1024), strict=True):
            some_streams.copy_(their_matrices.mT @ some_streams)  # in parts, which bounds the copy
        streams.addcmul_(out_weights[:, :, None], delta[:, None])
    mean_square = torch.linalg.vector_norm(flat, dim=1, keepdim=True).square() / flat.shape[1]
    mixes = flat @ mix.projection.T * (mean_square + mix.norm_eps).rsqrt() * mix.scales + mix.biases
    into, out_of, among = mixes.split((HC_MULT, HC_MULT, HC_MULT * HC_MULT), 1)
    x = rms_norm(((into.sigmoid() + mix.eps)[:, None] @ streams)[:, 0], mix.norm, mix.norm_eps).bfloat16()

    matrix.copy_(among.unflatten(1, (HC_MULT, HC_MULT)).softmax(2) + mix.eps)
    for summed in [1] + [2, 1] * (mix.rounds - 1):
        matrix /= matrix.sum(summed, keepdim=True).add_(mix.eps)
    out_weights.copy_(2 * out_of.sigmoid())
    return x
