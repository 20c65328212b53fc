"""MLA on the engine's kernels. Both forms attend in FP32, and round only the inputs of the products with `up`."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from kt_service import _engine
from kt_service.runner.kernels.cpu.backend import CpuBackend, as_bf16, words_of
from kt_service.runner.kernels.cpu.latent_up import LatentUp
from kt_service.runner.kernels.mla import LatentPages, MLAShape, UpPairs
from kt_service.runner.kernels.torch_backend import PagedBatch

ABSORBED_QUERIES = 4096  # the most at once
EXPANDED_VALUES = 1 << 23  # of keys and values, the most at once

Stored = tuple[np.ndarray, np.ndarray]  # the cache's entries and its norm


def cache_latents(
    kernels: CpuBackend,
    x: Tensor,
    query_norm: Tensor | None,
    eps: float,
    cos_sin: Tensor,
    cache_slots: Tensor,
    cache: LatentPages,
) -> Tensor:
    rows, width = x.numpy(), x.shape[1] - len(cache.norm) - cos_sin.shape[1]
    kernels.dense.cache_latents(rows[:, width:], eps, cos_sin.numpy(), cache_slots.numpy(), *_stored(cache))
    if query_norm is None:
        return x[:, :width]
    return as_bf16(kernels.dense.add_norm(rows[:, :width], None, 0, query_norm.numpy(), eps))


class MLAHeads:
    def __init__(self, shape: MLAShape, up: LatentUp, scale: float, device: torch.device) -> None:
        self._shape, self._up, self._scale = shape, up, scale

    @property
    def row_bytes(self) -> int:
        shape = self._shape
        return shape.heads * (6 * shape.value + 4 * _engine.share_width(shape.value))

    def __call__(
        self, q: Tensor, cos_sin: Tensor, batch: PagedBatch, cache: LatentPages, pairs: UpPairs | None = None
    ) -> Tensor:
        shape, stored = self._shape, _stored(cache)
        queries = q.numpy().reshape(len(q), shape.heads, -1)
        angles, table, spans = cos_sin.numpy(), batch.page_table.numpy(), batch.spans.tolist()
        out = np.empty((len(q), shape.heads, shape.value), np.float32)
        limit = max(1, ABSORBED_QUERIES // shape.heads)

        def absorb(sequence: int, first: int, tokens: int, lengths: list[int]) -> None:
            """Neighbouring sequences, with so many tokens each."""
            own = slice(first, first + tokens * len(lengths))
            places = np.array([(i * tokens, tokens, length) for i, length in enumerate(lengths)], np.int32)
            pages = table[sequence : sequence + len(lengths)]
            self._absorbed(queries[own], angles[own], places, pages, stored, out[own], pairs and pairs[own])

        each = 1 + batch.drafts  # a decode's tokens
        at_once = max(1, limit // each)
        for are_decodes, run in groupby(range(len(spans)), lambda sequence: spans[sequence][1] == each):
            sequences = list(run)
            if are_decodes:
                for sequence in sequences[::at_once]:
                    together = spans[sequence : min(sequence + at_once, sequences[-1] + 1)]
                    absorb(sequence, spans[sequence][0], each, [length for _, _, length in together])
                continue
            for sequence in sequences:
                first, tokens, length = spans[sequence]
                if shape.expands(tokens, length):
                    own, pages = slice(first, first + tokens), table[sequence]
                    self._expanded(queries[own], angles[own], length, pages, stored, out[own], pairs and pairs[own])
                    continue
                for start in range(0, tokens, limit):
                    end = min(start + limit, tokens)
                    absorb(sequence, first + start, end - start, [length - tokens + end])
        return as_bf16(self._up.kernels.dense.round_to_bf16(out))

    def _absorbed(
        self,
        q: np.ndarray,
        cos_sin: np.ndarray,
        spans: np.ndarray,
        page_table: np.ndarray,
        stored: Stored,
        out: np.ndarray,
        pairs: UpPairs | None,
    ) -> None:
        shape, dense = self._shape, self._up.kernels.dense
        q_nope, values = torch.from_numpy(q[..., : shape.nope]), torch.from_numpy(out)
        latents = torch.empty(len(q), shape.heads, shape.rank)  # the absorbed queries, and then what they attend to
        self._up.absorb(q_nope, latents)
        if pairs:
            pairs.absorb(q_nope, latents)
        dense.attend_absorbed(q, cos_sin, self._scale, latents.numpy(), spans, page_table, *stored)
        self._up.values(latents, values)
        if pairs:
            pairs.add_values(latents, values)

    def _expanded(
        self,
        q: np.ndarray,
        cos_sin: np.ndarray,
        length: int,
        pages: np.ndarray,
        stored: Stored,
        out: np.ndarray,
        pairs: UpPairs | None,
    ) -> None:
        shape, dense = self._shape, self._up.kernels.dense
        size = min(length, max(1, EXPANDED_VALUES // (shape.heads * (shape.nope + shape.value))))
        block = torch.from_numpy(np.empty((size, shape.heads, shape.nope + shape.value), np.float32))
        shares = np.empty((shape.heads, len(q), _engine.share_width(shape.value)), np.float32)
        for first in range(0, length, size):
            made = block[: length - first]
            latents = torch.from_numpy(dense.read_latents(pages, first, len(made), *stored))
            self._up.expand(latents, made)
            if pairs:
                pairs.expand(latents, made.flatten(1))
            dense.attend_expanded(q, cos_sin, self._scale, made.numpy(), first, length, pages, *stored, shares, out)


def _stored(cache: LatentPages) -> Stored:
    return words_of(cache.entries), cache.norm.numpy()
