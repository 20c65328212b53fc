"""Attention of all heads over one set of entries: the window's, and the pooled ones."""

import torch
from torch import Tensor

from kt_service.runner.kernels.entries import Entries
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS, AttentionScoring, turn_pairs


def attend(
    q: Tensor,
    scoring: AttentionScoring,
    cos_sin: Tensor,
    recent: Entries,
    pooled: Entries | None,
    chosen: Tensor | None,
) -> Tensor:
    """BF16 [rows, heads, dim] to the same. Without `chosen`, a row reads every pooled entry that is visible to it.

    An entry was turned as a key and is the value too, so the result is turned back by its row's angles.
    """
    assert scoring.sinks is not None
    batch, device = recent.batch, q.device
    sequences = torch.repeat_interleave(batch.device_spans[:, 1], output_size=len(q))[:, None]
    longest = int(batch.spans[:, 2].max())
    ages = torch.arange(min(scoring.window, longest), device=device)
    count = longest // pooled.ratio if pooled else 0
    ranks = torch.arange(count if chosen is None else min(count, chosen.shape[1]), device=device)

    def read(entries: Entries, some: slice, numbers: Tensor, hidden: Tensor) -> Tensor:
        vectors = entries.vectors[entries.slots(sequences[some], numbers.masked_fill(hidden, 0))]
        return vectors.masked_fill_(hidden[..., None], 0)

    out = torch.empty_like(q)
    most_rows = max(1, SCORE_ITEMS // ((len(ages) + len(ranks)) * sum(q.shape[1:])))
    for row in range(0, len(q), most_rows):
        some = slice(row, row + most_rows)
        positions = batch.positions[some, None]
        hidden = ages > positions
        keys = read(recent, some, positions - ages, hidden)
        if pooled:
            unfinished = ranks >= (positions + 1) // pooled.ratio
            numbers = ranks if chosen is None else chosen[some, : len(ranks)]
            keys = torch.cat((keys, read(pooled, some, numbers, unfinished)), 1)
            hidden = torch.cat((hidden, unfinished), 1)
        keys = keys.float()
        scores = (q[some].float() @ keys.mT).mul_(scoring.scale).masked_fill_(hidden[:, None], -torch.inf)
        total = scores.logsumexp(2).logaddexp(scoring.sinks)
        out[some] = turn_pairs(scores.sub_(total[..., None]).exp_() @ keys, cos_sin[some], backwards=True)
    return out
