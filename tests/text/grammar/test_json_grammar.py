"""What the grammar of a JSON schema allows, against the jsonschema library."""

import json
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from itertools import combinations, permutations
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pytest
from jsonschema import Draft202012Validator
from openai import pydantic_function_tool
from pydantic import AnyUrl, BaseModel, Field

from kt_service.common.errors import RequestError
from tests.text.families import tool
from tests.text.grammar.test_grammar import accepts, matcher_of
from tests.text.replies import loaded

STRICT = {"x-guidance": {"lenient": False}}
INTEGERS = {key: {"type": "integer"} for key in "abc"}
CLOSED = {"type": "object", "properties": INTEGERS, "additionalProperties": False}
OBJECTS = [dict.fromkeys(keys, 1) for size in range(5) for keys in permutations(["a", "b", "c", "xd"], size)]
OBJECTS += [{"a": "1"}, {"xd": "1"}, {"xd": 1, "xe": 2, "f": 3}, {"f": "1", "a": 1}]
ARRAYS = [[], [1], ["a"], [1, "a"], ["a", 1], [1, 2], [2, 1], [1, 1], [1, "a", "b"], [1, 2, 3], [1, "a", "b", "c"]]
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


class Colour(Enum):
    RED, BLUE = "red", "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"]


class Everyday(BaseModel):
    tags: set[str]
    path: Path
    stock: dict[Colour, int]
    owners: dict[UUID, str]
    email: Annotated[str, Field(json_schema_extra={"format": "email"})]
    day: date
    moment: datetime | None
    price: Annotated[Decimal, Field(json_schema_extra={"anyOf": [{"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}]})]
    site: AnyUrl
    pair: tuple[int, str]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


EVERYDAY = {
    "pet": {"kittens": [{"kind": "cat", "kittens": []}], "kind": "cat"},
    "day": "2026-02-28",
    "tags": ["a", "b"],
    "path": "/tmp/a b",
    "stock": {"blue": 1},
    "owners": {"123e4567-e89b-12d3-a456-426614174000": "a"},
    "email": "a@example.com",
    "moment": "2026-02-28T12:00:00Z",
    "price": "12",
    "site": "https://example.com/?a=1",
    "pair": [1, "a"],
}


def agrees(schema, values):
    matcher, validator = matcher_of(json_schema=schema | STRICT), Draft202012Validator(schema)
    valid = list(filter(validator.is_valid, values))
    assert [value for value in values if accepts(matcher, json.dumps(value))] == valid
    assert 0 < len(valid) < len(values)


@pytest.mark.parametrize(
    "schema",
    [
        CLOSED,
        CLOSED | {"required": ["b"], "minProperties": 2},
        CLOSED | {"required": ["c"], "maxProperties": 2},
        CLOSED | {"minProperties": 1, "maxProperties": 1},
        {"properties": INTEGERS, "required": ["xd", "a"]},
        {"required": ["a"], "minProperties": 2, "maxProperties": 3},
        {"additionalProperties": {"type": "integer"}, "minProperties": 1, "maxProperties": 2},
        CLOSED | {"patternProperties": {"^x": {"type": "integer"}}, "required": ["xd"]},
        {"patternProperties": {"^[a-c]$|d$": {"type": "integer"}}, "additionalProperties": {"type": "string"}},
        {"propertyNames": {"enum": ["a", "xd"]}, "additionalProperties": {"type": "integer"}},
        {"propertyNames": {"maxLength": 1}},
        {"properties": {"a": False}},
        {"allOf": [CLOSED, {"required": ["a"], "properties": {"xd": {}}}]},
        CLOSED | {"anyOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
        {"enum": [{"b": 1, "a": 1}, {}]},
        {"$ref": "#part", "$defs": {"any": CLOSED | {"$anchor": "part"}}},
    ],
)
def test_objects_are_allowed_exactly_if_valid(schema):
    agrees(schema, OBJECTS)


@pytest.mark.parametrize(
    "schema",
    [
        {"items": {"type": "integer"}},
        {"minItems": 2, "maxItems": 3},
        {"maxItems": 0},
        {"prefixItems": [{"type": "integer"}, {"type": "string"}], "items": False},
        {"prefixItems": [{"type": "integer"}], "items": {"type": "string"}, "minItems": 2, "maxItems": 3},
        {"prefixItems": [{"type": "integer"}, False]},
        {"items": {"enum": [1, 2, "a"]}, "uniqueItems": True, "minItems": 1, "maxItems": 2},
        {"allOf": [{"items": {"type": "number"}}, {"prefixItems": [{"const": 1}], "maxItems": 2**53}]},
    ],
)
def test_arrays_are_allowed_exactly_if_valid(schema):
    agrees(schema, ARRAYS)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "minimum": 0},
        {"type": "number", "minimum": 1e-05, "exclusiveMaximum": 1},
        {"type": "number", "exclusiveMinimum": 1e-05},
        {"type": "number", "maximum": -1e-06},
        {"enum": [2**53 + 1, "é", 1.0]},
        {"type": "string", "enum": ["é", "long", 1], "minLength": 2},
    ],
)
def test_scalars_are_allowed_exactly_if_valid(schema):
    agrees(schema, [0, 1, -1, 1e-07, -3e-05, 2.5e-04, 1e20, 2**53, 2**53 + 1, "é", "long", None])


@pytest.mark.parametrize("words", [("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")])
def test_numbers_are_allowed_exactly_within_their_bounds(words):
    bounds = [-100, -1.5, -1, -0.25, 0, 1e-05, 0.1, 0.95, 1, 10.05, 99.99, 250]
    texts = "0 0.0 0.00001 0.005 0.10 0.2 0.25 0.9 0.951 1 1.0 1.50 9 10 10.0 10.1 99.9 99.990 100 249.9 250 1000"
    texts = [sign + text for text in texts.split() for sign in ("", "-")]
    for pair in combinations(bounds, 2):
        schema = {"type": "number", **dict(zip(words, pair, strict=True))}
        matcher, validator = matcher_of(json_schema=schema | STRICT), Draft202012Validator(schema)
        for text in texts:
            assert accepts(matcher, text) == validator.is_valid(float(text)), (schema, text)
        assert not any(accepts(matcher, text) for text in ("01", "00.5", "1.", ".5", "-", ""))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "time"}, ["10:15:00", "10:15:00.5+01:00"], "25:00:00"),
        ({"type": "string", "format": "duration"}, ["PT1.5S", "PT1H30S", "-P1Y35D"], "P"),
        ({"type": "string", "format": "uri"}, ["https://example.com/東京?a[]=1"], "example.com"),
        ({"anyOf": [{"not": {}}, {"type": "string", "maxLength": 3}]}, ["123"], "1234"),
        ({"type": "object", "propertyNames": {"type": "integer", "enum": [1, 2]}}, [{"2": 0, "1": 0}], {"3": 0}),
        ({"type": "object", "propertyNames": {"type": "number"}}, [{"2.5": 0}], {"a": 0}),
    ],
)
def test_schemas_mean_what_pydantic_and_zod_mean_by_them(models, name, schema, good, bad):
    model = models[name]
    turn = model.turn([tool("f", strict=True, properties={"x": schema})])
    for value in good:
        assert model.allows(text := model.written("", [("f", {"x": value})]), turn)
        assert loaded(model.parse([text], turn)[2]) == [("f", {"x": value})]
    assert not model.allows(model.written("", [("f", {"x": bad})]), turn)


