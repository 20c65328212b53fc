"""Finds stops in text that arrives in pieces. Which one is found does not depend on where the pieces end."""

from kt_service.common.records import SamplingParams
from kt_service.text.output.stop_regex import Match, RegexSearch


class StopScanner:
    """Passes text on, holding back any ending that may yet grow into a stop. `params` are admitted ones."""

    def __init__(self, params: SamplingParams) -> None:
        self._stops, self._keeps_stop = params.stop, params.keep_stop
        self._search = RegexSearch(params.stop_regex) if params.stop_regex else None
        self._held = ""
        self._passed = 0  # characters before those
        self._unclear = 0  # of the held ones, how many at the end may begin a stop string
        self.matched: str | None = None

    def add(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now known to come before any stop."""
        known = len(self._held)
        self._held += piece
        found = [match] if self._search and (match := self._search.add(piece, may_stop)) else []
        for stop in self._stops:
            if (start := self._held.find(stop, max(0, known - len(stop) + 1))) >= 0:
                end = self._passed + start + len(stop)
                found.append(Match(end, end, end - len(stop)))
        if found and may_stop:
            return self._stop_at(min(found))

        ending = self._held[known - self._unclear :]
        self._unclear = next((len(ending) - i for i in range(len(ending)) if self._may_begin_stop(ending[i:])), 0)
        clear = len(self._held) - self._unclear
        if self._search:
            clear = min(clear, self._search.earliest_start - self._passed)
        text, self._held = self._held[:clear], self._held[clear:]
        self._passed += clear
        return text

    def flush(self, may_stop: bool = True) -> str:
        """What is left when no more text will come."""
        if self._search and may_stop and not self.matched and (match := self._search.finish()):
            return self._stop_at(match)
        return self._held

    def _stop_at(self, match: Match) -> str:
        start, end = match.start - self._passed, match.end - self._passed
        text, self._held = self._held, ""
        self.matched = text[start:end]
        return text[: end if self._keeps_stop else start]

    def _may_begin_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
