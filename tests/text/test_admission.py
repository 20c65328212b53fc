import json
import math
from contextlib import closing
from dataclasses import fields, replace

import numpy
import pytest

from kt_service.common.errors import RequestError, StartError
from kt_service.common.records import RunnerInfo, SamplingParams
from kt_service.text.admission import PROBE_CHARACTERS, Admission
from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import EOS

INFO = RunnerInfo(260, 200, 1000, "cpu", "plain", "avx2")
PARAMS = SamplingParams()
BAD_PARAMS = {
    "max_tokens": [-3, 1.5, "3", True],
    "temperature": [-0.1, math.nan, math.inf, 10**400, "hot", None],
    "top_k": [-2, 1.5, False],
    "top_p": [-0.1, 1.01, math.nan, [1]],
    "seed": [2**64, -(2**63) - 1, 0.5],
    "stop": [[1], 5, ["a"] * 65, "a" * 1025, {"a": 1}],
    "stop_token_ids": [[260], [-1], ["a"], 5, "ab", [1] * 1025],
    "ignore_eos": [1, "true"],
    "skip_special_tokens": [0],
    "logprobs": [5],
    "prompt_logprobs_from": [-1, 3, False],
    "min_p": [-0.1, 1.1, math.nan, "0", True],
    "frequency_penalty": [-2.1, 2.1, math.inf, None],
    "presence_penalty": [-2.1, 2.1, -math.inf, [0]],
    "repetition_penalty": [0.001, -1, 101, math.nan, False],
    "repeat_last_n": [-2, 2**63, 0.5],
    "cache_salt": [5, b"a"],
    "logit_bias": [
        [1],
        None,
        {260: 1},
        {"-1": 1},
        {"a": 1},
        {1.5: 1},
        [[1, True]],
        [[1, 1, 1]],
        [[None, 1]],
        [["a" * 70_000, 1]],
        {"9" * 5000: 1},
        {1: 101},
        {1: math.nan},
        {1: "1"},
    ],
    "min_tokens": [-1, 129, 1.5, 10**5000],
    "stop_regex": ["(", "a*", "a(?=b)", r"(a)\1", "a{600}", "a{99999999999}", "(" * 1000, ["a" * 400] * 3, 5],
    "keep_stop": [None],
    "top_logprobs": [-1, 129, 2.5, True],
    "logprobs_of": [[260], [1] * 257, 3],
    "json_schema": [
        *("{", "[]", "[" * 100_000, 5, False, {"const": math.nan}, {"const": {1}}, {"x-guidance": 1}),
        *(
            {"type": "word"},
            {"$ref": "#/nowhere"},
            {"$ref": "#"},
            {"enum": []},
            {"not": {}, "x-guidance": {"lenient": False}},
        ),
    ],
    "regex": ["(a", "a\\", "a(?=b)", r"[^\s\S]", ["a"]],
    "ebnf": [
        *('a ::= "a"', "root ::= b", 'root ::= "a', r'root ::= "\q"', r'root ::= "\ud800"', "root ::= root"),
        *('root ::= "a"{3,1}', "root ::= " + "(" * 5000, "#" * 300_000, {}),
    ],
}


@pytest.fixture(scope="module")
def admission(byte_tokenizer):
    with closing(Admission(byte_tokenizer, INFO)) as admission:
        yield admission


def refusal(admit, *arguments):
    with pytest.raises(RequestError) as caught:
        admit(*arguments)
    return caught.value


@pytest.mark.parametrize(("field", "values"), BAD_PARAMS.items())
def test_bad_params_are_refused_by_name(admission, field, values):
    for value in values:
        error = refusal(admission.admit, "hi", SamplingParams(**{field: value}))
        assert error.field == field
        assert len(str(error).encode()) < 200


