"""Checks stop patterns, which have the syntax of Python's `re`, and spells them for the `regex` package.

That package reads more into some characters, and unrolls counted repeats as it compiles, without any limit.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

MAX_SIZE = 512  # characters, classes and assertions, with repeats unrolled
# The assertions, by what they look at. `$` is LINE_END under the flag m, and TEXT_END otherwise.
TEXT_END, LINE_END, WORD_EDGES = r"\Z", "(?m:$)", (r"\b", r"\B")
ASSERTIONS = ("^", r"\A", TEXT_END, LINE_END, *WORD_EDGES)

TOKEN = re.compile(
    r"""
      (?P<comment> \(\?\# (?:\\.|[^\\)])* \) )
    | (?P<flags> \(\? [a-z]+ \) )
    | (?P<group> \( (?: \?P<[^>]*> | \? (?P<on>[a-z]*) (?:-(?P<off>[a-z]+))? : | (?!\?) ) )
    | (?P<repeat> [*+?] | \{ (?!\}) (?P<least>[0-9]*) (?:,[0-9]*)? \} ) (?P<manner>[?+]?)
    | (?P<set> \[ \^?+ \]?+ (?:\\.|[^\\\]])* \] )
    | (?P<escape> \\ (?: N\{[^}]*\} | x.{2} | u.{4} | U.{8} | [0-7]{3} | 0[0-7]? | [^1-9] ) )
    | (?P<unsupported> \(\? | \\ )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
VERBOSE_FILLER = re.compile(r"(?:[ \t\n\r\v\f]|#(?:\\.|[^\\\n])*)*", re.DOTALL)


@dataclass
class _Group:
    flags: set[str]
    size: int = 0
    last_size: int = 0  # of what a repeat would apply to

    def add(self, size: int) -> None:
        self.size, self.last_size = self.size + size, size

    @property
    def opening(self) -> str:
        """With every flag, since `regex` lets no group inherit the flag a."""
        on, off = "".join(sorted(self.flags & set("aims"))), "".join(sorted(set("ims") - self.flags))
        return f"(?{on}{'u' * ('a' not in on)}{off and '-'}{off}:"


def spelled(patterns: Sequence[str]) -> list[str]:
    """The parts of one pattern that matches what any of them does. Raises what `re.compile` does."""
    parts, size = [], 0
    for pattern in patterns:
        flags = re.compile(pattern).flags
        whole = _Group({letter for letter in "aimsx" if flags & re.RegexFlag[letter.upper()]})
        parts += ["|", whole.opening, *_parts(pattern, whole), ")"]
        size += whole.size
    if size > MAX_SIZE:
        raise re.error(f"with its repeats written out it is over {MAX_SIZE} long; shorten it, or use * for counts")
    if any(part.startswith("(?a") for part in parts):  # `regex` guesses a match's first character without that flag
        parts += ["|", "(?s:.(?!).)"]
    return parts[1:] or ["(?!)"]  # without patterns, nothing matches


def _parts(pattern: str, whole: _Group) -> Iterator[str]:
    """Of a valid pattern. Its size is added to `whole`."""
    groups, position = [whole], 0
    while token := _next_token(pattern, position, groups[-1]):
        text, position, group = token[0], token.end(), groups[-1]
        if token["unsupported"] or token["manner"] == "+":
            raise re.error("lookaround, backreferences, atomic groups and possessive repeats are not supported")
        if token["group"]:
            on, off = token["on"] or "", token["off"] or ""
            groups.append(_Group(group.flags.difference(off, "a" * ("u" in on)).union(on)))
            yield groups[-1].opening
        elif text == ")":
            size = groups.pop().size
            groups[-1].add(max(size, 1))
            yield text
        elif token["repeat"]:
            group.size += group.last_size * int(token["least"] or token["repeat"] == "+")
            yield token["repeat"]  # being lazy changes no stop, and makes `regex` see partial matches where none are
        elif not (token["comment"] or token["flags"]):
            group.add(1)
            yield _atom(token, group)


def _next_token(pattern: str, position: int, group: _Group) -> re.Match[str] | None:
    filler = VERBOSE_FILLER.match(pattern, position) if "x" in group.flags else None
    return TOKEN.match(pattern, filler.end() if filler else position)


def _atom(token: re.Match[str], group: _Group) -> str:
    if token["set"]:  # `regex` would take an inner bracket for the start of a POSIX class
        return "[" + re.sub(r"(?s)(\\.)|\[", lambda inner: inner[1] or r"\[", token[0][1:])
    if token[0] == "$":
        return LINE_END if "m" in group.flags else TEXT_END
    return token[0] if token["escape"] or token[0] in ".^|" else re.escape(token[0])
