"""The runner's operations on the engine's kernels, for `--device cpu`.

Two stay in torch on purpose: `activate`, and `route` for all but a plain softmax. Each passes over one short row for
each token, beside matrix products that read thousands of times as much.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from torch import Tensor

from kt_service import _engine
from kt_service.checkpoint.config import Routing
from kt_service.checkpoint.cuts import COLUMN_STEP, Cut
from kt_service.checkpoint.formats import BF16, Matrix, expand
from kt_service.common.settings import Settings
from kt_service.runner.kernels.fp8_cache import FP8_PAIRS
from kt_service.runner.kernels.latent_up import Halves, LatentUp
from kt_service.runner.kernels.lora import LoRASite, LoRASlots, Matrices, NewTensor, PairStore
from kt_service.runner.kernels.torch_backend import (
    AttentionScoring,
    KVPages,
    Operation,
    PagedBatch,
    ResidualNorm,
    TorchBackend,
    join_alike,
    stored_bytes,
)
from kt_service.sidecar.machine import read_machine
from kt_service.sidecar.placement import choose_isa, place

Stack = list[_engine.DenseMatrix]  # a stacked matrix, cut where its encoding changes
Pages = tuple[np.ndarray, np.ndarray]  # of keys and of values


class CpuBackend(TorchBackend):
    matrix_bytes = staticmethod(stored_bytes)

    def __init__(self, settings: Settings) -> None:
        super().__init__(torch.device("cpu"))
        self._isa = choose_isa(settings.isa)
        self._run_on(place(replace(settings, device="cpu"), read_machine()).all_cpus)

    def keep_to_share(self, rank: int, ranks: int) -> None:
        """Keeps to this rank's share of the cores. With too few, ranks share one."""
        first, end = (number * len(self._cpus) // ranks for number in (rank, rank + 1))
        self._run_on(self._cpus[first : max(end, first + 1)])

    def _run_on(self, cpus: list[int]) -> None:
        self._cpus, self._dense = cpus, _engine.Dense(self._isa, cpus)
        self.name = f"{self._dense.kernels}, {len(cpus)} threads"

    @contextmanager
    def step(self) -> Iterator[None]:
        """Makes the caller worker 0, and keeps torch's own threads from spinning on the sidecar's cores."""
        cpus, threads = os.sched_getaffinity(0), torch.get_num_threads()
        os.sched_setaffinity(0, cpus & {self._cpus[0]} or cpus)
        torch.set_num_threads(1)
        try:
            yield
        finally:
            self.rest()
            os.sched_setaffinity(0, cpus)
            torch.set_num_threads(threads)

    def rest(self) -> None:
        self._dense.rest()

    def wake(self) -> None:
        self._dense.wake()

    def close(self) -> None:
        vars(self).pop("_dense", None)

    def operation(self, reference: Operation) -> Operation:
        own: dict[Any, Any] = {LoRASite: CpuLoRASite, PairStore: CpuPairStore, LatentUp: CpuLatentUp}
        return own.get(reference, reference)

    def load_matrix(self, parts: Sequence[Matrix]) -> Stack:
        return [_engine.DenseMatrix(part) for part in join_alike(parts)]

    def load_table(self, matrix: Matrix) -> Stack:
        return self.load_matrix([matrix])

    def embed(self, ids: Tensor, matrix: Stack) -> Tensor:
        (table,) = matrix
        return torch.from_numpy(table.embed(ids.numpy()))

    def linear(self, x: Tensor, matrix: Stack, bias: Tensor | None = None) -> Tensor:
        out = torch.from_numpy(self.product(_bits(x), matrix))
        return out if bias is None else out.add_(bias)

    def product(self, bits: np.ndarray, matrix: Stack) -> np.ndarray:
        """Does what `linear` does, without torch. BF16 is given as int16. A row may hold an input for each piece."""
        return self._dense.linear(bits, matrix)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, weight: Tensor, eps: float) -> Tensor:
        return _bf16(self._add_norm(residual, delta, scale, weight, eps))

    def norm_linear(self, norm: ResidualNorm, matrix: Stack, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        bits = self._add_norm(*norm)
        out = torch.from_numpy(self._dense.linear(bits, matrix))
        return _bf16(bits), out if bias is None else out.add_(bias)

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor, head_norms: Tensor | None, eps: float, batch: PagedBatch, cache: KVPages
    ) -> Tensor:
        return torch.from_numpy(self._rope_and_cache(qkv, cos_sin, head_norms, eps, batch, _pages(cache)))

    def attention(self, q: Tensor, scoring: AttentionScoring, batch: PagedBatch, cache: KVPages) -> Tensor:
        return self._attention(q.numpy(), scoring, batch, _pages(cache))

    def self_attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        head_norms: Tensor | None,
        eps: float,
        scoring: AttentionScoring,
        batch: PagedBatch,
        cache: KVPages,
        gate: Tensor | None = None,
    ) -> Tensor:
        pages = _pages(cache)
        out = self._attention(self._rope_and_cache(qkv, cos_sin, head_norms, eps, batch, pages), scoring, batch, pages)
        return out if gate is None else self.sigmoid_gate(out, gate)

    def route(self, logits: Tensor, top_k: int, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if routing != Routing(routing.renormalize) or bias is not None:
            return super().route(logits, top_k, routing, bias)
        ids, weights = self._dense.route(logits.contiguous().numpy(), top_k, routing.renormalize)
        return torch.from_numpy(ids), torch.from_numpy(weights)

    # Fused operations stay in numpy between these, since a small model's token spends a tenth of its time converting.

    def _add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, weight: Tensor, eps: float) -> np.ndarray:
        added = None if delta is None else delta.contiguous().numpy()
        return self._dense.add_norm(residual.numpy(), added, scale, weight.numpy(), eps)

    def _rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor, head_norms: Tensor | None, eps: float, batch: PagedBatch, pages: Pages
    ) -> np.ndarray:
        norms = None if head_norms is None else head_norms.numpy()
        return self._dense.rope_and_cache(qkv.numpy(), cos_sin.numpy(), norms, eps, batch.cache_slots.numpy(), *pages)

    def _attention(self, q: np.ndarray, scoring: AttentionScoring, batch: PagedBatch, pages: Pages) -> Tensor:
        places = batch.spans.numpy(), batch.page_table.numpy()
        sinks = None if scoring.sinks is None else scoring.sinks.numpy()
        return _bf16(self._dense.attention(q, scoring.scale, *places, *pages, scoring.window, scoring.cap, sinks))


