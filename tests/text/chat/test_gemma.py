"""What Gemma is shown of a conversation, whose calls and results all lie inside the model's turn."""

from dataclasses import replace

import pytest

from kt_service.common.records import EngineOutput
from kt_service.text.chat.shown_schemas import single_typed
from kt_service.text.output.completion import CompletionBuilder
from tests.text.chat.test_templates import Trip
from tests.text.chats import Chat, tokenizer_with, user
from tests.text.families import DELIMITED, GEMMA_TOKENS, PUBLISHED_FAMILIES, PUBLISHED_FOLDER, assistant, tool
from tests.text.replies import Replies

# It has the published template's habits: text comes after the results, and reasoning only since the user last spoke.
TEMPLATE = DELIMITED + (
    "{{ '<|turn>system\\n<|think|>\\n<turn|>\\n' if enable_thinking }}"
    "{% for message in messages if message.role != 'tool' %}{% set is_model = message.role == 'assistant' %}"
    "{% if not (is_model and loop.previtem and loop.previtem.role == 'assistant') %}"
    "<|turn>{{ 'model' if is_model else message.role }}{{ '\\n' }}{% endif %}"
    "{% set is_recent = 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "{% if message.reasoning_content and (is_recent or preserve_thinking and message.get('tool_calls')) %}"
    "<|channel>thought\n{{ message.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in message.tool_calls %}"
    "{{- '<|tool_call>call:' + c.function.name }}{{ delimited(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{% for r in message['tool_responses'] %}"
    "<|tool_response>response:{{ r.name }}{{ delimited({'value': r.response}) }}<tool_response|>{% endfor %}"
    "{{ message.content }}{% set goes_on = is_model and loop.nextitem and loop.nextitem.role == 'assistant' %}"
    "{{ '<turn|>\\n' if not goes_on and not (loop.last and message.tool_responses and not message.content) }}"
    "{% endfor %}{% if messages[-1].tool_responses %}{{ '<|channel>thought\\n' if enable_thinking }}"
    "{% else %}<|turn>model\n{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"
)
ASKED, THOUGHT = "<|turn>user\n?<turn|>\n<|turn>model\n", "<|channel>thought\nWhy.\n<channel|>"
EMPTY = "<|channel>thought\n<channel|>"
CALLS = '<|tool_call>call:f{a:<|"|>é<|"|>}<tool_call|><|tool_call>call:g{}<tool_call|>'
CALLING = assistant("Look.", [("f", {"a": "é"}), ("g", {})], reasoning="Why.")
RESULTS = [{"role": "tool", "tool_call_id": f"call_{place}", "content": text} for place, text in ((1, "G"), (0, "F"))]


def response(name, text):
    return f'<|tool_response>response:{name}{{value:<|"|>{text}<|"|>}}<tool_response|>'


ROUND = "Look." + CALLS + response("f", "F") + response("g", "G")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tokenizer_with(tmp_path_factory.mktemp("gemma"), GEMMA_TOKENS.split())


@pytest.fixture(scope="module")
def published(tokenizer):
    if not PUBLISHED_FOLDER.exists():
        pytest.skip("needs the published template")
    return Chat(tokenizer, PUBLISHED_FAMILIES["Gemma-4"].template)


@pytest.fixture(scope="module", params=["own", "published"])
def chat(request, tokenizer):
    return Chat(tokenizer, TEMPLATE) if request.param == "own" else request.getfixturevalue("published")


@pytest.mark.parametrize(
    ("thinks", "ending", "start"), [(True, "<|channel>thought\n", "reasoning"), (False, "", "unasked")]
)
def test_after_results_the_prompt_ends_inside_the_models_turn(chat, thinks, ending, start):
    messages = [user("?"), CALLING, *RESULTS, CALLING, *RESULTS]
    assert chat.text(*messages, enable_thinking=thinks).endswith(ASKED + (THOUGHT + ROUND) * 2 + ending)
    assert chat.admit(*messages, enable_thinking=thinks)[1].start == start


