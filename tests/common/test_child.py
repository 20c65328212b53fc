import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kt_service
from kt_service.common.errors import ServiceError, StartError
from kt_service.common.processes.child import Child
from tests.common import jobs
from tests.support.processes import is_gone, wait_until


def test_arguments_arrive_and_close_ends_the_child():
    arguments = {"folder": "/modèles/a b/\udcff", "sizes": [1, 2**70]}
    with Child("child", jobs.describe_self, arguments) as child:
        assert child.wait_ready()["arguments"] == arguments
        assert not child.wait_ready()["torch"]
        assert os.getpgid(child.pid) != os.getpgid(0)
        assert child.failure(within=0) is None
    assert is_gone(child.pid)
    child.close()


def test_a_package_in_the_current_directory_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "kt_service").mkdir()
    (tmp_path / "kt_service/__init__.py").write_text("raise ImportError('the wrong package')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    with Child("child", jobs.describe_self, {}) as child:
        assert child.wait_ready()["package"][0] == next(iter(kt_service.__path__))


@pytest.mark.parametrize(
    ("job", "arguments", "message"),
    [
        (jobs.refuse, {"message": "no AMX here\nuse --isa auto"}, "^no AMX here\nuse --isa auto$"),
        (jobs.crash, {}, "the sidecar failed with KeyError: 'gate_proj'"),
        (jobs.get_killed, {}, "while starting, the sidecar was killed by SIGKILL"),
    ],
)
def test_a_failed_start_says_why(job, arguments, message):
    with Child("sidecar", job, arguments) as child, pytest.raises(StartError, match=message):
        child.wait_ready()


def test_a_later_failure_is_a_service_error():
    with Child("runner", jobs.fail_later, {}) as child:
        child.wait_ready()
        failure = child.wait_failure()
    assert isinstance(failure, ServiceError)
    assert str(failure) == "the mailbox is gone"


def test_a_signal_to_every_process_leaves_the_stopping_to_the_parent():
    with Child("child", jobs.describe_self, {}) as child:
        child.wait_ready()
        for number in (signal.SIGINT, signal.SIGTERM):
            os.kill(child.pid, number)
        assert child.failure(within=0.2) is None


def test_a_child_outlives_the_thread_that_started_it():
    def start():
        child = Child("child", jobs.describe_self, {})
        child.wait_ready()
        return child

    with ThreadPoolExecutor(1) as pool:
        child = pool.submit(start).result()
    with child:
        assert child.failure(within=0.2) is None


@pytest.mark.parametrize(("wait", "fork"), [(True, False), (False, False), (True, True)])
def test_a_child_dies_with_its_killed_parent(wait, fork):
    with Child("parent", jobs.parent, {"wait": wait, "fork": fork}) as parent:
        child, forked = parent.wait_ready()
        try:
            assert not is_gone(child)
            os.kill(parent.pid, signal.SIGKILL)
            wait_until(lambda: is_gone(child))
        finally:
            if forked:
                os.kill(forked, signal.SIGKILL)
