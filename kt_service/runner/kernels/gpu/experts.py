"""Grouped experts on Triton kernels. Nothing here waits for the device, so a CUDA graph can hold it.

Choices are sorted by expert, and computed in waves of consecutive places, which bounds the scratch memory.
"""

from functools import cached_property
from typing import Any

import torch
import triton
from torch import Tensor

from kt_service.runner.kernels.experts import PARTS, Deltas, ExpertShapes
from kt_service.runner.kernels.gpu.experts_deltas import gather_factors, shrink
from kt_service.runner.kernels.gpu.experts_places import add_outputs, sort_choices
from kt_service.runner.kernels.gpu.experts_product import PackedMatrix, Tile, describe, multiply

# These follow from registers, shared memory and instruction counts, and have not been timed.
FEW_ROWS_TILE = Tile(places=16, outputs=64, depth=128, warps=4, stages=4)
MANY_ROWS_TILE = Tile(places=128, outputs=128, depth=64, warps=4, stages=3)  # two fit a multiprocessor
SCALED_OUTPUTS = 64  # the most in a tile of block FP8 or INT4
MANY_ROWS = 32  # for each expert, on average
WAVE_BYTES = 256 << 20  # each wave costs each `run` three launches
PROGRAMS = 2048  # enough to fill any GPU several times; more would only start and find no work
RANK_SHARES = 4  # tasks that share the rows of one A
GATHER_ROWS = 8  # for each expert, on average. With fewer, hardly any factor is read by two tiles
POOL_BYTES = 96 << 20  # for gathered factors. They come out of WAVE_BYTES, so the memory plan hardly feels them


