"""Parses every syntax of `syntaxes`: reasoning between two markers, then content with sections of calls in it."""

import re
from collections.abc import Collection

from kt_service.text.parsers.reply import (
    NAME_CHARACTERS,
    SPACE,
    Reading,
    ReplyParser,
    Sink,
    Tool,
    Trimmer,
    Turn,
    any_of,
)
from kt_service.text.parsers.syntaxes import GAP, ID_FIELD, CallSyntax, ReasoningSyntax
from kt_service.text.parsers.tags import BLANKS, TagsReader

NAME = re.compile(f"{NAME_CHARACTERS}*")
LINE_BREAKS = re.compile("\n*")


class MarkedParser(ReplyParser):
    def __init__(self, turn: Turn, reasoning: ReasoningSyntax | None, calls: CallSyntax | None) -> None:
        super().__init__(turn)
        self._reasoning_syntax = reasoning
        self._call_syntax = calls if turn.tools else None
        self._signs = calls.call_signs(turn.tools) if calls and turn.tools else {}
        self._answer = Trimmer(self._content.append, BLANKS if turn.tools else "")

    def _read(self) -> Reading[None]:
        opener = (yield from self._read_reasoning(self._reasoning_syntax)) if self._reasoning_syntax else None
        self._in_answer = True
        if syntax := self._call_syntax:
            while opener := opener or (yield from self._read_to_section()):
                yield from self._read_section(syntax, opener)
                opener = None
        self._answer.write(self._scanner.take_back())
        yield from self._scanner.until(self._answer.write)
        if not self._begun:
            self._answer.flush()

    def _read_reasoning(self, syntax: ReasoningSyntax) -> Reading[str | None]:
        """The opener of the calls that ended it, if any did: models sometimes forget to close their reasoning."""
        scanner, start = self._scanner, self._turn.start
        if start != "reasoning" and not (
            start == "undecided" and (yield from scanner.take(GAP + re.escape(syntax.opener)))
        ):
            return None
        if syntax.inline:
            self._answer.write(scanner.take_back() or syntax.opener + "\n")
            thought = self._answer
        else:
            scanner.commit()
            thought = Trimmer(self._reasoning.append, "\n")
            thought.skip_leading("\n")
        openers = self._call_syntax.openers if self._call_syntax else ()
        if (ending := (yield from self._read_prose(thought.write, [syntax.closer, *openers]))) in openers:
            return ending
        yield from scanner.span(LINE_BREAKS)
        closer = scanner.take_back()
        self._answer.write(closer if syntax.inline else "")
        return None

    def _read_prose(self, sink: Sink, markers: Collection[str]) -> Reading[str | None]:
        """Reads past the first of the markers, not counting an opener that no call follows."""
        scanner = self._scanner
        while (marker := (yield from scanner.until(sink, *markers))) in self._signs:
            if (yield from scanner.ahead(self._signs[marker])):
                break
            sink(scanner.take_back())
        return marker

    def _read_to_section(self) -> Reading[str | None]:
        """Reads past the next section's opener."""
        scanner = self._scanner
        if self._turn.answer_rule:  # inside a constrained answer, an opener is just text
            opener = yield from scanner.ahead(f"{GAP}(?:{any_of(*self._signs)})")
            return opener.strip() if opener and (yield from scanner.exactly(opener)) else None
        self._answer.write(scanner.take_back())
        return (yield from self._read_prose(self._answer.write, self._signs))

    def _read_section(self, syntax: CallSyntax, opener: str) -> Reading[None]:
        scanner = self._scanner
        more = opener == syntax.bare_opener or (yield from scanner.accept(*syntax.after_opener, *syntax.before_name))
        while more and (yield from self._read_call(syntax)) and syntax.closer:
            if (yield from scanner.accept(syntax.closer)):
                scanner.commit()
                return
            more = yield from scanner.accept(syntax.separator, *syntax.before_name)

    def _read_call(self, syntax: CallSyntax) -> Reading[bool]:
        """From its name on."""
        if not (tool := (yield from self._read_name(syntax))):
            return False
        self._begin_call(tool.name)
        self._answer.drop()
        self._answer.skip_leading(BLANKS)
        if syntax.tags:
            whole = yield from TagsReader(self._scanner, syntax, syntax.tags, tool, self._add_arguments).read()
        else:
            whole = yield from self._read_json(syntax)
        self._finished += whole
        return whole

    def _read_name(self, syntax: CallSyntax) -> Reading[Tool | None]:
        """Reads on to where the arguments begin."""
        scanner = self._scanner
        yield from scanner.span(SPACE)
        name = yield from scanner.span(NAME)
        if syntax.ids == "numbered":
            name = name.rpartition(":")[0]
        if not (yield from scanner.accept(syntax.name_end, *syntax.before_arguments)):
            return None
        yield from scanner.span(SPACE)
        following = yield from scanner.peek()  # at the end, the name may be the start of a longer one
        return self._turn.tools.get(name) if following == "{" or (syntax.tags and following) else None

    def _read_json(self, syntax: CallSyntax) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from scanner.brackets(self._add_arguments)):
            return False
        if syntax.ids == "nine letters" and (yield from scanner.accept(*ID_FIELD)):
            yield from scanner.name('"')
        if whole := (yield from scanner.accept(*syntax.after_arguments)):
            scanner.commit()
        return whole
