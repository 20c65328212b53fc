"""DeepSeek-V4's compressed attention: a window of positions, and entries that each stand for a block of them."""

from typing import cast

import torch
from torch import Tensor

from kt_service.checkpoint.families.deepseek_v4 import LARGEST_RATIO, DeepseekV4, DeepseekV4Config
from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.compressed_attention import GroupedLinear, attend
from kt_service.runner.kernels.compressor import Entries, Norm, Pooling, cache_tokens, rope_heads
from kt_service.runner.kernels.indexer import choose_entries
from kt_service.runner.kernels.lora import Columns
from kt_service.runner.kernels.torch_backend import AttentionScoring
from kt_service.runner.layers.batch import BlockInput, Cache, ForwardBatch, Mixer, materialized
from kt_service.runner.layers.compressor import Compressor
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.rope import Rope
from kt_service.runner.lora.targets import Part
from kt_service.runner.scheduler.groups import CacheGroup

COMPRESSED = CacheGroup(page_tokens=2 * LARGEST_RATIO)  # the entries of every ratio, so that they share a page table


class GatedCompressor(Compressor):
    """Keeps the entries of one kind. Its two matrices are for the caller to stack with others."""

    def __init__(self, load: Loader, name: str, rope: Rope) -> None:
        norm = Norm(load.norm_weight(f"{name}.norm"), load.config.norm_eps)
        gate_bias = load.tensor(f"{name}.ape").unflatten(1, (-1, len(norm.weight)))
        super().__init__(load, COMPRESSED, len(gate_bias), Pooling(norm, gate_bias), rope)
        self.matrices, self.width = (f"{name}.wkv", f"{name}.wgate"), 2 * gate_bias[0].numel()


class CompressedAttention(Mixer):
    def __init__(self, load: Loader, layer: int) -> None:
        kernels, family = load.kernels, cast(DeepseekV4, load.family)
        self._config = config = cast(DeepseekV4Config, load.config)
        name = f"{family.layer(layer)}.{family.attention}"
        self._cache_tokens, self._rope_heads = kernels.operation(cache_tokens), kernels.operation(rope_heads)
        self._choose_entries, self._attend = kernels.operation(choose_entries), kernels.operation(attend)

        compresses, indexes = config.ratios[layer] > 0, layer in config.indexed_layers
        self._rope = load.rope(config.compress_rope if compresses else config.rope)
        self._compressor = GatedCompressor(load, f"{name}.compressor", self._rope) if compresses else None
        self._indexer = GatedCompressor(load, f"{name}.indexer.compressor", self._rope) if indexes else None
        compressors = [compressor for compressor in (self._compressor, self._indexer) if compressor]
        if compresses:  # apart from wq_a and wkv, since those are published in FP8 and these in BF16
            matrices = [matrix for compressor in compressors for matrix in compressor.matrices]
            self._compressor_inputs = load.linear(*matrices, *[f"{name}.indexer.weights_proj"] * indexes)

        self._latent_and_kv = load.linear(f"{name}.wq_a", f"{name}.wkv")
        self._latent_norm = load.add_norm(f"{name}.q_norm")
        self._queries = load.linear(f"{name}.wq_b", *[f"{name}.indexer.wq_b"] * indexes)
        self._kv_norm = Norm(load.norm_weight(f"{name}.{family.kv_norm}"), config.norm_eps)
        self._head_norm = Norm(torch.ones_like(self._kv_norm.weight), config.norm_eps)
        sinks = load.tensor(f"{name}.attn_sink")
        self._scoring = AttentionScoring(config.attention_scale, config.window_of(layer), sinks=sinks)
        self._group_out = kernels.operation(GroupedLinear)(kernels, load.matrix(f"{name}.wo_a"), config.out_groups)
        self._group_site = load.targets.add(Part(f"{name}.wo_a"), by_rows=False)
        self._out = load.linear(f"{name}.wo_b")

        self._recent = Cache(CacheGroup(window=self._scoring.window), PAGE_TOKENS, config.head_dim)
        super().__init__(kernels.device, self._recent, *(cache for each in compressors for cache in each.caches))
        queries = config.num_heads * config.head_dim + config.index_heads * config.index_dim
        self.row_bytes = 16 * (queries + sum(compressor.width for compressor in compressors))

    def __call__(self, x: BlockInput, batch: ForwardBatch) -> Tensor:
        config, angles = self._config, batch.angles(self._rope)
        latent, kv = self._latent_and_kv(x, batch.lora_slots).split((config.query_rank, config.head_dim), 1)
        recent = Entries(self._recent.pages, 1, batch.paged[self._recent.group])
        self._cache_tokens(kv, self._kv_norm, angles, recent)
        # The norm has a launch of its own, since it would slow a product with so many short rows by more than that.
        queries = self._queries(materialized(self._latent_norm(latent.contiguous(), None)), batch.lora_slots)
        q, index_q = queries.tensor_split([config.num_heads * config.head_dim], 1)
        q, far = q.unflatten(1, (config.num_heads, -1)), self._far_entries(x, index_q, batch)
        out = self._attend(q, self._head_norm, self._scoring, angles, recent, *far)
        return self._out(self._project_groups(out.flatten(1), batch), batch.lora_slots)

    def _project_groups(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Each group's input meets all of an adapter's A, and the group's own rows of B."""
        out = self._group_out(x)
        if batch.lora_slots:
            inputs, outputs = (rows.unflatten(1, (self._config.out_groups, -1)) for rows in (x, out))
            up = Columns(inputs.shape[2], step=outputs.shape[2])
            self._group_site.add_by_head(inputs, Columns(0), up, outputs, batch.lora_slots)
        return out

    def _far_entries(self, x: BlockInput, index_q: Tensor, batch: ForwardBatch) -> tuple[Entries | None, Tensor | None]:
        """The compressed entries, if the layer has any, and the indexer's choice among them."""
        if self._compressor is None:
            return None, None
        projected = self._compressor_inputs(x, batch.lora_slots)
        if self._indexer is None:
            return self._compressor(projected, batch), None
        heads = self._config.index_heads
        values, keys, weights = projected.split((self._compressor.width, self._indexer.width, heads), 1)
        q = self._rope_heads(index_q.unflatten(1, (heads, -1)), None, batch.angles(self._rope))
        # The model scales the scores by a positive constant, which cannot change the choice.
        chosen = self._choose_entries(q, weights, self._indexer(keys, batch), self._config.index_top_k)
        return self._compressor(values, batch), chosen
