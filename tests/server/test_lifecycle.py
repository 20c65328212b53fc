import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.server.serving import API_KEY, ENDLESS, Server, assert_nothing_left
from tests.support.processes import is_asleep, wait_until


def loading(server):
    wait_until(lambda: server.health() and len(server.pids) == 3)
    return server.pids


def test_idle_processes_sleep(server):
    assert server.post("/generate", {"text": "a"}).status_code == 200
    wait_until(lambda: is_asleep(server.pids.values()), patience=30)


def test_only_the_runner_loads_torch(server):
    maps = {name: Path(f"/proc/{pid}/maps").read_text() for name, pid in server.pids.items()}
    assert [name for name in maps if "libtorch" in maps[name]] == ["runner"]


def test_shared_memory_and_sockets_are_not_files(server):
    for pid in server.pids.values():
        assert "/dev/shm/" not in Path(f"/proc/{pid}/maps").read_text()
    sockets = [line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines()]
    ours = [name for name in sockets if f"kt-{server.process.pid}-" in name]
    assert ours
    assert all(name.startswith("@") for name in ours)


def test_the_paths_that_run_are_printed(server):
    assert "Routed experts: sidecar" in server.output
    assert f"http://127.0.0.1:{server.port}" in server.output
    info = server.http.get("/get_server_info").json()
    assert all(line in server.output for line in (info["model_path"], info["expert_kernels"], *info["paths"]))


@pytest.mark.long
def test_nothing_outlives_a_killed_front_end(tiny_model):
    with Server(tiny_model) as server:
        pids = server.ready().pids
        server.process.kill()
        assert_nothing_left(pids)


@pytest.mark.long
def test_open_requests_are_told_that_the_server_ends(tiny_model):
    with Server(tiny_model) as server, ThreadPoolExecutor(1) as pool:
        pids = server.ready().pids
        wait_until(lambda: is_asleep([pids["runner"]]))
        plain = pool.submit(server.post, "/generate", ENDLESS)
        wait_until(lambda: not is_asleep([pids["runner"]]))
        events = server.events("/v1/completions", {"prompt": "a", "max_tokens": 10_000, "ignore_eos": True})
        next(events)
        server.process.send_signal(signal.SIGINT)  # the first signal waits for the requests
        wait_until(lambda: server.health() == 503)
        server.process.terminate()

        *_, error, done = events
        assert ("the server is shutting down" in error["error"]["message"], done) == (True, "[DONE]")
        assert (plain.result().status_code, plain.result().json()) == (503, error)
        assert server.process.wait() == 0
        assert "Traceback" not in server.output
        assert_nothing_left(pids)


def test_a_public_server_loads_no_files_and_finishes_its_work_at_sigterm(tiny_model):
    flags = "--host", "0.0.0.0", "--api-key", API_KEY
    with Server(tiny_model, *flags, key=API_KEY) as server, ThreadPoolExecutor(1) as pool:
        pids = server.ready().pids
        assert server.post("/load_lora_adapter", {"lora_name": "a", "lora_path": "a"}).status_code == 403

        stalled = socket.create_connection(("127.0.0.1", server.port), timeout=120)
        head = f"POST /generate HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: 9\r\n\r\n"
        stalled.sendall(head.encode())
        events = server.events("/generate", ENDLESS | {"rid": "endless"})
        next(events)
        with server.in_a_long_step():
            body = {"text": "a", "sampling_params": {"max_new_tokens": 20, "ignore_eos": True}}
            plain = pool.submit(server.post, "/generate", body)
            wait_until(lambda: server.load()["num_reqs"] == 2)
            for pid in pids.values():  # as systemd does
                os.kill(pid, signal.SIGTERM)
            wait_until(lambda: server.health() == 503)
            assert server.post("/generate", body).status_code == 503
        assert len(plain.result().json()["output_ids"]) == 20
        assert server.post("/abort_request", {"rid": "endless"}).status_code == 200
        *_, last, done = events
        assert (last["meta_info"]["finish_reason"]["type"], done) == ("abort", "[DONE]")
        with stalled:
            assert stalled.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait() == 0
        assert "Traceback" not in server.output
        assert_nothing_left(pids)


def test_connections_may_outnumber_the_shells_limit_on_files(tiny_model):
    limited = "from resource import *; setrlimit(RLIMIT_NOFILE, (64, getrlimit(RLIMIT_NOFILE)[1]))"
    launcher = "-c", f"{limited}; from kt_service.cli.serve import main; main()"
    with Server(tiny_model, launcher=launcher) as server, ExitStack() as connections:
        wait_until(server.health)
        for _ in range(100):
            connection = connections.enter_context(server.send("/absent", {}))
            assert connection.recv(12) == b"HTTP/1.1 404"
        assert "Too many open files" not in server.output


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_while_loading_ends_everything(tiny_model, number, status):
    with Server(tiny_model) as server:
        pids = loading(server)
        os.kill(pids["runner"], signal.SIGSTOP)  # keeps it loading
        assert server.health() == server.post("/generate", {"text": "a"}).status_code == 503
        server.process.send_signal(number)
        assert server.process.wait() == status
        assert "Traceback" not in server.output
        assert_nothing_left(pids)
