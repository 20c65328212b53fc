import json
import shutil
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import PagedBatch, TorchBackend
from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.compressed_attention import COMPRESSED, CompressedAttention
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_model
from kt_service.runner.scheduler.groups import STATE, CacheGroup
from tests.runner.kernels.peak_bytes import PeakBytes
from tests.runner.models.deepseek_v4 import CONFIG, write_release
from tests.support.checkpoints import read_weights, replace_weights, write_config
from tests.support.loops import running_loop
from tests.support.parity import check_family, every_runner, make_reference, our_logprobs, random_texts
from tests.support.simulated_gpu import every_gpu, gpu_loop

FLASH = json.loads((files("kt_service.bench") / "shapes/deepseek-v4-flash.json").read_text())
# A choice of experts or entries that rounding tips over is most of any error, and would hide a small fault.
NO_CLOSE_CHOICES = {"num_hash_layers": 3, "index_topk": 200}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return write_release(tmp_path_factory.mktemp("deepseek_v4"))


def load_in_torch(folder, load_format="auto"):
    return load_model(Loader(open_checkpoint(folder, load_format), TorchBackend(torch.device("cpu"))))


@every_runner
@pytest.mark.parametrize("lengths", [(2, 180, 17), pytest.param((2, 387, 17, 41), marks=pytest.mark.long)], ids=str)
def test_the_published_release(release, lengths, runner):
    check_family(release[0], make_reference(release[1], random_texts(lengths)), runner)


def test_the_fp8_repack_in_chunks_that_cut_every_block(tmp_path):
    repack, exact = write_release(tmp_path, experts="fp8", **NO_CLOSE_CHOICES)
    with running_loop(repack, chunked_prefill_size=37) as loop:
        assert loop.info.expert_kernels.startswith("fp8_block")
        assert make_reference(exact, random_texts((520, 131))).ratio(loop, "prefill batched") <= 1


@every_gpu
@pytest.mark.long
def test_graphs_and_a_streamed_prefill(gpu, tmp_path):
    small = {"compress_rate_csa": 2, "compress_rate_hca": 4, "sliding_window": 3, "index_topk": 2, "q_lora_rank": 32}
    small |= {"num_hidden_layers": 2, "compress_ratios": [4, 128], "hc_sinkhorn_iters": 2, "hidden_size": 64}
    small |= {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "o_groups": 2}
    folder, exact = write_release(tmp_path, **small)
    reference = make_reference(exact, random_texts((7, 3, 2)))
    options = {"max_running_requests": 4, "chunked_prefill_size": 5, "kt_gpu_prefill_token_threshold": 10}
    with gpu_loop(gpu, folder, interpreted=True, max_loras_per_batch=0, **options) as loop:
        ratios = [reference.ratio(loop, f"{phase} batched") for phase in ("prefill", "decode")]
        assert loop.runner.graphs.replays and loop.runner.executors.streamed_experts
    # Over so few tokens, one tipped choice sets the reference's own BF16 error. Without one it is about 0.02.
    assert max(ratios) * reference.bf16_error <= 0.02


def test_what_transformers_saves_is_the_same_model(release, tmp_path):
    AutoModelForCausalLM.from_pretrained(release[1], dtype=torch.float32).save_pretrained(tmp_path)
    assert "compress_ratios" not in json.loads((tmp_path / "config.json").read_text())
    assert "model.layers.0.attn.norm.weight" in read_weights(tmp_path)
    assert read_config(tmp_path) == read_config(release[1])
    logprobs = []
    for folder in (release[1], tmp_path):
        with running_loop(folder) as loop:
            logprobs.append(our_logprobs(loop, random_texts((140,)), "prefill alone"))
    assert torch.equal(*logprobs)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hc_mult", 2),
        ("num_key_value_heads", 2),
        ("n_shared_experts", 2),
        ("scoring_func", "softmax"),
        ("norm_topk_prob", False),
        ("attention_bias", True),
        ("rope_scaling", {"type": "linear", "factor": 2}),
        ("compress_ratios", [0, 4]),
        ("compress_ratios", [0, 4, 64]),
        ("compress_rate_hca", 48),
        ("layer_types", ["full_attention"] * 3),
        ("mlp_layer_types", ["dense", "moe", "moe"]),
        ("qk_rope_head_dim", 44),
        ("o_groups", 4),
        ("o_lora_rank", 48),
    ],
)
def test_options_that_are_not_implemented_are_refused(tmp_path, key, value):
    with pytest.raises(StartError, match=key):
        read_config(write_config(tmp_path, CONFIG | {key: value}))


