"""Grouped experts on Triton kernels. Nothing here waits for the device, so a CUDA graph can hold it.

One row runs as vectors, and up to eight as dots. More are sorted by expert, and run as tiles, in waves of consecutive
places, which bounds the scratch memory.
"""

from functools import cache, cached_property
from itertools import product

import torch
from torch import Tensor

from kt_service.runner.kernels.experts import PARTS, Deltas, ExpertShapes, Rows
from kt_service.runner.kernels.gpu.experts_deltas import gather_factors, shrink
from kt_service.runner.kernels.gpu.experts_dots import Dots
from kt_service.runner.kernels.gpu.experts_packed import (
    Bank,
    Kind,
    MatrixShape,
    Packing,
    Shape,
    describe,
    matrix_shapes,
)
from kt_service.runner.kernels.gpu.experts_places import add_outputs, sort_choices
from kt_service.runner.kernels.gpu.experts_product import Tile, multiply
from kt_service.runner.kernels.gpu.experts_vectors import Vectors
from kt_service.runner.kernels.gpu.launch import Launch, compiling
from kt_service.runner.kernels.gpu.panels import Format, grids_for
from kt_service.runner.kernels.gpu.warp_dots import FEW_TOKENS

REREAD_BYTES = 16 << 20  # that vectors may be expected to read twice: it takes as long as sorting and adding do
# Tiles were timed on Hopper. The second of each pair serves more than FEW_ROWS for each expert, on average.
FEW_ROWS = 16
TILES = Tile(16, 16, outputs=64, depth=128, warps=4, stages=4), Tile(128, 32, outputs=128, depth=64, warps=4, stages=3)
# Where sums are scaled, each dot has sums of its own, which take registers.
SCALED_TILES = TILES[0], Tile(64, 32, outputs=128, depth=128, warps=4, stages=3)
# Groups under 128 make short dots. With fewer than four warps, Hopper runs those as other GPUs do, and sooner.
SHORT_DOT_TILES = Tile(16, 8, outputs=64, depth=128, warps=2, stages=3), SCALED_TILES[1]._replace(depth=64)
# With two warps, every GPU runs the same dots, and a block format's weights stay in registers.
BLOCK_TILES = Tile(16, 8, outputs=64, depth=128, warps=2, stages=2, run=4), TILES[1]
WAVE_BYTES = 256 << 20  # each wave costs each `run` three launches
PROGRAMS = 2048  # enough to fill any GPU several times; more would only start and find no work
ADDED_COLUMNS = 512  # at a time, by a program of `add_outputs`
RANK_SHARES = 4  # tasks that share the rows of one A
GATHER_ROWS = 8  # for each expert, on average. With fewer, hardly any factor is read by two tiles
POOL_BYTES = 96 << 20  # for gathered factors. They come out of WAVE_BYTES, so the memory plan hardly feels them


