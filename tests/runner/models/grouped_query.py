"""Random checkpoints of the grouped-query families, in their published names and config spellings.

Clamps, caps and windows are set low enough to be reached.
"""

import shutil
from functools import partial

import torch

from tests.runner.models.plain_decoders import load_plain
from tests.support.checkpoints import (
    COMMON,
    CONFIGS,
    RandomWeights,
    change_config,
    write_checkpoint,
    write_random_checkpoint,
)
from tests.support.parity import load_transformers, make_reference
from tests.support.releases import BLOCK_FP8, write_gpt_oss_release, write_release, write_twin

NOT_IN_TRANSFORMERS = ("deepseek", "xverse", "grok-1")
EXPERT_FORMATS = {"qwen3_moe": "fp8_block", "minimax_m2": "fp8_block", "glm4_moe": "fp8", "gpt_oss": "mxfp4"}


def _common(*without):
    return {key: value for key, value in COMMON.items() if key not in without}


SIZES = {"hidden_size": 192, "num_attention_heads": 6, "intermediate_size": 160, "tie_word_embeddings": False}
LLAMA = _common("attention_bias") | SIZES
FINE = LLAMA | {"moe_intermediate_size": 96}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PUBLISHED = {
    "mixtral": LLAMA | {"num_local_experts": 7, "sliding_window": 41},
    "olmoe": LLAMA | {"num_experts": 11, "norm_topk_prob": False, "attention_bias": False, "clip_qkv": 1.25},
    "qwen2_moe": FINE
    | {
        "num_experts": 11,
        "shared_expert_intermediate_size": 224,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "use_sliding_window": False,
        "sliding_window": 8,
        "max_window_layers": 1,
    },
    "qwen3_moe": FINE
    | {
        "num_hidden_layers": 6,
        "head_dim": 48,
        "num_experts": 7,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "attention_bias": False,
        "rope_scaling": YARN,
    },
    "gpt_oss": COMMON
    | CONFIGS["gpt_oss"]
    | {
        "sliding_window": 23,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 1.0, "truncate": False},
    },
    "glm4_moe": FINE
    | {
        "head_dim": 48,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 12,
        "n_shared_experts": 3,
        "n_group": 3,
        "topk_group": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
    },
    "minimax_m2": LLAMA
    | {
        "head_dim": 48,
        "rotary_dim": 24,
        "num_local_experts": 7,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "shared_intermediate_size": 0,
        "attn_type_list": [1, 1, 1],
        "sliding_window": None,
        "num_mtp_modules": 3,
    },
    "deepseek": FINE
    | {
        "n_routed_experts": 11,
        "n_shared_experts": 3,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "norm_topk_prob": False,
        "scoring_func": "softmax",
        "attention_bias": False,
    },
    "xverse": _common("num_experts_per_tok", "num_key_value_heads", "attention_bias")
    | SIZES
    | {"hidden_size": 320, "num_attention_heads": 4, "num_experts": 11, "moe_top_k": 5, "num_shared_experts": 3},
    "grok-1": _common("hidden_act", "rope_theta", "rope_scaling", "attention_bias")
    | SIZES
    | {
        "num_experts": 7,
        "attn_output_multiplier": 0.3,
        "max_attn_value": 2.0,
        "embedding_multiplier_scale": 5.0,
        "output_multiplier_scale": 0.4,
        "tie_word_embeddings": True,
    },
    "dbrx": {key: COMMON[key] for key in ("vocab_size", "eos_token_id", "torch_dtype")}
    | {
        "d_model": 192,
        "n_heads": 6,
        "n_layers": 3,
        "max_seq_len": 2048,
        "attn_config": {"clip_qkv": 1.5, "kv_n_heads": 2, "rope_theta": 500},
        "ffn_config": {"ffn_hidden_size": 160, "moe_num_experts": 7, "moe_top_k": 5},
        "tie_word_embeddings": False,
    },
}
DENSE_LAYERS = {"qwen3_moe": (0, 2, 3, 4), "glm4_moe": (0,), "deepseek": (0,)}


def published_config(family, **changes):
    return {"model_type": family} | PUBLISHED[family] | changes


def write_model(folder, family, **changes):
    """In BF16, in shards."""
    config = published_config(family, **changes)
    if family == "gpt_oss":
        return write_random_checkpoint(folder, family, **config)
    weights = {"dbrx": _dbrx, "grok-1": _grok}.get(family, _llama_like)(config)
    return write_checkpoint(folder, config, weights, shards=3)


def write_family(root, family):
    """Its folder, in the format of its release, and a function from texts to their reference."""
    folder = twin = original = write_model(root / "original", family)
    if family in EXPERT_FORMATS:
        folder = root / "release"
        if family == "gpt_oss":
            exact = write_gpt_oss_release(original, folder)
        elif family == "glm4_moe":
            exact = write_release(original, folder, "channel fp8")
        else:
            exact = write_release(original, folder, "block fp8", quantization=BLOCK_FP8)
        twin = write_twin(original, root / "twin", exact)
    if family == "dbrx":  # transformers overlooks attn_config.rope_theta
        theta = PUBLISHED["dbrx"]["attn_config"]["rope_theta"]
        twin = change_config(shutil.copytree(original, root / "twin"), rope_theta=theta)
    load = load_plain if family in NOT_IN_TRANSFORMERS else load_transformers
    return folder, partial(make_reference, twin, load=load)


