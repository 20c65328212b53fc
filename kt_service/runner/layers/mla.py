"""Multi-head latent attention (MLA). For each position, the cache holds one latent and one RoPE key for all heads."""

from torch import Tensor

from kt_service.checkpoint.families.deepseek_v2 import MLAConfig
from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.fp8_cache import dims_in_word
from kt_service.runner.kernels.latent_up import LatentUp
from kt_service.runner.kernels.mla import LatentPages, MLAHeads, MLAShape, UpPairs, cache_latents
from kt_service.runner.layers.batch import BlockInput, Cache, ForwardBatch, Mixer
from kt_service.runner.layers.loader import Loader
from kt_service.runner.lora.targets import Part
from kt_service.runner.scheduler.groups import FULL


class MLA(Mixer):
    def __init__(self, load: Loader, layer: int) -> None:
        config = load.config
        assert isinstance(config, MLAConfig)
        name = f"{load.family.layer(layer)}.{load.family.attention}"
        self._eps = config.latent_norm_eps
        self._shape = shape = MLAShape(
            config.num_heads, config.latent_rank, config.head_dim - config.rope.dims, config.rope.dims, config.value_dim
        )
        low_rank = config.query_rank > 0
        self._down = load.linear(f"{name}.{'q_a_proj' if low_rank else 'q_proj'}", f"{name}.kv_a_proj_with_mqa")
        self._query_norm = load.norm_weight(f"{name}.q_a_layernorm") if low_rank else None
        self._query_up = load.linear(f"{name}.q_b_proj") if low_rank else None
        self._latent_norm = load.norm_weight(f"{name}.kv_a_layernorm")
        self._rope = load.rope(config.rope)
        self._cache_latents = load.kernels.operation(cache_latents)
        stored = load.latent_up(f"{name}.kv_b_proj")
        up = load.kernels.operation(LatentUp)(load.kernels, stored, shape.heads, shape.nope)
        self._up_site = load.targets.add(Part(f"{name}.kv_b_proj"), by_rows=False)
        self._heads = load.kernels.operation(MLAHeads)(shape, up, config.attention_scale, load.kernels.device)
        self._out = load.linear(f"{name}.o_proj")
        words = shape.rank // dims_in_word(load.cache_dtype) + shape.rope
        self._cache = Cache(FULL, PAGE_TOKENS, words, dtype=load.cache_dtype)
        super().__init__(load.kernels.device, self._cache)
        queries = config.num_heads * config.head_dim
        self.row_bytes = 4 * (2 * config.query_rank + shape.entry + queries) + self._heads.row_bytes

    def __call__(self, x: BlockInput, batch: ForwardBatch) -> Tensor:
        paged, cos_sin, lora_slots = batch.paged[FULL], batch.angles(self._rope), batch.lora_slots
        cache = LatentPages(self._cache.pages, self._latent_norm)
        q = self._cache_latents(
            self._down(x, lora_slots), self._query_norm, self._eps, cos_sin, paged.cache_slots, cache
        )
        q = self._query_up(q, lora_slots) if self._query_up else q
        pairs = UpPairs(self._shape, self._up_site, lora_slots) if lora_slots else None
        return self._out(self._heads(q, cos_sin, paged, cache, pairs), lora_slots)
