"""From rows to places and back. A choice is one of a row's top_k; its place is its rank when sorted by expert."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["choices"], do_not_specialize_on_alignment=["ids"])
def sort_choices(ids, choices, starts, row_at, place_of, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """A stable sort, with a program for each expert. Expert e gets the places from starts[e] up to starts[e + 1].

    Choices of -1 get no place, and their place_of is not written.
    """
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, choices, BLOCK):
        block = first + tl.arange(0, BLOCK)
        chosen = tl.load(ids + block, block < choices, -1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(starts + expert, end)

    for first in range(0, choices, BLOCK):
        block = first + tl.arange(0, BLOCK)
        mine = tl.load(ids + block, block < choices, -1) == expert
        places = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(row_at + places, block // TOP_K, mine)
        tl.store(place_of + block, places, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(starts + expert + 1, end, expert == tl.num_programs(0) - 1)


@triton.jit
def count_tiles(slot_of, starts, wave_start, wave_end, EXPERTS: tl.constexpr, PLACES: tl.constexpr):
    """How many tiles each expert has in a wave, and the running sum of that. An expert without a slot has none."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    present = tl.load(slot_of + experts, experts < EXPERTS, -1) >= 0
    firsts = tl.maximum(tl.load(starts + experts, experts < EXPERTS, 0), wave_start)
    ends = tl.minimum(tl.load(starts + experts + 1, experts < EXPERTS, 0), wave_end)
    tile_counts = tl.where(present & (ends > firsts), tl.cdiv(ends - firsts, PLACES), 0)
    return tile_counts, tl.cumsum(tile_counts, 0)


@triton.jit
def find_tile(tile, tile_counts, tile_ends, starts, wave_start, wave_end, PLACES: tl.constexpr):
    """Gives a tile's expert, its first place, and how many places it has."""
    expert = tl.sum((tile_ends <= tile).to(tl.int32))
    own_tile = tile - tl.sum(tl.where(tile_ends <= tile, tile_counts, 0))
    first = tl.maximum(tl.load(starts + expert), wave_start) + own_tile * PLACES
    return expert, first, tl.minimum(tl.minimum(tl.load(starts + expert + 1), wave_end) - first, PLACES)


@triton.jit(
    do_not_specialize=["wave_start", "wave_end", "accumulate"],
    do_not_specialize_on_alignment=["ids", "weights", "slot_of"],
)
def add_outputs(
    outputs,
    sums,
    ids,
    weights,
    slot_of,
    place_of,
    wave_start,
    wave_end,
    accumulate,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Weighs what a wave computed, and adds it to `sums` or puts it there. No atomics: the order is fixed.

    The grid is the rows, by any number of programs to share a row's columns.
    """
    row, ranks = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))
    choices = row * TOP_K + ranks
    chosen = tl.load(ids + choices, ranks < TOP_K, -1)
    places = tl.load(place_of + choices, chosen >= 0, -1)
    computed = (tl.load(slot_of + chosen, chosen >= 0, -1) >= 0) & (places >= wave_start) & (places < wave_end)
    if (accumulate == 0) | (tl.sum(computed.to(tl.int32)) > 0):
        weight = tl.load(weights + choices, computed, 0.0)[:, None]
        sources = outputs + (places - wave_start)[:, None] * HIDDEN
        for first in range(tl.program_id(1) * BLOCK, HIDDEN, tl.num_programs(1) * BLOCK):
            columns = first + tl.arange(0, BLOCK)
            values = tl.load(sources + columns[None, :], computed[:, None] & (columns < HIDDEN)[None, :], 0.0)
            targets = sums + row.to(tl.int64) * HIDDEN + columns
            before = tl.load(targets, (columns < HIDDEN) & (accumulate != 0), 0.0)
            tl.store(targets, before + tl.sum(values * weight, 0), columns < HIDDEN)
