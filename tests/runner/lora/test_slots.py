"""The runner's side of adapters: what it opens to them, what it refuses, and that the backends agree."""

import json
from unittest.mock import patch

import pytest
import torch

from kt_service.checkpoint.adapter.adapter import dense_targets
from kt_service.checkpoint.adapter.random_adapter import RandomAdapter
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import RequestError
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers import moe
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_model
from tests.runner.lora.mixed import load_all, taking
from tests.runner.models import deepseek_v4, grouped_query, test_deepseek_v2, test_qwen3_5_moe
from tests.support.adapters import pair_tensors, random_lora, write_adapter, write_random_adapter
from tests.support.checkpoints import write_checkpoint, write_random_checkpoint
from tests.support.loops import running_loop
from tests.support.parity import our_logprobs, random_texts
from tests.support.simulated_gpu import every_gpu, gpu_loop

SMALL_V4 = {"compress_rate_csa": 2, "compress_rate_hca": 4, "sliding_window": 3, "index_topk": 8, "q_lora_rank": 32}
SMALL_V4 |= {"num_hidden_layers": 2, "compress_ratios": [4, 128], "hc_sinkhorn_iters": 2, "hidden_size": 64}
SMALL_V4 |= {"n_routed_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "index_n_heads": 2}
CONFIGS = {name: grouped_query.published_config(name) for name in grouped_query.PUBLISHED} | {
    "deepseek_v3": test_deepseek_v2.CONFIGS["v3"],
    "deepseek_v4": deepseek_v4.CONFIG,
    "qwen3_5_moe": test_qwen3_5_moe.published_config(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "granitemoe")


@pytest.fixture(scope="module")
def loop(folder):
    with running_loop(folder, max_lora_rank=8) as loop:
        yield loop


@pytest.mark.parametrize("family", CONFIGS)
def test_every_matrix_of_every_family_takes_an_adapter(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family]))
    loader = Loader(open_checkpoint(tmp_path, "dummy"), TorchBackend(torch.device("cpu")))
    load_model(loader)
    assert loader.targets.modules == dense_targets(loader.family).keys()


def test_the_start_says_what_lora_has(loop, folder):
    assert "4 LoRA slots up to rank 8" in loop.info.paths
    with running_loop(folder, max_loras_per_batch=0) as off:
        assert "no LoRA: --max-loras-per-batch is 0" in off.info.paths
        with pytest.raises(RequestError, match="adapters are off, since --max-loras-per-batch is 0"):
            off.runner.load_adapter(folder)


def test_a_rank_above_the_slots_is_refused_with_the_cure(loop, folder):
    with pytest.raises(RequestError, match="rank 9, and the slots take 8; start with --max-lora-rank 9"):
        loop.runner.load_adapter(RandomAdapter(open_checkpoint(folder, "auto"), 9))


def test_the_sidecar_gets_nothing_of_an_adapter_whose_other_half_fails(loop, folder):
    adapter = RandomAdapter(open_checkpoint(folder, "auto"), 4)
    broken = patch.object(adapter, "read_dense", side_effect=RequestError("lora_path", "is damaged"))
    with broken, patch.object(loop.experts, "add_adapter") as add, pytest.raises(RequestError, match="damaged"):
        loop.runner.load_adapter(adapter)
    add.assert_not_called()


def test_factors_for_a_part_that_never_runs_are_named_in_a_warning(loop, folder, tmp_path, monkeypatch, capsys):
    lora = random_lora(folder, targets="q_proj")
    monkeypatch.setattr(type(lora.family), "skips", lambda _, name: name.startswith("tower."))
    loop.runner.load_adapter(lora.save(tmp_path / "whole"))
    assert not capsys.readouterr().err
    tensors = lora.dense_tensors() | pair_tensors("tower.\x1b", torch.ones(8, 3), torch.ones(5, 8))
    loop.runner.load_adapter(write_adapter(tmp_path / "more", lora.options, tensors))
    [line] = capsys.readouterr().err.splitlines()
    assert "more' has 2 tensors" in line and r"tower.\x1b.lora_A.weight" in line and line.isprintable()


def test_an_mlp_in_blocks_keeps_each_rows_adapter(tmp_path, monkeypatch):
    folder = grouped_query.write_model(tmp_path / "model", "glm4_moe")
    case = random_texts((9, 4, 11)), "prefill batched"
    with running_loop(folder) as loop:
        load_all(loop, {"a": write_random_adapter(tmp_path / "a", folder, targets="shared|0.mlp")})
        base = our_logprobs(loop, *case)
        with taking(loop, ["a", None, "a"]):
            whole = our_logprobs(loop, *case)
            monkeypatch.setattr(moe, "MLP_TOKENS", 5)
            assert (our_logprobs(loop, *case) - whole).abs().mean() < 0.01 < 0.1 < (whole - base).abs().mean()


@every_gpu
@pytest.mark.long
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4", "qwen3_5_moe"])
def test_triton_in_graphs_agrees_with_the_cpu_runner(gpu, tmp_path, monkeypatch, family):
    """The parity tests judge the CPU runner. These families have the layers that apply a pair in their own way."""
    if family == "deepseek_v3":
        folder = test_deepseek_v2.write_published(tmp_path, "v3", num_hidden_layers=2)[0]
    elif family == "deepseek_v4":
        folder = deepseek_v4.write_release(tmp_path, **SMALL_V4)[0]
    else:
        monkeypatch.setattr(test_qwen3_5_moe, "LAYERS", kinds := test_qwen3_5_moe.LAYERS[:2])
        config = test_qwen3_5_moe.published_config(num_hidden_layers=2, layer_types=kinds)
        folder = write_checkpoint(tmp_path / "model", config, test_qwen3_5_moe.random_weights())
    adapters = {name: write_random_adapter(tmp_path / name, folder, rank, rank) for name, rank in (("a", 3), ("b", 17))}
    texts = random_texts((3, 2, 3))

    def scores(loop):
        load_all(loop, adapters)
        with taking(loop, ["a", None, "b"]):
            return torch.cat([our_logprobs(loop, texts, f"{phase} batched") for phase in ("prefill", "decode")])

    with running_loop(folder) as loop:
        base, expected = our_logprobs(loop, texts, "prefill batched").repeat(2), scores(loop)
    with gpu_loop(gpu, folder, interpreted=True, cuda_graph_bs=[4], max_loras_per_batch=2) as loop:
        error = (scores(loop) - expected).abs().mean()
        assert loop.runner.graphs.replays == 2
    assert error < 0.03 and (expected - base).abs().mean() > 0.3
