"""Adapters in a running core, on a small model."""

from collections import defaultdict

import pytest

from kt_service.common.errors import RequestError, StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import Settings
from kt_service.runner.core.engine_core import start_core
from tests.support.adapters import write_random_adapter
from tests.support.checkpoints import write_random_checkpoint
from tests.support.loops import complete, load, running_loop, unload
from tests.support.parity import random_texts
from tests.support.simulated_gpu import every_gpu, gpu_loop

RANKS = {"a": 4, "b": 8, "c": 16, "d": 5, "e": 8}
[PROMPT] = random_texts([40])
TOLERANCE = 0.03


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With every expert chosen, rounding tips no choice over."""
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", num_experts_per_tok=7)


@pytest.fixture(scope="module")
def paths(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: str(write_random_adapter(root / name, folder, rank, ord(name))) for name, rank in RANKS.items()}


@pytest.fixture(scope="module")
def core(folder, paths):
    with running_loop(folder, lora_paths=paths, disable_radix_cache=False) as core:
        yield core


def request(adapter, id=None, **params):
    """Its output is forced, so that scores can be compared token by token."""
    forced = {"max_tokens": 6, "logit_bias": {7: 100}, "logprobs": True, "prompt_logprobs_from": 1}
    return Request(id or str(adapter), PROMPT, SamplingParams(**forced | params), adapter)


def error(ours, theirs):
    pairs = list(zip(ours.prompt_logprobs + ours.logprobs, theirs.prompt_logprobs + theirs.logprobs, strict=True))
    return sum(abs(a - b) for a, b in pairs) / len(pairs)


def check_one_batch(core, monkeypatch):
    requests = [request(name) for name in (None, *RANKS)]
    alone = [complete(core, one)[0] for one in requests]
    assert all(error(one, other) > 10 * TOLERANCE for one in alone for other in alone if one is not other)
    batches, launch = [], core.runner.launch

    def note_and_launch(chunks, sampled):
        batches.append([chunk.sequence.id for chunk in chunks])
        return launch(chunks, sampled)

    monkeypatch.setattr(core.runner, "launch", note_and_launch)
    assert max(map(error, complete(core, *requests), alone)) < TOLERANCE
    assert batches == [["None", "a", "b", "c", "d"]] * 6 + [["e"]] * 6


def test_the_base_and_four_adapters_share_a_batch_and_a_fifth_takes_its_turn(core, paths, monkeypatch):
    assert core.adapters == paths
    check_one_batch(core, monkeypatch)


@every_gpu
@pytest.mark.long
def test_the_same_in_graphs_with_resident_experts(gpu, folder, paths, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with gpu_loop(gpu, folder, lora_paths=paths, kt_num_gpu_experts=3) as core:
        check_one_batch(core, monkeypatch)


def test_loading_and_unloading_disturb_no_stream(core, paths, tmp_path):
    streams = [request(name, max_tokens=400, prompt_logprobs_from=None) for name in (None, "a")]
    scores = defaultdict(list)

    def step_until(answer):
        while not answer.done():
            for output in core.step():
                scores[output.id] += output.logprobs
        return answer.exception()

    for one in streams:
        core.add(one)
    for source in "bc":
        assert step_until(core.load_adapter("guest", paths[source])) is None
        core.add(request("guest", id=source))
        assert step_until(core.unload_adapter("guest")) is None and len(scores[source]) == 6
    assert isinstance(step_until(core.load_adapter("guest", tmp_path)), RequestError)
    for one in streams:
        core.abort(one.id)

    assert core.adapters == paths and all(len(scores[one.id]) >= 12 for one in streams)
    for name in (None, "a", "b", "c"):
        [calm] = complete(core, request(name, max_tokens=len(scores[str(name)])))
        assert scores[str(name)] == pytest.approx(calm.logprobs, abs=5 * TOLERANCE)


def test_a_name_that_comes_back_with_other_weights_finds_no_prefix(core, paths):
    for source in "bc":
        load(core, "guest", paths[source])
        cold, cached, twin = (
            complete(core, request(name, prompt_logprobs_from=35))[0] for name in ("guest", "guest", source)
        )
        assert (cold.cached_tokens, cached.cached_tokens) == (0, 32)
        assert error(cold, twin) < TOLERANCE and error(cached, twin) < TOLERANCE
        unload(core, "guest")
    with pytest.raises(RequestError, match="lora_path: no adapter is named 'guest'; the loaded ones are 'a'"):
        core.add(request("guest"))


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [("x", "missing", "'x': .*missing"), ("x", "c", "rank 16.*--max-lora-rank"), ("base:x", "a", "no colon")],
)
def test_a_bad_adapter_ends_the_start_before_the_model_loads(folder, paths, monkeypatch, name, source, message):
    monkeypatch.setattr(
        "kt_service.runner.core.engine_core.start_runner", lambda *_: pytest.fail("the model was loaded")
    )
    settings = Settings(model=str(folder), lora_paths={name: paths.get(source, source)}, max_lora_rank=8)
    with pytest.raises(StartError, match=message):
        start_core(settings, folder, "no sidecar")
