"""Notices a runner that has work and makes no progress, as under a GPU kernel that hangs.

It looks only at a runner that has fallen silent, so ordinary steps cost it nothing.
"""

import asyncio
from typing import NoReturn

from kt_service.common.errors import ServiceError
from kt_service.runner.probes import Probe
from kt_service.server.supervision.runner_link import RunnerLink

LOOK_SECONDS = 0.25


async def watch(link: RunnerLink, probe: Probe, patience: float) -> NoReturn:
    """Keeps `link.stalled_seconds`, and raises when they reach the patience, unless that is 0."""
    while not 0 < patience <= link.stalled_seconds:
        await link.until_busy()
        await asyncio.sleep(LOOK_SECONDS)
        if (link.silence or 0) >= LOOK_SECONDS:
            # Looks are counted, not timed, so that a suspended machine or front end finds nothing amiss on waking.
            link.stalled_seconds = 0 if probe.has_progressed() else link.stalled_seconds + LOOK_SECONDS
    raise ServiceError(
        f"the runner has made no progress for {patience:g} seconds, the limit of --watchdog-timeout, "
        "as when a GPU kernel hangs"
    )
