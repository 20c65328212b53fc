"""A GGUF of each family reads as the config and the weights that it was converted from."""

import pickle
import shutil
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest

from kt_service.checkpoint.adapter.stored import check_copy
from kt_service.checkpoint.config import Routing
from kt_service.checkpoint.families import FAMILIES, read_config
from kt_service.checkpoint.formats import exact_values
from kt_service.checkpoint.gguf.families import ARCHITECTURE_OF_TYPE
from kt_service.checkpoint.spool import Spool
from kt_service.checkpoint.weights import open_checkpoint, open_stored, published_fingerprint
from kt_service.common.errors import StartError
from tests.support.checkpoints import EOS, read_weights, replace_weights
from tests.support.gguf_models import convert, mixed, write_gguf_model
from tests.support.gguf_originals import CONFIGS, write_original
from tests.support.releases import write_twin


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    return lambda name: root / name if (root / name).exists() else write_original(root / name, name)


def assert_same_model(path, twin):
    """`twin` has the file's values in FP32, under the published names."""
    ours, theirs = open_stored(path), open_stored(twin)
    config = theirs.family.config
    # Without the model's type, which for Qwen3.5 has two spellings.
    assert replace(ours.family.config, model_type="") == replace(config, model_type="")
    assert len(ours.dense) == len(theirs.dense)
    for (name, weight), expected in zip(ours.dense.items(), theirs.dense.values(), strict=True):
        assert weight.shape == expected.shape, name
        tolerance = 1e-6 if name.endswith("A_log") or config.norm_offset else 0
        np.testing.assert_allclose(weight.read_exact(), expected.read_exact(), 0, tolerance, err_msg=name)
        if len(weight.shape) == 2 and not name.endswith("tid2eid"):
            assert np.array_equal(weight.read_bf16(), expected.read_bf16()), name
    for layer in config.moe_layers:
        for expert in (0, config.num_experts - 2):
            for matrix, expected in zip(*(m.experts.read(layer, expert) for m in (ours, theirs)), strict=True):
                assert np.array_equal(exact_values(matrix).astype(expected.codes.dtype), expected.codes)
                assert np.array_equal(matrix.bias, expected.bias)
    return ours


def check(tmp_path, original, conversion):
    return assert_same_model(
        conversion.write(tmp_path / "model.gguf"), write_twin(original, tmp_path / "twin", conversion.exact)
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_reads_as_its_original(tmp_path, originals, name):
    conversion = convert(originals(name), mixed)
    model = check(tmp_path, originals(name), conversion)
    assert model.family.config.model_type == CONFIGS[name]["model_type"].removesuffix("_text")
    for index, layer in enumerate(model.family.config.moe_layers):
        parts = ("gate_up", "gate_up", "down") if name == "gemma4" else ("gate", "up", "down")
        stored = [conversion.tensors[f"blk.{layer}.ffn_{part}_exps.weight"][0] for part in parts]
        assert [encoding.format.upper() for encoding in model.experts.encoding.layers[index]] == stored
    for weight in model.dense.values():
        if len(weight.shape) == 2 and weight.codes.dtype[0] in "QM" and not hasattr(weight, "halves"):
            assert weight.read_matrix().encoding.format == weight.codes.dtype.lower()
    assert model.experts.identity().difference_from(open_stored(originals(name)).experts.identity()) is None


def test_only_the_family_that_llama_cpp_lacks_has_no_architecture():
    assert FAMILIES.keys() - ARCHITECTURE_OF_TYPE.keys() == {"xverse"}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek_v3", "attn_kv_b"),
        ("qwen3_5_moe", "ffn_gate_up_exps"),
        ("gpt_oss", "ffn_gate_up_exps"),
        ("qwen3_5_moe", "attn_qkv"),
        ("qwen3_next", "ssm_in"),
        ("qwen4_exp", "unmerged"),
        ("gemma4", "unmerged"),
        ("gemma4", "attn_qkv"),
        ("glm4_moe", "attn_qkv"),
        ("mixtral", "attn_qkv"),
        ("mixtral", "each expert"),
    ],
)
def test_the_other_layouts(tmp_path, originals, name, layout):
    conversion = convert(originals(name), mixed, (layout,))
    if (name, layout) == ("gpt_oss", "ffn_gate_up_exps"):
        for layer in ("blk.0", "blk.1"):
            both = [conversion.tensors.pop(f"{layer}.ffn_{part}_exps.bias")[1] for part in ("gate", "up")]
            conversion.tensors[f"{layer}.ffn_gate_up_exps.bias"] = "F32", np.hstack(both)
    check(tmp_path, originals(name), conversion)


