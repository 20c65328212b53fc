"""Models whose dense weights stay quantised: as they were published, or because `--dense-format` asks for it."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from kt_service.checkpoint.dense_format import INT8, convert, dense_encodings
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.formats import BF16, Matrix, exact_values
from kt_service.checkpoint.random_weights import weight_deviation
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import RequestError, StartError
from kt_service.common.settings import Settings
from kt_service.runner.kernels import choose_backend
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_model
from kt_service.runner.plan.meta_model import meta_model
from kt_service.runner.worker.weights import _tensor_pairs, rewrite
from tests.runner.models import test_qwen3_5_moe
from tests.runner.plan.test_budget import held_bytes
from tests.runner.weight_updates.test_families import fresh_scores
from tests.runner.weight_updates.training import from_disk, scores, trained
from tests.support.checkpoints import (
    change_config,
    read_weights,
    replace_weights,
    write_checkpoint,
    write_random_checkpoint,
)
from tests.support.gguf_models import mixed, write_gguf_model
from tests.support.loops import running_loop
from tests.support.parity import RANDOM_BOUND, check_interpreted, make_reference, random_texts
from tests.support.reference import gguf_values
from tests.support.releases import write_release, write_twin

HOST = torch.device("cpu")
QUERY = "model.layers.0.self_attn.q_proj"
SIZES = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64, "hidden_size": 128}


def is_dense(name):
    return name.endswith(("_proj.weight", "lm_head.weight", "embed_tokens.weight")) and ".experts." not in name


def int8_twin(original, folder):
    """The model with the values that `--dense-format int8` gives it."""
    checkpoint, weights = open_checkpoint(original, "auto"), read_weights(original)
    for name, encoding in dense_encodings(checkpoint, "int8").items():
        weights[name] = torch.from_numpy(exact_values(convert(checkpoint.read_matrix(name), encoding), np.float32))
    return write_twin(original, folder, weights)


@pytest.mark.parametrize("size", [1e-9, 1e-5, 0.02, 1e5])
def test_int8_is_within_half_a_step_of_each_weight(size):
    weights = (np.random.default_rng(0).standard_t(3, (37, 96)) * size).astype(bfloat16)
    weights[5, 32:64] = 0
    result = convert(Matrix(BF16, weights), INT8)
    blocks = np.concatenate((result.scales.reshape(-1, 2), result.codes.reshape(-1, 32)), 1)
    groups = weights.astype(float).reshape(-1, 32)
    steps = abs(groups).max(1, keepdims=True) / 127 * 1.002 + 2.0**-24
    assert (abs(gguf_values("q8_0", blocks) - groups) <= steps / 2).all()


def test_int8_leaves_alone_what_chooses_and_what_is_small_already(tmp_path):
    config, weights = test_qwen3_5_moe.published_config(), test_qwen3_5_moe.random_weights()
    original = write_checkpoint(tmp_path / "bf16", config, weights)
    write_release(original, tmp_path / "mixed", "channel fp8", lambda name: name.endswith("o_proj.weight"))
    modules = {}
    for name, encoding in dense_encodings(open_checkpoint(tmp_path / "mixed", "auto"), "int8").items():
        modules.setdefault(encoding.format, set()).add(name.split(".")[-2])
    assert modules["bf16"] == {"embed_tokens", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b"}
    assert modules["fp8"] == {"o_proj"} and modules["q8_0"] >= {"lm_head", "q_proj", "in_proj_qkv", "down_proj"}


@pytest.mark.parametrize("value", [torch.nan, 1e8])
def test_a_weight_that_int8_cannot_hold_is_named(tmp_path, value):
    weights = read_weights(write_random_checkpoint(tmp_path, "qwen3_moe"))
    weights[f"{QUERY}.weight"][3, 5] = value
    replace_weights(tmp_path, weights)
    load = Loader(open_checkpoint(tmp_path, "auto"), TritonBackend(HOST), dense_format="int8")
    with pytest.raises(StartError, match=f"{QUERY}.weight cannot be quantised.*NaN or too large"):
        load.matrix(QUERY)


def test_random_weights_have_a_ggufs_types(tmp_path):
    path, _ = write_gguf_model(tmp_path, "qwen3_moe", lambda name: "Q5_1" if "attn_v" in name else "MXFP4")
    stored, random = open_checkpoint(path, "auto"), open_checkpoint(path, "dummy")
    assert dense_encodings(random, "auto") == dense_encodings(stored, "auto")
    for name in (f"{QUERY}.weight", f"{QUERY}.weight".replace("q_", "v_")):
        matrix = random.read_matrix(name)
        assert (matrix.encoding, matrix.shape) == (stored.weights[name].encoding, stored.weights[name].shape)
        assert exact_values(matrix).std() == pytest.approx(weight_deviation(random.config), rel=0.3)


@pytest.mark.parametrize(("types", "dense_format"), [(mixed, "auto"), ("BF16", "int8")])
def test_a_plan_counts_the_bytes_that_the_gpu_holds(tmp_path, types, dense_format):
    checkpoint = open_checkpoint(write_gguf_model(tmp_path, "deepseek_v3", types, wide=True)[0], "auto")
    kernels, settings = TritonBackend(HOST), Settings(model="", dense_format=dense_format)
    held = held_bytes(load_model(Loader(checkpoint, kernels, dense_format=dense_format)))
    assert meta_model(checkpoint, kernels, settings).weight_bytes == pytest.approx(held, rel=0.03)
    assert held < 0.65 * sum(2 * np.prod(weight.shape) for weight in checkpoint.weights.values())


def test_an_update_rewrites_packed_matrices_in_place(tmp_path):
    old, new = (
        Loader(
            open_checkpoint(write_gguf_model(tmp_path, "deepseek_v3", mixed, seed=seed)[0], "auto"), TritonBackend(HOST)
        )
        for seed in (0, 1)
    )
    served, fresh = load_model(old), load_model(new)
    pairs = list(_tensor_pairs(served, fresh, set()))
    changed = sum(ours.nbytes for ours, theirs in pairs if not torch.equal(ours, theirs))
    assert changed == pytest.approx(held_bytes(served), rel=0.01)
    for layer in (None, *range(len(served.layers))):
        rewrite(served, old.for_rewrite(new.checkpoint), layer)
    assert all(torch.equal(*pair) for pair in pairs)


def test_int8_is_refused_where_it_would_save_nothing():
    with pytest.raises(StartError, match="--dense-format saves nothing with --gpu-kernels torch"):
        choose_backend(torch.device("cuda", 0), Settings(model="", gpu_kernels="torch", dense_format="int8"))


def test_int8_gives_the_model_of_its_values_and_takes_updates_in_bf16(tmp_path):
    old = write_random_checkpoint(tmp_path / "old", "qwen3_moe", num_experts_per_tok=8, num_experts=8)
    reference, new = (
        make_reference(int8_twin(old, tmp_path / "twin"), random_texts((9, 40))),
        trained(old, tmp_path / "new"),
    )
    with running_loop(old, dense_format="int8") as loop:
        assert max(reference.ratio(loop, mode) for mode in ("prefill batched", "decode batched")) <= 2 * RANDOM_BOUND
        from_disk(loop, new)
        assert torch.equal(scores(loop), fresh_scores(new, dense_format="int8"))


def test_bf16_expands_a_release_which_then_takes_updates_in_bf16(tmp_path):
    original = write_random_checkpoint(tmp_path / "original", "qwen3_moe")
    exact = write_release(original, tmp_path / "release", "int4", is_dense)
    twin = write_twin(original, tmp_path / "twin", exact)
    with running_loop(tmp_path / "release", dense_format="bf16") as loop:
        assert torch.equal(scores(loop), fresh_scores(twin))
        from_disk(loop, original)
        assert torch.equal(scores(loop), fresh_scores(original))


def test_two_ranks_cut_inside_a_group(tmp_path):
    """Each has three heads of 64, and a scale spans 128 columns."""
    original = write_random_checkpoint(tmp_path / "original", "qwen3_moe", **SIZES)
    exact = write_release(original, tmp_path / "release", "int4, channel", is_dense)
    reference = make_reference(write_twin(original, tmp_path / "twin", exact), random_texts((9, 40)))
    with running_loop(tmp_path / "release", tp_size=2, max_total_tokens=1024) as loop:
        assert max(reference.ratio(loop, mode) for mode in ("prefill batched", "decode batched")) <= RANDOM_BOUND
        with pytest.raises(RequestError, match="is bf16, but the served one is int4"):
            from_disk(loop, original)


@pytest.mark.long
def test_a_bf16_model_takes_a_quantised_update(tmp_path):
    original = write_random_checkpoint(tmp_path / "original", "qwen3_moe")
    twin = write_twin(original, tmp_path / "twin", write_release(original, tmp_path / "release", "nvfp4", is_dense))
    with running_loop(original) as loop:
        from_disk(loop, tmp_path / "release")
        torch.testing.assert_close(scores(loop), fresh_scores(twin), rtol=0, atol=0.05)


@pytest.mark.long
def test_int8_on_interpreted_triton_kernels(tmp_path):
    """Granite ties its head. Every token takes every expert, so that no rounding tips a choice."""
    original = write_random_checkpoint(tmp_path / "original", "granitemoe")
    change_config(original, num_experts_per_tok=read_config(original).num_experts)
    reference = make_reference(int8_twin(original, tmp_path / "twin"), random_texts((4, 3)))
    check_interpreted(original, reference, ["prefill batched", "decode alone"], dense_format="int8")
