"""Both routes on a running server with a tiny model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.server.scripted import both_ways
from tests.server.serving import ENDLESS_CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

MESSAGES = [{"role": "user", "content": "héllo 中"}]
SEEDED = {"model": "default", "seed": 7, "max_tokens": 24, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def complete(server):
    return partial(server.openai.completions.create, **SEEDED)


@pytest.fixture
def chat(server):
    return partial(server.openai.chat.completions.create, messages=MESSAGES, **SEEDED)


def test_the_model_is_listed(server, tiny_model):
    card, *_ = server.openai.models.list()
    assert (card.id, card.max_model_len) == (str(tiny_model), ENDLESS_CONTEXT)


def test_a_chat_stream_joins_to_the_plain_response(chat):
    chat(max_tokens=1)  # so that both find the prompt cached, and round alike
    plain = both_ways(chat, logprobs=True, top_logprobs=3)
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens, plain.usage.total_tokens) == (13, 24, 37)
    assert [len(entry.top_logprobs) for entry in plain.choices[0].logprobs.content] == [3] * 24


def test_a_stop_string_cuts_plain_and_streamed_text_alike(complete):
    whole = complete(prompt="abc").choices[0].text
    stop = whole[8:11]
    plain = both_ways(complete, prompt="abc", stop=stop, logprobs=0)
    [choice] = plain.choices
    assert (choice.text, choice.finish_reason, choice.matched_stop) == (whole[: whole.index(stop)], "stop", stop)
    assert len(choice.logprobs.token_logprobs) == plain.usage.completion_tokens < 24


def test_every_form_of_one_prompt_gives_the_same_text(complete):
    prompts = ["abc", ["abc"], [97, 98, 99], [[97, 98, 99]]]
    assert len({complete(prompt=prompt, echo=True).choices[0].text for prompt in prompts}) == 1


def test_each_of_several_prompts_gets_n_choices_that_differ(complete):
    plain = both_ways(complete, prompt=["ab", [99]], n=3, echo=True, max_tokens=6)
    assert [(choice.index, choice.text[0]) for choice in plain.choices] == list(enumerate("aaaccc"))
    assert len({choice.text for choice in plain.choices}) == 6
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens) == (3, 36)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_generating_it_did(complete, max_tokens):
    greedy = {"temperature": 0, "logprobs": 1, "logit_bias": {str(token): -100 for token in range(128, 260)}}
    [made] = complete(prompt="é!", max_tokens=5, **greedy).choices
    [choice] = both_ways(complete, prompt=["é!" + made.text], echo=True, max_tokens=max_tokens, **greedy).choices
    scores = choice.logprobs
    assert choice.text.startswith("é!" + made.text)
    assert scores.text_offset == [0, 0, *range(1, 7 + max_tokens)]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[3:8] == pytest.approx(made.logprobs.token_logprobs, abs=0.1)
    for token, score, top in list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True))[1:]:
        assert top[token] == score
        assert (score == max(top.values())) == (len(top) == 1)  # how lm-eval tells a greedy token


def test_bias_and_penalties_steer_the_choice(complete):
    biased = {"prompt": "a", "temperature": 0, "max_tokens": 12, "logit_bias": {"120": 100, "121": 90}}
    assert complete(**biased).choices[0].text == "x" * 12
    assert set(complete(frequency_penalty=2, **biased).choices[0].text) == {"x", "y"}


def test_a_repeated_prompt_is_reported_as_cached(complete):
    first, second = (complete(prompt="once more " * 20, max_tokens=1).usage.prompt_tokens_details for _ in range(2))
    assert first.cached_tokens == 0
    assert 100 < second.cached_tokens < 200


def test_a_salt_keeps_a_callers_prefixes_apart(complete):
    def is_cached(salt):
        usage = complete(prompt="a secret " * 20, max_tokens=1, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens > 0

    assert [is_cached(salt) for salt in ("mine", "yours", None, "mine")] == [False, False, False, True]


def test_a_seed_of_minus_one_is_random(complete):
    assert len({complete(prompt="a", seed=-1, temperature=100).choices[0].text for _ in range(2)}) == 2


def test_llama_cpps_repeat_penalty_looks_as_far_back_as_it_is_told(complete):
    biased = {"prompt": "a", "temperature": 0, "logit_bias": [["x", 100], ["y", 80], ["z", 60]]}
    fields = {"n_predict": 4, "repeat_penalty": 4}
    texts = [complete(extra_body=fields | {"repeat_last_n": n}, **biased).choices[0].text for n in (0, 1, -1)]
    assert texts == ["xxxx", "xyxy", "xyzx"]


def test_constraints_hold_a_random_model(chat, complete):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, "中"]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "one", "schema": schema}}
    [choice] = both_ways(chat, response_format=form, max_tokens=200, extra_body={}).choices
    assert json.loads(choice.message.content) in ({"a": 1}, {"a": "中"})
    assert re.fullmatch("[0-9]{3}é", complete(prompt="a", extra_body={"regex": "[0-9]{3}é"}).choices[0].text)
    assert chat(extra_body={"ebnf": 'root ::= "yes" | "no"'}).choices[0].message.content in ("yes", "no")


def test_concurrent_requests_each_get_their_own_answer(complete):
    def usage(count):
        usage = complete(prompt="a" * count, max_tokens=count).usage
        return usage.prompt_tokens, usage.completion_tokens

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(usage, range(1, 25))) == [(count, count) for count in range(1, 25)]
