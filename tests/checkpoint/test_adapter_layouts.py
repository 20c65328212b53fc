"""What we read from each layout, against the deltas that PEFT merges, or that the layout was written from."""

import json
import math
import tracemalloc
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kt_service.checkpoint.adapter.adapter import dense_targets, expert_targets
from kt_service.checkpoint.adapter.random_adapter import RandomAdapter
from kt_service.checkpoint.adapter.stored import open_adapter
from kt_service.checkpoint.weights import open_checkpoint, open_stored
from kt_service.common.errors import RequestError
from tests.runner.models import gemma4, grouped_query, test_deepseek_v2, test_qwen3_5_moe
from tests.support import adapter_layouts
from tests.support.adapters import PARTS, PREFIX, pair_tensors, random_lora, write_adapter
from tests.support.checkpoints import change_config, read_weights, write_config, write_random_checkpoint
from tests.support.peft_adapters import (
    FUSED,
    MODELS,
    base_model,
    confuse_inputs_and_outputs,
    every_target,
    save_with_peft,
)

CONFIG = "adapter_config.json"
QUICK = ("qwen3_moe", "qwen3_5", "granitemoe", "mixtral", "dbrx", "gpt_oss, mxfp4", "deepseek_v4, mxfp4")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def make(name):
        root = tmp_path_factory.mktemp("model")
        if name == "granitemoe":  # PEFT would merge the head's delta into a tied embedding too
            return write_random_checkpoint(root, name, tie_word_embeddings=False)
        if name == "gemma4":
            return gemma4.write_gemma4(root, tie_word_embeddings=False)
        return MODELS[name](root).twin if name in MODELS else grouped_query.write_model(root, name)

    return make


def read_deltas(folder, model):
    """By dense module, and by (layer, part)."""
    checkpoint = open_checkpoint(model, "auto")
    adapter, deltas, expert_ranks = open_adapter(folder, checkpoint), {}, [0]
    read = {name: adapter.read_dense(name) for name in adapter.dense}
    assert adapter.dense == {name: len(pair.a) for name, pair in read.items()}
    for index, layer in enumerate(checkpoint.config.moe_layers):
        for part, (a, b, scales) in adapter.read_experts(index).items():
            read[layer, part] = a, b, scales[:, None, None]
            expert_ranks.append(a.shape[1])
    for key, (a, b, scale) in read.items():
        assert all(factor.dtype == np.float32 and factor.flags.c_contiguous for factor in (a, b))
        deltas[key] = scale * (b.astype(np.float64) @ a)
    assert adapter.expert_rank == max(expert_ranks) and adapter.rank == max([*expert_ranks, *adapter.dense.values()])
    return deltas


def matrices_of(model):
    stored = open_stored(model)
    config, names = stored.family.config, dense_targets(stored.family)
    matrices = {name: stored.dense[f"{name}.weight"].read_exact() for name in names}
    for layer in config.moe_layers:
        experts = [stored.experts.read(layer, expert) for expert in range(config.num_experts)]
        for place, part in enumerate(PARTS):
            matrices[layer, part] = np.stack([expert[place].codes for expert in experts]).astype(np.float32)
    return matrices


def assert_reads_what_peft_merges(adapted, folder, model):
    """transformers saves the merged model under the checkpoint's names, so no table of ours is in the reference."""
    adapted.merge_and_unload().save_pretrained(folder / "merged")
    deltas = read_deltas(folder, model)
    for (key, base), merged in zip(matrices_of(model).items(), matrices_of(folder / "merged").values(), strict=True):
        bound = (
            2**-7 * max(np.abs(merged).max(), np.abs(base).max()) if isinstance(key, tuple) else 1e-5
        )  # BF16 experts
        assert np.abs(base + deltas.get(key, 0) - merged).max() <= bound, key
        assert key not in deltas or np.abs(deltas[key]).max() > 20 * bound
    return deltas


