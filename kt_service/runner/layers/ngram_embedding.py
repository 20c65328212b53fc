"""Qwen4's n-gram embedding, which joins the residual's streams before a layer. The runner fetches its table's rows."""

from typing import cast

import torch
from torch import Tensor

from kt_service.checkpoint.families.ngrams import MODULE, NGramConfig
from kt_service.checkpoint.families.qwen4 import Qwen4Config
from kt_service.runner.kernels.gated_residual import norm_streams
from kt_service.runner.kernels.ngram_embedding import NGramWeights, add_ngrams, row_bytes
from kt_service.runner.layers.batch import Cache, ForwardBatch, Mixer
from kt_service.runner.layers.loader import Loader
from kt_service.runner.scheduler.groups import STATE


class NGramEmbedding:
    def __init__(self, load: Loader, layer: int, mixer: Mixer) -> None:
        """The layer's mixer answers for its cache and its temporaries. Every rank holds all of it."""
        config, name = cast(Qwen4Config, load.config), f"{load.family.layer(layer)}.{MODULE}"
        self._query_norm, *norms = (
            load.norm_weight(f"{name}.norm_{part}").view(config.streams, -1) for part in ("query", "key", "conv")
        )
        taps = load.tensor(f"{name}.conv1d.weight")[:, 0].T.contiguous()
        self._weights = NGramWeights(norms[0], norms[1], taps, cast(NGramConfig, config.ngrams).size, config.norm_eps)
        self._layer, self._project = layer, load.linear(f"{name}.key_proj", f"{name}.value_proj")
        self._norm_streams, self._add = load.kernels.operation(norm_streams), load.kernels.operation(add_ngrams)
        self._recent = Cache(STATE, self._weights.span + load.max_drafts, taps.shape[1], dtype=torch.float32)
        mixer.add_caches(self._recent)
        mixer.row_bytes = max(mixer.row_bytes, load.kernels.operation(row_bytes)(taps.shape[1]))

    def __call__(self, residual: Tensor, delta: Tensor | None, batch: ForwardBatch) -> None:
        """Adds the last block's output to the streams, and then the embedding."""
        queries = self._norm_streams(residual, delta, self._query_norm, self._weights.eps)
        projected = self._project(batch.ngram_rows.pop(self._layer)(), batch.lora_slots)
        self._add(residual, queries, projected, self._weights, batch.paged[STATE], self._recent.pages)
