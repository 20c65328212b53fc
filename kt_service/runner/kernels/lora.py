"""LoRA on all but the routed experts, in torch.

A pair is one BF16 matrix with a row for each unit of rank: A's row, then B's column times the scale. So a pair takes
the bytes of its own rank, and it can be applied in either direction, or head by head, by naming other columns.
`shrink` is the product with A, and `expand` the one with B. Between them the values are rounded to BF16.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_service.runner.kernels.side_stream import IN_ORDER, SideStream
from kt_service.runner.kernels.torch_backend import TorchBackend

ALIGNMENT = 8  # values. Each row of a pair starts at a multiple of 16 bytes

Rows = slice | Tensor
Matrices = list[np.ndarray | None]  # a site's pairs in one adapter
NewTensor = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True)
class LoRASlots:
    """The LoRA slot of each token, as int32. 0 is the base model, and so is an empty slot."""

    on_device: Tensor
    on_host: Tensor  # A replayed CUDA graph sees no new values in this one
    stream: SideStream = IN_ORDER  # for the products with A

    def __getitem__(self, rows: slice) -> "LoRASlots":
        return replace(self, on_device=self.on_device[rows], on_host=self.on_host[rows])

    def first_repeated(self, count: int) -> "LoRASlots":
        return replace(self, on_device=self.on_device[:1].expand(count), on_host=self.on_host[:1].expand(count))

    @cached_property
    def groups(self) -> list[tuple[int, Rows]]:
        """The rows of each slot but 0."""
        slots, groups = np.array(self.on_host.tolist()), list[tuple[int, Rows]]()
        for slot in np.unique(slots[slots > 0]).tolist():
            rows = np.flatnonzero(slots == slot)
            if rows[-1] - rows[0] < len(rows):
                groups.append((slot, slice(int(rows[0]), int(rows[-1]) + 1)))
            else:
                groups.append((slot, torch.from_numpy(rows).to(self.on_device.device, non_blocking=True)))
        return groups


class Columns(NamedTuple):
    """Some columns of a pair's matrix. Head h meets those from `first + h * step` on."""

    first: int
    step: int = 0


