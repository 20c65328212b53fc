"""A small random DeepSeek-V4, in the published names, config spelling and formats."""

import torch

from tests.support.checkpoints import EOS, RandomWeights, write_checkpoint
from tests.support.releases import BLOCK_FP8, block_fp8, mxfp4_deepseek

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 260,
    "hidden_size": 160,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 2048,
    "eos_token_id": EOS,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 48,
    "qk_rope_head_dim": 12,
    "q_lora_rank": 224,
    "o_groups": 3,
    "o_lora_rank": 64,
    "sliding_window": 22,
    "compress_ratios": [0, 4, 128, 0],
    "index_n_heads": 14,
    "index_head_dim": 40,
    "index_topk": 9,
    "rope_theta": 100,
    "compress_rope_theta": 900,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128, "beta_fast": 8},
    "n_routed_experts": 7,
    "n_shared_experts": 1,
    "num_experts_per_tok": 5,
    "num_hash_layers": 1,
    "moe_intermediate_size": 352,
    "hidden_act": "silu",
    "swiglu_limit": 1.25,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "torch_dtype": "bfloat16",
}
FP8_MATRICES = ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3")


def write_release(folder, experts="fp4", **overrides):
    """The release, and beside it the values that it stands for, unquantised. With `experts` fp8, it is the repack."""
    config = CONFIG | overrides
    scale_type = torch.float8_e8m0fnu if experts == "fp4" else torch.float32
    torch.manual_seed(0)
    exact, stored = random_weights(config), {"mtp.0.e_proj.weight": torch.ones(3, 5), "mtp.0.hc_head_fn": torch.ones(2)}
    for name, weight in exact.items():
        module = name.removesuffix(".weight")
        if not module.endswith(FP8_MATRICES):
            stored[name] = weight
            continue
        if experts == "fp4" and ".experts." in name:
            tensors, exact[name] = mxfp4_deepseek(weight.float())
        else:
            tensors, exact[name] = block_fp8(weight.float(), "scale", scale_type)
        stored |= {f"{module}.{end}": tensor for end, tensor in tensors.items()}
    quantised = {"quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"}}
    quantised |= {"expert_dtype": "fp4"} if experts == "fp4" else {}
    release = write_checkpoint(folder / "release", config | quantised, stored, shards=3)
    return release, write_checkpoint(folder / "exact", config, exact)


def random_weights(config):
    weights = RandomWeights()
    hidden, vocabulary, experts = config["hidden_size"], config["vocab_size"], config["n_routed_experts"]
    heads, dim, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
    groups, out_rank = config["o_groups"], config["o_lora_rank"]

    def mix(name, count, scales):
        weights.normal(f"{name}_fn", count, 4 * hidden, deviation=(4 * hidden) ** -0.5, dtype=torch.float32)
        weights.normal(f"{name}_base", count, dtype=torch.float32)
        weights[f"{name}_scale"] = torch.tensor(scales)

    def compressor(name, ratio, parts, dim):
        weights.linear(f"{name}.compressor.wkv", parts * dim, hidden)
        weights.linear(f"{name}.compressor.wgate", parts * dim, hidden)
        weights.normal(f"{name}.compressor.ape", ratio, parts * dim, dtype=torch.float32)
        weights.norm(f"{name}.compressor.norm", dim, mean=2)  # so that a few entries count beside the window

    weights.normal("embed.weight", vocabulary, hidden)
    weights.norm("norm", hidden)
    weights.linear("head", vocabulary, hidden, gain=2)
    mix("hc_head", 4, [0.8])
    for number, kind in enumerate(config["compress_ratios"][: config["num_hidden_layers"]]):
        layer, attn, ffn = f"layers.{number}", f"layers.{number}.attn", f"layers.{number}.ffn"
        for block, scales in {"attn": [0.6, 0.9, 1.4], "ffn": [1.1, 0.5, 0.8]}.items():
            weights.norm(f"{layer}.{block}_norm", hidden)
            mix(f"{layer}.hc_{block}", 24, scales)

        weights.linear(f"{attn}.wq_a", rank, hidden, gain=2)
        weights.norm(f"{attn}.q_norm", rank)
        weights.linear(f"{attn}.wq_b", heads * dim, rank, gain=2)
        weights.linear(f"{attn}.wkv", dim, hidden, gain=2)
        weights.norm(f"{attn}.kv_norm", dim)
        weights.normal(f"{attn}.attn_sink", heads, dtype=torch.float32)
        weights[f"{attn}.attn_sink"] += 4  # about as much as the window weighs
        weights.linear(f"{attn}.wo_a", groups * out_rank, heads * dim // groups)
        weights.linear(f"{attn}.wo_b", hidden, groups * out_rank)
        if kind == 128:
            compressor(attn, config.get("compress_rate_hca", 128), 1, dim)
        if kind == 4:
            ratio = config.get("compress_rate_csa", 4)
            compressor(attn, ratio, 2, dim)
            compressor(f"{attn}.indexer", ratio, 2, config["index_head_dim"])
            weights.linear(f"{attn}.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
            weights.linear(f"{attn}.indexer.weights_proj", config["index_n_heads"], hidden)

        weights.linear(f"{ffn}.gate", experts, hidden, gain=2)
        if number < config["num_hash_layers"]:
            order = torch.rand(vocabulary, experts).argsort()
            weights[f"{ffn}.gate.tid2eid"] = order[:, : config["num_experts_per_tok"]].contiguous()
        else:
            weights.normal(f"{ffn}.gate.bias", experts, deviation=1.5, dtype=torch.float32)
        for expert in ("shared_experts", *(f"experts.{e}" for e in range(experts))):
            weights.mlp(f"{ffn}.{expert}", hidden, config["moe_intermediate_size"], ("w1", "w3", "w2"))
    return weights
