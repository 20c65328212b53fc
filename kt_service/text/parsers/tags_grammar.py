"""The grammar of one tool's arguments, in a syntax that writes them tag by tag.

A string may hold its own closing tag, so only the marker after that tag shows that it has ended. Barring that marker
would leave a piece of it in the string. So it is always allowed, and the model is set right afterwards: a call that
ends before its required arguments goes on with them, and a key that is opened with none left gives way to the end.
"""

from typing import NamedTuple

from kt_service.text.grammar.json_grammar import Property
from kt_service.text.grammar.lark import ANY_BYTES, ANY_TEXT, Lark, lacking, pattern, quote
from kt_service.text.grammar.schemas import Branch
from kt_service.text.parsers.reply import Tool
from kt_service.text.parsers.syntaxes import CallSyntax, Tags
from kt_service.text.parsers.tags import spellings, takes_any_text

KEY_TEXT = r'/[^"<>\\\x00-\x1f]{1,256}/'
# How the values of each type look, for telling them from a string with limits.
OUTLINES = {
    "integer": r"/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "array": r"/\[(?s:.*)\]/",
    "object": r"/\{(?s:.*)\}/",
}


class Ways(NamedTuple):
    """A value, with each marker that can follow it."""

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
        """From after the gap that follows the name, to the end of the call."""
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
