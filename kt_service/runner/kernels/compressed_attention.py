"""Compressed attention: the indexer's choice of entries, attention over them, and the grouped output projection."""

from dataclasses import replace

import torch
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.compressor import Entries, Norm, rope_heads
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS, AttentionScoring, TorchBackend, rotate_pairs

SCORED_ENTRIES = 8192  # at a time, so that memory does not grow with the context


def choose_entries(q: Tensor, cos_sin: Tensor, weights: Tensor, keys: Entries, top_k: int) -> Tensor:
    """The numbers of the best visible entries, as int32 [tokens, top_k]. If there are fewer, anything follows them.

    q, [tokens, heads, dim], is not yet rotated. A score is the heads' weighted sum of ReLU(q . key).
    """
    q = rope_heads(q, None, cos_sin)
    chosen = torch.zeros(len(q), top_k, dtype=torch.int32, device=q.device)
    visible = (keys.batch.positions[:, None] + 1) // keys.ratio
    for sequence, (first, tokens, end) in enumerate(keys.batch.spans.tolist()):
        count = end // keys.ratio
        if not count:
            continue
        max_tokens = max(1, SCORE_ITEMS // (q.shape[1] * min(count, SCORED_ENTRIES)))
        for token in range(first, first + tokens, max_tokens):
            some = slice(token, min(token + max_tokens, first + tokens))
            queries = q[some].float()
            best, best_numbers = weights[some, :0], chosen[some, :0]
            for numbers in torch.arange(count, dtype=torch.int32, device=q.device).split(SCORED_ENTRIES):
                products = queries @ keys.vectors[keys.cache_slots(sequence, numbers)].float().T
                scores = (weights[some, None] @ products.relu_())[:, 0]
                scores = torch.cat((best, scores.masked_fill_(numbers >= visible[some], -torch.inf)), 1)
                best, places = scores.topk(min(top_k, scores.shape[1]))
                best_numbers = torch.cat((best_numbers, numbers.expand(len(queries), -1)), 1).gather(1, places)
            chosen[some, : best_numbers.shape[1]] = best_numbers
    return chosen


def attend(
    q: Tensor,
    norm: Norm,
    scoring: AttentionScoring,
    cos_sin: Tensor,
    recent: Entries,
    compressed: Entries | None,
    chosen: Tensor | None,
) -> Tensor:
    """q is FP32 [tokens, heads, dim], not yet normalised or rotated. The result is BF16, of the same shape.

    Without `chosen`, a token reads every visible entry. An entry was rotated as a key and is the value too, so the
    result is rotated back by its token's angles.
    """
    assert scoring.sinks is not None
    q, batch, device = rope_heads(q, norm, cos_sin), recent.batch, q.device
    sequences = torch.repeat_interleave(batch.device_spans[:, 1], output_size=len(q))[:, None]
    longest = int(batch.spans[:, 2].max())
    ages = torch.arange(min(scoring.window, longest), device=device)
    count = longest // compressed.ratio if compressed else 0
    ranks = torch.arange(count if chosen is None else min(count, chosen.shape[1]), device=device)

    def read(entries: Entries, some: slice, numbers: Tensor, hidden: Tensor) -> Tensor:
        vectors = entries.vectors[entries.cache_slots(sequences[some], numbers.masked_fill(hidden, 0))]
        return vectors.masked_fill_(hidden[..., None], 0)

    out = torch.empty_like(q)
    max_tokens = max(1, SCORE_ITEMS // ((len(ages) + len(ranks)) * sum(q.shape[1:])))
    for token in range(0, len(q), max_tokens):
        some = slice(token, token + max_tokens)
        positions = batch.positions[some, None]
        hidden = ages > positions
        keys = read(recent, some, positions - ages, hidden)
        if compressed:
            unfinished = ranks >= (positions + 1) // compressed.ratio
            numbers = ranks if chosen is None else chosen[some, : len(ranks)]
            keys = torch.cat((keys, read(compressed, some, numbers, unfinished)), 1)
            hidden = torch.cat((hidden, unfinished), 1)
        keys = keys.float()
        scores = (q[some].float() @ keys.mT).mul_(scoring.scale).masked_fill_(hidden[:, None], -torch.inf)
        total = scores.logsumexp(2).logaddexp(scoring.sinks)
        out[some] = rotate_pairs(scores.sub_(total[..., None]).exp_() @ keys, cos_sin[some], backwards=True)
    return out


class GroupedLinear:
    """Several matrices of one shape, each of which has an input of its own."""

    def __init__(self, kernels: TorchBackend, stacked: Matrix, groups: int) -> None:
        def part(group: int) -> Matrix:
            arrays = {name: getattr(stacked, name) for name in ("codes", "scales", "factors")}
            tokens = {name: a.reshape(groups, -1, *a.shape[1:])[group] for name, a in arrays.items() if a is not None}
            return replace(stacked, **tokens)

        self._kernels = kernels
        self._matrices = [kernels.load_matrix([part(group)]) for group in range(groups)]

    def __call__(self, x: Tensor) -> Tensor:
        """BF16 [tokens, groups * in] to BF16 [tokens, groups * out]."""
        inputs = zip(x.chunk(len(self._matrices), 1), self._matrices, strict=True)
        return torch.cat([self._kernels.linear(part.contiguous(), matrix) for part, matrix in inputs], 1).bfloat16()
