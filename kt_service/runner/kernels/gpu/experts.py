"""Grouped experts on Triton kernels. Nothing here waits for the device, so a CUDA graph can hold it.

A few rows run as vectors. More are sorted by expert, and run as tiles, in waves of consecutive places, which bounds
the scratch memory.
"""

from collections.abc import Callable
from functools import cache, cached_property

import torch
from torch import Tensor

from kt_service.runner.kernels.experts import PARTS, Deltas, ExpertShapes, Rows
from kt_service.runner.kernels.gpu.experts_deltas import gather_factors, shrink
from kt_service.runner.kernels.gpu.experts_packed import Layer, PackedMatrix, Shape, describe
from kt_service.runner.kernels.gpu.experts_places import add_outputs, sort_choices
from kt_service.runner.kernels.gpu.experts_product import Tile, multiply
from kt_service.runner.kernels.gpu.experts_vectors import Vectors
from kt_service.runner.kernels.gpu.launch import Launch

REREAD_BYTES = 16 << 20  # that vectors may be expected to read twice: it takes as long as sorting and adding do
# Tiles were timed on Hopper. The second of each pair serves more than FEW_ROWS for each expert, on average.
FEW_ROWS = 16
TILES = Tile(16, 16, outputs=64, depth=128, warps=4, stages=4), Tile(128, 32, outputs=128, depth=64, warps=4, stages=3)
# Where sums are scaled, each dot has sums of its own, which take registers.
SCALED_TILES = TILES[0], Tile(64, 32, outputs=128, depth=128, warps=4, stages=3)
# Groups under 128 make short dots. With fewer than four warps, Hopper runs those as other GPUs do, and sooner.
SHORT_DOT_TILES = Tile(16, 8, outputs=64, depth=128, warps=2, stages=3), SCALED_TILES[1]._replace(depth=64)
WAVE_BYTES = 256 << 20  # each wave costs each `run` three launches
PROGRAMS = 2048  # enough to fill any GPU several times; more would only start and find no work
ADDED_COLUMNS = 512  # at a time, by a program of `add_outputs`
RANK_SHARES = 4  # tasks that share the rows of one A
GATHER_ROWS = 8  # for each expert, on average. With fewer, hardly any factor is read by two tiles
POOL_BYTES = 96 << 20  # for gathered factors. They come out of WAVE_BYTES, so the memory plan hardly feels them


class GroupedExperts(ExpertShapes):
    """The Triton version, whose results are the same bits whenever the calls are the same."""

    def start(self, x: Tensor, ids: Tensor, weights: Tensor, deltas: Deltas | None = None) -> "Work":
        return Work(self, Rows(x.contiguous(), ids.contiguous(), weights.contiguous(), deltas), x.shape[0])

    def warm_up(self) -> None:
        layout, device = self.layout, self.device
        x = torch.empty(1, layout.hidden, dtype=torch.bfloat16, device=device)
        ids = torch.full((1, self.top_k), -1, dtype=torch.int32, device=device)
        bank = torch.empty(0, layout.expert_bytes, dtype=torch.uint8, device=device)
        adapted = [Deltas(ids.new_zeros(1), self.new_table(1)[0])] if self.adapter_slots else []
        for deltas in (None, *adapted):
            for rows in (1, self._few_rows, self._few_rows + 1):
                Work(self, Rows(x, ids, ids.float(), deltas), rows).run(bank, ids.new_full((layout.experts,), -1))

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

    @cached_property
    def vector_rows(self) -> int:
        """The most rows that run as vectors. Two rows share top_k^2 / experts of their experts, on average."""
        experts, rows = self.layout.experts, 1
        pair_bytes = self.top_k**2 * self.layout.expert_bytes / experts
        while 2 * (rows + 1) * self.top_k <= experts and (rows + 1) * rows / 2 * pair_bytes <= REREAD_BYTES:
            rows += 1
        return rows

    def tile(self, rows: int) -> Tile:
        matrix = self.layers[False, False].down
        tiles = TILES if not matrix.scales_sums else SHORT_DOT_TILES if matrix.scale_depth < 128 else SCALED_TILES
        return tiles[rows > self._few_rows]

    @cached_property
    def layers(self) -> dict[tuple[bool, bool], Layer]:
        """By whether the experts are in the arena, and whether the rows have adapters."""
        return {
            (in_arena, adapted): Layer(
                describe(self.layout, is_down=False, in_arena=in_arena),
                describe(self.layout, is_down=True, in_arena=in_arena),
                self.activation,
                float(self.limit),
                Shape(self.layout.experts, self.top_k, self.max_rank * adapted),
            )
            for in_arena in (False, True)
            for adapted in (False, True)
        }

    @cached_property
    def vectors(self) -> Callable[[Layer], Vectors]:
        return cache(Vectors)

    @cached_property
    def tiles(self) -> Callable[[Layer, Tile], "Tiles"]:
        return cache(Tiles)

    @cached_property
    def sort(self) -> Launch:
        return Launch(sort_choices, self.top_k, 2048, num_warps=8)

    @cached_property
    def _few_rows(self) -> int:
        return FEW_ROWS * self.layout.experts // self.top_k

    def _place_bytes(self, adapted: bool) -> int:
        return 2 * self.layout.width + 4 * self.layout.hidden + 4 * self.max_rank * adapted


