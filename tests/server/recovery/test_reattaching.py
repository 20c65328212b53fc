"""A runner that outlives its sidecar, on the GPU's paths: graphs, overlapped steps and long prefills."""

import os
import signal
import threading
from dataclasses import replace
from unittest.mock import patch

import pytest

from kt_service.common.errors import ServiceError, SidecarLostError
from kt_service.common.records import Request, SamplingParams
from kt_service.sidecar.process import start_sidecar
from tests.support.loops import complete, load, unload
from tests.support.processes import memory_files
from tests.support.simulated_gpu import every_gpu, gpu_loop

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=True)
STREAMED_FROM = 100
LONG_PROMPT = list(b"The tide went out, and the boats lay on their sides. ") * 4


@pytest.fixture
def loop_and_sidecar(gpu, model, adapters, tmp_path, monkeypatch):
    def start(*arguments):
        sidecars.append(start_sidecar(*arguments))
        return sidecars[0]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sidecars = []
    options = {"kt_gpu_prefill_token_threshold": STREAMED_FROM, "chunked_prefill_size": 64, "cuda_graph_bs": [1, 2]}
    options |= {"disable_radix_cache": False, "skip_server_warmup": True}
    with patch("tests.support.loops.start_sidecar", start), gpu_loop(gpu, model, **options) as loop:
        for name in ("late", "first"):
            load(loop, name, adapters[name])
        unload(loop, "late")  # so that the next sidecar numbers the other one differently
        yield loop, sidecars[0]


def short(adapter, params=GREEDY):
    return Request(f"short {adapter}", [5, 6, 7], params, adapter)


def answers(loop):
    """One at a time, so that each is computed the same way every time."""
    requests = short(None), short("first"), Request("long", LONG_PROMPT, GREEDY)
    return [complete(loop, request)[0] for request in requests]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def step_to_the_loss(loop):
    """Returns the tokens that came before it."""
    tokens = []
    with pytest.raises(SidecarLostError):
        while not loop.idle:
            tokens += [token for update in loop.step() for token in update.token_ids]
    return tokens


@every_gpu
def test_a_sidecar_that_dies_inside_a_graph_is_replaced_under_the_same_graphs(loop_and_sidecar):
    loop, sidecar = loop_and_sidecar
    expected, graphs, arena = answers(loop), loop.runner.graphs, loop.experts.arena.address
    assert expected[0].logprobs != expected[1].logprobs
    mailboxes = memory_files(os.getpid(), "kt-mailbox")

    for _ in range(2):
        assert loop.flush_cache()
        loop.add(short("first"))
        tokens = [token for _ in range(3) for update in loop.step() for token in update.token_ids]
        replays = graphs.replays
        os.kill(sidecar.pid, signal.SIGSTOP)  # the next replay waits in its first layer, and is there at the death
        threading.Timer(0.3, os.kill, (sidecar.pid, signal.SIGKILL)).start()
        tokens += step_to_the_loss(loop)
        assert graphs.replays > replays and tokens == expected[1].token_ids[: len(tokens)]

        assert sidecar.restart()
        loop.reattach(sidecar.address)
        assert loop.idle and not loop.leaks()
        replays = graphs.replays
        assert_same(answers(loop), expected)
        assert graphs.replays > replays and loop.experts.stats()["adapted_rows"] > 0
        assert (loop.experts.arena.address, memory_files(os.getpid(), "kt-mailbox")) == (arena, mailboxes)


@pytest.mark.parametrize("gpu", ["simulated"])
def test_what_was_computed_without_the_sidecar_is_not_cached(loop_and_sidecar):
    loop, sidecar = loop_and_sidecar
    kept, spoilt = Request("kept", LONG_PROMPT[:40], GREEDY), Request("spoilt", LONG_PROMPT[1:41], GREEDY)
    expected = complete(loop, spoilt)
    for beside_a_long_prefill in (False, True):
        assert loop.flush_cache()
        complete(loop, kept)
        if beside_a_long_prefill:
            loop.add(short("first", replace(GREEDY, max_tokens=100)))
            loop.step(), loop.step()
            loop.add(Request("long", LONG_PROMPT[2:], GREEDY))
            loop.step(), loop.step()
        loop.add(spoilt)
        os.kill(sidecar.pid, signal.SIGKILL)
        sidecar.wait_failure()
        step_to_the_loss(loop)

        sidecar.restart()
        loop.reattach(sidecar.address)
        assert_same(again := complete(loop, spoilt), expected)
        assert (again[0].cached_tokens, complete(loop, kept)[0].cached_tokens) == (0, 32)


@pytest.mark.parametrize("gpu", ["simulated"])
def test_a_sidecar_with_another_arena_is_refused(loop_and_sidecar, model):
    loop, sidecar = loop_and_sidecar
    sidecar.close()
    with start_sidecar(sidecar._settings, model) as other, pytest.raises(ServiceError, match="loaded the experts anew"):
        loop.reattach(other.address)
