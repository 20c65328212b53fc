"""The operations that treat each row by itself: the residual's norm, activations and gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

FULL_GRID = 256  # programs: two for each multiprocessor of a large GPU
ROW_BLOCK = 1024


def add_norm(residual: Tensor, delta: Tensor | None, scale: float, weight: Tensor, eps: float) -> Tensor:
    width = residual.shape[-1]
    out = torch.empty(residual.shape, dtype=torch.bfloat16, device=residual.device)
    if delta is None:
        rows = as_rows(residual)
    else:
        rows, delta = residual.view(-1, width), as_rows(delta)
    block = triton.next_power_of_2(width)
    _add_norm[(len(rows),)](
        rows,
        rows.stride(0),
        delta,
        0 if delta is None else delta.stride(0),
        float(scale),
        weight,
        float(eps),
        out,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(16, max(1, block // 256)),
    )
    return out


def activate(gate_up: Tensor, activation: str, limit: float) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = torch.empty(rows, width, dtype=torch.bfloat16, device=gate_up.device)
    grid = (rows, triton.cdiv(width, ROW_BLOCK))
    _activate[grid](gate_up.contiguous(), out, width, activation, float(limit), ROW_BLOCK)
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    (rows, width), x, out = x.shape, as_rows(x), x.new_empty(x.shape)
    _sigmoid_gate[rows, triton.cdiv(width, ROW_BLOCK)](x, x.stride(0), gate, gate.stride(0), out, width, ROW_BLOCK)
    return out


def add_shared(shared: Tensor, gate: Tensor | None, routed: Tensor) -> Tensor:
    rows, width = shared.shape
    gate_stride, routed = 0 if gate is None else gate.stride(0), as_rows(routed)
    _add_shared[rows, triton.cdiv(width, ROW_BLOCK)](
        shared, gate, gate_stride, routed, routed.stride(0), width, ROW_BLOCK
    )
    return shared


def as_rows(x: Tensor) -> Tensor:
    """Makes x a matrix whose rows are contiguous. A slice of a matrix's columns is not copied."""
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


@triton.constexpr_function
def block_of(size):
    """Pads a size to what a tile's side must be, if it enters a dot."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def ordered_bits(values):
    """Integers in the order of the floats, among which NaN has a place too."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _add_norm(
    residual, residual_stride, delta, delta_stride, scale, weight, eps, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(residual + row * residual_stride + columns, inside, 0.0)
    weights = tl.load(weight + columns, inside, 0.0)
    if delta is not None:
        x += scale * tl.load(delta + row * delta_stride + columns, inside, 0.0)
        tl.store(residual + row * residual_stride + columns, x, inside)
    tl.store(out + row * WIDTH + columns, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weights, inside)


@triton.jit
def _activate(gate_up, out, width, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gate_up + 2 * row * width + columns, inside, 0.0)
    up = tl.load(gate_up + (2 * row + 1) * width + columns, inside, 0.0)
    tl.store(out + row * width + columns, gated(gate, up, ACTIVATION, LIMIT), inside)


@triton.jit
def _sigmoid_gate(x, x_stride, gate, gate_stride, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    values *= tl.sigmoid(tl.load(gate + row * gate_stride + columns, inside, 0.0))
    tl.store(out + row * WIDTH + columns, values, inside)


@triton.jit(do_not_specialize=["gate_stride"], do_not_specialize_on_alignment=["gate"])
def _add_shared(shared, gate, gate_stride, routed, routed_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    own = tl.load(shared + row * WIDTH + columns, inside, 0.0)
    others = tl.load(routed + row * routed_stride + columns, inside, 0.0)
    if gate is not None:
        own *= tl.sigmoid(tl.load(gate + row * gate_stride))
    tl.store(shared + row * WIDTH + columns, own + others, inside)


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr):
    """Returns the activation, in FP32."""
    if LIMIT > 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if ACTIVATION == "gpt_oss":
        share = tl.sigmoid(1.702 * gate)
        up += 1
    elif ACTIVATION == "swiglu":
        share = tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))  # (1 + tanh(x / 2)) / 2
    return gate * share * up
