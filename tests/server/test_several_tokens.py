"""Every API's answer when a step gives several tokens, against its answer when each gives one."""

import asyncio
import json
from itertools import cycle
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kt_service.common.records import EngineOutput
from kt_service.runner import wire
from kt_service.server import metrics as metrics_module
from kt_service.server.api.openai.chat import ChatCall
from kt_service.server.api.openai.completions import TextCall
from kt_service.server.api.sglang.generate import GenerateCall
from kt_service.server.metrics import Metrics
from kt_service.server.request_group import RequestGroup
from tests.server.scripted import Scripted, joined
from tests.text.families import FAMILIES, tool, write_family

CALL = "<tool_call>\n<function=write>\n<parameter=text>\n1 中\n</parameter>\n</function>\n</tool_call>"
REPLY = f"Hm 🦊 wi\n</think>\n\nI will, é.\n\n{CALL}"
TOOLS = [tool("write", properties={"text": {"type": "string"}})]
STRIDES = [(2,), (1, 17), (3, 1, 5), (1000,)]
ENDINGS = [{}, {"stop": "will"}, {"stop": ["é.", "never"], "no_stop_trim": True}, {"stop_regex": r"l+,\s"}]

each_ending = pytest.mark.parametrize("ending", ENDINGS, ids=str)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    served = Scripted(write_family(tmp_path_factory.mktemp("several") / "model", FAMILIES["qwen3.5"]))
    yield served.model
    served.close()


def pieces_of(call, strides, metrics=None):
    """The call's one request gets `REPLY` through the wire. As in a server, nothing is read after a stop string."""
    [request], tokenizer = call.requests, call.model.admission.tokenizer
    group = RequestGroup([request], ["id"], tokenizer, streamed=True, arrived=0)
    [state], left = group.states, [*tokenizer.encode(REPLY, add_special_tokens=False), tokenizer.eos_id]
    for stride in cycle(strides):
        ids, left = left[:stride], left[stride:]
        output = EngineOutput(request.id, ids, finish_reason=None if left else "stop")
        if request.params.logprobs:
            output.logprobs = [-token / 128 for token in ids]
            output.alternatives = [[(token, -token / 128), (token // 2, -9.0)] for token in ids]
        [frame] = wire.pack_outputs([output])
        piece = state.add(EngineOutput(**wire.unpack(frame)[1][0]))
        if metrics:
            metrics.count_piece(state, piece)
        yield asyncio.run(group.take())[0][0][0]
        if piece.finish_reason:
            return


def events_of(call, strides):
    return [*(event for piece in pieces_of(call, strides) for event in call.events(0, piece)), *call.last_events()]


@each_ending
@pytest.mark.parametrize(
    "api, body",
    [
        (
            ChatCall,
            {"messages": [{"role": "user", "content": "?"}], "tools": TOOLS, "logprobs": True, "top_logprobs": 2},
        ),
        (TextCall, {"prompt": "ab", "logprobs": 2, "max_tokens": 500}),
    ],
    ids=["chat", "text"],
)
def test_the_openai_routes(model, api, body, ending):
    def answer(strides):
        call = api(body | ending | {"stream": True, "stream_options": {"include_usage": True}}, model)
        whole = joined(SimpleNamespace(to_dict=event.copy) for event in events_of(call, strides))
        [choice] = whole["choices"]
        for made in choice.get("message", {}).get("tool_calls", ()):
            del made["id"]
        return choice, whole["usage"]

    choice, usage = expected = answer((1,))
    assert choice["finish_reason"] == ("tool_calls" if api is ChatCall and not ending else "stop")
    assert (usage["completion_tokens"] < REPLY.encode().index(b"<tool_call>")) == bool(ending)
    for strides in STRIDES:
        assert answer(strides) == expected


def sglang_body(ending):
    sampling = {"max_new_tokens": 500, "stream_interval": 3} | ending
    scores = {"return_logprob": True, "top_logprobs_num": 1, "token_ids_logprob": [7], "logprob_start_len": -1}
    return {"input_ids": [97], "rid": "id", "stream": True, "sampling_params": sampling} | scores


@each_ending
def test_generate_gives_the_same_event_wherever_it_gives_one(model, ending):
    def answers(strides):
        events = list(map(json.loads, events_of(GenerateCall(sglang_body(ending), model), strides)))
        del events[-1]["meta_info"]["e2e_latency"]
        return events

    *_, expected = answers((1,))
    assert len(expected["meta_info"]["output_top_logprobs"]) == expected["meta_info"]["completion_tokens"]
    for strides in STRIDES:
        *early, last = answers(strides)
        assert last == expected
        assert all(last["text"].startswith(event["text"]) for event in early)


@each_ending
def test_grpc(model, ending):
    proto = pytest.importorskip("smg_grpc_proto.generated.sglang_scheduler_pb2")
    from kt_service.server.api.grpc.generate import GrpcCall

    def answer(strides):
        call = GrpcCall(sglang_body(ending), model)
        messages = [message for piece in pieces_of(call, strides) for message in call.messages("id", {0: [piece]})]
        *chunks, last = map(proto.GenerateResponse.FromString, messages)
        streamed = proto.GenerateStreamChunk()
        for response in chunks:
            streamed.MergeFrom(response.chunk)
        assert (streamed.token_ids, streamed.output_logprobs) == (
            last.complete.output_ids,
            last.complete.output_logprobs,
        )
        return streamed, last

    expected = answer((1,))
    for strides in STRIDES:
        assert answer(strides) == expected


@pytest.mark.parametrize("strides", [(1,), *STRIDES], ids=str)
def test_the_metrics_count_tokens_and_not_steps(model, strides, monkeypatch):
    clock = SimpleNamespace(now=1, monotonic=lambda: clock.now)
    monkeypatch.setattr(metrics_module, "time", clock)
    metrics, tokens = Metrics(), 0
    for piece in pieces_of(TextCall({"prompt": "a", "max_tokens": 500, "stop": "will"}, model), strides, metrics):
        clock.now, tokens = clock.now + 1, tokens + len(piece.token_ids)
    families = text_string_to_metric_families(metrics.text().decode())
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert tokens == len(model.admission.tokenizer.encode(REPLY[: REPLY.index(", é")], add_special_tokens=False))
    assert samples["kt_generated_tokens_total"] == 1 + samples["kt_time_per_output_token_seconds_count"] == tokens
    assert samples["kt_time_per_output_token_seconds_sum"] == pytest.approx(clock.now - 2)
