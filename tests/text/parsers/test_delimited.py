"""Gemma's replies as the model writes them, where that differs from its template."""

from dataclasses import replace

import pytest

from tests.text.families import FAMILIES, tool, write_family
from tests.text.replies import CALLS, Model, loaded

EMPTY = "<|channel>thought\n<channel|>"
ODD_KEYS = [
    "xml:lang",
    "a:1",
    "is:true",
    "end:",
    " a",
    "a ",
    "'a'",
    'a"b',
    "a\\b",
    "}",
    "a,b",
    "[0]",
    "<b>",
    "$ref",
    "",
]


@pytest.fixture
def gemma(models):
    return models["gemma-4"]


def call(arguments):
    """A tilde stands for the delimiter."""
    return "<|tool_call>call:f" + arguments.replace("~", '<|"|>') + "<tool_call|>"


def read_back(model, text, turn):
    assert model.allows(text, turn), text
    _, content, calls, is_whole = result = model.parse([text], turn)
    assert model.parse([*text], turn) == result
    assert is_whole == bool(calls)
    return content, loaded(calls)


@pytest.mark.parametrize("schema", [{}, {"properties": {"x-1": {"type": "array"}}}], ids=["open", "named"])
@pytest.mark.parametrize("key", ["x-1", '"x-1"', "'x-1'", "~x-1~"])
def test_a_key_may_be_quoted_and_white_space_may_follow(gemma, schema, key):
    text, turn = call(f"{{ {key}: [~a~, {{b: -1.5e3}}, [], {{}}]\n}}"), gemma.turn([tool("f", **schema)])
    assert read_back(gemma, text, turn) == ("", [("f", {"x-1": ["a", {"b": -1500}, [], {}]})])


@pytest.mark.parametrize("key", ODD_KEYS)
def test_a_named_key_may_hold_anything_and_is_bare_only_where_that_is_clear(gemma, key):
    turn = gemma.turn([tool("f", properties={key: {"type": "integer"}}, required=[key])])
    assert read_back(gemma, call(f"{{~{key}~:1}}"), turn)[1] == [("f", {key: 1})]
    if key in ("a:1", "is:true", " a", "'a'", "}", "<b>", ""):
        assert not gemma.allows(call(f"{{{key}:1}}"), turn)
    else:
        assert read_back(gemma, call(f"{{{key}:1}}"), turn)[1] == [("f", {key: 1})]


def test_a_key_that_the_schema_does_not_name_holds_a_colon_only_in_quotes(gemma):
    turn = gemma.turn([tool("f")])
    assert read_back(gemma, call('{"test:unit":1,~12:30~:2}'), turn)[1] == [("f", {"test:unit": 1, "12:30": 2})]
    assert not gemma.allows(call("{test:unit:1}"), turn)


@pytest.mark.parametrize(
    "arguments", ["{s:12}", '{s:"a"}', "{s:`a`}", "{s:a}", "{n:~12~}", "{n:None}", "{n:1,}", "(n:1)"]
)
def test_a_value_has_its_delimiters_if_and_only_if_it_is_a_string(gemma, arguments):
    turn = gemma.turn([tool("f", properties={"s": {"type": "string"}, "n": {"type": ["integer", "null"]}})])
    assert read_back(gemma, call("{s:~12~,n:12}"), turn)[1] == [("f", {"s": "12", "n": 12})]
    assert not gemma.allows(call(arguments), turn)


def test_a_string_is_raw(gemma):
    value = 'C:\\new\\u00e9 "a"\n\t},b:1}<|"| call:f{'
    assert read_back(gemma, call(f"{{a:~{value}~}}"), gemma.turn([tool("f")]))[1] == [("f", {"a": value})]


@pytest.mark.parametrize("options", [{}, {"call_required": True}, {"answer_rule": '"a"'}], ids=str)
def test_a_call_without_its_opener_is_a_call(gemma, options):
    text = gemma.written("", CALLS[:2]).replace("<|tool_call>", "")
    assert read_back(gemma, text, gemma.turn(**options)) == ("", CALLS[:2])
    assert not gemma.allows(text, gemma.turn([], barred=gemma.turn().tools))


@pytest.mark.parametrize("start", ["<|tool_call>edit_all", "<|tool_call>:edit_all", "<|tool_call>{"])
def test_a_call_that_begins_wrongly_does_not_pass_for_prose(gemma, start):
    assert not gemma.allows(start + "{}")


def test_the_word_call_is_prose(gemma):
    prose = "I recall: edit it.\ncall: edit\ncall:editor{}, and call:edit"
    for turn in (gemma.turn(), gemma.turn([], barred=gemma.turn().tools)):
        assert read_back(gemma, prose, turn) == (prose, [])


def test_a_tokenizer_without_the_markup_spells_it_out(tmp_path):
    model = Model(write_family(tmp_path / "model", FAMILIES["gemma-4"], with_tokens=False), FAMILIES["gemma-4"])
    assert read_back(model, model.written("Look.", CALLS), model.turn()) == ("Look.", CALLS)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (EMPTY + "Hi.", "", "Hi."),
        (EMPTY + EMPTY + "Hi." + EMPTY, "", "Hi."),
        ("<|channel><|channel>thought\nHm.<channel|>Hi.", "Hm.", "Hi."),
        ("Hi.<channel|>", "", "Hi."),
        ("Hi.<|channel>", "", "Hi."),
        ("One <|channel>thought\nHm.\n<channel|>two.", "Hm.", "One two."),
        ("thought\nis a word", "", "thought\nis a word"),
        ("Write `<|channel>thought`, then '<channel|>'.", "", "Write `<|channel>thought`, then '<channel|>'."),
    ],
)
def test_a_channel_out_of_place_stays_out_of_the_content(gemma, text, reasoning, content):
    turn = gemma.turn([])
    assert gemma.parse([text], turn) == gemma.parse([*text], turn) == (reasoning, content, [], False)
    assert gemma.chat_format.parser(turn, separate_reasoning=False).add(text, last=True).content == text


def test_stops_do_not_apply_to_a_later_channel(gemma):
    runs = gemma.chat_format.parser(gemma.turn([])).split("One <|channel>thought\nHm.<channel|>two.", last=True)
    assert [is_answer for run, is_answer in runs if run in ("One ", "\nHm.", "two.")] == [True, False, True]


def test_a_constrained_answer_keeps_a_marker_that_it_spells(gemma):
    turn = replace(gemma.turn([]), answer_rule="/.*/")
    assert gemma.parse(["a<channel|>b"], turn)[1] == "a<channel|>b"
