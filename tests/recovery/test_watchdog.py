"""A kernel that hangs ends its runner, and a step that is only slow never does."""

import asyncio
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from kt_service.config import ServerSettings, Settings
from kt_service.errors import ServiceError
from kt_service.kernels.plain import PlainKernels
from kt_service.offload.link import CpuLink
from kt_service.offload.queue import Queue
from kt_service.ranks import Group
from kt_service.records import Request, SamplingParams
from kt_service.runner import Runner, start
from kt_service.runner.progress import Progress
from kt_service.server import runner_process, watchdog
from tests.checkpoints import write_random_checkpoint
from tests.loops import complete, running_loop
from tests.processes import wait_until
from tests.recovery.rig import PROMPTS, request, scored_tokens
from tests.server.serving import Server
from tests.simulated_gpu import LateMark, gpu_loop, simulated_gpu

LAUNCHER = """if True:
    from kt_service.cli.serve import main
    from kt_service.server import runner_link, runner_process
    runner_link.HEALTH_SECONDS = 1
    runner_process._serve.__module__, runner_process._serve.__name__ = "tests.recovery.test_watchdog", "serve"
    main()
"""
SPIN_SECONDS = 30  # far over the watchdog's limit, and yet it frees the GPU whatever becomes of the test
TWO_TOKENS = SamplingParams(max_tokens=2, ignore_eos=True)


class HeldQueue(Queue):
    """The test says how far the device has come."""

    reached = marks = 0

    def mark(self):
        self.marks += 1
        return SimpleNamespace(query=lambda number=self.marks: self.reached >= number)


@contextmanager
def as_asked_during_a_kernel(progress):
    """Gives a function that asks from another thread, while this one is inside the CPU's attention."""

    def ask():
        answers = []

        def look():
            answers.append(pool.submit(progress.has_progressed).result())
            raise InterruptedError

        class Operand:
            def __getattr__(self, name):
                look()

        with pytest.raises(InterruptedError):
            PlainKernels(torch.device("cpu")).attention(*[Operand()] * 4)
        return answers[0]

    with ThreadPoolExecutor(1) as pool:
        yield ask


def test_each_layer_that_the_device_ends_counts_once():
    queue = HeldQueue(torch.device("cpu"))
    progress = Progress(queue, Group())
    for _ in range(3):
        progress.note_layer()
    seen = []
    for queue.reached in (1, 2, 2, 4, 4):
        seen.append(progress.has_progressed())
    assert seen == [False, True, False, True, False]


def test_a_kernel_on_the_host_counts_for_as_long_as_the_device_keeps_up():
    queue = HeldQueue(torch.device("cpu"))
    with as_asked_during_a_kernel(Progress(queue, Group())) as ask:
        queue.reached = 50
        assert [ask() for _ in range(100)] == [True] * 50 + [False] * 50


@pytest.mark.parametrize("streams", [False, True])
def test_prefills_note_their_layers_and_decode_steps_do_not(model, streams):
    options = {"kt_gpu_prefill_token_threshold": 100, "chunked_prefill_size": 64} if streams else {}
    with gpu_loop("simulated", model, disable_cuda_graph=True, **options) as loop:
        with patch.object(loop.runner.progress, "note_layer") as noted:
            complete(loop, Request("a", PROMPTS["long"][:128], SamplingParams(max_tokens=5, ignore_eos=True)))
        assert noted.call_count == len(loop.runner.model.layers) * (2 if streams else 1)


def test_the_mailbox_shows_our_layers_and_not_those_of_others(model):
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        running_loop(model) as loop,
        closing(
            CpuLink(
                loop.experts._address,
                4,
            )
        ) as idle,
    ):
        probes = [watchdog.Probe(ours, link.mailbox_fd) for link in (loop.experts, idle)]
        [probe.has_progressed() for probe in probes]
        complete(loop, Request("a", [1, 2], TWO_TOKENS))
        assert [probe.has_progressed() for probe in probes * 2] == [True, False, False, False]

        def words():
            return watchdog.MAILBOX_WORDS.unpack(os.pread(idle.mailbox_fd, watchdog.MAILBOX_WORDS.size, 0))

        request_before, reply, heartbeat = words()
        assert request_before == reply and heartbeat > 0
        # A request that has rung no doorbell stands for one that takes long.
        with patch.object(watchdog.os, "pread") as read:
            seen = []
            for beat in (1, 2, 3, 3):
                read.return_value = watchdog.MAILBOX_WORDS.pack(reply + 1, reply, beat)
                seen.append(probes[1].has_progressed())
        assert seen == [True, True, True, False]


@pytest.mark.parametrize(("patience", "looks"), [(1, 1005), (0, None)])
def test_only_looks_without_progress_in_a_row_count(patience, looks, monkeypatch):
    async def at_once(*_):
        pass

    def has_progressed():
        asked.append(None)
        if len(asked) > 2000:
            raise InterruptedError
        return len(asked) % 4 == 1 and len(asked) < 1002

    asked, link = [], SimpleNamespace(stalled_seconds=0, silence=1e6, until_busy=at_once)
    monkeypatch.setattr(watchdog.asyncio, "sleep", at_once)
    with pytest.raises(ServiceError if looks else InterruptedError):
        asyncio.run(watchdog.watch(link, SimpleNamespace(has_progressed=has_progressed), patience))
    assert len(asked) == (looks or 2001) and ServerSettings().watchdog_timeout > 0


