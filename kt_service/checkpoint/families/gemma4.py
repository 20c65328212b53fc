"""Gemma 4's language model with experts: a dense MLP beside them, and windowed and full layers with unlike heads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from kt_service.checkpoint.config import ConfigFile, ModelConfig, RopeConfig
from kt_service.checkpoint.cuts import MixerCuts, Rank
from kt_service.checkpoint.families.family import FUSED_PARAMETERS, Family, Parts, Shapes
from kt_service.checkpoint.families.keys import common_fields, read_activation, sliding_layers

ROOTS = ("model.language_model", "model")
UNREAD = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")
ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
DEFAULTS = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    """The usual fields describe the heads of the windowed layers."""

    full_head_dim: int
    full_kv_heads: int
    full_rope: RopeConfig
    keys_are_values: bool  # in the full layers, k_proj also gives the values
    logit_cap: float  # logits become cap * tanh(logit / cap); 0 is no cap

    def of_layer(self, layer: int) -> ModelConfig:
        if self.window_of(layer):
            return self
        return replace(self, head_dim=self.full_head_dim, num_kv_heads=self.full_kv_heads, rope=self.full_rope)


class Gemma4(Family):
    model_types = ("gemma4", "gemma4_text")
    model = "gemma4:Gemma4"
    config: Gemma4Config

    layer_norms = (
        *("input_layernorm", "post_attention_layernorm"),
        *("pre_feedforward_layernorm", "pre_feedforward_layernorm_2"),  # of the dense MLP, and of the experts
        *("post_feedforward_layernorm_1", "post_feedforward_layernorm_2", "post_feedforward_layernorm"),
    )
    router = "router.proj"
    router_scale = "router.scale"
    expert_scales = "router.per_expert_scale"
    layer_scale = "layer_scalar"
    experts = "experts"
    shared_expert = "mlp"
    trained_roots = ROOTS
    fused_experts: Mapping[str, Parts] = {experts: FUSED_PARAMETERS}

    def __init__(self, config: ModelConfig, stored: Collection[str] = ()) -> None:
        super().__init__(config, stored)
        self._find_root(stored, ROOTS[::-1] if config.model_type == "gemma4_text" else ROOTS, self.layer_scale)
        if not any(".experts.0." in name for name in stored):  # quantised releases have them one by one
            self.expert_stacks = ("experts.gate_up_proj", "experts.down_proj")

    @staticmethod
    def read_config(file: ConfigFile) -> ModelConfig:
        if not file.flag("enable_moe_block"):
            raise file.error("enable_moe_block is false, so this Gemma 4 is dense; use one with experts, as 26B-A4B")
        file.require("hidden_size_per_layer_input", 0)
        file.require("num_kv_shared_layers", 0)
        file.require("attention_bias", False)
        if file.get("use_bidirectional_attention") != "vision":  # which concerns only an image's tokens
            file.require("use_bidirectional_attention", None)
        file = file.with_defaults(**DEFAULTS, rope_parameters=ROPES).with_spellings(num_experts_per_tok="top_k_experts")
        common = common_fields(file)
        layers = common["num_layers"]
        sliding = sliding_layers(file, default=[n % 6 < 5 and n < layers - 1 for n in range(layers)])
        full_head_dim, full_kv_heads = _read_full_heads(file, sliding, common["head_dim"], common["num_kv_heads"])
        if common["num_heads"] % full_kv_heads:
            raise file.error(f"num_global_key_value_heads must divide the {common['num_heads']} attention heads")
        common |= {
            "rope": _read_rope(file, "sliding_attention", common["head_dim"]),
            "attention_scale": 1.0,
            "activation": read_activation(file, "hidden_activation"),
        }
        return Gemma4Config(
            **common,
            qk_norm="head",
            windows=tuple(file.count("sliding_window", default=512) if slides else 0 for slides in sliding),
            shared_width=file.count("intermediate_size"),
            embedding_scale=common["hidden_size"] ** 0.5,
            full_head_dim=full_head_dim,
            full_kv_heads=full_kv_heads,
            full_rope=_read_rope(file, "full_attention", full_head_dim),
            keys_are_values=file.flag("attention_k_eq_v"),
            logit_cap=file.limit("final_logit_softcapping"),
            prescaled_layers=tuple(file.counts("prescaled_expert_layers")),
        )

    def value_part(self, layer: int) -> str:
        return "k_proj" if self.config.keys_are_values and not self.config.window_of(layer) else "v_proj"

    def mixer_shapes(self, layer: int) -> Shapes:
        shapes = super().mixer_shapes(layer)
        if self.value_part(layer) != "v_proj":
            del shapes[f"{self.attention}.v_proj.weight"]
        return shapes

    def mixer_cuts(self, layer: int, rank: Rank) -> MixerCuts:
        cuts, counts = super().mixer_cuts(layer, rank)
        return cuts, counts if self.config.window_of(layer) else {"full_kv_heads": counts["num_kv_heads"]}

    def feed_shapes(self, layer: int) -> Shapes:
        shapes = super().feed_shapes(layer) | {self.router_scale: (self.config.hidden_size,), self.layer_scale: (1,)}
        if layer not in self.config.prescaled_layers:
            shapes[self.expert_scales] = (self.config.num_experts,)
        return shapes

    def skips(self, name: str) -> bool:
        return name.startswith(UNREAD) or super().skips(name)


def _read_full_heads(file: ConfigFile, sliding: list[bool], head_dim: int, kv_heads: int) -> tuple[int, int]:
    """Their size, and the count of KV heads. The release has a key for each, and transformers saves them by layer."""
    if not isinstance(by_layer := file.get("per_layer_config"), dict):
        if file.flag("attention_k_eq_v"):
            kv_heads = file.count("num_global_key_value_heads", default=kv_heads)
        return file.count("global_head_dim", default=512), kv_heads
    if not by_layer:
        return head_dim, kv_heads
    first, own = next(iter(by_layer.items()))
    expected = {str(layer).lstrip("0"): own for layer, slides in enumerate(sliding) if not slides}
    is_alike = {key.lstrip("0"): value for key, value in by_layer.items()} == expected
    if not is_alike or not isinstance(own, dict) or own.keys() - {"head_dim", "num_key_value_heads"}:
        raise file.error("per_layer_config may only give all full layers one head_dim and num_key_value_heads")
    return (
        file.count(f"per_layer_config.{first}.head_dim", default=head_dim),
        file.count(f"per_layer_config.{first}.num_key_value_heads", default=kv_heads),
    )


def _read_rope(file: ConfigFile, layer_type: str, head_dim: int) -> RopeConfig:
    section = f"rope_parameters.{layer_type}"
    file.require(f"{section}.factor", 1)
    theta, share = file.number(f"{section}.rope_theta"), 1.0
    if file.get(f"{section}.rope_type") != "default":
        file.require(f"{section}.rope_type", "proportional")
        share = min(1, file.number(f"{section}.partial_rotary_factor", default=1))
    return RopeConfig(head_dim, theta, still_pairs=head_dim // 2 - int(share * head_dim // 2))