@pytest.mark.parametrize("earlier", [[], [CALLING, *RESULTS]], ids=["question", "results"])
@pytest.mark.parametrize("rule", [{}, {"call_required": True}, {"tools": {}, "answer_rule": '"Look."'}], ids=str)
def test_with_reasoning_off_a_grammar_allows_only_an_empty_thought(chat, earlier, rule):
    replies, answer = Replies(chat.chat_format, chat.tokenizer), "Look." if "answer_rule" in rule else CALLS

    def turn(**switch):
        return replace(chat.admit(user("?"), *earlier, tools=[tool("f"), tool("g")], **switch)[1], **rule)

    for off in (turn(), turn(enable_thinking=False)):
        assert not replies.allows(THOUGHT + answer, off)
        assert replies.allows(answer, off) and replies.allows(EMPTY + answer, off)
        assert replies.parse([EMPTY + answer], off) == replies.parse([answer], off)
    opened = "<|channel>thought\n" if earlier else ""
    assert replies.allows(THOUGHT.removeprefix(opened) + answer, turn(enable_thinking=True))


def test_a_template_that_opens_a_turn_for_each_message_does_not_after_results(tokenizer):
    template = r"{% for message in messages %}{% set role = message.role | replace('assistant', 'model') %}"
    template += r"{{- '<|turn>' + role + '\n' }}{% for c in message.tool_calls %}{{- '<|tool_call>call:' }}"
    template += "{{ c | tojson }}{% endfor %}{{ message.content }}{{ message.tool_responses }}{% endfor %}{# 'tool' #}"
    text = Chat(tokenizer, template).text(user("?"), CALLING, *RESULTS, CALLING, *RESULTS, user("?"))
    assert (text.count("<|turn>user"), text.count("<|turn>model"), text.count("Look.<|tool_call>")) == (2, 1, 2)


def test_earlier_reasoning_is_shown_only_on_request(chat):
    messages = [user("?"), CALLING, *RESULTS, assistant("Done.", reasoning="So."), user("?")]
    after = ROUND + "Done.<turn|>\n" + ASKED + "<|channel>thought\n<channel|>"
    assert chat.text(*messages) == ASKED + after
    assert chat.text(*messages, chat_template_kwargs={"preserve_thinking": True}) == ASKED + THOUGHT + after


def test_an_answer_can_be_continued_after_its_reasoning(chat):
    messages = [user("?"), {"role": "assistant", "content": THOUGHT + "It is"}]
    assert chat.text(*messages, continue_final_message=True) == ASKED + THOUGHT + "It is"
    assert chat.admit(*messages, continue_final_message=True)[1].start == "continued"


@pytest.mark.parametrize("thought", ["", "Is <turn|> the "])
@pytest.mark.parametrize(("earlier", "shown"), [([], ""), ([CALLING, *RESULTS], THOUGHT + ROUND)])
def test_unfinished_reasoning_can_be_continued(chat, earlier, shown, thought):
    messages = [user("?"), *earlier, {"role": "assistant", "content": f"<|channel>thought\n{thought}"}]
    assert chat.text(*messages, continue_final_message=True) == f"{ASKED}{shown}<|channel>thought\n{thought}"
    request, turn = chat.admit(*messages, continue_final_message=True)
    pieces = list(map(chat.tokenizer.piece, request.prompt_ids))
    assert (turn.start, pieces.count("<|channel>"), pieces.count("<turn|>")) == ("reasoning", 1 + bool(earlier), 1)


def test_results_without_ids_are_named_by_their_order(chat):
    calling = CALLING | {"tool_calls": [{"function": call["function"]} for call in CALLING["tool_calls"]]}
    assert (
        chat.text(user("?"), calling, *({"role": "tool", "content": text} for text in "FG")) == ASKED + THOUGHT + ROUND
    )


def test_a_result_whose_call_was_trimmed_away_is_still_shown(chat):
    assert chat.text(user("?"), RESULTS[0]) == ASKED + response("unknown", "G")


