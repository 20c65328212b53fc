"""Writes a grammar in llguidance's Lark, out of markers and free text."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from json.encoder import encode_basestring

from llguidance import regex_to_lark

from kt_service.common.errors import RequestError

Check = Callable[[str, str], None]  # of a field's grammar, in another process: a schema can crash the compiler

ANY_TEXT = "/(?s:.*)/"
# For use under a negation, where llguidance sees at once that nothing is left. With ANY_TEXT it would have to search.
ANY_BYTES = r"(~/[^\s\S]/)"
LONGEST_GRAMMAR = 4 << 20  # characters
PATIENCE = 60.0  # seconds, for all the checks of one grammar


class Lark:
    """A grammar being written. Each method gives an expression, and keeps the rules that it needs.

    llguidance's lexer takes the longest lexeme that it can and never steps back. So whatever competes with free
    text, such as a marker with the white space before it, is written as one lexeme.
    """

    def __init__(self, field: str, token_ids: Mapping[str, int], special_ids: Collection[int]) -> None:
        """`token_ids` has the parts of markers that are tokens of their own. Text cannot match special ones."""
        self._field = field
        self._token_ids = token_ids
        self._special = [token for token, token_id in token_ids.items() if token_id in special_ids]
        self._tokens = re.compile(f"({'|'.join(map(re.escape, sorted(token_ids, key=len, reverse=True))) or '(?!)'})")
        self._faults: dict[str, str] = {}  # why each doubted part does not compile; nothing if it does
        self._begin()

    def write(self, start: Callable[[], str], check: Check) -> str:
        """The grammar that `start` writes. It runs again whenever a part that it has asked `fault_of` about fails."""
        deadline = time.monotonic() + PATIENCE

        def find_faults(parts: list[str]) -> dict[str, str]:
            if time.monotonic() > deadline:
                raise RequestError(self._field, f"takes over {PATIENCE:.0f} seconds to compile; simplify the schemas")
            try:
                check(self._field, "start: " + " | ".join(f"%lark {{\nstart: {part}\n}}" for part in parts))
            except RequestError as error:
                if half := len(parts) // 2:
                    return find_faults(parts[:half]) | find_faults(parts[half:])
                return {parts[0]: error.problem.removeprefix("cannot be compiled: ")}
            return dict.fromkeys(parts, "")

        while True:
            self._begin()
            grammar = "\n".join([f"start: {start()}", *self._lines]) + "\n"
            self._faults |= (found := find_faults(list(self._doubted)) if self._doubted else {})
            if not any(found.values()):
                return grammar

    def fault_of(self, body: str, *, is_terminal: bool = False) -> str:
        """Why a body that came from a caller's schema does not compile, as far as is known yet."""
        part = f"PART\nPART: {body}" if is_terminal else body
        if part not in self._faults:
            self._doubted[part] = None
        return self._faults.get(part, "")

    def rule(self, body: str, *, lazy: bool = False) -> str:
        return self._named("r", "[lazy]" if lazy else "", body)

    def terminal(self, body: str) -> str:
        return self._named("T", "", body)

    def either(self, options: Iterable[str]) -> str:
        body = " | ".join(dict.fromkeys(options))
        return body if body.isalnum() else self.rule(body)

    def once(self, key: object, write: Callable[[], str | None], instead: Callable[[], str]) -> str | None:
        """Writes one rule for a key, however often it is asked for, and also from within itself.

        `write` gives None if no text fits. If the rule has been referred to by then, it becomes `instead`.
        """
        if key in self._under_way:
            self._under_way[key] = name = self._under_way[key] or self.declare()
            return name
        if key not in self._keyed:
            self._under_way[key] = None
            self._keyed[key] = rule = write()
            if own_name := self._under_way.pop(key):
                self.define(own_name, rule or instead())
        return self._keyed[key]

    def declare(self, prefix: str = "r") -> str:
        """A name for a rule that refers to itself, to `define` later."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, head: str, *options: str) -> None:
        self._lines.append(f"{head}: " + "\n  | ".join(options))
        self._spend(len(self._lines[-1]))

    def is_token(self, marker: str) -> bool:
        return marker in self._token_ids

    def marker(self, marker: str, after: str = "") -> str:
        """`after` is a terminal's expression for what comes before the marker."""
        lead, *parts = self._tokens.split(marker)
        first = self.terminal(f"{after} {quote(lead)}") if after else quote(lead) if lead else ""
        rest = (quote(part) if at % 2 else f"<[{self._token_ids[part]}]>" for at, part in enumerate(parts) if part)
        return " ".join(filter(None, (first, *rest)))

    def until(self, *markers: str, text: str = ANY_TEXT, gap: str = "", unless: str = "") -> str:
        """`text` up to the first row of these markers, which a parser sees whether it is spelled out or has its tokens.

        `gap` may stand between the markers. The whole does not begin with `unless`.
        """

        def lexeme(*spelled: str) -> str:
            return not_beginning(f"{text} {f' {gap} '.join(map(quote, spelled))}", unless)

        options = [self.rule(lexeme(*markers), lazy=True)]
        # Only where it is needed: alone in a lexeme, a text of limited length can exhaust llguidance's lexer.
        for at, marker in enumerate(markers):
            if any(token in marker for token in self._special):
                lead = self._tokens.split(marker)[0]
                rest = [self.marker(marker.removeprefix(lead)), *(self.marker(m, gap) for m in markers[at + 1 :])]
                options.append(" ".join([self.terminal(lexeme(*markers[:at], lead)), *rest]))
                break
        return self.either(options)

    def _begin(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._keyed: dict[object, str | None] = {}
        self._under_way: dict[object, str | None] = {}  # with the name by which each refers to itself
        self._doubted: dict[str, None] = {}
        self._count = self._written = 0

    def _named(self, prefix: str, options: str, body: str) -> str:
        if name := self._names.get((prefix + options, body)):
            self._spend(len(body))
        else:
            name = self._names[prefix + options, body] = self.declare(prefix)
            self.define(name + options, body)
        return name

    def _spend(self, characters: int) -> None:
        """Repeats count too, since references can make a small schema a vast one."""
        self._written += characters
        if self._written > 2 * LONGEST_GRAMMAR:
            problem = f"would make a grammar of over {LONGEST_GRAMMAR} characters; simplify the schemas"
            raise RequestError(self._field, problem)


def quote(text: str) -> str:
    return encode_basestring(text).replace("\x7f", r"\u007f")


def pattern(source: str, ascii_classes: str = "") -> str:
    """A regular expression as a terminal's expression. The classes named by their letters match only ASCII."""
    return f"/{regex_to_lark(source, ascii_classes)}/"


def lacking(expression: str) -> str:
    return f"~({ANY_BYTES} {expression} {ANY_BYTES})"


def not_beginning(text: str, beginning: str) -> str:
    return f"({text}) & ~({beginning} {ANY_BYTES})" if beginning else text
