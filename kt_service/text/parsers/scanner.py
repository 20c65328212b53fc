"""Reads text that arrives in pieces as if it were all there."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields when it needs more text
Sink = Callable[[str], None]

SPACE = re.compile(r"[ \t\r\n]*")
IN_JSON = re.compile(r'[][{}"]')
IN_JSON_STRING = re.compile(r'["\\]')


class Scanner:
    """No result depends on where the pieces were cut, and no more than a few markers' length is ever read twice.

    Markup is remembered from the last `commit` on, so that what turns out not to be markup can be had back.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._tentative: list[str] = []
        self.tap: Sink | None = None  # gets all the text, as it is read

    def add(self, piece: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + piece, 0, last

    def commit(self) -> None:
        self._tentative.clear()

    def take_back(self) -> str:
        text = "".join(self._tentative)
        self.commit()
        return text

    def peek(self) -> Reading[str]:
        """The next character; none at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def has_only(self, text: str) -> bool:
        """Whether all is read but this."""
        return self._ended and self._text[self._at :] == text

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of `characters`, which is a starred class."""
        first = len(self._tentative)
        while (yield from self.peek()) and (match := characters.match(self._text, self._at)) and match[0]:
            self._tentative.append(self._advance(match.end()))
        return "".join(self._tentative[first:])

    def exactly(self, marker: str) -> Reading[bool]:
        while not self._ended and self._may_grow_into(marker, self._at):
            yield
        if found := self._text.startswith(marker, self._at):
            self._tentative.append(self._advance(self._at + len(marker)))
        return found

    def accept(self, *markers: str) -> Reading[bool]:
        """Whether these come next, with any white space before each."""
        for marker in filter(None, map(str.strip, markers)):
            yield from self.span(SPACE)
            if not (yield from self.exactly(marker)):
                return False
        return True

    def ahead(self, pattern: str) -> Reading[str | None]:
        """What the pattern matches next, which stays unread. No match may be the beginning of a longer one."""
        compiled = _compiled(pattern)
        while (match := compiled.match(self._text, self._at, partial=not self._ended)) and match.partial:
            yield
        return match[0] if match else None

    def take(self, pattern: str) -> Reading[bool]:
        """Whether the pattern matches next. Unlike `accept`, it reads nothing otherwise."""
        found = yield from self.ahead(pattern)
        return found is not None and (yield from self.exactly(found))

    def up_to(self, sink: Sink, pattern: str) -> Reading[str | None]:
        """Passes on what comes before the first match, which stays unread. None at the end."""
        compiled = _compiled(pattern)
        while True:
            match = compiled.search(self._text, self._at, partial=not self._ended)
            sink(self._advance(match.start() if match else len(self._text)))
            if match and not match.partial:
                return match[0]
            if self._ended:
                return None
            yield

    def until(self, sink: Sink | None, *markers: str) -> Reading[str | None]:
        """The first of the markers to come, or None at the end. What comes before is markup if there is no `sink`."""
        if found := (yield from self.up_to(sink or self._tentative.append, any_of(*markers))):
            yield from self.exactly(found)
        return found

    def name(self, end: str) -> Reading[str | None]:
        """The markup before `end`."""
        first = len(self._tentative)
        return "".join(self._tentative[first:-1]) if (yield from self.until(None, end)) else None

    def brackets(self, sink: Sink) -> Reading[bool]:
        """Passes on the JSON object or list that begins here, and tells whether it was closed."""
        depth, in_string = 0, False
        while (yield from self.peek()):
            match = (IN_JSON_STRING if in_string else IN_JSON).search(self._text, self._at)
            sink(self._advance(match.end() if match else len(self._text)))
            if not match:
                continue
            if match[0] == "\\":
                escaped = yield from self.peek()
                sink(self._advance(self._at + len(escaped)))
            elif match[0] == '"':
                in_string = not in_string
            elif not (depth := depth + (1 if match[0] in "[{" else -1)):
                return True
        return False

    def _advance(self, to: int) -> str:
        passed, self._at = self._text[self._at : to], to
        if self.tap:
            self.tap(passed)
        return passed

    def _may_grow_into(self, marker: str, start: int) -> bool:
        return len(self._text) - start < len(marker) and marker.startswith(self._text[start:])


def any_of(*markers: str) -> str:
    """A pattern."""
    return "|".join(map(re.escape, markers)) or "(?!)"


_compiled = lru_cache(maxsize=256)(regex.compile)  # unlike `re`, it tells where a match may be beginning
