"""Draws tokens from logits, and scores them, in torch. A row's token depends on no other row.

A draw is a race: the largest weight over exponential noise wins. Unlike a draw from the cumulative distribution, it
almost never changes with the logits' rounding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

LIKELY_NUCLEUS = 256  # on the CPU, top-p sorts the vocabulary only if this many tokens fall short


class Draw(NamedTuple):
    """How one row's token is chosen. Top-p follows top-k, and tokens that tie with the last one to pass do too."""

    temperature: float  # a normal FP32 number, or 0 for the likeliest token
    top_k: int  # at most the vocabulary
    top_p: float
    min_p: float
    seed: int  # of 63 bits


def draw_tokens(logits: Tensor, draws: list[Draw]) -> Tensor:
    """An int64 token for each row of FP32 [rows, vocabulary]. Even a row of NaNs gets one in the vocabulary."""
    tokens = _argmax(logits)
    for row, draw in enumerate(draws):
        if draw.temperature:
            tokens[row] = _race(logits[row] - logits[row].amax(), draw)
    return tokens


def logprobs_of(logits: Tensor, ids: Tensor) -> Tensor:
    """The log-probabilities of each row's int64 ids [rows, count]. They are NaN if the row holds NaN or +inf."""
    return logits.log_softmax(-1).gather(1, ids)


def _argmax(values: Tensor) -> Tensor:
    """On the CPU, numpy's is 15 times as fast."""
    return torch.as_tensor(values.numpy().argmax(-1)) if values.is_cpu else values.argmax(-1)


def _race(logits: Tensor, draw: Draw) -> Tensor:
    """The largest logit is 0, so nothing overflows, and the likeliest token weighs 1."""
    weights = (logits / draw.temperature).exp_()
    if draw.top_k < len(logits) or draw.top_p < 1:
        weights *= logits >= _floor(logits, weights, draw)
    if draw.min_p:
        weights.masked_fill_(weights < draw.min_p, 0)
    noise = torch.empty_like(weights).uniform_(generator=torch.Generator(weights.device).manual_seed(draw.seed))
    # Several times faster on the CPU than `exponential_`. The clamp keeps the noise finite and above 0.
    return _argmax(weights.div_(noise.clamp_(2**-25, 1 - 2**-24).neg_().log1p_().neg_()))


def _floor(logits: Tensor, weights: Tensor, draw: Draw) -> Tensor:
    """The least logit that passes top-k and then top-p."""
    tries_fewer = logits.is_cpu and LIKELY_NUCLEUS < draw.top_k == len(logits)
    for candidates in (LIKELY_NUCLEUS, draw.top_k) if tries_fewer else (draw.top_k,):
        ranked, ids = logits.topk(candidates)
        cumulative = weights[ids].cumsum(0, dtype=torch.float64)
        mass = cumulative[-1] if candidates == draw.top_k else weights.sum(dtype=torch.float64)
        last = (cumulative < draw.top_p * mass).sum(0, keepdim=True)
        if candidates == draw.top_k or last < candidates:
            break
    return ranked[last.clamp_(max=candidates - 1)]