class GroupedExperts(ExpertShapes):
    """The Triton version, whose results are the same bits whenever the calls are the same."""

    dot_rows = range(2, FEW_TOKENS + 1)  # if none has an adapter

    def start(
        self,
        layer: int,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        deltas: Deltas | None = None,
        padding: Tensor | None = None,
    ) -> "Work":
        rows = Rows(x.contiguous(), ids.contiguous(), weights.contiguous(), deltas)
        return Work(self, self._kinds[layer], rows, x.shape[0], padding)

    def warm_up(self) -> None:
        with compiling():
            self._run_every_kernel()
        self._run_every_kernel()

    def scratch_bytes(self, rows: int) -> int:
        rounding = 6 << 20  # torch may give each of the six tensors up to 1 MiB more
        indices = 4 * (2 * rows * self.top_k + self.layout.experts + 1)
        waves = self.wave_places(rows) * self._place_bytes(adapted=False)
        if self.adapter_slots:
            adapted = self.wave_places(rows, adapted=True) * self._place_bytes(adapted=True) + self.pool_bytes(rows)
            waves = max(waves, adapted + (3 << 20)) + self.table_bytes(self.layout.layers + 1)
        waves += min(rows, FEW_TOKENS) * self.top_k * FEW_TOKENS * (2 * self.layout.width + 8)  # for dots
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
        """The most rows with adapters that run as vectors. Two rows share top_k^2 / experts experts, on average."""
        experts, rows = self.layout.experts, 1
        pair_bytes = self.top_k**2 * max(kind.expert_bytes for kind in self.layout.kinds) / experts
        while 2 * (rows + 1) * self.top_k <= experts and (rows + 1) * rows / 2 * pair_bytes <= REREAD_BYTES:
            rows += 1
        return min(rows, FEW_TOKENS)

    def has_many_rows(self, rows: int) -> bool:
        return rows > self._few_rows

    @cached_property
    def vectors(self) -> list[Vectors]:
        """By whether the rows have adapters."""
        return [Vectors(*self._constants(adapted)) for adapted in (False, True)]

    @cached_property
    def dots(self) -> Dots:
        return Dots(*self._constants(adapted=False), self.device)

    @cached_property
    def tiles(self) -> list[list["Tiles"]]:
        """By whether the rows have adapters, and whether they are many."""
        return [[Tiles(*self._constants(adapted), many) for many in (False, True)] for adapted in (False, True)]

    @cached_property
    def grids(self) -> Tensor | None:
        tables = (grids_for(one.format, self.device) for kind in self._kinds for one in (kind.gate, kind.up, kind.down))
        return next((table for table in tables if table is not None), None)

    @cached_property
    def sort(self) -> Launch:
        return Launch(sort_choices, self.top_k, 2048, num_warps=8)

    @cached_property
    def _few_rows(self) -> int:
        return FEW_ROWS * self.layout.experts // self.top_k

    @cached_property
    def _kinds(self) -> list[Kind]:
        """Of each layer."""
        distinct = [describe(kind) for kind in self.layout.kinds]
        return [distinct[number] for number in self.layout.kind_of]

    def _constants(self, adapted: bool) -> tuple[tuple[MatrixShape, MatrixShape], str, float, Shape]:
        shape = Shape(self.layout.experts, self.top_k, self.max_rank * adapted)
        return matrix_shapes(self.layout), self.activation, float(self.limit), shape

    def _run_every_kernel(self) -> None:
        layout, device = self.layout, self.device
        x = torch.empty(1, layout.hidden, dtype=torch.bfloat16, device=device)
        ids = torch.full((1, self.top_k), -1, dtype=torch.int32, device=device)
        bank, slot_of = torch.empty(0, 64, dtype=torch.uint8, device=device), ids.new_full((layout.experts,), -1)
        adapted = [Deltas(ids.new_zeros(1), self.new_table(1)[0])] if self.adapter_slots else []
        sizes = self._few_rows + 1, self._few_rows, 2, 1  # the slowest to compile comes first
        for rows, deltas, kind in product(sizes, (*adapted, None), dict.fromkeys(self._kinds)):
            work = Work(self, kind, Rows(x, ids, ids.float(), deltas), rows)
            work.run(bank, slot_of)
            work.run_in_arena(bank, slot_of)

    def _place_bytes(self, adapted: bool) -> int:
        return 2 * self.layout.width + 4 * self.layout.hidden + 4 * self.max_rank * adapted