class GroupedExperts(ExpertShapes):
    """The Triton version, whose results are the same bits whenever the calls are the same."""

    @cached_property
    def in_bank(self) -> list[PackedMatrix]:
        """Describes gate and up, and then down, as they lie in a bank."""
        return [describe(self.layout, is_down, in_arena=False) for is_down in (False, True)]

    @cached_property
    def in_arena(self) -> list[PackedMatrix]:
        return [describe(self.layout, is_down, in_arena=True) for is_down in (False, True)]

    def start(
        self, x: Tensor, ids: Tensor, weights: Tensor, deltas: Deltas | None = None, into: Tensor | None = None
    ) -> "Work":
        return Work(self, x.contiguous(), ids.contiguous(), weights.contiguous(), deltas, into, len(x))

    def warm_up(self) -> None:
        layout, device = self.layout, self.device
        x = torch.empty(1, layout.hidden, dtype=torch.bfloat16, device=device)
        ids = torch.full((1, self.top_k), -1, dtype=torch.int32, device=device)
        bank = torch.empty(0, layout.expert_bytes, dtype=torch.uint8, device=device)
        adapted = [Deltas(ids.new_zeros(1), self.new_table(1)[0])] if self.adapter_slots else []
        max_few_rows = MANY_ROWS * layout.experts // self.top_k
        for deltas in (None, *adapted):
            for rows in (max_few_rows, max_few_rows + 1):
                Work(self, x, ids, ids.float(), deltas, None, rows).run(bank, ids.new_full((layout.experts,), -1))

    def scratch_bytes(self, rows: int) -> int:
        rounding = 6 << 20  # torch may give each of the six tensors up to 1 MiB more
        indices = 4 * (2 * rows * self.top_k + self.layout.experts + 1)
        waves = self.wave_places(rows) * self._place_bytes(adapted=False)
        if self.adapter_slots:
            adapted = self.wave_places(rows, adapted=True) * self._place_bytes(adapted=True) + self.pool_bytes(rows)
            waves = max(waves, adapted + (3 << 20)) + self.table_bytes(self.layout.layers + 1)
        return 4 * rows * self.layout.hidden + waves + indices + rounding

    def wave_places(self, rows: int, adapted: bool = False) -> int:
        size = WAVE_BYTES - (self.pool_bytes(rows) if adapted else 0)
        return max(1, min(rows * self.top_k, size // self._place_bytes(adapted)))

    def pool_bytes(self, rows: int) -> int:
        layout = self.layout
        every_factor = self.adapter_slots * layout.experts * PARTS * self.max_rank * (layout.hidden + layout.width)
        return min(POOL_BYTES, 2 * every_factor) if rows * self.top_k > GATHER_ROWS * layout.experts else 0

    def tile(self, rows: int) -> Tile:
        tile = MANY_ROWS_TILE if rows * self.top_k > MANY_ROWS * self.layout.experts else FEW_ROWS_TILE
        if not (matrix := self.in_bank[0]).scales_sums:
            return tile
        # A step then has sums of its own, which take registers, and must stay under one scale.
        depth = min(tile.depth, matrix.scale_depth)
        stages = tile.stages if depth == tile.depth else 2 * tile.stages
        return tile._replace(outputs=min(tile.outputs, SCALED_OUTPUTS), depth=depth, stages=stages)

    def _place_bytes(self, adapted: bool) -> int:
        return 2 * self.layout.width + 4 * self.layout.hidden + 4 * self.max_rank * adapted


class Work:
    def __init__(
        self,
        grouped: GroupedExperts,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        deltas: Deltas | None,
        into: Tensor | None,
        tuned_rows: int,
    ) -> None:
        """Kernels are chosen as for `tuned_rows`."""
        self._grouped, self._tile = grouped, grouped.tile(tuned_rows)
        self._x, self._ids, self._weights, self._deltas = x, ids, weights, deltas
        layout, choices, places = grouped.layout, ids.numel(), grouped.wave_places(len(x), deltas is not None)
        self._waves = [(start, min(start + places, choices)) for start in range(0, choices, places)]
        self._inner, self._outputs = x.new_empty(places, layout.width), weights.new_empty(places, layout.hidden)
        self._sums, self._sums_written = weights.new_empty(x.shape) if into is None else into, into is not None
        self._starts, self._row_at, self._place_of = (ids.new_empty(n) for n in (layout.experts + 1, choices, choices))
        sort_choices[(layout.experts,)](
            ids, choices, self._starts, self._row_at, self._place_of, TOP_K=grouped.top_k, BLOCK=2048, num_warps=8
        )
        self._low = x.new_empty(places, 2, grouped.max_rank) if deltas else None
        self._pool = x.new_empty(grouped.pool_bytes(tuned_rows) // 2) if deltas else None

    def run(self, bank: Tensor, slot_of: Tensor) -> None:
        self._run(bank, slot_of, *self._grouped.in_bank)

    def run_in_arena(self, layer: Tensor, slot_of: Tensor) -> None:
        self._run(layer, slot_of, *self._grouped.in_arena)

    def finish(self) -> Tensor:
        del self._inner, self._outputs, self._low, self._pool
        return self._sums if self._sums_written else self._sums.zero_()

    def _run(self, bank: Tensor, slot_of: Tensor, gate_up: PackedMatrix, down: PackedMatrix) -> None:
        deltas = self._gather(self._deltas, slot_of) if self._deltas else None
        for wave in self._waves:
            self._multiply(gate_up, self._x, self._inner, bank, slot_of, wave, deltas)
            self._multiply(down, self._inner, self._outputs, bank, slot_of, wave, deltas)
            self._add_outputs(slot_of, wave)

    def _gather(self, deltas: Deltas, slot_of: Tensor) -> Deltas:
        if (pool := self._pool) is None or not len(pool):
            return deltas
        layout, gathered = self._grouped.layout, torch.empty_like(deltas.table)
        gather_factors[layout.experts, len(gathered), PARTS](
            deltas.table,
            gathered,
            pool,
            len(pool),
            gathered.new_zeros(1),
            deltas.lora_slots,
            slot_of,
            self._starts,
            self._row_at,
            HIDDEN=layout.hidden,
            WIDTH=layout.width,
            PLACES=self._tile.places,
            BLOCK=4096,
            num_warps=8,
        )
        return Deltas(deltas.lora_slots, gathered)

    def _multiply(
        self,
        matrix: PackedMatrix,
        inputs: Tensor,
        out: Tensor,
        bank: Tensor,
        slot_of: Tensor,
        wave: tuple[int, int],
        deltas: Deltas | None,
    ) -> None:
        grouped, tile, places = self._grouped, self._tile, wave[1] - wave[0]
        max_tiles = min(places, places // tile.places + min(len(bank), grouped.layout.experts))
        tiles = slot_of, self._starts, self._row_at, *wave
        options: dict[str, Any] = {"EXPERTS": grouped.layout.experts, "TILE": tile, "num_warps": tile.warps}
        if deltas:
            programs = min(max_tiles * (1 if matrix.is_down else 2) * RANK_SHARES, PROGRAMS)
            options["MAX_RANK"] = grouped.max_rank
            sizes = matrix.depth, matrix.is_down, RANK_SHARES
            shrink[(programs,)](inputs, self._low, *deltas, *tiles, *sizes, **options)
            options |= {"low": self._low, "lora_slots": deltas.lora_slots, "table": deltas.table}
        programs = min(max_tiles * triton.cdiv(matrix.outputs, tile.outputs), PROGRAMS)
        multiply[(programs,)](inputs, out, bank, *tiles, matrix, grouped.activation, float(grouped.limit), **options)

    def _add_outputs(self, slot_of: Tensor, wave: tuple[int, int]) -> None:
        (rows, hidden), block = self._x.shape, 512
        add_outputs[rows, min(triton.cdiv(hidden, block), triton.cdiv(PROGRAMS, rows))](
            self._outputs,
            self._sums,
            self._ids,
            self._weights,
            slot_of,
            self._place_of,
            *wave,
            int(self._sums_written),
            HIDDEN=hidden,
            TOP_K=self._grouped.top_k,
            BLOCK=block,
        )
        self._sums_written = True