def assert_reads(lora, folder):
    deltas, wanted = read_deltas(folder, lora.model), lora.dense | lora.experts
    assert deltas.keys() == wanted.keys()
    for key, factors in wanted.items():
        np.testing.assert_allclose(deltas[key], lora.delta(*factors), atol=1e-7, err_msg=str(key))


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in MODELS if "nvfp4" not in n]
)
def test_every_target_under_the_names_that_transformers_has_in_memory(folder_of, tmp_path, name):
    model = base_model(folder_of(name))
    adapted = save_with_peft(model, tmp_path, **every_target(model))
    assert (
        assert_reads_what_peft_merges(adapted, tmp_path, folder_of(name)).keys() == matrices_of(folder_of(name)).keys()
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("rslora", [False, True])
def test_all_linear_which_doubles_the_rank_of_gate_and_up(folder_of, tmp_path, name, rslora):
    adapted = save_with_peft(base_model(folder_of(name)), tmp_path, target_modules="all-linear", use_rslora=rslora)
    assert (0, "gate") in assert_reads_what_peft_merges(adapted, tmp_path, folder_of(name))
    gate, up, down = open_adapter(tmp_path, open_checkpoint(folder_of(name), "auto")).read_experts(0).values()
    assert gate.a is up.a and (gate.a.shape[1], down.a.shape[1]) == (12, 6)


def test_the_first_pattern_that_matches_gives_rank_and_alpha(folder_of, tmp_path):
    model = base_model(folder_of("qwen3_moe"))
    patterns = {  # PEFT saves them sorted
        "rank_pattern": {"1.self_attn.q_proj": 3, "[qk]_proj": 2, "experts.down_proj": 4, "gate.weight": 5, "proj": 9},
        "alpha_pattern": {r".*\.2\..*": 30, "^lm_head": 0.5, "gate": 100, "gate_up_proj": 2, "v.proj": -4},
    }
    adapted = save_with_peft(model, tmp_path, use_rslora=True, **every_target(model), **patterns)
    assert_reads_what_peft_merges(adapted, tmp_path, folder_of("qwen3_moe"))


@pytest.mark.parametrize(
    ("name", "parameters", "parts"),
    [
        ("qwen3_moe", FUSED[:1], {"gate", "up"}),
        ("qwen3_moe", FUSED[1:], {"down"}),
        ("qwen3_moe", ["0.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj", *(f"2.mlp.{p}" for p in FUSED)], PARTS),
        ("dbrx", ["w2", "v1"], {"up", "down"}),
    ],
)
def test_fused_keys_do_not_say_which_parameter_they_are_for(folder_of, tmp_path, name, parameters, parts):
    adapted = save_with_peft(base_model(folder_of(name)), tmp_path, target_modules=[], target_parameters=parameters)
    assert {part for _, part in assert_reads_what_peft_merges(adapted, tmp_path, folder_of(name))} == set(parts)


@pytest.mark.parametrize(("name", "version"), [("qwen3_moe", "0.18.1"), ("gpt_oss, mxfp4", "0.19.0")])
def test_shapes_show_swapped_experts_whatever_the_version_says(folder_of, tmp_path, name, version):
    model = confuse_inputs_and_outputs(base_model(folder_of(name)))
    adapted = save_with_peft(model, tmp_path, target_modules=[], target_parameters=FUSED)
    deltas = assert_reads_what_peft_merges(adapted, tmp_path, folder_of(name))
    change_config(tmp_path, CONFIG, peft_version=version)
    np.testing.assert_equal(read_deltas(tmp_path, folder_of(name)), deltas)


@pytest.mark.parametrize(
    ("family", "normal", "swapped", "unknown"),
    [
        ("qwen3_moe", ["0.19.1", "0.22.0", "0.23.1.dev0@ab"], ["0.18.0", "0.18.1", "0.19.0"], [None, "0.19.1.dev0"]),
        ("gpt_oss", [None, "0.18.1", "0.19.1"], ["0.19.0"], ["0.18.2.dev0", "main"]),
    ],
)
def test_the_version_decides_for_square_experts(tmp_path, family, normal, swapped, unknown):
    folder = write_random_checkpoint(tmp_path, family, hidden_size=96, intermediate_size=96, moe_intermediate_size=96)
    for model, versions in (base_model(folder), normal), (confuse_inputs_and_outputs(base_model(folder)), swapped):
        adapted = save_with_peft(model, tmp_path / "a", target_modules=[], target_parameters=FUSED[1:])
        change_config(tmp_path / "a", CONFIG, peft_version=versions[0])
        deltas = assert_reads_what_peft_merges(adapted, tmp_path / "a", folder)
        for version in versions[1:]:
            np.testing.assert_equal(
                read_deltas(change_config(tmp_path / "a", CONFIG, peft_version=version), folder), deltas
            )
    for version in unknown:
        with pytest.raises(RequestError, match="square, so peft_version must"):
            read_deltas(change_config(tmp_path / "a", CONFIG, peft_version=version), folder)


def test_a_parameter_that_is_not_square_decides_for_one_that_is(tmp_path):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe", hidden_size=128)
    model = confuse_inputs_and_outputs(base_model(folder))
    adapted = save_with_peft(model, tmp_path / "a", target_modules=[], target_parameters=FUSED)
    assert_reads_what_peft_merges(adapted, change_config(tmp_path / "a", CONFIG, peft_version=None), folder)


@pytest.mark.parametrize("layout", adapter_layouts.LAYOUTS)
@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss, mxfp4"])
def test_the_layouts_of_other_trainers(folder_of, tmp_path, name, layout):
    lora = random_lora(folder_of(name))
    assert_reads(lora, layout(lora, tmp_path))


def test_unsloths_gpt_oss(folder_of, tmp_path):
    lora = random_lora(folder_of("gpt_oss, mxfp4"))
    assert_reads(lora, adapter_layouts.unsloth_gpt_oss(lora, tmp_path))


def test_unsloths_record_of_each_parameter_comes_first(folder_of, tmp_path):
    lora = random_lora(folder_of("qwen3_moe"))
    each = {parameter: {"lora_B_layout": "grouped_by_expert"} for parameter in ("gate_up_proj", "down_proj")}
    marks = {"lora_B_layout": "rank_major", "unsloth_fused_expert_lora": {"parameters": each}}
    assert_reads(lora, change_config(adapter_layouts.unsloth_grouped(lora, tmp_path), CONFIG, **marks))


def test_shared_factors_stay_shared(folder_of, tmp_path):
    folder = adapter_layouts.shared_outer(random_lora(folder_of("qwen3_5")), tmp_path)
    adapter = open_adapter(folder, open_checkpoint(folder_of("qwen3_5"), "auto"))
    assert [(len(a), len(b)) for a, b, _ in adapter.read_experts(1).values()] == [(1, 7), (1, 7), (7, 1)]
    assert (adapter.expert_rank, adapter.rank) == (8, 24)


def test_q_k_and_v_of_a_delta_net_may_differ_in_alpha_or_be_missing(folder_of, tmp_path):
    lora = random_lora(folder_of("qwen3_5"), targets=r"0\.linear_attn\.in_proj_qkv")
    tensors = load_file(adapter_layouts.shared_outer(lora, tmp_path) / "adapter_model.safetensors")
    options = lora.options | {"alpha_pattern": {"in_proj_v": -2 * lora.options["lora_alpha"]}}
    ((_, b),) = lora.dense.values()
    b *= torch.tensor([1, 0, -2]).repeat_interleave(lora.rank)
    assert_reads(lora, write_adapter(tmp_path, options, {n: t for n, t in tensors.items() if "in_proj_k" not in n}))


def test_ktransformers_scales_its_second_file_by_alpha_over_r_alone(folder_of, tmp_path):
    lora = random_lora(folder_of("qwen3_moe"), targets=r"experts\.")
    folder = change_config(
        adapter_layouts.ktransformers(lora, tmp_path), CONFIG, use_rslora=True, alpha_pattern={".*": 1}
    )
    assert_reads(lora, folder)
    (folder / "adapter_model.safetensors").unlink()
    assert_reads(lora, folder)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("mixtral", "model.layers.{}.block_sparse_moe.experts.{}.w3"),
        ("grok-1", "model.layers.{}.moe_block.experts.{}.linear_v"),
        ("xverse", "model.layers.{}.mlp.experts.{}.up_proj"),
        ("deepseek_v4, mxfp4", "layers.{}.ffn.experts.{}.w3"),
        ("qwen3_moe", "_orig_mod.model.layers.{}._checkpoint_wrapped_module.mlp.experts.{}.up_proj.orig_module"),
    ],
)
def test_the_checkpoints_own_names(folder_of, tmp_path, name, module):
    lora = random_lora(folder_of(name), targets=r"^(?!.*\.experts\.(gate|down))")
    tensors = lora.dense_tensors()
    for (layer, _), factors in lora.experts.items():
        for expert, (a, b) in enumerate(zip(*factors, strict=True)):
            tensors |= pair_tensors(module.format(layer, expert), a.half(), b)
            a.copy_(a.half())
    assert_reads(lora, write_adapter(tmp_path, lora.options, tensors))


