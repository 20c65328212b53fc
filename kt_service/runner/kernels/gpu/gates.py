"""Gates on a mixer's output, in one launch each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024  # values for each program


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _sigmoid_gate[rows, triton.cdiv(width, BLOCK)](x, x.stride(0), gate, gate.stride(0), out, width, BLOCK)
    return out


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, heads, dim = x.shape
    out = x.new_empty(rows, heads * dim, dtype=torch.bfloat16)
    lanes = triton.next_power_of_2(dim)
    block = max(1, BLOCK // lanes)
    _gated_norm[rows, triton.cdiv(heads, block)](
        x.contiguous(), gate, gate.stride(0), weight, eps, out, heads, dim, block, lanes
    )
    return out


@triton.jit
def _sigmoid_gate(x, x_stride, gate, gate_stride, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, live).to(tl.float32)
    values *= tl.sigmoid(tl.load(gate + row * gate_stride + columns, live))
    tl.store(out + row * WIDTH + columns, values.to(tl.bfloat16), live)


@triton.jit
def _gated_norm(
    x, gate, gate_stride, weight, eps, out,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    columns, live = heads * DIM + lanes, (heads < HEADS) & (lanes < DIM)
    values = tl.load(x + row * HEADS * DIM + columns, live, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * tl.load(weight + lanes, lanes < DIM)
    z = tl.load(gate + row * gate_stride + columns, live)
    tl.store(out + row * HEADS * DIM + columns, (values * z * tl.sigmoid(z)).to(tl.bfloat16), live)
