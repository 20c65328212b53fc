"""The runner's side of the socket, over a real core, with the test in the place of the front end."""

import pytest
import zmq

from kt_service.common.records import Request, SamplingParams
from kt_service.runner import wire
from kt_service.runner.distributed.group import Group
from kt_service.runner.service import CoreService
from tests.support.checkpoints import write_random_checkpoint
from tests.support.loops import running_loop

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


class Finished(Exception):
    pass


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    folder = write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", max_position_embeddings=1024)
    with running_loop(folder, max_running_requests=1, chunked_prefill_size=16, context_length=1024) as core:
        yield core


@pytest.mark.parametrize("prompt_length", [1, 900], ids=["decode", "prefill"])
def test_an_abort_during_a_step_gives_the_next_step_to_the_queue(core, prompt_length, monkeypatch):
    answered = []

    def step(real_step=core.step):
        if len(answered) == 3:
            front.send(wire.pack(wire.ABORT, ["running", "queued"]))
        answered.append([output.id for output in real_step()])
        if len(answered) == 5:
            raise Finished
        return []

    monkeypatch.setattr(core, "step", step)
    requests = [Request("running", [1] * prompt_length, ENDLESS), Request("queued", [2], ENDLESS)]
    requests.append(Request("next", [3], SamplingParams(max_tokens=1)))
    with zmq.Context() as context, context.socket(zmq.PAIR) as front, context.socket(zmq.PAIR) as back:
        back.bind("inproc://runner")
        front.connect("inproc://runner")
        front.send(wire.pack(wire.ADD, [0, wire.pack_requests(requests)]))
        with pytest.raises(Finished):
            CoreService(core, Group(), back).run()
    assert answered == [["running"] if prompt_length == 1 else []] * 4 + [["next"]]
    assert (core.idle, core.leaks()) == (True, [])
