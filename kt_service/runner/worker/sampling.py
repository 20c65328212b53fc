"""Picks tokens from logits, on the logits' device. A row's token depends on no other row.

On a GPU it only queues work, so that the next step can be prepared meanwhile.
"""

import torch
from torch import Tensor

from kt_service.common.records import SamplingParams
from kt_service.runner.offload.stream import upload
from kt_service.runner.scheduler import Sequence

FP32 = torch.finfo(torch.float32)
LIKELY_NUCLEUS = 256  # on the CPU, top-p sorts the vocabulary only if this many tokens fall short


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """One token for each row of FP32 [sequences, vocabulary]. Even a row of NaNs gets one in the vocabulary."""
    best, tokens = logits.max(-1)
    if rows := [row for row, sequence in enumerate(sequences) if not _is_greedy(sequence.params)]:
        index = upload(rows, torch.int64, logits.device)
        tokens[index] = _draw(logits[index].sub_(best[index, None]), [sequences[row] for row in rows])
    return tokens


def _is_greedy(params: SamplingParams) -> bool:
    return params.temperature == 0 or params.top_k == 1


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """A race: the largest weight over exponential noise wins. Unlike a draw from the cumulative distribution, it
    almost never changes with the logits' rounding. A row's largest logit is 0, so nothing overflows."""
    vocabulary = logits.shape[1]
    params = [sequence.params for sequence in sequences]
    temperatures = [[min(max(p.temperature, FP32.tiny), FP32.max)] for p in params]
    weights = (logits / upload(temperatures, torch.float32, logits.device)).exp_()

    if rows := [row for row, p in enumerate(params) if 0 < p.top_k < vocabulary or p.top_p < 1]:
        index = upload(rows, torch.int64, logits.device)
        weights[index] *= _kept(logits[index], weights[index], [params[row] for row in rows])
    if any(p.min_p for p in params):  # the likeliest token weighs 1
        weights.masked_fill_(weights < upload([[p.min_p] for p in params], torch.float32, logits.device), 0)

    noise, generator = torch.empty_like(weights), torch.Generator(weights.device)
    for row, sequence in zip(noise, sequences, strict=True):
        row.uniform_(generator=generator.manual_seed(sequence.random.getrandbits(63)))
    # Several times faster on the CPU than `exponential_`. The clamp keeps the noise finite and above 0.
    return weights.div_(noise.clamp_(2**-25, 1 - 2**-24).neg_().log1p_().neg_()).argmax(-1)


def _kept(logits: Tensor, weights: Tensor, params: list[SamplingParams]) -> Tensor:
    """Which tokens pass top-k and then top-p. Those that tie with the last one pass too."""
    vocabulary = logits.shape[1]
    limits = [p.top_k if 0 < p.top_k < vocabulary else vocabulary for p in params]
    top_k = upload(limits, torch.int64, logits.device)[:, None]
    whole = weights.sum(-1, keepdim=True, dtype=torch.float64)
    top_p = upload([[p.top_p] for p in params], torch.float64, logits.device)

    first_try = max(limit if limit < vocabulary else min(LIKELY_NUCLEUS, vocabulary) for limit in limits)
    for candidates in (first_try, max(limits)) if logits.is_cpu else (max(limits),):
        ranked, ids = logits.topk(candidates)
        cumulative = weights.gather(1, ids).cumsum(-1, dtype=torch.float64)
        mass = torch.where(top_k <= candidates, cumulative.gather(1, top_k.clamp(max=candidates) - 1), whole)
        last = (cumulative < top_p * mass).sum(-1, keepdim=True)
        if candidates == max(limits) or last.max() < candidates:
            break
    return logits >= ranked.gather(1, last.clamp_(max=candidates - 1))  # the two sums round differently
