"""MLA's products with `up` on Triton. It stays in FP8 if it was published so."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import BF16, Matrix
from kt_service.runner.kernels.gpu.matrices import SCALE_DEPTH, Fp8Matrix, e4m3_to_bf16, load_scales
from kt_service.runner.kernels.torch_backend import TorchBackend, stack_bf16


class LatentUp:
    def __init__(self, kernels: TorchBackend, up: Matrix, heads: int, nope: int) -> None:
        self._nope, self._head_rows = nope, len(up.codes) // heads
        if up.encoding == BF16:
            self._weights, self._scales = stack_bf16([up]).to(kernels.device), None
            self._layout = {"DEPTH": up.codes.shape[1], "SCALE_ROWS": 1, "SCALE_WIDTH": 1}
        else:
            matrix = Fp8Matrix.stack([up], kernels.device)
            self._weights, self._scales, self._layout = matrix.codes, matrix.scales, matrix.layout

    def absorb(self, q_nope: Tensor, out: Tensor) -> None:
        self._multiply(q_nope, out, transposed=True)

    def values(self, latents: Tensor, out: Tensor) -> None:
        self._multiply(latents, out, first_row=self._nope)

    def expand(self, latents: Tensor, out: Tensor) -> None:
        self._multiply(latents[:, None].expand(-1, out.shape[1], -1), out)

    def _multiply(self, x: Tensor, out: Tensor, first_row: int = 0, transposed: bool = False) -> None:
        """Multiplies each head of x, [tokens, heads, inputs], by that head's rows of `up` from `first_row` on."""
        tokens, heads, outputs = out.shape
        tile_tokens, tile_outputs, tile_inputs, warps = (16, 64, 128, 4) if tokens <= 64 else (128, 128, 64, 8)
        # FP32 inputs are rounded in registers, which a pipelined dot may lose on Hopper (triton-lang/triton#9433).
        stages = 1 if x.dtype == torch.float32 else 2
        _multiply[triton.cdiv(tokens, tile_tokens), triton.cdiv(outputs, tile_outputs), heads](
            x, x.stride(0), x.stride(1), self._weights, self._scales, out, tokens,
            heads, x.shape[2], outputs, self._head_rows, first_row, transposed,
            tile_tokens, tile_outputs, tile_inputs, **self._layout, num_warps=warps, num_stages=stages,
        )  # fmt: skip


@triton.jit(do_not_specialize=["token_count"])
def _multiply(
    x, x_token_stride, x_head_stride, up, scales, out, token_count,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEAD_ROWS: tl.constexpr, FIRST_ROW: tl.constexpr, TRANSPOSED: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
    DEPTH: tl.constexpr, SCALE_ROWS: tl.constexpr, SCALE_WIDTH: tl.constexpr,
):  # fmt: skip
    tl.static_assert(SCALE_DEPTH % TILE_OUTPUTS == 0 and SCALE_DEPTH % TILE_INPUTS == 0)  # a tile's row has one scale
    tokens = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    first_output, head = tl.program_id(1) * TILE_OUTPUTS, tl.program_id(2)
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[None, :]
    x += tokens * x_token_stride + head * x_head_stride
    sums = tl.zeros((TILE_TOKENS, TILE_OUTPUTS), tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        inputs = first_input + tl.arange(0, TILE_INPUTS)
        if TRANSPOSED:
            own_rows, height, columns, first_column = inputs[:, None], INPUTS, outputs, first_output
        else:
            own_rows, height, columns, first_column = outputs, OUTPUTS, inputs[:, None], first_input
        up_rows = head * HEAD_ROWS + FIRST_ROW + own_rows
        weights = tl.load(up + up_rows * DEPTH + columns, (own_rows < height) & (columns < DEPTH), 0)
        if scales is not None:
            factors = load_scales(scales, up_rows, first_column, own_rows < height, SCALE_ROWS, SCALE_WIDTH)
            weights = (e4m3_to_bf16(weights).to(tl.float32) * factors).to(tl.bfloat16)
        left = tl.load(x + inputs[None, :], (tokens < token_count) & (inputs[None, :] < INPUTS), 0.0)
        sums = tl.dot(left.to(tl.bfloat16), weights, sums)
    tl.store(out + (tokens * HEADS + head) * OUTPUTS + outputs, sums, (tokens < token_count) & (outputs < OUTPUTS))