class Work:
    def __init__(
        self, grouped: GroupedExperts, kind: Kind, rows: Rows, tuned_rows: int, padding: Tensor | None = None
    ) -> None:
        """Kernels are chosen as for `tuned_rows`."""
        self._grouped, self._kind, self._rows, self._tuned_rows = grouped, kind, rows, tuned_rows
        self._padding, self._as_dots = padding, rows.deltas is None and tuned_rows in grouped.dot_rows
        self._sums, self._is_written = rows.weights.new_empty(rows.x.shape), False
        self._places: Places | None = None
        if not self._as_dots and tuned_rows > grouped.vector_rows:
            self._sort()

    def run(self, bank: Tensor, slot_of: Tensor) -> None:
        self._run(bank, slot_of, is_arena=False)

    def run_in_arena(self, layer: Tensor, slot_of: Tensor) -> None:
        # As vectors, an expert would cross PCIe for each of its rows. Dots ask for pieces that are too small for PCIe.
        if self._places is None and self._tuned_rows > 1:
            self._sort()
        self._run(layer, slot_of, is_arena=True)

    def finish(self) -> Tensor:
        self._places = None
        return self._sums if self._is_written else self._sums.zero_()

    def _sort(self) -> None:
        self._places = Places(self._grouped, self._padded(), self._tuned_rows)

    def _padded(self) -> Rows:
        """Only dots apply the padding themselves."""
        if self._padding is not None:
            self._rows, self._padding = self._rows._replace(ids=self._rows.ids | self._padding), None
        return self._rows

    def _run(self, memory: Tensor, slot_of: Tensor, is_arena: bool) -> None:
        grouped, rows, adapted = self._grouped, self._rows, self._rows.deltas is not None
        records = self._kind.in_arena if is_arena else self._kind.in_bank(memory.stride(0))
        bank = Bank(self._kind, memory, grouped.grids, records, slot_of, is_arena)
        if self._places:
            tiles = grouped.tiles[adapted][grouped.has_many_rows(self._tuned_rows)]
            tiles.run(rows, self._places, bank, self._sums, self._is_written)
        elif self._as_dots:
            grouped.dots.run(rows, self._padding, bank, self._sums, self._is_written)
        elif self._tuned_rows:
            grouped.vectors[adapted].run(self._padded(), bank, self._sums, self._is_written)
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

    def __init__(
        self, matrices: tuple[MatrixShape, MatrixShape], activation: str, limit: float, shape: Shape, many_rows: bool
    ) -> None:
        self._matrices, self._activation, self._shape = matrices, (activation, limit), shape
        self._many_rows, self._products = many_rows, cache(self._new_product)
        hidden, width, self._shrink_tile = matrices[1].outputs, matrices[1].depth, TILES[many_rows]
        self._shrinks = [Launch(shrink, matrix, shape, self._shrink_tile, RANK_SHARES) for matrix in matrices]
        self._gather_factors = Launch(gather_factors, hidden, width, self._shrink_tile.places, 4096, num_warps=8)
        self._add = Launch(add_outputs, hidden, shape.top_k, ADDED_COLUMNS)

    def run(self, rows: Rows, places: Places, bank: Bank, sums: Tensor, accumulate: bool) -> None:
        (x, ids, weights, deltas), kind, slot_of, (count, hidden) = rows, bank.kind, bank.slot_of, sums.shape
        adapters = (places.low, deltas.lora_slots, self._gather(deltas, places, slot_of)) if deltas else (None,) * 3
        gate_up = (kind.gate_up, None) if kind.gate_up else (kind.gate, kind.up)
        products = (gate_up, x, places.inner), ((kind.down, None), places.inner, places.outputs)
        experts = min(bank.memory.shape[0], self._shape.experts)
        for wave in places.waves:
            order: tuple = slot_of, places.starts, places.row_at, *wave, *adapters
            size = wave[1] - wave[0]
            for matrix, records, (packings, inputs, out) in zip(self._matrices, bank.records, products, strict=True):
                if deltas:
                    tasks = (1 if matrix.is_down else 2) * RANK_SHARES
                    self._shrinks[matrix.is_down](_grid(size, experts, self._shrink_tile, tasks), inputs, *order)
                launch, tile = self._products(matrix, *packings)
                grid = _grid(size, experts, tile, -(-matrix.outputs // tile.outputs))
                launch(grid, inputs, out, bank.memory, bank.grids, records, *order)
            grid = count, min(-(-hidden // ADDED_COLUMNS), -(-PROGRAMS // count)), 1
            self._add(grid, places.outputs, sums, ids, weights, slot_of, places.place_of, *wave, int(accumulate))
            accumulate = True

    def _new_product(self, matrix: MatrixShape, packing: Packing, up: Packing | None) -> tuple[Launch, Tile]:
        tile = choose_tile([one.format for one in (packing, up) if one], self._many_rows)
        return Launch(multiply, matrix, packing, up, *self._activation, self._shape, tile, num_warps=tile.warps), tile

    def _gather(self, deltas: Deltas, places: Places, slot_of: Tensor) -> Tensor:
        """Gives the table of the factors, some of which may now be in the pool."""
        if (pool := places.pool) is None:
            return deltas.table
        gathered = torch.empty_like(deltas.table)
        tables, order = (deltas.table, gathered), (deltas.lora_slots, slot_of, places.starts, places.row_at)
        grid = self._shape.experts, len(gathered), PARTS
        self._gather_factors(grid, *tables, pool, len(pool), gathered.new_zeros(1), *order)
        return gathered


def choose_tile(formats: list[Format], many_rows: bool) -> Tile:
    """The tile for a product that reads those formats."""
    if scaled := [one.scale_depth for one in formats if one.scales_sums]:
        return (SHORT_DOT_TILES if min(scaled) < 128 else SCALED_TILES)[many_rows]
    return (BLOCK_TILES if any(one.is_block for one in formats) else TILES)[many_rows]


def _grid(places: int, experts: int, tile: Tile, tasks: int) -> tuple[int, int, int]:
    """For that many tasks in each of the most tiles that the places of those experts can make."""
    return min(tasks * min(places, places // tile.places + experts), PROGRAMS), 1, 1
