"""Tells a process that has stopped answering from one that is slow. No clock can, so the kernel is asked."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

# Looks are counted, not timed, so that a suspended machine or supervisor finds nothing amiss on waking.
LOOK_SECONDS = 1
STOPPED_LOOKS = 5  # after the first; fewer than below, so that who waits for a stopped process is not blamed
INERT_LOOKS = 7
IDLE_CPU_SECONDS = 0.02  # between looks; housekeeping threads take less


class Activity(NamedTuple):
    wakings: int  # of the main thread
    cpu_seconds: float  # with the process's descendants, such as a compiler
    is_asleep: bool  # neither waiting for a core or a disk, nor held by a debugger


def await_stall(pid: int, owes_answer: Callable[[], bool], ended: threading.Event) -> str | None:
    """Waits until the process stalls, and describes how. Returns None if it or the watch ends first."""
    stopped = inert = 0
    before: Activity | None = None
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while not ended.wait(LOOK_SECONDS):
            stopped = stopped + 1 if process.status() == psutil.STATUS_STOPPED else 0
            if stopped > STOPPED_LOOKS:
                return f"a signal has kept it stopped for {STOPPED_LOOKS * LOOK_SECONDS:g} seconds"
            activity = _activity_of(process) if owes_answer() else None
            inert = inert + 1 if before and activity and _is_inert(before, activity) else 0
            if inert >= INERT_LOOKS:
                return f"it has had work and done nothing at all for {INERT_LOOKS * LOOK_SECONDS:g} seconds"
            before = activity
    return None


def _activity_of(process: psutil.Process) -> Activity | None:
    try:
        family = [process, *process.children(recursive=True)]
        cpu_seconds = sum(sum(member.cpu_times()[:4]) for member in family)
        is_asleep = all(member.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE) for member in family)
        return Activity(sum(process.num_ctx_switches()), cpu_seconds, is_asleep)
    except (psutil.Error, NotImplementedError):  # a descendant has just ended, which is a sign of life
        return None


def _is_inert(before: Activity, now: Activity) -> bool:
    """A wait for the sidecar wakes many times a second. Some sandboxes count no wakings, and there nobody can tell."""
    has_worked = now.cpu_seconds - before.cpu_seconds > IDLE_CPU_SECONDS
    return now.is_asleep and now.wakings == before.wakings > 0 and not has_worked
