"""Routed experts on the runner's device, read straight from the engine's packed layout.

A bank is a uint8 tensor [slots, at least the layer's expert_bytes]. A bank slot holds one expert's records end to end,
in slice order. The inputs of down and of an adapter's B are BF16, sums are FP32, and weights are exact, except that
Triton rounds a block format's weights to BF16 on tensor cores, and its inputs to 16 bits in vectors.
"""

import ctypes
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service._engine import PANEL_ROWS, LayerLayout, Layout, MatrixLayout
from kt_service.checkpoint.formats import Encoding, empty_matrix, exact_values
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

    def start(
        self,
        layer: int,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        deltas: Deltas | None = None,
        padding: Tensor | None = None,
    ) -> "Work":
        """Starts on a MoE layer. x is BF16 [rows, hidden]; ids (int32) and weights (FP32) are [rows, top_k].

        Id -1 is skipped, and so is a row with -1 in `padding`, int32 [rows, 1], where other rows have 0. Each `run`
        may read all of these again, so they must stay as they are until `finish`.
        """
        ids = ids if padding is None else ids | padding
        return Work(self, self.layout.layer(layer), Rows(x, ids, weights, deltas))

    def warm_up(self) -> None:
        """Compiles the kernels for all layers and any number of rows. In torch there is nothing to compile."""

    def scratch_bytes(self, rows: int) -> int:
        """A bound on what the work on this many rows allocates, its result and the adapters' table included."""
        hidden, columns = self.layout.hidden, self.layout.layer(0).slices[0].columns
        unpacked = 8 * 3 * hidden * columns
        products = 16 * min(rows * self.top_k, ROWS_AT_ONCE) * (hidden + 2 * columns)
        adapters = 0
        if self.adapter_slots:
            width = self.layout.width
            factors_and_deltas = 16 * (self.max_rank + ROWS_AT_ONCE) * (hidden + width)
            adapters = self.table_bytes(self.layout.layers) + factors_and_deltas + 4 * rows * self.top_k * width
        return rows * (4 * hidden + 64 * self.top_k) + unpacked + products + adapters


class Work:
    """One layer's rows on their way through its experts."""

    def __init__(self, grouped: GroupedExperts, layer: LayerLayout, rows: Rows) -> None:
        x, ids, weights, self._deltas = rows
        self._grouped, self._layer, self._x, self._weights = grouped, layer, x, weights.flatten()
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
            records = [layer[start : start + size] for start, size in self._layer.record_spans(expert)]
            self._add_expert(expert, torch.cat(records), self._choices[expert])

    def finish(self) -> Tensor:
        """Gives the sums, as FP32 [rows, hidden]. Experts that no `run` computed add nothing."""
        return self._sums

    def _add_expert(self, expert: int, records: Tensor, choices: Tensor) -> None:
        grouped, hidden, device = self._grouped, self._layer.hidden, self._x.device
        inners: dict[Tensor, list[Tensor]] = {some: [] for some in choices.split(ROWS_AT_ONCE)}
        columns, record = slice(0, 0), records.cpu().numpy()
        for part in self._layer.slices:
            gate_up = [_unpack(matrix, record, part.columns, device) for matrix in (part.gate, part.up)]
            down, down_bias = _unpack(part.down, record, hidden, device)
            columns, record = slice(columns.stop, columns.stop + part.columns), record[part.record_bytes :]
            for some, pieces in inners.items():
                rows = some // grouped.top_k
                gate, up = (bias.addmm(self._x[rows].float(), values.T) for values, bias in gate_up)
                if self._deltas:
                    gate = gate + self._delta(expert, GATE, rows, self._x[rows])[:, columns]
                    up = up + self._delta(expert, UP, rows, self._x[rows])[:, columns]
                inner = activate(gate, up, grouped.activation, grouped.limit).bfloat16()
                self._add(some, down_bias.addmm(inner.float(), down.T))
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


def _unpack(layout: MatrixLayout, record: np.ndarray, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The weights [rows, depth] and biases [rows] in FP32."""
    matrix = empty_matrix(Encoding(*layout.encoding), rows, layout.depth, layout.biased)
    layout.unpack(record, matrix)
    bias = np.zeros(rows, np.float32) if matrix.bias is None else matrix.bias
    return torch.from_numpy(exact_values(matrix, np.float32)).to(device, copy=True), torch.from_numpy(bias).to(device)
