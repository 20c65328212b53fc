"""LoRA on Triton. A program takes a tile of rows and one slot, and ends at once if none of the rows has that slot.

Places and ranks are read from the store's table, so one graph serves any adapters, and loops run to a pair's own rank.
A group is one part of a site, or one head. With few rows, the first product is split along the inputs to spread its
reads; the second adds the splits in order, so results do not depend on timing.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels import lora
from kt_service.runner.kernels.lora import Columns, LoRASlots, PairStore

__all__ = ["LoRASite", "PairStore"]

FEW_ROWS = 64
MAX_SPLITS = 16
TILE_WIDTH = 128
TILE_RANKS = tl.constexpr(16)
ALIGNMENT = tl.constexpr(lora.ALIGNMENT)


class LoRASite(lora.LoRASite):
    def shrink(self, x: Tensor, slots: LoRASlots) -> Tensor:
        return self._shrink(x[:, None], Columns(0), slots)

    def expand(self, low: Tensor, out: Tensor, slots: LoRASlots) -> None:
        self._expand(low, Columns(self.inputs), out[:, None], slots)

    def add_by_head(self, x: Tensor, down: Columns, up: Columns, out: Tensor, slots: LoRASlots) -> None:
        self._expand(self._shrink(x, down, slots), up, out, slots)

    def add_looked_up(self, ids: Tensor, out: Tensor, slots: LoRASlots) -> None:
        low = self._new_low(1, 1, len(ids))
        self._launch(_look_up, 1, low, slots, ids)
        self._expand(low, Columns(0), out[:, None], slots)

    def _shrink(self, x: Tensor, columns: Columns, slots: LoRASlots) -> Tensor:
        rows, heads, depth = x.shape
        tile = max(16, min(256 if rows <= FEW_ROWS else 128, triton.next_power_of_2(depth)))
        span = tile * triton.cdiv(depth, tile * (MAX_SPLITS if rows <= FEW_ROWS else 1))
        groups, splits = heads * len(self.widths), triton.cdiv(depth, span)
        low = self._new_low(groups, splits, rows)
        # FP32 inputs are rounded in registers, which a pipelined dot may lose on Hopper (triton-lang/triton#9433).
        self._launch(
            _shrink, groups * splits, low, slots, x, x.stride(0), x.stride(1),
            HEADS=heads, DEPTH=depth, FIRST=columns.first, STEP=columns.step, SPAN=span, TILE_DEPTH=tile,
            num_stages=1 if x.dtype == torch.float32 else 3,
        )  # fmt: skip
        return low

    def _expand(self, low: Tensor, columns: Columns, out: Tensor, slots: LoRASlots) -> None:
        (groups, splits, _, _), (_, heads, width), is_stacked = low.shape, out.shape, len(self.widths) > 1
        width = max(self.widths) if is_stacked else width
        self._launch(
            _expand, groups * triton.cdiv(width, TILE_WIDTH), low, slots, out, out.stride(0), out.stride(1),
            HEADS=heads, WIDTH=width, FIRST=columns.first, STEP=columns.step, SPLITS=splits, TILE_WIDTH=TILE_WIDTH,
            PART_UNIT=math.gcd(lora.ALIGNMENT, *self.widths) if is_stacked else 0, num_stages=1,
        )  # fmt: skip

    def _new_low(self, groups: int, splits: int, rows: int) -> Tensor:
        return self.store.values.new_empty(groups, splits, rows, self.store.max_rank, dtype=torch.float32)

    def _launch(self, kernel: Any, programs: int, low: Tensor, slots: LoRASlots, *own: Any, **constants: Any) -> None:
        values, places, rows = self.store.values, self.store.places, low.shape[2]
        tile_rows = 16 if rows <= FEW_ROWS else 64
        kernel[triton.cdiv(rows, tile_rows), programs, len(values)](
            low, slots.on_device, slots.on_device.stride(0), rows, values, values.stride(0) // lora.ALIGNMENT,
            places, places.stride(0), self.first, *own,
            INPUTS=self.inputs, MAX_RANK=self.store.max_rank, TILE_ROWS=tile_rows, **constants,
        )  # fmt: skip


lora_kernel = triton.jit(
    do_not_specialize=["slots_stride", "row_count", "first_pair"], do_not_specialize_on_alignment=["slots"]
)


@triton.jit
def _own_rows(slots, slots_stride, row_count, TILE_ROWS: tl.constexpr):
    """The tile's rows as a column, and which of them have the program's slot."""
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    return rows, tl.load(slots + rows * slots_stride, rows < row_count, 0) == tl.program_id(2) + 1


@triton.jit
def _find_pair(values, slot_size, places, places_stride, pair, own, INPUTS: tl.constexpr):
    """Gives a pair's matrix, stride, place in the table, and rank, which is 0 if no row needs the pair."""
    slot = tl.program_id(2)
    place = places + slot * places_stride + 4 * pair
    matrix = values + (slot.to(tl.int64) * slot_size + tl.load(place)) * ALIGNMENT
    stride = tl.cdiv(INPUTS + tl.load(place + 2), ALIGNMENT) * ALIGNMENT
    return matrix, stride, place, tl.load(place + 1) * tl.max(own.to(tl.int32))


