"""Markup that is only quoted stays text, and a call that is written a little otherwise is still a call."""

import json

import pytest

from kt_service.text.parsers.syntaxes import CALL_SYNTAXES
from tests.text.families import tool
from tests.text.replies import CALLS, SERVICE, THOUGHT, loaded

WITH_TAGS = ["qwen3.5", "no tokens", "glm-4.5", "glm-4.7", "minimax-m2", "deepseek-v4"]
ACTIONS = [
    {"properties": {"action": {"const": "list"}, "limit": {"type": "integer"}}, "required": ["action"]},
    {
        "properties": {"action": {"const": "delete"}, "limit": {"type": "string"}, "id": {}},
        "required": ["action", "id"],
    },
]


def read_back(model, text, turn=None):
    assert model.allows(text, turn), text
    reasoning, content, calls, is_whole = result = model.parse([text], turn)
    assert model.parse([*text], turn) == result
    assert is_whole == bool(calls)
    return reasoning, content, loaded(calls)


def quotations(model):
    syntax = CALL_SYNTAXES.get(model.family.parser)
    openers = [*syntax.openers, "<function=edit>"] if syntax else ["<tool_call>"]
    return [f"I must not use {opener} here, nor `{opener}`; 不用{opener}标签 ({opener})." for opener in openers]


@pytest.mark.parametrize("limits", [{}, {"minLength": 1}, {"maxLength": 5000}, {"pattern": "service"}], ids=str)
def test_a_string_may_hold_its_own_closing_tag(model, limits):
    text = {"type": "string", **limits}
    turn = model.turn([tool("f", properties={"text": text, "path": text})])
    for arguments in ({"text": SERVICE}, {"text": SERVICE, "path": "service</arg_value>\n</parameter>\n"}):
        assert read_back(model, model.written("", [("f", arguments)]), turn)[2] == [("f", arguments)]


def test_optional_keys_come_in_any_order_at_any_depth(model):
    where = {"type": "object", "properties": {"city": {"type": "string"}, "year": {"type": "integer"}}}
    turn = model.turn([tool("f", properties={"where": where | {"additionalProperties": False}})])
    calls = [("f", {"where": {"year": 2020, "city": "Oslo"}})]
    assert read_back(model, model.written("", calls), turn)[2] == calls
    twice = model.written("", [("f", {"where": {"year": 2020, "city": 2021}})]).replace("city", "year")
    assert not model.allows(twice, turn)


@pytest.mark.parametrize("strict", [False, True])
def test_any_branch_of_a_union_can_be_called(model, strict):
    turn = model.turn([tool("f", strict, oneOf=ACTIONS)])
    valid = [{"action": "list"}, {"limit": 5, "action": "list"}, {"limit": "5", "id": 1, "action": "delete"}]
    for arguments in (*valid, {"id": 1, "action": "list"}):
        assert read_back(model, model.written("", [("f", arguments)]), turn)[2] == [("f", arguments)]
    for arguments in ({"action": "delete"}, {"action": "move"}, {"action": "list", "invented": 1}):
        assert not model.allows(model.written("", [("f", arguments)]), turn)


def test_the_roots_arguments_hold_beside_an_all_of(model):
    base = {"properties": {"line": {"type": "integer"}}}
    turn = model.turn([tool("f", properties={"path": {"type": "string"}}, required=["path"], allOf=[base])])
    calls = [("f", {"line": 1, "path": "7"})]
    assert read_back(model, model.written("", calls), turn)[2] == calls
    assert not model.allows(model.written("", [("f", {"line": 1})]), turn)


def test_a_quoted_opener_is_text_in_prose(model):
    for prose in quotations(model):
        assert read_back(model, model.written(prose)) == (model.thought, prose, [])
        if model.family.parallel:
            assert read_back(model, model.written(prose, CALLS[:2])) == (model.thought, prose, CALLS[:2])


@pytest.mark.parametrize("options", [{}, {"call_required": True}, {"parallel": False}], ids=str)
@pytest.mark.parametrize("name", ["qwen3", "kimi", "deepseek-v3.1", "gpt-oss", "gemma-4", *WITH_TAGS])
def test_a_quoted_opener_is_text_in_reasoning(models, name, options):
    model = models[name]
    for thought in quotations(model):
        text = model.written("", CALLS[:1]).replace(THOUGHT, thought)
        assert read_back(model, text, model.turn(**options)) == (thought, "", CALLS[:1])


