"""The gated residual: a block reads a gated mean of several streams, and its output joins each with its own weight.

A token's residual holds the streams end to end, and then the weights for the output of the block that is running. That
output is added when the streams are next normalised, which saves a pass over them.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from kt_service.runner.kernels.hyper_connections import TAIL
from kt_service.runner.kernels.torch_backend import rms_norm


def new_residual(embeddings: Tensor, streams: int) -> Tensor:
    return torch.cat([embeddings] * streams + [embeddings.new_zeros(len(embeddings), TAIL)], 1)


def norm_streams(residual: Tensor, delta: Tensor | None, norm: Tensor, eps: float) -> Tensor:
    """Adds the last block's output in place, and gives each stream's RMS norm as BF16 [tokens, streams * hidden].

    `norm` is [streams, hidden]. All arguments are FP32.
    """
    streams = residual[:, :-TAIL].unflatten(1, norm.shape)
    if delta is not None:
        streams.addcmul_(residual[:, -TAIL:][:, : len(norm), None], delta[:, None])
    return rms_norm(streams, norm, eps).flatten(1).bfloat16()


def activate_gates(projected: Tensor, residual: Tensor, rank: int, streams: int) -> Tensor:
    """Gives the input of the gate's second product, in BF16, from the first `rank` columns of its first.

    Any further columns, one for each stream, become the residual's weights for this block's output.
    """
    low, injection = (projected / streams).tensor_split([rank], 1)
    residual[:, -TAIL:][:, : injection.shape[1]] = 2 * injection.sigmoid()
    return silu(low).bfloat16()


def gated_mean(normed: Tensor, gates: Tensor, streams: int) -> Tensor:
    """The mean over the streams of sigmoid(gates) * normed, as BF16 [tokens, hidden]. It may change `gates`."""
    return gates.sigmoid_().mul_(normed).unflatten(1, (streams, -1)).mean(1).bfloat16()
