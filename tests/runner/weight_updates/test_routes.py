"""The routes, on a real server."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.runner.weight_updates.training import trained
from tests.server.serving import ADMIN_KEY, API_KEY, ENDLESS, ENDLESS_CONTEXT, Server, bearer, free_port
from tests.support.checkpoints import read_weights, replace_weights, write_random_checkpoint
from tests.support.processes import children_by_name, is_gone, wait_until

ROUTES = ["/update_weights_from_disk", "/update_weights_from_distributed", "/get_weights_by_name"]
ROUTES += ["/init_weights_update_group", "/destroy_weights_update_group", "/pause_generation", "/continue_generation"]
PROMPTS = ["The tide went out, and the boats lay on their sides.", "Gulls came.", "A bell rang. " * 5]
GROUP = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2, "backend": "gloo"}
ONE = {"names": ["model.norm.weight"], "dtypes": ["bfloat16"], "shapes": [[160]]}
DOWN = "model.layers.0.mlp.experts.6.down_proj.weight"


def is_trained(name):
    return ".experts." in name or "self_attn" in name


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    sizes = {"head_dim": 32, "max_position_embeddings": ENDLESS_CONTEXT}  # two ranks can share such heads
    return write_random_checkpoint(tmp_path_factory.mktemp("old"), "qwen3_moe", **sizes)


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return trained(old, tmp_path_factory.mktemp("new") / "model", is_trained)


def started(folder, *flags):
    keys = ["--api-key", API_KEY, "--admin-api-key", ADMIN_KEY]
    return Server(folder, *keys, "--max-total-tokens", ENDLESS_CONTEXT, "--device", "cpu", *flags, key=ADMIN_KEY)


@pytest.fixture(scope="module")
def shared_server(old):
    with started(old) as server:
        yield server.ready()
        assert "Traceback" not in server.output and "lost track" not in server.output


@pytest.fixture
def server(shared_server, old):
    succeed(shared_server, "/update_weights_from_disk", model_path=str(old), weight_version="old")
    return shared_server


def succeed(server, route, **body):
    response = server.post(route, body)
    assert response.status_code == 200 and response.json()["success"] is True, response.text
    return response.json()


def answer(server, prompt):
    sampling = {"max_new_tokens": 16, "temperature": 0, "ignore_eos": True}
    reply = server.post("/generate", {"text": prompt, "sampling_params": sampling}).json()
    return reply["meta_info"]["weight_version"], reply["output_ids"]


def test_an_update_from_disk_changes_the_output_and_the_model_info(server, new):
    def weight():
        return server.http.request("GET", "/get_weights_by_name", json={"name": DOWN, "truncate_size": 3}).json()

    (_, before), expected = answer(server, PROMPTS[0]), read_weights(new)[DOWN][:3].tolist()
    assert weight() != expected
    reply = succeed(server, "/update_weights_from_disk", model_path=str(new), flush_cache=True, load_format=None)
    assert reply.keys() == {"success", "message", "num_paused_requests"}
    info = server.http.get("/model_info").json()
    assert (info["model_path"], info["weight_version"]) == (str(new), "1")
    version, after = answer(server, PROMPTS[0])
    assert version == "1" and after != before and weight() == expected


def check_broadcast_under_load(server, old, new, ranks):
    expected = {}
    for version, folder in (("new", new), ("old", old)):
        succeed(server, "/update_weights_from_disk", model_path=str(folder), weight_version=version)
        expected[version] = [answer(server, prompt)[1] for prompt in PROMPTS]
    assert all(map(list.__ne__, expected["old"], expected["new"]))
    weights = {name: tensor for name, tensor in read_weights(new).items() if is_trained(name)}
    answers, enough, port = [], threading.Event(), free_port()

    def keep_asking(number):
        while not enough.is_set():
            answers.append((number, *answer(server, PROMPTS[number])))

    def all_have_seen(version):
        return len({number for number, seen, _ in answers if seen == version}) == len(PROMPTS)

    command = [sys.executable, Path(__file__).with_name("trainer_process.py"), new, str(port), str(1 + ranks), *weights]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as trainer, ThreadPoolExecutor(len(PROMPTS)) as pool:
        try:
            trainer.stdout.readline()
            clients = [pool.submit(keep_asking, number) for number in range(len(PROMPTS))]
            succeed(server, "/init_weights_update_group", **GROUP | {"master_port": port, "world_size": 1 + ranks})
            wait_until(lambda: all_have_seen("old"))
            trainer.stdin.write(b"\n")
            types, shapes = [str(t.dtype) for t in weights.values()], [t.shape for t in weights.values()]
            tensors = {"names": list(weights), "dtypes": types, "shapes": shapes}
            succeed(server, "/update_weights_from_distributed", **tensors, weight_version="new")
            wait_until(lambda: all_have_seen("new"))
            trainer.stdin.write(b"\n")
            succeed(server, "/destroy_weights_update_group")
            assert trainer.wait(120) == 0
        finally:
            enough.set()
            trainer.kill()
        for client in clients:
            client.result()
    for number, version, tokens in answers:
        assert tokens == expected[version][number]


def test_a_second_process_broadcasts_under_load(server, old, new):
    check_broadcast_under_load(server, old, new, ranks=1)


@pytest.fixture(scope="class")
def two_ranks(new):
    with started(new, "--tp-size", 2) as server:
        yield server.ready()


@pytest.mark.long
class TestTwoRanks:
    @pytest.fixture
    def server(self, two_ranks):
        return two_ranks

    def test_each_joins_the_group_and_takes_its_shard(self, server, old, new):
        first = answer(server, PROMPTS[0])[1]
        check_broadcast_under_load(server, old, new, ranks=2)
        assert answer(server, PROMPTS[0]) == ("new", first)

    def test_a_follower_that_ends_inside_an_update_restarts_the_group(self, server, old, new):
        succeed(server, "/update_weights_from_disk", model_path=str(old), weight_version="old")
        expected, runner = answer(server, PROMPTS[0]), server.pids["runner"]
        os.kill(children_by_name(runner)["process of rank 1"], signal.SIGSTOP)  # it is killed while rank 0 waits for it
        assert server.post("/update_weights_from_disk", {"model_path": str(new)}).status_code == 503
        wait_until(lambda: is_gone(runner), patience=30)
        wait_until(lambda: "the runner has restarted" in server.http.get("/health").text)
        assert server.post("/generate", {"text": "a"}).status_code == 503
        succeed(server, "/update_weights_from_disk", model_path=str(old), weight_version="old")
        assert answer(server, PROMPTS[0]) == expected

    def test_both_catch_up_after_the_sidecar_has_died(self, server, old):
        succeed(server, "/update_weights_from_disk", model_path=str(old), weight_version="kept")
        expected, pids = answer(server, PROMPTS[0]), server.pids
        os.kill(pids["sidecar"], signal.SIGKILL)
        wait_until(lambda: is_gone(pids["runner"]))
        assert answer(server.ready(), PROMPTS[0]) == expected


def test_a_pause_aborts_what_runs_and_holds_what_comes(server, new):
    with closing(server.events("/generate", ENDLESS)) as endless, ThreadPoolExecutor(1) as pool:
        next(endless)
        assert server.post("/pause_generation", b"").json()["status"] == "ok"
        assert list(endless)[-2]["meta_info"]["finish_reason"]["type"] == "abort"
        held = pool.submit(answer, server, PROMPTS[0])
        server.wait_for(running=0, waiting=1)
        assert server.http.get("/flush_cache").status_code == server.http.get("/health_generate").status_code == 200
        succeed(server, "/update_weights_from_disk", model_path=str(new), weight_version="new")
        assert not held.done()
        assert server.post("/continue_generation", {}).json()["status"] == "ok"
        assert held.result() == answer(server, PROMPTS[0]) and held.result()[0] == "new"


def test_an_update_may_abort_the_requests_that_it_would_wait_for(server, new):
    with closing(server.events("/generate", ENDLESS)) as endless:
        next(endless)
        succeed(server, "/update_weights_from_disk", model_path=str(new), abort_all_requests=True)
        last = list(endless)[-2]["meta_info"]
    assert (last["finish_reason"]["type"], last["weight_version"]) == ("abort", "old")


def test_after_a_break_the_server_answers_503_until_it_is_repaired(server, old, new, tmp_path):
    before, broken = answer(server, PROMPTS[0])[1], trained(new, tmp_path / "broken")
    replace_weights(broken, (weights := read_weights(broken)) | {DOWN: weights[DOWN] / 0})
    server.post("/pause_generation", {})
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(server.post, "/generate", {"text": "a"})
        server.wait_for(running=0, waiting=1)
        assert server.post("/update_weights_from_disk", {"model_path": str(broken)}).status_code == 400
        assert held.result().status_code == 503
    assert server.post("/continue_generation", {}).status_code == 400
    refusal = server.post("/generate", {"text": "a"})
    assert refusal.status_code == server.health() == 503 and "update the weights from disk" in refusal.text
    succeed(server, "/update_weights_from_disk", model_path=str(old))
    assert server.health() == 200 and answer(server, PROMPTS[0])[1] == before


@pytest.mark.long
def test_restarts_keep_the_updated_weights(server, new):
    succeed(server, "/update_weights_from_disk", model_path=str(new), weight_version="new")
    expected = answer(server, PROMPTS[0])
    for name in ("sidecar", "runner"):
        os.kill(pid := server.pids[name], signal.SIGKILL)
        wait_until(lambda name=name, pid=pid: server.pids.get(name, pid) != pid)
        assert answer(server.ready(), PROMPTS[0]) == expected


@pytest.mark.long
def test_a_pause_and_its_update_outlast_the_sidecar(server, old, new):
    succeed(server, "/update_weights_from_disk", model_path=str(new), weight_version="new")
    expected = answer(server, PROMPTS[0])
    server.post("/pause_generation", {})
    succeed(server, "/update_weights_from_disk", model_path=str(old))
    pids = server.pids
    os.kill(pids["sidecar"], signal.SIGKILL)  # the arena is dirty
    wait_until(lambda: server.pids.get("sidecar", pids["sidecar"]) != pids["sidecar"])
    succeed(server.ready(), "/update_weights_from_disk", model_path=str(new), weight_version="new")
    assert server.post("/continue_generation", {}).status_code == 200
    assert answer(server, PROMPTS[0]) == expected and server.pids["runner"] == pids["runner"]


@pytest.mark.parametrize("route", ROUTES)
def test_the_routes_need_the_admin_key(shared_server, route):
    assert shared_server.http.post(route, json={}, headers=bearer(API_KEY)).status_code == 401


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "/no/such/folder"}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "/", "load_format": "pt"}, "load_format"),
        ("/update_weights_from_disk", {"model_path": "/", "weight_version": "é" * 200}, "weight_version"),
        ("/init_weights_update_group", GROUP | {"master_port": 65536}, "master_port"),
        ("/init_weights_update_group", GROUP | {"rank_offset": 0}, "rank_offset"),
        ("/init_weights_update_group", GROUP | {"rank_offset": 2}, "world_size"),
        ("/init_weights_update_group", GROUP | {"backend": "mpi"}, "backend"),
        ("/init_weights_update_group", GROUP | {"backend": "nccl"}, "backend"),
        ("/update_weights_from_distributed", ONE, "group_name"),
        ("/update_weights_from_distributed", ONE | {"names": []}, "names"),
        ("/update_weights_from_distributed", ONE | {"dtypes": []}, "dtypes"),
        ("/update_weights_from_distributed", ONE | {"shapes": [[-1]]}, "shapes"),
        ("/update_weights_from_distributed", ONE | {"shapes": [[1 << 30, 1 << 30]]}, "shapes"),
        ("/destroy_weights_update_group", {"group_name": "other"}, "group_name"),
        ("/get_weights_by_name", {"name": "model.nothing"}, "name"),
        ("/get_weights_by_name", {"name": DOWN, "truncate_size": 0}, "truncate_size"),
        ("/pause_generation", {"mode": "later"}, "mode"),
    ],
)
def test_bad_input_is_refused_by_name(shared_server, route, body, field):
    response = shared_server.post(route, body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert response.json().get("success", False) is False and shared_server.health() == 200
