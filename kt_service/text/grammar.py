"""Writes each kind of constraint on the output in llguidance's Lark."""

import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from llguidance import regex_to_lark

from kt_service.errors import RequestError
from kt_service.records import SamplingParams
from kt_service.text import checks
from kt_service.text.gbnf import gbnf_to_lark

CONSTRAINTS = ("json_schema", "regex", "ebnf")
LONGEST_GRAMMAR = 4 << 20  # characters
LONGEST_EBNF = 1 << 18  # which is parsed in Python
JSON_RULE = "%json "
# Enough for any way of indenting. Left unbounded, whitespace is where a small model goes on for ever.
JSON_WHITESPACE = r"[ \t]{1,2}|(\r?\n){1,2}[ \t]{0,40}"
LARGEST_BOUND = 2**63 - 1024  # the last double that llguidance can turn into digits
LONGEST_COUNTED = 10_000  # characters: each takes about ten of the 250,000 states that llguidance's lexer may have
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


def constraint_of(params: SamplingParams) -> str | None:
    """The name of the field that constrains the output."""
    given = [name for name in CONSTRAINTS if getattr(params, name) is not None]
    if len(given) > 1:
        raise RequestError(given[1], f"cannot go with {given[0]}; give one of them")
    return given[0] if given else None


def lark_rule(params: SamplingParams) -> str | None:
    """The body of a rule for the constraint, if there is one. Admission finds out whether it compiles."""
    match constraint_of(params):
        case "json_schema":
            return _schema_rule("json_schema", params.json_schema)
        case "regex":
            pattern = _source("regex", params.regex, LONGEST_GRAMMAR)
            if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
                raise RequestError("regex", "ends in a lone backslash; double it")
            return (
                f"/{regex_to_lark(pattern, use_ascii='d')}/"  # who asks for digits does not mean those of every script
            )
        case "ebnf":
            return f"%lark {{\n{gbnf_to_lark(_source('ebnf', params.ebnf, LONGEST_EBNF))}\n}}"
    return None


def with_usable_bounds(schema: Any, lenient: bool = False) -> Any:
    """Generators write the whole range of int64 or of a float as bounds. Tightening those allows nothing new.

    If `lenient`, a `maxLength` that is too long to count up to is dropped.
    """
    fit = partial(with_usable_bounds, lenient=lenient)
    if isinstance(schema, list):
        return list(map(fit, schema))
    if not isinstance(schema, dict):
        return schema
    fitted = {key: value if key in ("const", "enum") else fit(value) for key, value in schema.items()}
    for name, sign in BOUNDS.items():
        if isinstance(bound := schema.get(name), int | float) and LARGEST_BOUND < sign * bound < math.inf:
            fitted[name] = sign * LARGEST_BOUND
    if lenient and isinstance(longest := schema.get("maxLength"), int) and longest > LONGEST_COUNTED:
        del fitted["maxLength"]
    return fitted


def json_rule(schema: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """`options` are llguidance's, and replace any that the schema has."""
    # Otherwise, a model that sets out to write é as \u00e9 is forced into a control character.
    ours: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
    if "whitespace_flexible" not in options:
        ours["whitespace_pattern"] = JSON_WHITESPACE
    fitted = with_usable_bounds(dict(schema), lenient=options.get("lenient") is True)
    return JSON_RULE + json.dumps({**fitted, "x-guidance": {**ours, **options}})


def inexact_constant(rule: str) -> str:
    """Names one that a JSON rule has. llguidance holds numbers as doubles, and would force a neighbour."""
    found: list[str] = []

    def look(schema: dict[str, Any]) -> None:
        listed = schema.get("enum")
        for constant in (schema.get("const"), *(listed if isinstance(listed, list) else ())):
            if isinstance(constant, int) and abs(constant) > 2**53:
                found.append(f"the constant {constant!s:.40}, which is beyond 2^53")

    json.loads(rule.removeprefix(JSON_RULE), object_hook=look)
    return found[0] if found else ""


def _schema_rule(field: str, schema: Any) -> str:
    """`schema` is a mapping or its JSON."""
    try:
        value = json.loads(_source(field, schema, LONGEST_GRAMMAR)) if isinstance(schema, str) else schema
        if value is True:
            value = {}
        if not isinstance(value, Mapping) or not isinstance(options := value.get("x-guidance", {}), Mapping):
            raise checks.wrong(field, "a JSON schema, which is an object", schema)
        _source(field, json.dumps(dict(value), allow_nan=False), LONGEST_GRAMMAR)
        if constant := inexact_constant(rule := json_rule(value, options)):
            raise RequestError(field, f"has {constant}; make it a string")
    except RequestError:
        raise
    except RecursionError:
        raise RequestError(field, "is nested too deeply; flatten it") from None
    except (TypeError, ValueError) as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None
    return rule


def _source(field: str, value: Any, longest: int) -> str:
    text = checks.text(field, value).removeprefix("\ufeff")
    if not 0 < len(text) <= longest:
        raise RequestError(field, f"has {len(text)} characters; give 1 to {longest}")
    return text
