"""Qwen3.8-Flash-Next and Qwen4 against transformers, on random checkpoints in the layouts of their releases."""

import json
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.families import read_config
from kt_service.common.errors import StartError
from kt_service.runner.kernels.delta_net import DeltaNetWeights
from tests.runner.models.qwen4 import published_config, write_qwen4
from tests.support.checkpoints import write_config
from tests.support.loops import running_loop
from tests.support.parity import (
    RANDOM_BOUND,
    check_family,
    check_interpreted,
    every_runner,
    make_reference,
    random_texts,
)
from tests.support.releases import BLOCK_FP8, MATRICES, write_release, write_twin

SHORT_TEXTS = random_texts((2, 17, 160, 65))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_qwen4(tmp_path_factory.mktemp("bf16"))


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, random_texts())


@every_runner
def test_the_bf16_release(folder, reference, runner):
    check_family(folder, reference, runner)


@pytest.mark.long
@every_runner
@pytest.mark.parametrize("layout", ["block fp8", "nvfp4, modelopt"])
def test_the_quantised_releases(tmp_path, layout, runner):
    def is_quantised(name):
        if layout == "block fp8":
            return name.endswith((*MATRICES, "in_proj_qkv.weight", "in_proj_z.weight")) and ".indexer." not in name
        return ".experts." in name

    split = write_qwen4(tmp_path / "split", fused=False)
    exact = write_release(split, tmp_path / "release", layout, is_quantised, BLOCK_FP8 if "fp8" in layout else None)
    check_family(tmp_path / "release", make_reference(write_twin(split, tmp_path / "twin", exact), SHORT_TEXTS), runner)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen4_exp", "qwen4_moe"])
def test_the_text_model_as_transformers_saves_it_and_its_converted_folder(tmp_path, model_type):
    whole = write_qwen4(tmp_path / "whole", model_type)
    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(saved := tmp_path / "saved")
    assert json.loads((saved / "config.json").read_text())["model_type"] == f"{model_type}_text"
    Converter(saved, tmp_path / "converted", "auto").run(2, lambda size: None, lambda name: None)
    reference = make_reference(whole, SHORT_TEXTS)
    for model in (whole, saved, tmp_path / "converted"):
        with running_loop(model) as loop:
            assert reference.ratio(loop, "prefill batched") <= RANDOM_BOUND


@pytest.mark.long
def test_a_decode_on_interpreted_triton_kernels(folder, reference):
    few_tokens = make_reference(folder, random_texts((4, 3)))  # too few to estimate BF16's error from
    check_interpreted(folder, replace(few_tokens, bf16_error=reference.bf16_error))


def test_gates_taken_in_parts(folder, reference, monkeypatch):
    monkeypatch.setattr("kt_service.runner.layers.gated_residual.MLP_TOKENS", 37)
    with running_loop(folder) as loop:
        assert reference.ratio(loop, "prefill batched") <= RANDOM_BOUND


def test_qwen3_5s_output_gate_fails(folder, reference, monkeypatch):
    def with_silu(**fields):
        return DeltaNetWeights(**fields | {"sigmoid_gate": False})

    monkeypatch.setattr("kt_service.runner.layers.delta_net.DeltaNetWeights", with_silu)
    with running_loop(folder) as loop:
        assert reference.ratio(loop, "prefill batched") > 2 * RANDOM_BOUND


@pytest.mark.parametrize(
    ("key", "value"), [("hc_count", 1), ("hc_count", 9), ("hc_lowrank", 40), ("output_gate_type", "relu")]
)
def test_an_option_that_is_not_implemented_is_refused(tmp_path, key, value):
    with pytest.raises(StartError, match=key):
        read_config(write_config(tmp_path, published_config(**{key: value})))
