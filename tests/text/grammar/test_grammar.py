"""What each kind of constraint allows, by llguidance in this process."""

import json
import re
from itertools import product

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from kt_service.common.records import SamplingParams
from kt_service.text.grammar.constraints import lark_rule
from kt_service.text.grammar.matcher_process import LIMITS, OPTIONS, token_table
from tests.text.replies import check

STRADDLING = [b'{"', b'":', b'",', b'"}', b"},", b"true", b"null", b"12", b"ab", b" \xe4", b"\xb8\xad", b"\n  "]
MARKER = b"\xff<|end|>"
TOKENS = [*(bytes([byte]) for byte in range(256)), *STRADDLING, MARKER]
COMPLETE = len(TOKENS) + 3  # after some that only pad the vocabulary
TABLE = token_table(TOKENS, COMPLETE)

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "age": {"type": "integer", "minimum": -3, "exclusiveMaximum": 120},
        'a "中"/\\\n': {"enum": ["é", 1.5, None, [1], {"b": False}]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": r"^[a-c]/\d$"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}
TREE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}}}
SCHEMAS = [
    True,
    {"type": "object"},
    PERSON,
    {"$defs": {"tree": TREE | {"required": ["next"], "additionalProperties": False}}, "$ref": "#/$defs/tree"},
    {"type": "number", "minimum": -0.25, "maximum": 17.5},
    {"allOf": [{"type": "integer", "multipleOf": 7}, {"minimum": 10, "maximum": 999}]},
    {"type": "array", "prefixItems": [{"const": "a"}, {"type": ["boolean", "null"]}], "items": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1},
    {"oneOf": [{"type": "string", "format": "ipv4"}, {"type": "integer"}]},
]


def matcher_of(**constraint):
    grammar = f"{OPTIONS}start: {lark_rule(SamplingParams(**constraint), check)}"
    matcher = LLMatcher(TABLE, grammar, log_level=0, limits=LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def random_outputs(count, **constraint):
    """Any allowed token may come, but those that close something are likelier."""
    random, start = np.random.default_rng(0), matcher_of(**constraint)
    weights = np.ones(COMPLETE + 1)
    weights[[*b'"]}', COMPLETE]] = 30
    for _ in range(count):
        matcher, output = start.deep_copy(), b""
        while True:
            odds = weights * np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), None, COMPLETE + 1, "little"
            )
            if (token := random.choice(len(odds), p=odds / odds.sum())) == COMPLETE:
                break
            assert matcher.consume_token(token)
            output += TOKENS[token]
        yield output.decode()


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_output_fits_its_schema(schema):
    outputs = set(random_outputs(30, json_schema=schema))
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for output in outputs:
        validator.validate(json.loads(output))
    assert len(outputs) > 3


@pytest.mark.parametrize(
    "layout", [{}, {"ensure_ascii": True}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}]
)
def test_json_may_be_laid_out_in_the_usual_ways(layout):
    matcher = matcher_of(json_schema="\ufeff" + json.dumps(PERSON))
    person = {"name": "Zoë😀\n", "age": 0, "tags": ["a/1"]}
    assert accepts(matcher, json.dumps(person, **{"ensure_ascii": False} | layout))


def test_an_escape_is_a_whole_character_and_counts_as_one():
    matcher = matcher_of(json_schema={"type": "string", "minLength": 2, "maxLength": 2})
    texts = [r'"\ud83d\ude00a"', r'"\ud83d\ude00"', r'"\ud83da"', r'"\ude00a"', r'"\u00e9ab"']
    assert [accepts(matcher, text) for text in texts] == [True, False, False, False, False]


def test_whitespace_cannot_go_on_for_ever():
    matcher = matcher_of(json_schema={"type": "object"})
    assert not any(accepts(matcher, "{" + space * 50 + "}") for space in (" ", "\n", "\n "))


def test_a_schema_may_set_the_options_of_llguidance():
    options = {"lenient": True, "whitespace_flexible": False}
    matcher = matcher_of(json_schema={"type": "array", "uniqueItems": True, "x-guidance": options})
    assert accepts(matcher, "[1,1]") and not accepts(matcher, "[1, 1]")


@pytest.mark.parametrize(
    "pattern", [r"\d{2,4}-[a-c\d]+", "^(yes|no)$", r"a/b\/c\\/", "[中é]{2}\n.?", r"(?i)ab[ \t]\S", "a|"]
)
def test_every_output_matches_its_regex_whole(pattern):
    for output in random_outputs(20, regex=pattern):
        assert re.fullmatch(pattern, output, re.ASCII)


def is_balanced(text):
    return is_balanced(text.replace("()", "")) if "()" in text else not text


@pytest.mark.parametrize(
    ("grammar", "alphabet", "is_member"),
    [
        ('root ::= ("(" root ")")*', "()", is_balanced),
        ('root ::= root "+" root | [0-1]', "01+", re.compile(r"[01](\+[01])*").fullmatch),
        ('root ::= number "0" root?\nnumber ::= [0-9]+', "01", re.compile("[01]+0").fullmatch),
        ('root ::= ("a" | "ab") "bc" root?', "abc", re.compile("(ab?bc)+").fullmatch),
        (
            '\ufeff# c\r\nroot ::= A-b # c\r\n  | a_B\r\nA-b ::= "a"{2,3}\r\na_B ::= "b"{2,} "a"{0}\r\n',
            "ab",
            re.compile("a{2,3}|bb+").fullmatch,
        ),
        (r'root ::= [^a-b\]-] "\x41\u4e2d"? .', "a-]A中\n", re.compile(r"(?s)[A中\n](A中)?.").fullmatch),
        (r'root ::= ("\"" | "\\" | [/^] | ) "\n"', '"\\/^\n', re.compile(r'["\\/^]?\n').fullmatch),
        ('root ::= a A\na ::= "\\u00e9"\nA ::= "b"', "éb", re.compile("éb").fullmatch),
        ("root ::= ([a&&b]{2})*", "ab&", re.compile("(..)*").fullmatch),
    ],
)
def test_a_gbnf_grammar_allows_its_language_and_no_more(grammar, alphabet, is_member):
    matcher, longest = matcher_of(ebnf=grammar), 4 if len(alphabet) > 3 else 6
    texts = ["".join(letters) for length in range(longest + 1) for letters in product(alphabet, repeat=length)]
    assert [text for text in texts if accepts(matcher, text)] == list(filter(is_member, texts)) != []
