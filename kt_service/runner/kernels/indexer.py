"""Chooses the pooled entries that each row attends to."""

import torch
from torch import Tensor

from kt_service.runner.kernels.entries import Entries
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS

SCORED_ENTRIES = 8192  # at a time, so that memory does not grow with the context


def choose_entries(q: Tensor, weights: Tensor, keys: Entries, top_k: int) -> Tensor:
    """The numbers of the best visible entries, as int32 [rows, top_k]. If there are fewer, anything follows them.

    q is BF16 [rows, heads, dim] and weights FP32 [rows, heads]. A score is the heads' weighted sum of ReLU(q . key).
    """
    chosen = torch.zeros(len(q), top_k, dtype=torch.int32, device=q.device)
    visible = (keys.batch.positions[:, None] + 1) // keys.ratio
    for sequence, (first, rows, end) in enumerate(keys.batch.spans.tolist()):
        count = end // keys.ratio
        if not count:
            continue
        most_rows = max(1, SCORE_ITEMS // (q.shape[1] * min(count, SCORED_ENTRIES)))
        for row in range(first, first + rows, most_rows):
            some = slice(row, min(row + most_rows, first + rows))
            queries = q[some].float()
            best, best_numbers = weights[some, :0], chosen[some, :0]
            for numbers in torch.arange(count, dtype=torch.int32, device=q.device).split(SCORED_ENTRIES):
                products = queries @ keys.vectors[keys.slots(sequence, numbers)].float().T
                scores = (weights[some, None] @ products.relu_())[:, 0]
                scores = torch.cat((best, scores.masked_fill_(numbers >= visible[some], -torch.inf)), 1)
                best, places = scores.topk(min(top_k, scores.shape[1]))
                best_numbers = torch.cat((best_numbers, numbers.expand(len(queries), -1)), 1).gather(1, places)
            chosen[some, : best_numbers.shape[1]] = best_numbers
    return chosen
