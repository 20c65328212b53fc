"""Qwen3.5-MoE against transformers, on random checkpoints in the layouts of its releases."""

import json
import math
from dataclasses import replace
from importlib.resources import files

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.runner.kernels.delta_net import gated_delta_net
from tests.support.checkpoints import COMMON, EOS, RandomWeights, write_checkpoint, write_config
from tests.support.loops import complete, running_loop
from tests.support.parity import (
    RANDOM_BOUND,
    check_family,
    check_interpreted,
    every_runner,
    make_reference,
    random_texts,
)
from tests.support.releases import BLOCK_FP8, MATRICES, write_release, write_twin

HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 192, 6, 2, 48
KEY_HEADS, KEY_DIM, VALUE_HEADS, VALUE_DIM, TAPS = 3, 24, 12, 40, 4
EXPERTS, WIDTH, SHARED_WIDTH = 7, 64, 160
LAYERS = ["linear_attention", "full_attention", "linear_attention"]
TEXT_CONFIG = {
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "vocab_size": COMMON["vocab_size"],
    "eos_token_id": EOS,
    "max_position_embeddings": 2048,
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": len(LAYERS),
    "layer_types": LAYERS,
    "full_attention_interval": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "attention_bias": False,
    "attn_output_gate": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 2, 2],
    },
    "linear_num_key_heads": KEY_HEADS,
    "linear_key_head_dim": KEY_DIM,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_value_head_dim": VALUE_DIM,
    "linear_conv_kernel_dim": TAPS,
    "mamba_ssm_dtype": "float32",
    "num_experts": EXPERTS,
    "num_experts_per_tok": 5,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": SHARED_WIDTH,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
}
ROOT = "model.language_model"
SHAPE = files("kt_service.bench") / "shapes" / "qwen3.5-35b.json"


def published_config(**changes):
    outer = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    return outer | {"tie_word_embeddings": False, "text_config": TEXT_CONFIG | changes}


def add_delta_net(weights, name):
    channels = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    for part, rows in {"qkv": channels, "z": VALUE_HEADS * VALUE_DIM, "a": VALUE_HEADS, "b": VALUE_HEADS}.items():
        weights.linear(f"{name}.in_proj_{part}", rows, HIDDEN)
    weights.linear(f"{name}.conv1d", channels, 1, TAPS)
    weights.normal(f"{name}.A_log", VALUE_HEADS, deviation=2, dtype=torch.float32)
    weights[f"{name}.A_log"] -= 4  # most heads remember tens or hundreds of tokens
    weights.normal(f"{name}.dt_bias", VALUE_HEADS)
    weights.norm(f"{name}.norm", VALUE_DIM)
    weights.linear(f"{name}.out_proj", HIDDEN, VALUE_HEADS * VALUE_DIM)


def add_attention(weights, name):
    for part, heads in {"q": 2 * HEADS, "k": KV_HEADS, "v": KV_HEADS}.items():
        weights.linear(f"{name}.{part}_proj", heads * HEAD_DIM, HIDDEN)
    weights.linear(f"{name}.o_proj", HIDDEN, HEADS * HEAD_DIM, gain=4)
    for part in "qk":
        weights.norm(f"{name}.{part}_norm", HEAD_DIM, mean=0.3)


def add_moe(weights, name, fused):
    weights.linear(f"{name}.gate", EXPERTS, HIDDEN, gain=2)
    weights.mlp(f"{name}.shared_expert", HIDDEN, SHARED_WIDTH)
    weights.linear(f"{name}.shared_expert_gate", 1, HIDDEN)
    for expert in range(EXPERTS):
        weights.mlp(f"{name}.experts.{expert}", HIDDEN, WIDTH)
    if fused:
        gate, up, down = (
            torch.stack([weights.pop(f"{name}.experts.{expert}.{part}_proj.weight") for expert in range(EXPERTS)])
            for part in ("gate", "up", "down")
        )
        weights[f"{name}.experts.gate_up_proj"], weights[f"{name}.experts.down_proj"] = torch.cat((gate, up), 1), down


