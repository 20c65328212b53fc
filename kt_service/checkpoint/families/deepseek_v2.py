"""DeepSeek-V2, and V3, Kimi and GLM-4.7-Flash, which differ from it in routing: MLA, and dense first layers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from kt_service.checkpoint.config import ConfigFile, ModelConfig, Routing, Yarn
from kt_service.checkpoint.cuts import MixerCuts, Rank, columns_of, rows_of
from kt_service.checkpoint.families.family import Family, Shapes, under
from kt_service.checkpoint.families.keys import (
    common_fields,
    dense_first_fields,
    read_groups,
    rope_section,
    sigmoid_routing,
    yarn_gain,
)


@dataclass(frozen=True, kw_only=True)
class MLAConfig(ModelConfig):
    """`head_dim` is that of queries and keys. RoPE rotates its last `rope.dims`, which all heads' keys share."""

    query_rank: int  # 0: queries come straight from the hidden state
    latent_rank: int
    value_dim: int
    latent_norm_eps: float = 1e-6  # of the norms inside attention; the models' code gives rms_norm_eps only to others


class DeepseekV2(Family):
    model_types: tuple[str, ...] = ("deepseek_v2",)
    model = "deepseek_v2:MLADecoder"
    config: MLAConfig

    @classmethod
    def read_config(cls, file: ConfigFile) -> MLAConfig:
        file.require("attention_bias", False)
        file.require("mlp_bias", False)
        file.require("rope_interleave", True)
        file.require("partial_rotary_factor", 1)
        file.require("rope_parameters.partial_rotary_factor", 1)
        file.require("num_key_value_heads", file.count("num_attention_heads"))
        rope_dims = file.count("qk_rope_head_dim")
        if rope_dims % 2:
            raise file.error(f"qk_rope_head_dim must be even, not {rope_dims}")
        common = common_fields(file, head_dim=rope_dims)
        head_dim = file.count("qk_nope_head_dim") + rope_dims
        common |= {
            "head_dim": head_dim,
            "attention_scale": head_dim**-0.5 * _yarn_score_gain(file, common["rope"].yarn) ** 2,
        }
        return MLAConfig(
            **common | dense_first_fields(file),
            query_rank=file.count("q_lora_rank", default=0, least=0),
            latent_rank=file.count("kv_lora_rank"),
            value_dim=file.count("v_head_dim"),
            routing=cls._read_routing(file),
        )

    @staticmethod
    def _read_routing(file: ConfigFile) -> Routing:
        file.require("scoring_func", "softmax")
        file.require("norm_topk_prob", False)  # DeepSeek's code would then drop the factor; transformers ignores it
        scale = file.number("routed_scaling_factor", default=1)
        if file.get("topk_method") in (None, "greedy"):
            return Routing(False, scale=scale)
        file.require("topk_method", "group_limited_greedy")
        return Routing(False, "softmax", scale, *read_groups(file, best=1))

    def mixer_shapes(self, layer: int) -> Shapes:
        config = self.config
        hidden, heads, rank = config.hidden_size, config.num_heads, config.latent_rank
        shapes: Shapes = {
            "kv_a_proj_with_mqa.weight": (rank + config.rope.dims, hidden),
            "kv_a_layernorm.weight": (rank,),
            "kv_b_proj.weight": (heads * (config.head_dim - config.rope.dims + config.value_dim), rank),
            "o_proj.weight": (hidden, heads * config.value_dim),
        }
        if config.query_rank:
            shapes["q_a_proj.weight"] = (config.query_rank, hidden)
            shapes["q_a_layernorm.weight"] = (config.query_rank,)
            shapes["q_b_proj.weight"] = (heads * config.head_dim, config.query_rank)
        else:
            shapes["q_proj.weight"] = (heads * config.head_dim, hidden)
        return under(self.attention, shapes)

    def mixer_cuts(self, layer: int, rank: Rank) -> MixerCuts:
        """Every rank makes and caches the latents."""
        config = self.config
        cuts = dict.fromkeys(("q_proj.weight", "q_b_proj.weight"), rows_of(rank.heads, config.head_dim))
        cuts["kv_b_proj.weight"] = rows_of(rank.heads, config.head_dim - config.rope.dims + config.value_dim)
        cuts["o_proj.weight"] = columns_of(rank.heads, config.value_dim)
        return under(self.attention, cuts), {}


class DeepseekV3(DeepseekV2):
    model_types: tuple[str, ...] = ("deepseek_v3",)
    choice_bias = "mlp.gate.e_score_correction_bias"

    @staticmethod
    def _read_routing(file: ConfigFile) -> Routing:
        return sigmoid_routing(file)

    def head_family(self, stored: Collection[str] = ()) -> Self:
        return self._next_layer_as_head()


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash."""

    model_types = ("glm4_moe_lite",)

    @classmethod
    def read_config(cls, file: ConfigFile) -> MLAConfig:
        file = file.with_defaults(rms_norm_eps=1e-5, first_k_dense_replace=1, num_nextn_predict_layers=1)
        config = super().read_config(file)
        file.require(
            "mlp_layer_types", ["sparse" if n in config.moe_layers else "dense" for n in range(config.num_layers)]
        )
        return config


class KimiK2(DeepseekV3):
    """A GGUF of Kimi-K2.5 looks like one of K2, so this takes the adapters of both."""

    model_types: tuple[str, ...] = ("kimi_k2",)
    trained_roots = ("model", "model.language_model", "language_model.model")

    def skips(self, name: str) -> bool:
        return name.removeprefix("model.").startswith(("vision_tower.", "mm_projector.")) or super().skips(name)


class KimiK25(KimiK2):
    """Kimi-K2.5's text model, without the vision tower."""

    model_types = ("kimi_k25",)
    embedding = "language_model.model.embed_tokens"
    layers = "language_model.model.layers"
    head_norm = "language_model.model.norm"
    head = "language_model.lm_head"

    def __init__(self, config: ModelConfig, stored: Collection[str] = ()) -> None:
        super().__init__(config, stored)
        resaved = "language_model.model.blocks"  # as transformers 5 writes them
        if f"{resaved}.0.input_layernorm.weight" in stored:
            self.layers = resaved


def _yarn_score_gain(file: ConfigFile, yarn: Yarn | None) -> float:
    """YaRN lengthens whole queries and keys by this, not only the parts that RoPE rotates."""
    if yarn is None:
        return 1.0
    rotated, whole = (f"{rope_section(file)}.{key}" for key in ("mscale", "mscale_all_dim"))
    # DeepSeek's code and transformers disagree on what one of the two means without the other.
    if not file.get(whole):
        file.require(rotated, 1)
        return 1.0
    file.number(rotated)
    return yarn_gain(yarn.factor, file.number(whole))
