"""Gemma 4 with experts. Its usual keys describe the full layers' heads, and a tensor says which pairs RoPE rotates."""

from collections import ChainMap
from dataclasses import replace
from typing import Any

import numpy as np

from kt_service.checkpoint.families import gemma4
from kt_service.checkpoint.gguf.families.architecture import MLP_PARTS, Architecture, Config
from kt_service.checkpoint.gguf.families.metadata import CONVERT_AGAIN, Metadata
from kt_service.checkpoint.layouts import FLOATS

ROPE_DIVISORS = "rope_freqs.weight"
PUBLISHED_ROTATED_SHARE = 0.25
NO_ROTATION = 1e20  # a divisor from this size on stops a pair


class Gemma4(Architecture):
    name = "gemma4"
    model_types = ("gemma4", "gemma4_text")
    layer_norms = (
        *("attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2"),
        *("post_ffw_norm_1", "post_ffw_norm_2", "post_ffw_norm"),
    )
    in_config = (ROPE_DIVISORS,)
    family: gemma4.Gemma4

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        keys.require("attention.shared_kv_layers", 0)
        keys.require("embedding_length_per_layer_input", 0)
        keys.require("rope.scaling.factor", 0, 1)
        head_dim, full_head_dim = keys.count("attention.key_length_swa"), keys.count("attention.key_length")
        keys.require("rope.dimension_count_swa", head_dim)
        keys.require("rope.dimension_count", full_head_dim)
        own = {"attention.head_count_kv": 1, "attention.sliding_window_pattern": None, "final_logit_softcapping": None}
        config = super().read_config(_overridden(keys, own))
        layers = range(config["num_hidden_layers"])
        sliding = _of_each_layer(keys, "attention.sliding_window_pattern", len(layers))
        kv_heads = _of_each_layer(keys, "attention.head_count_kv", len(layers))
        windowed, full = ([layer for layer in layers if bool(sliding[layer]) == kind] for kind in (True, False))
        full_heads = {"head_dim": full_head_dim}
        downs = {layer: keys.tensors.get(f"blk.{layer}.ffn_down_exps.weight") for layer in layers}
        return config | {
            "enable_moe_block": True,
            "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
            "sliding_window": keys.count("attention.sliding_window"),
            "head_dim": head_dim,
            "num_key_value_heads": kv_heads[(windowed or full)[0]],
            "per_layer_config": {str(layer): full_heads | {"num_key_value_heads": kv_heads[layer]} for layer in full},
            "attention_k_eq_v": not any(f"blk.{n}.attn_{v}.weight" in keys.tensors for n in full for v in ("v", "qkv")),
            "rope_theta": None,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 1e4)},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": config["rope_theta"],
                    "partial_rotary_factor": _rotated_share(keys, full_head_dim // 2),
                },
            },
            "final_logit_softcapping": keys.get("final_logit_softcapping"),
            # There, ffn_down_exps.scale is the product of the expert's scale and of NVFP4's factor.
            "prescaled_expert_layers": [n for n, down in downs.items() if down and down.dtype == "NVFP4"] or None,
        }

    def layer_names(self) -> dict[str, str]:
        family = self.family
        return super().layer_names() | {
            **{f"mlp.{ours}": theirs for ours, theirs in zip(family.mlp_parts, MLP_PARTS, strict=True)},
            family.router_scale: "ffn_gate_inp.scale",
            family.expert_scales: "ffn_down_exps.scale",
            family.layer_scale: "layer_output_scale.weight",
        }


def _overridden(keys: Metadata, values: dict[str, Any]) -> Metadata:
    named = {f"{keys.architecture}.{key}": value for key, value in values.items()}
    return replace(keys, values=ChainMap(named, keys.values))  # type: ignore[arg-type]


def _of_each_layer(keys: Metadata, key: str, layers: int) -> list[Any]:
    values = keys.get(key)
    if values is None or (isinstance(values, list) and len(values) != layers):
        raise keys.error(f"{keys.architecture}.{key} must have a value for each of {layers} layers; {CONVERT_AGAIN}")
    return values if isinstance(values, list) else [values] * layers


def _rotated_share(keys: Metadata, pairs: int) -> float:
    """The tensor divides each pair's frequency: by 1, and from some pair on by a huge number."""
    tensor = keys.tensors.get(ROPE_DIVISORS)
    if not tensor or tensor.dtype not in FLOATS or tensor.shape != (pairs,):
        raise keys.error(f"{ROPE_DIVISORS} must hold {pairs} numbers; {CONVERT_AGAIN}")
    if not (divisors := tensor.read()).any():  # a plan of a file on the hub has only its header
        return PUBLISHED_ROTATED_SHARE
    rotated = int(np.count_nonzero(divisors == 1))
    if not rotated or not (divisors[rotated:] >= NO_ROTATION).all():
        raise keys.error(f"{ROPE_DIVISORS} scales RoPE's frequencies, which is not supported; use a model without that")
    return min(1, (rotated + 0.5) / pairs)  # the family rounds its product with the pairs down
