"""The reader and the grammar of Gemma's arguments: JSON, but with bare keys, and raw strings between two delimiters.

The template writes every key bare. The model puts those that are no identifiers in quotes or delimiters.
"""

import re

from kt_service.text.grammar.json_grammar import JsonGrammar, Property
from kt_service.text.grammar.lark import ANY_TEXT, Lark, lacking, quote
from kt_service.text.grammar.schemas import Branch
from kt_service.text.parsers.reply import SPACE, Reading, Scanner, Sink, Tool
from kt_service.text.parsers.tags import quoted

CLOSERS = {"{": "}", "[": "]"}
QUOTES = ('"', "'")
WORD = re.compile(r"[A-Za-z0-9.+-]*")
SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null")
VALUE_START = r"[ \t\r\n]*(?:[-0-9<{\[]|true|false|null)"  # a colon before anything else is part of a bare key
# For a key that the schema does not name. If it could hold a colon, a value that lacks its delimiter would extend it.
BARE_KEY = r"/[^\s:,'<{}\[\]]([^:,<{}\[\]]*[^\s:,<{}\[\]])?/"


class DelimitedReader:
    """Reads one call's arguments, and passes them on as a JSON object."""

    def __init__(self, scanner: Scanner, delimiter: str, sink: Sink) -> None:
        self._scanner, self._delimiter, self._sink = scanner, delimiter, sink

    def read(self) -> Reading[bool]:
        """Reads past the object that begins here, and tells whether it is whole."""
        scanner, closers = self._scanner, []
        while True:
            yield from scanner.span(SPACE)
            if (bracket := (yield from scanner.peek())) in CLOSERS:
                yield from scanner.exactly(bracket)
                self._pass_on(bracket)
                closers.append(CLOSERS[bracket])
            elif not (yield from self._read_scalar()):
                return False
            is_first = bracket in CLOSERS
            while (yield from scanner.accept(closers[-1])):
                self._pass_on(closers.pop())
                is_first = False
                if not closers:
                    return True
            if not is_first:
                if not (yield from scanner.accept(",")):
                    return False
                self._pass_on(", ")
            if closers[-1] == "}":
                if (key := (yield from self._read_key())) is None:
                    return False
                self._pass_on(f"{quoted(key)}: ")

    def _read_key(self) -> Reading[str | None]:
        """Reads past the key's colon."""
        scanner = self._scanner
        for mark in (self._delimiter, *QUOTES):
            if (yield from scanner.accept(mark)):
                key = yield from scanner.name(mark)
                return key if (yield from scanner.accept(":")) else None
        parts = []
        while (part := (yield from scanner.name(":"))) is not None:
            parts.append(part)
            if (yield from scanner.ahead(VALUE_START)):
                return ":".join(parts)
        return None

    def _read_scalar(self) -> Reading[bool]:
        scanner = self._scanner
        if (yield from scanner.exactly(self._delimiter)):
            self._pass_on('"')
            is_whole = bool((yield from scanner.until(lambda text: self._sink(quoted(text)[1:-1]), self._delimiter)))
            word = '"'
        else:
            word = yield from scanner.span(WORD)
            is_whole = bool(SCALAR.fullmatch(word))
        if is_whole:
            self._pass_on(word)
        return is_whole

    def _pass_on(self, text: str) -> None:
        self._scanner.commit()
        self._sink(text)


class DelimitedGrammar(JsonGrammar):
    """The delimiter shows a value's type, so only keys and strings differ from JSON's."""

    _key_text = r'/[^"\\\x00-\x1f]+/'

    def __init__(self, lark: Lark, delimiter: str, tool: Tool) -> None:
        super().__init__(lark, tool.parameters, tool.leniency)
        self._delimiter = delimiter

    def _key(self, member: Property) -> str:
        lark, key = self._lark, member.key
        if key is None:
            text = lark.terminal(member.text)
            forms = [f"({text} & {BARE_KEY})"]
            forms += [f"{mark} ({text} & {lacking(mark)}) {mark}" for mark in map(quote, QUOTES)]
        else:
            text = quote(key)
            forms = [text] if re.match(r"""[^\s"'<}]""", key) and not re.search(f":{VALUE_START}", key) else []
            forms += [quote(mark + key + mark) for mark in QUOTES if mark not in key]
        plain = [lark.terminal(f'({" | ".join(forms)}) ":" {self._gap}')] if forms else []
        return lark.either([*plain, f"{self._delimited(text)} {self._colon}"])

    def _scalar(self, branch: Branch) -> str | None:
        if branch.kind != "string":
            return super()._scalar(branch)
        if (limit := self.text_of(branch)) is None:
            return self._delimited(ANY_TEXT)
        return self._delimited(self._lark.terminal(f"({limit}) & {lacking(quote(self._delimiter))}"))

    def _delimited(self, text: str) -> str:
        lark = self._lark
        return lark.rule(f"{lark.marker(self._delimiter)} {lark.until(self._delimiter, text=text)}")
