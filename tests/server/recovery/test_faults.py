"""SIGKILL and SIGSTOP on each process in each phase: no hang, no wrong token, and nothing left behind."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kt_service.common.processes.restart_policy import MAX_RESTARTS
from tests.server.recovery.rig import FAULTS, FLAGS, Fault, Rig, request
from tests.server.serving import ENDLESS, Server
from tests.support.processes import is_asleep, memory_files, wait_until

ROUNDS, SERVERS = 100, 4


@pytest.fixture(scope="module")
def rig(model, adapters, tmp_path_factory):
    with closing(Rig(model, adapters, tmp_path_factory.mktemp("rig"))) as rig:
        rig.learn_truth()
        yield rig


@pytest.mark.parametrize(
    "fault",
    [
        Fault("sidecar", signal.SIGKILL, "prefill"),
        Fault("sidecar", signal.SIGKILL, "adapter"),
        Fault("runner", signal.SIGKILL, "decode"),
        Fault("sidecar", signal.SIGSTOP, "decode"),
        Fault("front end", signal.SIGSTOP, "decode"),
    ],
    ids=lambda fault: f"{fault.number.name} to the {fault.victim} in {fault.phase}",
)
def test_one_fault(rig, fault):
    rig.suffer(fault, seed=1)


def test_repeated_failure_ends_the_server_with_the_cause(rig):
    server = rig.server
    for deaths in range(MAX_RESTARTS + 1):
        events = server.ready().events("/generate", ENDLESS)
        next(events)
        os.kill(server.pids["sidecar"], signal.SIGKILL)
        *_, error, _ = events
        assert ("giving up" in error["error"]["message"]) == (deaths == MAX_RESTARTS)
    assert server.process.wait() == 1
    assert "kt-serve: giving up after 4 failures in a row; the last: the sidecar was killed" in server.output


def test_loaded_experts_survive_the_sidecars_death_before_the_first_runner_is_ready(model):
    with Server(model, *FLAGS) as server:
        wait_until(lambda: len(server.pids) == 3)
        os.kill(server.pids["runner"], signal.SIGSTOP)
        sidecar = server.pids["sidecar"]
        wait_until(lambda: "Loading experts: 100%" in server.output and is_asleep([sidecar]))
        arena = memory_files(sidecar, "kt-arena")
        os.kill(sidecar, signal.SIGKILL)

        assert server.ready().post("/generate", request([1, 2], 2, None)).status_code == 200
        assert "the sidecar was killed" in server.output and server.output.count("Loading experts: 100%") == 1
        assert memory_files(server.pids["sidecar"], "kt-arena") == arena


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_hundred_seeded_rounds(rig, model, adapters, tmp_path_factory):
    """Every fault comes at least four times. Most of a round is waiting, so several servers take them."""
    rng = random.Random(0)
    faults = FAULTS * (ROUNDS // len(FAULTS)) + rng.sample(FAULTS, ROUNDS % len(FAULTS))
    rounds = list(enumerate(rng.sample(faults, ROUNDS)))

    def take(first, scratch):
        with closing(Rig(model, adapters, scratch, rig.truth)) as own:
            for seed, fault in rounds[first::SERVERS]:
                own.suffer(fault, seed)

    with ThreadPoolExecutor(SERVERS) as pool:
        list(pool.map(take, range(SERVERS), [tmp_path_factory.mktemp("rig") for _ in range(SERVERS)]))
