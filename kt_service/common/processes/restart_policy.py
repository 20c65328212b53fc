"""Decides when restarting is of no more use."""

import logging
import time
from contextlib import suppress

from kt_service.common.errors import ServiceError

logger = logging.getLogger(__name__)

MAX_RESTARTS = 3  # in a row
STEADY_SECONDS = 60


class RestartPolicy:
    """Counts failures. An answered request, or a minute of being ready, ends a streak of them."""

    def __init__(self) -> None:
        self._failures = 0
        self._ready_at: float | None = None

    def note_ready(self) -> None:
        self._ready_at = time.monotonic()

    def note_answer(self) -> None:
        self._failures = 0

    def note_failure(self, cause: Exception) -> None:
        """Announces a restart, or raises."""
        was_steady = self._ready_at is not None and time.monotonic() - self._ready_at > STEADY_SECONDS
        self._failures, self._ready_at = 1 if was_steady else self._failures + 1, None
        if self._failures > MAX_RESTARTS:
            raise ServiceError(f"giving up after {self._failures} failures in a row; the last: {cause}")
        with suppress(OSError):  # the reader of our output may be gone
            logger.warning(f"{cause}; restarting")