def test_granite_as_older_transformers_had_it(folder_of, tmp_path):
    model = base_model(folder_of("granitemoe"))
    save_with_peft(model, tmp_path, **every_target(model, "moe"))
    expected = read_deltas(tmp_path, folder_of("granitemoe"))
    tensors = {
        name.replace("experts.base_layer", "input_linear")
        .replace("experts", "output_linear")
        .replace("router", "router.layer"): t
        for name, t in load_file(tmp_path / "adapter_model.safetensors").items()
    }
    options = json.loads((tmp_path / CONFIG).read_text()) | {
        "target_parameters": ["input_linear.weight", "output_linear.weight"]
    }
    np.testing.assert_equal(read_deltas(write_adapter(tmp_path, options, tensors), folder_of("granitemoe")), expected)


def test_experts_may_differ_in_rank_and_alpha_or_have_no_pair(folder_of, tmp_path):
    lora = random_lora(folder_of("qwen3_moe"), targets=r"1\.experts\.down")
    (a, b), name = lora.experts[1, "down"], "model.layers.1.mlp.experts.{}.down_proj"
    tensors = {key: t for key, t in lora.expert_tensors().items() if ".experts.0." not in key}
    tensors |= pair_tensors(name.format(2), a[2, :2].clone(), b[2, :, :2].clone())
    patterns = {"rank_pattern": {name.format(2): 2}, "alpha_pattern": {"5.down_proj": 2 * lora.options["lora_alpha"]}}
    folder = write_adapter(tmp_path, lora.options | patterns, tensors)
    b[0], b[2, :, 2:] = 0, 0
    b[2] *= 4
    b[5] *= 2
    assert_reads(lora, folder)


