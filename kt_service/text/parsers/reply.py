"""What a reply may hold, what it turned out to hold, and what the parsers between the two share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kt_service.text.parsers.scanner import Reading, Scanner, Sink
from kt_service.text.parsers.tools import Tool

Start = Literal["undecided", "reasoning", "answer", "continued"]


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What the prompt and the request allow a reply to be."""

    start: Start = "undecided"  # where the prompt leaves off
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called
    barred: Mapping[str, Tool] = field(default_factory=dict)  # those that the model is shown, but may not call
    call_required: bool = False
    parallel: bool = True
    answer_rule: str | None = None  # in Lark, if the content is constrained


@dataclass
class CallPiece:
    index: int
    name: str | None  # in a call's first piece
    arguments: str = ""


@dataclass
class Reply:
    """A whole reply or, in a stream, what is new."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser(ABC):
    """Follows one reply. Text that is not the markup which it seemed to be comes out as content."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[tuple[int, str | None, list[str]]] = []
        self._begun = 0
        self._finished = 0
        self._in_answer = False  # whether the text being read is content or a call, not reasoning or a header
        self._reading = self._read()

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and all are whole."""
        return 0 < self._begun == self._finished

    def add(self, text: str, last: bool) -> Reply:
        self._scanner.add(text, last)
        next(self._reading, None)
        calls = [CallPiece(index, name, "".join(parts)) for index, name, parts in self._calls]
        reply = Reply("".join(self._reasoning), "".join(self._content), calls)
        for parts in (self._reasoning, self._content, self._calls):
            parts.clear()
        return reply

    def split(self, text: str, last: bool) -> list[tuple[str, bool]]:
        """In place of `add`: the text as it was written, in runs, each with whether it belongs to the answer."""
        runs: list[tuple[str, bool]] = []
        self._scanner.tap = lambda run: runs.append((run, self._in_answer))
        self.add(text, last)
        return [run for run in runs if run[0]]

    @abstractmethod
    def _read(self) -> Reading[None]: ...

    def _begin_call(self, name: str) -> None:
        self._scanner.commit()
        self._calls.append((self._begun, name, []))
        self._begun += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            if not self._calls:
                self._calls.append((self._begun - 1, None, []))
            self._calls[-1][2].append(text)


class Trimmer:
    """Passes text on, but holds back the `blanks` at its end, which may belong to the markup that follows."""

    def __init__(self, sink: Sink, blanks: str) -> None:
        self._sink = sink
        self._blanks = blanks
        self._held: list[str] = []
        self._leading = ""
        self._started = False

    def write(self, text: str) -> None:
        if not self._started:
            text = text.lstrip(self._leading)
        if solid := text.rstrip(self._blanks):
            self.flush()
            self._sink(solid)
            self._started = True
        self._held.append(text[len(solid) :])

    def skip_leading(self, blanks: str) -> None:
        self._leading = blanks

    def flush(self) -> None:
        self._sink("".join(self._held))
        self.drop()

    def drop(self) -> None:
        self._held.clear()
