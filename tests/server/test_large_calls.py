"""What keeps a large or slowly read call from costing others."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kt_service.common.records import EngineOutput, Request, SamplingParams
from kt_service.runner import wire
from kt_service.server.concurrency import LARGE_BODY, read_in_worker
from kt_service.server.http import bodies
from kt_service.server.http.bodies import ITEMS_AT_ONCE, encode_large
from kt_service.server.request_group import MAX_LOOSE_PIECES, RequestGroup
from kt_service.text.output.completion import join
from tests.support.processes import wait_until


@pytest.mark.parametrize("count", [0, 1, ITEMS_AT_ONCE, ITEMS_AT_ONCE + 1])
@pytest.mark.parametrize("value", [None, "\u2028", {}, [[]], (0.5, 1), {'"': [{}, 1, {"a": {"b": []}}], "c": 1}])
def test_writing_in_parts_gives_the_same_json(value, count):
    whole = {"items": [value] * count, "value": value}
    assert encode_large(whole) == json.dumps(whole, separators=(",", ":"))


def test_a_large_body_reads_like_a_small_one():
    body = b'\xef\xbb\xbf{"a": [1, -2.5e3, {"b": null}, 12345678901234567890123]}'
    assert repr(bodies.parse(body + b" " * LARGE_BODY)) == repr(json.loads(body))


@pytest.mark.parametrize("slow", [bytes(LARGE_BODY + 1), b'{"regex": "a"}'], ids=["large", "grammar"])
def test_slow_bodies_do_not_hold_up_plain_ones(slow):
    async def scene():
        released, deadline = threading.Event(), time.monotonic() + 60
        waiting = asyncio.gather(
            *(read_in_worker(slow, lambda: released.wait(deadline - time.monotonic())) for _ in range(100))
        )
        await asyncio.sleep(0)
        await read_in_worker(b"{}", released.set)
        return await waiting

    assert asyncio.run(scene()) == [True] * 100


def test_a_grammar_that_is_being_checked_holds_up_nobody(managed):
    def generate(**sampling):
        return managed.post("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 2} | sampling})

    assert generate(regex="(").status_code == 400  # starts the process that checks
    with ThreadPoolExecutor(1) as pool:
        with managed.stopped("grammar process"):
            held = pool.submit(generate, regex="(held")
            wait_until(lambda: "(held" in managed.output)
            assert (generate().status_code, managed.health(), held.done()) == (200, 200, False)
        assert held.result().json()["error"]["param"] == "sampling_params.regex"


def test_a_huge_prompt_is_refused_with_the_numbers(server):
    error = server.post("/generate", {"text": "ab " * 10_000_000, "stream": True}).json()["error"]
    assert (error["code"], error["param"]) == (400, "text")
    assert "about 30000000 tokens leave no room" in error["message"]


def test_copies_of_a_prompt_travel_once():
    first = Request("0", list(range(1000)), SamplingParams(stop=[], logit_bias={3: 1.0}), embeds=bytes(10_000))
    requests = [first, *(replace(first, id=str(n)) for n in range(1, 50)), replace(first, prompt_ids=[1], embeds=None)]
    packed = wire.pack_requests(requests)
    assert sum(map(len, packed)) < 1.1 * len(packed[0])
    for sent, got in zip(requests, wire.unpack_requests(packed), strict=True):
        assert (got.id, got.prompt_ids, got.embeds) == (sent.id, sent.prompt_ids, sent.embeds)
        assert got.params.logit_bias == {3: 1.0}


def test_what_a_reader_leaves_waiting_is_kept_in_few_pieces():
    group = RequestGroup([Request("a", [1], SamplingParams())], ["a"], None, streamed=True, arrived=None)
    for token_id in range(5000):
        group.states[0].add(EngineOutput("a", [token_id]))
    pieces, _ = asyncio.run(group.take())
    assert len(pieces[0]) <= MAX_LOOSE_PIECES
    assert join(pieces[0]).token_ids == list(range(5000))