@pytest.mark.parametrize("kind", ["STRING", "str"])
def test_a_string_by_another_name_stays_a_string(models, kind):
    model, calls = models["qwen3.5"], [("f", {"x": "123"})]
    turn = model.turn([tool("f", properties={"x": {"type": kind}})])
    assert loaded(model.parse([model.written("", calls)], turn)[2]) == calls


@pytest.mark.parametrize("bound", [float("inf"), float("nan"), 10**400], ids=["inf", "nan", "vast"])
def test_a_bound_that_no_double_meets_is_left_to_the_model(models, bound):
    model = models["qwen3"]
    turn = model.turn([tool("f", properties={"x": {"type": "number", "minimum": bound}})])
    assert model.allows(model.written("", [("f", {"x": 1})]), turn)


def test_a_string_may_have_any_escape_but_half_a_character():
    matcher = matcher_of(json_schema={"type": "string"})
    assert accepts(matcher, r'"<\/a> \u00E9 \ud83e\uDD8A \ud7ff"') and accepts(matcher, '"\x7f"')
    assert not any(accepts(matcher, text) for text in (r'"\ud83e"', r'"\udd8a"', r'"\x41"', '"\n"'))


def test_more_required_keys_than_bits_are_all_required():
    whole = {f"k{n}": n for n in range(80)}
    shuffled = {"k60": 60, "k3": 3} | whole
    agrees({"required": list(whole)}, [whole, *({k: v for k, v in whole.items() if k != key} for key in ("k0", "k79"))])
    assert accepts(matcher_of(json_schema={"required": list(whole)}), json.dumps({"k3": 3, "other": 1} | whole))
    assert not accepts(matcher_of(json_schema={"required": list(whole)}), json.dumps(shuffled))


