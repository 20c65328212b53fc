import math
from collections import Counter
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from kt_service.common.errors import QueueFullError, RequestError, ServiceError, StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import Settings
from kt_service.runner.core.engine_core import start_core
from kt_service.sidecar.process import start_sidecar
from tests.support.checkpoints import COMMON, FAMILIES, write_random_checkpoint
from tests.support.loops import complete, running_loop

CONTEXT = 100
PROMPT = list(b"The tide went out.")


def request(id="a", prompt=PROMPT, **params):
    defaults = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
    return Request(id, prompt, SamplingParams(**defaults | params))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def core(folder):
    with running_loop(folder, max_total_tokens=CONTEXT, chunked_prefill_size=8) as core:
        yield core


@pytest.mark.parametrize(("max_tokens", "made"), [(0, 0), (1, 1), (12, 12), (None, 82), (10**9, 82)])
def test_output_ends_at_max_tokens_or_the_context(core, max_tokens, made):
    [whole] = complete(core, request(max_tokens=max_tokens))
    assert (len(whole.token_ids), whole.finish_reason) == (made, "length")
    assert whole.logprobs == whole.prompt_logprobs == []


def test_a_stop_token_ends_the_output_and_is_part_of_it(core):
    tokens = complete(core, request())[0].token_ids
    [stopped] = complete(core, request(stop_token_ids=[tokens[5]]))
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")


def test_eos_ends_the_output_unless_ignored(tmp_path):
    every_token = list(range(COMMON["vocab_size"]))
    with running_loop(write_random_checkpoint(tmp_path, "granitemoe", eos_token_id=every_token)) as core:
        stopped, ignored = complete(core, request("a", ignore_eos=False), request("b"))
    assert (len(stopped.token_ids), stopped.finish_reason) == (1, "stop")
    assert (len(ignored.token_ids), ignored.finish_reason) == (12, "length")


@pytest.mark.parametrize("start", [1, 7, 8, 9, 17, 18, 50])
def test_prompt_scores_start_where_asked(core, start):
    [everything] = complete(core, request(prompt_logprobs_from=0))
    [part] = complete(core, request(prompt_logprobs_from=start))
    assert len(everything.prompt_logprobs) == len(PROMPT) and everything.prompt_logprobs[0] is None
    assert part.prompt_logprobs == pytest.approx(everything.prompt_logprobs[start:], abs=1e-3)


def test_output_scores_are_taken_before_temperature(core):
    [made] = complete(core, request(temperature=3, top_k=50, logprobs=True))
    [scored] = complete(core, request(prompt=PROMPT + made.token_ids, max_tokens=0, prompt_logprobs_from=len(PROMPT)))
    assert made.logprobs == pytest.approx(scored.prompt_logprobs, abs=0.05)


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(core):
    requests = [request(str(n), PROMPT[n : n + 9], max_tokens=6, seed=n, temperature=1) for n in range(4)]
    alone = [complete(core, one)[0].token_ids for one in requests]
    assert [one.token_ids for one in complete(core, *requests)] == alone


def test_the_host_programs_default_dtype_changes_nothing(folder, core):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with running_loop(folder) as other:
            [made] = complete(other, request(seed=1))
    finally:
        torch.set_default_dtype(torch.float32)
    assert made.token_ids == complete(core, request(seed=1))[0].token_ids


def test_pre_emption_changes_no_output(core):
    # So hot that rounding cannot pick another token; the logprobs show what the model saw.
    requests = [
        request(str(n), PROMPT[n:], max_tokens=30, seed=n, temperature=1000, prompt_logprobs_from=1, logprobs=True)
        for n in range(3)
    ]
    rows = [core.experts.stats()["rows"]]
    alone = [complete(core, one)[0] for one in requests]
    rows.append(core.experts.stats()["rows"])
    together = complete(core, *requests)
    assert core.experts.stats()["rows"] - rows[1] > rows[1] - rows[0], "nothing was recomputed"
    for one, expected in zip(together, alone, strict=True):
        assert one.token_ids == expected.token_ids
        assert one.logprobs == pytest.approx(expected.logprobs, abs=0.05)
        assert one.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=0.05)


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_an_aborted_request_says_no_more_and_frees_its_pages(core, steps):
    core.add(request("aborted"))
    for _ in range(steps):
        core.step()
    core.abort("aborted")
    core.abort("unknown")
    assert core.idle and core.step() == []
    assert complete(core, request(prompt=[1] * CONTEXT, max_tokens=0))[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("prompt", "message"), [([], "empty"), ([1] * CONTEXT, "has 100 tokens"), ([1, 260], "260"), ([-1, 1], "-1")]
)
def test_a_prompt_that_cannot_run_is_refused(core, prompt, message):
    with pytest.raises(RequestError, match=f"prompt: .*{message}"):
        core.add(request(prompt=prompt))
    assert core.idle


