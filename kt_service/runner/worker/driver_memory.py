"""Asks NVML how much GPU memory this process holds. CUDA itself tells only what all processes hold together."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress

import torch

MAX_PROCESSES = 256
UNKNOWN = 2**64 - 1  # as under WSL2
PROBE_BYTES = 38 << 20  # no allocator's usual size


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2))


def own_memory_reader(device: torch.device) -> Callable[[], int | None]:
    """The function gives this process's bytes on the device, or None where the driver does not tell."""
    with suppress(OSError, AttributeError, RuntimeError):
        read_all = _process_reader(device)
        if (pid := os.getpid() if os.getpid() in read_all() else _pid_on_host(device, read_all)) is not None:
            return lambda: read_all().get(pid)
    return lambda: None


def _process_reader(device: torch.device) -> Callable[[], dict[int, int]]:
    nvml, handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)):
        raise OSError(f"NVML does not find {uuid}")

    def read_all() -> dict[int, int]:
        processes, count = (_Process * MAX_PROCESSES)(), ctypes.c_uint(MAX_PROCESSES)
        if nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(count), processes):
            return {}
        return {process.pid: process.bytes for process in processes[: count.value] if process.bytes != UNKNOWN}

    return read_all


def _pid_on_host(device: torch.device, read_all: Callable[[], dict[int, int]]) -> int | None:
    """In a container NVML may give the host's process ids. Ours is the one that grows when we take memory."""
    from kt_service import _cuda

    probe, before = _cuda.AddressRange(device.index, PROBE_BYTES, PROBE_BYTES), read_all()
    probe.resize(PROBE_BYTES)
    grown = [pid for pid, size in read_all().items() if 0 <= size - before.get(pid, size) - PROBE_BYTES <= 2 << 20]
    return grown[0] if len(grown) == 1 else None