def test_a_map_may_be_long():
    matcher = matcher_of(json_schema={"additionalProperties": {"type": "integer"}})
    assert accepts(matcher, json.dumps(dict.fromkeys(range(12_000), 0)))


def test_a_pattern_says_what_its_format_means():
    agrees({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}, ["12:30", "noon"])


def test_a_doubled_character_in_a_class_is_no_operator():
    agrees({"type": "string", "pattern": "^[a&&b~~]+$"}, ["a&", "b~", "c"])


def test_older_and_foreign_spellings_are_understood():
    matcher = matcher_of(json_schema={"items": [{"type": "string", "nullable": True}], "additionalItems": False})
    assert [accepts(matcher, text) for text in ("[null]", '["a"]', "[1]", '["a", 1]')] == [True, True, False, False]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "deepseek-v4"])
def test_pydantics_schemas_are_strict_tools(models, name):
    model, definition = models[name], pydantic_function_tool(Everyday)
    assert definition["function"]["strict"] and Everyday.model_validate(EVERYDAY)
    text, turn = model.written("", [("Everyday", EVERYDAY)]), model.turn([definition])
    assert model.allows(text, turn)
    assert loaded(model.parse([text], turn)[2]) == [("Everyday", EVERYDAY)]
    for fault in ({"day": "tomorrow"}, {"email": "nobody"}, {"stock": {"green": 1}}, {"owners": {"a": "b"}}):
        assert not model.allows(model.written("", [("Everyday", EVERYDAY | fault)]), turn)


def test_pydantics_schemas_are_strict_response_formats():
    matcher = matcher_of(json_schema=pydantic_function_tool(Everyday)["function"]["parameters"] | STRICT)
    assert accepts(matcher, json.dumps(EVERYDAY))
    assert not accepts(matcher, json.dumps(EVERYDAY | {"pet": {"kind": "fish"}}))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@example.com", "a@example"),
        ({"type": "string", "pattern": r"\bword\b", "maxLength": 6}, "a word", "a long word"),
        ({"type": "integer", "minimum": 3, "not": {"const": 4}}, 5, 2),
        ({"type": "integer", "minimum": 3, "exclusiveMinimum": True}, 5, 2),
        ({"type": "array", "items": {"type": "integer"}, "contains": {"const": 1}}, [1], ["a"]),
        ({"type": "object", "properties": INTEGERS, "minProperties": 1}, {"b": 1}, {"b": "1"}),
    ],
)
def test_without_strict_all_that_can_be_is_enforced(models, schema, good, bad):
    matcher, model = matcher_of(json_schema=schema), models["qwen3.5"]
    turn = model.turn([tool("f", properties={"x": schema})])
    for value in (good, bad):
        assert accepts(matcher, json.dumps(value)) == (value is good)
        assert model.allows(model.written("", [("f", {"x": value})]), turn) == (value is good)
    with pytest.raises(RequestError, match=r"cannot be enforced .*`strict`"):
        matcher_of(json_schema=schema | STRICT)


def test_an_argument_that_only_a_condition_declares_can_be_written(models):
    condition = {"if": {"required": ["a"]}, "then": {"properties": {"x": {"type": "integer"}}}}
    model, calls = models["qwen3.5"], [("f", {"a": 1, "x": 2})]
    assert model.allows(model.written("", calls), model.turn([tool("f", properties=INTEGERS, **condition)]))


def test_unions_that_multiply_are_refused_at_once():
    unions = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    with pytest.raises(RequestError, match="too many alternatives"):
        matcher_of(json_schema={"allOf": unions})


def test_a_large_union_may_be_referred_to_often():
    node = {"$ref": "#/$defs/node"}
    kinds = [{"properties": {"kind": {"const": n}, "child": dict(node)}, "required": ["kind"]} for n in range(150)]
    matcher = matcher_of(
        json_schema=node | {"$defs": {"node": {"anyOf": [kind | {"type": "object"} for kind in kinds]}}}
    )
    assert accepts(matcher, '{"child": {"kind": 149}, "kind": 3}') and not accepts(matcher, '{"kind": 150}')
