"""Granite on its real weights, through the `openai` package."""

import json
import re
from functools import partial
from typing import Literal

import pydantic
import pytest
from transformers import AutoTokenizer

from tests.server.scripted import both_ways
from tests.server.serving import Server

pytestmark = [pytest.mark.real_model, pytest.mark.filterwarnings("ignore:deprecated")]

GREEDY = {"model": "granite", "temperature": 0}


def function(name, description, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    function("get_weather", "Get the current weather in a city", "city"),
    function("get_stock_price", "Get the price of a stock", "ticker"),
]


def user(text):
    return {"role": "user", "content": text}


QUESTION = [user("What is the capital of France? Answer with one word.")]
WEATHER = [user("What is the weather in Boston?")]


def calls_in(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@pytest.fixture(scope="module")
def client(real_model):
    with Server(real_model) as server:
        yield server.ready().openai
        assert "Traceback" not in server.output


@pytest.fixture
def chat(client):
    return partial(client.chat.completions.create, max_tokens=48, **GREEDY)


@pytest.fixture
def complete(client):
    return partial(client.completions.create, **GREEDY)


def test_a_question_is_answered_and_the_turn_ends(chat):
    [choice] = both_ways(chat, messages=QUESTION).choices
    assert "Paris" in choice.message.content
    assert "<|" not in choice.message.content
    assert choice.finish_reason == "stop"


def test_a_stop_that_ends_inside_a_token_cuts_plain_and_streamed_text_alike(complete):
    [choice] = both_ways(complete, prompt="Monday, Tuesday, Wednesday,", stop="day, Sat", max_tokens=20).choices
    assert (choice.text, choice.finish_reason) == (" Thursday, Fri", "stop")


def test_characters_of_several_tokens_stream_whole(complete):
    assert both_ways(complete, prompt="🦊麒麟" * 6, max_tokens=10).choices[0].text.startswith("🦊麒麟")


def test_a_conversation_uses_tools_over_several_turns(client, chat):
    messages = [*WEATHER]
    first = both_ways(chat, messages=messages, tools=TOOLS)
    [choice] = first.choices
    assert calls_in(choice) == [("get_weather", {"city": "Boston"})]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": '{"celsius": 17}'}
    messages += [choice.message, result]
    second = chat(messages=messages, tools=TOOLS, max_tokens=24)
    [choice] = second.choices
    assert "17" in choice.message.content
    assert not calls_in(choice)
    assert second.usage.prompt_tokens_details.cached_tokens > 0.9 * first.usage.prompt_tokens

    messages += [choice.message, user("And what is the price of the stock IBM?")]
    with client.chat.completions.stream(messages=messages, tools=TOOLS, max_tokens=48, **GREEDY) as stream:
        assert calls_in(stream.get_final_completion().choices[0]) == [("get_stock_price", {"ticker": "IBM"})]


def test_structured_output_is_parsed_by_the_client(client):
    class Capital(pydantic.BaseModel):
        city: str
        continent: Literal["Asia", "Europe"]
        rivers: set[str]

    messages = [user("Give the capital city of France, its continent and its rivers (only one), in JSON.")]
    reply = client.chat.completions.parse(messages=messages, response_format=Capital, max_tokens=64, **GREEDY)
    capital = reply.choices[0].message.parsed
    assert (capital.city, capital.continent) == ("Paris", "Europe") and capital.rivers  # how many depends on the CPU


@pytest.mark.long
def test_tool_choice_overrules_the_model(chat):
    def reply(messages, choice, **options):
        return chat(messages=messages, tools=TOOLS, tool_choice=choice, **options).choices[0]

    [(name, _)] = calls_in(reply(WEATHER, {"type": "function", "function": {"name": "get_stock_price"}}))
    assert name == "get_stock_price"
    plain = reply(WEATHER, "none", max_tokens=8)
    assert not calls_in(plain)
    assert "tool_call" not in plain.message.content
    assert re.match(r"[A-Z]\w* \w", plain.message.content)  # prose, and not a misspelt opener
    greeting = [user("Hello!")]
    assert not calls_in(reply(greeting, "auto", max_tokens=8))
    assert len(calls_in(reply(greeting, "required", parallel_tool_calls=False))) == 1


@pytest.mark.long
def test_one_reply_makes_two_calls(chat):
    [choice] = both_ways(chat, messages=[user("What is the weather in Boston and in Paris?")], tools=TOOLS).choices
    assert calls_in(choice) == [("get_weather", {"city": city}) for city in ("Boston", "Paris")]


@pytest.mark.long
@pytest.mark.parametrize(
    "ending", [{"max_tokens": 2}, {"max_tokens": 11}, {"max_tokens": 20}, {"stop": "ston"}], ids=str
)
def test_a_stream_that_ends_inside_a_call_joins_to_the_plain_response(chat, ending):
    [choice] = both_ways(chat, messages=WEATHER, tools=TOOLS, **ending).choices
    assert choice.finish_reason == ("stop" if "stop" in ending else "length")
    if "stop" in ending:
        assert choice.message.tool_calls[0].function.arguments == '{"city": "Bo'


@pytest.mark.long
def test_a_stream_that_ends_inside_a_character_joins_to_the_plain_response(complete):
    assert both_ways(complete, prompt="🦊麒麟" * 6, max_tokens=1).choices[0].text == "\ufffd"


@pytest.mark.long
def test_every_other_constraint_holds_and_leaves_the_answer(chat):
    def answer(**options):
        return both_ways(chat, messages=QUESTION, **options).choices[0].message.content

    assert "Paris" in json.loads(answer(response_format={"type": "json_object"})).values()
    assert re.fullmatch("Paris, [0-9]{2}é", answer(extra_body={"regex": "[A-Z][a-z]+, [0-9]{2}é"}))
    assert answer(extra_body={"ebnf": 'root ::= ("Rome" | "Paris") "!"'}) == "Paris!"


@pytest.mark.long
def test_continuations_are_scored_as_lm_eval_asks(complete, real_model):
    encode = AutoTokenizer.from_pretrained(real_model).encode
    context = encode("Monday, Tuesday, Wednesday,")
    prompts = [context + encode(day) for day in (" Thursday", " Sunday")]
    totals, greedy = [], []
    for choice in complete(prompt=prompts, echo=True, logprobs=1, max_tokens=1, seed=1234).choices:
        scores, tops = (
            row[len(context) : -1] for row in (choice.logprobs.token_logprobs, choice.logprobs.top_logprobs)
        )
        totals.append(sum(scores))
        greedy.append(scores == [max(top.values()) for top in tops])
    assert greedy == [True, False]
    assert totals[0] > -1 > totals[1]