def test_a_file_with_the_whole_up_matrix_and_its_halves(tmp_path, originals):
    whole, split = (convert(originals("deepseek_v3"), "Q4_0", layouts) for layouts in (("attn_kv_b",), ()))
    whole.tensors |= {name: tensor for name, tensor in split.tensors.items() if "_b." in name}
    model = check(tmp_path, originals("deepseek_v3"), whole)
    assert model.dense["model.layers.1.self_attn.kv_b_proj.weight"].format == "q4_0"


def test_a_matrix_that_was_split_by_rows_keeps_its_codes_where_its_pieces_are_alike(tmp_path, originals):
    model = check(tmp_path, originals("qwen3_next"), convert(originals("qwen3_next"), "Q4_1"))
    weight = model.dense["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    assert (weight.halves, weight.read_matrix().encoding.format) == (None, "q4_1")
    assert np.array_equal(exact_values(weight.read_matrix(), np.float32), weight.read_exact())


def test_the_halves_of_the_up_matrix_keep_their_codes(tmp_path, originals):
    conversion = convert(originals("deepseek_v3"), lambda name: "Q5_0" if "k_b" in name else "Q4_1")
    up = open_stored(conversion.write(tmp_path / "model.gguf")).dense["model.layers.1.self_attn.kv_b_proj.weight"]
    for half, name in zip(up.halves, ("k_b", "v_b"), strict=True):
        kind, blocks = conversion.tensors[f"blk.1.attn_{name}.weight"]
        expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
        assert half.read_matrix().encoding.format == kind.lower()
        assert np.array_equal(exact_values(half.read_matrix(), np.float32), np.concatenate(expected))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "granitemoe"])
def test_rows_and_columns_move_with_their_scales_in_types_of_256(tmp_path, name):
    types = partial(mixed, turns=("Q4_K", "Q6_K", "Q2_K", "IQ4_XS", "Q3_K", "Q5_K"))
    sizes = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256} if name != "granitemoe" else {}
    assert_same_model(*write_gguf_model(tmp_path, name, types, wide=True, intermediate_size=256, **sizes))


def test_blocks_that_span_the_heads_which_must_move_are_refused(tmp_path):
    sizes = {"linear_num_value_heads": 8}
    path, _ = write_gguf_model(tmp_path, "qwen3_5_moe", lambda name: "Q4_K" if "ssm_out" in name else "Q8_0", **sizes)
    with pytest.raises(StartError, match=r"blk\.0\.ssm_out\.weight in .*model\.gguf is Q4_K, whose blocks span heads"):
        open_stored(path)


@pytest.mark.parametrize("kind", ["F16", "F32"])
def test_floats_of_other_widths(tmp_path, originals, kind):
    assert check(tmp_path, originals("mixtral"), convert(originals("mixtral"), kind)).experts.rounded_from == [kind]


