"""LoRA on all but the routed experts, on the engine's matrices."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from torch import Tensor

from kt_service.checkpoint.cuts import COLUMN_STEP
from kt_service.checkpoint.formats import BF16, Matrix
from kt_service.runner.kernels import lora as reference
from kt_service.runner.kernels.cpu.backend import CpuBackend, bits_of
from kt_service.runner.kernels.lora import LoRASlots, Matrices, NewTensor


class LoRASite(reference.LoRASite):
    """A site's pairs become two of the engine's matrices: the As stacked, and the Bs along a diagonal.

    Two products then serve all the parts, on every thread, where torch has one. What lies between them is in numpy,
    whose calls cost less.
    """

    store: "PairStore"

    def shrink(self, x: Tensor, slots: LoRASlots) -> Any:
        if not self.by_rows:
            return super().shrink(x, slots)
        bits, low = bits_of(x), []
        for slot, rows in slots.groups:
            if factors := self.store.held(slot, self):
                (a, b), index = factors, rows if isinstance(rows, slice) else rows.numpy()
                low.append((index, b, self.store.kernels.product(bits[index], a).astype(bfloat16).view(np.int16)))
        return low

    def expand(self, low: Any, out: Tensor, slots: LoRASlots) -> None:
        if not self.by_rows:
            return super().expand(low, out, slots)
        sums = out.numpy()
        with np.errstate(all="ignore"):  # a broken adapter's rows are reported with their logits
            for index, b, bits in low:
                sums[index] += self.store.kernels.product(bits, b)


class PairStore(reference.PairStore):
    """An adapter is read where it was loaded, so a slot is only a reference."""

    kernels: CpuBackend

    def slot_bytes(self, max_rank: int) -> int:
        return 0

    def allocate(self, slots: int, max_rank: int, new: NewTensor | None = None) -> None:
        self.max_rank = max_rank

    def pack(self, sites: Iterable[tuple[reference.LoRASite, Matrices]]) -> dict[int, Any]:
        return {site.first: self._pack_site(site, matrices) for site, matrices in sites}

    def set_slot(self, slot: int, packed: dict[int, Any] | None) -> None:
        self._held[slot] = packed or {}

    def held(self, slot: int, site: reference.LoRASite) -> Any:
        return self._held.get(slot, {}).get(site.first)

    def pair(self, slot: int, site: reference.LoRASite, part: int) -> Tensor | None:
        pairs = self.held(slot, site)
        return pairs and pairs[part]

    def _pack_site(self, site: reference.LoRASite, matrices: Matrices) -> list[Any]:
        if not site.by_rows:
            return [None if matrix is None else torch.from_numpy(matrix.astype(np.float32)) for matrix in matrices]
        present = [(part, matrix) for part, matrix in enumerate(matrices) if matrix is not None]
        depth = -(-sum(len(matrix) for _, matrix in present) // COLUMN_STEP) * COLUMN_STEP
        a, b = (np.zeros(shape, present[0][1].dtype) for shape in ((depth, site.inputs), (site.edges[-1], depth)))
        first = 0
        for part, matrix in present:
            ranks, first = slice(first, first + len(matrix)), first + len(matrix)
            a[ranks] = matrix[:, : site.inputs]
            b[site.edges[part] : site.edges[part + 1], ranks] = matrix[:, site.inputs :].T
        return [self.kernels.load_matrix([Matrix(BF16, factor)]) for factor in (a, b)]
