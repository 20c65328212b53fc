"""The architectures with ordinary attention. Their conversions change little but the names."""

from collections.abc import Mapping
from typing import Any

from kt_service.checkpoint.gguf.families.architecture import Architecture, Config, read_routing
from kt_service.checkpoint.gguf.families.metadata import Metadata


class Mixtral(Architecture):
    name = "llama"
    model_types = ("mixtral",)
    pairs_rope_halves = True


class GraniteMoe(Architecture):
    name = "granitemoe"
    model_types = ("granitemoe",)
    pairs_rope_halves = True

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        config = super().read_config(keys)
        return config | {
            "attention_multiplier": keys.get("attention.scale") or config["head_dim"] ** -0.5,
            "embedding_multiplier": keys.get("embedding_scale") or None,
            "residual_multiplier": keys.get("residual_scale") or None,
            "logits_scaling": keys.get("logit_scale") or None,
        }


class Olmoe(Architecture):
    name = "olmoe"
    model_types = ("olmoe",)

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        return super().read_config(keys) | {"clip_qkv": keys.get("attention.clamp_kqv")}


class Qwen2Moe(Architecture):
    name = "qwen2moe"
    model_types = ("qwen2_moe",)

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        config, shared_width = super().read_config(keys), keys.size("ffn_down_shexp.weight")
        return config | {"qkv_bias": config["attention_bias"], "shared_expert_intermediate_size": shared_width}


class Qwen3Moe(Architecture):
    name = "qwen3moe"
    model_types = ("qwen3_moe",)
    implied: Mapping[str, Any] = {"norm_topk_prob": True}


class Deepseek(Architecture):
    name = "deepseek"
    model_types = ("deepseek",)
    pairs_rope_halves = True

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        keys.require("expert_weights_scale", 0, 1)
        return super().read_config(keys) | read_routing(keys, "softmax")


class Glm4Moe(Architecture):
    name = "glm4moe"
    model_types = ("glm4_moe",)
    layer_norms = ("attn_norm", "post_attention_norm")

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        config = super().read_config(keys) | read_routing(keys, "sigmoid")
        return config | {"use_qk_norm": keys.has("attn_q_norm.weight")}


class MiniMaxM2(Architecture):
    name = "minimax-m2"
    model_types = ("minimax_m2",)

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        keys.require("expert_gating_func", 2)
        return super().read_config(keys)


class GptOss(Architecture):
    name = "gpt-oss"
    model_types = ("gpt_oss",)
    layer_norms = ("attn_norm", "post_attention_norm")

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        return super().read_config(keys) | {"sliding_window": keys.count("attention.sliding_window")}

    @classmethod
    def read_rope_scaling(cls, keys: Metadata) -> Config:
        """Files from before the key for `truncate` are of OpenAI's releases, which do not."""
        yarn = super().read_rope_scaling(keys)
        return {"truncate": False} | yarn if yarn else {"rope_type": "default"}


class Dbrx(Architecture):
    name = "dbrx"
    model_types = ("dbrx",)
    layer_norms = ("attn_norm", "attn_output_norm")
    attention: Mapping[str, str] = {"Wqkv": "attn_qkv", "out_proj": "attn_output"}

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        return super().read_config(keys) | {"attn_config": {"clip_qkv": keys.get("attention.clamp_kqv")}}


class Grok1(Architecture):
    name = "grok"
    model_types = ("grok-1",)
    layer_norms = ("attn_norm", "ffn_norm", "attn_output_norm", "layer_output_norm")

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        """The first files have none of these keys. The defaults are xAI's numbers."""
        return super().read_config(keys) | {
            "attn_output_multiplier": keys.get("attention.output_scale", 128**-0.5),
            "max_attn_value": keys.get("attn_logit_softcapping"),
            "embedding_multiplier_scale": keys.get("embedding_scale", 6144**0.5),
            "output_multiplier_scale": keys.get("logit_scale", 3**-0.5),
        }
