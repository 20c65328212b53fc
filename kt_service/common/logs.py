"""Where the package's messages go: to stderr, unless a program that embeds it has set up logging of its own."""

import logging
import sys
from contextlib import suppress

_logger = logging.getLogger("kt_service")


class _Stderr(logging.Handler):
    """It looks the stream up for each message, since a progress bar replaces it meanwhile."""

    def __init__(self, is_fallback: bool) -> None:
        super().__init__()
        self._is_fallback = is_fallback

    def emit(self, record: logging.LogRecord) -> None:
        if self._is_fallback and (logging.root.handlers or len(_logger.handlers) > 1):
            return
        label = "warning: " if record.levelno == logging.WARNING else ""  # an error begins with its command's name
        with suppress(OSError):  # a full disk, or a pipe whose reader has gone, must not end the server
            print(label + self.format(record), file=sys.stderr, flush=True)


def log_by_default() -> None:
    """Shows progress as well as warnings. A level on this logger wins, and so do the program's own handlers."""
    _logger.addHandler(_Stderr(is_fallback=True))
    _logger.setLevel(_logger.level or logging.INFO)


def log_to_stderr() -> None:
    """For our own processes, where a library that sets up logging must not take the messages away."""
    _logger.handlers = [_Stderr(is_fallback=False)]
    _logger.propagate = False
