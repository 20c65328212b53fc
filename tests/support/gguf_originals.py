"""Small random checkpoints of every family that llama.cpp has, with only such options as a GGUF can state."""

from pathlib import Path

import torch

from kt_service.checkpoint.families import FAMILIES, read_config
from tests.runner.models.ngrams import NGRAM_CONFIG, add_table
from tests.support.checkpoints import COMMON, RandomWeights, write_checkpoint, write_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
SHARED = {key: value for key, value in COMMON.items() if key != "rope_scaling"} | {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "intermediate_size": 160,
    "tie_word_embeddings": False,
}
# Every matrix's rows are then whole blocks of 256, as the K and IQ types need.
WIDE = {"hidden_size": 256, "intermediate_size": 768, "moe_intermediate_size": 512, "head_dim": 128, "q_lora_rank": 256}
WIDE |= {"shared_expert_intermediate_size": 768, "kv_lora_rank": 512, "v_head_dim": 128, "qk_nope_head_dim": 64}
WIDE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "o_lora_rank": 128, "global_head_dim": 256}
WIDE |= {"ple_embed_dim": 256, "heads_per_ngram": 4}  # llama.cpp takes only the hidden size
FINE = SHARED | {"moe_intermediate_size": 96}
DENSE_FIRST = FINE | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 9, "n_shared_experts": 2}
GROUPED = {"n_group": 3, "topk_group": 2, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
MLA = DENSE_FIRST | {
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 160,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}
V2 = MLA | {"scoring_func": "softmax", "norm_topk_prob": False, "routed_scaling_factor": 1.7}
V2 |= {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
V3 = MLA | GROUPED | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
V3 |= {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
HYBRID = FINE | {
    "num_experts": 7, "head_dim": 64, "shared_expert_intermediate_size": 224, "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4,
}  # fmt: skip
MROPE = {"rope_parameters": {"rope_theta": 5000.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}}
ONE_GROUP = {"n_group": 1, "topk_group": 1}


def _named(model_type: str, model_class: str, config: dict, **more) -> dict:
    return config | more | {"model_type": model_type, "architectures": [f"{model_class}ForCausalLM"]}


CONFIGS = {
    "granitemoe": _named(
        "granitemoe", "GraniteMoe", SHARED, num_local_experts=7, tie_word_embeddings=True, attention_multiplier=0.125,
        embedding_multiplier=3.0, residual_multiplier=0.6, logits_scaling=2.5,
    ),
    "mixtral": _named("mixtral", "Mixtral", SHARED, num_local_experts=7, sliding_window=None),
    "olmoe": _named("olmoe", "Olmoe", SHARED, num_experts=7, num_key_value_heads=4, norm_topk_prob=False),
    "qwen2_moe": _named(
        "qwen2_moe", "Qwen2Moe", FINE, num_experts=7, shared_expert_intermediate_size=224, norm_topk_prob=False
    ),
    "qwen3_moe": _named(
        "qwen3_moe", "Qwen3Moe", FINE, num_experts=7, head_dim=48, norm_topk_prob=True, rope_scaling=YARN
    ),
    "qwen3_5_moe": _named("qwen3_5_moe_text", "Qwen3_5Moe", HYBRID | MROPE),
    "qwen3_next": _named("qwen3_next", "Qwen3Next", HYBRID, partial_rotary_factor=0.25, norm_topk_prob=True),
    "qwen4_exp": _named(
        "qwen4_exp_text", "Qwen4Exp", HYBRID | MROPE, output_gate_type="sigmoid", hc_count=4, hc_lowrank=96,
        indexer_n_heads=3, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=2048, indexer_compress_ratio=4,
        **NGRAM_CONFIG | {"ple_layer_ids": [1]},
    ),
    "deepseek": _named("deepseek", "Deepseek", DENSE_FIRST, norm_topk_prob=False),
    "deepseek_v2": _named("deepseek_v2", "DeepseekV2", V2, topk_method="group_limited_greedy", n_group=3, topk_group=2),
    "deepseek_v2_lite": _named("deepseek_v2", "DeepseekV2", V2 | ONE_GROUP, topk_method="greedy", q_lora_rank=None),
    "deepseek_v3": _named("deepseek_v3", "DeepseekV3", V3),
    "kimi_k2": _named("kimi_k2", "DeepseekV3", V3 | ONE_GROUP, rope_scaling=V3["rope_scaling"] | {"beta_fast": 1.0}),
    "glm4_moe_lite": _named(
        "glm4_moe_lite", "Glm4MoeLite", MLA | GROUPED | ONE_GROUP, topk_method="noaux_tc", num_nextn_predict_layers=1
    ),
    "deepseek_v4": _named(
        "deepseek_v4", "DeepseekV4", FINE, num_hidden_layers=3, num_key_value_heads=1, head_dim=64, qk_rope_head_dim=16,
        q_lora_rank=96, o_groups=2, o_lora_rank=64, sliding_window=24, compress_ratios=[0, 4, 128], index_n_heads=3,
        index_head_dim=256, index_topk=512, compress_rope_theta=900.0, rope_scaling=YARN, n_routed_experts=7,
        n_shared_experts=1, num_hash_layers=1, swiglu_limit=1.25, scoring_func="sqrtsoftplus", norm_topk_prob=True,
        routed_scaling_factor=1.5, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6,
    ),
    "glm4_moe": _named(
        "glm4_moe", "Glm4Moe", DENSE_FIRST | GROUPED, head_dim=48, partial_rotary_factor=0.5, attention_bias=True,
        use_qk_norm=True, num_nextn_predict_layers=1,
    ),
    "minimax_m2": _named(
        "minimax_m2", "MiniMaxM2", SHARED, num_local_experts=7, head_dim=48, rotary_dim=16, scoring_func="sigmoid"
    ),
    "gpt_oss": _named(
        "gpt_oss", "GptOss", SHARED, num_local_experts=7, head_dim=48, attention_bias=True, sliding_window=23,
        rope_scaling=YARN | {"truncate": False},
    ),
    "gemma4": _named(
        "gemma4_text", "Gemma4", FINE, num_experts=7, top_k_experts=5, enable_moe_block=True, tie_word_embeddings=True,
        layer_types=["sliding_attention", "full_attention"], sliding_window=23, head_dim=32, global_head_dim=64,
        num_global_key_value_heads=1, attention_k_eq_v=True, final_logit_softcapping=6.0, num_kv_shared_layers=0,
        hidden_size_per_layer_input=0, rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.25},
        },
    ),
    "dbrx": _named(
        "dbrx", "Dbrx", {key: COMMON[key] for key in ("vocab_size", "eos_token_id", "torch_dtype", "rope_theta")},
        d_model=128, n_heads=4, n_layers=2, max_seq_len=2048, tie_word_embeddings=False,
        attn_config={"clip_qkv": 1.5, "kv_n_heads": 2, "rope_theta": 5000.0},
        ffn_config={"ffn_hidden_size": 160, "moe_num_experts": 7, "moe_top_k": 5},
    ),
    "grok-1": _named(
        "grok-1", "Grok", SHARED, num_local_experts=7, tie_word_embeddings=True, attn_output_multiplier=0.3,
        embedding_multiplier_scale=5.0, output_multiplier_scale=0.4,
    ),
}  # fmt: skip
del CONFIGS["deepseek_v4"]["intermediate_size"]  # transformers would take it for the experts' width
# By name, what gives a model an MTP head that llama.cpp converts. It leaves out DeepSeek-V3's.
WITH_HEAD = {name: {"mtp_num_hidden_layers": 1} for name in ("qwen3_5_moe", "qwen3_next", "qwen4_exp")}
WITH_HEAD |= {name: {"num_nextn_predict_layers": 1} for name in ("glm4_moe", "glm4_moe_lite", "deepseek_v4")}


def write_original(folder: Path, name: str, wide: bool = False, seed: int = 0, **changes) -> Path:
    """`name` is a key of CONFIGS."""
    config = CONFIGS[name]
    if wide:
        config = config | {key: value for key, value in WIDE.items() if config.get(key)}
        if name == "dbrx":
            config |= {"d_model": 256, "ffn_config": config["ffn_config"] | {"ffn_hidden_size": 512}}
    config = config | changes
    folder.mkdir(parents=True, exist_ok=True)
    weights = _random_weights(write_config(folder, config), seed)
    return write_checkpoint(folder, config, weights, shards=1)


def _random_weights(folder: Path, seed: int) -> RandomWeights:
    """The names are the product's, which the families' own tests hold to transformers."""
    config, weights = read_config(folder), RandomWeights(seed)
    family = FAMILIES[config.model_type](config, ["model.layers.0.mlp.gate.weight"] * bool(config.norm_offset))
    shapes = family.dense_shapes()
    for layer in config.moe_layers:
        for name, (*stack, rows, depth) in family.expert_shapes(layer).items():
            shapes[name] = (*stack, depth, rows) if family.transposed_experts else (*stack, rows, depth)
            if config.expert_bias:
                shapes[f"{name}_bias"] = (*stack, rows)
    if config.mtp_layers:
        head = family.head_family()
        shapes |= head.dense_shapes() | head.expert_shapes(0)

    for name, shape in shapes.items():
        module, _, end = name.rpartition(".")
        if end == "tid2eid":
            weights.normal(name, shape[0], config.num_experts, dtype=torch.float32)
            weights[name] = weights[name].argsort()[:, : config.top_k].contiguous()
        elif len(shape) == 1 and end in ("weight", "scale", "per_expert_scale", "layer_scalar"):
            weights.norm(module, *shape, end, mean=1 - config.norm_offset * ("linear_attn" not in name))
            if module.endswith("k_norm") and config.attention_scale == 1:  # Gemma's stands in for the scale
                weights[name] *= shape[0] ** -0.5
        elif len(shape) == 1 or end.endswith("_bias"):
            weights.normal(name, *shape, deviation=0.5)
            weights[name] += {"A_log": -3, "sinks": 2, "attn_sink": 2}.get(end, 0)
        else:
            gain = 3 if module == family.embedding else 2 if module.endswith((family.head, family.router)) else 1
            weights.normal(name, *shape, deviation=gain * shape[-1] ** -0.5)
        if module.endswith(".ple.conv1d"):
            add_table(weights, module.removesuffix(".conv1d"), config.ngrams.heads)
    return weights
