"""The prefix cache under small models of every kind of cache: a cached run scores as a cold one."""

from dataclasses import replace
from statistics import fmean

import pytest

from kt_service.checkpoint.families import read_config
from kt_service.common.records import Request, SamplingParams
from kt_service.runner.scheduler.groups import FULL
from tests.runner.models import test_deepseek_v2 as deepseek
from tests.runner.models.deepseek_v4 import write_release
from tests.runner.models.gemma4 import write_gemma4
from tests.runner.models.grouped_query import write_model
from tests.runner.models.qwen4 import write_qwen4
from tests.runner.models.test_qwen3_5_moe import published_config, random_weights
from tests.support.checkpoints import write_checkpoint, write_random_checkpoint
from tests.support.loops import complete, running_loop
from tests.support.parity import random_texts
from tests.support.simulated_gpu import every_gpu, gpu_loop

LATENT = deepseek.K2 | {"n_routed_experts": 5}
# Where every expert and entry is chosen, rounding tips no choice over, and a small fault shows.
MODELS = {
    "full": lambda folder: write_random_checkpoint(folder, "qwen3_moe", num_experts_per_tok=7),
    "latent": lambda folder: write_checkpoint(folder, LATENT, deepseek.random_weights(LATENT)),
    "windowed": lambda folder: write_model(folder, "gpt_oss", sliding_window=24, num_experts_per_tok=7),
    "unlike heads": lambda folder: write_gemma4(folder, top_k_experts=7),
    "recurrent": lambda folder: write_checkpoint(folder, published_config(num_experts_per_tok=7), random_weights()),
    "n-grams": lambda folder: write_qwen4(folder, num_experts_per_tok=7, indexer_budget=2048),
    "pooled": lambda folder: write_release(folder, num_hash_layers=3, index_topk=200)[0],
}
OPTIONS = {"disable_radix_cache": False, "max_running_requests": 4, "max_total_tokens": 4096}
OPTIONS |= {"chunked_prefill_size": 150}
FIRST, SECOND, OTHER = random_texts((410, 24, 25))  # V4's second page is then half full
TOLERANCE = 0.02


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=[pytest.mark.long] * (n == "unlike heads")) for n in MODELS]
)
def folder(request, tmp_path_factory):
    return MODELS[request.param](tmp_path_factory.mktemp(request.param))


def scoring(id, known, new):
    return Request(id, known + new, SamplingParams(max_tokens=0, prompt_logprobs_from=len(known) + 1))


def error(ours, theirs):
    return fmean(abs(a - b) for a, b in zip(ours.prompt_logprobs, theirs.prompt_logprobs, strict=True))


def cold_run(core, request):
    assert core.flush_cache()
    [whole] = complete(core, request)
    assert whole.cached_tokens == 0
    return whole


def expert_rows(core):
    return core.experts.stats()["rows"]


def check_conversation(core, folder, monkeypatch):
    [answer] = complete(core, Request("first", FIRST, SamplingParams(max_tokens=25, ignore_eos=True, seed=1)))
    next_turn = scoring("next", FIRST + answer.token_ids, SECOND)
    rendered_anew = scoring("rendered anew", FIRST[:-4], OTHER)
    rows_before, rows_per_token = expert_rows(core), len(read_config(folder).moe_layers)
    cached, cached_anew, copy = complete(core, next_turn, rendered_anew, replace(next_turn, id="copy"))
    assert [whole.cached_tokens for whole in (answer, cached, cached_anew, copy)] == [0, 432, 400, 432]
    stats = core.stats()
    assert stats.cached_tokens == 432 + 400 + 432
    new_tokens = stats.prompt_tokens - len(FIRST) - stats.cached_tokens
    assert expert_rows(core) - rows_before == new_tokens * rows_per_token

    restores = []
    with monkeypatch.context() as patch:  # a planted fault: the snapshot is not copied back
        patch.setattr(core.runner, "copy_pages", restores.append)
        [faulty] = complete(core, rendered_anew)

    cold, cold_anew = (cold_run(core, turn) for turn in (next_turn, rendered_anew))
    assert max(error(cached, cold), error(copy, cold), error(cached_anew, cold_anew)) < TOLERANCE
    if core.runner.cache_groups == [FULL]:
        assert not restores
    else:
        assert error(faulty, cold_anew) > 5 * TOLERANCE


def test_a_cached_turn_scores_as_a_cold_one(folder, monkeypatch):
    with running_loop(folder, **OPTIONS) as core:
        check_conversation(core, folder, monkeypatch)


@every_gpu
@pytest.mark.long
def test_the_same_in_overlapped_steps_and_a_streamed_prefill(gpu, folder, monkeypatch):
    with gpu_loop(gpu, folder, kt_gpu_prefill_token_threshold=200, disable_cuda_graph=gpu != "cuda", **OPTIONS) as core:
        check_conversation(core, folder, monkeypatch)
        assert core.runner.executors.streamed_experts
