"""A group's life through `LLM` and `kt-serve`: what the leader repeats to the followers, and how it ends."""

import os
import signal
from contextlib import closing
from itertools import combinations

import psutil
import pytest

from kt_service import LLM, SamplingParams
from kt_service.common.errors import RequestError, ServiceError, StartError
from kt_service.common.records import Request
from kt_service.runner.worker import start
from tests.runner.core import test_prefix_cache
from tests.runner.distributed.groups import follow_without_memory
from tests.runner.distributed.models import DIVISIBLE, without_close_choices, write_qwen3
from tests.runner.worker.test_embeds import assert_as_transformers
from tests.server.serving import ENDLESS, Server
from tests.support.adapters import write_random_adapter
from tests.support.loops import complete, load, running_loop, unload
from tests.support.processes import children_by_name, is_gone, wait_until

FOLLOWER = "process of rank 1"
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_qwen3(tmp_path_factory.mktemp("model"), num_experts_per_tok=7, max_position_embeddings=200_000)


@pytest.fixture(scope="class")
def loop(folder):
    options = {"chunked_prefill_size": 7, "max_total_tokens": 112, "max_loras_per_batch": 1}
    with running_loop(folder, tp_size=2, **options) as loop:
        yield loop


def follower_of(pid):
    return psutil.Process(children_by_name(pid)[FOLLOWER])


def mapped_adapters(process):
    return sum("kt-adapter" in part.path for part in process.memory_maps(grouped=False))


@pytest.mark.long
class TestTwoRanks:
    def test_given_embeddings_in_chunks_and_after_pre_emption(self, loop, folder):
        assert_as_transformers(loop, folder, (30, 1, 15))
        assert loop.stats().preemptions

    def test_adapters_take_turns_in_a_slot_and_leave_nothing(self, loop, folder, tmp_path):
        follower, names = follower_of(os.getpid()), ["a", "b", None]
        files = follower.num_fds()
        for seed, name in enumerate(names[:2]):
            load(loop, name, write_random_adapter(tmp_path / name, folder, seed=seed, targets="proj|experts" * seed))
        with pytest.raises(RequestError, match="rank 70"):
            load(loop, "c", write_random_adapter(tmp_path / "c", folder, rank=70, targets="q_proj"))
        requests = [Request(str(name), [5, 6, 7], GREEDY, name) for name in names]
        alone = [complete(loop, request)[0].logprobs for request in requests]
        assert all(one != pytest.approx(other, abs=0.1) for one, other in combinations(alone, 2))
        assert mapped_adapters(follower)
        for whole, expected in zip(complete(loop, *requests), alone, strict=True):
            assert whole.logprobs == pytest.approx(expected, abs=0.02)
        unload(loop, "a"), unload(loop, "b")
        assert (mapped_adapters(follower), follower.num_fds()) == (0, files)

    def test_the_group_is_one_client_and_listens_only_on_loopback(self, loop):
        follower = follower_of(os.getpid())
        assert loop.experts.stats()["clients"] == 1
        assert {connection.laddr.ip for connection in follower.net_connections()} == {"127.0.0.1"}
        assert not any(connection.laddr for connection in follower.net_connections("unix"))


@pytest.mark.long
def test_recurrent_states_are_saved_and_restored_on_every_rank(tmp_path, monkeypatch):
    folder = without_close_choices(DIVISIBLE["qwen3_5"](tmp_path)).release
    with running_loop(folder, tp_size=2, **test_prefix_cache.OPTIONS) as loop:
        test_prefix_cache.check_conversation(loop, folder, monkeypatch)


def test_a_size_is_refused_and_no_process_is_left(folder):
    with pytest.raises(StartError, match=r"--tp-size 3 cannot work: .* use one of 1, 2, 4$"):
        LLM(folder, device="cpu", tp_size=3)
    assert not children_by_name(os.getpid())


@pytest.mark.long
def test_a_follower_that_cannot_start_gives_its_reason(folder, monkeypatch):
    monkeypatch.setattr(start, "follow", follow_without_memory)
    with pytest.raises(StartError, match="the non-expert weights do not fit"):
        LLM(folder, device="cpu", tp_size=2)
    assert not children_by_name(os.getpid())


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "was killed"), pytest.param(signal.SIGSTOP, "stopped answering", marks=pytest.mark.long)],
)
def test_a_lost_follower_fails_the_call_and_every_later_one(folder, number, cause):
    sockets = psutil.Process().net_connections("tcp")
    with closing(LLM(folder, device="cpu", tp_size=2, max_total_tokens=4096)) as llm:
        assert len(llm.chat(HELLO, GREEDY).token_ids) == 6
        follower = follower_of(os.getpid())
        stream = llm.stream("text", SamplingParams(max_tokens=None, ignore_eos=True))
        next(stream)
        follower.send_signal(number)
        for call in (lambda: list(stream), lambda: llm.generate("text")):
            with pytest.raises(ServiceError, match=f"the {FOLLOWER} {cause}"):
                call()
    assert is_gone(follower.pid) and not children_by_name(os.getpid())
    assert set(psutil.Process().net_connections("tcp")) <= set(sockets)


@pytest.mark.long
def test_a_server_restarts_its_ranks_and_stops_with_them(folder):
    def chat():
        reply = server.openai.chat.completions.create(model="default", messages=HELLO, max_tokens=6, temperature=0)
        return reply.choices[0].message.content

    def await_successor(follower):
        wait_until(lambda: is_gone(follower.pid) and is_gone(runner))
        assert server.ready() and chat() == answer

    with Server(folder, "--tp", 2, "--device", "cpu", "--context-length", 200_000) as server:
        server.ready()
        answer = chat()
        assert "2 ranks over gloo" in server.output
        follower = follower_of(runner := server.pids["runner"])
        follower.kill()  # while all is idle
        await_successor(follower)
        assert f"the {FOLLOWER} was killed" in server.output

        follower = follower_of(runner := server.pids["runner"])
        with server.send("/generate", ENDLESS):
            server.wait_for(running=1)
            os.kill(runner, signal.SIGKILL)
            await_successor(follower)

        pids = [*server.pids.values(), follower_of(server.pids["runner"]).pid]
        server.process.terminate()
        assert server.process.wait() == 0
        wait_until(lambda: all(map(is_gone, pids)))
