"""The architecture of DeepSeek-V2 and V3, Kimi-K2 and GLM-4.7-Flash."""

from collections.abc import Mapping

from kt_service.checkpoint.gguf.families.architecture import Architecture, Config, read_routing
from kt_service.checkpoint.gguf.families.metadata import Metadata

TYPE_OF_PRE_TOKENIZER = {"kimi-k2": "kimi_k2", "glm4": "glm4_moe_lite"}
# Older files do not say that V2 and V3 route within groups of experts. These are theirs, by hidden size and experts.
PUBLISHED_GROUPS = {(5120, 160): {"n_group": 8, "topk_group": 3}, (7168, 256): {"n_group": 8, "topk_group": 4}}


class Deepseek2(Architecture):
    name = "deepseek2"
    model_types = ("deepseek_v2", "deepseek_v3", "kimi_k2", "kimi_k25", "glm4_moe_lite")
    attention: Mapping[str, str] = {
        "q_proj": "attn_q",
        "q_a_proj": "attn_q_a",
        "q_a_layernorm": "attn_q_a_norm",
        "q_b_proj": "attn_q_b",
        "kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "kv_a_layernorm": "attn_kv_a_norm",
        "kv_b_proj": "attn_kv_b",
        "o_proj": "attn_output",
    }

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        scoring = "sigmoid" if keys.has("exp_probs_b.bias") else "softmax"
        config = super().read_config(keys) | read_routing(keys, scoring)
        if keys.get("expert_group_count") is None:
            config |= PUBLISHED_GROUPS.get((config["hidden_size"], config["num_experts"]), {})
        if config["scoring_func"] == "sigmoid":
            config["model_type"] = TYPE_OF_PRE_TOKENIZER.get(str(keys.pre_tokenizer), "deepseek_v3")
        elif config["n_group"] > 1:
            config["topk_method"] = "group_limited_greedy"

        # Where the heads' sizes have keys of their own, the usual ones describe the latent as a single head.
        suffix = "_mla" if keys.get("attention.key_length_mla") else ""
        rope_dims = keys.count("rope.dimension_count")
        return config | {
            "head_dim": None,
            "partial_rotary_factor": None,
            "num_key_value_heads": config["num_attention_heads"],
            "q_lora_rank": keys.count("attention.q_lora_rank") if keys.has("attn_q_a.weight") else None,
            "kv_lora_rank": keys.count("attention.kv_lora_rank"),
            "qk_rope_head_dim": rope_dims,
            "qk_nope_head_dim": keys.count(f"attention.key_length{suffix}", least=rope_dims + 1) - rope_dims,
            "v_head_dim": keys.count(f"attention.value_length{suffix}"),
        }

    @classmethod
    def read_rope_scaling(cls, keys: Metadata) -> Config | None:
        if not (yarn := super().read_rope_scaling(keys)):
            return None
        if keys.pre_tokenizer == "kimi-k2":  # files from before this key are of Kimi-K2, which has 1
            yarn.setdefault("beta_fast", 1.0)
        # The file has a tenth of mscale_all_dim, and every release gives mscale the same value.
        if mscale := round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0), 6):
            yarn |= {"mscale": mscale, "mscale_all_dim": mscale}
        return yarn