def random_weights(root=ROOT, fused=True):
    """The same values in every layout."""
    weights = RandomWeights()
    weights.normal(f"{root}.embed_tokens.weight", COMMON["vocab_size"], HIDDEN, deviation=0.5)
    weights.norm(f"{root}.norm", HIDDEN, mean=0)
    weights.linear("lm_head", COMMON["vocab_size"], HIDDEN, gain=2)
    for number, kind in enumerate(LAYERS):
        layer = f"{root}.layers.{number}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights.norm(f"{layer}.{norm}", HIDDEN, mean=0)
        if kind == "linear_attention":
            add_delta_net(weights, f"{layer}.linear_attn")
        else:
            add_attention(weights, f"{layer}.self_attn")
        add_moe(weights, f"{layer}.mlp", fused)
    if root.startswith(ROOT):
        weights.linear("model.visual.merger.linear_fc1", 8, 16, bias=True)
        weights.mlp("mtp.layers.0.mlp.experts.0", HIDDEN, WIDTH)
    return weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("bf16"), published_config(), random_weights(), shards=3)


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, random_texts())


@pytest.fixture(scope="module")
def short_reference(folder):
    return make_reference(folder, random_texts((41, 2, 44, 19)))


def quantised(tmp_path, layout, texts, quantization=None):
    def is_quantised(name):
        return name.endswith((*MATRICES, "in_proj_qkv.weight", "in_proj_z.weight"))

    split = write_checkpoint(tmp_path / "split", published_config(), random_weights(fused=False))
    exact = write_release(split, tmp_path / "release", layout, is_quantised, quantization)
    return tmp_path / "release", make_reference(write_twin(split, tmp_path / "twin", exact), texts)


@every_runner
def test_the_bf16_release(folder, reference, runner):
    check_family(folder, reference, runner)


@every_runner
def test_the_fp8_release(tmp_path, runner):
    check_family(*quantised(tmp_path, "block fp8", random_texts((2, 17, 160, 65)), BLOCK_FP8), runner)


def test_fp8_with_a_scale_for_each_row(tmp_path):
    release, reference = quantised(tmp_path, "channel fp8", random_texts((70, 90)))
    with running_loop(release) as loop:
        assert reference.ratio(loop, "prefill batched") <= RANDOM_BOUND


def test_a_decode_on_interpreted_triton_kernels(folder, reference):
    few_tokens = make_reference(folder, random_texts((4, 3)))  # too few to estimate BF16's error from
    check_interpreted(folder, replace(few_tokens, bf16_error=reference.bf16_error), ["decode batched"])


@pytest.mark.long
def test_an_fp8_prefill_on_interpreted_triton_kernels(tmp_path):
    check_interpreted(
        *quantised(tmp_path, "block fp8", random_texts((45, 3))), ["prefill batched"], chunked_prefill_size=35
    )


@every_runner
def test_chunks_shorter_than_the_convolution(folder, short_reference, runner):
    with running_loop(folder, chunked_prefill_size=2, max_running_requests=2, **runner) as loop:
        assert short_reference.ratio(loop, "prefill batched") <= RANDOM_BOUND


@every_runner
def test_pages_are_reused_after_an_abort_and_after_pre_emption(folder, short_reference, runner):
    options = {"max_total_tokens": 64, "max_running_requests": 3, "chunked_prefill_size": 16}
    with running_loop(folder, kt_gpu_prefill_token_threshold=0, **options, **runner) as loop:
        for id in "abc":
            loop.add(Request(id, [7] * 5, SamplingParams(ignore_eos=True)))
        for _ in range(4):
            loop.step()
        for id in "abc":
            loop.abort(id)
        rows = loop.experts.stats()["rows"]
        assert short_reference.ratio(loop, "decode batched") <= RANDOM_BOUND
        assert loop.experts.stats()["rows"] - rows > len(LAYERS) * len(short_reference.exact), "nothing was recomputed"


def test_the_text_model_as_transformers_saves_it(tmp_path, folder, short_reference):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert open_checkpoint(tmp_path / "saved", "auto").config.model_type == "qwen3_5_moe_text"
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    bare = write_checkpoint(tmp_path / "bare", config, random_weights("model", fused=False))
    Converter(bare, tmp_path / "converted", "auto").run(2, lambda size: None, lambda name: None)
    for model in (bare, tmp_path / "converted"):
        with running_loop(model) as loop:
            assert short_reference.ratio(loop, "prefill batched") <= RANDOM_BOUND


