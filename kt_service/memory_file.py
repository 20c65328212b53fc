"""Shared memory with no name: it goes with its last descriptor, and only who is handed one can map it."""

import os


def new_memory_file(label: str) -> int:
    descriptor = os.memfd_create(label, os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
    os.fchmod(descriptor, 0o600)  # for its link under /proc
    return descriptor
