"""The runner's operations on Triton kernels, for `--gpu-kernels triton`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib import import_module
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from kt_service.checkpoint.formats import BF16, Matrix
from kt_service.runner.kernels.gpu import packed_vectors, rope, routing, rows, tile_products, vector_products
from kt_service.runner.kernels.gpu.attention import decode_attention
from kt_service.runner.kernels.gpu.matrices import (
    TILE_PRODUCT_ROWS,
    DeviceMatrix,
    Fp8Matrix,
    expand_rows,
    tile_product,
)
from kt_service.runner.kernels.gpu.packed_matrices import PackedMatrix, expand_piece, look_up
from kt_service.runner.kernels.gpu.prefill_attention import prefill_attention
from kt_service.runner.kernels.gpu.warp_dots import FEW_TOKENS
from kt_service.runner.kernels.torch_backend import (
    AttentionScoring,
    KVPages,
    Operation,
    PagedBatch,
    ResidualNorm,
    TorchBackend,
    stored_bytes,
)

SLAB_WEIGHTS = 1 << 25  # the most that are expanded at once
# cuBLAS takes ten times as long over 257 columns as over 256. Above this many rows, the odd ones get their own launch.
RAGGED_ROWS = 256
ROUTER_ROWS = 640  # with no more, a row-major matrix is quicker read for each of a few tokens than in tiles

Piece = DeviceMatrix | PackedMatrix
StackedMatrix = list[Piece]  # one that is packed, or else a piece for each run of BF16 or FP8


class TritonBackend(TorchBackend):
    name = "triton"
    add_norm = staticmethod(rows.add_norm)
    activate = staticmethod(rows.activate)
    add_shared = staticmethod(rows.add_shared)
    sigmoid_gate = staticmethod(rows.sigmoid_gate)
    rope_and_cache = staticmethod(rope.rope_and_cache)
    attention = staticmethod(prefill_attention)
    route = staticmethod(routing.route)
    matrix_bytes = staticmethod(stored_bytes)

    def operation(self, reference: Operation) -> Operation:
        package, _, file = reference.__module__.rpartition(".")
        return getattr(import_module(f"{package}.gpu.{file}"), reference.__name__)

    def load_matrix(self, parts: Sequence[Matrix]) -> StackedMatrix:
        if PackedMatrix.suits(parts):
            return [PackedMatrix.stack(parts, self.device)]
        pieces: StackedMatrix = []
        for is_fp8, run in groupby(parts, lambda part: part.encoding.format in ("fp8", "fp8_block")):
            alike = list(run)
            pieces.append(Fp8Matrix.stack(alike, self.device) if is_fp8 else super().load_matrix(alike))
        return pieces

    def load_table(self, matrix: Matrix) -> StackedMatrix:
        return [super().load_table(matrix) if matrix.encoding == BF16 else PackedMatrix.table(matrix, self.device)]

    def view_rows(self, matrix: StackedMatrix, rows: range) -> StackedMatrix:
        (whole,) = matrix
        return [whole[rows.start : rows.stop] if isinstance(whole, Tensor) else whole.view_rows(rows)]

    def embed(self, ids: Tensor, matrix: StackedMatrix) -> Tensor:
        (table,) = matrix
        if isinstance(table, PackedMatrix):
            return look_up(table, ids)
        return expand_rows(table, ids).float() if isinstance(table, Fp8Matrix) else super().embed(ids, table)

    def linear(self, x: Tensor, matrix: StackedMatrix, bias: Tensor | None = None) -> Tensor:
        out = _new_product(x, matrix)
        for piece, own_bias, columns in _by_piece(matrix, bias, out):
            _product(x, piece, own_bias, columns)
        return out

    def norm_linear(
        self, norm: ResidualNorm, matrix: StackedMatrix, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        vectors = vectors_for(matrix[0])
        if not _takes_vectors(len(norm.residual), matrix[0]) or not vectors.suits_norm(matrix[0]):
            return super().norm_linear(norm, matrix, bias)
        out = _new_product(norm.residual, matrix)
        first, *others = _by_piece(matrix, bias, out)
        x = vectors.norm_vector_product(norm, *first, self._arrivals)
        for piece in others:
            _product(x, *piece)
        return x, out

    def gated_linear(self, x: Tensor, matrix: StackedMatrix, activation: str, limit: float) -> Tensor:
        if len(matrix) == 1 and _takes_vectors(len(x), matrix[0]):
            return vectors_for(matrix[0]).gated_vector_product(x, matrix[0], activation, limit)
        if len(matrix) == 1 and len(x) <= min(FEW_TOKENS, tile_products.max_tokens(matrix[0])):
            return tile_products.gated_tile_product(x, matrix[0], activation, limit)
        return super().gated_linear(x, matrix, activation, limit)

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
        attend = decode_attention if batch.is_uniform else super().self_attention
        return attend(qkv, cos_sin, head_norms, eps, scoring, batch, cache, gate)

    @cached_property
    def _arrivals(self) -> Tensor:
        """Count a launch's programs, for each token. All norms are on one stream, so they can share them."""
        return torch.zeros(FEW_TOKENS, dtype=torch.int32, device=self.device)


