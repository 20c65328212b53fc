"""Watching processes from tests."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil


def wait_until(condition, patience=120):
    """The limit only turns a hang into a failure; nothing is being timed."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def context_switches(pids):
    """Over all threads. A process that sleeps until it is needed adds none."""
    threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir()]
    total = 0
    for thread in threads:
        with suppress(FileNotFoundError, ProcessLookupError):
            total += sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", (thread / "status").read_text())))
    return total


def is_asleep(pids):
    """Whether half a second passes with no spinning and next to no waking."""

    def work():
        return context_switches(pids), sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

    switches, seconds = work()
    time.sleep(0.5)
    later_switches, later_seconds = work()
    return later_switches - switches <= 5 and later_seconds - seconds < 0.015


def memory_files(pid, label):
    """The inodes of the shared memory with that label which the process has open or mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if f"memfd:{label}" in line}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if f"memfd:{label}" in os.readlink(descriptor):
                inodes.add(descriptor.stat().st_ino)
    return inodes


def children_by_name(pid):
    """The supervisor's children, which carry their name before their job on the command line."""
    commands = {}
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):  # it has ended, or is ending
            commands[child.pid] = child.cmdline()
    return {command[-2]: child for child, command in commands.items() if "kt_service.common.processes.entry" in command}