@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(n, marks=pytest.mark.long) for n in ("kimi_k25", "gemma4"))]
)
def test_all_linear_on_the_multimodal_class_whose_vision_tower_never_runs(tmp_path, family):
    vision = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 192}
    vision |= {"num_heads": 2, "num_attention_heads": 2}
    text = {
        "qwen3_5": test_qwen3_5_moe.published_config(),
        "kimi_k25": test_deepseek_v2.multimodal(test_deepseek_v2.K2),
        "gemma4": gemma4.published_config(tie_word_embeddings=False),
    }[family]
    config = AutoConfig.from_pretrained(write_config(tmp_path, text | {"vision_config": vision}))
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    adapted = save_with_peft(
        model, tmp_path / "a", target_modules="all-linear", target_parameters=FUSED, task_type=None
    )
    stored = load_file(tmp_path / "a" / "adapter_model.safetensors")
    skipped = open_adapter(tmp_path / "a", open_checkpoint(tmp_path, "auto")).skipped
    assert skipped and set(skipped) == {name for name in stored if ".language_model." not in name}
    assert (1, "down") in assert_reads_what_peft_merges(adapted, tmp_path / "a", tmp_path)


def test_tied_adapters_on_a_tied_head(tmp_path):
    folder = write_random_checkpoint(tmp_path, "granitemoe")
    adapted = save_with_peft(
        base_model(folder), tmp_path / "a", target_modules=["embed_tokens"], ensure_weight_tying=True
    )
    deltas = read_deltas(tmp_path / "a", folder)
    assert deltas.keys() == {"lm_head", "model.embed_tokens"}
    for name, delta in deltas.items():
        theirs = adapted.base_model.model.get_submodule(name).get_delta_weight("default")
        np.testing.assert_allclose(delta, theirs.detach(), atol=1e-6)


