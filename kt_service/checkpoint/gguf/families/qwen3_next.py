"""Qwen3-Next. It is converted as Qwen3.5 is, but its value heads keep their order."""

from collections.abc import Mapping

import numpy as np

from kt_service.checkpoint.families.qwen3_next import grouped_rows
from kt_service.checkpoint.gguf.families.qwen3_5_moe import Qwen35Moe
from kt_service.checkpoint.gguf.weights import Changes


class Qwen3Next(Qwen35Moe):
    name = "qwen3next"
    model_types = ("qwen3_next",)

    def layer_names(self) -> dict[str, str]:
        return super().layer_names() | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}

    def changes(self, name: str) -> Changes:
        return Changes(values=super().changes(name).values)

    def pieces(self, name: str) -> Mapping[str, np.ndarray]:
        """Only the first files have the matrix whole."""
        qkv, z, _, _ = grouped_rows(self.config.delta_net)
        return {"attn_qkv": qkv, "attn_gate": z} if name == "ssm_in" else {}
