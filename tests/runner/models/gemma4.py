"""Random checkpoints in the layouts of Gemma 4's releases. The window and the logits' cap are low enough to show."""

import torch

from tests.support.checkpoints import COMMON, EOS, RandomWeights, write_checkpoint
from tests.support.releases import write_release, write_twin

ROOT = "model.language_model"
WINDOWED, FULL = "sliding_attention", "full_attention"
TEXT_CONFIG = {
    "model_type": "gemma4_text",
    "vocab_size": COMMON["vocab_size"],
    "max_position_embeddings": 2048,
    "eos_token_id": EOS,
    "dtype": "bfloat16",
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "layer_types": [WINDOWED, FULL, FULL],
    "sliding_window": 23,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "num_global_key_value_heads": 1,
    "global_head_dim": 96,
    "attention_k_eq_v": True,
    "attention_bias": False,
    "rope_parameters": {
        WINDOWED: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
    },
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 5,
    "moe_intermediate_size": 192,  # as the release's, it ends in half a slice
    "intermediate_size": 160,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-5,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "use_bidirectional_attention": "vision",
}
NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
BRANCH_NORMS = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
QUANTISED = {  # by the layout of each release, what it quantises
    "nvfp4, modelopt": lambda name: ".experts." in name,
    "channel fp8": lambda name: name.startswith(ROOT) and name.endswith("_proj.weight"),
}


def published_config(**changes):
    outer = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    text = TEXT_CONFIG | changes
    return outer | {"tie_word_embeddings": text["tie_word_embeddings"], "vision_config": None, "text_config": text}


def _add_attention(weights, name, config, is_full):
    hidden, dim = config["hidden_size"], config["global_head_dim" if is_full else "head_dim"]
    shares = is_full and config["attention_k_eq_v"]
    queries, kv_heads = config["num_attention_heads"] * dim, config[f"num_{'global_' * shares}key_value_heads"]
    weights.linear(f"{name}.q_proj", queries, hidden)
    for part in "k" if shares else "kv":
        weights.linear(f"{name}.{part}_proj", kv_heads * dim, hidden, gain=3)
    weights.linear(f"{name}.o_proj", hidden, queries)
    for part in "qk":
        weights.norm(f"{name}.{part}_norm", dim)
    weights[f"{name}.k_norm.weight"] *= 1.5 * dim**-0.5  # as in the release, it stands in for the scores' scale


def _add_moe(weights, layer, config, fused):
    hidden, experts = config["hidden_size"], range(config["num_experts"])
    weights.mlp(f"{layer}.mlp", hidden, config["intermediate_size"])
    weights.linear(f"{layer}.router.proj", len(experts), hidden, gain=2 * hidden**0.5)
    weights.norm(f"{layer}.router", hidden, "scale")
    weights.norm(f"{layer}.router", len(experts), "per_expert_scale")
    for expert in experts:
        weights.mlp(f"{layer}.experts.{expert}", hidden, config["moe_intermediate_size"])
    if fused:
        stack_experts(weights, layer, len(experts))


def stack_experts(weights, layer, experts):
    gate, up, down = (
        torch.stack([weights.pop(f"{layer}.experts.{expert}.{part}_proj.weight") for expert in range(experts)])
        for part in ("gate", "up", "down")
    )
    weights[f"{layer}.experts.gate_up_proj"], weights[f"{layer}.experts.down_proj"] = torch.cat((gate, up), 1), down


def random_weights(config, root=ROOT, fused=True, seed=0):
    """The same values in every layout."""
    weights, hidden = RandomWeights(seed), config["hidden_size"]
    weights.linear(f"{root}.embed_tokens", config["vocab_size"], hidden, gain=2)
    weights.norm(f"{root}.norm", hidden)
    for number, kind in enumerate(config["layer_types"]):
        layer = f"{root}.layers.{number}"
        for norm in (*(f"{norm}_layernorm" for norm in NORMS), *BRANCH_NORMS):
            weights.norm(f"{layer}.{norm}", hidden)
        weights[f"{layer}.layer_scalar"] = torch.tensor([0.3 + 0.4 * (number % 3)]).bfloat16()
        _add_attention(weights, f"{layer}.self_attn", config, kind == FULL)
        _add_moe(weights, layer, config, fused)
    if not config["tie_word_embeddings"]:
        weights.linear("lm_head", config["vocab_size"], hidden, gain=2)
    if root == ROOT:
        weights.linear("model.vision_tower.encoder.layers.0.self_attn.q_proj.linear", 8, 16)
        weights.linear("model.embed_vision.embedding_projection", hidden, 16)
    return weights


def write_gemma4(folder, fused=True, **changes):
    return write_checkpoint(folder, published_config(**changes), random_weights(TEXT_CONFIG | changes, fused=fused))


def write_quantised(root, layout, **changes):
    """The release, which has the experts one by one, and its values as transformers reads them."""
    original, config = write_gemma4(root / "original", fused=False, **changes), TEXT_CONFIG | changes
    exact = write_release(original, root / "release", layout, QUANTISED[layout])
    for number in range(config["num_hidden_layers"]):
        stack_experts(exact, f"{ROOT}.layers.{number}", config["num_experts"])
    return root / "release", write_twin(original, root / "twin", exact)
