"""Shows how far a long part of the start has come."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

logger = logging.getLogger(__name__)

LINE_SECONDS = 10

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    """Shows a bar on a terminal. A log, where a bar would show only once it is full, gets a line now and then."""
    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(items, title, total, console=console)
        return
    start = said_at = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - said_at >= LINE_SECONDS or done == total:
            logger.info(f"{title}: {done / total:.0%} after {now - start:.0f} s")
            said_at = now