def test_tables_that_were_cut_to_the_tokenizers_size(folder_of, tmp_path):
    model = base_model(folder_of("qwen3_moe"))
    model.resize_token_embeddings(251)
    adapted = save_with_peft(model, tmp_path, target_modules=["embed_tokens", "lm_head"])
    deltas = read_deltas(tmp_path, folder_of("qwen3_moe"))
    assert deltas.keys() == {"lm_head", "model.embed_tokens"}
    for name, delta in deltas.items():
        theirs = adapted.base_model.model.get_submodule(name).get_delta_weight("default")
        np.testing.assert_allclose(delta, np.pad(theirs.detach(), ((0, 9), (0, 0))), atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_saved_head_may_be_the_models_own_in_any_type(folder_of, tmp_path, dtype):
    lora = random_lora(folder_of("qwen3_moe"), targets="lm_head")
    copy = {f"{PREFIX}lm_head.base_layer.weight": read_weights(lora.model)["lm_head.weight"].to(dtype)}
    assert_reads(lora, write_adapter(tmp_path, lora.options, lora.dense_tensors() | copy))


def test_reading_holds_about_one_layer(tmp_path):
    model = write_random_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=8)
    lora, checkpoint = random_lora(model, rank=64, targets=r"experts\."), open_checkpoint(model, "auto")
    folder = lora.save(tmp_path / "a")
    layer_bytes = sum(factor.nbytes for part in PARTS for factor in lora.experts[0, part])
    tracemalloc.start()
    try:
        adapter = open_adapter(folder, checkpoint)
        assert all(len(adapter.read_experts(index)) == 3 for index in range(8))
        assert layer_bytes < tracemalloc.get_traced_memory()[1] < 2 * layer_bytes
    finally:
        tracemalloc.stop()


def test_a_random_adapter_is_seeded_and_on_every_target(folder_of):
    checkpoint = open_checkpoint(folder_of("qwen3_5"), "dummy")
    one, same, other = (RandomAdapter(checkpoint, 5, seed) for seed in (1, 1, 2))
    assert (one.rank, one.expert_rank) == (5, 5) and one.dense.keys() == random_lora(folder_of("qwen3_5")).dense.keys()
    for name, shape in dense_targets(checkpoint.family).items():
        a, b, _ = one.read_dense(name)
        assert (b @ a).shape == shape and 0 < np.abs(b @ a).max() < math.inf
    for part, shape in expert_targets(checkpoint.config).items():
        a, b, scales = one.read_experts(2)[part]
        assert (scales[:, None, None] * b @ a).shape == (7, *shape) and not np.array_equal(a[0], a[1])
        assert np.array_equal(b, same.read_experts(2)[part].b) and not np.array_equal(b, other.read_experts(2)[part].b)