def _bits(values: Tensor) -> np.ndarray:
    return values.view(torch.int16).numpy()


def _pages(cache: KVPages) -> Pages:
    items = torch.uint8 if cache.keys.dtype == FP8_PAIRS else torch.int16
    return cache.keys.view(items).numpy(), cache.values.view(items).numpy()


def _bf16(bits: np.ndarray) -> Tensor:
    return torch.from_numpy(bits).view(torch.bfloat16)


class CpuLatentUp(LatentUp):
    """Each head has two of the engine's matrices, laid out as `Halves`, since those are what decoding multiplies by.

    The engine cannot multiply by a transpose. So the keys of a whole `up` are transposed while loading, into BF16.
    """

    def __new__(cls, kernels: CpuBackend, up: Matrix | Halves, heads: int, nope: int) -> Any:
        return super().__new__(cls) if _fits_engine(up, heads, nope) else LatentUp(kernels, up, heads, nope)

    def __init__(self, kernels: CpuBackend, up: Matrix | Halves, heads: int, nope: int) -> None:
        self._kernels, self._nope = kernels, nope
        if isinstance(up, Halves):
            keys, values = (_of_each_head(half, heads, slice(None)) for half in up)
        else:
            rows = _of_each_head(up, heads, slice(nope))
            keys = (Matrix(BF16, np.ascontiguousarray(expand(part)[0].T)) for part in rows)
            values = _of_each_head(up, heads, slice(nope, None))
        self._keys, self._values = list(map(_engine.DenseMatrix, keys)), list(map(_engine.DenseMatrix, values))

    @staticmethod
    def bytes_for(kernels: TorchBackend, up: Matrix | Halves, heads: int, nope: int) -> int:
        if not _fits_engine(up, heads, nope):
            return LatentUp.bytes_for(kernels, up, heads, nope)
        if isinstance(up, Halves):
            return sum(map(stored_bytes, up))
        rows, rank = up.shape
        return 2 * heads * nope * rank + stored_bytes(up) * (rows - heads * nope) // rows

    def absorb(self, q_nope: Tensor, out: Tensor) -> None:
        self._multiply(q_nope, self._keys, out)

    def values(self, latents: Tensor, out: Tensor) -> None:
        self._multiply(latents, self._values, out)

    def expand(self, latents: Tensor, out: Tensor) -> None:
        every_row = np.arange(latents.shape[1], dtype=np.int32)
        for head, keys in enumerate(self._keys):
            torch.mm(latents, torch.from_numpy(keys.embed(every_row)), out=out[:, head, : self._nope])
        self._multiply(latents, self._values, out[..., self._nope :])

    def _multiply(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        rows = x.to(torch.bfloat16, memory_format=torch.contiguous_format).flatten(1)
        out.copy_(self._kernels.linear(rows, matrices).view(out.shape))


def _fits_engine(up: Matrix | Halves, heads: int, nope: int) -> bool:
    """Every published model's sizes do."""
    rows, rank = (up.values if isinstance(up, Halves) else up).shape
    return not (nope % COLUMN_STEP or rank % COLUMN_STEP or rows // heads % _engine.PANEL_ROWS)


def _of_each_head(matrix: Matrix, heads: int, rows: slice) -> Iterator[Matrix]:
    height = len(matrix.codes) // heads
    for first in range(0, heads * height, height):
        own = range(first, first + height)[rows]
        yield Cut((slice(own.start, own.stop),)).of_matrix(matrix)


class CpuLoRASite(LoRASite):
    """A site's pairs become two of the engine's matrices: the As stacked, and the Bs along a diagonal.

    Two products then serve all the parts, on every thread, where torch has one. What lies between them is in numpy,
    whose calls cost less.
    """

    store: "CpuPairStore"

    def shrink(self, x: Tensor, slots: LoRASlots) -> Any:
        if not self.by_rows:
            return super().shrink(x, slots)
        bits, low = x.view(torch.int16).numpy(), []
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


class CpuPairStore(PairStore):
    """An adapter is read where it was loaded, so a slot is only a reference."""

    kernels: CpuBackend

    def slot_bytes(self, max_rank: int) -> int:
        return 0

    def allocate(self, slots: int, max_rank: int, new: NewTensor | None = None) -> None:
        self.max_rank = max_rank

    def pack(self, sites: Iterable[tuple[LoRASite, Matrices]]) -> dict[int, Any]:
        return {site.first: self._pack_site(site, matrices) for site, matrices in sites}

    def set_slot(self, slot: int, packed: dict[int, Any] | None) -> None:
        self._held[slot] = packed or {}

    def held(self, slot: int, site: LoRASite) -> Any:
        return self._held.get(slot, {}).get(site.first)

    def pair(self, slot: int, site: LoRASite, part: int) -> Tensor | None:
        pairs = self.held(slot, site)
        return pairs and pairs[part]

    def _pack_site(self, site: LoRASite, matrices: Matrices) -> list[Any]:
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
