"""How the commands that serve come to an end."""

import logging
import os
import sys
from typing import NoReturn

from rich.console import Console

from kt_service.common.errors import shortage

logger = logging.getLogger(__name__)


def exit_with_error(command: str, error: Exception) -> NoReturn:
    logger.error(f"{command}: {shortage(error) or error}")
    exit_now(1)


def exit_now(status: int) -> NoReturn:
    try:
        Console(stderr=True).show_cursor()  # a progress bar may have been stopped in the middle
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # a normal exit would wait for threads, such as those of an unfinished download
