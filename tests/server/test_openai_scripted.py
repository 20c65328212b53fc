"""The shapes of both routes, with answers that a tiny model would never give."""

import json
from functools import partial

import openai
import pytest

from tests.server.scripted import Scripted, both_ways
from tests.text.families import FAMILIES, tool, write_family

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

ASK = {"model": "base", "messages": [{"role": "user", "content": "?"}]}
TOOLS = [tool("write", properties={"text": {"type": "string"}, "count": {"type": "integer"}}), tool("stop")]
CALL = "<tool_call>\n<function=write>\n<parameter=text>\n1 中\n</parameter>\n<parameter=count>\n1\n</parameter>\n"
END = "</function>\n</tool_call>"
REPLY = f"Hm 🦊\n</think>\n\nI will.\n\n{CALL}{END}\n<tool_call>\n<function=stop>\n{END}"
SWITCHES = "{{ [enable_thinking, thinking, reasoning_effort, mood] | map('default', '-') | join(' ') }};"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("scripted") / "model", FAMILIES["qwen3.5"], preface=SWITCHES)
    served = Scripted(folder, defaults={"temperature": 0.6, "top_k": 20})
    yield served
    served.close()


@pytest.fixture
def chat(served):
    served.script, served.stride = REPLY, 1
    return partial(served.openai.chat.completions.create, **ASK)


def test_reasoning_content_and_calls(served, chat):
    [choice] = chat(tools=TOOLS).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm 🦊", "I will.")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert calls == [("write", {"text": "1 中", "count": 1}), ("stop", {})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert choice.finish_reason == "tool_calls"

    with served.openai.chat.completions.stream(tools=TOOLS, **ASK) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == calls


def test_a_stream_joins_to_the_plain_response_wherever_it_is_cut(served, chat):
    for most in range(0, len(served.tokenizer.encode(REPLY, add_special_tokens=False)), 5):
        served.stride = 1 + most % 7
        assert both_ways(chat, tools=TOOLS, max_tokens=most).choices[0].finish_reason == "length"


@pytest.mark.parametrize("stop", ["I w", "l.\n\n<t", "中\n</p", "never"])
def test_a_stream_joins_with_stops_scores_and_several_choices(served, chat, stop):
    served.stride = 3
    plain = both_ways(chat, tools=TOOLS, stop=stop, n=2, logprobs=True, top_logprobs=2)
    assert [choice.finish_reason for choice in plain.choices] == ["tool_calls" if stop == "never" else "stop"] * 2
    assert plain.usage.completion_tokens == 2 * len(plain.choices[1].logprobs.content)
    assert plain.usage.prompt_tokens == len(served.requests[0].prompt_ids)
    assert plain.usage.prompt_tokens_details.cached_tokens == 2


@pytest.mark.parametrize("stops", [{"stop": ["🦊", "\n", "think"]}, {"stop_regex": r"\n|Hm"}], ids=str)
@pytest.mark.parametrize("separate", [True, False])
def test_stops_apply_to_the_answer_and_not_to_the_reasoning(served, chat, stops, separate):
    served.script = "Hm 🦊\nso\n</think>\n\nOne.\nTwo."
    [choice] = both_ways(chat, extra_body=stops | {"separate_reasoning": separate}).choices
    assert (choice.finish_reason, choice.matched_stop) == ("stop", "\n")
    assert choice.message.content == ("One." if separate else "<think>\nHm 🦊\nso\n</think>\n\nOne.")
    assert served.openai.completions.create(model="base", prompt="a", stop="\n").choices[0].text == "Hm 🦊"


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("granite", '<|user|><|tool_call|>[{"name": "stop", "arguments": {}}]'),
        ("gpt-oss", "<|channel|>commentary to=functions.stop <|constrain|>json<|message|>{}"),
    ],
)
def test_special_tokens_reach_the_parser_and_no_further(tmp_path, name, script):
    served = Scripted(write_family(tmp_path / "model", FAMILIES[name]))
    served.script = script
    [choice] = both_ways(served.openai.chat.completions.create, tools=TOOLS, **ASK).choices
    served.close()
    assert (choice.message.content, choice.message.tool_calls[0].function.name) == (None, "stop")


