"""`kt-experts` keeps the experts through a crash of its engine, and its clients go on."""

import os
import shutil
import signal

import pytest

from kt_service import LLM, ServiceError, StartError
from kt_service.common.processes.restart_policy import MAX_RESTARTS
from kt_service.sidecar.running import RunningSidecar
from tests.server.recovery.rig import PROMPTS, request, scored_tokens
from tests.server.recovery.test_reattaching import GREEDY
from tests.server.serving import ENDLESS, Server
from tests.sidecar.running import PAUSED_BEFORE_LOADING, Experts
from tests.support.checkpoints import write_random_checkpoint
from tests.support.processes import memory_files, wait_until


def await_starts(experts, count):
    wait_until(lambda: experts.output.count("Serving the experts") == count)


@pytest.mark.long
def test_it_restarts_without_the_models_files_until_that_is_of_no_use(model, adapters, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    options = {"device": "cpu", "context_length": 64, "lora_paths": {"first": adapters["first"]}}
    with Experts(copy) as experts, LLM(model, experts=experts.ready().address, **options) as llm:
        expected, arena = llm.generate("a", GREEDY, lora_path=[None, "first"]), memory_files(experts.pid, "kt-arena")
        shutil.rmtree(copy)
        for deaths in range(1, MAX_RESTARTS + 1):
            os.kill(experts.pid, signal.SIGKILL)
            await_starts(experts, deaths + 1)
            assert llm.generate("a", GREEDY, lora_path=[None, "first"]) == expected
            assert memory_files(experts.pid, "kt-arena") == arena
        os.kill(experts.pid, signal.SIGKILL)
        assert experts.process.wait() == 1
        assert "giving up after 4 failures in a row; the last: the sidecar was killed" in experts.output
        assert not os.path.exists(experts.address)
        with pytest.raises(ServiceError, match="has ended; start kt-experts again"):
            llm.generate("a", GREEDY)


def test_a_load_that_is_cut_short_starts_again_on_a_new_arena(model):
    with Experts(model, launcher=("-c", PAUSED_BEFORE_LOADING)) as experts:
        first = memory_files(experts.once_it_says("paused").pid, "kt-arena")
        os.kill(experts.pid, signal.SIGKILL)
        wait_until(lambda: experts.output.count("paused") == 2)
        os.kill(experts.pid, signal.SIGUSR1)
        held = memory_files(experts.ready().process.pid, "kt-arena")
        assert len(held) == 1 and held != first


@pytest.mark.long
def test_a_server_outlives_the_engine_its_runner_and_a_step_over_the_watchdogs_limit(model):
    def answer():
        return scored_tokens(server.ready().post("/generate", request(PROMPTS["short"], 8, None)).json())

    def error_after(number, name):
        events = server.events("/generate", ENDLESS)
        next(events)
        os.kill(server.http.get("/server_info").json()["pids"][name], number)
        *_, error, _ = events
        return error["error"]["message"]

    flags = "--device", "cpu", "--watchdog-timeout", 3
    with Experts(model) as experts, Server(model, "--experts", experts.ready().address, *flags) as server:
        expected, runner = answer(), server.pids["runner"]
        assert "has ended" in error_after(signal.SIGKILL, "sidecar")
        assert (answer(), server.pids["runner"]) == (expected, runner)
        sidecar = experts.pid
        assert "the limit of --watchdog-timeout" in error_after(signal.SIGSTOP, "runner")
        assert (answer(), experts.pid) == (expected, sidecar)
        assert server.pids["runner"] != runner and "Traceback" not in server.output


def test_another_model_at_the_address_is_no_successor(model, tmp_path):
    tuned = write_random_checkpoint(tmp_path, "qwen3_moe", seed=1)
    with Experts(model) as first, RunningSidecar(first.ready().address) as sidecar:
        assert not sidecar.restart()
        first.kill()
        with Experts(tuned, address=first.address) as second, pytest.raises(StartError, match="its weights differ"):
            second.ready()
            sidecar.restart()
