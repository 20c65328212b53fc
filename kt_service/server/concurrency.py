"""Work beside the event loop: threads for what grows with a request, and races between coroutines."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

LARGE_BODY = 1 << 20
HEAVY_ANSWER = 1000  # numbers; fewer take about a millisecond to write
SWITCH_SECONDS = 0.0002  # beside a busy worker, the event loop waits this long for the GIL after each system call
GRAMMAR_FIELD = re.compile(rb'"(tools|response_format|json_schema|regex|ebnf|grammar)"')  # only a guess at the cost

_ordinary = ThreadPoolExecutor(64, "worker")
# Apart, since a thread may spend seconds waiting for a grammar's check.
_constrained = ThreadPoolExecutor(64, "grammar")
# Few, since parsing takes many times a body's size in memory. Large bodies wait only for each other.
_large = ThreadPoolExecutor(2, "large-body")


async def read_in_worker(body: bytes, work: Callable[[], T], *, constrained: bool = False) -> T:
    """Runs `work`, which reads `body`. Set `constrained` for a body that has a grammar and is not JSON."""
    if len(body) > LARGE_BODY:
        pool = _large
    else:
        pool = _constrained if constrained or GRAMMAR_FIELD.search(body) else _ordinary
    return await asyncio.get_running_loop().run_in_executor(pool, work)


async def write_in_worker(weight: int, work: Callable[[], T]) -> T:
    """Runs `work`, which writes an answer of `weight` numbers. A light one is not worth a thread."""
    return await asyncio.get_running_loop().run_in_executor(_ordinary, work) if weight > HEAVY_ANSWER else work()


async def first_of(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """Returns or raises as the first to finish does, after the others are cancelled. A tie goes to the earlier."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