def test_nvfp4_takes_its_factors(tmp_path):
    original = write_original(tmp_path / "original", "granitemoe", intermediate_size=64)
    conversion, random = convert(original), np.random.default_rng(0)

    def nvfp4(name, *shape):
        blocks = random.integers(0, 120, (*shape[:-1], shape[-1] // 64 * 36), np.uint8)
        factors = random.uniform(0.5, 2, shape[:-2] or 1).astype(np.float32)
        conversion.tensors |= {f"{name}.weight": ("NVFP4", blocks), f"{name}.scale": ("F32", factors)}
        conversion.tensors[f"{name}.input_scale"] = "F32", 2 * factors
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4) * factors.reshape(*shape[:-2], 1, 1)

    keys, ups = nvfp4("blk.1.attn_k", 64, 128), nvfp4("blk.1.ffn_up_exps", 7, 64, 128)
    model = open_stored(conversion.write(tmp_path / "model.gguf"))
    halves = keys.reshape(2, 16, 2, 128).swapaxes(1, 2).reshape(64, 128)
    np.testing.assert_allclose(model.dense["model.layers.1.self_attn.k_proj.weight"].read_exact(), halves, 1e-6)
    np.testing.assert_allclose(exact_values(model.experts.read(1, 4).up), ups[4], 1e-6)

    conversion.tensors["blk.1.ffn_up_exps.scale"] = "F32", np.ones(6, np.float32)
    with pytest.raises(StartError, match="must hold one number for each matrix"):
        open_stored(conversion.write(tmp_path / "short.gguf"))


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("qwen2_moe", "expert_feed_forward_length expert_shared_feed_forward_length"),
        ("olmoe", "attention.head_count_kv"),
        ("deepseek_v2_lite", "expert_gating_func expert_group_count expert_group_used_count"),
        ("glm4_moe_lite", "expert_gating_func"),
        ("glm4_moe", "expert_gating_func"),
        ("kimi_k2", "rope.scaling.yarn_beta_fast"),
        ("gpt_oss", "rope.scaling.yarn_truncate"),
        ("qwen3_5_moe", "full_attention_interval"),
        ("deepseek_v4", "attention.compress_ratios"),
    ],
)
def test_keys_that_older_files_lack(tmp_path, originals, name, missing):
    conversion = convert(originals(name), "BF16")
    conversion.keys = {key: value for key, value in conversion.keys.items() if key not in missing.split()}
    config = read_config(conversion.write(tmp_path / "model.gguf"))
    assert replace(config, model_type="") == replace(read_config(originals(name)), model_type="")


def test_deepseek_v3_gets_the_groups_that_its_first_files_do_not_state(tmp_path, originals):
    conversion = convert(originals("deepseek_v3"), "BF16")
    del conversion.keys["expert_group_count"], conversion.keys["expert_group_used_count"]
    assert read_config(conversion.write(tmp_path / "other.gguf")).routing == Routing(True, "sigmoid", 2.5, 1, 1, 2)
    conversion.keys |= {"embedding_length": 7168, "expert_count": 256}
    assert read_config(conversion.write(tmp_path / "v3.gguf")).routing == Routing(True, "sigmoid", 2.5, 8, 4, 2)


def test_groks_first_files_and_its_newer_names(tmp_path, originals):
    conversion = convert(originals("grok-1"), "BF16")
    conversion.tensors = {name.replace("layer_output", "post_ffw"): it for name, it in conversion.tensors.items()}
    for key in ("attention.output_scale", "embedding_scale", "logit_scale"):
        del conversion.keys[key]
    config = open_stored(conversion.write(tmp_path / "model.gguf")).family.config
    scales = config.attention_scale, config.embedding_scale, config.logit_scale, config.attention_cap
    assert scales == pytest.approx((0.08838834764831845, 78.38367176906169, 0.5773502691896257, 30))


def test_mtp_layers_are_skipped_whether_the_file_has_them_or_only_announces_them(tmp_path, originals):
    conversion = convert(originals("glm4_moe"), "BF16")
    conversion.tensors = {name: it for name, it in conversion.tensors.items() if not name.startswith("blk.3.")}
    assert open_stored(conversion.write(tmp_path / "stripped.gguf")).family.config.num_layers == 3
    conversion.keys["block_count"] = 3
    assert open_stored(conversion.write(tmp_path / "uncounted.gguf")).family.config.num_layers == 3


