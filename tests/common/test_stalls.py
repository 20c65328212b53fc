"""A process that has stopped answering is killed, and one that is slow never is."""

import os
import signal

import pytest

from kt_service.common.processes import stalls
from kt_service.common.processes.child import Child
from tests.common import jobs
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(stalls, "LOOK_SECONDS", 0.04)


def test_a_stopped_child_is_killed_even_with_no_work():
    with Child("runner", jobs.describe_self, {}) as child:
        child.guard()
        child.wait_ready()
        os.kill(child.pid, signal.SIGSTOP)
        assert "the runner stopped answering: a signal has kept it stopped" in str(child.wait_failure())
        assert child.was_killed


def test_a_child_that_sleeps_is_killed_only_once_it_has_work():
    looks, has_work = [], False
    with Child("runner", jobs.hold_the_gil, {}) as child:
        child.wait_ready()
        child.guard(lambda: looks.append(None) or has_work)
        wait_until(lambda: len(looks) > 2 * stalls.INERT_LOOKS)
        assert child.failure(within=0) is None
        has_work = True
        assert "has had work and done nothing at all" in str(child.wait_failure())


@pytest.mark.parametrize("how", ["computing under the GIL", "waiting for a compiler", "waiting for the sidecar"])
def test_a_slow_step_is_no_stall(how):
    looks = []
    with Child("runner", jobs.take_long, {"how": how}) as child:
        child.wait_ready()
        child.guard(lambda: looks.append(None) or True)
        wait_until(lambda: len(looks) > 2 * stalls.INERT_LOOKS or child.failure(within=0))
        assert child.failure(within=0) is None
