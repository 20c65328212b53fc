import shutil
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.weights import open_stored
from kt_service.common.errors import StartError
from tests.runner.models.grouped_query import (
    EXPERT_FORMATS,
    NOT_IN_TRANSFORMERS,
    PUBLISHED,
    published_config,
    write_family,
    write_model,
)
from tests.support.checkpoints import change_config, read_weights, replace_weights, write_config
from tests.support.loops import running_loop
from tests.support.parity import (
    RANDOM_BOUND,
    check_family,
    check_interpreted,
    every_runner,
    make_reference,
    random_texts,
)

IN_TRANSFORMERS = [family for family in PUBLISHED if family not in NOT_IN_TRANSFORMERS]
LENGTHS = (2, 16, 17, 170, 63)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """Gives a family's folder, in the format of its release, and its reference."""

    @cache
    def make(family, lengths=LENGTHS):
        folder, reference_of = write_family(tmp_path_factory.mktemp(family), family)
        return folder, reference_of(random_texts(lengths))

    return make


@every_runner
@pytest.mark.parametrize("family", PUBLISHED)
def test_parity(model_of, family, runner):
    folder, reference = model_of(family)
    assert open_stored(folder).experts.encoding.format == EXPERT_FORMATS.get(family, "bf16")
    check_family(folder, reference, runner)


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt_oss", "minimax_m2", "grok-1", "dbrx"])
def test_prefill_on_interpreted_triton_kernels(model_of, family):
    check_interpreted(*model_of(family, (17, 50)), modes=["prefill batched"])


def test_dbrx_is_the_same_after_converting(model_of, tmp_path):
    folder, reference = model_of("dbrx")
    Converter(folder, tmp_path, "auto").run(1, lambda _: None, lambda _: None)
    with running_loop(tmp_path) as loop:
        assert reference.ratio(loop, "prefill batched") <= RANDOM_BOUND


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"sliding_window": 42}),
        ("olmoe", {"clip_qkv": None}),
        ("olmoe", {"norm_topk_prob": True}),
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"rope_scaling": None}),
        ("gpt_oss", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
        ("gpt_oss", {"swiglu_limit": 7}),
        ("gpt_oss", {"rope_scaling": PUBLISHED["gpt_oss"]["rope_scaling"] | {"truncate": True}}),
        ("glm4_moe", {"topk_group": 3}),
        ("glm4_moe", {"partial_rotary_factor": 1}),
        ("minimax_m2", {"rotary_dim": 48}),
        ("deepseek", {"norm_topk_prob": True}),
        ("xverse", {"norm_topk_prob": False}),
        ("grok-1", {"max_attn_value": 30}),
        ("dbrx", {"attn_config": PUBLISHED["dbrx"]["attn_config"] | {"rope_theta": 10_000}}),
        ("dbrx", {"attn_config": PUBLISHED["dbrx"]["attn_config"] | {"clip_qkv": None}}),
        ("dbrx", {"ffn_config": PUBLISHED["dbrx"]["ffn_config"] | {"moe_normalize_expert_weights": None}}),
    ],
)
def test_parity_fails_if_an_option_is_misread(model_of, tmp_path, family, changes):
    folder, reference = model_of(family)
    with running_loop(change_config(shutil.copytree(folder, tmp_path / "faulty"), **changes)) as loop:
        assert reference.ratio(loop, "prefill batched") > RANDOM_BOUND


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "end"),
    [
        ("gpt_oss", "sinks"),
        ("gpt_oss", "router.bias"),
        ("gpt_oss", "k_proj.bias"),
        ("gpt_oss", "o_proj.bias"),
        ("gpt_oss", "down_proj_bias"),
        ("qwen2_moe", "shared_expert_gate.weight"),
        ("glm4_moe", "e_score_correction_bias"),
        ("minimax_m2", "e_score_correction_bias"),
        ("minimax_m2", "k_norm.weight"),
        ("grok-1", "post_moe_norm.scale"),
    ],
)
def test_parity_fails_if_a_small_tensor_is_misread(model_of, tmp_path, family, end):
    folder, reference = model_of(family)
    faulty = shutil.copytree(folder, tmp_path / "faulty")
    replace_weights(faulty, {name: t.flip(-1) if name.endswith(end) else t for name, t in read_weights(faulty).items()})
    with running_loop(faulty) as loop:
        assert reference.ratio(loop, "prefill batched") > RANDOM_BOUND