@pytest.mark.parametrize("name", ["qwen3", "granite", *WITH_TAGS])
def test_an_opener_can_be_quoted_but_not_begun_while_calls_are_barred(models, name):
    model, opener = models[name], CALL_SYNTAXES[models[name].family.parser].opener
    turn = model.turn([], barred=model.turn().tools)
    assert read_back(model, model.written(prose := quotations(model)[0]), turn)[1] == prose
    call = model.written("", CALLS[:1]).partition(opener)[2]
    assert model.allows(model.written("<b>Hi</b>"), turn) == (name not in ("granite", "no tokens", "deepseek-v4"))
    for text in (opener, f"I will look.{opener}", f"I will look:\n{opener}", f"I write {opener}{call}"):
        assert not model.allows(model.written(text), turn), text


@pytest.mark.parametrize("name", ["qwen3.5", "no tokens"])
@pytest.mark.parametrize("options", [{}, {"call_required": True}, {"answer_rule": '"a"'}], ids=str)
@pytest.mark.parametrize("closer", ["\n</tool_call>", ""])
def test_a_function_without_its_opener_is_a_call(models, name, options, closer):
    model, content = models[name], "" if options else "I will look."
    calls = [CALLS[1], ("edit", {"path": "a", "text": SERVICE})]
    text = model.written(content, calls).replace("<tool_call>\n", "").replace("\n</tool_call>", closer)
    assert read_back(model, text, model.turn(**options)) == (THOUGHT, content, calls)
    assert not model.allows(text.replace("<parameter=path>", "<parameter=paths>"), model.turn(**options))
    assert not model.allows(text, model.turn([], barred=model.turn().tools))


@pytest.mark.parametrize("name", WITH_TAGS)
def test_a_call_that_ends_too_soon_keeps_its_string_and_goes_on(models, name):
    model, syntax = models[name], CALL_SYNTAXES[models[name].family.parser]
    arguments, first = {"text": SERVICE, "path": "a"}, syntax.tags.write("text", SERVICE)
    whole = model.written() + syntax.write([("edit", arguments)])
    text = whole.replace(first, first + "".join(syntax.after_arguments))
    assert not model.allows(text.replace(syntax.tags.write("path", "a") + "".join(syntax.after_arguments), ""))
    assert read_back(model, text)[2] == [("edit", arguments)]


@pytest.mark.parametrize("name", WITH_TAGS)
def test_an_invented_key_does_not_end_up_in_the_string_before_it(models, name):
    model, syntax = models[name], CALL_SYNTAXES[models[name].family.parser]
    turn, first = model.turn([tool("f", properties={"text": {"type": "string"}})]), syntax.tags.write("text", "a")
    assert not model.allows(model.written("", [("f", {"text": "a", "why": "b"})]), turn)
    whole = model.written() + syntax.write([("f", {"text": "a"})])
    text = whole.replace(first + "\n", first + syntax.tags.before_key)
    assert text != whole and read_back(model, text, turn)[2] == [("f", {"text": "a"})]


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.7"])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"enum": ["1", 2, "true"]}, ["1", 2, "true"]),
        ({"type": ["string", "integer"]}, [12, " 12", "1.5", "null", '"a"']),
        ({"anyOf": [{"type": "string", "maxLength": 3}, {"type": "array"}]}, ["[a", [1, 2, 3]]),
        ({"anyOf": [{"type": "string", "minLength": 5}, {"type": "integer"}, {"const": True}]}, ["hello", 12, True]),
    ],
)
def test_an_unquoted_value_takes_a_type_that_its_schema_allows(models, name, schema, values):
    model = models[name]
    for value in values:
        text, turn = model.written("", [("f", {"x": value})]), model.turn([tool("f", properties={"x": schema})])
        assert json.dumps(read_back(model, text, turn)[2]) == json.dumps([("f", {"x": value})])


def test_harmony_may_spell_out_its_own_ends(models):
    model, words = models["gpt-oss"], "A message closes with <|end|>, always."
    assert model.parse([*model.written(words).replace(THOUGHT, words)]) == (words, words, [], False)
    header = model.tokenizer.encode("<|channel|>final<|message|>", add_special_tokens=False)
    assert model.matcher(model.turn()).consume_tokens([*header, *words.encode()])
