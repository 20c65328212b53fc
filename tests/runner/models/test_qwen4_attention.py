"""Qwen4's sparse attention in a whole model, at contexts of many times the indexer's budget."""

import json
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.compressor import BlockRope
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.sparse_attention import BlockIndexer
from kt_service.runner.models import load_model
from kt_service.runner.scheduler.groups import FULL, STATE
from tests.runner.core.test_prefix_cache import OPTIONS, check_conversation
from tests.runner.distributed.models import DIVISIBLE, without_close_choices
from tests.runner.kernels.batches import batch_of
from tests.runner.kernels.peak_bytes import PeakBytes
from tests.runner.models.qwen4 import INDEX_DIM, LAYERS, published_config, write_qwen4
from tests.runner.models.test_qwen3_5_moe import EXPERTS, HEAD_DIM, HIDDEN, KV_HEADS
from tests.support.adapters import random_lora
from tests.support.checkpoints import change_config, write_config
from tests.support.loops import complete, load, running_loop
from tests.support.parity import RANDOM_BOUND, check_family, every_runner, make_reference, our_logprobs, random_texts
from tests.support.simulated_gpu import every_gpu, gpu_loop

BUDGET, BLOCK = 24, 4
LAYER = LAYERS.index("full_attention")
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def earlier_blocks_win_ties():
    """ReLU gives many scores of zero, and by default transformers leaves their order to `topk`."""
    with patch.object(modeling, "select_topk_indices", partial(modeling.select_topk_indices, deterministic=True)):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every token takes every expert, so that only the indexer has choices for rounding to tip."""
    return write_qwen4(tmp_path_factory.mktemp("sparse"), indexer_budget=BUDGET, num_experts_per_tok=EXPERTS)


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, random_texts((3, 290, 26, 131)))


def load_mixer(folder, kernels, pages=1, **options):
    mixer = load_model(Loader(open_checkpoint(folder, "auto"), kernels, **options)).layers[LAYER].mixer
    mixer.allocate(dict.fromkeys(mixer.page_bytes, pages))
    return mixer


def one_sequence(table, start, end):
    paged = {FULL: batch_of(table[None], [start], [end]), STATE: batch_of(table[None], [start], [end], 0)}
    return ForwardBatch(paged[FULL].positions, paged[FULL].positions, paged, None)


@every_runner
@pytest.mark.long
def test_parity_in_chunks_that_cut_blocks(folder, reference, runner):
    check_family(folder, reference, runner, chunked_prefill_size=37)


def test_planted_faults_fail_the_parity_test(folder, reference, monkeypatch):
    def every_block(indexer, x, batch):
        return torch.arange(100, dtype=torch.int32).repeat(len(x), 1)

    def own_angle(block_rope, positions):
        return block_rope.rope(positions)

    with running_loop(folder, chunked_prefill_size=37) as loop:
        assert reference.ratio(loop, "prefill batched") <= RANDOM_BOUND
        for part, fault in ((BlockIndexer, every_block), (BlockRope, own_angle)):
            with monkeypatch.context() as planted:
                planted.setattr(part, "__call__", fault)
                assert reference.ratio(loop, "prefill batched") > 1.5 * RANDOM_BOUND


@torch.inference_mode()
def test_the_choice_differs_from_that_in_float64_only_between_near_ties(folder):
    torch.manual_seed(0)
    x = torch.randn(200, HIDDEN).bfloat16()
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, experts_implementation="eager")
    attention = theirs.model.layers[LAYER].self_attn
    attention.register_forward_pre_hook(lambda _, inputs: (x.double()[None], *inputs[1:]))
    with patch.object(modeling, "select_topk_indices", wraps=modeling.select_topk_indices) as select:
        theirs(torch.zeros(1, len(x), dtype=torch.long), use_cache=False)
    scores = select.call_args.args[0][0, BUDGET:]

    indexer, table = load_mixer(folder, TorchBackend(CPU), pages=13)._indexer, torch.randperm(13)
    chunks = pairwise((0, 37, 38, 39, 40, 41, 122, 200))
    chosen = torch.cat([indexer(x[start:end], one_sequence(table, start, end)) for start, end in chunks])[BUDGET:]
    ours, best = scores.gather(1, chosen.long()).sort(descending=True).values, scores.topk(BUDGET // BLOCK).values
    assert (chosen.diff() > 0).all() and (best - ours <= 2**-7 * best[:, :1]).all()
    assert (best == ours).all(1).float().mean() > 0.9


def test_a_cached_turn_scores_as_a_cold_one(folder, monkeypatch):
    with running_loop(folder, **OPTIONS) as loop:
        check_conversation(loop, folder, monkeypatch)


@pytest.mark.long
def test_a_pre_empted_request_goes_on_as_it_would_have(folder):
    params = SamplingParams(max_tokens=70, temperature=0, ignore_eos=True, logprobs=True)
    requests = [Request(str(number), text, params) for number, text in enumerate(random_texts((41, 50)))]
    with running_loop(folder, max_total_tokens=160, chunked_prefill_size=37) as loop:
        together = complete(loop, *requests)
        assert loop.stats().preemptions
        for request, whole in zip(requests, together, strict=True):
            scored = our_logprobs(loop, [request.prompt_ids + whole.token_ids], "prefill alone")[-70:]
            assert (scored - torch.tensor(whole.logprobs)).abs().mean() < 0.02


@pytest.mark.long
@pytest.mark.parametrize("target", ["index_qk_proj", r"self_attn\.[qkvo]_proj"])
def test_an_adapter(folder, reference, tmp_path, target):
    lora = random_lora(folder, targets=target, gain=2)
    merged = make_reference(lora.save_merged(tmp_path / "merged"), reference.texts)
    with running_loop(folder, chunked_prefill_size=37) as loop:
        load(loop, "tuned", lora.save(tmp_path / "adapter"))
        assert max(merged.ratio(loop, f"{phase} batched", "tuned") for phase in ("prefill", "mixed")) <= RANDOM_BOUND
        assert merged.ratio(loop, "prefill batched") > 2 * RANDOM_BOUND


@pytest.mark.long
def test_prompts_and_decodes_share_the_small_error_of_an_fp8_cache(folder, reference):
    with running_loop(folder, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=37) as loop:
        prefill, decode = (our_logprobs(loop, reference.texts, f"{phase} batched") for phase in ("prefill", "decode"))
    cost = (prefill - reference.exact).abs().mean()
    assert cost < 0.1 and (prefill - decode).abs().mean() < cost / 2


@pytest.mark.long
def test_two_ranks_choose_alike(tmp_path):
    folder = without_close_choices(DIVISIBLE["qwen4"](tmp_path)).release
    text = json.loads((folder / "config.json").read_text())["text_config"]
    reference = make_reference(
        change_config(folder, text_config=text | {"indexer_budget": BUDGET}), random_texts((150, 70))
    )
    with running_loop(folder, tp_size=2, max_total_tokens=1024, chunked_prefill_size=37) as loop:
        assert max(reference.ratio(loop, f"{phase} batched") for phase in ("prefill", "mixed")) <= RANDOM_BOUND


@every_gpu
@pytest.mark.long
def test_a_streamed_prefill_in_pieces_that_cut_blocks(gpu, folder, reference):
    options = {"kt_gpu_prefill_token_threshold": 64, "chunked_prefill_size": 50, "disable_cuda_graph": True}
    with gpu_loop(gpu, folder, **options) as loop:
        assert reference.ratio(loop, "prefill batched") <= RANDOM_BOUND
        assert loop.runner.executors.streamed_experts


@every_gpu
@pytest.mark.long
def test_padded_graphs_serve_contexts_within_the_budget_and_beyond(gpu, tmp_path):
    """So few tokens say too little for the parity test, so the CPU runner judges them."""
    folder = write_qwen4(tmp_path, indexer_budget=2, indexer_compress_ratio=2, num_experts_per_tok=EXPERTS)
    case = random_texts((8, 5, 3)), "decode batched"
    with running_loop(folder) as loop:
        expected = our_logprobs(loop, *case)
    with gpu_loop(gpu, folder, interpreted=True, cuda_graph_bs=[1, 4], max_loras_per_batch=0) as loop:
        assert (our_logprobs(loop, *case) - expected).abs().max() < 0.1
        assert loop.runner.graphs.replays == 7


def test_the_indexers_keys_share_the_pages_and_stay_bf16(folder):
    keys_and_values, index_keys = 2 * 16 * KV_HEADS * HEAD_DIM, 16 // BLOCK * INDEX_DIM * 2
    for fp8_cache, size in ((False, 2), (True, 1)):
        mixer = load_mixer(folder, TorchBackend(CPU), fp8_cache=fp8_cache)
        assert mixer.page_bytes == {FULL: size * keys_and_values + index_keys, STATE: 2 * INDEX_DIM * 4}


@pytest.mark.parametrize("kernels", [TorchBackend, TritonBackend])
def test_a_prefill_needs_no_more_memory_in_a_longer_context(folder, monkeypatch, kernels):
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *args, **options: None)
    for file in ("sparse_attention", "indexer", "gpu.indexer"):
        monkeypatch.setattr(f"kt_service.runner.kernels.{file}.SCORE_ITEMS", 1 << 17)
    monkeypatch.setattr("kt_service.runner.kernels.indexer.SCORED_ENTRIES", 500)
    mixer, x = load_mixer(folder, kernels(CPU)), torch.zeros(300, HIDDEN).bfloat16()
    for end in (len(x), 20000):
        batch = one_sequence(torch.zeros(FULL.pages_for(end), dtype=torch.int32), end - len(x), end)
        with PeakBytes() as used:
            mixer(x, batch)
        assert 0.3 < used.peak / (len(x) * mixer.row_bytes) <= 1


@pytest.mark.parametrize(
    ("key", "value"), [("indexer_compress_ratio", 32), ("indexer_budget", 30), ("indexer_head_dim", 33)]
)
def test_sizes_that_cannot_work_are_refused(tmp_path, key, value):
    with pytest.raises(StartError, match=f"{key} must"):
        read_config(write_config(tmp_path, published_config(**{key: value})))
