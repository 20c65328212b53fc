"""Builds a model as a start would, from weights that have shapes and no values, and counts what it would hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from kt_service.checkpoint.formats import PANEL_ROWS, Encoding, Matrix, empty_matrix
from kt_service.checkpoint.layouts import ID_TABLES
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.settings import Settings
from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.latent_up import Halves, LatentUp, matrices_of
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.batch import CausalLM, DraftHead, Experts
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_head, load_model

HOST = torch.device("cpu")


@dataclass(frozen=True)
class MetaHead:
    layers: DraftHead
    weight_bytes: int  # without its routed experts
    draft_bytes: int  # what a draft reads beside those: these, and some of the model's output head
    tensors: int


@dataclass(frozen=True)
class MetaModel:
    """The first rank's part of the model, without the routed experts. It can embed, and nothing more."""

    model: CausalLM
    lora_slot_bytes: int
    weight_bytes: int  # on the runner's device
    token_bytes: int  # of those, what a decode step reads
    table_bytes: int  # of an embedding table that stays in RAM beside a GPU
    multiplied_weights: int  # those that every token of a prompt meets
    tensors: int  # each stands for a few operations of a step
    disk_bytes: int = 0  # of n-gram tables, which stay in their files
    head: MetaHead | None = None


def meta_model(
    checkpoint: Checkpoint, kernels: TorchBackend, settings: Settings, head: Checkpoint | None = None
) -> MetaModel:
    """Builds and weighs the model for `kernels`, the backend that a start would choose."""
    backend, group = _MetaBackend(kernels), Group(size=settings.tp_size)
    options = settings.fp8_cache, settings.dense_format, settings.max_drafts
    loader = _MetaLoader(_MetaCheckpoint(**vars(checkpoint)), backend, group, *options)
    model = load_model(loader)
    (_, head_bytes), *layers = backend.matrices
    table_bytes = backend.table_bytes * (kernels.device != HOST)
    layer_bytes = sum(size for _, size in layers) + sum(loader.tensor_bytes)
    return MetaModel(
        model,
        lora_slot_bytes=loader.targets.store.slot_bytes(settings.max_lora_rank),
        weight_bytes=layer_bytes + head_bytes + backend.table_bytes - table_bytes,
        table_bytes=table_bytes,
        token_bytes=layer_bytes + head_bytes,
        multiplied_weights=sum(weights for weights, _ in layers),
        tensors=len(layers) + len(loader.tensor_bytes),
        disk_bytes=sum(one.table.bytes for one in checkpoint.tables.values() if one.table),
        head=_meta_head(loader, backend, model, head) if head else None,
    )


def _meta_head(loader: "_MetaLoader", backend: "_MetaBackend", model: CausalLM, head: Checkpoint) -> MetaHead:
    matrices, tensors = len(backend.matrices), len(loader.tensor_bytes)
    layers = load_head(loader, model, _MetaCheckpoint(**vars(head)), cast(Experts, None))
    sizes = [size for _, size in backend.matrices[matrices:]] + loader.tensor_bytes[tensors:]
    output_bytes = backend.matrices[0][1] * len(layers.tokens) // head.config.vocab_size
    return MetaHead(layers, sum(sizes), sum(sizes) + output_bytes, len(sizes))


class _MetaCheckpoint(Checkpoint):
    def read_exact(self, name: str) -> np.ndarray:
        return np.zeros(self.weights[name].shape, np.int32 if name.endswith(ID_TABLES) else np.float32)

    def read_matrix(self, name: str) -> Matrix:
        return _without_values(self.weights[name].encoding, *self.weights[name].shape)

    def read_halves(self, name: str) -> list[Matrix]:
        return [_without_values(half.encoding, *half.shape) for half in self.halves_of(name)]


class _MetaLoader(Loader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tensor_bytes: list[int] = []

    def tensor(self, name: str) -> Tensor:
        tensor = super().tensor(name)
        self.tensor_bytes.append(tensor.nbytes)
        return tensor

    def _convert(self, matrix: Matrix, encoding: Encoding) -> Matrix:
        return _without_values(encoding, *matrix.shape)


class _MetaBackend(TorchBackend):
    """Weighs the matrices that it is given, and keeps none."""

    def __init__(self, real: TorchBackend) -> None:
        super().__init__(HOST)
        self._real = real
        self.matrices: list[tuple[int, int]] = []  # weights and bytes; the head comes first
        self.table_bytes = 0

    def operation(self, operation: Any) -> Any:
        return self._latent_up if operation is LatentUp else self._real.operation(operation)

    def load_matrix(self, parts: Sequence[Matrix]) -> list[int]:
        self._count(parts, sum(map(self._real.matrix_bytes, parts)))
        return [parts[0].shape[1]]

    def load_table(self, matrix: Matrix) -> list[int]:
        self.table_bytes = self._real.matrix_bytes(matrix)
        return [matrix.shape[1]]

    def embed(self, ids: Tensor, matrix: list[int]) -> Tensor:
        return torch.zeros(len(ids), *matrix)

    def _latent_up(self, _: TorchBackend, up: Matrix | Halves, heads: int, nope: int) -> None:
        self._count(matrices_of(up), self._real.operation(LatentUp).bytes_for(self._real, up, heads, nope))

    def _count(self, parts: Sequence[Matrix], size: int) -> None:
        self.matrices.append((sum(math.prod(part.shape) for part in parts), size))


def _without_values(encoding: Encoding, rows: int, depth: int) -> Matrix:
    def repeated(array: np.ndarray | None, count: int) -> Any:
        return None if array is None else np.broadcast_to(array, (count, *array.shape[1:]))

    row, records = empty_matrix(encoding, 1, depth), math.ceil(rows * encoding.storage.scale_lanes / PANEL_ROWS)
    return Matrix(encoding, repeated(row.codes, rows), repeated(row.scales, records), repeated(row.factors, rows))
