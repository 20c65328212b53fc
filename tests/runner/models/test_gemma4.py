"""Gemma 4 against transformers, on random checkpoints in the layouts of its releases."""

import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.dense_format import dense_encodings
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.weights import open_checkpoint, open_stored
from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from tests.runner.models.gemma4 import (
    FULL,
    ROOT,
    TEXT_CONFIG,
    WINDOWED,
    published_config,
    random_weights,
    write_gemma4,
    write_quantised,
)
from tests.runner.models.test_quantised import int8_twin
from tests.support.checkpoints import read_weights, replace_weights, write_checkpoint, write_config
from tests.support.loops import complete, running_loop
from tests.support.parity import (
    RANDOM_BOUND,
    check_family,
    check_interpreted,
    every_runner,
    make_reference,
    our_logprobs,
    random_texts,
)

LENGTHS = (2, 16, 17, 170, 63)
PUBLISHED_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "global_head_dim": 512}
PUBLISHED_HEADS |= {"num_global_key_value_heads": 2, "num_hidden_layers": 2, "layer_types": [WINDOWED, FULL]}


def with_rope(layer_type, **changes):
    ropes = TEXT_CONFIG["rope_parameters"]
    return {"rope_parameters": ropes | {layer_type: ropes[layer_type] | changes}}


def prefill_ratio(folder, reference, **options):
    with running_loop(folder, **options) as loop:
        return reference.ratio(loop, "prefill batched")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_gemma4(tmp_path_factory.mktemp("bf16"))


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, random_texts(LENGTHS))


@every_runner
def test_the_bf16_release(folder, reference, runner):
    check_family(folder, reference, runner)


@pytest.mark.long
@every_runner
def test_the_published_heads_and_widths_beyond_the_published_window(tmp_path, runner):
    sizes = {"sliding_window": 1024, "moe_intermediate_size": 704, "intermediate_size": 2112}
    folder = write_gemma4(tmp_path, max_position_embeddings=4096, **PUBLISHED_HEADS | sizes)
    reference = make_reference(folder, random_texts((2500, 40)))
    with running_loop(folder, chunked_prefill_size=700, **runner) as loop:
        assert reference.ratio(loop, "mixed batched") <= RANDOM_BOUND


@pytest.mark.long
def test_on_interpreted_triton_kernels(folder):
    check_interpreted(folder, make_reference(folder, random_texts((9, 40))), ["mixed batched"], chunked_prefill_size=24)


@pytest.mark.parametrize("layout", ["nvfp4, modelopt", pytest.param("channel fp8", marks=pytest.mark.long)])
@every_runner
def test_a_quantised_release(tmp_path, layout, runner):
    release, twin = write_quantised(tmp_path, layout)
    assert open_stored(release).experts.encoding.format in layout
    assert prefill_ratio(release, make_reference(twin, random_texts(LENGTHS)), **runner) <= RANDOM_BOUND


@pytest.mark.long
def test_full_layers_with_values_of_their_own_and_no_cap(tmp_path):
    folder = write_gemma4(tmp_path, attention_k_eq_v=False, final_logit_softcapping=None)
    assert prefill_ratio(folder, make_reference(folder, random_texts(LENGTHS))) <= RANDOM_BOUND


@pytest.mark.parametrize("part", ["whole", "text"])
def test_a_model_saved_by_transformers_is_the_same_model(folder, tmp_path, part):
    if part == "text":
        config = TEXT_CONFIG | {"architectures": ["Gemma4ForCausalLM"]}
        source = write_checkpoint(tmp_path / "text", config, random_weights(config, "model"))
    model = AutoModelForCausalLM.from_pretrained(source if part == "text" else folder, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "saved")
    assert "per_layer_config" in (tmp_path / "saved/config.json").read_text()
    before, after = open_stored(folder), open_stored(tmp_path / "saved")
    assert replace(after.family.config, model_type="gemma4") == before.family.config
    for ours, theirs in zip(before.dense.values(), after.dense.values(), strict=True):
        assert ours.read_bf16().tobytes() == theirs.read_bf16().tobytes()
    for ours, theirs in zip(before.experts.read(1, 3), after.experts.read(1, 3), strict=True):
        assert ours.codes.tobytes() == theirs.codes.tobytes()


@pytest.mark.parametrize("kept", [{}, {"attention_k_eq_v": True}, {"global_head_dim": 256}])
def test_what_a_config_leaves_out_is_what_transformers_assumes(tmp_path, kept):
    sizes = ("model_type", "eos_token_id", "enable_moe_block", "top_k_experts", "max_position_embeddings")
    sizes += ("num_experts", "num_attention_heads", "num_key_value_heads", "hidden_size_per_layer_input")
    config = {key: value for key, value in TEXT_CONFIG.items() if key in sizes or key.endswith("_size")}
    write_config(tmp_path, config | {"num_hidden_layers": 14} | kept)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert read_config(tmp_path) == read_config(tmp_path / "saved")


@pytest.mark.long
def test_it_is_the_same_after_converting(folder, reference, tmp_path):
    Converter(folder, tmp_path, "auto").run(1, lambda _: None, lambda _: None)
    assert prefill_ratio(tmp_path, reference) <= RANDOM_BOUND


