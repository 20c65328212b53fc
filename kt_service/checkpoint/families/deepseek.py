"""The first DeepSeek-MoE: ordinary attention, dense first layers and shared experts."""

from kt_service.checkpoint.config import ConfigFile, ModelConfig, Routing
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.families.keys import common_fields, dense_first_fields


class Deepseek(Family):
    model_types = ("deepseek",)

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        file.require("scoring_func", "softmax")
        biased = file.flag("attention_bias")
        common = common_fields(file) | dense_first_fields(file.with_defaults(first_k_dense_replace=0))
        renormalize = file.flag("norm_topk_prob") and common["top_k"] > 1  # DeepSeek's code leaves a lone weight alone
        return ModelConfig(**common, qkv_bias=biased, out_bias=biased, routing=Routing(renormalize))