def _attention(weights, name, config, qkv_bias=False, out_bias=False):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    for part, rows in zip("qkv", (queries, keys, keys), strict=True):
        weights.linear(f"{name}.{part}_proj", rows, hidden, bias=qkv_bias)
    weights.linear(f"{name}.o_proj", hidden, queries, gain=2, bias=out_bias)
    if config["model_type"] in ("olmoe", "minimax_m2", "qwen3_moe", "glm4_moe"):
        whole = config["model_type"] in ("olmoe", "minimax_m2")
        weights.norm(f"{name}.q_norm", queries if whole else head_dim)
        weights.norm(f"{name}.k_norm", keys if whole else head_dim)


def _llama_like(config):
    family, hidden, weights = config["model_type"], config["hidden_size"], RandomWeights()
    weights.linear("model.embed_tokens", config["vocab_size"], hidden, gain=6)
    weights.norm("model.norm", hidden)
    weights.linear("lm_head", config["vocab_size"], hidden, gain=2)
    biased = config.get("attention_bias", False)
    for number in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        layer = f"model.layers.{number}"
        weights.norm(f"{layer}.input_layernorm", hidden)
        weights.norm(f"{layer}.post_attention_layernorm", hidden)
        _attention(
            weights, f"{layer}.self_attn", config, biased or family == "qwen2_moe", biased and family != "glm4_moe"
        )
        if number in DENSE_LAYERS.get(family, ()):
            weights.mlp(f"{layer}.mlp", hidden, config["intermediate_size"])
        elif family in ("mixtral", "minimax_m2"):
            _mixtral_moe(weights, f"{layer}.block_sparse_moe", config)
        else:
            _moe(weights, f"{layer}.mlp", config)
    return weights


def _mixtral_moe(weights, name, config):
    hidden, experts = config["hidden_size"], config["num_local_experts"]
    weights.linear(f"{name}.gate", experts, hidden, gain=2)
    for expert in range(experts):
        weights.mlp(f"{name}.experts.{expert}", hidden, config["intermediate_size"], ("w1", "w3", "w2"))
    if config["model_type"] == "minimax_m2":
        weights.normal(f"{name}.e_score_correction_bias", experts, deviation=0.3, dtype=torch.float32)


def _moe(weights, name, config):
    family, hidden = config["model_type"], config["hidden_size"]
    experts = config.get("num_experts") or config["n_routed_experts"]
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    weights.linear(f"{name}.{'router' if family == 'xverse' else 'gate'}", experts, hidden, gain=1.5)
    for expert in range(experts):
        weights.mlp(f"{name}.experts.{expert}", hidden, width)
    if shared := config.get("n_shared_experts") or config.get("num_shared_experts"):
        weights.mlp(f"{name}.shared_experts", hidden, shared * width)
    if family == "qwen2_moe":
        weights.mlp(f"{name}.shared_expert", hidden, config["shared_expert_intermediate_size"])
        weights.linear(f"{name}.shared_expert_gate", 1, hidden, gain=2)
    if family == "glm4_moe":
        weights.normal(f"{name}.gate.e_score_correction_bias", experts, deviation=0.3, dtype=torch.float32)


def _grok(config):
    hidden, experts, weights = config["hidden_size"], config["num_experts"], RandomWeights()
    weights.linear("model.embed_tokens", config["vocab_size"], hidden, gain=3)
    weights.norm("model.norm", hidden, "scale")
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        for norm in ("pre_attn", "post_attn", "pre_moe", "post_moe"):
            weights.norm(f"{layer}.{norm}_norm", hidden, "scale")
        _attention(weights, f"{layer}.attn", config)
        weights.linear(f"{layer}.moe_block.gate", experts, hidden, gain=2)
        for expert in range(experts):
            parts = ("linear", "linear_v", "linear_1")
            weights.mlp(f"{layer}.moe_block.experts.{expert}", hidden, config["intermediate_size"], parts)
    return weights


def _dbrx(config):
    hidden, ffn, weights = config["d_model"], config["ffn_config"], RandomWeights()
    keys = config["attn_config"]["kv_n_heads"] * hidden // config["n_heads"]
    weights.linear("transformer.wte", config["vocab_size"], hidden, gain=6)
    weights["transformer.wte.weight"] += 0.3  # a mean, which LayerNorm takes away and an RMS norm would not
    weights.norm("transformer.norm_f", hidden)
    weights.linear("lm_head", config["vocab_size"], hidden, gain=2)
    for number in range(config["n_layers"]):
        layer = f"transformer.blocks.{number}"
        weights.norm(f"{layer}.norm_attn_norm.norm_1", hidden)
        weights.norm(f"{layer}.norm_attn_norm.norm_2", hidden)
        weights.linear(f"{layer}.norm_attn_norm.attn.Wqkv", hidden + 2 * keys, hidden)
        weights.linear(f"{layer}.norm_attn_norm.attn.out_proj", hidden, hidden, gain=2)
        weights.linear(f"{layer}.ffn.router.layer", ffn["moe_num_experts"], hidden, gain=2)
        for part in ("w1", "v1", "w2"):
            rows = ffn["moe_num_experts"] * ffn["ffn_hidden_size"]
            weights.normal(f"{layer}.ffn.experts.mlp.{part}", rows, hidden, deviation=hidden**-0.5)
    return weights
