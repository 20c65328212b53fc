"""Routed experts on the runner's device, read straight from the engine's packed layout.

A bank is a uint8 tensor [slots, layout.expert_bytes]. A bank slot holds one expert's records end to end, in slice
order. The roundings are the engine's: the inputs of down and of an adapter's B are BF16, sums are FP32, and
weights are exact.
"""

import ctypes
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service._engine import PANEL_ROWS, Layout, MatrixLayout, record_spans
from kt_service.checkpoint.formats import VALUES_OF_BYTE
from kt_service.runner.kernels.torch_backend import activate

ROWS_AT_ONCE = 1024
GATE, UP, DOWN = range(PARTS := 3)


class FactorEntry(NamedTuple):
    """An adapter's factors for one part of one expert. A is [rank, in] and B is [out, rank], in BF16 panels."""

    rank: int  # a multiple of PANEL_ROWS; 0: no delta
    scale: int  # the bits of an FP32
    a: int  # an address, aligned to 16 bytes; 0: this is up, and its A and its scale are gate's
    b: int


class Deltas(NamedTuple):
    """The adapters of one layer. Triton kernels read factors wherever the GPU can, and torch on the host."""

    lora_slots: Tensor  # int32 [rows], contiguous; 0 is the base model
    table: Tensor  # int64 [LoRA slots from 1 on, experts, PARTS, a FactorEntry]


class Rows(NamedTuple):
    """What a `Work` was started on."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    deltas: Deltas | None


def scale_dtype(layout: Layout) -> torch.dtype | None:
    return {
        "fp8_block": torch.float32,
        "mxfp4": torch.float8_e8m0fnu,
        "nvfp4": torch.float8_e4m3fn,
        "int4": getattr(torch, layout.int4_scale),
    }.get(layout.format)


class ExpertShapes:
    """The sizes from which every backend builds its `GroupedExperts`."""

    def __init__(
        self,
        layout: Layout,
        activation: str,
        limit: float,
        top_k: int,
        device: torch.device,
        adapter_slots: int = 0,
        max_rank: int = 0,
    ) -> None:
        self.layout, self.activation, self.limit, self.top_k, self.device = layout, activation, limit, top_k, device
        self.adapter_slots, self.max_rank = adapter_slots, -(-max_rank // PANEL_ROWS) * PANEL_ROWS

    def new_table(self, layers: int) -> Tensor:
        """The table of `Deltas` for each layer, with every slot empty."""
        shape = layers, self.adapter_slots, self.layout.experts, PARTS, len(FactorEntry._fields)
        return torch.zeros(shape, dtype=torch.int64, device=self.device)

    def table_bytes(self, layers: int) -> int:
        return 8 * layers * self.adapter_slots * self.layout.experts * PARTS * len(FactorEntry._fields)


class GroupedExperts(ExpertShapes):
    """For each row, the weighted sum of `down(act(gate(x), up(x)))` over those of its experts that banks supply."""

    def start(self, x: Tensor, ids: Tensor, weights: Tensor, deltas: Deltas | None = None) -> "Work":
        """x is BF16 [rows, hidden]; ids (int32) and weights (FP32) are [rows, top_k]. Id -1 is skipped.

        Each `run` may read all of these again, so they must stay as they are until `finish`.
        """
        return Work(self, x, ids, weights, deltas)

    def warm_up(self) -> None:
        """Compiles the kernels for any number of rows. In torch there is nothing to compile."""

    def scratch_bytes(self, rows: int) -> int:
        """A bound on what the work on this many rows allocates, its result and the adapters' table included."""
        hidden, columns = self.layout.hidden, self.layout.slices[0].columns
        unpacked = 16 * 3 * hidden * columns
        products = 16 * min(rows * self.top_k, ROWS_AT_ONCE) * (hidden + 2 * columns)
        adapters = 0
        if self.adapter_slots:
            width = self.layout.width
            factors_and_deltas = 16 * (self.max_rank + ROWS_AT_ONCE) * (hidden + width)
            adapters = self.table_bytes(self.layout.layers) + factors_and_deltas + 4 * rows * self.top_k * width
        return rows * (4 * hidden + 64 * self.top_k) + unpacked + products + adapters