def test_no_field_goes_unchecked():
    assert set(BAD_PARAMS) == {field.name for field in fields(SamplingParams)}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"min_p": 1.5}, "min_p: must be less than or equal to 1, not 1.5"),
        ({"logit_bias": {"7": 1, "260": 1}}, "logit_bias: item 1 is 260, but token ids run from 0 to 259"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens: is 9, but the output has at most 8 tokens"),
        ({"stop": ["a", 5]}, "stop: item 1 must be a string, not 5"),
        ({"json_schema": {"items": {"$ref": "#/a"}}}, "json_schema: is not a usable schema: the reference '#/a'"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf: cannot go with regex"),
        ({"json_schema": {"type": "string", "minLength": 5, "maxLength": 2}}, "minLength (5) is greater than"),
    ],
)
def test_a_refusal_gives_the_numbers(admission, params, message):
    assert message in str(refusal(admission.admit, "hi", SamplingParams(**params)))


def test_valid_params_reach_the_runner_as_they_were_given(admission):
    numbers = {"temperature": 0.5, "top_k": 3, "top_p": 0.4, "min_p": 0.1, "repetition_penalty": 1.5, "seed": -4}
    numbers |= {"frequency_penalty": -2, "presence_penalty": 2, "max_tokens": 9, "min_tokens": 9, "top_logprobs": 2}
    lists = {"stop": ["a"], "stop_regex": ["b+"], "stop_token_ids": [1], "logprobs_of": [2], "logit_bias": {"7": -100}}
    flags = {"keep_stop": True, "ignore_eos": True, "skip_special_tokens": False, "logprobs": True}
    params = SamplingParams(**numbers, **lists, **flags, prompt_logprobs_from=1)
    assert admission.admit("hi", params).params == replace(params, logit_bias={7: -100})


def test_the_alternatives_of_a_long_prompt_are_bounded(byte_tokenizer):
    admission = Admission(byte_tokenizer, replace(INFO, context_length=10_000))
    params = SamplingParams(top_logprobs=128, prompt_logprobs_from=0)
    assert "128 for each of 9000 prompt tokens" in str(refusal(admission.admit, [1] * 9000, params))


def test_copies_of_a_seeded_request_differ_and_repeat(admission):
    first, again = (admission.copies(admission.admit("hi", SamplingParams(seed=5)), 4) for _ in range(2))
    seeds = [copy.params.seed for copy in first]
    assert seeds == [copy.params.seed for copy in again] and seeds[0] == 5 and len(set(seeds)) == 4
    assert len({copy.id for copy in first + again}) == 8
    assert {copy.params.seed for copy in admission.copies(admission.admit("hi", PARAMS), 3)} == {None}


def test_embeddings_are_checked_and_packed():
    admission = Admission(None, replace(INFO, hidden_size=3))
    request = admission.admit_embeds([[0.5, 1.0, -2.0], [1, 2, 3.5]], PARAMS)
    assert numpy.frombuffer(request.embeds, numpy.float32).tolist() == [0.5, 1, -2, 1, 2, 3.5]
    for rows in ([], "abc", [1.0], [[1.0, 2.0]], [[0.0] * 3] * 200):
        assert refusal(admission.admit_embeds, rows, PARAMS).field == "input_embeds"
    for value in (math.nan, math.inf, 1e300, 10**400, "1", True, None):
        assert refusal(admission.admit_embeds, [[0.0, 0.0, value]], PARAMS).field == "input_embeds[0][2]"


@pytest.mark.parametrize("prompt", ["", [], None, 5, b"hi", [260], [-1], [1.5], [True], [[1]], [2**70]])
def test_bad_prompts_are_refused(admission, prompt):
    assert refusal(admission.admit, prompt, PARAMS).field == "prompt"


def test_the_context_can_be_filled_exactly(admission):
    assert admission.admit("a" * 199, SamplingParams(max_tokens=None)).params.max_tokens == 1
    assert admission.admit("a" * 200, SamplingParams(max_tokens=0)).params.max_tokens == 0
    assert "200 tokens leave no room" in str(refusal(admission.admit, "a" * 200, PARAMS))


