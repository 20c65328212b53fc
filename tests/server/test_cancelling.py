"""Disconnects, aborts and a full queue, on a server where two requests run and three may wait."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.server.serving import ENDLESS
from tests.support.processes import wait_until

NEVER_PREFILLED = ENDLESS | {"input_ids": [2] * 190_000}


@pytest.fixture
def server(managed):
    managed.wait_for(running=0)
    yield managed
    managed.wait_for(running=0)
    assert managed.stats()["used_tokens"] == 0


def answer_to(server, body, stream):
    if not stream:
        return server.post("/generate", body).json()
    *_, last, done = server.events("/generate", body)
    assert done == "[DONE]"
    return last


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("by", ["disconnect", "abort"])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_cancelled_work_stops(server, stage, by, stream):
    body = (NEVER_PREFILLED if stage == "prefill" else ENDLESS) | {"rid": "victim"}
    others = 2 if stage == "queued" else 0
    with ThreadPoolExecutor(1) as pool, ExitStack() as connections:
        for _ in range(others):
            connections.enter_context(server.send("/generate", ENDLESS))
        server.wait_for(running=others)
        if by == "abort":
            answer = pool.submit(answer_to, server, body, stream)
        else:
            connection = connections.enter_context(server.send("/generate", body | {"stream": stream}))
        server.wait_for(running=others or 1, waiting=int(stage == "queued"))
        if stage == "decode":
            wait_until(lambda: server.stats()["running_tokens"] > 3)

        if by == "abort":
            assert server.post("/abort_request", {"rid": "vic"}).status_code == 200
            assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"
            assert bool(answer.result()["output_ids"]) == (stage == "decode")
        else:
            connection.close()
        server.wait_for(running=others)


def test_an_abort_takes_only_what_it_names(server):
    with ThreadPoolExecutor(1) as pool:
        body = ENDLESS | {"input_ids": [[1], [2], [3]], "rid": ["a1", "b", "a2"], "return_logprob": True}
        answers = pool.submit(server.post, "/generate", body)
        server.wait_for(running=2, waiting=1)
        for nothing in ({}, {"rid": ""}, {"rid": "1"}):
            assert server.post("/abort_request", nothing).status_code == 200
        assert server.http.post("/flush_cache").status_code == 400  # and the runner has seen any abort by now
        assert server.load()["num_reqs"] == 3
        server.post("/abort_request", {"rid": "a"})
        server.wait_for(running=1)
        server.post("/abort_request", {"abort_all": True})
        assert [answer["meta_info"]["finish_reason"]["type"] for answer in answers.result().json()] == ["abort"] * 3


def test_an_abort_reaches_a_request_that_is_still_being_admitted(server):
    def body(rid, regex):
        return {"text": "a", "rid": rid, "sampling_params": {"regex": regex, "max_new_tokens": 400}}

    assert server.post("/generate", body("", "(")).status_code == 400  # starts the process that checks
    with ThreadPoolExecutor(2) as pool:
        with server.stopped("grammar process"):
            early = pool.submit(server.post, "/generate", body("too-early", "x{300}"))
            spared = pool.submit(server.post, "/generate", body("spared", "yz"))
            wait_until(lambda: "too-early" in server.output and "spared" in server.output)
            assert server.post("/abort_request", {"rid": "too"}).status_code == 200
        endings = [answer.result().json()["meta_info"]["finish_reason"]["type"] for answer in (early, spared)]
    assert endings == ["abort", "stop"]


def test_an_openai_stream_is_aborted_by_its_id(server):
    options = {"model": "default", "max_tokens": 100_000, "stream": True, "extra_body": {"ignore_eos": True}}
    chunks = server.openai.completions.create(prompt="a", **options)
    server.post("/abort_request", {"rid": next(chunks).id})
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "abort"


def test_a_request_that_is_dropped_during_a_step_never_runs(server):
    before = server.stats()["prompt_tokens"]
    with server.in_a_long_step():
        with server.send("/generate", ENDLESS):
            wait_until(lambda: server.load()["num_reqs"] == 1)
        wait_until(lambda: server.load()["num_reqs"] == 0)
    wait_until(lambda: server.http.post("/flush_cache").status_code == 200)
    assert server.stats()["prompt_tokens"] <= before + 1  # the two messages may straddle a step


def test_a_full_queue_refuses_a_batch_whole_before_its_stream_opens(server):
    def batch(size):
        return ENDLESS | {"input_ids": [[1]] * size, "stream": True}

    with server.send("/generate", batch(2)):
        server.wait_for(running=2)
        with server.send("/generate", batch(2)):
            server.wait_for(running=2, waiting=2)
            refused = server.post("/generate", batch(2))
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert "--max-queued-requests" in refused.json()["error"]["message"]
            assert server.load()["num_waiting_reqs"] == 2
            with server.send("/generate", batch(1)):
                server.wait_for(running=2, waiting=3)
                assert server.post("/v1/completions", {"prompt": "a"}).status_code == 503
                assert server.http.get("/health_generate").status_code == 200


def test_a_batch_that_no_queue_could_hold_is_not_told_to_retry(server):
    assert server.post("/generate", {"text": ["a"] * 6}).status_code == 400


def test_a_refusal_leaves_an_idle_runner_owing_nothing(server):
    """Or the watchdog would take its silence for a hang. /health_generate sends a prompt only if nothing is owed."""
    assert server.post("/generate", {"text": ["a"] * 6}).status_code == 400
    before = server.stats()["prompt_tokens"]
    assert server.http.get("/health_generate").status_code == 200
    assert server.stats()["prompt_tokens"] == before + 1
