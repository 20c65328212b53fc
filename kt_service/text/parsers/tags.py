"""Reads the arguments of a call that is written tag by tag, and passes them on as a JSON object."""

import re

from kt_service.text.grammar.schemas import KINDS, Branch
from kt_service.text.parsers.scanner import SPACE, Reading, Scanner, Sink, any_of
from kt_service.text.parsers.syntaxes import GAP, CallSyntax, Tags
from kt_service.text.parsers.tools import Tool
from kt_service.text.parsers.values import quoted, reading_among, takes_any_text, typed

FLAGGED = ([Branch("string")], [Branch(kind) for kind in sorted(KINDS - {"string"})])  # what `Tags.flags` stand for


class TagsReader:
    """Reads one call. Keys may follow its end, and the end an opened key: `tags_grammar` says why."""

    def __init__(self, scanner: Scanner, syntax: CallSyntax, tags: Tags, tool: Tool, sink: Sink) -> None:
        self._scanner, self._syntax, self._tags, self._sink = scanner, syntax, tags, sink
        self._parameters = tool.parameters
        self._written: dict[str, list[str]] = {}  # the text of each value
        self._held: list[str] = []  # the keys whose type depends on the other arguments
        self._separator = ""

    def read(self) -> Reading[bool]:
        """Whether the call is whole."""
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
        """An unquoted value, and its closing tag."""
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
