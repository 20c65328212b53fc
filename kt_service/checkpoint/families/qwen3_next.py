"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's equations, with GatedDeltaNet's inputs grouped by key head."""

from collections.abc import Collection

import numpy as np

from kt_service.checkpoint.config import ConfigFile, ModelConfig
from kt_service.checkpoint.cuts import MixerCuts, Rank, rows_of
from kt_service.checkpoint.families.family import Shapes, under
from kt_service.checkpoint.families.qwen3_5_moe import DeltaNetConfig, Qwen35Config, Qwen35Moe, hybrid_fields
from kt_service.checkpoint.formats import PANEL_ROWS


class Qwen3Next(Qwen35Moe):
    model_types = ("qwen3_next",)
    model = "qwen3_5_moe:Qwen3Next"
    never_quantised = ("in_proj_ba",)
    trained_roots = ("model",)

    def __init__(self, config: ModelConfig, stored: Collection[str] = ()) -> None:
        """Without files to go by, it is as published."""
        super().__init__(config, stored or ("model.layers.0.mlp.gate.weight", "model.layers.0.mlp.experts.0."))

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        config = Qwen35Config(**hybrid_fields(file))
        for part, dim in ("key", config.delta_net.key_dim), ("value", config.delta_net.value_dim):
            if dim % PANEL_ROWS:  # the heads are regrouped with their FP8 scales
                raise file.error(f"linear_{part}_head_dim {dim} is not supported; use a multiple of {PANEL_ROWS}")
        return config

    def mixer_shapes(self, layer: int) -> Shapes:
        if layer not in self.config.recurrent_layers:
            return super().mixer_shapes(layer)
        net, hidden = self.config.delta_net, self.config.hidden_size
        inputs: Shapes = {
            "in_proj_qkvz.weight": (net.channels + net.value_width, hidden),
            "in_proj_ba.weight": (2 * net.value_heads, hidden),
        }
        others = {name: shape for name, shape in super().mixer_shapes(layer).items() if ".in_proj_" not in name}
        return under(self.delta_net, inputs) | others

    def mixer_cuts(self, layer: int, rank: Rank) -> MixerCuts:
        cuts, counts = super().mixer_cuts(layer, rank)
        if layer in self.config.recurrent_layers:
            groups = self.config.delta_net.key_heads
            for name, (rows, *_) in self.mixer_shapes(layer).items():
                if ".in_proj_" in name:
                    cuts[name] = rows_of(rank.share(groups, "GatedDeltaNet key heads"), rows // groups)
        return cuts, counts

    def trained_slices(self) -> dict[str, tuple[str, range]]:
        return {}


def grouped_rows(net: DeltaNetConfig) -> tuple[np.ndarray, ...]:
    """The rows of in_proj_qkvz that are Qwen3.5's qkv and z, and those of in_proj_ba that are its a and b."""

    def parts(*widths: int) -> list[np.ndarray]:
        by_key_head = np.arange(net.key_heads * sum(widths)).reshape(net.key_heads, -1)
        return [part.ravel() for part in np.split(by_key_head, np.cumsum(widths[:-1]), 1)]

    heads = net.value_heads // net.key_heads
    q, k, v, z = parts(net.key_dim, net.key_dim, heads * net.value_dim, heads * net.value_dim)
    b, a = parts(heads, heads)
    return np.concatenate((q, k, v)), z, a, b
