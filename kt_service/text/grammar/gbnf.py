"""Turns GBNF, the EBNF of llama.cpp and SGLang, into Lark.

llguidance's parser reads it, but its own `gbnf_to_lark` would give other languages. That garbles `\\u` escapes, reads
classes and `.` as Rust does, confuses names that differ in case, and makes terminals that swallow what follows them.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as gbnf

from kt_service.common.errors import RequestError
from kt_service.text.grammar.lark import quote

ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|([abfnrtv0e\W_]))")
CONTROLS = dict(zip("abfnrtv0e", "\a\b\f\n\r\t\v\0\x1b", strict=True))


def gbnf_to_lark(text: str) -> str:
    """A grammar without recursion becomes one terminal, which llguidance matches far faster.

    In any other, each terminal is one character. Its lexer never gives text back, so a longer one, such as `[ \\n]*`
    before a newline, could leave the output with no way to end.
    """
    try:
        rules = {name: rule.alternatives.simplify() for name, rule in _Parser().parse(text).items()}
        recursive = _has_recursion(rules)
        names = {name: f"{'r' if recursive else 'T'}{number}" for number, name in enumerate(rules)}
        lines = [f"{names[name]}: {_expression(body, names, recursive)}" for name, body in rules.items()]
        return "\n".join([f"start: {names['root']}", *lines])
    except RecursionError:
        raise RequestError("ebnf", "is nested too deeply; flatten it") from None
    except (gbnf.GbnfToLarkError, ValueError, KeyError) as error:
        fault = f"there is no rule {error}" if isinstance(error, KeyError) else str(error)
        raise RequestError("ebnf", f"is not a valid GBNF grammar: {fault:.300}") from None


class _Parser(gbnf.GrammarParser):
    """Gives literals as their plain text. It also lets a line begin with `|`, as SGLang does."""

    def _parse_literal(self, pos: gbnf.Position) -> tuple[gbnf.ASTNode, gbnf.Position]:
        characters, pos = self._until('"', pos.advance())
        return gbnf.LiteralNode("".join(character for character, _ in characters)), pos

    def _parse_char_class(self, pos: gbnf.Position) -> tuple[gbnf.ASTNode, gbnf.Position]:
        negated = pos.peek(2) == "[^"
        characters, pos = self._until("]", pos.advance(1 + negated))
        parts = [rf"\x{{{ord(character):x}}}" for character, _ in characters]
        at = 1
        while at < len(parts) - 1:
            if characters[at] == ("-", False):
                parts[at] = "-"
                at += 2
            at += 1
        return gbnf.RegexNode(f"[{'^' * negated}{''.join(parts)}]"), pos

    def _parse_sequence(self, pos: gbnf.Position, is_nested: bool) -> tuple[gbnf.SequenceNode, gbnf.Position]:
        sequence, pos = super()._parse_sequence(pos, is_nested)
        following = self._skip_space(pos, allow_newlines=True)
        return sequence, following if following.current() == "|" else pos

    def _until(self, closing: str, pos: gbnf.Position) -> tuple[list[tuple[str, bool]], gbnf.Position]:
        """Each character, and whether it was escaped."""
        characters = []
        while (character := pos.current()) != closing:
            if escape := ESCAPE.match(pos.text, pos.pos):
                digits = escape[1] or escape[2] or escape[3]
                if digits and (int(digits, 16) > 0x10FFFF or 0xD800 <= int(digits, 16) <= 0xDFFF):
                    raise gbnf.GbnfToLarkError(pos, "Not a character")
                character = chr(int(digits, 16)) if digits else CONTROLS.get(escape[4], escape[4])
            elif character in ("", "\\"):
                raise gbnf.GbnfToLarkError(pos, "Unknown escape" if character else f"Expected {closing}")
            characters.append((character, bool(escape)))
            pos = pos.advance(len(escape[0]) if escape else 1)
        return characters, pos.advance()


def _expression(node: gbnf.ASTNode, names: dict[str, str], by_character: bool) -> str:
    match node:
        case gbnf.LiteralNode(value):
            return " ".join(map(quote, value)) if value and by_character else quote(value)
        case gbnf.RegexNode(pattern):
            return "/(?s:.)/" if pattern == "." else f"/{pattern}/"
        case gbnf.RuleRefNode(name):
            return names[name]
        case gbnf.RepetitionNode(_, 0, 0):
            return '""'
        case gbnf.RepetitionNode(inner, least, most):
            return f"({_expression(inner, names, by_character)}){{{least},{'' if most is None else most}}}"
    parts = [_expression(child, names, by_character) for child in node.children()]
    return (" ".join(parts) or '""') if isinstance(node, gbnf.SequenceNode) else f"({' | '.join(parts)})"


def _has_recursion(rules: dict[str, gbnf.ASTNode]) -> bool:
    try:
        TopologicalSorter({name: set(_references(body)) for name, body in rules.items()}).prepare()
    except CycleError:
        return True
    return False


def _references(node: gbnf.ASTNode) -> Iterator[str]:
    if isinstance(node, gbnf.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)