def test_a_padded_vocabulary_and_a_file_without_a_tokenizer(tmp_path):
    conversion = convert(write_original(tmp_path / "original", "granitemoe", vocab_size=288))
    config = read_config(conversion.write(tmp_path / "padded.gguf"))
    assert (config.vocab_size, config.tied_embedding, EOS in config.eos_token_ids) == (288, True, True)
    conversion.others = {"tokenizer.ggml.model": "none"}
    assert read_config(conversion.write(tmp_path / "bare.gguf")).vocab_size == 288


def without(*endings):
    return lambda tensors: {name: it for name, it in tensors.items() if not name.endswith(endings)}


def adding(name, kind="F32", data=None):
    return lambda tensors: tensors | {name: (kind, np.ones(32, np.float32) if data is None else data)}


REFUSALS = {
    "dense": ({"expert_count": None}, None, r"holds a dense model \(architecture llama\)"),
    "no key": ({"embedding_length": None}, None, r"llama\.embedding_length is missing"),
    "text for a number": ({"block_count": "2"}, None, r"llama\.block_count must be a whole number"),
    "heads by layer": ({"attention.head_count": [4, 2]}, None, r"head_count must be a whole number.*\[4, 2\]"),
    "too many layers": ({"block_count": 4_000_000_000}, None, "there is no layer 3999999999"),
    "too few layers": ({"block_count": 1}, None, r"holds blk\.1\.attn_k\.weight, .* which mixtral models do not have"),
    "too many experts": ({"expert_count": 4_000_000_000}, None, r"ffn_gate_inp\.weight .* has shape \[7, 128\]"),
    "wrong heads": ({"attention.head_count_kv": 4}, None, r"attn_k\.weight .* says \[128, 128\]"),
    "linear RoPE": ({"rope.scaling.factor": 2.0}, None, "RoPE scaling of type linear is not supported"),
    "partial RoPE": ({"rope.dimension_count": 16}, None, r"llama\.rope\.dimension_count = 16 is not supported"),
    "temperature": ({"attention.temperature_scale": 0.5}, None, r"temperature_scale = 0\.5 is not supported"),
    "no tensor": ({}, without("1.attn_v.weight"), r"lacks blk\.1\.attn_v\.weight"),
    "no experts": ({}, without("down_exps.weight"), "there is no matrix ffn_down_exps"),
    "another tensor": ({}, adding("rope_freqs.weight"), r"holds rope_freqs\.weight, which"),
    "a factor on Q8_0": ({}, adding("blk.0.attn_q.scale"), r"holds blk\.0\.attn_q\.scale, which"),
    "a quantised norm": ({}, adding("output_norm.weight", "Q8_0", np.zeros(136, np.uint8)), "cannot be of type Q8_0"),
    "an integer norm": ({}, adding("output_norm.weight", "I32", np.zeros(128, np.int32)), "cannot be of type I32"),
    "only MTP": ({}, lambda _: adding("blk.2.nextn.enorm.weight")({}), "holds only a model's MTP layers"),
}


@pytest.fixture(scope="module")
def mixtral(originals):
    return convert(originals("mixtral"))


