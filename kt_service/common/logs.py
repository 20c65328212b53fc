"""Where the messages of our own processes go. A program that embeds `LLM` decides that for itself."""

import logging
import sys
from contextlib import suppress


class _Stderr(logging.Handler):
    """It looks the stream up for each message, since a progress bar replaces it meanwhile."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # the reader of our output may be gone, which must not end the server
            print(level + self.format(record), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    logger = logging.getLogger("kt_service")
    logger.handlers = [_Stderr()]
    logger.setLevel(logging.INFO)
