"""The indexer of sparse attention: it scores the cached entries for each token, and chooses the best."""

import torch
from torch import Tensor

from kt_service.runner.kernels.compressor import Entries
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS

SCORED_ENTRIES = 8192  # at a time, so that memory does not grow with the context


def choose_entries(q: Tensor, weights: Tensor | None, keys: Entries, top_k: int) -> Tensor:
    """The numbers of the best visible entries, in order, as int32 [tokens, top_k]. Anything follows if there are fewer.

    q is BF16 [tokens, heads, dim]. A score is the heads' sum of ReLU(q . key), weighted if there are weights, which are
    FP32 [tokens, heads]. Of equal scores, the earlier entry wins.
    """
    chosen = torch.zeros(len(q), top_k, dtype=torch.int32, device=q.device)
    visible = (keys.batch.positions[:, None] + 1) // keys.ratio
    for sequence, (first, tokens, end) in enumerate(keys.batch.spans.tolist()):
        count = end // keys.ratio
        if not count:
            continue
        max_tokens = max(1, SCORE_ITEMS // (max(q.shape[1], 8) * min(count, SCORED_ENTRIES)))  # a sort takes room too
        for token in range(first, first + tokens, max_tokens):
            some = slice(token, min(token + max_tokens, first + tokens))
            queries = q[some].float()
            best, best_numbers = queries[:, 0, :0], chosen[some, :0]
            for numbers in torch.arange(count, dtype=torch.int32, device=q.device).split(SCORED_ENTRIES):
                products = (queries @ keys.vectors[keys.cache_slots(sequence, numbers)].float().T).relu_()
                scores = products.sum(1) if weights is None else (weights[some, None] @ products)[:, 0]
                scores = torch.cat((best, scores.masked_fill_(numbers >= visible[some], -torch.inf)), 1)
                places = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
                best = scores.gather(1, places)
                best_numbers = torch.cat((best_numbers, numbers.expand(len(queries), -1)), 1).gather(1, places)
            chosen[some, : best_numbers.shape[1]] = best_numbers
    return chosen