@dataclass(frozen=True, eq=False)
class LoRASite:
    """A stacked matrix that adapters may change, with a pair for each part. Parts share the input."""

    store: "PairStore"
    first: int  # the number of its first pair in the model
    inputs: int
    widths: tuple[int, ...]
    by_rows: bool  # it is only ever shrunk and expanded

    @cached_property
    def edges(self) -> list[int]:
        return [0, *accumulate(self.widths)]

    @cached_property
    def strides(self) -> list[int]:
        return [-(-(self.inputs + width) // ALIGNMENT) * ALIGNMENT for width in self.widths]

    def shrink(self, x: Tensor, slots: LoRASlots) -> Any:
        """Multiplies x, [rows, inputs], by each A. The result is for `expand` alone."""
        return [
            (rows, part, pair, _rounded(x[rows].float() @ pair[:, : self.inputs].T))
            for slot, rows in slots.groups
            for part in range(len(self.widths))
            if (pair := self.store.pair(slot, self, part)) is not None
        ]

    def expand(self, low: Any, out: Tensor, slots: LoRASlots) -> None:
        """Multiplies by each B, and adds the products to out, [rows, all the widths]."""
        for rows, part, pair, values in low:
            out[rows, self.edges[part] : self.edges[part + 1]] += values @ pair[:, self.inputs :]

    def add_by_head(self, x: Tensor, down: Columns, up: Columns, out: Tensor, slots: LoRASlots) -> None:
        """Takes x through the one pair's `down` columns, then through its `up` ones. Both are [rows, heads, width]."""
        for slot, rows in slots.groups:
            if (pair := self.store.pair(slot, self, 0)) is not None:
                low = _rounded(x[rows].transpose(0, 1).float() @ _by_head(pair, down, x).mT)
                out[rows] += (low @ _by_head(pair, up, out)).transpose(0, 1)

    def add_looked_up(self, ids: Tensor, out: Tensor, slots: LoRASlots) -> None:
        """Adds rows `ids` of the one pair's product, as of an embedding table."""
        for slot, rows in slots.groups:
            if (pair := self.store.pair(slot, self, 0)) is not None:
                out[rows] += pair[:, self.inputs + ids[rows]].T @ pair[:, : self.inputs]


class PackedPairs(NamedTuple):
    """An adapter's pairs on the host, end to end."""

    values: Tensor
    places: Tensor  # int32 [pairs, 4]: start / ALIGNMENT, rank (0: absent), width, and first column of the output


class PairStore:
    """The LoRA slots' memory. Its addresses never change, so a captured graph reads whichever adapters it holds."""

    def __init__(self, kernels: TorchBackend) -> None:
        self.kernels = kernels
        self.max_rank = self._pairs = self._rank_values = 0
        self._held: dict[int, Any] = {}

    def add_site(self, inputs: int, widths: tuple[int, ...], by_rows: bool) -> LoRASite:
        site = self.kernels.operation(LoRASite)(self, self._pairs, inputs, widths, by_rows)
        self._pairs += len(widths)
        self._rank_values += sum(site.strides)
        return site

    def slot_bytes(self, max_rank: int) -> int:
        """What the memory plan must reserve for each slot."""
        return max_rank * self._rank_values * torch.bfloat16.itemsize

    def allocate(self, slots: int, max_rank: int, new: NewTensor | None = None) -> None:
        """Slot s is row s - 1 of both tensors. An empty slot's values are never touched, so they need no memory."""
        self.max_rank, device = max_rank, self.kernels.device
        shape = slots, max_rank * self._rank_values
        self.values = new(shape, torch.bfloat16) if new else torch.empty(shape, dtype=torch.bfloat16, device=device)
        self.places = torch.zeros(slots, self._pairs, 4, dtype=torch.int32, device=device)

    def pack(self, sites: Iterable[tuple[LoRASite, Matrices]]) -> Any:
        """Packs an adapter, on any thread. Numpy's copies neither hold the GIL nor wake torch's threads."""
        places, held, size = np.zeros((self._pairs, 4), np.int32), [], 0
        for site, matrices in sites:
            for part, matrix in enumerate(matrices):
                if matrix is not None:
                    places[site.first + part] = size // ALIGNMENT, len(matrix), site.widths[part], site.edges[part]
                    held.append((size, site.strides[part], matrix))
                    size += len(matrix) * site.strides[part]
        pinned = self.kernels.device.type == "cuda"
        values = torch.empty(size, dtype=torch.int16, pin_memory=pinned)
        for start, stride, matrix in held:
            rows = values.numpy()[start : start + len(matrix) * stride].reshape(-1, stride)
            rows[:, : matrix.shape[1]] = matrix.view(np.int16)
        table = torch.from_numpy(places)
        return PackedPairs(values.view(torch.bfloat16), table.pin_memory() if pinned else table)

    def set_slot(self, slot: int, packed: Any | None) -> None:
        """Fills or empties a slot. It queues two copies, and waits for neither."""
        if packed is None:
            self._held.pop(slot, None)
            self.places[slot - 1].zero_()
            return
        self._held[slot] = packed.places.numpy()
        self.values[slot - 1, : len(packed.values)].copy_(packed.values, non_blocking=True)
        self.places[slot - 1].copy_(packed.places, non_blocking=True)

    def pair(self, slot: int, site: LoRASite, part: int) -> Tensor | None:
        """One pair's matrix in FP32, or None if the slot's adapter lacks it."""
        start, rank = self._held[slot][site.first + part, :2].tolist() if slot in self._held else (0, 0)
        if not rank:
            return None
        rows = self.values[slot - 1].narrow(0, start * ALIGNMENT, rank * site.strides[part]).view(rank, -1)
        return rows[:, : site.inputs + site.widths[part]].float()


def _rounded(low: Tensor) -> Tensor:
    return low.bfloat16().float()


def _by_head(pair: Tensor, columns: Columns, like: Tensor) -> Tensor:
    _, heads, width = like.shape
    return pair[:, columns.first :].as_strided((heads, len(pair), width), (columns.step, pair.stride(0), 1))