def test_the_four_limits_take_effect(folder):
    limits = {"context_length": 40, "max_total_tokens": 160, "max_running_requests": 2, "max_queued_requests": 1}
    with running_loop(folder, **limits) as core:
        with pytest.raises(RequestError, match="context of 40"):
            core.add(request(prompt=[1] * 40))
        for id in "abc":
            core.add(request(id, max_tokens=None))
        with pytest.raises(QueueFullError, match="--max-queued-requests 1"):
            core.add(request("refused"))
        steps = [[output.id for output in core.step()] for _ in range(2 * (40 - len(PROMPT)))]
        assert steps == [["a", "b"]] * 22 + [["c"]] * 22 and core.idle
        assert core.stats().cache_tokens == 160


def test_an_id_in_use_is_refused(core):
    core.add(request())
    with pytest.raises(RequestError, match="in use"):
        core.add(request())
    core.abort("a")


def test_logits_that_are_not_finite_end_only_their_request(tmp_path):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe")
    shard, poisoned = folder / "model-00001-of-00002.safetensors", 259
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    tensors["model.embed_tokens.weight"][poisoned] = math.nan
    save_file(tensors, shard)
    with running_loop(folder) as core:
        [before] = complete(core, request(temperature=0))
        sampled, beside, scored = complete(
            core,
            request("sampled", [poisoned, *PROMPT, *PROMPT]),
            request(temperature=0),
            request("scored", [poisoned, 1], max_tokens=0, prompt_logprobs_from=0),
        )
        [on_the_same_pages] = complete(core, request(temperature=0))
    for failed in (sampled, scored):
        assert (failed.finish_reason, failed.token_ids) == ("error", []) and "not finite" in failed.error
    assert beside.token_ids == on_the_same_pages.token_ids == before.token_ids and before.finish_reason == "length"


@pytest.mark.parametrize("family", FAMILIES)
def test_dummy_weights_spread_tokens_over_the_experts(tmp_path, monkeypatch, family):
    shape = {"num_hidden_layers": 24, "num_experts_per_tok": 2}
    with running_loop(write_random_checkpoint(tmp_path, family, **shape), load_format="dummy") as core:
        last_layer, submit = Counter(), core.experts.submit

        def count_and_submit(layer, x, ids, *rest):
            last_layer.update(ids.flatten().tolist() if layer == 23 else [])
            submit(layer, x, ids, *rest)

        monkeypatch.setattr(core.experts, "submit", count_and_submit)
        [whole] = complete(core, request(prompt=list(range(256)), max_tokens=1))
    even_share = 256 * 2 / 7
    assert whole.finish_reason == "length" and len(last_layer) == 7
    assert even_share / 2 < min(last_layer.values()) and max(last_layer.values()) < even_share * 2


def test_a_missing_gpu_is_an_error_and_not_a_fallback(folder, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(StartError, match="--device cpu"), running_loop(folder, device="cuda"):
        pass


def test_a_step_without_its_sidecar_raises_and_emits_nothing(folder):
    settings = Settings(model=str(folder), device="cpu")
    with start_sidecar(settings, folder) as sidecar:
        sidecar.wait_ready()
        with closing(start_core(settings, folder, sidecar.address)) as core:
            core.add(request())
            assert len(core.step()) == 1
            sidecar.close()
            with pytest.raises(ServiceError, match="sidecar"):
                core.step()
