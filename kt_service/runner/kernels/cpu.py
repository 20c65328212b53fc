"""The runner's operations on the engine's kernels, for `--device cpu`.

Two stay in torch on purpose: `activate`, and `route` for all but a plain softmax. Each passes over one short row a
token, beside matrix products that read thousands of times as much.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kt_service import _engine
from kt_service.checkpoint.config import Routing
from kt_service.checkpoint.formats import Matrix
from kt_service.common.settings import Settings
from kt_service.runner.kernels.cpu_lora import CpuLoRASite, CpuPairStore
from kt_service.runner.kernels.lora import LoRASite, PairStore
from kt_service.runner.kernels.torch_backend import (
    AttentionScoring,
    KVPages,
    Operation,
    PagedBatch,
    TorchBackend,
    stack_bf16,
)
from kt_service.sidecar.machine import read_machine
from kt_service.sidecar.placement import choose_isa, place

OPERATIONS: dict[Any, Any] = {LoRASite: CpuLoRASite, PairStore: CpuPairStore}


class CpuBackend(TorchBackend):
    def __init__(self, settings: Settings) -> None:
        super().__init__(torch.device("cpu"))
        self._isa = choose_isa(settings.isa)
        self._run_on(place(replace(settings, device="cpu"), read_machine()).all_cpus)

    def keep_to_share(self, rank: int, ranks: int) -> None:
        """Of the cores. With too few, ranks share one."""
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

    def close(self) -> None:
        vars(self).pop("_dense", None)

    def operation(self, operation: Operation) -> Operation:
        return OPERATIONS.get(operation, operation)

    def load_matrix(self, parts: Sequence[Matrix]) -> _engine.DenseMatrix:
        return _engine.DenseMatrix(_bits(stack_bf16(parts)))

    def embed(self, ids: Tensor, matrix: _engine.DenseMatrix) -> Tensor:
        return torch.from_numpy(matrix.embed(ids.numpy()))

    def linear(self, x: Tensor, matrix: _engine.DenseMatrix) -> Tensor:
        return torch.from_numpy(self.product(_bits(x), matrix))

    def product(self, bits: np.ndarray, matrix: _engine.DenseMatrix) -> np.ndarray:
        """`linear` without torch. BF16 is given as int16."""
        return self._dense.linear(bits, matrix)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, weight: Tensor, eps: float) -> Tensor:
        added = None if delta is None else delta.contiguous().numpy()
        return _bf16(self._dense.add_norm(residual.numpy(), added, scale, weight.numpy(), eps))

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor, head_norms: Tensor | None, eps: float, batch: PagedBatch, cache: KVPages
    ) -> Tensor:
        norms = None if head_norms is None else head_norms.numpy()
        pages = _bits(cache.keys), _bits(cache.values)
        return torch.from_numpy(
            self._dense.rope_and_cache(qkv.numpy(), cos_sin.numpy(), norms, eps, batch.cache_slots.numpy(), *pages)
        )

    def attention(self, q: Tensor, scoring: AttentionScoring, batch: PagedBatch, cache: KVPages) -> Tensor:
        pages = batch.spans.numpy(), batch.page_table.numpy(), _bits(cache.keys), _bits(cache.values)
        sinks = None if scoring.sinks is None else scoring.sinks.numpy()
        return _bf16(self._dense.attention(q.numpy(), scoring.scale, *pages, scoring.window, scoring.cap, sinks))

    def route(self, logits: Tensor, top_k: int, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if routing != Routing(routing.renormalize) or bias is not None:
            return super().route(logits, top_k, routing, bias)
        ids, weights = self._dense.route(logits.numpy(), top_k, routing.renormalize)
        return torch.from_numpy(ids), torch.from_numpy(weights)


def _bits(values: Tensor) -> np.ndarray:
    return values.view(torch.int16).numpy()


def _bf16(bits: np.ndarray) -> Tensor:
    return torch.from_numpy(bits).view(torch.bfloat16)