def test_with_no_call_allowed_the_prompt_stays_and_the_call_is_barred(served, chat):
    chat(tools=TOOLS)
    prompt = served.prompt
    assert chat(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    assert served.prompt == prompt
    assert "<tool_call>" in served.requests[0].grammar


def test_scores_give_the_bytes_of_parts_of_characters(served, chat):
    served.script = "é"
    first, second, _ = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert (first.token, bytes(first.bytes + second.bytes).decode(), first.logprob) == ("\\xc3", "é", -1.95)
    assert [(top.bytes, top.logprob) for top in first.top_logprobs] == [([0xC3], -1.95), ([200], -9999)]

    scores = both_ways(served.openai.completions.create, model="base", prompt="ab", logprobs=2).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (["bytes:\\xc3", "bytes:\\xa9", "<|eos|>"], [2, 2, 3])
    assert scores.top_logprobs[0] == {"bytes:\\xc3": -1.95, "bytes:\\xc8": -9999}


def test_running_usage_comes_with_every_token(served):
    served.script = "中"
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    chunks = served.openai.completions.create(model="base", prompt="ab", **options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("fields", "seen"),
    [
        ({}, "- - - -"),
        ({"chat_template_kwargs": [], "tool_choice": "", "tools": {}}, "- - - -"),
        ({"reasoning_effort": "high"}, "True True high -"),
        ({"reasoning": {"effort": "none"}}, "False False none -"),
        ({"thinking": {"type": "disabled"}}, "False False - -"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": False, "mood": 1}}, "False False low 1"),
    ],
)
def test_the_template_gets_every_spelling_of_the_switches(served, chat, fields, seen):
    chat(max_tokens=1, extra_body=fields)
    assert served.prompt.partition(";")[0] == seen


def test_the_last_message_can_be_continued(served, chat):
    served.script = " world"
    messages = [*ASK["messages"], {"role": "assistant", "content": [{"type": "text", "text": "Hello"}]}]
    assert chat(messages=messages, extra_body={"continue_final_message": True}).choices[0].message.content == " world"
    assert served.prompt.endswith("<|assistant|>Hello")


def test_the_request_wins_over_the_models_defaults(served, chat):
    chat(temperature=0, presence_penalty=1, logit_bias={"7": -5}, extra_body={"min_p": 0.1, "no_stop_trim": True})
    params = served.requests[0].params
    assert (params.temperature, params.top_k, params.presence_penalty, params.min_p) == (0, 20, 1, 0.1)
    assert (params.logit_bias, params.keep_stop) == ({7: -5}, True)


@pytest.mark.parametrize("fields", [{"model": "tuned"}, {"model": "base:tuned"}, {"lora_path": "tuned"}])
def test_an_adapter_is_chosen_and_named(served, chat, fields):
    assert chat(n=2, extra_body=fields).model == "tuned"
    assert [request.adapter for request in served.requests] == ["tuned"] * 2


def test_what_real_clients_add_is_taken(chat, capsys):
    neutral = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "stop": None, "best_of": 1}
    hints = {"user": "me", "store": True, "prompt_cache_key": "k", "modalities": ["text"], "rid": "mine"}
    hints |= {"reasoning_format": "auto", "models": ["other"]}
    assert chat(extra_body=neutral | hints | {"provider\n": {"sort": "price"}}).id == "mine"
    assert capsys.readouterr().err == "warning: a request has the unknown field 'provider\\n', which is ignored\n"


def test_an_overflow_is_told_in_the_words_that_agents_look_for(chat):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(messages=[{"role": "user", "content": "a" * 9000}])
    assert "this model's maximum context length is 9000 tokens" in caught.value.body["message"]


def test_only_the_part_of_a_schema_that_does_not_compile_is_given_up(served, chat):
    properties = {"a": {"type": "string", "pattern": r"\by"}, "b": {"type": "integer", "maximum": 54321}}
    chat(tools=[tool("f", properties=properties), *TOOLS], max_tokens=1)
    assert "54321" in served.requests[0].grammar
    assert r"\by" not in served.requests[0].grammar


VAST = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"n": 129}, "n"),
        ({"best_of": 3}, "best_of"),
        ({"temprature": 1}, "temprature"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"max_completion_tokens": -3}, "max_completion_tokens"),
        ({"reasoning_effort": ["high"]}, "reasoning_effort"),
        ({"chat_template_kwargs": [1]}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"model": "untuned"}, "model"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
        ({"regex": "(", "tools": TOOLS}, "regex"),
        ({"tools": [tool("f", strict=True, properties={"a": {"type": "str"}})]}, "tools[0].function.parameters"),
        ({"tools": [tool("f", **VAST)]}, "tools[0].function.parameters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_client_is_told_which_field_is_wrong(chat, fields, field):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(stream=True, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (field, "invalid_request_error")
    assert caught.value.body["message"].startswith(f"{field}: ")


@pytest.mark.parametrize(("prompt", "problem"), [(["a"] * 513, "over 1024"), (["a", [1, 999]], "prompt 1 of the list")])
def test_a_bad_list_of_prompts_is_refused_whole(served, prompt, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        served.openai.completions.create(model="base", prompt=prompt, n=2)


def test_an_adapters_requests_go_through_its_own_template_and_parsers(served, chat, monkeypatch):
    monkeypatch.setitem(served.templates, "tuned", "Tuned." + FAMILIES["qwen3"].template)
    served.script = '<tool_call>\n{"name": "stop", "arguments": {}}\n</tool_call>'
    assert chat(model="tuned", tools=TOOLS).choices[0].message.tool_calls[0].function.name == "stop"
    assert served.prompt.startswith("Tuned.")
    assert chat(tools=TOOLS).choices[0].message.tool_calls is None
    assert "Tuned." not in served.prompt


def test_only_a_plain_prompt_has_the_callers_control_tokens(served, chat):
    text, eos = "a<|eos|>", served.tokenizer.eos_id
    chat(messages=[{"role": "user", "content": text}], reasoning_effort="", extra_body={"reasoning": {"effort": ""}})
    assert text in served.prompt
    assert eos not in served.requests[0].prompt_ids
    served.openai.completions.create(model="base", prompt=text)
    assert served.requests[0].prompt_ids == [ord("a"), eos]