def serve(on_ready, **arguments):
    with _with_faults(0, arguments["settings"]), patch.object(start, "follow", follow):
        runner_process._serve(on_ready, **arguments)


def follow(on_ready, follow=start.follow, **arguments):
    with _with_faults(1, arguments["settings"]):
        follow(on_ready, **arguments)


@contextmanager
def _with_faults(rank, settings):
    """The next step meets the fault that the test has written to the rank's file."""
    order, compute = Path(os.environ["KT_TEST_FAULTS"], str(rank)), Runner._compute

    def compute_after_fault(runner, *arguments):
        if order.exists():
            fault = order.read_text()
            order.unlink()
            FAULTS[fault]()
        return compute(runner, *arguments)

    with ExitStack() as stack:
        if settings["device"] == "cpu" and settings["gpu_kernels"] == "triton":
            stack.enter_context(simulated_gpu())
        stack.enter_context(patch.object(Runner, "_compute", compute_after_fault))
        yield


def _spin(*_):
    while True:
        pass


def _hang_simulated():
    LateMark.query, LateMark.synchronize = lambda mark: False, _spin


def _hang_cuda():
    torch.cuda._sleep(SPIN_SECONDS * 2 * 10**9)  # in cycles


def _slow_cuda():
    """Each layer takes most of a second, and the step several times the limit."""
    note = Progress.note_layer

    def slowly(progress):
        torch.cuda._sleep(15 * 10**8)
        note(progress)

    Progress.note_layer = slowly


def _slow_kernel():
    class Operand:
        def __getattr__(self, name):
            end = time.monotonic() + 3 * LIMIT
            while time.monotonic() < end:
                pass
            raise InterruptedError

    with suppress(InterruptedError):
        PlainKernels(torch.device("cpu")).attention(*[Operand()] * 4)


FAULTS = {fault.__name__[1:]: fault for fault in (_spin, _hang_simulated, _hang_cuda, _slow_cuda, _slow_kernel)}
LIMIT = 4
SIMULATED = {"device": "cpu", "gpu_kernels": "triton", "kt_num_gpu_experts": 0, "gpu_pull_share": 0}
CUDA = {"device": "cuda", "gpu_memory": 8, "max_loras_per_batch": 0}


@pytest.mark.parametrize(
    ("options", "rank", "slowness", "hang"),
    [
        pytest.param(SIMULATED, 0, None, "hang_simulated", id="simulated"),
        pytest.param({"device": "cpu"}, 0, "slow_kernel", "spin", id="cpu", marks=pytest.mark.long),
        pytest.param({"device": "cpu", "tp_size": 2}, 1, "slow_kernel", "spin", id="follower", marks=pytest.mark.long),
        pytest.param(CUDA | {"kt_num_gpu_experts": 0}, 0, "slow_kernel", "hang_cuda", id="cuda", marks=pytest.mark.gpu),
        pytest.param(
            CUDA | {"kt_gpu_experts_ratio": 1}, 0, "slow_cuda", "hang_cuda", id="resident", marks=pytest.mark.gpu
        ),
        pytest.param(CUDA | {"tp_size": 2}, 1, None, "hang_cuda", id="cuda follower", marks=pytest.mark.gpu),
    ],
)
def test_a_hang_shows_in_health_and_ends_in_a_restart(tmp_path, options, rank, slowness, hang):
    def answer():
        return scored_tokens(server.ready().post("/generate", request(PROMPTS["short"], 4, None)).json())

    def suffer(fault):
        (tmp_path / "order").write_text(fault)
        (tmp_path / "order").rename(tmp_path / str(rank))

    layers = {"num_hidden_layers": 16} if slowness == "slow_cuda" else {}
    model = write_random_checkpoint(tmp_path / "model", "qwen3_moe", num_attention_heads=4, **layers)
    options = options | {"max_running_requests": 2, "max_total_tokens": 512, "kt_gpu_prefill_token_threshold": 0}
    flags = *Settings(model="", **options).as_flags()[:-2], "--watchdog-timeout", LIMIT
    environment = {"KT_TEST_FAULTS": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    with Server(model, *flags, launcher=("-c", LAUNCHER), environment=environment) as server:
        expected, before = answer(), server.pids
        if slowness:
            suffer(slowness)
            assert answer() == expected and not (tmp_path / str(rank)).exists()

        with ThreadPoolExecutor(1) as pool:
            suffer(hang)
            # With one token to compute, a GPU hangs in a graph's step.
            hung = pool.submit(server.post, "/generate", request([1], 4, None))
            wait_until(lambda: "no progress" in server.http.get("/health").text)
            assert hung.result().status_code == 503 and "the limit of --watchdog-timeout" in hung.result().text
        assert [token for token, _ in map(reversed, answer())] == [token for token, _ in map(reversed, expected)]
        assert server.pids["runner"] != before["runner"] and server.pids["sidecar"] == before["sidecar"]
        assert server.output.count("restarting") == 1 and "Traceback" not in server.output
