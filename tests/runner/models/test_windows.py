"""Prompts that are longer than the whole pool of a windowed layer. Other servers have hung on these."""

from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.scheduler.groups import CacheGroup
from tests.runner.models.grouped_query import write_model
from tests.support.loops import complete, running_loop
from tests.support.parity_texts import TEXTS
from tests.support.simulated_gpu import every_gpu, gpu_loop

WINDOWED = CacheGroup(window=128)
OPTIONS = {"chunked_prefill_size": 2048, "max_total_tokens": 16384}
ENGLISH, CHINESE = TEXTS[0], TEXTS[3]
LONG_CASES = [pytest.param(1, False, marks=pytest.mark.long), pytest.param(2, True, marks=pytest.mark.long)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    layers = {"sliding_window": WINDOWED.window, "layer_types": ["sliding_attention", "full_attention"]}
    return write_model(tmp_path_factory.mktemp("model"), "gpt_oss", max_position_embeddings=8192, **sizes | layers)


@pytest.fixture(scope="module")
def requests(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=True, prompt_logprobs_from=4990)
    return [
        Request(name, tokenizer.encode(text * 100).ids[:length], params)
        for name, text, length in (("english", ENGLISH, 5001), ("chinese", CHINESE, 6695))
    ]


def without_scores(request):
    return replace(request, params=replace(request.params, prompt_logprobs_from=None, max_tokens=1))


def finish(loop, requests):
    assert loop.runner.plan.cache.pages(WINDOWED) * WINDOWED.page_tokens < 5001
    wholes = complete(loop, *requests)
    assert [(whole.finish_reason, len(whole.token_ids)) for whole in wholes] == [("length", 20)] * len(requests)
    assert loop.stats().used_tokens == 0
    if loop.runner.plan.cache.keeps_prefixes:
        for again, first in zip(complete(loop, *map(without_scores, requests)), wholes, strict=True):
            assert again.cached_tokens > 4900 and again.logprobs[0] == pytest.approx(first.logprobs[0], abs=0.05)
    return [score for whole in wholes for score in whole.prompt_logprobs]


@pytest.fixture(scope="module")
def scores(folder, requests):
    """With a chunk as long as the prompts, nothing goes through the scratch pages twice."""
    with running_loop(folder, **OPTIONS | {"chunked_prefill_size": 8192, "max_running_requests": 1}) as loop:
        return [score for whole in complete(loop, *requests) for score in whole.prompt_logprobs]


def mean_error(ours, theirs):
    return sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / len(ours)


@pytest.mark.parametrize(("running", "cache_is_off"), [(1, True), (2, False), *LONG_CASES])
def test_chunked(folder, requests, scores, running, cache_is_off, monkeypatch):
    with running_loop(folder, max_running_requests=running, disable_radix_cache=cache_is_off, **OPTIONS) as loop:
        chunks, launch = [], loop.runner.launch
        monkeypatch.setattr(loop.runner, "launch", lambda step, sampled: chunks.extend(step) or launch(step, sampled))
        assert mean_error(finish(loop, requests), scores) < 0.01
    prompts = [chunk.sequence.id for chunk in chunks if chunk.num_tokens > 100]
    assert prompts == ["english"] * 3 + ["chinese"] * 4


@every_gpu
@pytest.mark.parametrize(
    ("running", "cache_is_off"), [(2, False), pytest.param(1, True, marks=pytest.mark.long), *LONG_CASES]
)
def test_streamed(gpu, folder, requests, scores, running, cache_is_off):
    options = OPTIONS | {"max_running_requests": running, "disable_radix_cache": cache_is_off}
    with gpu_loop(gpu, folder, kt_gpu_prefill_token_threshold=512, **options) as loop:
        calls = loop.experts.stats()
        assert mean_error(finish(loop, requests), scores) < 0.03
        assert loop.experts.stats()["rows"] - calls["rows"] < 200  # only the decodes, and what follows a cached prefix
