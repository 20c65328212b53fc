import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kt_service
from kt_service.checkpoint.formats import exact_values
from kt_service.checkpoint.random_weights import weight_deviation
from kt_service.checkpoint.selection import open_experts
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import Settings
from tests.runner.models.grouped_query import published_config, write_model
from tests.support.loops import complete, running_loop
from tests.support.releases import BLOCK_FP8, write_release

SHAPES = Path(kt_service.__file__).with_name("bench") / "shapes"
BY_ROW = {"quant_method": "compressed-tensors", "format": "float-quantized"}
QUERY = "model.layers.1.self_attn.q_proj.weight"


def write_config(folder, family="qwen2_moe", **changes):
    (folder / "config.json").write_text(json.dumps(published_config(family, **changes)))
    return folder


def expert_format(folder, wanted="auto"):
    return open_experts(Settings(model="", load_format="dummy", expert_format=wanted), folder).encoding.format


def matrices_of(checkpoint):
    return {name: checkpoint.read_matrix(name) for name, weight in checkpoint.weights.items() if len(weight.shape) == 2}


@pytest.mark.parametrize(
    ("changes", "experts", "others"),
    [
        ({}, "bf16", "bf16"),
        ({"quantization_config": BLOCK_FP8}, "fp8_block", "fp8_block"),
        ({"quantization_config": BLOCK_FP8, "expert_dtype": "fp4"}, "mxfp4", "fp8_block"),
        ({"quantization_config": BY_ROW}, "fp8", "fp8"),
        ({"quantization_config": BY_ROW | {"ignore": ["re:.*self_attn.*"]}}, "fp8", "bf16"),
        ({"quantization_config": BLOCK_FP8 | {"modules_to_not_convert": ["layers.*.self_attn"]}}, "fp8_block", "bf16"),
        ({"quantization_config": BLOCK_FP8 | {"modules_to_not_convert": ["q", "attn"]}}, "fp8_block", "fp8_block"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4", "bf16"),
        ({"quantization_config": BY_ROW | {"format": "pack-quantized"}}, "int4", "bf16"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "nvfp4", "bf16"),
    ],
)
def test_random_weights_have_the_formats_that_the_config_announces(tmp_path, changes, experts, others):
    folder = write_config(tmp_path, **changes)
    assert expert_format(folder) == experts
    assert open_checkpoint(folder, "dummy").read_matrix(QUERY).encoding.format == others


def test_the_flag_wins_over_the_config_as_it_does_for_stored_experts(tmp_path):
    folder = write_config(tmp_path, quantization_config=BLOCK_FP8)
    assert [expert_format(folder, wanted) for wanted in ("int8", "fp8", "bf16")] == ["int8", "fp8_block", "bf16"]


def test_a_broken_pattern_is_named(tmp_path):
    with pytest.raises(StartError, match=r"re:\( in quantization_config"):
        open_checkpoint(write_config(tmp_path, quantization_config=BY_ROW | {"ignore": ["re:("]}), "dummy")


@pytest.mark.parametrize(("layout", "quantization"), [("block fp8", BLOCK_FP8), ("channel fp8", BY_ROW)])
def test_random_matrices_are_laid_out_as_those_of_a_release(tmp_path, layout, quantization):
    folder = tmp_path / "release"
    write_release(write_model(tmp_path / "original", "qwen2_moe"), folder, layout, quantization=quantization)
    random, stored = open_checkpoint(folder, "dummy"), open_checkpoint(folder, "auto")

    def layouts(checkpoint):
        return {
            name: (m.encoding, *(a is None or (a.shape, a.dtype) for a in (m.codes, m.scales, m.factors)))
            for name, m in matrices_of(checkpoint).items()
        }

    assert layouts(random) == layouts(stored)
    values = exact_values(random.read_matrix(QUERY))
    assert values.std() == pytest.approx(weight_deviation(random.config), rel=0.3)
    np.testing.assert_allclose(random.read_exact(QUERY), values, rtol=2**-8)


@pytest.mark.parametrize("family", ["dbrx", "grok-1", "minimax_m2"])
def test_a_model_runs_on_random_weights(tmp_path, family):
    with running_loop(write_config(tmp_path, family, quantization_config=BLOCK_FP8), load_format="dummy") as loop:
        [whole] = complete(loop, Request("", [1, 2, 3], SamplingParams(max_tokens=3, ignore_eos=True)))
    assert whole.finish_reason == "length"


@pytest.mark.parametrize(
    ("shape", "format", "billions"), [("gpt-oss-120b", "mxfp4", 116.8), ("qwen3-30b", "bf16", 30.5)]
)
def test_a_shape_has_the_published_number_of_weights(tmp_path, shape, format, billions):
    shutil.copy(SHAPES / f"{shape}.json", tmp_path / "config.json")
    family = open_checkpoint(tmp_path, "dummy").family
    shapes = [family.dense_shapes(), *map(family.expert_shapes, family.config.moe_layers)]
    assert round(sum(np.prod(size) for some in shapes for size in some.values()) / 1e9, 1) == billions
    assert expert_format(tmp_path) == format
