"""The reader and the grammar of arguments that are written tag by tag, with types that only the tool's schema shows.

A string may hold its own closing tag, so only the marker after that tag shows that it has ended. Barring that marker
would leave a piece of it in the string. So it is always allowed, and the model is set right afterwards: a call that
ends before its required arguments goes on with them, and a key that is opened with none left gives way to the end.
"""

import json
import re
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple, NoReturn

from kt_service.text.grammar.json_grammar import Property
from kt_service.text.grammar.lark import ANY_BYTES, ANY_TEXT, Lark, lacking, pattern, quote
from kt_service.text.grammar.schemas import KINDS, Branch, Parameters, kind_of
from kt_service.text.parsers.reply import SPACE, Reading, Scanner, Sink, Tool, any_of
from kt_service.text.parsers.syntaxes import GAP, CallSyntax, Tags

FLAGGED = ([Branch("string")], [Branch(kind) for kind in sorted(KINDS - {"string"})])  # what `Tags.flags` stand for
BLANKS = " \t\r\n"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
KEY_TEXT = r'/[^"<>\\\x00-\x1f]{1,256}/'
# How the values of each type look, for telling them from a string with limits.
OUTLINES = {
    "integer": r"/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "array": r"/\[(?s:.*)\]/",
    "object": r"/\{(?s:.*)\}/",
}


class TagsReader:
    """Reads one call's arguments and passes them on as a JSON object. Keys may follow its end, and the end a key."""

    def __init__(self, scanner: Scanner, syntax: CallSyntax, tags: Tags, tool: Tool, sink: Sink) -> None:
        self._scanner, self._syntax, self._tags, self._sink = scanner, syntax, tags, sink
        self._parameters = tool.parameters
        self._written: dict[str, list[str]] = {}  # the text of each value
        self._held: list[str] = []  # the keys whose type depends on the other arguments
        self._separator = ""

    def read(self) -> Reading[bool]:
        """Reads to the call's end, and tells whether it is whole."""
        scanner, markers = self._scanner, (self._tags.before_key, *self._syntax.after_arguments)
        key_opener, closer, *tail = (GAP + re.escape(marker.strip()) for marker in markers)
        self._sink("{")
        while True:
            if has_ended := (yield from scanner.take(closer)):
                for marker in tail:
                    yield from scanner.take(marker)
                scanner.commit()
            if not (yield from scanner.take(key_opener)):
                break
            if not (yield from scanner.ahead(closer)) and not (yield from self._read_argument()):
                return False
        if has_ended:  # a call that was cut off must not look whole
            self._add_held()
            self._sink("}")
        return has_ended

    def _read_argument(self) -> Reading[bool]:
        scanner, tags = self._scanner, self._tags
        key = yield from scanner.name(tags.key_end)
        if key is None or not (yield from scanner.accept(*tags.before_value)):
            return False
        if not tags.flags:
            readings = self._parameters.readings(key)
        elif (yield from scanner.accept(tags.flags[0])):
            readings = [FLAGGED[0]]
        elif (yield from scanner.accept(tags.flags[1])):
            readings = [FLAGGED[1]]
        else:
            return False
        yield from scanner.exactly(tags.padding)
        scanner.commit()
        parts = self._written[key] = []
        kinds = {frozenset(branch.kind for branch in reading) for reading in readings}
        if is_held := len(kinds) > 1 and any("string" in some for some in kinds):
            self._held.append(key)
        else:
            self._add_key(key)
        branches = [branch for reading in readings for branch in reading]
        if is_whole := (yield from self._read_value(branches, parts, (lambda _: None) if is_held else self._sink)):
            scanner.commit()
        return is_whole

    def _read_value(self, branches: list[Branch], parts: list[str], sink: Sink) -> Reading[bool]:
        """Keeps the value's text in `parts`, and passes its JSON on, as it comes if its type is clear."""
        scanner, kinds = self._scanner, {branch.kind for branch in branches}

        def pass_on(text: str) -> None:
            parts.append(text)
            sink(quoted(text)[1:-1] if kinds == {"string"} else text)

        if kinds == {"string"}:
            sink('"')
            is_whole = yield from self._read_text(branches, pass_on)
            sink('"' * is_whole)
            return is_whole
        if "string" not in kinds:
            yield from scanner.span(SPACE)
        if kinds & {"object", "array"} and not takes_any_text(branches) and (yield from scanner.peek()) in ("{", "["):
            scanner.commit()
            return (yield from scanner.brackets(pass_on)) and (yield from scanner.accept(self._tags.value_end))
        is_whole = yield from self._read_text(branches, parts.append)
        text = "".join(parts)
        sink(typed(text, branches, self._tags.pythonic) if is_whole else quoted(text)[:-1])
        return is_whole

    def _read_text(self, branches: list[Branch], sink: Sink) -> Reading[bool]:
        """Reads an unquoted value, and its closing tag."""
        tag, listed = self._tags.value_end, (value for branch in branches for value in branch.values or ())
        may_hold_tag = takes_any_text(branches) or any(tag in str(value) for value in listed)
        end = self._syntax.string_end if may_hold_tag else any_of(self._tags.padding + tag, tag)
        return bool((yield from self._scanner.up_to(sink, end))) and (yield from self._scanner.accept(tag))

    def _add_held(self) -> None:
        written, pythonic = {key: "".join(parts) for key, parts in self._written.items()}, self._tags.pythonic
        for key in self._held:
            self._add_key(key)
            self._sink(typed(written[key], reading_among(self._parameters, key, written, pythonic), pythonic))

    def _add_key(self, key: str) -> None:
        self._sink(f"{self._separator}{quoted(key)}: ")
        self._separator = ", "


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def spellings(branch: Branch, pythonic: bool) -> list[str]:
    """Lists the ways to write a branch's values, if they can be listed."""
    words = [json.dumps(value) for value in branch.values or ALL_VALUES.get(branch.kind) or ()]
    return words + [python for python, word in PYTHON_WORDS.items() if pythonic and word in words]


