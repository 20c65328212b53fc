"""DeepSeek-V2, V2-Lite and V3, and Kimi-K2 and K2.5, each as it is published. Names are spelled out here."""

import json
import math
from dataclasses import replace
from importlib.resources import files

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kt_service.checkpoint.config import Routing
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from tests.support.checkpoints import (
    COMMON,
    RandomWeights,
    read_weights,
    replace_weights,
    write_checkpoint,
    write_config,
)
from tests.support.parity import LENGTHS, RANDOM_BOUND, check_family, every_runner, make_reference, random_texts
from tests.support.releases import BLOCK_FP8, write_release, write_twin
from tests.support.simulated_gpu import gpu_loop

# As in V3, the latent and the RoPE key end in a ragged FP8 block. Here blocks also straddle heads.
SIZES = COMMON | {
    "hidden_size": 192,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 96,
    "kv_lora_rank": 160,
    "qk_nope_head_dim": 40,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "intermediate_size": 224,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "tie_word_embeddings": False,
}
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128, "beta_fast": 8, "beta_slow": 1}
V2 = SIZES | {
    "model_type": "deepseek_v2",
    "rope_scaling": YARN | {"mscale": 1.2, "mscale_all_dim": 0.707},
    "scoring_func": "softmax",
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.7,
}
V3 = V2 | {
    "model_type": "deepseek_v3",
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
K2 = V3 | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
CONFIGS = {
    "v2": V2,
    "v2-lite": V2 | {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1},
    "v3": V3,
    "k2": K2 | {"rope_scaling": None},
    "k2.5": K2,
}
INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


def random_weights(config):
    weights, hidden, heads = RandomWeights(), config["hidden_size"], config["num_attention_heads"]
    nope_dims, rope_dims, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    query_rank, rank, experts = config["q_lora_rank"], config["kv_lora_rank"], config["n_routed_experts"]
    weights.linear("model.embed_tokens", config["vocab_size"], hidden, gain=3)
    weights.norm("model.norm", hidden)
    weights.linear("lm_head", config["vocab_size"], hidden, gain=2)
    for number in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        layer = f"model.layers.{number}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        weights.norm(f"{layer}.input_layernorm", hidden)
        weights.norm(f"{layer}.post_attention_layernorm", hidden)
        # Latents are so small that it shows which epsilon their norms use.
        if query_rank:
            weights.linear(f"{attention}.q_a_proj", query_rank, hidden, gain=0.003)
            weights.norm(f"{attention}.q_a_layernorm", query_rank)
            weights.linear(f"{attention}.q_b_proj", heads * (nope_dims + rope_dims), query_rank)
        else:
            weights.linear(f"{attention}.q_proj", heads * (nope_dims + rope_dims), hidden)
        weights.linear(f"{attention}.kv_a_proj_with_mqa", rank + rope_dims, hidden)
        weights[f"{attention}.kv_a_proj_with_mqa.weight"][:rank] *= 0.003
        weights.norm(f"{attention}.kv_a_layernorm", rank)
        weights.linear(f"{attention}.kv_b_proj", heads * (nope_dims + value), rank)
        weights.linear(f"{attention}.o_proj", hidden, heads * value)
        if number < config["first_k_dense_replace"]:
            weights.mlp(mlp, hidden, config["intermediate_size"])
            continue
        weights.linear(f"{mlp}.gate", experts, hidden, gain=2)
        if config["topk_method"] == "noaux_tc":
            weights.normal(f"{mlp}.gate.e_score_correction_bias", experts, deviation=0.2, dtype=torch.float32)
        weights.mlp(f"{mlp}.shared_experts", hidden, config["n_shared_experts"] * config["moe_intermediate_size"])
        for expert in range(experts):
            weights.mlp(f"{mlp}.experts.{expert}", hidden, config["moe_intermediate_size"])
        if number >= config["num_hidden_layers"]:
            weights.linear(f"{layer}.eh_proj", hidden, 2 * hidden)
            for name in ("embed_tokens", "shared_head.head"):
                weights.linear(f"{layer}.{name}", config["vocab_size"], hidden)
            for name in ("enorm", "hnorm", "shared_head.norm"):
                weights.norm(f"{layer}.{name}", hidden)
    return weights


def multimodal(config):
    return {"model_type": "kimi_k25", "tie_word_embeddings": False, "text_config": config, "vision_config": {}}


def write_published(root, name, **changes):
    """The release, and a folder of the same values that transformers reads rightly."""
    config = CONFIGS[name] | changes
    plain = write_checkpoint(root / "plain", config, random_weights(config))
    if config["model_type"] == "deepseek_v2":
        return plain, plain
    release = root / "release"
    if name == "k2.5":
        exact = write_release(plain, release, "int4", lambda name: ".experts." in name)
        tensors = {f"language_model.{name}": tensor for name, tensor in read_weights(release).items()}
        tensors |= {name: tensor.int() for name, tensor in tensors.items() if name.endswith("weight_shape")}
        vision = ("vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.bias")
        replace_weights(release, tensors | {name: torch.ones(8, 4) for name in vision})
        write_config(release, multimodal(config | {"quantization_config": INT4}))
    else:
        exact = write_release(plain, release, "block fp8", lambda name: "_proj" in name, BLOCK_FP8)
    return release, write_config(write_twin(plain, root / "twin", exact), config | {"model_type": "deepseek_v3"})


@every_runner
@pytest.mark.parametrize("lengths", [(2, 17, 160), pytest.param(LENGTHS, marks=pytest.mark.long)], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_parity(tmp_path, name, lengths, runner):
    release, twin = write_published(tmp_path, name)
    check_family(release, make_reference(twin, random_texts(lengths)), runner)


def test_glm_4_7_flash(tmp_path):
    """Its config names no scoring function, and its heads' values are wider than their keys."""
    config = {key: value for key, value in CONFIGS["k2"].items() if key != "scoring_func"}
    config |= {"model_type": "glm4_moe_lite", "v_head_dim": 64, "num_nextn_predict_layers": 1}
    folder = write_checkpoint(tmp_path / "model", config, random_weights(config))
    check_family(folder, make_reference(folder, random_texts((2, 17, 160))), {})
    AutoConfig.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert read_config(tmp_path / "saved") == read_config(folder)


@pytest.mark.long
@pytest.mark.parametrize("name", ["v3", "v2-lite"])
def test_interpreted_triton_with_replayed_decodes(tmp_path, name, monkeypatch):
    """Chunks of 12 rows make prefill take both forms. Three decodes are padded to four."""
    monkeypatch.setattr("kt_service.runner.kernels.gpu.mla.MAX_SPLITS", 2)  # idle programs are slow to interpret
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    release, twin = write_published(tmp_path, name, num_hidden_layers=2, **heads)
    usual_error = make_reference(twin, random_texts()).bf16_error  # a few tokens are too few to measure it
    options = {"chunked_prefill_size": 12, "max_running_requests": 4, "max_loras_per_batch": 0}
    with gpu_loop("simulated", release, interpreted=True, **options) as loop:
        for mode, lengths in {"prefill batched": (3, 12), "decode batched": (3, 3, 4)}.items():
            reference = replace(make_reference(twin, random_texts(lengths)), bf16_error=usual_error)
            assert reference.ratio(loop, mode) <= RANDOM_BOUND
        assert loop.info.dense_kernels == "triton" and loop.runner.graphs.replays


@pytest.mark.parametrize("name", ["v2", "v2-lite", "v3", "k2.5"])
def test_published_and_transformers_spellings_agree(tmp_path, name):
    config = multimodal(CONFIGS[name]) if name == "k2.5" else CONFIGS[name]
    published = read_config(write_config(tmp_path, config))
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert "rope_parameters" in (tmp_path / "saved/config.json").read_text()
    assert read_config(tmp_path / "saved") == published


def test_v2_ranks_a_group_by_its_best_expert_alone(tmp_path):
    """The second best weighs so little under a softmax that the parity test hardly notices it."""
    assert read_config(write_config(tmp_path, V2)).routing == Routing(False, "softmax", 1.7, 4, 2, group_best=1)


def test_k25_as_transformers_saves_it(tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = AutoConfig.from_pretrained(write_config(tmp_path, multimodal(K2) | {"vision_config": vision}))
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path, "auto")
    read = checkpoint.read_exact(f"{checkpoint.family.layer(2)}.self_attn.kv_b_proj.weight")
    assert torch.equal(torch.from_numpy(read), model.model.language_model.layers[2].self_attn.kv_b_proj.weight.float())


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (V2, "attention_bias", True),
        (V2, "mlp_bias", True),
        (V2, "moe_layer_freq", 2),
        (V2, "norm_topk_prob", True),
        (V2, "scoring_func", "sigmoid"),
        (V2, "topk_method", "noaux_tc"),
        (V3, "scoring_func", "softmax"),
        (V3, "topk_method", "greedy"),
        (V3, "rope_interleave", False),
        (V3, "partial_rotary_factor", 0.5),
        (V3, "rope_scaling", {"type": "dynamic", "factor": 2}),
        (V3, "rope_scaling", YARN | {"mscale": 0.7}),
        (V3, "rope_scaling", YARN | {"mscale_all_dim": 0.7}),
        (V3, "num_key_value_heads", 2),
        (V3, "qk_rope_head_dim", 15),
        (V3, "kv_lora_rank", None),
        (V3, "n_group", 5),
        (V3, "n_group", 12),
        (V3, "topk_group", 1),
        (V3, "topk_group", 5),
        (V3, "first_k_dense_replace", 3),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, config, key, value):
    write_config(tmp_path, config | {key: value})
    with pytest.raises(StartError, match=rf"json: .*{key}"):
        read_config(tmp_path)


def test_the_benchmark_shape_has_the_published_size(tmp_path):
    shape = json.loads((files("kt_service.bench") / "shapes/deepseek-v3.json").read_text())
    family = open_checkpoint(write_config(tmp_path, shape), "dummy").family
    dense, layer = (sum(map(math.prod, shapes.values())) for shapes in (family.dense_shapes(), family.expert_shapes(3)))
    assert round((dense + len(family.config.moe_layers) * layer) / 1e9) == 671
    assert family.config.attention_scale == pytest.approx(1.3689**2 / math.sqrt(192), rel=1e-4)
    assert open_checkpoint(write_config(tmp_path, shape | {"num_hidden_layers": 5}), "dummy").config.moe_layers == (
        3,
        4,
    )
