import json
import re
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kt_service.checkpoint.formats import BLOCK_FORMATS, exact_values
from kt_service.checkpoint.weights import open_checkpoint, open_stored
from kt_service.common.errors import StartError
from tests.checkpoint.serving import batch, exact_output, load_arena, run_sidecar
from tests.engine.harness import Harness
from tests.runner.models.test_parity import random_texts
from tests.support import reference
from tests.support.checkpoints import read_weights, replace_weights, write_random_checkpoint
from tests.support.loops import running_loop
from tests.support.parity import RANDOM_BOUND, make_reference
from tests.support.reference import assert_close
from tests.support.releases import LAYOUTS, int8, write_gpt_oss_release, write_release

UP = "model.layers.1.mlp.experts.4.up_proj"
QUERY = "model.layers.2.self_attn.q_proj"
CODE_TYPES = {"fp8": "float8_e4m3fn", "fp8_block": "float8_e4m3fn", "int8": "int8"}


def values_of(matrix):
    if matrix.encoding.format in ("uint4", *BLOCK_FORMATS):
        return exact_values(matrix)  # test_encodings.py checks these
    codes = matrix.codes.view(CODE_TYPES.get(matrix.encoding.format, matrix.codes.dtype))
    scales = matrix.scales.view(np.uint8) if matrix.encoding.format == "mxfp4" else matrix.scales
    return reference.Matrix(reference.Encoding(*matrix.encoding), codes, scales, matrix.factors).values()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_release_is_read_as_published(original, tmp_path, layout):
    folder = tmp_path / "release"
    exact = write_release(original, folder, layout)
    experts = open_stored(folder).experts
    assert experts.encoding.format == LAYOUTS[layout][0]
    for part, matrix in experts.read(1, 4)._asdict().items():
        np.testing.assert_allclose(values_of(matrix), exact[f"{UP.replace('up', part)}.weight"], rtol=3e-7)
    dense = open_checkpoint(folder, "auto").read(f"{QUERY}.weight")
    np.testing.assert_allclose(dense.astype(np.float32), exact[f"{QUERY}.weight"], rtol=2**-8)
    assert_close(Harness(load_arena(folder), "auto").run(*batch(192), layer=2), exact_output(exact, 2, *batch(192)))


def test_a_release_may_mix_formats_by_layer_and_by_projection(original, tmp_path):
    patterns = {
        "nvfp4, modelopt": r"layers\.1\..*(gate|up)_proj",
        "block fp8": r"layers\.1\..*down_proj|layers\.2\..*up_proj",
        "int4": r"layers\.2\..*gate_proj",
    }
    folder, exact = original, {name: weight.float() for name, weight in read_weights(original).items()}
    for layout, pattern in patterns.items():
        chosen = [name for name in exact if re.search(pattern, name)]
        values = write_release(folder, folder := tmp_path / layout, layout, chosen.__contains__)
        exact |= {name: values[name] for name in chosen}
    formats = [[encoding.format for encoding in layer] for layer in open_stored(folder).experts.encoding.layers]
    assert formats == [["bf16"] * 3, ["nvfp4", "nvfp4", "fp8_block"], ["int4", "fp8_block", "bf16"]]
    harness = Harness(load_arena(folder), "auto")
    for layer in range(3):
        assert_close(harness.run(*batch(192), layer=layer), exact_output(exact, layer, *batch(192)))


@pytest.mark.parametrize("layout", ["block fp8", "channel fp8", "int8", "mxfp4", "nvfp4", "int4"])
def test_stacked_experts_may_be_quantised_too(tmp_path, layout):
    """Up's rows begin in the middle of an FP8 block."""
    original = write_random_checkpoint(tmp_path / "original", "granitemoe")
    exact = write_release(original, tmp_path / "release", layout)
    out = Harness(load_arena(tmp_path / "release"), "auto").run(*batch(128), layer=1)
    assert_close(out, exact_output(exact, 1, *batch(128)))


@pytest.mark.parametrize(
    "layout", [name if name == "block fp8" else pytest.param(name, marks=pytest.mark.long) for name in LAYOUTS]
)
def test_parity_with_transformers_on_the_same_values(original, tmp_path, layout):
    exact = write_release(original, tmp_path / "release", layout)
    replace_weights(shutil.copytree(original, tmp_path / "exact"), exact)
    expected = make_reference(tmp_path / "exact", random_texts())
    with running_loop(tmp_path / "release") as loop:
        assert loop.info.expert_kernels.startswith(f"{LAYOUTS[layout][0]}, ")
        assert max(expected.ratio(loop, mode) for mode in ("prefill batched", "decode batched")) <= RANDOM_BOUND


@pytest.mark.parametrize("quantised", [False, True])
def test_gpt_oss_experts_run_in_a_sidecar(tmp_path, quantised):
    folder = write_random_checkpoint(tmp_path / "original", "gpt_oss")
    exact = read_weights(folder)
    if quantised:
        exact, folder = write_gpt_oss_release(folder, tmp_path / "release"), tmp_path / "release"
    out, _ = run_sidecar(folder, 2, *batch(96))
    assert_close(out, exact_output(exact, 2, *batch(96), activation="gpt_oss", limit=1.5))