@pytest.mark.parametrize("cap", [101, 32_000, 1e9, 2**70, -1, None])
def test_max_tokens_is_a_cap_and_min_tokens_follows_it(admission, cap):
    params = admission.admit("a" * 100, SamplingParams(max_tokens=cap, min_tokens=101)).params
    assert (params.max_tokens, params.min_tokens) == (100, 100)
    params = admission.admit("a" * 100, SamplingParams(max_tokens=cap, regex="a+", ignore_eos=True)).params
    assert (params.max_tokens, params.min_tokens) == (100, 100)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"seed": -1}, {}),
        ({"seed": -1.0}, {}),
        ({"top_k": 0}, {}),
        ({"repetition_penalty": 0}, {}),
        ({"stop": "", "stop_regex": [""], "logit_bias": []}, {}),
        ({"regex": "", "ebnf": "", "json_schema": ""}, {}),
        ({"regex": "a", "ebnf": ""}, {"regex": "a"}),
        ({"stop": ["", "a", None]}, {"stop": "a"}),
        ({"max_tokens": -2}, {"max_tokens": None}),
        ({"top_k": 2**64}, {"top_k": 260}),
        *(({name: 4.0}, {name: 4}) for name in ("max_tokens", "min_tokens", "top_k", "seed", "top_logprobs")),
        ({"stop_token_ids": [4.0], "logprobs_of": [5.0]}, {"stop_token_ids": [4], "logprobs_of": [5]}),
        ({"logit_bias": [[7, 1], [8.0, False]]}, {"logit_bias": {7: 1, 8: -100}}),
        ({"logit_bias": [["ab", -1], [98, 3]]}, {"logit_bias": {97: -1, 98: 2}}),
        (
            {"stop": "a\ud83d", "regex": "\udc00", "cache_salt": "\ud83d"},
            {"stop": "a�", "regex": "�", "cache_salt": "�"},
        ),
        ({"json_schema": {"enum": [{"\ud83d": "\ud83d"}]}}, {"json_schema": {"enum": [{"�": "�"}]}}),
    ],
    ids=ascii,
)
def test_what_clients_send_means_the_obvious_thing(admission, sent, meant):
    got, expected = (admission.admit("hi", SamplingParams(**params)) for params in (sent, meant))
    assert repr((got.params, got.grammar)) == repr((expected.params, expected.grammar))


@pytest.mark.parametrize(
    ("sent", "meant"),
    [("a\ud83d", "a�"), ("\ude00\ud83d😀", "��😀"), ("\ud83d\ude00", "😀"), ([97.0, 98], "ab")],
    ids=ascii,
)
def test_a_prompt_may_have_half_a_character_or_whole_floats(admission, sent, meant):
    assert repr(admission.admit(sent, PARAMS).prompt_ids) == repr(list(meant.encode()))


def test_a_hopeless_text_is_not_tokenised_whole(admission, byte_tokenizer, monkeypatch):
    encode, lengths = byte_tokenizer.encode, []
    monkeypatch.setattr(byte_tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how))
    assert "about 30000000 tokens" in str(refusal(admission.admit, "a" * 30_000_000, PARAMS))
    assert lengths == [PROBE_CHARACTERS]


def test_values_become_plain_and_eos_joins_the_stops(admission):
    params = SamplingParams(temperature=numpy.float32(0.5), stop="end", stop_token_ids=(numpy.int64(7),))
    request = admission.admit([numpy.int32(3)], params)
    sent = [request.prompt_ids, request.params.temperature, request.params.stop, request.params.stop_token_ids]
    assert json.loads(json.dumps(sent)) == [[3], 0.5, ["end"], [7, EOS]]
    assert admission.admit("a", SamplingParams(ignore_eos=True)).params.stop_token_ids == []


def test_without_a_tokenizer_only_ids_are_taken(tmp_path):
    admission = Admission(load_tokenizer(tmp_path), INFO)
    assert admission.admit([1, 2], PARAMS).prompt_ids == [1, 2]
    assert "needs a tokenizer" in str(refusal(admission.admit, "hi", PARAMS))
    for field in ("stop", "stop_regex", "regex"):
        assert refusal(admission.admit, [1], SamplingParams(**{field: "a"})).field == field


def test_a_damaged_tokenizer_fails_the_start(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartError, match="cannot read the tokenizer"):
        load_tokenizer(tmp_path)
