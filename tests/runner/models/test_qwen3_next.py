"""Qwen3-Next against transformers, on random checkpoints in the layouts of its releases."""

import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.families.qwen3_next import grouped_rows
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from tests.runner.models import test_qwen3_5_moe as qwen3_5
from tests.support.checkpoints import write_checkpoint, write_config
from tests.support.loops import running_loop
from tests.support.parity import RANDOM_BOUND, check_family, every_runner, make_reference, random_texts
from tests.support.releases import BLOCK_FP8, MATRICES, write_release, write_twin

SIZES = {"KEY_HEADS": 2, "KEY_DIM": 48, "VALUE_HEADS": 6, "VALUE_DIM": 32}
LEFT_OUT = ("layer_types", "rope_parameters", "attn_output_gate", "mamba_ssm_dtype", "mtp_num_hidden_layers")
CONFIG = {key: value for key, value in qwen3_5.TEXT_CONFIG.items() if key not in LEFT_OUT} | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "rope_theta": 5000,
    "rope_scaling": None,
    "partial_rotary_factor": 0.25,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "intermediate_size": 224,
    "tie_word_embeddings": False,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 48,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 32,
}


def write_qwen3_next(folder, **changes):
    with pytest.MonkeyPatch.context() as patch:
        for name, size in SIZES.items():
            patch.setattr(qwen3_5, name, size)
        weights = qwen3_5.random_weights("model", fused=False)
    for module in [name.removesuffix("qkv.weight") for name in weights if name.endswith("in_proj_qkv.weight")]:
        for joined, parts in {"qkvz": ("qkv", "z"), "ba": ("b", "a")}.items():
            rows = sum(len(weights.pop(f"{module}{part}.weight")) for part in parts)
            weights.linear(module + joined, rows, qwen3_5.HIDDEN)
    weights.mlp("mtp.layers.0.mlp.experts.0", qwen3_5.HIDDEN, qwen3_5.WIDTH)
    return write_checkpoint(folder, CONFIG | changes, weights)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_qwen3_next(tmp_path_factory.mktemp("bf16"))


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, random_texts((2, 17, 160, 65)))


@every_runner
def test_the_bf16_release(folder, reference, runner):
    check_family(folder, reference, runner)


@every_runner
@pytest.mark.long
def test_the_fp8_release(tmp_path, folder, runner):
    def is_quantised(name):
        return name.endswith((*MATRICES, "in_proj_qkvz.weight", "in_proj_ba.weight"))

    exact = write_release(folder, tmp_path / "release", "block fp8", is_quantised, BLOCK_FP8)
    reference = make_reference(write_twin(folder, tmp_path / "twin", exact), random_texts((2, 17, 160, 65)))
    check_family(tmp_path / "release", reference, runner)


@pytest.mark.long
def test_weights_that_are_not_renormalised(tmp_path):
    folder = write_qwen3_next(tmp_path, norm_topk_prob=False, num_experts_per_tok=2)
    with running_loop(folder) as loop:
        assert make_reference(folder, random_texts((150,))).ratio(loop, "prefill alone") <= RANDOM_BOUND


@pytest.mark.long
def test_the_model_as_transformers_saves_it(tmp_path, folder, reference):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path)
    with running_loop(tmp_path) as loop:
        assert reference.ratio(loop, "prefill batched") <= RANDOM_BOUND


def test_a_and_b_in_each_others_place_fail(folder, reference, monkeypatch):
    def swapped(net):
        qkv, z, a, b = grouped_rows(net)
        return qkv, z, b, a

    monkeypatch.setattr("kt_service.runner.layers.delta_net.grouped_rows", swapped)
    with running_loop(folder) as loop:
        assert reference.ratio(loop, "prefill batched") > 2 * RANDOM_BOUND


@pytest.mark.parametrize("key", ["linear_key_head_dim", "linear_value_head_dim"])
def test_heads_that_would_share_a_panel_are_refused(tmp_path, key):
    with pytest.raises(StartError, match=key):
        read_config(write_config(tmp_path, CONFIG | {key: 40}))


def test_the_80b_sizes_give_the_names_and_shapes_of_transformers(tmp_path):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "full_attention_interval": 4, "vocab_size": 151936}
    sizes |= {"num_attention_heads": 16, "head_dim": 256, "num_experts": 512, "num_experts_per_tok": 10}
    sizes |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "linear_num_key_heads": 16}
    sizes |= {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    family = open_checkpoint(write_config(tmp_path, CONFIG | sizes), "dummy").family
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).state_dict()
    assert family.dense_shapes() == {name: tuple(t.shape) for name, t in theirs.items() if ".experts." not in name}
    experts = sum(tensor.numel() for name, tensor in theirs.items() if ".experts." in name)
    assert 48 * sum(map(math.prod, family.expert_shapes(0).values())) == experts