@pytest.mark.parametrize("root", [ROOT, f"{ROOT}.language_model.language_model"])
def test_a_fine_tune_that_transformers_saved_under_nested_names(tmp_path, short_reference, root):
    weights = {name.replace("model.visual.", f"{ROOT}.visual."): t for name, t in random_weights(root).items()}
    with running_loop(write_checkpoint(tmp_path, published_config(), weights)) as loop:
        assert short_reference.ratio(loop, "prefill batched") <= RANDOM_BOUND


@pytest.mark.long
def test_yarn(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    config = published_config(rope_parameters=TEXT_CONFIG["rope_parameters"] | yarn)
    with running_loop(write_checkpoint(tmp_path, config, random_weights())) as loop:
        assert make_reference(tmp_path, random_texts((200,))).ratio(loop, "prefill alone") <= RANDOM_BOUND


def test_a_state_lost_between_chunks_fails(folder, reference, monkeypatch):
    def forgetful(x, weights, batch, recent, states):
        return gated_delta_net(x, weights, batch, recent, torch.zeros_like(states))

    monkeypatch.setattr("kt_service.runner.layers.delta_net.gated_delta_net", forgetful)
    with running_loop(folder, chunked_prefill_size=150) as loop:
        assert reference.ratio(loop, "prefill alone") > 2 * RANDOM_BOUND


def test_other_spellings_give_the_same_config(tmp_path, folder):
    expected = read_config(folder)
    old = {"layer_types": None, "rope_parameters": None, "rope_theta": 5000, "output_gate_type": "swish"}
    assert read_config(write_config(tmp_path, published_config(**old))) == expected
    AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    assert read_config(tmp_path) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_bias", True),
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("hidden_act", "gelu"),
        ("use_sliding_window", True),
        ("mlp_only_layers", [0]),
        ("decoder_sparse_step", 2),
        ("norm_topk_prob", False),
        ("head_dim", 40),
        ("layer_types", LAYERS[:2]),
        ("layer_types", [*LAYERS[:2], "sliding_attention"]),
        ("linear_num_key_heads", 5),
        ("linear_conv_kernel_dim", 1),
        ("rope_parameters", {"rope_type": "dynamic", "factor": 2}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(tmp_path, key, value):
    with pytest.raises(StartError, match=key):
        read_config(write_config(tmp_path, published_config(**{key: value})))


def test_only_vision_and_prediction_tensors_are_skipped(tmp_path):
    name = f"{ROOT}.layers.0.linear_attn.conv1d.bias"
    write_checkpoint(tmp_path, published_config(), random_weights() | {name: torch.ones(3)})
    with pytest.raises(StartError, match=f"holds {name}, which"):
        open_checkpoint(tmp_path, "auto")


def test_the_35b_shape_has_the_published_size(tmp_path):
    config = read_config(write_config(tmp_path, json.loads(SHAPE.read_text())))
    checkpoint = open_checkpoint(tmp_path, "dummy")
    family = checkpoint.family
    assert checkpoint.read_exact(f"{ROOT}.layers.0.linear_attn.norm.weight").all()
    dense, experts = (sum(map(math.prod, s.values())) for s in (family.dense_shapes(), family.expert_shapes(0)))
    assert (len(config.recurrent_layers), config.rope.dims) == (30, 64)
    assert dense + config.num_layers * experts == 34_660_610_688


@pytest.mark.long
@every_runner
@pytest.mark.parametrize("quantization", [None, BLOCK_FP8], ids=["bf16", "fp8"])
def test_the_35b_shape_runs_on_dummy_weights(tmp_path, quantization, runner):
    values = json.loads(SHAPE.read_text()) | {"quantization_config": quantization}
    values["text_config"] |= {"num_hidden_layers": 4, "num_experts": 8, "vocab_size": 1024}
    assert read_config(write_config(tmp_path, values)).recurrent_layers == (0, 1, 2)
    with running_loop(tmp_path, load_format="dummy", context_length=256, **runner) as loop:
        [whole] = complete(loop, Request("a", list(range(130)), SamplingParams(max_tokens=4, logprobs=True)))
    assert whole.finish_reason == "length" and all(map(math.isfinite, whole.logprobs))
