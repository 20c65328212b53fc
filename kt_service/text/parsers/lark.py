"""Writes a grammar in llguidance's Lark, out of markers and free text."""

import json
import re
from collections.abc import Collection, Iterable, Mapping

from kt_service.errors import RequestError
from kt_service.text.grammar import LONGEST_GRAMMAR

ANY_TEXT = "/(?s:.*)/"
GAP = "GAP?"  # between markers: bounded, so that a model cannot stay in it


class Lark:
    """Each method gives an expression, and keeps the rules that it needs."""

    def __init__(self, token_ids: Mapping[str, int], special_ids: Collection[int]) -> None:
        """`token_ids` has the parts of markers that are tokens of their own. Text cannot match special ones."""
        self._token_ids = token_ids
        self._special = [token for token, token_id in token_ids.items() if token_id in special_ids]
        self._tokens = re.compile(f"({'|'.join(map(re.escape, sorted(token_ids, key=len, reverse=True))) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._written = 0  # characters, with repeats: references can make a small schema a vast one
        self._lines = [r"GAP: /[ \t\r\n]{1,20}/"]

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines]) + "\n"

    def rule(self, body: str, *, lazy: bool = False) -> str:
        return self._define("r", "[lazy]" if lazy else "", body)

    def terminal(self, body: str) -> str:
        return self._define("T", "", body)

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def marker(self, marker: str, after: str = "") -> str:
        """`after` is plain text before the marker. They make one lexeme, since the lexer never steps back."""
        parts = self._tokens.split(marker)
        parts[0] = after + parts[0]
        return " ".join(f"<[{self._token_ids[p]}]>" if at % 2 else quote(p) for at, p in enumerate(parts) if p)

    def markers(self, *markers: str) -> str:
        """With a gap after each."""
        return " ".join(f"{self.marker(marker)} {GAP}" for marker in map(str.strip, markers) if marker)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """`text` up to the first `marker`, which a parser sees whether it is spelled out or has its tokens."""
        options = [self.rule(f"{text} {quote(marker)}", lazy=True)]
        # Only where it is needed: alone in a lexeme, a text of limited length can exhaust llguidance's lexer.
        if any(token in marker for token in self._special):
            lead = self._tokens.split(marker)[0]
            before = self.terminal(f"{text} {quote(lead)}" if lead else text)
            options.append(f"{before} {self.marker(marker.removeprefix(lead))}")
        return self.either(options)

    def text(self, without: Iterable[str] = ()) -> str:
        return self.terminal(" & ".join([ANY_TEXT, *map(lacking, without)]))

    def any_order(self, named: list[str], required: int, other: str | None, separator: str) -> str:
        """Each of `named` at most once, the first `required` of them surely, and any number of `other`."""
        item, rest = f"item{len(self._lines)}", f"rest{len(self._lines)}"
        options = [f"{member} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(named)]
        options += [f"{other} {rest}::_"] if other else []
        if not options:
            return ""
        if_left = "" if other else f" %if not(is_ones([0:{len(named)}]))"
        if_done = f" %if is_ones([0:{required}])" if required else ""
        self._lines.append(f"{item}::_ : " + "\n  | ".join(options))
        self._lines.append(f'{rest}::_ : {separator} {item}::_{if_left}\n  | ""{if_done}')
        return self.rule(f"{item}::0x0") + ("" if required else "?")

    def _define(self, prefix: str, options: str, body: str) -> str:
        self._written += len(body)
        if self._written > 2 * LONGEST_GRAMMAR:
            raise RequestError(
                "tools", f"make a grammar of over {LONGEST_GRAMMAR} characters; send fewer or simpler ones"
            )
        if not (name := self._names.get((prefix + options, body))):
            name = self._names[prefix + options, body] = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{name}{options}: {body}")
        return name


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lacking(text: str) -> str:
    return f"~({ANY_TEXT} {quote(text)} {ANY_TEXT})"