@pytest.mark.parametrize("family", ["qwen3_moe", "olmoe"])
def test_attention_bias_is_on_all_four_matrices(tmp_path, family):
    folder = write_model(tmp_path, family, attention_bias=True)
    with running_loop(folder) as loop:
        assert make_reference(folder, random_texts(LENGTHS)).ratio(loop, "prefill batched") <= RANDOM_BOUND


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_a_model_saved_by_transformers_is_the_same_model(tmp_path, family):
    published = write_model(tmp_path / "published", family)
    AutoModelForCausalLM.from_pretrained(published, dtype=torch.bfloat16).save_pretrained(tmp_path / "saved")
    assert "rope_parameters" in (tmp_path / "saved/config.json").read_text()
    before, after = open_stored(published), open_stored(tmp_path / "saved")
    assert after.family.config == before.family.config
    for ours, theirs in zip(before.experts.read(1, 3), after.experts.read(1, 3), strict=True):
        assert ours.codes.tobytes() == theirs.codes.tobytes()


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_what_a_config_leaves_out_is_what_transformers_assumes(tmp_path, family):
    optional = (
        *("rms_norm_eps", "rope_theta", "rope_scaling", "partial_rotary_factor", "hidden_act", "tie_word_embeddings"),
        *("attention_bias", "use_qk_norm", "sliding_window", "layer_types", "swiglu_limit", "norm_topk_prob"),
        *("n_group", "topk_group", "routed_scaling_factor", "n_shared_experts", "first_k_dense_replace"),
        *("num_nextn_predict_layers", "decoder_sparse_step", "mlp_only_layers", "head_dim", "rotary_dim"),
    )
    required = {key: value for key, value in published_config(family).items() if key not in optional}
    AutoConfig.from_pretrained(write_config(tmp_path, required)).save_pretrained(tmp_path / "saved")
    assert read_config(tmp_path) == read_config(tmp_path / "saved")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2_moe", {"layer_types": ["sliding_attention"] * 3}, "layer_types with sliding_attention"),
        ("qwen3_moe", {"mlp_only_layers": [1, 3, 5]}, "leave no layer with experts"),
        ("qwen3_moe", {"mlp_only_layers": "3"}, "mlp_only_layers must be a list"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "for each of the 3 layers"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 3}, "layer_types must give"),
        ("gpt_oss", {"swiglu_alpha": 1}, "swiglu_alpha"),
        ("mixtral", {"embedding_multiplier_scale": 78.4}, "this is Grok-1"),
        ("olmoe", {"sliding_window": 64}, "sliding_window = 64 .* null"),
        ("olmoe", {"clip_qkv": -8}, "clip_qkv must be"),
        ("glm4_moe", {"n_group": 5}, "n_group must divide"),
        ("glm4_moe", {"topk_group": 1}, "topk_group must keep"),
        ("glm4_moe", {"first_k_dense_replace": 3}, "so 3 layers have no experts"),
        ("glm4_moe", {"partial_rotary_factor": 2}, "partial_rotary_factor must be at most 1"),
        ("glm4_moe", {"head_dim": 50}, "rotate 25 dimensions"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1]}, "linear attention"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("minimax_m2", {"rotary_dim": 64}, "rotary_dim must agree"),
        ("minimax_m2", {"partial_rotary_factor": 0.25}, "rotary_dim must agree"),
        ("deepseek", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling of type dynamic"),
        ("xverse", {"num_experts": None}, "is dense"),
        ("grok-1", {"router_logit_softcapping": 30}, "router_logit_softcapping"),
        ("dbrx", {"ffn_config": {"moe_normalize_expert_weights": 2}}, "moe_normalize_expert_weights = 2"),
        (
            "dbrx",
            {"ffn_config": PUBLISHED["dbrx"]["ffn_config"] | {"ffn_act_fn": {"name": "relu"}}},
            "ffn_act_fn.name relu",
        ),
        ("dbrx", {"d_model": None}, "d_model or hidden_size is missing"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, changes, message):
    with pytest.raises(StartError, match=message):
        read_config(write_config(tmp_path, published_config(family, **changes)))


def test_quantised_experts_that_would_need_transposing_are_refused(tmp_path):
    folder = write_model(tmp_path, "dbrx")
    weights = read_weights(folder)
    for name in [name for name in weights if ".experts." in name]:
        weights |= {name: weights[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}
    replace_weights(folder, weights)
    with pytest.raises(StartError, match=r"mlp\.w2 .* is fp8, which is not supported for this architecture"):
        open_stored(folder)
