"""Other users get nothing from our sockets and memory, and a broken client harms only itself."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from kt_service.runner.offload.link import attach
from kt_service.sidecar import protocol
from tests.runner.offload.test_link import random_rows, step
from tests.server.serving import Server
from tests.sidecar.running import ROOT, Experts
from tests.support.processes import is_asleep, memory_files, wait_until

NOBODY = 65534
# It greets each socket as ZMQ does. Whoever is let in gets ZMQ's greeting back, and whoever is not is hung up on.
VISITOR = """if True:
    import json, os, socket, sys
    user, sockets, files = json.loads(sys.argv[1])
    os.setuid(user)
    admitted = []
    for name, kind in sockets:
        with socket.socket(socket.AF_UNIX, kind) as connection:
            try:
                connection.connect(name.replace("@", "\\0", 1))
                connection.send(b"\\xff" + bytes(8) + b"\\x7f")
                admitted += [name] * bool(connection.recv(100))
            except OSError:
                pass
    admitted += [name for name in files if os.access(name, os.R_OK)]
    print(json.dumps(admitted))
"""
BROKEN_CLIENT = """if True:
    import ctypes, sys, time, numpy
    from kt_service import _engine
    from kt_service.sidecar import protocol
    connection, descriptors = protocol.attach(sys.argv[1], protocol.Attach(256))
    client = _engine.Client(descriptors.mailbox, descriptors.doorbell, connection.fileno(), True, silence_ms=100)
    words = numpy.ctypeslib.as_array((ctypes.c_int32 * (client.size // 4)).from_address(client.address))
    header, rng = words[:256].copy(), numpy.random.default_rng(int(sys.argv[2]))
    x = numpy.empty(client.sums.shape, numpy.int16)
    weights = numpy.full((len(x), client.top_k), numpy.nan, numpy.float32)
    while True:
        # A request that passes the checks, full of NaN and infinity. Then the mailbox changes under it.
        words[:256] = header
        client.reconnect(descriptors.doorbell, connection.fileno())
        x[:] = rng.choice([0x7FC0, 0x7F80, 0x7F7F, 1])
        client.submit(0, x, rng.integers(0, 4, weights.shape, numpy.int32), weights)
        time.sleep(rng.uniform(0, 0.002))
        for reach in (256, len(words)):
            words[rng.integers(0, reach, 20)] = rng.choice([-1, 0, 1, 2, 300, 2**31 - 1, -(2**31)], 20)
        time.sleep(rng.uniform(0, 0.002))
"""


@pytest.fixture(scope="module")
def experts(model):
    with Experts(model) as experts:
        yield experts.ready()


def descriptors_of(pids):
    return {path: os.readlink(path) for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()}


def listening_sockets(descriptors):
    """Their names and kinds."""
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    ours = [row for row in rows if f"socket:[{row[6]}]" in descriptors.values() and int(row[3], 16) & 1 << 16]
    return {row[7]: int(row[4], 16) for row in ours}


def visit(user, sockets, files):
    command = [sys.executable, "-c", VISITOR, json.dumps([user, list(sockets.items()), files])]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_let_into_no_socket_and_no_memory(model, adapters, experts):
    with Server(model, "--device", "cpu", "--lora-paths", adapters["first"]) as server:
        descriptors = descriptors_of([*server.ready().pids.values(), experts.process.pid, experts.pid])
        sockets = listening_sockets(descriptors)
        files = [str(path) for path, target in descriptors.items() if "memfd:kt-" in target]
        assert len(sockets) == 5  # two for each sidecar, and the runner's
        assert all(any(label in descriptors[Path(name)] for name in files) for label in ("arena", "mailbox", "adapter"))
        assert all(os.stat(name).st_mode & 0o077 == 0 for name in files)
        assert visit(NOBODY, sockets, files) == []
        assert visit(os.geteuid(), sockets, files) == [*sockets, *files]
        assert server.post("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 2}}).status_code == 200


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_a_client_that_writes_nonsense_stops_and_dies_in_mid_call_harms_only_itself(model, experts, seed):
    def assert_unharmed(calls):
        goal = link.stats()["calls"] + calls
        while link.stats()["calls"] < goal:
            for rows, sums in zip(batches, expected, strict=True):
                assert (step(link, 0, rows) == sums).all()

    torch.manual_seed(seed)
    pid, batches = experts.pid, [random_rows(model, count, "cpu") for count in (1, 3, 37)]
    with closing(attach(experts.address, torch.device("cpu"), 64)) as link:
        expected = [step(link, 0, rows).copy() for rows in batches]
        rows_before = link.stats()["rows"]
        with subprocess.Popen([sys.executable, "-c", BROKEN_CLIENT, experts.address, str(seed)], cwd=ROOT) as broken:
            try:
                wait_until(lambda: link.stats()["rows"] > rows_before + 1000)
                assert_unharmed(calls=200)
                broken.send_signal(signal.SIGSTOP)
                assert_unharmed(calls=10)
                broken.send_signal(signal.SIGCONT)
                assert_unharmed(calls=20)
                assert broken.poll() is None
            finally:
                broken.kill()
        assert_unharmed(calls=10)
    wait_until(lambda: protocol.ask(experts.address, "stats")["clients"] == 0 and is_asleep([pid]))
    assert experts.pid == pid and not memory_files(pid, "kt-mailbox")
