"""The routed experts' LoRA: `shrink` makes low = scale * A x, and the base product adds B low to its own sums.

Ranks and addresses come from the table that `Deltas` describes, so one compilation serves every adapter.
"""

import triton
import triton.language as tl

from kt_service.runner.kernels import experts as reference
from kt_service.runner.kernels.gpu.experts_places import count_tiles, find_tile
from kt_service.runner.kernels.gpu.panels import LANES

DOWN, PARTS = tl.constexpr(reference.DOWN), tl.constexpr(reference.PARTS)
FIELDS = tl.constexpr(len(reference.FactorEntry._fields))
NO_SLOT = tl.constexpr(1 << 30)


@triton.jit(do_not_specialize=["wave_start", "wave_end"], do_not_specialize_on_alignment=["slot_of", "lora_slots"])
def shrink(
    inputs,
    slot_of,
    starts,
    row_at,
    wave_start,
    wave_end,
    low,
    lora_slots,
    table,
    MATRIX: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    RANK_SHARES: tl.constexpr,
):
    """Goes before `multiply`, on the same inputs and tiles. `low` is BF16 [places, 2, max_rank], with up's second."""
    DEPTH: tl.constexpr = MATRIX.depth
    EXPERTS: tl.constexpr = SHAPE.experts
    SIDES: tl.constexpr = 1 if MATRIX.is_down else 2
    tile_counts, tile_ends = count_tiles(slot_of, starts, wave_start, wave_end, EXPERTS, TILE.places)
    for task in range(tl.program_id(0), tl.sum(tile_counts) * SIDES * RANK_SHARES, tl.num_programs(0)):
        tile, side, share = task // (SIDES * RANK_SHARES), task // RANK_SHARES % SIDES, task % RANK_SHARES
        expert, start, count = find_tile(tile, tile_counts, tile_ends, starts, wave_start, wave_end, TILE.places)
        places, live = start + tl.arange(0, TILE.places), tl.arange(0, TILE.places) < count
        rows = tl.load(row_at + places, live, 0)
        token_slots = tl.load(lora_slots + rows, live, 0)
        x = inputs + (places - wave_start if MATRIX.is_down else rows).to(tl.int64) * DEPTH
        lows = low + ((places - wave_start) * 2 + side) * SHAPE.max_rank

        slot = _next_slot(token_slots, 0)
        while slot != NO_SLOT:
            rank, scale, a, _ = load_entry(table + entry_at(slot, expert, side + DOWN * MATRIX.is_down, EXPERTS))
            mine = token_slots == slot
            for first in range(share * LANES, tl.where(a != 0, rank, 0), RANK_SHARES * LANES):
                sums = _panel_product(factor_at(a) + first * DEPTH, x, mine, DEPTH, TILE)
                sums *= scale.to(tl.int32).to(tl.float32, bitcast=True)
                tl.store(lows[None, :] + first + tl.arange(0, LANES)[:, None], sums.to(tl.bfloat16), mine[None, :])
            slot = _next_slot(token_slots, slot)


