"""Many clients at once, of which some are wrong and some go away. Run with -s to see the figures."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import psutil
import pytest

from tests.server.serving import Server
from tests.support.processes import is_asleep, wait_until

REQUESTS, AT_ONCE = 2000, 64
MAX_GROWTH = 20  # MiB in a process, once threads and buffers have warmed up
SHARED_PREFIX = "You answer in few words, and you answer what was asked. " * 2
ADAPTERS = ["one", "two"]
FAULTS = [{"temperature": -1}, {"top_p": "high"}, {"stop_token_ids": [10**6]}, {"regex": "("}, {"n": 0}]
VARIANTS = [{}, {}, {"n": 2}, {"regex": "[a-c]+"}, {"stop": "e"}, {"frequency_penalty": 1, "top_k": 5}]


def call(rng, sampling, tokens):
    text = rng.choice(["", SHARED_PREFIX]) + "".join(rng.choices("abcdefgh", k=rng.randint(1, 6)))
    common = {"stream": rng.random() < 0.5, "lora_path": rng.choice([None, None, *ADAPTERS])}
    generate = {"text": rng.choice([text, [text, "b"]]), "sampling_params": sampling | {"max_new_tokens": tokens}}
    openai = sampling | {"max_tokens": tokens}
    route, body = rng.choice(
        [
            ("/generate", generate | {"return_logprob": rng.random() < 0.3, "top_logprobs_num": 2}),
            ("/v1/completions", openai | {"prompt": text}),
            ("/v1/chat/completions", openai | {"messages": [{"role": "user", "content": text}]}),
        ]
    )
    return route, body | common


def exchange(server, route, body):
    """On a connection of its own: among this many threads, httpx's pool closes some that are in use."""
    with server.send(route, body) as connection, HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


def client(server, number):
    rng = random.Random(number)
    if number % 5 == 0:
        status, text = exchange(server, *call(rng, rng.choice(FAULTS), 4))
        assert status == 400, text
        return "refused"
    if number % 5 == 1:
        route, body = call(rng, {"ignore_eos": True}, 1500)
        with server.send(route, body) as connection:
            if body["stream"] and rng.random() < 0.5:
                connection.recv(1)
            time.sleep(rng.choice([0, 0.01, 0.3]))
        return "dropped"
    route, body = call(rng, rng.choice(VARIANTS), rng.randint(1, 4))
    status, text = exchange(server, route, body)
    assert status == 200, text
    if body["stream"]:
        *events, done = (line.removeprefix("data: ") for line in text.split("\n\n") if line)
        assert done == "[DONE]"
        assert not any("error" in json.loads(event) for event in events)
    return "served"


def errors(server):
    counted = server.metrics().items()
    return Counter({name.split()[1]: count for name, count in counted if name.startswith("kt_http_errors_total")})


@pytest.mark.long
def test_mixed_traffic_leaves_nothing_behind(tiny_model, adapter_folders):
    flags = ["--max-total-tokens", 4096, "--max-loras-per-batch", 1, "--lora-paths"]
    flags += [f"{name}={folder}" for name, folder in zip(ADAPTERS, adapter_folders, strict=True)]
    with Server(tiny_model, *flags) as server, ThreadPoolExecutor(AT_ONCE) as pool:
        processes = {name: psutil.Process(pid) for name, pid in server.ready().pids.items()}
        errors_while_loading, began = errors(server), time.monotonic()
        outcomes = [pool.submit(client, server, number) for number in range(REQUESTS)]
        worst_health, megabytes = 0.0, []
        for outcome in outcomes[REQUESTS // 5 - 1 :: REQUESTS // 5]:
            while not outcome.done():
                start = time.monotonic()
                assert server.health() == 200
                worst_health = max(worst_health, time.monotonic() - start)
                time.sleep(0.1)
            megabytes.append({name: process.memory_info().rss >> 20 for name, process in processes.items()})
        counts = Counter(outcome.result() for outcome in outcomes)
        print(f"\n{dict(counts)} in {time.monotonic() - began:.0f} s; /health took at most {worst_health:.3f} s")
        print("MiB after each fifth:", *megabytes, sep="\n")

        server.wait_for(running=0)
        for name in ADAPTERS:  # each would wait for ever for a count that had leaked
            assert server.post("/unload_lora_adapter", {"lora_name": name}).json()["success"]
        assert server.http.post("/flush_cache").status_code == 200
        assert server.stats()["used_tokens"] == server.stats()["retained_tokens"] == 0
        assert errors(server) - errors_while_loading == {"400": counts["refused"]}
        assert "Traceback" not in server.output
        assert "lost track" not in server.output
        assert max(megabytes[-1][name] - megabytes[1][name] for name in processes) < MAX_GROWTH
        wait_until(lambda: is_asleep([process.pid for process in processes.values()]))
