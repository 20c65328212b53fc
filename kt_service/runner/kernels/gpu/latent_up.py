"""MLA's products with `up` on Triton. One copy, in its own encoding, serves both directions."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.cuts import take_rows
from kt_service.checkpoint.formats import PANEL_ROWS, Matrix
from kt_service.runner.kernels.gpu import packed_vectors, tile_products
from kt_service.runner.kernels.gpu.matrices import SCALE_DEPTH, DeviceMatrix, e4m3_to_bf16, load_scales, operands
from kt_service.runner.kernels.gpu.packed_matrices import PackedMatrix, load_weights
from kt_service.runner.kernels.gpu.panels import LANES
from kt_service.runner.kernels.latent_up import Halves, matrices_of
from kt_service.runner.kernels.torch_backend import TorchBackend


class HeadRows(NamedTuple):
    """The rows of a matrix that make the keys, or the values. Head h's begin at `first + h * step`."""

    matrix: DeviceMatrix | PackedMatrix
    first: int
    step: int


class LatentUp:
    def __init__(self, kernels: TorchBackend, up: Matrix | Halves, heads: int, nope: int) -> None:
        self._nope, self._has_transposed_keys = nope, isinstance(up, Halves)
        if isinstance(up, Halves):
            self._keys, self._values = (_load(kernels, half, heads, slice(None)) for half in up)
        elif PackedMatrix.suits([up]):
            self._keys, self._values = (_load(kernels, up, heads, rows) for rows in (slice(nope), slice(nope, None)))
        else:  # FP8's blocks of scales may span both
            whole = _load(kernels, up, heads, slice(None))
            self._keys, self._values = whole, whole._replace(first=nope)

    @staticmethod
    def bytes_for(kernels: TorchBackend, up: Matrix | Halves, heads: int, nope: int) -> int:
        return sum(map(kernels.matrix_bytes, matrices_of(up)))

    def absorb(self, q_nope: Tensor, out: Tensor) -> None:
        _multiply_heads(q_nope, self._keys, not self._has_transposed_keys, out)

    def values(self, latents: Tensor, out: Tensor) -> None:
        """Both are contiguous. For a few tokens, that makes it a product in groups, which is over twice as fast."""
        matrix, x = self._values.matrix, latents.flatten(1)
        if not isinstance(matrix, PackedMatrix) or len(x) > tile_products.MAX_TOKENS or out.shape[2] % (2 * PANEL_ROWS):
            _multiply_heads(latents, self._values, False, out)
        elif len(x) == 1:
            packed_vectors.vector_product(x, matrix, None, out.view(1, -1))
        else:
            tile_products.tile_product(x, matrix, None, out.view(len(x), -1))

    def expand(self, latents: Tensor, out: Tensor) -> None:
        latents = latents[:, None].expand(-1, out.shape[1], -1)
        _multiply_heads(latents, self._keys, self._has_transposed_keys, out[..., : self._nope])
        _multiply_heads(latents, self._values, False, out[..., self._nope :])


def _load(kernels: TorchBackend, matrix: Matrix, heads: int, own: slice) -> HeadRows:
    """Loads those rows of each head. In a packed matrix, they are padded to whole panels."""
    rows = np.arange(len(matrix.codes)).reshape(heads, -1)[:, own]
    if PackedMatrix.suits([matrix]):
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % PANEL_ROWS)))
        matrix = take_rows(matrix, rows.ravel())
    (loaded,) = kernels.load_matrix([matrix])
    return HeadRows(loaded, 0, rows.shape[1])


