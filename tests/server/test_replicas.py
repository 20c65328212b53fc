"""Two servers that share a sidecar, behind the published sglang-router."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import openai
import psutil
import pytest

from tests.server.serving import API_KEY, ENDLESS_CONTEXT, Listener, Server, free_port
from tests.sidecar.running import Experts
from tests.support.checkpoints import change_config
from tests.support.processes import wait_until

pytest.importorskip("sglang_router")

# As in docs/operations.md.
RECIPE = """--policy cache_aware --balance-abs-threshold 4 --health-check-interval-secs 2 --health-failure-threshold 2
--disable-circuit-breaker --retry-max-retries 8 --retry-initial-backoff-ms 500"""
EXPERTS, WIDTH = 512, 384
EXPERT_BYTES = 3 * EXPERTS * 3 * WIDTH * 160 * 2  # layers, experts, matrices, rows, columns, BF16
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 9, "extra_body": {"ignore_eos": True}}
CHAT = [{"role": "user", "content": "Hi"}]


class Router(Listener):
    def __init__(self, *urls):
        flags = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        flags += [*RECIPE.split(), "--api-key", API_KEY, "--worker-urls", *urls]
        super().__init__(
            "-m", "sglang_router.launch_router", *flags, key=API_KEY, environment={"NO_PROXY": "127.0.0.1"}
        )

    def healthy(self):
        assert self.process.poll() is None, self.output[-5000:]
        with suppress(httpx.TransportError):
            return {worker["url"] for worker in self.http.get("/workers").json()["workers"] if worker["is_healthy"]}

    def once_it_has(self, *urls):
        wait_until(lambda: self.healthy() == set(urls))
        return self


@pytest.fixture(scope="module")
def wide_model(tiny_model, tmp_path_factory):
    """For dummy weights, with more bytes of experts than a whole server takes without them."""
    folder = tmp_path_factory.mktemp("replicas") / "model"
    shutil.copytree(tiny_model, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    return change_config(folder, num_experts=EXPERTS, moe_intermediate_size=WIDTH)


@pytest.fixture(scope="module")
def sidecar(wide_model):
    with Experts(wide_model, "--load-format", "dummy", "--kt-cpuinfer", 1) as sidecar:
        yield sidecar.ready()


@pytest.fixture(scope="module")
def start_replica(wide_model, sidecar, adapter_folders):
    flags = ["--load-format", "dummy", "--experts", sidecar.address, "--served-model-name", "tiny", "--device", "cpu"]
    flags += ["--max-total-tokens", ENDLESS_CONTEXT, "--lora-paths", f"tuned={adapter_folders[0]}"]
    with ExitStack() as running:
        yield lambda: running.enter_context(Server(wide_model, *flags, "--api-key", API_KEY, key=API_KEY))


@pytest.fixture(scope="module")
def replicas(start_replica):
    return [start_replica() for _ in range(2)]


@pytest.fixture(scope="module")
def router(replicas):
    """It starts while the replicas still load."""
    urls = [replica.url for replica in replicas]
    with Router(*urls) as router:
        yield router.once_it_has(*urls)


def endless(router, letter):
    """A stream that has begun, with a prompt unlike any other."""
    options = {"ignore_eos": True, "rid": letter, "logit_bias": {"97": 100}}
    stream = router.openai.completions.create(
        model="tiny", prompt=letter * 5, max_tokens=ENDLESS_CONTEXT // 2, stream=True, extra_body=options
    )
    next(stream)
    return stream


def answered(replica):
    return replica.metrics().get("kt_requests_total length", 0)


def test_the_router_reads_what_the_replicas_say_of_themselves(router, replicas, wide_model):
    for worker in router.http.get("/workers").json()["workers"]:
        described = worker["model_id"], worker["metadata"]["model_path"], worker["metadata"]["model_type"]
        assert described == ("tiny", str(wide_model), "qwen3_moe")
    assert [model.id for model in router.openai.models.list()] == ["tiny"]
    assert router.http.get("/get_model_info").json() == replicas[0].http.get("/model_info").json()
    assert router.http.post("/flush_cache").json()["workers_flushed"] == 2
    metrics = router.http.get("/engine_metrics").text
    assert all(f'kt_running_requests{{worker_addr="{replica.url}"}} 0' in metrics for replica in replicas)
    with endless(router, "A"):
        idle, busy = sorted(worker["load"] for worker in router.http.get("/get_loads").json()["workers"])
        assert (idle, busy >= 5) == (0, True)
    for replica in replicas:  # closing the stream reaches through the router
        replica.wait_for(running=0)


def test_answers_are_those_of_a_replica(router, replicas):
    def answers(server):
        chat, text = server.openai.chat.completions.create, server.openai.completions.create
        sampling = {"temperature": 0, "max_new_tokens": 5}
        generated = server.http.post(
            "/generate", json={"text": "abc", "sampling_params": sampling, "return_logprob": True}
        )
        return {
            "chat": chat(messages=CHAT, logprobs=True, **GREEDY).choices,
            "stream": "".join(
                part.choices[0].delta.content or "" for part in chat(messages=CHAT, stream=True, **GREEDY)
            ),
            "base": text(prompt="abc", logprobs=1, **GREEDY).choices,
            "adapter": text(prompt="abc", logprobs=1, **GREEDY | {"model": "tiny:tuned"}).choices,
            "generate": generated.json()["meta_info"]["output_token_logprobs"],
        }

    routed = answers(router)
    assert routed == answers(replicas[0]) == answers(replicas[1])
    assert routed["adapter"] != routed["base"]


def test_bad_requests_are_refused_once_and_harm_no_replica(router, replicas):
    def refusals():
        return sum(replica.metrics().get("kt_http_errors_total 400", 0) for replica in replicas)

    before = refusals()
    for _ in range(25):
        with pytest.raises(openai.BadRequestError, match="no adapter named"):
            router.openai.completions.create(prompt="abc", **GREEDY | {"model": "tiny:absent"})
    assert refusals() == before + 25
    assert router.openai.completions.create(prompt="abc", **GREEDY).usage.completion_tokens == 9


def test_a_prompt_returns_to_the_replica_that_has_cached_it(router, replicas):
    def cached(letter, question):
        messages = [{"role": "system", "content": letter * 80}, {"role": "user", "content": question}]
        return router.openai.chat.completions.create(
            messages=messages, **GREEDY
        ).usage.prompt_tokens_details.cached_tokens

    before = list(map(answered, replicas))
    assert cached("B", "first") == 0
    with endless(router, "B" * 20):  # keeps that replica the busier one
        assert cached("C", "first") == 0
        assert [cached(letter, "second") for letter in "BBCC"] == [80] * 4
    assert [answered(replica) - count for replica, count in zip(replicas, before, strict=True)] == [3, 3]


def test_the_experts_are_in_memory_once(router, replicas, sidecar):
    def share(program):
        """The proportional set size of its processes, less the libraries, which other programs may share."""
        first = psutil.Process(program.process.pid)
        regions = [region for process in (first, *first.children(recursive=True)) for region in process.memory_maps()]
        return sum(region.pss for region in regions if ".so" not in region.path)

    for replica in replicas:
        replica.openai.chat.completions.create(messages=CHAT, **GREEDY)
    shares = list(map(share, replicas))
    total = share(sidecar) + sum(shares)
    print(f"MiB: experts {EXPERT_BYTES >> 20}, replicas {shares[0] >> 20} and {shares[1] >> 20}, all {total >> 20}")
    assert EXPERT_BYTES <= share(sidecar) < 1.5 * EXPERT_BYTES
    assert max(shares) < EXPERT_BYTES


@pytest.mark.long
def test_killing_a_replica_fails_only_the_streams_that_it_had_open(router, replicas):
    victim, survivor = replicas
    streams = {victim: [], survivor: []}
    for replica in replicas:
        replica.wait_for(running=0)
    for letter in "WXYZ":
        stream = endless(router, letter)
        [holder] = [replica for replica in replicas if replica.load()["num_reqs"] > len(streams[replica])]
        streams[holder].append((letter, stream))
    assert [len(held) for held in streams.values()] == [2, 2]

    def ask(letter):
        return router.openai.completions.create(prompt=letter * 5, **GREEDY).usage.completion_tokens

    with ThreadPoolExecutor(4) as pool:
        os.kill(victim.pids["runner"], signal.SIGSTOP)
        under_way = pool.submit(ask, streams[victim][0][0])
        wait_until(lambda: victim.load()["num_reqs"] == 3)
        victim.process.kill()
        later = [pool.submit(ask, letter) for letter, _ in streams[victim]]  # before the router has noticed
        for _, stream in streams[victim]:
            with pytest.raises((httpx.TransportError, openai.APIConnectionError)):
                list(stream)
        survivor.wait_for(running=2)
        survivor.post("/abort_request", {"rid": streams[survivor][0][0]})
        survivor.post("/abort_request", {"rid": streams[survivor][1][0]})
        assert [list(stream)[-1].choices[0].finish_reason for _, stream in streams[survivor]] == ["abort"] * 2
        assert [answer.result() for answer in (under_way, *later)] == [9] * 3
    router.once_it_has(survivor.url)


@pytest.mark.long
def test_a_replica_joins_and_is_stopped_without_failing_a_request(router, replicas, start_replica):
    others, newcomer = router.healthy(), start_replica()
    added = router.http.post("/workers", json={"url": newcomer.url, "api_key": API_KEY}).json()
    router.once_it_has(*others, newcomer.url)
    streams = {}
    for letter in "KLM":  # each goes to a replica that has the fewest
        streams[letter] = endless(router, letter)
        if newcomer.load()["num_reqs"]:
            break
    newcomer.process.terminate()
    wait_until(lambda: newcomer.health() == 503)
    assert router.openai.completions.create(prompt=letter * 5, **GREEDY).usage.completion_tokens == 9
    newcomer.post("/abort_request", {"rid": letter})
    assert list(streams[letter])[-1].choices[0].finish_reason == "abort"
    assert newcomer.process.wait() == 0
    for stream in streams.values():
        stream.close()
    router.http.delete(f"/workers/{added['worker_id']}").raise_for_status()
    wait_until(lambda: newcomer.url not in router.http.get("/workers").text)