@pytest.mark.parametrize("opener", ["<|channel>thought\n", ""])
def test_a_reply_that_comes_back_unparsed_is_shown_as_a_parsed_one(chat, opener):
    unparsed = {"role": "assistant", "content": f"{opener}Why.\n<channel|>Look.{CALLS}"}
    results = [{"role": "tool", "name": name, "content": name.upper()} for name in "fg"]
    assert chat.ids(user("?"), unparsed, *results) == chat.ids(user("?"), CALLING, *RESULTS)


def test_an_answer_that_speaks_of_the_markers_stays_whole(chat):
    answer = "It lies between `<|channel>thought` and `<channel|>`."
    assert answer in chat.text(user("?"), assistant(answer), user("?"))


def test_no_text_can_close_a_string_or_a_result(chat):
    def tokens(text):
        calling = assistant(f"`{text}`", [("f", {text: [text]})], reasoning=text)
        return chat.tokens(user(text), calling, {"role": "tool", "content": text, "name": text})

    assert tokens(GEMMA_TOKENS) == tokens("harmless")


def test_a_reply_ends_where_a_result_would_begin_whatever_the_configs_say(chat):
    request, _ = chat.admit(user("?"))
    assert sorted(map(chat.tokenizer.piece, request.params.stop_token_ids)) == ["<turn|>", "<|tool_response>"]


def test_the_parser_sees_its_special_tokens_and_no_others(chat):
    request, turn = chat.admit(user("?"), tools=[tool("f"), tool("g")])
    ids = chat.tokenizer.encode(f"{THOUGHT}<|think|>Look.{CALLS}<|tool_response>", add_special_tokens=False)
    output = EngineOutput(request.id, token_ids=ids, finish_reason="stop")
    reply = chat.chat_format.parser(turn).add(CompletionBuilder(request, chat.tokenizer).add(output).text, last=True)
    assert (reply.reasoning, reply.content) == ("Why.", "Look.")
    assert [(call.name, call.arguments) for call in reply.calls] == [("f", '{"a": "é"}'), ("g", "{}")]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "string", "enum": ["a"], "description": "b"}, {"type": "string", "enum": ["a"], "description": "b"}),
        ({"const": "a"}, {"type": "string", "enum": ["a"]}),
        ({"type": ["integer", "null"]}, {"type": "integer", "nullable": True}),
        ({"anyOf": [{"enum": ["a"]}, {"type": "null"}]}, {"type": "string", "enum": ["a"], "nullable": True}),
        ({"enum": [1, 2], "description": "b"}, {"type": "integer", "enum": [1, 2], "description": "b\nType: 1 | 2"}),
        ({"type": "object", "title": "A"}, {"type": "object", "title": "A", "properties": {}}),
        ({"items": {"const": "a"}}, {"type": "array", "items": {"type": "string", "enum": ["a"]}}),
        ({}, {"type": "any"}),
    ],
)
def test_each_value_is_shown_with_one_type(schema, expected):
    assert single_typed({"properties": {"x": schema}}) == {"type": "object", "properties": {"x": expected}}


def test_the_published_template_loses_no_type(published):
    schema = Trip.model_json_schema()
    schema["properties"]["either"] = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
    text = published.text(user("?"), tools=[tool("f", **schema)]).replace('<|"|>', "~")
    assert "type:~~" not in text and text.count("{") == text.count("}")
    assert "days:{nullable:true,type:~INTEGER~}" in text
    assert "either:{description:~Type: string | string[]~,type:~STRING | ARRAY~}" in text
    assert all(part in text for part in ("[number, 1 | 2]", "[key: string]: number", "enum:[~km~,~mi~]"))


@pytest.mark.parametrize("odd", [None, 1, "a", True, [], [1], [[]], {}, {"a": 1}], ids=str)
def test_the_published_template_takes_a_faulty_schema(published, odd):
    words = "type enum const items prefixItems properties required anyOf allOf $ref additionalProperties description"
    faulty = [{"type": kind, word: odd} for word in words.split() for kind in ("string", "array", "object")]
    properties = {f"key{n}": schema for n, schema in enumerate([*faulty, *({"items": item} for item in faulty)])}
    text = published.text(user("?"), tools=[tool("f", properties=properties)], tool_choice="none")
    assert all(f"{key}:{{" in text for key in properties)
