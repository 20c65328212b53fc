"""GLM-4.5 to 4.7: DeepSeek-V3's experts and routing, after GQA with partial RoPE."""

from collections.abc import Collection
from typing import Self

from kt_service.checkpoint.config import ConfigFile, ModelConfig
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.families.keys import common_fields, dense_first_fields, sigmoid_routing


class Glm4Moe(Family):
    model_types = ("glm4_moe",)
    choice_bias = "mlp.gate.e_score_correction_bias"

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        file = file.with_defaults(
            rms_norm_eps=1e-5,
            partial_rotary_factor=0.5,
            first_k_dense_replace=1,
            n_shared_experts=1,
            n_group=1,
            topk_group=1,
            routed_scaling_factor=1,
            num_nextn_predict_layers=file.count("num_mtp_layers", default=1, least=0),
        )
        return ModelConfig(
            **common_fields(file) | dense_first_fields(file),
            qk_norm="head" if file.flag("use_qk_norm") else None,
            qkv_bias=file.flag("attention_bias"),
            routing=sigmoid_routing(file),
        )

    def head_family(self, stored: Collection[str] = ()) -> Self:
        return self._next_layer_as_head()