@pytest.mark.long
@pytest.mark.parametrize("expert_format", ["int8", "int4"])
def test_experts_of_the_published_width_can_be_quantised(tmp_path, expert_format):
    folder, case = write_gemma4(tmp_path / "bf16", moe_intermediate_size=704), (random_texts((90,)), "prefill alone")
    Converter(folder, tmp_path / "converted", expert_format).run(1, lambda _: None, lambda _: None)
    scores = []
    for source, options in (folder, {}), (folder, {"expert_format": expert_format}), (tmp_path / "converted", {}):
        with running_loop(source, **options) as loop:
            scores.append(our_logprobs(loop, *case))
    exact, at_start, converted = scores
    assert torch.equal(at_start, converted) and 0 < (at_start - exact).abs().median() < 0.2


@pytest.mark.long
def test_int8_leaves_the_router_alone_and_scores_as_its_own_values(folder, tmp_path):
    encodings = dense_encodings(open_checkpoint(folder, "auto"), "int8")
    assert {name.split(".", 4)[-1] for name in encodings if encodings[name].format == "bf16"} == {"router.proj.weight"}
    reference = make_reference(int8_twin(folder, tmp_path / "twin"), random_texts(LENGTHS))
    assert prefill_ratio(folder, reference, dense_format="int8") <= RANDOM_BOUND


@pytest.mark.long
def test_pre_empted_requests_go_on_as_they_were(folder):
    reference = make_reference(folder, random_texts((90, 80, 70)))
    with running_loop(folder, chunked_prefill_size=30, max_total_tokens=128) as loop:
        assert reference.ratio(loop, "decode batched") <= RANDOM_BOUND
        assert loop.stats().preemptions


@pytest.mark.long
def test_given_embeddings_are_scaled_already(folder):
    ids, params = random_texts((30,))[0], SamplingParams(max_tokens=5, ignore_eos=True, temperature=0, logprobs=True)
    rows = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).get_input_embeddings()(torch.tensor(ids))
    with running_loop(folder) as loop:
        [given] = complete(loop, Request("rows", [0] * len(ids), params, embeds=rows.detach().numpy().tobytes()))
        [looked_up] = complete(loop, Request("ids", ids, params))
    assert given.logprobs == pytest.approx(looked_up.logprobs, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 24},
        {"final_logit_softcapping": 30},
        {"hidden_activation": "silu"},
        with_rope(FULL, partial_rotary_factor=0.5),
        with_rope(FULL, rope_theta=300),
        with_rope(WINDOWED, rope_theta=900),
    ],
)
def test_parity_fails_if_an_option_is_misread(folder, reference, tmp_path, changes):
    faulty = write_config(shutil.copytree(folder, tmp_path / "faulty"), published_config(**changes))
    assert prefill_ratio(faulty, reference) > RANDOM_BOUND


@pytest.mark.long
@pytest.mark.parametrize(
    "end",
    [
        *("layer_scalar", "router.scale", "router.per_expert_scale", "post_attention_layernorm.weight"),
        *(f"pre_feedforward_layernorm{branch}.weight" for branch in ("", "_2")),
        *(f"post_feedforward_layernorm{branch}.weight" for branch in ("", "_1", "_2")),
    ],
)
def test_parity_fails_if_a_small_tensor_is_left_out(folder, reference, tmp_path, end):
    faulty = shutil.copytree(folder, tmp_path / "faulty")
    replace_weights(faulty, {n: torch.ones_like(t) if n.endswith(end) else t for n, t in read_weights(faulty).items()})
    assert prefill_ratio(faulty, reference) > RANDOM_BOUND


@pytest.mark.long
def test_parity_fails_without_the_values_norm(tmp_path, monkeypatch):
    """The norm after attention hides a factor that all values share, so these have unlike sizes."""
    weights = random_weights(TEXT_CONFIG)
    weights[f"{ROOT}.layers.0.self_attn.v_proj.weight"][: TEXT_CONFIG["head_dim"]] *= 4
    folder = write_checkpoint(tmp_path, published_config(), weights)
    reference = make_reference(folder, random_texts(LENGTHS))
    assert prefill_ratio(folder, reference) <= RANDOM_BOUND
    monkeypatch.setattr("kt_service.runner.models.gemma4.norm_values", lambda *_: None)
    assert prefill_ratio(folder, reference) > RANDOM_BOUND


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"enable_moe_block": False, "num_experts": None}, "this Gemma 4 is dense"),
        ({"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input = 256 is not supported"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers = 1 is not supported"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"attention_bias": True}, "attention_bias"),
        ({"num_global_key_value_heads": 4}, "num_global_key_value_heads must divide"),
        ({"top_k_experts": None}, "top_k_experts or .* is missing"),
        ({"per_layer_config": {"1": {"head_dim": 96}, "2": {"head_dim": 64}}}, "per_layer_config may only"),
        ({"per_layer_config": {n: {"intermediate_size": 96} for n in "12"}}, "per_layer_config may only"),
        (with_rope(FULL, rope_type="yarn"), r"full_attention\.rope_type = \"yarn\" is not supported"),
        (with_rope(FULL, factor=8), r"full_attention\.factor = 8 is not supported"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(StartError, match=message):
        read_config(write_config(tmp_path, published_config(**changes)))