def _multiply_heads(x: Tensor, rows: HeadRows, transposed: bool, out: Tensor) -> None:
    """Multiplies each head of x, [tokens, heads, inputs], by that head's rows."""
    (tokens, heads, outputs), matrix = out.shape, rows.matrix
    tile_tokens, tile_outputs, tile_inputs, warps = (16, 64, 128, 4) if tokens <= 64 else (128, 128, 64, 8)
    # Values that are rounded in registers may be lost by a pipelined dot on Hopper (triton-lang/triton#9433).
    stages = 1 if x.dtype == torch.float32 else 2
    if isinstance(matrix, PackedMatrix):
        layout = {"DEPTH": matrix.shape[1], "SCALE_ROWS": 1, "SCALE_WIDTH": 1}
        weights = {"weights": matrix.words, "scales": matrix.grids, "PIECE": matrix.pieces[0], **layout}
    else:
        weights = operands(matrix) | {"PIECE": None}
    _multiply[triton.cdiv(tokens, tile_tokens), heads * triton.cdiv(outputs, tile_outputs)](
        x, *x.stride()[:2], out, *out.stride()[:2], tokens,
        x.shape[2], outputs, rows.step, rows.first, transposed, tile_tokens, tile_outputs, tile_inputs,
        **weights, num_warps=warps, num_stages=stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["token_count"])
def _multiply(
    x, x_token_stride, x_head_stride, out, out_token_stride, out_head_stride, token_count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEAD_ROWS: tl.constexpr, FIRST_ROW: tl.constexpr, TRANSPOSED: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
    weights, scales, PIECE: tl.constexpr, DEPTH: tl.constexpr, SCALE_ROWS: tl.constexpr, SCALE_WIDTH: tl.constexpr,
):  # fmt: skip
    """With a PIECE, the matrix is packed, and `scales` are its grids."""
    tl.static_assert(SCALE_DEPTH % TILE_OUTPUTS == 0 and SCALE_DEPTH % TILE_INPUTS == 0)  # a tile's row has one scale
    tokens = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    BLOCKS: tl.constexpr = triton.cdiv(OUTPUTS, TILE_OUTPUTS)
    block, head = tl.program_id(1) % BLOCKS, tl.program_id(1) // BLOCKS
    first_output = block * TILE_OUTPUTS
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[None, :]
    x += tokens * x_token_stride + head * x_head_stride
    sums = tl.zeros((TILE_TOKENS, TILE_OUTPUTS), tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        inputs = first_input + tl.arange(0, TILE_INPUTS)
        first_row = head * HEAD_ROWS + FIRST_ROW
        if PIECE is None:
            if TRANSPOSED:
                own_rows, height, columns, first_column = inputs[:, None], INPUTS, outputs, first_output
            else:
                own_rows, height, columns, first_column = outputs, OUTPUTS, inputs[:, None], first_input
            up_rows = first_row + own_rows
            tile = tl.load(weights + up_rows * DEPTH + columns, (own_rows < height) & (columns < DEPTH), 0)
            if scales is not None:
                factors = load_scales(scales, up_rows, first_column, own_rows < height, SCALE_ROWS, SCALE_WIDTH)
                tile = (e4m3_to_bf16(tile).to(tl.float32) * factors).to(tl.bfloat16)
        elif TRANSPOSED:  # rows past the head's own meet zeros
            panels = (first_row + first_input) // LANES + tl.arange(0, TILE_INPUTS // LANES)
            tile = load_weights(weights, scales, panels, block, PIECE, TILE_OUTPUTS).to(tl.bfloat16)
        else:
            panels = (first_row + first_output) // LANES + tl.arange(0, TILE_OUTPUTS // LANES)
            tile = load_weights(weights, scales, panels, first_input // TILE_INPUTS, PIECE, TILE_INPUTS)
            tile = tile.to(tl.bfloat16).T
        left = tl.load(x + inputs[None, :], (tokens < token_count) & (inputs[None, :] < INPUTS), 0.0)
        sums = tl.dot(left.to(tl.bfloat16), tile, sums)
    out += tokens * out_token_stride + head * out_head_stride
    tl.store(out + outputs, sums, (tokens < token_count) & (outputs < OUTPUTS))
