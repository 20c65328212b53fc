"""Decides whether a failed process is started again, for `kt-serve`, `kt-experts` and `LLM` alike."""

import logging
import time

from kt_service.common.errors import ServiceError
from kt_service.common.processes.child import KilledAtStartError, KilledError

logger = logging.getLogger(__name__)

MAX_RESTARTS = 3  # in a row
STEADY_SECONDS = 60


class GaveUpError(ServiceError):
    """No restart follows."""


class RestartPolicy:
    """Counts failures in a row. An answered request, or a minute of being ready, starts the count again."""

    def __init__(self) -> None:
        self.has_been_ready = False
        self._failures = 0
        self._ready_at: float | None = None

    def note_ready(self) -> None:
        self.has_been_ready, self._ready_at = True, time.monotonic()

    def note_answer(self) -> None:
        self._failures = 0

    def note_failure(self, cause: Exception) -> None:
        """Announces a restart, or raises if that is of no use."""
        if not (self.has_been_ready or isinstance(cause, KilledAtStartError | KilledError)):
            raise cause  # a refusal at the first start would only come again
        was_steady = self._ready_at is not None and time.monotonic() - self._ready_at > STEADY_SECONDS
        self._failures, self._ready_at = 1 if was_steady else self._failures + 1, None
        if self._failures > MAX_RESTARTS:
            raise GaveUpError(f"giving up after {self._failures} failures in a row; the last: {cause}")
        logger.warning(f"{cause}; restarting")