def vectors_for(matrix: Piece) -> Any:
    """The module with its products for one token."""
    return packed_vectors if isinstance(matrix, PackedMatrix) else vector_products


def _takes_vectors(tokens: int, matrix: Piece) -> bool:
    is_small = not isinstance(matrix, PackedMatrix) and matrix.shape[0] <= ROUTER_ROWS
    return tokens == 1 or (is_small and tokens <= FEW_TOKENS)


def _new_product(x: Tensor, matrix: StackedMatrix) -> Tensor:
    """Rows start at multiples of 32 bytes, without which cuBLAS takes a slow kernel."""
    width = sum(piece.shape[0] for piece in matrix)
    out = torch.empty(len(x), width + -width % 8, dtype=torch.float32, device=x.device)
    return out[:, :width] if width % 8 else out


def _by_piece(matrix: StackedMatrix, bias: Tensor | None, out: Tensor) -> Iterator[tuple[Piece, Tensor | None, Tensor]]:
    """Gives each piece with its part of the bias, and its columns of the product."""
    if len(matrix) == 1:
        return iter([(matrix[0], bias, out)])
    widths = [piece.shape[0] for piece in matrix]
    biases = [None] * len(matrix) if bias is None else bias.split(widths)
    return zip(matrix, biases, out.split(widths, 1), strict=True)


def _product(x: Tensor, matrix: Piece, bias: Tensor | None, out: Tensor) -> None:
    if _takes_vectors(len(x), matrix):
        vectors_for(matrix).vector_product(x, matrix, bias, out)
    elif len(x) <= tile_products.max_tokens(matrix):
        tile_products.tile_product(x, matrix, bias, out)
    else:
        _long_product(x, matrix, out)
        if bias is not None:
            out.add_(bias)


def _long_product(x: Tensor, matrix: Piece, out: Tensor) -> None:
    if isinstance(matrix, PackedMatrix):
        _packed_product(x, matrix, out)
    elif not isinstance(matrix, Fp8Matrix):
        _library_product(x, matrix, out)
    elif len(x) <= TILE_PRODUCT_ROWS:
        tile_product(x, matrix, out)
    else:
        width, depth = matrix.codes.shape
        slabs = torch.arange(width, dtype=torch.int32, device=x.device).split(SLAB_WEIGHTS // depth // 128 * 128)
        for ids, columns in zip(slabs, out.split(len(slabs[0]), 1), strict=True):
            _library_product(x, expand_rows(matrix, ids), columns)


def _packed_product(x: Tensor, matrix: PackedMatrix, out: Tensor) -> None:
    for piece in matrix.pieces:
        height = SLAB_WEIGHTS // piece.depth // 128 * 128
        for first in range(0, piece.rows, height):
            slab = range(piece.rows)[first : first + height]
            _library_product(x, expand_piece(matrix, piece, slab), out.narrow(1, piece.first_row + first, len(slab)))


def _library_product(x: Tensor, matrix: Tensor, out: Tensor) -> None:
    if len(x) > RAGGED_ROWS and len(matrix) % 8 and (edge := len(matrix) // 8 * 8):
        _library_product(x, matrix[:edge], out[:, :edge])
        _library_product(x, matrix[edge:], out[:, edge:])
    elif x.is_cuda:
        torch.mm(x, matrix.T, out_dtype=torch.float32, out=out)
    else:  # torch has that product only for CUDA, and Triton's interpreter runs on the CPU
        out.copy_(x.float() @ matrix.float().T)
