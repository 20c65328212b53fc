"""Searches growing text for stop patterns, within a budget of time for each character.

They have the syntax of Python's `re`, but only the `regex` package finds partial matches. That package reads more into
some characters, and unrolls counted repeats without any limit, so each pattern is first checked and spelled anew.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import regex

from kt_service.common.errors import RequestError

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
# CPU seconds of the thread that all requests share: for one call of `regex`, and on average for a character.
MATCHING = 0.02, 100e-6  # ordinary patterns take about 5e-6
RELEASING = 0.005, 15e-6
TOO_SLOW = "takes too long on this output; avoid repeats that can match the same text in many ways, such as (a|aa)+"
# These fail at the end of the text so far, where the next character may yet break them.
ONCE_CERTAIN = {LINE_END: r"(?=\n)", **{edge: rf"{edge}(?!\Z)" for edge in WORD_EDGES}}
ANY = "(?s:.)"


@dataclass
class _Group:
    flags: set[str]
    size: int = 0
    last_size: int = 0  # of what a repeat would apply to

    def add(self, size: int) -> None:
        self.size, self.last_size = self.size + size, size

    @property
    def opening(self) -> str:
        """Opens the group with every flag, since `regex` lets no group inherit the flag a."""
        on, off = "".join(sorted(self.flags & set("aims"))), "".join(sorted(set("ims") - self.flags))
        return f"(?{on}{'u' * ('a' not in on)}{off and '-'}{off}:"


def spelled(patterns: Sequence[str]) -> list[str]:
    """Gives the parts of one pattern that matches what any of them does. Raises what `re.compile` does."""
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
    """Spells a valid pattern part by part, and adds its size to `whole`."""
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


class Match(NamedTuple):
    """Matches are ordered so that the least is the one to stop at."""

    known_at: int  # its end, or one more if it hangs on the next character
    end: int
    start: int


class _Ending:
    """Finds matches that end where the text does, or `lag` characters before."""

    def __init__(self, source: str, lag: int = 0) -> None:
        self.lag = lag
        self.any = _compile(f"(?r){source}{ANY * lag}").match  # backwards, so it mostly fails at the first character
        self.longest = _compile(rf"{source}{ANY * lag}\Z").search


class Patterns:
    """A set of stop patterns, compiled once and shared by all requests that have them."""

    def __init__(self, patterns: Sequence[str]) -> None:
        parts = spelled(patterns)

        def source(changes: Mapping[str, str]) -> str:
            return f"(?:{''.join(changes.get(part, part) for part in parts)})"

        if _Budget(*MATCHING).insist(_compile(source(dict.fromkeys(ASSERTIONS, "(?:)"))).match, ""):
            raise re.error("it matches empty text, and would stop at once")
        plain, certain = source({}), source(ONCE_CERTAIN)
        self.certain = _Ending(certain)
        # A match that hangs on the next character is decided by that, or by the end of the output.
        self.hanging = (_Ending(plain, lag=1), _Ending(plain)) if plain != certain else None
        self.beginning = _compile(rf"{plain}\Z{ANY}").search  # it never matches but in part


@lru_cache(maxsize=128)
def compiled(patterns: tuple[str, ...]) -> Patterns:
    """Raises RequestError for patterns that cannot be used."""
    try:
        return Patterns(patterns)
    except RequestError:
        raise
    except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
        raise RequestError("stop_regex", f"cannot be used: {str(error)[:120]}") from None


def _compile(source: str) -> regex.Pattern[str]:
    return regex.compile(source, regex.VERSION0, cache_pattern=False)


class RegexSearch:
    """Finds the match that ends first, and of those the longest. Raises RequestError if that takes too long."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = compiled(tuple(patterns))
        self._matching, self._releasing = _Budget(*MATCHING), _Budget(*RELEASING)
        self._text = ""  # from the character before `earliest_start`, which assertions look at
        self._dropped = 0  # characters before those
        self.earliest_start = 0  # no match that may yet come starts before it

    def add(self, piece: str, may_stop: bool) -> Match | None:
        """Gives the first match that this piece of text decides."""
        known = len(self._text)
        self._text += piece
        certain, hanging = self._patterns.certain, self._patterns.hanging
        for end in range(known + 1, len(self._text) + 1) if may_stop else ():
            self._matching.earn(1)
            if match := (hanging and self._hanging_match(hanging[0], end)) or self._match(certain, end):
                return match
        self._releasing.earn(len(piece))
        self._release()
        return None

    def finish(self) -> Match | None:
        return self._patterns.hanging and self._hanging_match(self._patterns.hanging[1], len(self._text))

    def _hanging_match(self, ending: _Ending, end: int) -> Match | None:
        match = self._match(ending, end)
        if not match or self._match(self._patterns.certain, end - ending.lag):  # it came while nothing could stop
            return None
        return match._replace(known_at=match.end + 1)

    def _match(self, ending: _Ending, end: int) -> Match | None:
        where = self._text, self.earliest_start - self._dropped, end
        longest = self._matching.insist(ending.any, *where) and self._matching.insist(ending.longest, *where)
        end += self._dropped - ending.lag
        return longest and Match(end, end, self._dropped + longest.start())

    def _release(self) -> None:
        """Moves `earliest_start` on. That can wait while time is short, since holding text back changes no result."""
        if self._releasing.debt > self._releasing.timeout / 2:
            return
        with suppress(TimeoutError):
            start = self.earliest_start - self._dropped
            beginning = self._releasing.spend(self._patterns.beginning, self._text, start, partial=True)
            start = beginning.start() if beginning else len(self._text)
            self.earliest_start = self._dropped + start
            self._text, self._dropped = self._text[max(start - 1, 0) :], max(self.earliest_start - 1, 0)


class _Budget:
    """Calls of `regex` run up a debt of CPU time, and each character of output pays some back."""

    def __init__(self, timeout: float, per_character: float) -> None:
        self.timeout, self._per_character = timeout, per_character
        self.debt = 0.0

    def earn(self, characters: int) -> None:
        self.debt = max(self.debt - characters * self._per_character, 0)

    def spend(self, search: Callable[..., Any], *arguments: Any, partial: bool = False) -> Any:
        started = time.thread_time()
        try:  # it keeps the GIL, since getting that back from a busy thread takes far longer than a search
            return search(*arguments, partial=partial, concurrent=False, timeout=self.timeout)
        finally:
            self.debt += min(time.thread_time() - started, self.timeout)  # any more is a garbage collection's

    def insist(self, search: Callable[..., Any], *arguments: Any) -> Any:
        """A timeout alone proves nothing, since `regex` counts the time of all threads."""
        while self.debt < 1.5 * self.timeout:
            with suppress(TimeoutError):
                return self.spend(search, *arguments)
        raise RequestError("stop_regex", TOO_SLOW)
