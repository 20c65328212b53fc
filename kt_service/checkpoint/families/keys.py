"""The config keys that most families share, in their published spellings and in those of transformers 5."""

import math
from typing import Any

from kt_service.checkpoint.config import ConfigFile, RopeConfig, Routing, Yarn

ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
LAYER_TYPES = ("full_attention", "sliding_attention")

MAX_LAYERS = 1024  # as in the engine


def common_fields(file: ConfigFile, head_dim: int | None = None, default_theta: float = 1e4) -> dict[str, Any]:
    """Fields of `ModelConfig`, for a family to add to or replace."""
    hidden, heads = map(file.count, ("hidden_size", "num_attention_heads"))
    layers = file.count("num_hidden_layers", most=MAX_LAYERS)
    head_dim = head_dim or file.count("head_dim", default=hidden // heads)
    rotated = file.number("rope_parameters.partial_rotary_factor", "partial_rotary_factor", default=1)
    if rotated > 1:
        raise file.error(f"partial_rotary_factor must be at most 1, not {rotated}")
    return {
        "model_type": file.get("model_type"),
        "vocab_size": file.count("vocab_size"),
        "hidden_size": hidden,
        "num_layers": layers,
        "mtp_layers": file.count("num_nextn_predict_layers", default=0, least=0),
        "max_positions": file.count("max_position_embeddings"),
        "eos_token_ids": eos_token_ids(file),
        "tied_embedding": file.flag("tie_word_embeddings"),
        "norm_eps": file.number("rms_norm_eps", default=1e-6),
        "num_heads": heads,
        "num_kv_heads": file.count("num_key_value_heads", default=heads),
        "head_dim": head_dim,
        "rope": read_rope(file, int(head_dim * rotated), default_theta),
        "attention_scale": head_dim**-0.5,
        "moe_layers": tuple(range(layers)),
        "num_experts": file.count("num_experts", "num_local_experts", "n_routed_experts"),
        "top_k": file.count("num_experts_per_tok", "moe_top_k"),
        "expert_width": file.count("moe_intermediate_size", "intermediate_size"),
        "activation": read_activation(file),
        "activation_limit": file.limit("swiglu_limit"),
    }


def dense_first_fields(file: ConfigFile) -> dict[str, Any]:
    """DeepSeek's plan, which others took over: some dense layers, then routed experts beside shared ones."""
    file.require("moe_layer_freq", 1)
    layers, dense_layers = file.count("num_hidden_layers"), file.count("first_k_dense_replace", least=0)
    if layers <= dense_layers:
        raise file.error(f"first_k_dense_replace is {dense_layers}, so {layers} layers have no experts; use more")
    return {
        "moe_layers": tuple(range(dense_layers, layers)),
        "dense_width": file.count("intermediate_size"),
        "shared_width": file.count("n_shared_experts", default=0, least=0) * file.count("moe_intermediate_size"),
    }


def sliding_layers(file: ConfigFile, default: list[bool]) -> list[bool]:
    """Whether each layer has a window."""
    if file.get("layer_types") is None:
        return default
    return [kind == "sliding_attention" for kind in file.of_each_layer("layer_types", LAYER_TYPES)]


def read_groups(file: ConfigFile, best: int) -> tuple[int, int, int]:
    """The last three fields of `Routing`."""
    experts, top_k, groups, kept = map(file.count, ("n_routed_experts", "num_experts_per_tok", "n_group", "topk_group"))
    if experts % groups or experts // groups < best:
        raise file.error(f"n_group must divide the {experts} experts into groups of at least {best}, not {groups}")
    if kept > groups or kept * experts // groups < top_k:
        raise file.error(f"topk_group must keep at least {top_k} experts and at most {groups} groups, not {kept}")
    return groups, kept, best


def sigmoid_routing(file: ConfigFile) -> Routing:
    """DeepSeek-V3's routing, which GLM took over."""
    file.require("scoring_func", "sigmoid")
    file.require("topk_method", "noaux_tc")
    renormalize = file.flag("norm_topk_prob", default=True)
    return Routing(renormalize, "sigmoid", file.number("routed_scaling_factor"), *read_groups(file, best=2))


def read_rope(file: ConfigFile, dims: int, default_theta: float = 1e4) -> RopeConfig:
    if dims < 2 or dims % 2:
        raise file.error(f"RoPE would rotate {dims} dimensions of each head, not an even number; check head_dim")
    theta = file.number("rope_scaling.rope_theta", "rope_parameters.rope_theta", "rope_theta", default=default_theta)
    return RopeConfig(dims, theta, read_yarn(file, rope_section(file)))


def rope_section(file: ConfigFile) -> str:
    return "rope_scaling" if file.get("rope_scaling") else "rope_parameters"


def read_yarn(file: ConfigFile, section: str) -> Yarn | None:
    if not isinstance(file.get(section) or {}, dict):
        raise file.error(f"{section} must be an object with a rope_type and a factor, not {file.get(section)!r}")
    kind = file.get(f"{section}.rope_type") or file.get(f"{section}.type") or "default"
    if kind == "default":
        return None
    if kind != "yarn":
        raise file.error(f"{section} of type {kind} is not supported; use a model with yarn or no RoPE scaling")
    factor = file.number(f"{section}.factor")
    magnitude = yarn_gain(factor)
    if file.get(f"{section}.mscale") and file.get(f"{section}.mscale_all_dim"):
        rotated, everywhere = (yarn_gain(factor, file.number(f"{section}.{k}")) for k in ("mscale", "mscale_all_dim"))
        magnitude = rotated / everywhere
    return Yarn(
        factor=factor,
        original_positions=file.count(f"{section}.original_max_position_embeddings", "max_position_embeddings"),
        beta_fast=file.number(f"{section}.beta_fast", default=32),
        beta_slow=file.number(f"{section}.beta_slow", default=1),
        truncate=file.flag(f"{section}.truncate", default=True),
        magnitude=file.number(f"{section}.attention_factor", default=magnitude),
    )


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def eos_token_ids(file: ConfigFile) -> tuple[int, ...]:
    ids = file.token_ids("eos_token_id")
    generation = file.path.with_name("generation_config.json")
    if file.path.name == "config.json" and generation.exists():  # a file beside a GGUF may be any model's
        ids = ids + ConfigFile(generation).token_ids("eos_token_id")
    return tuple(sorted(set(ids)))


def read_activation(file: ConfigFile, key: str = "hidden_act") -> str:
    name = str(file.get(key) or "silu")
    if name not in ACTIVATIONS:
        raise file.error(f"{key} {name} is not supported; use a model with one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