class Work:
    def __init__(self, grouped: GroupedExperts, rows: Rows, tuned_rows: int) -> None:
        """Kernels are chosen as for `tuned_rows`."""
        self._grouped, self._rows, self._tuned_rows = grouped, rows, tuned_rows
        self._sums, self._is_written = rows.weights.new_empty(rows.x.shape), False
        self._places = Places(grouped, rows, tuned_rows) if tuned_rows > grouped.vector_rows else None

    def run(self, bank: Tensor, slot_of: Tensor) -> None:
        self._run(bank, slot_of, in_arena=False)

    def run_in_arena(self, layer: Tensor, slot_of: Tensor) -> None:
        if self._places is None and self._tuned_rows > 1:  # as vectors, an expert would cross PCIe for each of its rows
            self._places = Places(self._grouped, self._rows, self._tuned_rows)
        self._run(layer, slot_of, in_arena=True)

    def finish(self) -> Tensor:
        self._places = None
        return self._sums if self._is_written else self._sums.zero_()

    def _run(self, bank: Tensor, slot_of: Tensor, in_arena: bool) -> None:
        grouped, rows = self._grouped, self._rows
        layer = grouped.layers[in_arena, rows.deltas is not None]
        if self._places:
            tiles = grouped.tiles(layer, grouped.tile(self._tuned_rows))
            tiles.run(rows, self._places, bank, slot_of, self._sums, self._is_written)
        elif self._tuned_rows:
            grouped.vectors(layer).run(rows, bank, slot_of, self._sums, self._is_written)
        self._is_written = True


class Places:
    """One layer's choices sorted by expert, and the buffers of a wave."""

    def __init__(self, grouped: GroupedExperts, rows: Rows, tuned_rows: int) -> None:
        (x, ids, weights, deltas), layout = rows, grouped.layout
        choices, size = ids.numel(), grouped.wave_places(x.shape[0], deltas is not None)
        self.waves = [(start, min(start + size, choices)) for start in range(0, choices, size)]
        self.starts, self.row_at, self.place_of = (ids.new_empty(n) for n in (layout.experts + 1, choices, choices))
        grouped.sort((layout.experts, 1, 1), ids, choices, self.starts, self.row_at, self.place_of)
        self.inner, self.outputs = x.new_empty(size, layout.width), weights.new_empty(size, layout.hidden)
        self.low = x.new_empty(size, 2, grouped.max_rank) if deltas else None
        self.pool = x.new_empty(pool // 2) if deltas and (pool := grouped.pool_bytes(tuned_rows)) else None


class Tiles:
    """Runs sorted choices on tensor cores, so an expert is read once for each tile of its rows."""

    def __init__(self, layer: Layer, tile: Tile) -> None:
        self._layer, self._tile, (gate_up, down, activation, limit, shape) = layer, tile, layer
        self._multiplies = [
            Launch(multiply, matrix, activation, limit, shape, tile, num_warps=tile.warps) for matrix in (gate_up, down)
        ]
        self._shrinks = [
            Launch(shrink, matrix, shape, tile, RANK_SHARES, num_warps=tile.warps) for matrix in (gate_up, down)
        ]
        self._add = Launch(add_outputs, down.outputs, shape.top_k, ADDED_COLUMNS)

    def run(self, rows: Rows, places: Places, bank: Tensor, slot_of: Tensor, sums: Tensor, accumulate: bool) -> None:
        (x, ids, weights, deltas), layer, (count, hidden) = rows, self._layer, sums.shape
        adapters = (places.low, deltas.lora_slots, self._gather(deltas, places, slot_of)) if deltas else (None,) * 3
        for wave in places.waves:
            order = slot_of, places.starts, places.row_at, *wave, *adapters
            size = wave[1] - wave[0]
            max_tiles = min(size, size // self._tile.places + min(bank.shape[0], layer.shape.experts))
            self._multiply(layer.gate_up, x, places.inner, bank, order, max_tiles)
            self._multiply(layer.down, places.inner, places.outputs, bank, order, max_tiles)
            grid = count, min(-(-hidden // ADDED_COLUMNS), -(-PROGRAMS // count)), 1
            self._add(grid, places.outputs, sums, ids, weights, slot_of, places.place_of, *wave, int(accumulate))
            accumulate = True

    def _multiply(
        self, matrix: PackedMatrix, inputs: Tensor, out: Tensor, bank: Tensor, order: tuple, max_tiles: int
    ) -> None:
        if self._layer.shape.max_rank:
            programs = min(max_tiles * (1 if matrix.is_down else 2) * RANK_SHARES, PROGRAMS)
            self._shrinks[matrix.is_down]((programs, 1, 1), inputs, *order)
        programs = min(max_tiles * -(-matrix.outputs // self._tile.outputs), PROGRAMS)
        self._multiplies[matrix.is_down]((programs, 1, 1), inputs, out, bank, *order)

    def _gather(self, deltas: Deltas, places: Places, slot_of: Tensor) -> Tensor:
        """Gives the table of the factors, some of which may now be in the pool."""
        if (pool := places.pool) is None:
            return deltas.table
        down, gathered = self._layer.down, torch.empty_like(deltas.table)
        gather_factors[self._layer.shape.experts, len(gathered), PARTS](
            deltas.table,
            gathered,
            pool,
            len(pool),
            gathered.new_zeros(1),
            deltas.lora_slots,
            slot_of,
            places.starts,
            places.row_at,
            HIDDEN=down.outputs,
            WIDTH=down.depth,
            PLACES=self._tile.places,
            BLOCK=4096,
            num_warps=8,
        )
        return gathered