@lora_kernel
def _shrink(
    low, slots, slots_stride, row_count, values, slot_size, places, places_stride, first_pair,
    x, row_stride, head_stride,
    INPUTS: tl.constexpr, MAX_RANK: tl.constexpr, TILE_ROWS: tl.constexpr, HEADS: tl.constexpr, DEPTH: tl.constexpr,
    FIRST: tl.constexpr, STEP: tl.constexpr, SPAN: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    splits: tl.constexpr = (DEPTH + SPAN - 1) // SPAN
    group, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    rows, own = _own_rows(slots, slots_stride, row_count, TILE_ROWS)
    pair = first_pair + group // HEADS
    matrix, stride, _, rank = _find_pair(values, slot_size, places, places_stride, pair, own, INPUTS)
    x += rows * row_stride + group % HEADS * head_stride
    matrix += FIRST + group % HEADS * STEP
    low += (tl.program_id(1).to(tl.int64) * row_count + rows) * MAX_RANK
    for first_rank in range(0, rank, TILE_RANKS):
        ranks = first_rank + tl.arange(0, TILE_RANKS)[None, :]
        sums = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
        for start in range(0, SPAN, TILE_DEPTH):
            depths = split * SPAN + start + tl.arange(0, TILE_DEPTH)
            inputs = tl.load(x + depths[None, :], own & (depths[None, :] < DEPTH), 0.0)
            a = tl.load(matrix + ranks * stride + depths[:, None], (ranks < rank) & (depths[:, None] < DEPTH), 0.0)
            sums = tl.dot(inputs.to(tl.bfloat16), a, sums)
        tl.store(low + ranks, sums, own & (ranks < rank))


@lora_kernel
def _look_up(
    low, slots, slots_stride, row_count, values, slot_size, places, places_stride, first_pair, ids,
    INPUTS: tl.constexpr, MAX_RANK: tl.constexpr, TILE_ROWS: tl.constexpr,
):  # fmt: skip
    rows, own = _own_rows(slots, slots_stride, row_count, TILE_ROWS)
    matrix, stride, _, rank = _find_pair(values, slot_size, places, places_stride, first_pair, own, INPUTS)
    columns = INPUTS + tl.load(ids + rows, own, 0)
    for first_rank in range(0, rank, TILE_RANKS):
        ranks = first_rank + tl.arange(0, TILE_RANKS)[None, :]
        wanted = own & (ranks < rank)
        tl.store(low + rows * MAX_RANK + ranks, tl.load(matrix + ranks * stride + columns, wanted, 0.0), wanted)


@lora_kernel
def _expand(
    low, slots, slots_stride, row_count, values, slot_size, places, places_stride, first_pair,
    out, row_stride, head_stride,
    INPUTS: tl.constexpr, MAX_RANK: tl.constexpr, TILE_ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    FIRST: tl.constexpr, STEP: tl.constexpr, SPLITS: tl.constexpr, TILE_WIDTH: tl.constexpr, PART_UNIT: tl.constexpr,
):  # fmt: skip
    """With several parts, WIDTH is that of the widest, and PART_UNIT divides them all."""
    tiles: tl.constexpr = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    group, first_column = tl.program_id(1) // tiles, tl.program_id(1) % tiles * TILE_WIDTH
    rows, own = _own_rows(slots, slots_stride, row_count, TILE_ROWS)
    pair = first_pair + group // HEADS
    matrix, stride, place, rank = _find_pair(values, slot_size, places, places_stride, pair, own, INPUTS)
    if PART_UNIT:  # the rounding changes nothing, but lets the compiler read and write several values at once
        width = tl.load(place + 2) // PART_UNIT * PART_UNIT
        out += tl.load(place + 3) // PART_UNIT * PART_UNIT
    else:
        width = WIDTH
    if (rank > 0) & (first_column < width):
        columns = first_column + tl.arange(0, TILE_WIDTH)[None, :]
        targets = out + rows * row_stride + group % HEADS * head_stride + columns
        sums = tl.load(targets, own & (columns < width), 0.0).to(tl.float32)
        for first_rank in range(0, rank, TILE_RANKS):
            ranks = first_rank + tl.arange(0, TILE_RANKS)
            shrunk = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                starts = ((group * SPLITS + split).to(tl.int64) * row_count + rows) * MAX_RANK
                shrunk += tl.load(low + starts + ranks[None, :], own & (ranks[None, :] < rank), 0.0)
            sources = matrix + FIRST + group % HEADS * STEP + ranks[:, None] * stride + columns
            b = tl.load(sources, (ranks[:, None] < rank) & (columns < width), 0.0)
            sums = tl.dot(shrunk.to(tl.bfloat16), b, sums)
        tl.store(targets, sums, own & (columns < width))