@pytest.mark.parametrize(("stated", "limit"), [(None, 10), (0, 0)])
def test_the_clamp_is_on_unless_the_config_says_zero(tmp_path, stated, limit):
    assert read_config(write_config(tmp_path, CONFIG | {"swiglu_limit": stated})).activation_limit == limit


@pytest.mark.parametrize("expert", [-1, 7])
def test_a_hash_table_that_names_no_expert_is_refused(release, tmp_path, expert):
    weights = read_weights(folder := shutil.copytree(release[0], tmp_path / "model"))
    weights["layers.0.ffn.gate.tid2eid"][200, 3] = expert
    replace_weights(folder, weights)
    with pytest.raises(StartError, match=r"layers\.0\.ffn\.gate\.tid2eid"):
        load_in_torch(folder)


def test_only_compressed_entries_grow_with_the_context(tmp_path):
    model = load_in_torch(write_config(tmp_path, CONFIG), "dummy")
    window = {CacheGroup(window=22): 16 * 48 * 2}
    indexed = {COMPRESSED: 256 // 4 * (48 + 40) * 2, STATE: 2 * 2 * (48 + 40) * 4}
    compressed = {COMPRESSED: 256 // 128 * 48 * 2, STATE: 2 * 48 * 4}
    assert [layer.mixer.page_bytes for layer in model.layers] == [window, window | indexed, window | compressed]


@pytest.mark.parametrize("kernels", [TorchBackend, TritonBackend])
@pytest.mark.parametrize("layer", [1, 2])
def test_a_prefill_needs_no_more_memory_in_a_longer_context(tmp_path, monkeypatch, kernels, layer):
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *args, **options: None)
    for file in ("compressed_attention", "indexer", "gpu.indexer"):
        monkeypatch.setattr(f"kt_service.runner.kernels.{file}.SCORE_ITEMS", 1 << 15)
    monkeypatch.setattr("kt_service.runner.kernels.indexer.SCORED_ENTRIES", 500)
    checkpoint, rows = open_checkpoint(write_config(tmp_path, CONFIG), "dummy"), 300
    mixer = CompressedAttention(Loader(checkpoint, kernels(torch.device("cpu"))), layer)
    mixer.allocate(dict.fromkeys(mixer.page_bytes, 1))
    zeros, x = torch.zeros(rows, dtype=torch.int32), torch.zeros(rows, CONFIG["hidden_size"]).bfloat16()
    for end in (rows, 8000):
        positions, spans = torch.arange(end - rows, end).int(), torch.tensor([[0, rows, end]]).int()
        batch = PagedBatch(positions, zeros, zeros.new_zeros(1, end), spans, spans)
        with PeakBytes() as used:
            mixer(x, ForwardBatch(zeros, positions, dict.fromkeys(mixer.page_bytes, batch), None))
        assert 0.3 < used.peak / (rows * mixer.row_bytes) <= 1


def test_the_shape_of_flash_gives_random_weights_in_the_published_formats(tmp_path):
    whole = open_checkpoint(write_config(tmp_path, FLASH), "dummy")
    assert [whole.config.ratios.count(ratio) for ratio in (0, 4, 128)] == [2, 21, 20]
    in_fp8 = sum(np.prod(weight.shape) for weight in whole.weights.values() if weight.format == "fp8_block")
    assert in_fp8 == 43 * 126 * 2**20 + 21 * 8 * 2**20  # attention and the shared expert; the indexer's queries

    cut = open_checkpoint(write_config(tmp_path, FLASH | {"num_hidden_layers": 2}), "dummy")
    assert (cut.config.ratios, cut.config.hash_layers) == ((0, 0), (0, 1))
    table = replace(cut.weights["layers.1.ffn.gate.tid2eid"], shape=(20000, 6)).read_exact()
    assert (np.diff(np.sort(table)) > 0).all()
    np.testing.assert_allclose(np.bincount(table.ravel()), np.full(256, table.size / 256), rtol=0.2)
