"""Qwen's MoE models up to Qwen3, which differ only in options."""

from typing import Any

from kt_service.checkpoint.config import ConfigFile, ModelConfig, Routing
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.families.keys import common_fields, sliding_layers


class Qwen2Moe(Family):
    """Qwen1.5 and Qwen2 have biases on q, k and v, and a shared expert with a gate of its own."""

    model_types = ("qwen2_moe",)
    shared_expert = "mlp.shared_expert"
    shared_gate = "mlp.shared_expert_gate"

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        return ModelConfig(
            **_qwen_fields(file),
            qkv_bias=file.flag("qkv_bias", default=True),
            shared_width=file.count("shared_expert_intermediate_size"),
        )


class Qwen3Moe(Family):
    model_types = ("qwen3_moe",)

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        biased = file.flag("attention_bias")
        return ModelConfig(**_qwen_fields(file), qk_norm="head", qkv_bias=biased, out_bias=biased)


def _qwen_fields(file: ConfigFile) -> dict[str, Any]:
    # No release has windows, and versions of transformers disagree on the layers that would get one.
    file.require("use_sliding_window", False)
    if file.get("dual_chunk_attention_config"):
        raise file.error("dual_chunk_attention_config is not supported; use the model's own config, not config_1m.json")
    common = common_fields(file)
    if any(sliding_layers(file, default=[])):
        raise file.error("layer_types with sliding_attention is not supported; use a model without windows")
    dense, step = file.counts("mlp_only_layers"), file.count("decoder_sparse_step", default=1)
    moe_layers = tuple(n for n in range(step - 1, common["num_layers"], step) if n not in dense)
    if not moe_layers:
        raise file.error("mlp_only_layers and decoder_sparse_step leave no layer with experts; use an MoE model")
    return common | {
        "moe_layers": moe_layers,
        "dense_width": file.count("intermediate_size") if len(moe_layers) < common["num_layers"] else 0,
        "routing": Routing(file.flag("norm_topk_prob")),
    }
