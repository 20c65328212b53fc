"""IBM Granite MoE: four multipliers, and a layer's experts stacked in two tensors."""

from collections.abc import Mapping

from kt_service.checkpoint.config import ConfigFile, ModelConfig
from kt_service.checkpoint.families.family import FUSED_PARAMETERS, Family, Parts
from kt_service.checkpoint.families.keys import common_fields


class GraniteMoe(Family):
    model_types = ("granitemoe",)
    router = "block_sparse_moe.router.layer"
    experts = "block_sparse_moe.experts"
    expert_stacks = ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")
    trained_modules: Mapping[str, str] = {"block_sparse_moe.router": router}
    fused_experts: Mapping[str, Parts] = {
        experts: FUSED_PARAMETERS,
        "block_sparse_moe.input_linear": {"weight": ("gate", "up")},  # in older releases of transformers
        "block_sparse_moe.output_linear": {"weight": ("down",)},
    }

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        file.require("attention_bias", False)
        common = common_fields(file)
        common["attention_scale"] = file.number("attention_multiplier", default=1)
        return ModelConfig(
            **common,
            embedding_scale=file.number("embedding_multiplier", default=1),
            residual_scale=file.number("residual_multiplier", default=1),
            logit_scale=1 / file.number("logits_scaling", default=1),
        )
