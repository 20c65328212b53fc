"""Decides which kernels run, and on which CPUs and NUMA nodes."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice

from kt_service import _engine
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.sidecar.machine import Machine

MAX_THREADS = 1024


@dataclass(frozen=True)
class Placement:
    nodes: list[int]  # of each thread pool
    cpus: list[list[int]]  # of each pool's threads
    warnings: list[str]

    @property
    def all_cpus(self) -> list[int]:
        return [cpu for pool in self.cpus for cpu in pool]

    @property
    def threads(self) -> int:
        return len(self.all_cpus)


def choose_isa(isa: str) -> str:
    try:
        return _engine.choose_kernels(isa)
    except ValueError as error:
        raise StartError(str(error)) from None


def place(settings: Settings, machine: Machine, slices: int | None = None) -> Placement:
    """One thread for each physical core and one pool for each node, unless the settings say otherwise."""
    nodes = _nodes(settings, machine, slices or MAX_THREADS)
    # Every core's first CPU comes before any second one.
    cpus = {node: [core[i] for i in range(8) for core in machine.cores[node] if i < len(core)] for node in nodes}
    cores = sum(len(machine.cores[node]) for node in cpus)
    usable = max(1, int(min(sum(map(len, cpus.values())), machine.quota)))

    threads = settings.kt_cpuinfer
    if threads is None:
        for_gpu_runner = machine.has_gpu and settings.device != "cpu"
        threads = min(cores, usable)
        threads = max(1, threads - (for_gpu_runner and threads > 2))
        if settings.kt_threadpool_count is None and settings.kt_numa_nodes is None:
            nodes = nodes[:threads]
        threads = max(threads, len(nodes))
    if not len(nodes) <= threads <= MAX_THREADS:
        raise StartError(f"--kt-cpuinfer must be between the {len(nodes)} thread pools and {MAX_THREADS}")
    warnings = []
    if threads > usable:
        best = min(cores, usable)
        pools = " with at most as many pools" if best < len(nodes) else ""
        warnings.append(f"{threads} expert threads share {usable} CPUs; --kt-cpuinfer {best}{pools} is faster")
    if slices and slices % len(nodes):
        warnings.append(f"the experts' {slices} slices do not divide among {len(nodes)} pools, so some pools will wait")

    # Each thread goes to the pool whose node is least full, so that uneven nodes are not oversubscribed.
    counts, taken = [1] * len(nodes), Counter(nodes)
    for _ in range(threads - len(nodes)):
        pool = min(range(len(nodes)), key=lambda i: (taken[nodes[i]] // len(machine.cores[nodes[i]]), counts[i]))
        counts[pool] += 1
        taken[nodes[pool]] += 1
    supply = {node: cycle(cpus[node]) for node in cpus}
    return Placement(nodes, [list(islice(supply[n], count)) for n, count in zip(nodes, counts, strict=True)], warnings)


def _nodes(settings: Settings, machine: Machine, max_pools: int) -> list[int]:
    available, count = list(machine.cores), settings.kt_threadpool_count
    if settings.kt_numa_nodes is not None:
        nodes = list(settings.kt_numa_nodes)
        if missing := [node for node in nodes if node not in available]:
            raise StartError(f"--kt-numa-nodes: this process has no CPU on node {missing[0]}; choose from {available}")
        if count not in (None, len(nodes)):
            raise StartError(
                f"--kt-threadpool-count is {count}, but --kt-numa-nodes names {len(nodes)}; make them agree"
            )
        count = len(nodes)
    elif count is None:
        return available[: min(max_pools, settings.kt_cpuinfer or max_pools)]
    else:
        nodes = list(islice(cycle(available), min(count, max_pools)))
    if count > max_pools:
        cure = "name fewer --kt-numa-nodes" if settings.kt_numa_nodes else "lower --kt-threadpool-count"
        raise StartError(f"this model's experts split among at most {max_pools} pools; {cure}")
    return nodes
