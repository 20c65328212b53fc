"""XVERSE-MoE: ordinary attention, and shared experts in every layer."""

from kt_service.checkpoint.config import ConfigFile, ModelConfig, Routing
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.families.keys import common_fields


class Xverse(Family):
    model_types = ("xverse",)
    router = "mlp.router"

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        if file.get("num_experts") is None:
            raise file.error("num_experts is missing, so this XVERSE model is dense; use an XVERSE-MoE model")
        common, biased = common_fields(file), file.flag("attention_bias")
        return ModelConfig(
            **common,
            qkv_bias=biased,
            out_bias=biased,
            routing=Routing(file.flag("norm_topk_prob", default=True)),  # as ports of XVERSE's code do; SGLang does not
            shared_width=file.count("num_shared_experts", default=0, least=0) * common["expert_width"],
        )
