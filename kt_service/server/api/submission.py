"""A call's way from its bytes to the runner, whichever protocol brought it."""

import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from kt_service.server import workers
from kt_service.server.api.call import Call
from kt_service.server.backend import Backend
from kt_service.server.http.request_log import LogEntry
from kt_service.server.supervision.job import RequestGroup

AnyCall = TypeVar("AnyCall", bound=Call)


@asynccontextmanager
async def under_way(
    backend: Backend,
    api: type[AnyCall],
    body: bytes,
    parse: Callable[[], Any],
    entry: LogEntry,
    *,
    constrained: bool = False,
) -> AsyncIterator[tuple[AnyCall, RequestGroup]]:
    """Enters once the runner has accepted the call, and aborts what is unfinished on leaving."""
    model, arrived = backend.model(), time.monotonic()
    left = threading.Event()  # cancelling this task does not stop a thread

    def admit() -> tuple[AnyCall, RequestGroup]:
        call = api(parse(), model, left.is_set)
        ids = [call.callers_id(index) for index in range(len(call.requests))]
        return call, RequestGroup(
            call.requests, ids, model.admission.tokenizer, streamed=call.streamed, arrived=arrived
        )

    model.link.require_open()
    with model.link.noting_aborts() as aborted:
        try:
            call, job = await workers.read(body, admit, constrained=constrained)
        finally:
            left.set()
    entry.follow(job)
    with call.in_callers_terms():
        async with model.link.submit(job, aborted):
            yield call, job
