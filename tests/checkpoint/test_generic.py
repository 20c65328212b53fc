"""Finding the experts of a model that has no family."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from kt_service.checkpoint.formats import exact_values
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.sidecar.fingerprint import ModelFingerprint
from kt_service.sidecar.preflight import find_servable_experts
from tests.support.checkpoints import write_checkpoint
from tests.support.releases import block_fp8

CONFIG = {"model_type": "stranger", "hidden_size": 64, "num_hidden_layers": 4, "hidden_act": "silu"}
CONFIG |= {"n_routed_experts": 3, "num_experts_per_tok": 2}
MOE_LAYERS = (1, 3)
FIRST = "model.layers.1.mlp.experts"


def split(gate, up, down, parts=("gate_proj", "up_proj", "down_proj")):
    stacks = zip(parts, (gate, up, down), strict=True)
    return {f"mlp.experts.{n}.{part}.weight": matrix for part, stack in stacks for n, matrix in enumerate(stack)}


def numbered(*stacks):
    return split(*stacks, parts=("w1", "w3", "w2"))


def fused(gate, up, down):
    return {"mlp.experts.gate_up_proj": torch.cat((gate, up), 1), "mlp.experts.down_proj": down}


def transposed(*stacks):
    return {name: stack.mT for name, stack in fused(*stacks).items()}


def random_stacks(layer, width):
    generator = torch.Generator().manual_seed(layer)
    return [torch.randn(3, *shape, generator=generator).bfloat16() for shape in ((width, 64), (width, 64), (64, width))]


def random_tensors(layout, width=96, layers=MOE_LAYERS, under="model.layers"):
    return {f"{under}.{n}.{name}": tensor for n in layers for name, tensor in layout(*random_stacks(n, width)).items()}


def opened(folder, tensors, config=CONFIG, **options):
    write_checkpoint(folder, config, {name: t.contiguous().clone() for name, t in tensors.items() if t is not None})
    return find_servable_experts(Settings(model=str(folder), **options))[1]


@pytest.mark.parametrize("width", [96, 64, 32], ids=["oblong", "square downs", "square gates and ups"])
@pytest.mark.parametrize("layout", [split, numbered, fused, transposed])
def test_each_convention_gives_the_right_matrices(tmp_path, layout, width):
    experts = opened(tmp_path, random_tensors(layout, width))
    assert (experts.config.moe_layers, experts.config.expert_width, experts.config.top_k) == (MOE_LAYERS, width, 2)
    for matrix, stack in zip(experts.source.read(3, 2), random_stacks(3, width), strict=True):
        assert np.array_equal(exact_values(matrix), stack[2].double())


def test_a_quantised_release_is_read_as_it_is(tmp_path):
    releases = {name: block_fp8(tensor.float()) for name, tensor in random_tensors(split).items()}
    tensors = {name.replace("weight", end): t for name, (parts, _) in releases.items() for end, t in parts.items()}
    experts = opened(tmp_path, tensors)
    assert experts.encoding.format == "fp8_block"
    assert np.allclose(exact_values(experts.source.read(1, 2).up), releases[f"{FIRST}.2.up_proj.weight"][1])


def test_what_is_not_a_routed_expert_is_passed_over(tmp_path):
    under = "model.language_model.layers"
    tensors = random_tensors(split, layers=(*MOE_LAYERS, 4), under=under) | random_tensors(fused, under="mtp.layers")
    for name in ("shared_experts.gate_proj.weight", "experts.e_score_correction_bias"):
        tensors[f"{under}.1.mlp.{name}"] = torch.ones(3)
    config = {"model_type": "stranger", "text_config": CONFIG | {"num_experts_per_tok": None, "moe_topk": [2] * 4}}
    experts = opened(tmp_path, tensors, config, expert_format="int8")
    assert (experts.config.moe_layers, experts.config.top_k, experts.encoding.format) == (MOE_LAYERS, 2, "int8")


def test_a_fine_tune_of_anything_is_another_model(tmp_path):
    fingerprints = []
    for number, scale in enumerate((1, 1, 1.01)):
        opened(tmp_path / str(number), random_tensors(fused) | {"model.norm.weight": torch.ones(64) * scale})
        fingerprints.append(ModelFingerprint.read("m", tmp_path / str(number)))
    assert [bool(fingerprints[0].difference_from(other)) for other in fingerprints] == [False, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": None}, "no key names the experts' activation"),
        ({"hidden_act": "relu2"}, "activation relu2 is not supported"),
        ({"hidden_activation": "gelu"}, "disagree"),
        ({"swiglu_limit": 7.0}, "swiglu_limit changes the experts' activation"),
        ({"n_routed_experts": None}, "num_experts or .* is missing"),
        ({"n_routed_experts": 2}, r"holds .*experts\.2\..* not known"),
        ({"n_routed_experts": 4}, r"lacks .*experts\.3\."),
        ({"num_experts_per_tok": 4}, "at most the 3 experts"),
        ({"num_experts_per_tok": [1, 2]}, "must be a whole number"),
        ({"hidden_size": 128}, "has shape"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_a_config_that_leaves_the_experts_open_is_refused(tmp_path, change, message):
    with pytest.raises(StartError, match=message):
        opened(tmp_path, random_tensors(split), CONFIG | change)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        (fused, {f"{FIRST}.gate_up_proj_bias": torch.ones(3, 192)}, "gate_up_proj_bias, whose part .* is not known"),
        (split, {f"{FIRST}.0.down_proj.bias": torch.ones(64)}, "down_proj.bias, whose part"),
        (split, random_tensors(fused, under="vision.layers"), "more than one set of experts"),
        (split, {f"model.layers.{n}.mlp.experts.0.gate_proj.weight": None for n in MOE_LAYERS}, "no layer with gated"),
        (split, {"model.layers.3.mlp.experts.0.gate_proj.weight": None}, r"lacks model\.layers\.3"),
        (fused, {f"{FIRST}.down_proj": None}, "lacks .*down_proj"),
        (fused, {f"{FIRST}.gate_up_proj": torch.ones(576, 64)}, "not that of experts"),
        (fused, {f"{FIRST}.down_proj": torch.ones(3, 96, 64)}, "has shape"),
    ],
)
def test_tensors_that_leave_the_experts_open_are_refused(tmp_path, layout, change, message):
    with pytest.raises(StartError, match=message):
        opened(tmp_path, random_tensors(layout) | change)


@pytest.mark.parametrize(("family", "cause"), [("longcat_flash", "pass their input on"), ("nemotron_h", "relu2")])
def test_experts_that_the_sidecar_cannot_compute_get_no_false_hope(tmp_path, family, cause):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(StartError, match=f"{cause}.* serve it with another engine"):
        find_servable_experts(Settings(model=str(tmp_path)))


@pytest.mark.parametrize("option", [{"load_format": "dummy"}, {"kt_weight_path": "a"}])
def test_flags_that_need_a_family_say_so(tmp_path, option):
    with pytest.raises(StartError, match="needs a model of a supported family"):
        opened(tmp_path, random_tensors(split), **option)
