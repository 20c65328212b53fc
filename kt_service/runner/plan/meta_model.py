"""Builds a model as a start would, from weights that have shapes and no values, and counts what it would hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from torch import Tensor

from kt_service.checkpoint.formats import BF16, FP8_BLOCK, PANEL_ROWS, Encoding, Matrix
from kt_service.checkpoint.layouts import ID_TABLES
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.settings import Settings
from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.latent_up import LatentUp
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.batch import CausalLM
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_model

HOST = torch.device("cpu")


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


def meta_model(checkpoint: Checkpoint, kernels: TorchBackend, settings: Settings) -> MetaModel:
    """Builds and weighs the model for `kernels`, the backend that a start would choose."""
    backend = _MetaBackend(kernels, keeps_fp8=settings.gpu_kernels == "triton")
    loader = _MetaLoader(_MetaCheckpoint(**vars(checkpoint)), backend, Group(size=settings.tp_size), settings.fp8_cache)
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
    )


class _MetaCheckpoint(Checkpoint):
    def read_exact(self, name: str) -> np.ndarray:
        return np.zeros(self.weights[name].shape, np.int32 if name.endswith(ID_TABLES) else np.float32)

    def read_matrix(self, name: str) -> Matrix:
        weight = self.weights[name]
        if weight.format not in ("fp8", "fp8_block"):
            return Matrix(BF16, _nothing(weight.shape, bfloat16))
        (rows, depth), codes = weight.shape, _nothing(weight.shape, np.uint8)
        if weight.format == "fp8":
            return Matrix(Encoding(weight.format), codes, factors=_nothing((rows,), np.float32))
        grid = math.ceil(rows / PANEL_ROWS), math.ceil(depth / FP8_BLOCK)
        return Matrix(Encoding(weight.format), codes, _nothing(grid, np.float32))


class _MetaLoader(Loader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tensor_bytes: list[int] = []

    def tensor(self, name: str) -> Tensor:
        tensor = super().tensor(name)
        self.tensor_bytes.append(tensor.nbytes)
        return tensor


class _MetaBackend(TorchBackend):
    """Weighs the matrices that it is given, and keeps none."""

    def __init__(self, real: TorchBackend, keeps_fp8: bool) -> None:
        super().__init__(HOST)
        self._real, self._keeps_fp8 = real, keeps_fp8
        self.matrices: list[tuple[int, int]] = []  # weights and bytes; the head comes first
        self.table_bytes = 0

    def operation(self, operation: Any) -> Any:
        return self._latent_up if operation is LatentUp else self._real.operation(operation)

    def load_matrix(self, parts: Sequence[Matrix], expanded_bytes: int = 2) -> list[int]:
        def size(part: Matrix) -> int:
            if part.encoding == BF16 or not self._keeps_fp8:
                return part.codes.size * expanded_bytes
            return sum(array.nbytes for array in (part.codes, part.scales, part.factors) if array is not None)

        self.matrices.append((sum(part.codes.size for part in parts), sum(map(size, parts))))
        return [parts[0].codes.shape[1]]

    def load_table(self, matrix: Matrix) -> list[int]:
        self.table_bytes = 2 * matrix.codes.size
        return [matrix.codes.shape[1]]

    def embed(self, ids: Tensor, matrix: list[int]) -> Tensor:
        return torch.zeros(len(ids), *matrix)

    def _latent_up(self, _: TorchBackend, up: Matrix, heads: int, nope: int) -> None:
        """On the CPU, it is kept in FP32."""
        self.load_matrix([up], 4 if self._real.device == HOST and not self._keeps_fp8 else 2)


def _nothing(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)
