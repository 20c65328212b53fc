"""Grouped-query attention (GQA) over a paged cache, whole or within a window."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.fp8_cache import dims_in_word
from kt_service.runner.kernels.torch_backend import AttentionScoring, KVPages
from kt_service.runner.layers.basic import Linear
from kt_service.runner.layers.batch import BlockInput, Cache, ForwardBatch, Mixer
from kt_service.runner.layers.loader import Loader
from kt_service.runner.lora.targets import Part
from kt_service.runner.scheduler.groups import CacheGroup


class Attention(Mixer):
    keys_in_rows = False

    def __init__(self, load: Loader, layer: int) -> None:
        self._kernels, self._ranks = load.kernels, load.group
        self._config = config = load.config.of_layer(layer)
        name = f"{load.family.layer(layer)}.{load.family.attention}"
        self._qkv, self._out = self._load_projections(load, name)
        self._rope = load.rope(config.rope)
        norms = [load.norm_weight(f"{name}.{part}_norm") for part in "qk" if config.qk_norm]
        self._head_norms = torch.stack(norms) if config.qk_norm == "head" else None
        self._whole_norms = norms if config.qk_norm == "whole" else []
        sinks = load.tensor(f"{name}.sinks") if config.attention_sinks else None
        self._scoring = AttentionScoring(config.attention_scale, config.window_of(layer), config.attention_cap, sinks)
        self._group = CacheGroup(window=self._scoring.window)
        words = config.head_dim // dims_in_word(load.cache_dtype)
        key_page = (PAGE_TOKENS, words) if self.keys_in_rows else (words, PAGE_TOKENS)
        self._keys = Cache(self._group, config.num_kv_heads, *key_page, dtype=load.cache_dtype)
        self._values = Cache(self._group, config.num_kv_heads, PAGE_TOKENS, words, dtype=load.cache_dtype)
        super().__init__(load.kernels.device, self._keys, self._values)
        self.row_bytes = 20 * (config.num_heads + 2 * config.num_kv_heads) * config.head_dim

    def __call__(self, x: BlockInput, batch: ForwardBatch) -> Tensor:
        return self._out(self._attend(self._qkv(x, batch.lora_slots), batch), batch.lora_slots)

    def _load_projections(self, load: Loader, name: str) -> tuple[Linear, Linear]:
        qkv = load.linear(*(f"{name}.{part}" for part in load.family.qkv_parts), bias=load.config.qkv_bias)
        return qkv, load.linear(f"{name}.{load.family.out_part}", bias=load.config.out_bias)

    def _pages(self) -> KVPages:
        keys = self._keys.pages
        return KVPages(keys.mT if self.keys_in_rows else keys, self._values.pages, self.keys_in_rows)

    def _attend(self, qkv: Tensor, batch: ForwardBatch, gate: Tensor | None = None) -> Tensor:
        config, paged, angles = self._config, batch.paged[self._group], batch.angles(self._rope)
        if self._whole_norms:
            self._norm_across_heads(qkv)
        if config.qkv_limit:
            qkv.clamp_(-config.qkv_limit, config.qkv_limit)
        kernels, inputs, cache = self._kernels, (qkv, angles, self._head_norms, config.norm_eps), self._pages()
        if not batch.reads_last or paged.is_uniform:
            return kernels.self_attention(*inputs, self._scoring, paged, cache, gate)
        q, (rows, last) = kernels.rope_and_cache(*inputs, paged, cache), paged.last_tokens()
        out = torch.zeros_like(q, dtype=torch.bfloat16).flatten(1)
        out[rows] = kernels.attention(q[rows], self._scoring, last, cache)
        return out if gate is None else kernels.sigmoid_gate(out, gate)

    def _norm_across_heads(self, qkv: Tensor) -> None:
        ranks, eps, (q_weight, k_weight) = self._ranks, self._config.norm_eps, self._whole_norms
        q, k, _ = qkv.split((len(q_weight), len(k_weight), len(k_weight)), 1)
        if ranks.is_alone:
            q.copy_(rms_norm(q, q_weight.shape, q_weight, eps))
            k.copy_(rms_norm(k, k_weight.shape, k_weight, eps))
            return
        # Repeated KV heads are all repeated equally often, so the mean of the ranks' means is right for them too.
        means = ranks.sum(torch.stack([part.square().mean(1, keepdim=True) for part in (q, k)])).div_(ranks.size)
        for part, weight, mean in zip((q, k), self._whole_norms, means, strict=True):
            part.mul_((mean + eps).rsqrt_()).mul_(weight)


class GatedAttention(Attention):
    """Its output passes a sigmoid gate. For each head, q_proj holds the query's rows and then the gate's."""

    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer)
        self._gate_width = load.config.num_heads * load.config.head_dim
        self.row_bytes += 12 * self._gate_width

    def __call__(self, x: BlockInput, batch: ForwardBatch) -> Tensor:
        qkv, gate = self._qkv(x, batch.lora_slots).tensor_split([-self._gate_width], 1)
        return self._out(self._attend(qkv, batch, gate), batch.lora_slots)

    def _load_projections(self, load: Loader, name: str) -> tuple[Linear, Linear]:
        """The gates' rows move to the end, so that q, k and v lie as in any attention."""
        q, k, v = (f"{name}.{part}_proj" for part in "qkv")
        heads, dim = load.config.num_heads, load.config.head_dim
        q_rows, gate_rows = np.arange(heads * 2 * dim).reshape(heads, 2, dim).swapaxes(0, 1).reshape(2, -1)
        return load.rearranged(Part(q, q_rows), Part(k), Part(v), Part(q, gate_rows)), load.linear(f"{name}.o_proj")
