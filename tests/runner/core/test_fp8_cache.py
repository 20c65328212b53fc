"""Small models of every kind of cache with --kv-cache-dtype fp8_e4m3."""

import pytest

from kt_service import LLM
from kt_service.runner.scheduler.groups import FULL, STATE
from tests.runner.core.test_prefix_cache import MODELS, OPTIONS, check_conversation
from tests.runner.distributed.models import DIVISIBLE, without_close_choices
from tests.runner.plan.plans import budget
from tests.support.loops import running_loop
from tests.support.parity import our_logprobs, random_texts
from tests.support.simulated_gpu import every_gpu, gpu_loop

FP8 = {"kv_cache_dtype": "fp8_e4m3"}
TEXTS = random_texts((70, 45))


@pytest.fixture(
    scope="module", params=["full", "latent", "windowed", pytest.param("recurrent", marks=pytest.mark.long)]
)
def folder(request, tmp_path_factory):
    return MODELS[request.param](tmp_path_factory.mktemp(request.param))


def scores(folder, **options):
    with running_loop(folder, **options) as core:
        return our_logprobs(core, TEXTS, "prefill batched")


def distance(one, other):
    return (one - other).abs().mean().item()


def test_prompts_decodes_and_cached_prefixes_share_one_small_error(folder, monkeypatch):
    with running_loop(folder, **OPTIONS | FP8) as core:
        assert any("KV cache is in FP8" in path for path in core.info.paths)
        check_conversation(core, folder, monkeypatch)
        assert core.flush_cache()
        prefill, decode = (our_logprobs(core, TEXTS, mode) for mode in ("prefill batched", "decode batched"))
    cost = distance(prefill, scores(folder))
    assert 0.01 < cost < 0.2 and distance(prefill, decode) < cost / 4


@every_gpu
@pytest.mark.long
@pytest.mark.parametrize("folder", ["latent", "windowed"], indirect=True)
def test_graphs_and_a_streamed_prefill_score_as_the_cpu(gpu, folder):
    on_cpu, exact = scores(folder, **FP8), scores(folder)
    options = {"kt_gpu_prefill_token_threshold": 64, "chunked_prefill_size": 50, "max_loras_per_batch": 0}
    options |= {"kt_num_gpu_experts": None, "cuda_graph_bs": [2]} if gpu == "cuda" else {"disable_cuda_graph": True}
    with gpu_loop(gpu, folder, **options | FP8) as core:
        for mode in ("prefill batched", "decode batched"):
            ours = our_logprobs(core, TEXTS, mode)
            assert distance(ours, on_cpu) < distance(ours, exact) / 2


@pytest.mark.long
@pytest.mark.parametrize("name", ["minimax_m2", "deepseek_v3, fp8"])
def test_two_ranks_score_as_one(name, tmp_path):
    folder = without_close_choices(DIVISIBLE[name](tmp_path)).release
    shared = scores(folder, tp_size=2, max_total_tokens=1024, **FP8)
    assert distance(shared, scores(folder, **FP8)) < distance(shared, scores(folder)) / 4


def test_the_plan_halves_keys_and_values_and_keeps_recurrent_states(tmp_path):
    folder = MODELS["recurrent"](tmp_path)
    exact, small = (budget(folder, device="cpu", **options).costs.page_bytes for options in ({}, FP8))
    assert (2 * small[FULL], small[STATE]) == (exact[FULL], exact[STATE])


def test_compressed_attention_says_that_it_stays_bf16(tmp_path):
    with LLM(MODELS["pooled"](tmp_path), device="cpu", **FP8) as llm:
        assert any("--kv-cache-dtype has no effect" in path for path in llm.info.paths)
