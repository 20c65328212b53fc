"""What an architecture of llama.cpp must say about itself. The defaults are the keys and names that most share."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from kt_service.checkpoint.families.family import Family, HeadNames
from kt_service.checkpoint.gguf.families.metadata import Metadata
from kt_service.checkpoint.gguf.weights import UNCHANGED, Changes, Order

Config = dict[str, Any]  # as in config.json; None leaves a key out

# Keys that change the equations and that no family of ours has, each with the values that change nothing.
NEUTRAL_VALUES = {
    "attention.causal": (True,),
    "attention.temperature_scale": (0,),
    "attention.temperature_length": (0,),
    "attention.rope_pattern": (True,),
    "attention.sliding_window_pattern": (),
    "final_logit_softcapping": (0,),
    "rope.scale_linear": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
SCORING_FUNCTIONS = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
MLP_PARTS = ("ffn_gate", "ffn_up", "ffn_down")


class Architecture:
    name: str  # the value of general.architecture
    model_types: tuple[str, ...]  # the first, unless `read_config` chooses another
    implied: Mapping[str, Any] = {}  # the config's keys that llama.cpp fixes for the architecture
    in_config: tuple[str, ...] = ()  # tensors that are no weights, and that `read_config` reads

    # GGUF's names within a layer:
    layer_norms: tuple[str, ...] = ("attn_norm", "ffn_norm")  # in the order of the family's
    attention: Mapping[str, str] = {
        **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"{part}_norm": f"attn_{part}_norm" for part in "qk"},
        "o_proj": "attn_output",
        "sinks": "attn_sinks.weight",
    }
    merged: Mapping[str, tuple[str, ...]] = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}  # stacks that some files have
    pairs_rope_halves = False  # in each head of q and k, the rows of the two halves alternate

    def __init__(self, family: Family) -> None:
        self.family, self.config = family, family.config

    @classmethod
    def read_config(cls, keys: Metadata) -> Config:
        for key, values in NEUTRAL_VALUES.items():
            keys.require(key, *values)
        if "prism.hadamard.version" in keys.values:
            raise keys.error("weights with a Hadamard rotation are not supported; use a release without one")
        hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
        head_dim = keys.count("attention.key_length", hidden // heads)
        if cls.pairs_rope_halves:
            keys.require("rope.dimension_count", head_dim)
        layers, mtp_layers = _layer_counts(keys)
        return {
            "model_type": cls.model_types[0],
            "vocab_size": keys.size("token_embd.weight", axis=-2),
            "tie_word_embeddings": "output.weight" not in keys.tensors,
            "hidden_size": hidden,
            "num_hidden_layers": layers,
            "num_nextn_predict_layers": mtp_layers,
            "max_position_embeddings": keys.count("context_length"),
            "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
            "num_attention_heads": heads,
            "num_key_value_heads": keys.count("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "partial_rotary_factor": _share(keys.count("rope.dimension_count", head_dim), head_dim),
            "rope_theta": keys.number("rope.freq_base", 1e4),
            "rope_scaling": cls.read_rope_scaling(keys),
            "attention_bias": keys.has("attn_q.bias") or keys.has("attn_qkv.bias"),
            "num_experts": keys.count("expert_count"),
            "num_experts_per_tok": keys.count("expert_used_count"),
            "intermediate_size": keys.get("feed_forward_length"),
            "moe_intermediate_size": keys.size("ffn_down_exps.weight", "ffn_down.0.weight"),
            **cls.implied,
        }

    @classmethod
    def read_rope_scaling(cls, keys: Metadata) -> Config | None:
        kind, factor = keys.get("rope.scaling.type", "linear"), keys.number("rope.scaling.factor", 0)
        if kind == "none" or (kind in ("linear", "yarn") and factor in (0, 1)):
            return None
        if kind != "yarn":
            raise keys.error(f"RoPE scaling of type {kind!s:.80} is not supported; use a model with YaRN or none")
        options = {
            "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
            "attention_factor": keys.get("rope.scaling.yarn_attn_factor"),
            **{key: keys.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")},
        }
        return {"rope_type": "yarn", "factor": factor} | {k: v for k, v in options.items() if v is not None}

    def top_names(self) -> dict[str, str]:
        """GGUF's names for the modules and tensors outside the layers."""
        family = self.family
        return {family.embedding: "token_embd", family.head_norm: "output_norm", family.head: "output"}

    def head_names(self, prefix: str) -> dict[str, str]:
        """The same for the family of an MTP head, which must have one projection."""
        own = cast(HeadNames, self.family.mtp)
        names = {own.embedding_norm: "enorm", own.state_norm: "hnorm", own.projections[0]: "eh_proj"}
        names[self.family.head_norm] = "shared_head_norm"
        return {ours: f"{prefix}.{theirs}" for ours, theirs in names.items()}

    def layer_names(self) -> dict[str, str]:
        """GGUF's names for the modules and tensors within a layer."""
        family = self.family
        names = dict(zip(family.layer_norms, self.layer_norms, strict=True))
        names |= {f"{family.attention}.{ours}": theirs for ours, theirs in self.attention.items()}
        for ours, theirs in zip(family.mlp_parts, MLP_PARTS, strict=True):
            names |= {f"mlp.{ours}": theirs, f"{family.shared_expert}.{ours}": f"{theirs}_shexp"}
        router = {
            family.router: "ffn_gate_inp",
            family.shared_gate: "ffn_gate_inp_shexp",
            family.choice_bias: "exp_probs_b.bias",
        }
        return names | {ours: theirs for ours, theirs in router.items() if ours}

    def changes(self, name: str) -> Changes:
        """What the conversion did to a tensor. `name` is GGUF's, without its layer and its `.weight` or `.bias`."""
        if self.pairs_rope_halves and name in ("attn_q", "attn_k"):
            return Changes(rows=Order(outer=self.config.head_dim // 2, inner=2))
        return UNCHANGED

    def pieces(self, name: str) -> Mapping[str, np.ndarray]:
        """If the conversion dealt a matrix's rows out between two tensors: each one's rows, the larger's first."""
        return {}


def read_routing(keys: Metadata, scoring: str) -> Config:
    """The keys of DeepSeek's plan, which others took over. `scoring` is for files that name no function."""
    keys.require("expert_gating_func", 0, *SCORING_FUNCTIONS)
    return {
        "n_routed_experts": keys.count("expert_count"),
        "n_shared_experts": keys.count("expert_shared_count", 0, least=0),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, least=0),
        "scoring_func": SCORING_FUNCTIONS.get(keys.get("expert_gating_func"), scoring),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        "n_group": keys.count("expert_group_count", 0, least=0) or 1,
        "topk_group": keys.count("expert_group_used_count", 0, least=0) or 1,
    }


def _layer_counts(keys: Metadata) -> tuple[int, int]:
    """`block_count` includes the MTP layers, except in files that announce such layers and were written without."""
    blocks, mtp_layers = keys.count("block_count"), keys.count("nextn_predict_layers", 0, least=0)
    if keys.has_layer(blocks - 1) and not keys.has("nextn.eh_proj.weight"):
        mtp_layers = 0
    if not keys.has_layer(last := blocks - mtp_layers - 1) or blocks > len(keys.tensors):
        raise keys.error(f"block_count is {blocks}, but there is no layer {last}; download the file again")
    return blocks - mtp_layers, mtp_layers


def _share(part: int, whole: int) -> float:
    """A fraction that gives the part again when its product with the whole is rounded down."""
    return part / whole if int(whole * (part / whole)) == part else (part + 0.25) / whole