def takes_any_text(branches: list[Branch]) -> bool:
    """Whether the value may be a string that is not from a list."""
    return any(branch.kind == "string" and not branch.values for branch in branches)


def reading_among(parameters: Parameters, key: str, written: Mapping[str, str], pythonic: bool) -> list[Branch]:
    """What an argument may be in the first shape that takes all that the call has `written`."""

    def takes(shape: Branch) -> bool:
        known = (name for name in written if name in shape.declared)
        return shape.required.keys() <= written.keys() and all(
            _fitting(written[name], parameters.branches(*shape.member(name)), pythonic) for name in known
        )

    shape = next((shape for shape in parameters.shapes if key in shape.declared and takes(shape)), None)
    return parameters.branches(*shape.member(key)) if shape else list(chain(*parameters.readings(key)))


def typed(text: str, branches: list[Branch], pythonic: bool) -> str:
    """The value in JSON: a string, unless it reads as something else that the branches allow."""
    if fitting := _fitting(text, branches, pythonic):
        return fitting
    may_be_string = any(branch.kind == "string" for branch in branches)
    word = _as_json(text.strip(BLANKS), pythonic=True)
    return word if not may_be_string and _parsed(word) else quoted(text)


def _fitting(text: str, branches: list[Branch], pythonic: bool) -> str | None:
    if any(text in (branch.values or ()) for branch in branches):
        return quoted(text)
    is_free = takes_any_text(branches)
    word = _as_json(text if is_free else text.strip(BLANKS), pythonic)
    for value in _parsed(word) if word == word.strip(BLANKS) else ():
        kinds = {kind_of(value), "number"} if kind_of(value) == "integer" else {kind_of(value)} - {"string"}
        if any(branch.kind in kinds and (not branch.values or value in branch.values) for branch in branches):
            return word
    return quoted(text) if is_free else None


def _as_json(word: str, pythonic: bool) -> str:
    return PYTHON_WORDS.get(word, word) if pythonic else word


def _parsed(word: str) -> list[Any]:
    """The value, alone in a list that is empty if the word is not JSON."""
    try:
        return [json.loads(word, parse_constant=_refuse)]
    except (ValueError, RecursionError):
        return []


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


class Ways(NamedTuple):
    """The two rules for a value: one that goes on to the next key, and one that ends the call."""

    to_key: str
    to_end: str


