"""MiniMax-M2: Mixtral's names, with sigmoid routing, norms across all heads of q and k, and partial RoPE."""

from kt_service.checkpoint.config import ConfigFile, ModelConfig, Routing
from kt_service.checkpoint.families.keys import common_fields, read_rope
from kt_service.checkpoint.families.mixtral import Mixtral

THETA = 5e6


class MiniMaxM2(Mixtral):
    model_types = ("minimax_m2",)
    choice_bias = "block_sparse_moe.e_score_correction_bias"

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        file.require("use_qk_norm", True)
        file.require("qk_norm_type", "per_layer")
        file.require("scoring_func", "sigmoid")
        file.require("use_routing_bias", True)
        file.require("shared_intermediate_size", 0)
        file.require("sliding_window", None)
        if set(file.counts("attn_type_list")) - {1}:
            raise file.error("attn_type_list with linear attention is not supported; use a model in which all are 1")
        file = file.with_defaults(head_dim=128).with_spellings(num_nextn_predict_layers="num_mtp_modules")
        common = common_fields(file, default_theta=THETA)
        rope_dims, head_dim = file.count("rotary_dim", default=common["rope"].dims), common["head_dim"]
        if rope_dims > head_dim or common["rope"].dims not in (rope_dims, head_dim):
            raise file.error(f"rotary_dim must agree with head_dim and partial_rotary_factor, and is {rope_dims}")
        common["rope"] = read_rope(file, rope_dims, THETA)
        return ModelConfig(**common, qk_norm="whole", routing=Routing(scores="sigmoid"))
