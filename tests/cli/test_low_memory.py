"""Starts under `ulimit -v`."""

import resource
import subprocess
import sys

import pytest

from kt_service.common.errors import StartError, shortage
from kt_service.common.settings import Settings
from kt_service.sidecar.preflight import find_servable_model
from tests.support.checkpoints import write_random_checkpoint

long = pytest.mark.long


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


def limited(mebibytes, *arguments):
    command = ["sh", "-c", f'ulimit -v {mebibytes << 10}; exec "$@"', "sh", sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("command", "mebibytes"),
    [
        *(("serve", 100), ("convert", 100), ("experts", 300), ("bench", 300), ("serve", 400), ("serve", 800)),
        *(pytest.param("serve", size, marks=long) for size in (770, 850, 900)),
    ],
)
def test_a_start_ends_with_the_cause_and_the_cure(model, tmp_path, command, mebibytes):
    arguments = {
        "serve": [model, "--port", 0],
        "convert": [model, tmp_path],
        "experts": [model, "--address", tmp_path / "s"],
        "bench": ["model", model],
    }
    result = limited(mebibytes, "-m", f"kt_service.cli.{command}", *arguments[command])
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert f"only {mebibytes} MiB of address space; run `ulimit -v unlimited`" in result.stderr.splitlines()[-1]


def test_a_thread_that_runs_into_it_ends_the_command_too():
    script = "import kt_service.cli, threading; threading.Thread(target=bytearray, args=[1 << 40]).start()"
    result = limited(300, "-c", script)
    assert result.returncode == 1 and result.stderr.count("\n") == result.stderr.count("`ulimit -v` allows") == 1


def test_other_errors_keep_their_own_messages(tmp_path):
    result = limited(1 << 20, "-m", "kt_service.cli.convert", tmp_path, tmp_path / "out")
    assert "config.json" in result.stderr and "ulimit" not in result.stderr
    assert "ZeroDivisionError" in limited(300, "-c", "import kt_service.cli; 1 / 0").stderr


def test_a_shortage_is_found_behind_another_message_but_only_under_a_limit(monkeypatch):
    error = StartError("cannot read the tokenizer; download its files again")
    error.__context__ = MemoryError()
    assert shortage(error) is None
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 30, 1 << 30))
    assert "only 1,024 MiB" in shortage(error)
    assert shortage(type("OutOfMemoryError", (RuntimeError,), {})("CUDA out of memory")) is None


def test_experts_that_cannot_be_mapped_are_refused_before_they_are_read(model, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4096, 4096))
    with pytest.raises(StartError, match=r"the routed experts need .* `ulimit -v unlimited`"):
        find_servable_model(Settings(model=str(model)))