class TagsGrammar:
    def __init__(self, lark: Lark, syntax: CallSyntax, tags: Tags, tool: Tool) -> None:
        self._lark, self._syntax, self._tags = lark, syntax, tags
        self._parameters, self._json = tool.parameters, tool.grammar(lark)
        self._gap, self._key = lark.terminal(pattern(tags.gap)), tags.before_key.strip()
        self._closer, *self._tail = map(str.strip, syntax.after_arguments)
        self._maybe_tail = "".join(f" ({lark.marker(marker, self._gap)})?" for marker in self._tail)

    def arguments(self) -> str:
        """Gives the rule from after the gap that follows the name, to the end of the call."""
        shapes = [rule for shape in self._parameters.shapes if (rule := self._shape(shape))]
        return self._json.settled(self._lark.either(shapes) if shapes else None, lambda: self._shape(Branch("object")))

    def _shape(self, shape: Branch) -> str | None:
        lark = self._lark
        order = self._json.members(shape, KEY_TEXT, self._value)
        if not order:
            return None
        end = lark.marker(self._closer) + self._maybe_tail
        starts = [] if shape.required or shape.bounds("Properties")[0] else [end]
        if order.transitions:
            keyed, ended = lark.declare(), lark.declare()
            options = [f"{end} {ended}::_ %if {order.may_end}"]
            for (member, ways), move in order.transitions:
                name = self._name(member)
                options.append(f"{name} {ways.to_key} {keyed}::{move.parameter} %if {move.condition}")
                options.append(f"{name} {ways.to_end} {ended}::{move.parameter} %if {move.condition}")
            lark.define(f"{keyed}::_", *options)
            resumed = f"{lark.marker(self._key, self._gap)} {keyed}::_ %if not({order.may_end})"
            lark.define(f"{ended}::_", f'"" %if {order.may_end}', resumed)
            starts.append(f"{lark.marker(self._key)} {keyed}::0x0")
        return lark.either(starts)

    def _name(self, member: Property) -> str:
        lark, tags = self._lark, self._tags
        name = lark.until(tags.key_end, text=lark.terminal(member.text) if member.key is None else quote(member.key))
        between = [lark.marker(marker.strip(), self._gap) for marker in tags.before_value]
        return lark.rule(" ".join([name, *between]))

    def _value(self, member: Property) -> Ways | None:
        tags, branches = self._tags, self._parameters.branches(*member.parts)
        strings = [branch for branch in branches if branch.kind == "string"]
        others = [branch for branch in branches if branch.kind != "string"]
        limits = [self._json.text_of(branch) for branch in strings]
        # Without a flag, the text alone shows a value's type, and the lexer would never let go of a possible string.
        rivals = [branches] if member.key is None else self._parameters.readings(member.key)
        if not tags.flags and any(map(takes_any_text, rivals)):
            limits, others = limits + [self._outline(branch) for branch in others], []
        string_flag, json_flag = tags.flags or (tags.padding, tags.padding)
        options = [(string_flag, self._string(limits))] if limits else []
        options += [(json_flag, ways)] if (ways := self._typed(others)) else []
        if not options:
            return None
        return Ways(*(self._lark.either(f"{quote(flag)} {ways[way]}" for flag, ways in options) for way in (0, 1)))

    def _outline(self, branch: Branch) -> str:
        return " | ".join(map(quote, spellings(branch, self._tags.pythonic))) or OUTLINES[branch.kind]

    def _string(self, limits: list[str | None]) -> Ways:
        lark, tags = self._lark, self._tags
        padding = quote(tags.padding)
        padded, either = f"{ANY_TEXT} {padding}", ANY_TEXT
        if None not in limits:
            allowed = " | ".join(f"({limit})" for limit in limits)
            either = text = lark.terminal(f"({allowed}) & {lacking(pattern(self._syntax.string_end))}")
            padded = f"{text} {padding}"
            if tags.padding:
                either = lark.terminal(f"{padded} | {text} & ~({ANY_BYTES} {padding})")
        ends = [lark.until(tags.value_end, self._closer, text=padded, gap=self._gap) + self._maybe_tail]
        if tags.padding:
            ends.append(lark.until(tags.value_end, self._closer, *self._tail, text=either, gap=self._gap))
        return Ways(lark.until(tags.value_end, self._key, text=either, gap=self._gap), lark.either(ends))

    def _typed(self, branches: list[Branch]) -> Ways | None:
        lark = self._lark
        if not (as_json := self._json.any_of(branches)):
            return None
        words = (word for branch in branches if branch.kind in ("boolean", "null") for word in spellings(branch, True))
        value = lark.either([as_json, *map(quote, words)]) if self._tags.pythonic else as_json
        closed = f"{value} {lark.marker(self._tags.value_end, self._gap)}"
        to_end = f"{closed} {lark.marker(self._closer, self._gap)}{self._maybe_tail}"
        return Ways(f"{closed} {lark.marker(self._key, self._gap)}", to_end)
