"""Writes each kind of constraint on the output in llguidance's Lark."""

import json
from collections.abc import Mapping
from typing import Any

from kt_service.common.errors import RequestError
from kt_service.common.records import SamplingParams
from kt_service.text.grammar.gbnf import gbnf_to_lark
from kt_service.text.grammar.json_grammar import WHITESPACE, JsonGrammar, Leniency
from kt_service.text.grammar.lark import LONGEST_GRAMMAR, Check, Lark, pattern
from kt_service.text.grammar.schemas import Schema, Schemas
from kt_service.text.validation import well_formed, wrong

CONSTRAINTS = ("json_schema", "regex", "ebnf")
LONGEST_EBNF = 1 << 18  # which is parsed in Python


def constraint_of(params: SamplingParams) -> str | None:
    """The name of the field that constrains the output."""
    given = [name for name in CONSTRAINTS if getattr(params, name) is not None]
    if len(given) > 1:
        raise RequestError(given[1], f"cannot go with {given[0]}; give one of them")
    return given[0] if given else None


def lark_rule(params: SamplingParams, check: Check) -> str | None:
    """The body of a rule for the constraint, if there is one. Admission finds out whether the whole compiles."""
    match constraint_of(params):
        case "json_schema":
            return f"%lark {{\n{_schema_grammar('json_schema', params.json_schema, check)}}}"
        case "regex":
            source = _source("regex", params.regex or "", LONGEST_GRAMMAR)
            if (len(source) - len(source.rstrip("\\"))) % 2:
                raise RequestError("regex", "ends in a lone backslash; double it")
            return pattern(source, "d")  # who asks for digits does not mean those of every script
        case "ebnf":
            return f"%lark {{\n{gbnf_to_lark(_source('ebnf', params.ebnf or '', LONGEST_EBNF))}\n}}"
    return None


def _schema_grammar(field: str, given: Any, check: Check) -> str:
    try:
        schemas = Schemas(schema := _read_schema(field, given), field)
        options = schema.get("x-guidance", {})  # llguidance's name for them
        leniency: Leniency = "nothing" if options.get("lenient") is False else "limits"
        whitespace = options.get("whitespace_pattern", WHITESPACE if options.get("whitespace_flexible", True) else "")
        lark = Lark(field, {}, ())
        return lark.write(lambda: JsonGrammar(lark, schemas, leniency, str(whitespace or "")).whole(), check)
    except RecursionError:
        raise RequestError(field, "is nested too deeply; flatten it") from None


def _read_schema(field: str, given: Any) -> Schema:
    """`given` is a mapping or its JSON. The result holds nothing but JSON's types."""
    try:
        value = json.loads(_source(field, given, LONGEST_GRAMMAR)) if isinstance(given, str) else given
        if value is True:
            value = {}
        if not isinstance(value, Mapping) or not isinstance(value.get("x-guidance", {}), Mapping):
            raise wrong(field, "a JSON schema, which is an object", given)
        return well_formed(json.loads(_source(field, json.dumps(dict(value), allow_nan=False), LONGEST_GRAMMAR)))
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None


def _source(field: str, given: str, longest: int) -> str:
    if not 0 < len(text := given.removeprefix("\ufeff")) <= longest:
        raise RequestError(field, f"has {len(text)} characters; give 1 to {longest}")
    return text
