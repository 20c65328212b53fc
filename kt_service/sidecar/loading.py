"""Fills the arena, from a checkpoint or from a converted folder."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, product
from typing import TypeVar

from kt_service import _engine
from kt_service.checkpoint import ConvertedExperts, Packer
from kt_service.common.progress import with_progress
from kt_service.sidecar.arena import HugePages

MAX_PACKERS = 16  # each holds one expert
READERS = 16  # whatever the number of cores: a disk is fastest with many reads under way

Job = TypeVar("Job")
Wait = Callable[[int, int], None]  # until these bytes of the layers may be written


def fill(arena: _engine.Arena, experts: Packer | ConvertedExperts, threads: int) -> None:
    with HugePages(arena, threads) as pages:
        write(arena, experts, threads, pages.wait_for)
    arena.commit()


def write(
    arena: _engine.Arena, experts: Packer | ConvertedExperts, threads: int, wait_for: Wait = lambda start, end: None
) -> None:
    if isinstance(experts, Packer):
        _pack(arena, wait_for, experts, min(threads, MAX_PACKERS))
    else:
        _read(arena, wait_for, experts)


def _pack(arena: _engine.Arena, wait_for: Wait, packer: Packer, threads: int) -> None:
    slots = list(product(range(len(packer.config.moe_layers)), range(packer.config.num_experts)))
    title = f"Quantising experts to {packer.encoding}" if packer.quantizes else "Loading experts"

    def pack(slot: tuple[int, int]) -> None:
        wait_for(slot[0] * arena.layout.layer_bytes, (slot[0] + 1) * arena.layout.layer_bytes)
        packer.pack(*slot, arena, slot)

    _run_all(title, pack, slots, threads)


def _read(arena: _engine.Arena, wait_for: Wait, experts: ConvertedExperts) -> None:
    memory, chunks = memoryview(arena), experts.chunks
    starts = [0, *accumulate(chunk.size for chunk in chunks)]

    def read(number: int) -> None:
        wait_for(starts[number], starts[number + 1])
        chunks[number].read_uncached(memory[starts[number] : starts[number + 1]])

    _run_all("Loading experts", read, range(len(chunks)), READERS)


def _run_all(title: str, work: Callable[[Job], object], jobs: Sequence[Job], threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        for _ in with_progress(pool.map(work, jobs), title, len(jobs)):
            pass