class Work:
    """One layer's rows on their way through its experts."""

    def __init__(self, grouped: GroupedExperts, x: Tensor, ids: Tensor, weights: Tensor, deltas: Deltas | None) -> None:
        self._grouped, self._x, self._weights, self._deltas = grouped, x, weights.flatten(), deltas
        counts = (ids.flatten() + 1).bincount(minlength=grouped.layout.experts + 1)
        self._choices = ids.flatten().argsort(stable=True).split(counts.tolist())[1:]
        self._sums = torch.zeros(x.shape, device=x.device)

    def run(self, bank: Tensor, slot_of: Tensor) -> None:
        """Computes the experts that have a slot in the bank. slot_of is int32 [experts], with -1 for the others.

        No expert may come twice. Later work on the same stream may overwrite the bank and slot_of.
        """
        for expert, (choices, slot) in enumerate(zip(self._choices, slot_of.tolist(), strict=True)):
            if slot >= 0 and len(choices):
                self._add_expert(expert, bank[slot], choices)

    def run_in_arena(self, layer: Tensor, slot_of: Tensor) -> None:
        """Does what `run` does, on one layer of the arena. There, an expert's bank slot is its own number."""
        for expert in (slot_of >= 0).nonzero().flatten().tolist():
            records = [layer[start : start + size] for start, size in record_spans(self._grouped.layout, expert)]
            self._add_expert(expert, torch.cat(records).to(self._x.device), self._choices[expert])

    def finish(self) -> Tensor:
        """Gives the sums, as FP32 [rows, hidden]. Experts that no `run` computed add nothing."""
        return self._sums

    def _add_expert(self, expert: int, records: Tensor, choices: Tensor) -> None:
        grouped, layout = self._grouped, self._grouped.layout
        inners: dict[Tensor, list[Tensor]] = {some: [] for some in choices.split(ROWS_AT_ONCE)}
        columns = slice(0, 0)
        for part, record in zip(layout.slices, records.split([s.record_bytes for s in layout.slices]), strict=True):
            assert part.gate_up is not None
            gate_up, gate_up_bias = _unpack(layout, part.gate_up, record)
            down, down_bias = _unpack(layout, part.down, record)
            columns = slice(columns.stop, columns.stop + part.columns)
            for some, pieces in inners.items():
                rows = some // grouped.top_k
                both = gate_up_bias.addmm(self._x[rows].float(), gate_up.T)
                gate, up = (half.flatten(1) for half in both.unflatten(1, (-1, 2, PANEL_ROWS)).unbind(2))
                if self._deltas:
                    gate = gate + self._delta(expert, GATE, rows, self._x[rows])[:, columns]
                    up = up + self._delta(expert, UP, rows, self._x[rows])[:, columns]
                inner = activate(gate, up, grouped.activation, grouped.limit).bfloat16()
                self._add(some, down_bias.addmm(inner.float(), down.T)[:, : layout.hidden])
                if self._deltas:
                    pieces.append(inner)
        if self._deltas:
            for some, pieces in inners.items():
                self._add(some, self._delta(expert, DOWN, some // grouped.top_k, torch.cat(pieces, 1)))

    def _add(self, choices: Tensor, out: Tensor) -> None:
        self._sums.index_add_(0, choices // self._grouped.top_k, out * self._weights[choices, None])

    def _delta(self, expert: int, part: int, rows: Tensor, x: Tensor) -> Tensor:
        assert self._deltas
        layout, slots = self._grouped.layout, self._deltas.lora_slots[rows]
        delta = torch.zeros(len(x), layout.hidden if part == DOWN else layout.width, device=x.device)
        for slot in slots[slots > 0].unique().tolist():
            entries = [FactorEntry(*fields) for fields in self._deltas.table[slot - 1, expert].tolist()]
            if (entry := entries[part]).rank:
                a = _read_factor(entry.a or entries[GATE].a, entry.rank, x.shape[1]).to(x.device)
                b = _read_factor(entry.b, delta.shape[1], entry.rank).to(x.device)
                low = x[slots == slot].float() @ a.T * float(np.int32(entry.scale).view(np.float32))
                delta[slots == slot] = low.bfloat16().float() @ b.T
        return delta


def _read_factor(address: int, rows: int, depth: int) -> Tensor:
    stored = torch.frombuffer((ctypes.c_int16 * (rows * depth)).from_address(address), dtype=torch.bfloat16)
    return stored.view(-1, depth // 2, PANEL_ROWS, 2).transpose(1, 2).reshape(rows, depth).float()


def _unpack(layout: Layout, matrix: MatrixLayout, data: Tensor) -> tuple[Tensor, Tensor]:
    """The weights [rows, depth] and biases [rows] in FP32, padding rows included."""
    storage, rows = layout.storage, matrix.panels * PANEL_ROWS

    def by_row(offset: int, panel_bytes: int, lanes: int, dtype: torch.dtype) -> Tensor:
        """A panel interleaves the items of its rows, or has one lane for all of them."""
        items = data[offset : offset + matrix.panels * panel_bytes].view(dtype).view(matrix.panels, -1, lanes)
        return items.mT.expand(-1, PANEL_ROWS, -1).contiguous().view(rows, -1)

    words = by_row(matrix.codes_offset, matrix.panel_bytes, PANEL_ROWS, torch.int32)
    if layout.format == "bf16":
        values = words.view(torch.bfloat16).float()
    else:
        table = torch.from_numpy(VALUES_OF_BYTE[layout.format]).to(data.device)
        values = table[words.view(torch.uint8).int()].flatten(1)
    if dtype := scale_dtype(layout):
        scales = by_row(matrix.scales_offset, matrix.panel_scale_bytes, storage.scale_lanes, dtype).float()
        values *= scales.repeat_interleave(storage.scale_depth, 1)[:, : matrix.depth]
    if storage.factor_lanes:
        values *= by_row(matrix.factors_offset, 4 * storage.factor_lanes, storage.factor_lanes, torch.float32)
    if not layout.biased:
        return values, values.new_zeros(rows)
    return values, data[matrix.bias_offset :][: 4 * rows].view(torch.float32)
