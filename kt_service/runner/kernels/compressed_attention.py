"""Compressed attention: attention over the entries, and the grouped output projection."""

from dataclasses import replace

import torch
from torch import Tensor

from kt_service.checkpoint.formats import Matrix
from kt_service.runner.kernels.compressor import Entries, Norm, rope_heads
from kt_service.runner.kernels.torch_backend import SCORE_ITEMS, AttentionScoring, TorchBackend, rotate_pairs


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
