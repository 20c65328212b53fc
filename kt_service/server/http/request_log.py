"""`--log-requests`: a line when a request comes, and one when it ends."""

import itertools
import logging
import time
from collections import Counter
from contextlib import AbstractContextManager

from starlette.types import Scope

from kt_service.common.settings import ServerSettings
from kt_service.server.http.bodies import status_of
from kt_service.server.request_group import RequestGroup, RequestState

logger = logging.getLogger(__name__)

LONGEST_QUOTE = 1000  # characters

_numbers = itertools.count(1)


class LogEntry(AbstractContextManager["LogEntry"]):
    def __init__(self, settings: ServerSettings, scope: Scope, body: bytes) -> None:
        self._number = next(_numbers) if settings.log_requests else None
        self._started = time.monotonic()
        self._states: list[RequestState] = []
        if self._number:
            start = body[: 4 * LONGEST_QUOTE + 4].decode(errors="replace")
            self._write(f"{scope['method']} {_quoted(scope['path'])}, {len(body)} bytes: {_quoted(start)}")

    def follow(self, group: RequestGroup) -> None:
        self._states = list(group.states)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._number:
            self._write(f"ended after {time.monotonic() - self._started:.3f} s: {self._outcome(error)}")

    def _outcome(self, error: BaseException | None) -> str:
        if isinstance(error, Exception):
            return f"{status_of(error)} {_quoted(str(error))}"
        if not (states := self._states):
            return "done"
        reasons = Counter(state.finish_reason or "unfinished" for state in states)
        prompt, output = states[0].group.prompt_tokens, sum(state.generated for state in states)
        endings = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
        return f"id {_quoted(states[0].callers_id)}, {prompt} prompt and {output} output tokens, {endings}"

    def _write(self, text: str) -> None:
        logger.info(f"{time.strftime('%Y-%m-%d %H:%M:%S')} request {self._number} {text}")


def _quoted(text: str) -> str:
    """Quotes in printable ASCII, so that a caller can neither forge a line nor steer a terminal."""
    return ascii(text[:LONGEST_QUOTE]) + ("..." if len(text) > LONGEST_QUOTE else "")
