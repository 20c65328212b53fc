"""What this process may use of the machine, as Linux reports it."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Machine:
    cores: dict[int, list[list[int]]]  # for each NUMA node, each physical core's allowed CPUs
    quota: float = math.inf  # CPUs' worth of time that the cgroup grants
    has_gpu: bool = False


def read_machine(root: Path = Path("/"), allowed: set[int] | None = None) -> Machine:
    allowed = allowed or os.sched_getaffinity(0)
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(path.name.removeprefix("node"))
        for path in system.glob("node/node[0-9]*")
        for cpu in _cpu_list(path / "cpulist")
    }
    cores: dict[int, dict[int, list[int]]] = {}
    for cpu in sorted(allowed):
        siblings = _cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") or [cpu]
        cores.setdefault(node_of.get(cpu, 0), {}).setdefault(siblings[0], []).append(cpu)
    return Machine(
        {node: list(cores[node].values()) for node in sorted(cores)},
        min(_quotas(root), default=math.inf),
        (root / "dev/nvidiactl").exists() or (root / "dev/dxg").exists(),
    )


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, free_in_cgroup()))


def free_on_node(node: int, nodes: Path = Path("/sys/devices/system/node")) -> float:
    """Counts the cached files that the kernel would drop as free. It is infinite if the kernel does not say."""
    sizes = re.findall(r" (?:MemFree|Active\(file\)|Inactive\(file\)): +(\d+) kB", _read(nodes / f"node{node}/meminfo"))
    return sum(map(int, sizes)) << 10 if sizes else math.inf


def free_in_cgroup(root: Path = Path("/")) -> float:
    """What the limit of a container or a service leaves. Cached files do not count as used: the kernel drops them."""
    free = math.inf
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            used = re.findall(r"^(?:anon|shmem) (\d+)$", stat := _read(folder / "memory.stat"), re.M)
            used = re.findall(r"^total_(?:rss|shmem) (\d+)$", stat, re.M) or used  # version 1
            free = min(free, int(limit) - sum(map(int, used)))
    return free


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cpu_list(path: Path) -> list[int]:
    ranges = (part.split("-") for part in _read(path).split(",") if part)
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]


def _quotas(root: Path) -> Iterator[float]:
    for folder in _cgroups(root, "cpu"):
        limit = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if limit[0].isdigit():
            yield int(limit[0]) / int(limit[1])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and those above it, in versions 1 and 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))
