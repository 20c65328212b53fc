"""Every syntax, against what its template renders, and against what its grammar lets a model write."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from kt_service.common.errors import RequestError
from kt_service.common.records import SamplingParams
from kt_service.text.grammar.constraints import lark_rule
from tests.text.families import FAMILIES, tool, write_family
from tests.text.replies import CALLS, EDIT, THOUGHT, TOOLS, Model, check, loaded


def test_the_parser_is_chosen_by_the_template(model):
    assert model.chat_format.tool_parser == model.family.parser
    assert bool(model.chat_format.reasoning_parser) == bool(model.family.thought)


def test_what_the_template_renders_is_allowed_and_read_back(model):
    cases = [(" Plain <tool text. \n", []), *(("", [call]) for call in CALLS)]
    cases += [("I will look.", CALLS)] * model.family.parallel
    for content, calls in cases:
        text = model.written(content, calls)
        assert model.allows(text), text
        reasoning, said, made, whole = model.parse([text])
        assert (reasoning, said, loaded(made), whole) == (model.thought, content, calls, bool(calls))


def test_no_split_changes_the_result(model):
    text, turn = model.written("I will look. " * model.family.parallel, model.calls), model.turn()
    whole = model.parse([text], turn)
    assert model.parse([*text, ""], turn) == whole
    for size in (3, 31):  # so that every place is cut, after pieces of every length
        for first in range(size):
            pieces = [text[:first], *(text[at : at + size] for at in range(first, len(text), size))]
            assert model.parse(pieces, turn) == whole


def test_no_split_changes_the_result_of_damaged_markup(model):
    draws, text, turn = random.Random(1), model.written("Look. ", model.calls), model.turn()
    for _ in range(25):
        start, end = sorted(draws.sample(range(len(text)), 2))
        damaged = draws.choice([text[:start] + text[end:], text[:end] + text[start:], text[:end], text[start:]])
        cuts = sorted(draws.choices(range(len(damaged) + 1), k=len(damaged) // 3))
        pieces = [damaged[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert model.parse(pieces, turn) == model.parse([damaged], turn)


def test_a_reply_that_is_cut_off_loses_no_text_and_makes_no_whole_call(model):
    text, turn = model.written("", [("edit", {"path": "αβγ", "text": "δεζ", "spans": [{"to": "ηθ"}]})]), model.turn()
    for end in range(text.index("θ") + 1):
        reasoning, content, calls, whole = model.parse([text[:end]], turn)
        kept = reasoning + content + "".join(map("".join, calls))
        assert [c for c in kept if "α" <= c <= "θ"] == [c for c in text[:end] if "α" <= c <= "θ"]
        assert all(word in kept for word in ("edit", "path", "spans", "Is a <") if word in text[:end])
        assert not whole
        for _, arguments in calls:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


def test_a_call_of_an_unknown_tool_stays_text(model):
    text = model.written("", [("launch", {"path": "there"})])
    _, content, calls, _ = model.parse([text])
    assert not calls
    assert "launch" in content
    assert text.endswith(content)
    assert not model.allows(text)


def test_a_long_value_streams_as_it_comes(model):
    head, tail = model.written("", [("edit", {"path": "a", "text": "§"})]).split("§")
    parser = model.chat_format.parser(model.turn())
    assert parser.add(head, last=False).calls[0].name == "edit"
    assert {parser.add("word", last=False).calls[0].arguments for _ in range(2000)} == {"word"}
    assert parser.add(tail, last=True).calls[0].arguments == '"}'


@pytest.mark.parametrize(
    "fault",
    [{"text": None}, {"line": "one"}, {"mode": "slow"}, {"invented": 1}, {"spans": [{}]}],
    ids=["missing", "type", "enum", "invented", "nested"],
)
def test_arguments_are_held_to_the_schema(model, fault):
    arguments = {key: value for key, value in ({"path": "a", "text": "b"} | fault).items() if value is not None}
    assert not model.allows(model.written("", [("edit", arguments)]))


def test_each_tool_choice_is_enforced(model):
    plain, one, two = (model.written("Hi." * (not count), CALLS[:count]) for count in range(3))
    choices = {
        "none": (model.turn([], barred=model.turn().tools), [plain]),
        "required": (model.turn(call_required=True), [one, two]),
        "one at most": (model.turn(parallel=False), [plain, one]),
        "named": (model.turn([EDIT], call_required=True, parallel=False), [one]),
        "another named": (model.turn(TOOLS[1:2], call_required=True, parallel=False), []),
    }
    replies = [plain, one, two][: 2 + model.family.parallel]
    for name, (turn, allowed) in choices.items():
        assert [model.allows(text, turn) for text in replies] == [text in allowed for text in replies], name


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "with tools"])
@pytest.mark.parametrize(
    ("constraint", "good"),
    [
        ({"json_schema": {"type": "object", "required": ["a"]}}, '{"a": "<tool_call x"}'),
        ({"regex": r"\d+ cats?"}, "12 cats"),
        ({"ebnf": 'root ::= "(" root ")" | "x"'}, "((x))"),
    ],
    ids=["json", "regex", "ebnf"],
)
def test_a_constraint_applies_after_the_reasoning(model, tools, constraint, good):
    turn = model.turn(tools, answer_rule=lark_rule(SamplingParams(**constraint), check))
    assert model.allows(model.written(good), turn)
    assert model.parse([model.written(good)], turn) == (model.thought, good, [], False)
    assert not model.allows(model.written("Well, " + good), turn)
    assert model.allows(model.written("", CALLS[:1]), turn) == bool(tools)


def test_whatever_the_grammar_allows_is_read_as_valid_calls(model):
    strings = {"code": {"type": "string", "pattern": "^[a-c]{2}$"}, "short": {"type": "string", "maxLength": 3}}
    schema = EDIT["function"]["parameters"]
    schema = schema | {"properties": schema["properties"] | strings | {"spans": {"type": "array", "maxItems": 0}}}
    tools = [tool("edit", strict=True, **schema), TOOLS[1]]
    for seed in range(8):
        turn = model.turn(tools, call_required=seed % 2 == 0, parallel=seed % 4 < 2)
        text = model.wander(turn, seed)
        _, content, calls, whole = model.parse([text], turn)
        assert whole == bool(calls), text
        assert len(calls) <= 1 or turn.parallel, text
        assert not turn.call_required or (calls and not content), text
        for name, arguments in loaded(calls):
            jsonschema.validate(arguments, turn.tools[name].parameters.schema)


MESSY = {
    "lookahead": ({"type": "string", "pattern": "^(?!-).+$"}, "a"),
    "word boundary": ({"type": "string", "pattern": r"\ba"}, "a"),
    "not": ({"type": "integer", "not": {"const": 0}}, 1),
    "python type": ({"type": "int", "required": True}, 1),
    "lost reference": ({"$ref": "#/definitions/gone"}, {"a": 1}),
    "impossible": ({"type": "integer", "minimum": 2, "maximum": 1}, 1),
}


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma-4"])
@pytest.mark.parametrize(("schema", "value"), MESSY.values(), ids=MESSY)
def test_a_schema_that_cannot_be_enforced_fails_only_a_strict_tool(models, name, schema, value):
    model, text = models[name], models[name].written("", [("f", {"x": value})])
    turn = model.turn([tool("f", properties={"x": schema}, required=["x"])])
    assert model.allows(text, turn)
    assert loaded(model.parse([text], turn)[2]) == [("f", {"x": value})]
    assert not model.allows(model.written("", [("f", {})]), turn)
    with pytest.raises(RequestError, match=r"tools\[0\]\.function\.parameters: cannot be enforced .*`strict`"):
        model.chat_format.grammar(model.turn([tool("f", strict=True, properties={"x": schema})]), check)


@pytest.mark.parametrize("name", ["qwen3", "glm-4.7", "deepseek-v4", "gemma-4"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"x": {"type": "array", "items": {"$ref": "#"}}}}, {"x": [{"x": []}]}),
        ({"properties": {"x": {"type": "string"}, "y": {"$ref": "#/properties/x"}}}, {"y": "1"}),
        ({"anyOf": [{"properties": {k: {"type": "string"}}, "required": [k]} for k in "xy"]}, {"y": "1"}),
        ({"properties": {"x": {"type": "string"}}, "additionalProperties": {"type": "integer"}}, {"xx": 1, "x": "1"}),
        ({"properties": {f"p{n}": {"type": "integer"} for n in range(70)}, "required": ["p69"]}, {"p68": 1, "p69": 2}),
        ({"properties": {"x": True, "y": False}, "required": ["z", 1]}, {"x": 1, "z": "a"}),
        ({"properties": [], "required": "x"}, {}),
        ({"properties": {"-A": {"type": ["integer", "null"]}, "é/\x7f": {"const": "b"}}}, {"é/\x7f": "b", "-A": None}),
    ],
    ids=["recursive", "sibling", "union", "open", "many", "undeclared", "malformed", "odd keys"],
)
def test_unusual_schemas(models, name, schema, arguments):
    model = models[name]
    text, turn = model.written("", [("f", arguments)]), model.turn([tool("f", **schema)])
    assert model.allows(text, turn)
    assert loaded(model.parse([text], turn)[2]) == [("f", arguments)]


def test_an_agents_whole_toolbox_compiles(models):
    def properties(n):
        kinds = [{"type": "string", "maxLength": 100 + n}, {"type": "integer", "maximum": n}, {"enum": [f"a{n}", "b"]}]
        return {f"key{n}_{k}": kinds[k % 3] for k in range(9)}

    tools = [tool(f"tool{n}", properties=properties(n), required=[f"key{n}_1"]) for n in range(100)]
    for model in (models["qwen3"], models["qwen3.5"]):
        assert model.allows(model.written("", [("tool99", {"key99_2": "a99", "key99_1": 7})]), model.turn(tools))


def test_harmony_as_the_model_writes_it(models):
    model = models["gpt-oss"]
    text = (
        "<|channel|>analysis<|message|>One.<|end|><|start|>assistant<|channel|>analysis<|message|>Two.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>I will.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.edit_all <|constrain|>json<|message|>{}"
    )
    assert model.allows(text)
    assert model.parse([*text]) == ("One.\n\nTwo.", "I will.", [["edit_all", "{}"]], True)
    assert model.parse([" more."], replace(model.turn(), start="continued")) == ("", " more.", [], False)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.7"])
def test_a_token_that_is_not_special_can_be_quoted(models, name):
    """As by an agent that edits a chat template."""
    model, quoted = models[name], "Drop <think> and </think>."
    calls = [("edit", {"path": "<tool_call>", "text": quoted, "spans": [{"to": quoted}]})]
    text = model.written(quoted, calls)
    assert model.allows(text)
    _, content, made, _ = model.parse([text])
    assert (content, loaded(made)) == (quoted, calls)
    turn = model.turn([], answer_rule=lark_rule(SamplingParams(json_schema={"type": "string"}), check))
    assert model.allows(model.written(json.dumps(quoted)), turn)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "kimi", "minimax-m2", "deepseek-v4", "gemma-4", "no tokens"])
@pytest.mark.parametrize("options", [{}, {"parallel": False}, {"call_required": True}, {"answer_rule": '"a"'}], ids=str)
def test_a_call_ends_reasoning_that_was_left_open(models, name, options):
    model, calls = models[name], CALLS[: 1 + options.get("parallel", True)]
    text, turn = model.written("", calls).replace("</think>", "").replace("<channel|>", ""), model.turn(**options)
    assert model.allows(text, turn)
    assert not model.allows(text.replace("edit", "launch"), turn)
    reasoning, content, made, whole = model.parse([text], turn)
    assert (reasoning, content, loaded(made), whole) == (THOUGHT, "", calls, True)
    assert model.parse([*text], turn) == (reasoning, content, made, whole)
    inline = model.chat_format.parser(turn, separate_reasoning=False).add(text, last=True)
    assert inline.content.endswith(THOUGHT) and len(inline.calls) == len(calls)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma-4"])
def test_bounds_that_only_name_a_machine_type_are_enforced(models, name):
    model, whole = models[name], {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    schema = {"type": "object", "properties": {"id": whole, "maximum": {"type": "number", "maximum": 3.4e38}}}
    good = {"id": 2**62 + 1, "maximum": 0.5}
    turn = model.turn(
        [tool("f", strict=True, **schema)], answer_rule=lark_rule(SamplingParams(json_schema=schema), check)
    )
    for arguments in (good, {"id": 2**63}, {"id": -(2**63) - 1}):
        assert model.allows(model.written("", [("f", arguments)]), turn) == (arguments is good)
        assert model.allows(model.written(json.dumps(arguments)), turn) == (arguments is good)


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.7", "deepseek-v4", "gemma-4"])
def test_a_generous_limit_on_a_string_does_not_exhaust_the_lexer(tmp_path, name):
    """It takes long tokens for llguidance to try its short cuts."""
    words = " ".join("abcdefghijklmnopqrstuvwxyz0123456789"[:length] for length in (8, 20, 36))
    family = replace(FAMILIES[name], tokens=f"{FAMILIES[name].tokens} {words}")
    model = Model(write_family(tmp_path / "model", family), family)
    turn = model.turn([tool("f", properties={"a": {"type": "string", "maxLength": 10_000}})])
    assert model.allows(model.written("", [("f", {"a": words})]), turn)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma-4"])
@pytest.mark.parametrize(
    ("strict", "most", "counted"), [(False, 9876, True), (False, 98765, False), (True, 98765, True)]
)
def test_a_vast_limit_on_a_string_is_counted_only_for_a_strict_tool(models, name, strict, most, counted):
    """Counting fails a request whose value has some 20,000 characters."""
    text = {"type": "string", "maxLength": most}
    for schema in (text, {"type": "array", "items": text}):
        turn = models[name].turn([tool("f", strict, properties={"a": schema})])
        assert (str(most) in models[name].chat_format.grammar(turn, check)) == counted


def test_reasoning_is_only_at_the_start(models):
    model, text = models["qwen3"], "Write <think>a</think> there."
    assert model.parse([text]) == ("", text, [], False)
    assert model.parse(["<think>a"], replace(model.turn(), start="answer"))[:2] == ("", "<think>a")


@pytest.mark.parametrize(("name", "text"), [("qwen3", "<think>\na\n</think>\n\nb"), ("minimax-m2", "a\n</think>\n\nb")])
def test_reasoning_can_stay_in_the_content(models, name, text):
    reply = models[name].chat_format.parser(models[name].turn(), separate_reasoning=False).add(text, last=True)
    assert (reply.reasoning, reply.content) == ("", "<think>\na\n</think>\n\nb")
