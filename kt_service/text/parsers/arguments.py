"""The grammar of one tool's arguments.

They may come in any order: llguidance's own objects follow the schema's, and a model that began with a later argument
would silently lose the optional ones before it.
"""

import json
from collections.abc import Callable
from functools import partial

from llguidance import regex_to_lark

from kt_service.errors import RequestError
from kt_service.text.grammar import inexact_constant, json_rule, with_usable_bounds
from kt_service.text.parsers.faults import Faults
from kt_service.text.parsers.lark import ANY_TEXT, GAP, Lark, lacking, quote
from kt_service.text.parsers.syntaxes import Tags
from kt_service.text.schemas import MOST_TRACKED, REMARKS, Schema
from kt_service.text.tools import Tool

LONGEST_QUOTED_FAULT = 300
STRING_KEYWORDS = {"type", "enum", "pattern", "minLength", "maxLength", *REMARKS}
PYTHON_WORDS = {"boolean": '("True" | "False")', "null": '"None"'}
OTHER_KEY = r'/[^"<>\\\x00-\x1f]{1,256}/'


class ArgumentsGrammar:
    """What cannot be enforced is refused for a strict tool, and left to the model for any other."""

    def __init__(self, lark: Lark, faults: Faults, tool: Tool) -> None:
        self._faults = faults
        self._lark = lark
        self._tool = tool
        self._parameters = tool.parameters
        if tool.strict and (fault := faults.of(f"start: {_rule(tool.parameters.schema, lenient=False)}")):
            self._give_up(fault)

    def as_json(self) -> str:
        if not self._parameters.separable:
            return self._json(self._parameters.schema | {"type": "object"})

        def member(key: str | None, schema: Schema) -> str:
            if key is None:
                name = self._lark.terminal(f'"\\"" {self._other_key()} "\\""')
            else:
                name = quote(json.dumps(key, ensure_ascii=False))
            return f'{name} {GAP} ":" {GAP} {self._json(schema)} {GAP}'

        members = self._members(member, separator=f'"," {GAP}')
        return f'"{{" {GAP} {members} "}}"'

    def as_tags(self, tags: Tags) -> str:
        """Ends with a gap, unless it is empty."""
        if not self._parameters.separable:
            self._give_up(f"this model's syntax takes only a plain object of up to {MOST_TRACKED} properties")
        return self._members(partial(self._tag, tags), separator="")

    def _members(self, member: Callable[[str | None, Schema], str], separator: str) -> str:
        named, required, others = self._parameters.named, self._parameters.required, self._parameters.others
        rules = [self._lark.rule(member(key, named[key])) for key in sorted(named, key=lambda key: key not in required)]
        untracked = rules[MOST_TRACKED:] + ([] if others is None else [member(None, others)])
        other = self._lark.either(untracked) if untracked else None
        return self._lark.any_order(rules[:MOST_TRACKED], min(len(required), MOST_TRACKED), other, separator)

    def _other_key(self) -> str:
        named = " | ".join(map(quote, self._parameters.named))
        return self._lark.terminal(f"{OTHER_KEY} & ~({named})" if named else OTHER_KEY)

    def _tag(self, tags: Tags, key: str | None, schema: Schema) -> str:
        lark = self._lark
        name = lark.until(tags.key_end, self._other_key()) if key is None else lark.marker(tags.key_end, after=key)
        between = "".join(f" {GAP} {lark.marker(marker.strip())}" for marker in tags.before_value)
        padding = quote(tags.padding) if tags.padding else ""
        return f"{lark.marker(tags.before_key.strip())} {name}{between} {padding} {self._value(tags, schema)} {GAP}"

    def _value(self, tags: Tags, schema: Schema) -> str:
        lark, kinds = self._lark, self._parameters.kinds_of(schema)
        string_flag, json_flag = map(quote, tags.flags) if tags.flags else ("", "")
        branches = list(self._parameters.branches(schema)) or [{"type": "string"}]
        limits = [self._string_limits(tags, branch) for branch in branches if branch["type"] == "string"]
        options = []
        if None in limits:
            options.append(f"{string_flag} {lark.until(tags.value_end)}")
        elif limits:
            text = lark.terminal(" | ".join(f"({limit})" for limit in limits))
            options.append(f"{string_flag} {lark.until(tags.padding + tags.value_end, text)}")
        if (others := kinds - {"string"}) and (tags.flags or None not in limits):
            values = [self._json(schema | {"type": sorted(others)} if limits else schema)]
            if tags.pythonic:
                free = {branch["type"] for branch in branches if "enum" not in branch}
                values += [words for kind, words in PYTHON_WORDS.items() if kind in free]
            options.append(f"{json_flag} {lark.either(values)} {GAP} {lark.marker(tags.value_end)}")
        return lark.either(options)

    def _string_limits(self, tags: Tags, schema: Schema) -> str | None:
        """A terminal's body, or None for any string."""
        if unknown := sorted(schema.keys() - STRING_KEYWORDS):
            self._give_up(f"this model's syntax cannot hold a string to {unknown[0]!r}")
        schema, limits = with_usable_bounds(schema, lenient=not self._tool.strict), []
        if isinstance(listed := schema.get("enum"), list) and (words := [w for w in listed if isinstance(w, str)]):
            limits.append(f"({' | '.join(map(quote, words))})")
        if isinstance(pattern := schema.get("pattern"), str):
            before, after = ("" if pattern.startswith("^") else ANY_TEXT), ("" if pattern.endswith("$") else ANY_TEXT)
            limits.append(f"({before} /({regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')})/ {after})")
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if isinstance(least, int) and (most == "" or isinstance(most, int)) and (least, most) != (0, ""):
            limits.append(f"/(?s:.{{{least},{most}}})/")
        if not limits:
            return None
        body = " & ".join([*limits, lacking(tags.value_end)])
        if fault := self._fault_of(f"VALUE\nVALUE: {body}"):
            self._give_up(fault)
            return None
        return body

    def _json(self, schema: Schema) -> str:
        body = _rule(self._parameters.standalone(schema), lenient=not self._tool.strict)
        if fault := inexact_constant(body) or self._fault_of(body):
            self._give_up(fault)
            body = _rule({"type": sorted(self._parameters.kinds_of(schema))}, lenient=False)
        return self._lark.rule(body)

    def _fault_of(self, body: str) -> str:
        return self._faults.of(f"start: {body}") if self._tool.name in self._faults.doubted else ""

    def _give_up(self, fault: str) -> None:
        if self._tool.strict:
            reason = fault.splitlines()[0][:LONGEST_QUOTED_FAULT]
            problem = f"cannot be enforced ({reason}); change the schema, or leave out `strict`"
            raise RequestError(f"{self._tool.field}.parameters", problem)


def _rule(schema: Schema, *, lenient: bool) -> str:
    return json_rule(schema, {"coerce_one_of": True, "lenient": lenient})