def test_the_gpt_oss_reference_agrees_with_transformers(tmp_path):
    folder = write_random_checkpoint(tmp_path, "gpt_oss", swiglu_limit=7.0)
    x, ids, weights = batch(96)
    x, weights, ids = 5 * x.astype(np.float32), weights * (ids >= 0), ids.clip(0)
    experts = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model.layers[2].mlp.experts
    out = experts(torch.tensor(x), torch.tensor(ids).long(), torch.tensor(weights)).detach().numpy()
    assert_close(out, exact_output(read_weights(folder), 2, x, ids, weights, activation="gpt_oss", limit=7), 1e-5)


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({"swiglu_limit": 0.75}, {"limit": 0.75}),
        ({"hidden_act": "gelu", "swiglu_limit": 0}, {"activation": "gelu"}),
        ({"hidden_act": "gelu_pytorch_tanh"}, {"activation": "gelu_tanh"}),
    ],
)
def test_the_activation_comes_from_the_config(tmp_path, config, activation):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe", **config)
    out, _ = run_sidecar(folder, 0, *batch(160))
    assert_close(out, exact_output(read_weights(folder), 0, *batch(160), **activation))


def changed_release(original, folder, layout, changes):
    write_release(original, folder, layout)
    replace_weights(folder, read_weights(folder) | changes)
    return folder


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("int8", {"weight_zero_point": torch.ones(320, 1).char()}, "is asymmetric I8.*BF16 or FP8 release"),
        ("uint4", {"weight_zero_point": torch.ones(320, 6).int()}, r"where \[40, 6\] is expected"),
        ("int4", {"weight_g_idx": torch.ones(192).int()}, "has reordered groups"),
        ("gptq", {"qweight": torch.ones(48, 320).int()}, "is 8-bit GPTQ"),
        ("gptq", {"qzeros": None}, "needs .*qzeros"),
        ("awq", {"qweight": torch.ones(24, 320).int()}, r"where \[192, 40\] is expected"),
        ("int4", {"weight_scale": torch.ones(320, 12)}, "not whole groups of 32, 64 or 128"),
        ("int4", {"weight_scale": torch.ones(320, 3)}, "groups of 64.*groups of 32.*all alike"),
        ("int4", {"weight_packed": torch.ones(320, 48).int()}, "INT8 packed into words"),
        ("block fp8", {"weight_scale_inv": torch.ones(320, 6).byte()}, "is MXFP8"),
        ("block fp8", {"weight_scale_inv": torch.ones(2, 3)}, r"scales of shape \[2, 3\]"),
        ("block fp8", {"weight_scale_inv": None}, "there is no .*weight_scale"),
        ("block fp8", {"weight": torch.ones(320, 192).to(torch.float8_e5m2)}, "is F8_E5M2"),
        ("block fp8", {"weight": torch.ones(320, 192)}, "weight_scale_inv, which this architecture does not use"),
        ("channel fp8", int8(torch.ones(320, 192))[0], "is int8, but .* is fp8; use a release"),
        ("nvfp4", {"weight_global_scale": None}, "NVFP4, which needs"),
        ("mxfp4", {"weight_packed": torch.ones(192, 160).byte()}, r"where \[320, 96\] is expected"),
    ],
)
def test_what_cannot_be_read_is_refused_from_the_headers(original, tmp_path, layout, changes, message):
    folder = changed_release(original, tmp_path / "release", layout, {f"{UP}.{end}": t for end, t in changes.items()})
    with pytest.raises(StartError, match=f"{UP}.*{message}"):
        open_stored(folder)


def test_gptq_may_hold_a_bias_of_zeros_where_the_model_has_none(original, tmp_path):
    folder = changed_release(original, tmp_path / "release", "gptq", {f"{UP}.bias": torch.zeros(320).half()})
    assert open_stored(folder).experts.read(1, 4).up.bias is None


@pytest.mark.parametrize(
    ("end", "tensor", "message"),
    [("g_idx", torch.arange(192).int() % 3, "has reordered groups"), ("bias", torch.ones(320).half(), "is not zero")],
)
def test_what_would_change_a_gptq_matrix_is_refused(original, tmp_path, end, tensor, message):
    with pytest.raises(StartError, match=f"{UP}.*{message}"):
        load_arena(changed_release(original, tmp_path / "release", "gptq", {f"{UP}.{end}": tensor}))


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq", "desc_act": True, "group_size": 128}, "has reordered groups"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"actorder": "group"}}}},
            "reordered",
        ),
        ({"quant_method": "gptq", "bits": 8}, "bits = 8 is not supported"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "the marlin packing"),
        ({"quant_method": "awq", "version": "GEMV"}, "the GEMV packing"),
    ],
)
def test_an_integer_release_that_cannot_be_read_is_refused_from_its_config(original, tmp_path, quantization, message):
    config = json.loads((original / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    with pytest.raises(StartError, match=message):
        open_stored(tmp_path)


@pytest.mark.parametrize("module", [UP, QUERY])
@pytest.mark.parametrize(
    ("layout", "end", "byte"),
    [
        ("block fp8", "weight", 0x7F),
        ("block fp8", "weight_scale_inv", 0xFF),
        ("block fp8, e8m0 scales", "scale", 0xFF),
        ("int8", "weight_scale", 0xFF),
        ("mxfp4", "weight_scale", 0xFF),
        ("nvfp4", "weight_scale", 0x7F),
        ("nvfp4", "weight_global_scale", 0),
        ("int4", "weight_scale", 0xFF),
        ("awq", "scales", 0xFF),
    ],
)
def test_a_value_that_is_not_finite_is_refused_with_its_tensor(original, tmp_path, module, layout, end, byte):
    folder = tmp_path / "release"
    write_release(original, folder, layout)
    tensors = read_weights(folder)
    tensors[f"{module}.{end}"].view(torch.uint8).view(-1)[-4:] = byte
    replace_weights(folder, tensors)
    with pytest.raises(StartError, match=f"(?=.*NaN)(?=.*{module})"):
        load_arena(folder) if module == UP else open_checkpoint(folder, "auto").read_matrix(f"{QUERY}.weight")
