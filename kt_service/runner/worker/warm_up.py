"""Made-up prompts for the start, so that no request waits for the compiler, and too little memory shows at once."""

from collections.abc import Iterator, Sequence
from itertools import product

from kt_service.common.progress import with_progress
from kt_service.common.records import Request, SamplingParams
from kt_service.runner import scheduler

ROWS = (1, 8, 32, 128, 512)  # kernels choose their tiles by the rows
STARTS = (0, 512)  # and latent attention its form by the positions before them


def made_up_prompts(most_rows: int, groups: Sequence[scheduler.CacheGroup], slot: int = 0) -> Iterator[scheduler.Chunk]:
    """They lie on the spare page alone, so their results mean nothing."""
    cases = [*product(STARTS, [rows for rows in ROWS if rows < most_rows]), (STARTS[-1], most_rows)]
    for start, rows in with_progress(cases, "Compiling kernels", len(cases)):
        yield made_up_chunk(start, rows, groups, slot)


def made_up_chunk(start: int, rows: int, groups: Sequence[scheduler.CacheGroup], slot: int = 0) -> scheduler.Chunk:
    sequence = scheduler.Sequence(Request("", [0] * (start + rows), SamplingParams()), start + rows + 1)
    sequence.cached, sequence.slot = start, slot
    for group in groups:
        sequence.pages[group] = [scheduler.SPARE_PAGE] * group.pages_for(start + rows)
    return sequence.next_chunk(rows)