@triton.jit
def add_deltas(sums, lows, token_slots, table, expert, first_output, MATRIX: tl.constexpr, SHAPE: tl.constexpr):
    """`sums` is a tile [outputs, places] of the base product. Rows of other adapters have zeros added to them."""
    SIDES: tl.constexpr = 1 if MATRIX.is_down else 2  # gate's and up's panels alternate
    panels = tl.arange(0, sums.shape[0] // LANES) + first_output // LANES
    slot = _next_slot(token_slots, 0)
    while slot != NO_SLOT:
        mine = (token_slots == slot)[:, None]
        for side in tl.static_range(SIDES):
            rank, _, a, b = load_entry(table + entry_at(slot, expert, side + DOWN * MATRIX.is_down, SHAPE.experts))
            own_lows = lows[:, None] + tl.where(a != 0, side * SHAPE.max_rank, 0) + tl.arange(0, LANES)[None, :]
            own_panels = factor_at(b) + panels // SIDES * rank * LANES
            wanted = ((panels % SIDES == side) & (panels < MATRIX.outputs // LANES))[:, None]
            for step in tl.range(rank // LANES, num_stages=1):
                run = tl.arange(0, LANES * LANES)[None, :] + step * LANES * LANES
                factor = _by_row(tl.load(own_panels[:, None] + run, wanted, 0.0))
                sums = tl.dot(factor, tl.load(own_lows + step * LANES, mine, 0.0).T, sums)
        slot = _next_slot(token_slots, slot)
    return sums


@triton.jit(do_not_specialize=["pool_size"], do_not_specialize_on_alignment=["slot_of", "lora_slots"])
def gather_factors(
    table,
    gathered,
    pool,
    pool_size,
    used,
    lora_slots,
    slot_of,
    starts,
    row_at,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Copies factors that several tiles will read into the pool, so that they cross PCIe once, while there is room.

    The grid is experts by LoRA slots by parts. `gathered` becomes the table for the experts that have a slot.
    """
    expert, slot, part = tl.program_id(0), tl.program_id(1) + 1, tl.program_id(2)
    if tl.load(slot_of + expert) >= 0:
        start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
        first_place, last_place = end, start
        for first in range(start, end, BLOCK):
            places = first + tl.arange(0, BLOCK)
            mine = tl.load(lora_slots + tl.load(row_at + places, places < end, 0), places < end, 0) == slot
            first_place = tl.minimum(first_place, tl.min(tl.where(mine, places, end)))
            last_place = tl.maximum(last_place, tl.max(tl.where(mine, places, start)))

        at = entry_at(slot, expert, part, tl.num_programs(0))
        rank, scale, a, b = load_entry(table + at)
        if (last_place - start) // PLACES > (first_place - start) // PLACES:
            a_size = tl.where(a != 0, rank, 0) * tl.where(part == DOWN, WIDTH, HIDDEN)
            b_size = rank * tl.where(part == DOWN, HIDDEN, WIDTH)
            offset = tl.multiple_of(tl.atomic_add(used, (a_size + b_size).to(tl.int64), sem="relaxed"), LANES)
            if offset + a_size + b_size <= pool_size:
                a = tl.where(a != 0, _copy(a, pool + offset, a_size, BLOCK), 0)
                b = _copy(b, pool + offset + a_size, b_size, BLOCK)
        tl.store(gathered + at, rank)
        tl.store(gathered + at + 1, scale)
        tl.store(gathered + at + 2, a)
        tl.store(gathered + at + 3, b)


@triton.jit
def _copy(address, target, size, BLOCK: tl.constexpr):
    """Copies a factor, and gives its new address."""
    source = factor_at(address)
    for first in range(0, size, BLOCK):
        items = first + tl.arange(0, BLOCK)
        tl.store(target + items, tl.load(source + items, items < size), items < size)
    return target.to(tl.int64)


@triton.jit
def _panel_product(panel, rows, live, DEPTH: tl.constexpr, TILE: tl.constexpr):
    """Multiplies a panel by the inputs that `rows` point to, giving FP32 [LANES, rows]."""
    STEP: tl.constexpr = TILE.depth
    sums = tl.zeros((LANES, rows.shape[0]), tl.float32)
    for step in tl.range(triton.cdiv(DEPTH, STEP), num_stages=TILE.stages):
        depths = tl.arange(0, STEP)[None, :] + step * STEP
        run = tl.arange(0, STEP * LANES)[None, :] + step * STEP * LANES
        x = tl.load(rows[:, None] + depths, live[:, None] & (depths < DEPTH), 0.0)
        sums = tl.dot(_by_row(tl.load(panel + run, run < DEPTH * LANES, 0.0)), x.T, sums)
    return sums


@triton.jit
def _by_row(runs):
    """Rearranges whole lines of each panel into [rows, depth]."""
    pairs = runs.reshape(runs.shape[0], runs.shape[1] // (2 * LANES), LANES, 2)
    return pairs.permute(0, 2, 1, 3).reshape(runs.shape[0] * LANES, runs.shape[1] // LANES)


@triton.jit
def _next_slot(token_slots, slot):
    return tl.min(tl.where(token_slots > slot, token_slots, NO_SLOT))


@triton.jit
def entry_at(slot, expert, part, experts):
    return (((slot - 1) * experts + expert) * PARTS + part) * FIELDS


@triton.jit
def load_entry(entry):
    return tl.load(entry).to(tl.int32), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def factor_at(address):
    return tl.multiple_of(address.to(tl.pointer_type(tl.bfloat16)), 16)
