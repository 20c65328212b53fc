"""Shared memory with no name: it goes with its last descriptor, and only who is handed one can map it."""

import os
from pathlib import Path


def new_memory_file(label: str) -> int:
    descriptor = os.memfd_create(label, os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
    os.fchmod(descriptor, 0o600)  # for its link under /proc
    return descriptor


def shared_path(descriptor: int) -> Path:
    """The path by which this user's other processes open the same file or folder, while the descriptor is open."""
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")