@pytest.mark.parametrize(("keys", "change", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, mixtral, keys, change, message):
    keys = {key: value for key, value in (mixtral.keys | keys).items() if value is not None}
    path = replace(mixtral, keys=keys, tensors=(change or dict)(mixtral.tensors)).write(tmp_path / "bad.gguf")
    with pytest.raises(StartError, match=message) as error:
        open_stored(path)
    assert str(path) in str(error.value)


def test_an_unknown_architecture_and_rotated_weights_are_refused(tmp_path, mixtral):
    with pytest.raises(StartError, match=r"the architecture llama4 is not supported; use one of dbrx, deepseek, "):
        read_config(replace(mixtral, architecture="llama4").write(tmp_path / "other.gguf"))
    with pytest.raises(StartError, match="Hadamard rotation"):
        read_config(replace(mixtral, others={"prism.hadamard.version": 1}).write(tmp_path / "rotated.gguf"))


def test_more_tokens_than_the_embedding_has_rows_are_refused(tmp_path, originals):
    conversion = convert(originals("mixtral"))
    conversion.others["tokenizer.ggml.tokens"].append("<|im_end|>")
    conversion.others["tokenizer.ggml.token_type"].append(3)
    with pytest.raises(StartError, match=r"model.gguf: it has 261 tokens, but token_embd.weight has 260 rows"):
        open_stored(conversion.write(tmp_path / "model.gguf"))


def test_a_scale_that_is_not_finite_names_its_tensor(tmp_path, mixtral):
    blocks = mixtral.tensors["blk.1.ffn_up_exps.weight"][1].copy()
    blocks[3, 5, :2] = np.float16([np.nan]).view(np.uint8)
    tensors = mixtral.tensors | {"blk.1.ffn_up_exps.weight": ("Q8_0", blocks)}
    experts = open_stored(replace(mixtral, tensors=tensors).write(tmp_path / "nan.gguf")).experts
    experts.read(1, 2)
    with pytest.raises(StartError, match=r"blk\.1\.ffn_up_exps\.weight in .*nan\.gguf"):
        experts.read(1, 3)


def test_the_experts_of_a_layer_must_be_alike(tmp_path, originals):
    conversion = convert(originals("mixtral"), lambda name: "Q4_0" if "up.3" in name else "Q8_0", ("each expert",))
    with pytest.raises(
        StartError, match=r"blk\.0\.ffn_up\.3\.weight .* is q4_0, but blk\.0\.ffn_up\.0\.weight is q8_0"
    ):
        open_stored(conversion.write(tmp_path / "model.gguf"))


def test_an_adapters_copy_of_the_embedding_may_differ_by_the_files_rounding_only(tmp_path, originals):
    original = shutil.copytree(originals("mixtral"), tmp_path / "original")
    weights, name = read_weights(original), "model.embed_tokens.weight"
    weights[name][7] *= 1e-5  # an unused token, whose scale is too small for FP16
    replace_weights(original, weights)
    checkpoint = open_checkpoint(convert(original).write(tmp_path / "model.gguf"), "auto")
    check_copy(open_stored(original).dense[name].codes, "model.embed_tokens", checkpoint, "")
    weights[name][9] *= 1.2
    replace_weights(original, weights)
    with pytest.raises(StartError, match="differs from the model's own weights, first at token 9"):
        check_copy(open_stored(original).dense[name].codes, "model.embed_tokens", checkpoint, "")


def test_identity_and_fingerprint_tell_models_apart(tmp_path, originals, mixtral):
    path = mixtral.write(tmp_path / "model.gguf")
    parts = mixtral.write(tmp_path / "parts.gguf", split_max_tensors=9)
    smaller = convert(originals("mixtral"), "Q4_0").write(tmp_path / "smaller.gguf")
    other, _ = write_gguf_model(tmp_path, "mixtral", seed=1)
    own, parts, smaller, other = (open_stored(one).experts for one in (path, parts, smaller, other))
    assert published_fingerprint(own) == published_fingerprint(parts)
    assert len({published_fingerprint(one) for one in (own, smaller, other)}) == 3
    assert own.identity().difference_from(smaller.identity()) is None
    assert "routers differ" in own.identity().difference_from(other.identity())


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3"])
def test_a_weight_outlives_its_file_in_the_spool_and_reaches_another_rank(tmp_path, name):
    path, _ = write_gguf_model(tmp_path, name, mixed)
    dense, spool = open_stored(path).dense, Spool()
    expected = {name: weight.read_exact() for name, weight in dense.items()}
    copies = {name: spool.copy(weight) for name, weight in dense.items()}
    shutil.rmtree(path.parent)
    for name, weight in copies.items():
        assert np.array_equal(pickle.loads(pickle.dumps(weight)).read_exact(), expected[name]), name
    spool.close()
