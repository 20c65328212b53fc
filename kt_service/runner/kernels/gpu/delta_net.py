"""GatedDeltaNet's operations and the output gates. A decode step is one launch of each, in FP32 throughout.

A prefill solves every chunk's triangular system at once, and then walks each sequence's chunks with the state in
registers. Its products read TF32 and sum in FP32, so the state itself is never rounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels import delta_net as reference
from kt_service.runner.kernels.delta_net import Decay
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.torch_backend import PagedBatch

UNIT_EPS = tl.constexpr(reference.UNIT_EPS)
MIN_LOG_DECAY = tl.constexpr(reference.MIN_LOG_DECAY)
CHUNK_LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(1 << CHUNK_LEVELS.value)  # tokens
COLUMNS = tl.constexpr(32)  # of a head's state, for each program: they do not depend on each other
CHANNELS = tl.constexpr(128)  # of the convolution, for each program

# What is solved for each token and head: its rows of two of the chunk's matrices, then four numbers.
ERRORS_TO_WRITES = tl.constexpr(0)
WRITES_TO_OUTPUTS = tl.constexpr(CHUNK.value)
Q_READS, K_READS, K_WRITES, CHUNK_DECAY, SOLVED_WIDTH = (tl.constexpr(2 * CHUNK.value + n) for n in range(5))
GATED_ITEMS = 1024  # values of a gate, for each program


def convolve(x: Tensor, taps: Tensor, batch: PagedBatch, tails: Tensor) -> Tensor:
    _, tail_tokens, width = tails.shape
    out = x.new_empty(x.shape)
    # The first block covers all the tokens that reach into the tail, so no other program touches that.
    block = triton.next_power_of_2(max(tail_tokens, 1 if batch.is_decode else 16))
    grid = len(batch.spans), triton.cdiv(width, CHANNELS.value), triton.cdiv(batch.max_tokens, block)
    _convolve[grid](x, x.stride(0), taps, batch.device_spans, batch.cache_slots, tails, out, width, tail_tokens, block)
    return out


def delta_rule(qkv: Tensor, ab: Tensor, decay: Decay, batch: PagedBatch, states: Tensor) -> Tensor:
    _, heads, key_dim, value_dim = states.shape
    sizes = {
        "HEADS": heads,
        "KEY_HEADS": (qkv.shape[1] - heads * value_dim) // (2 * key_dim),
        "KEY_DIM": key_dim,
        "KEY_LANES": block_of(key_dim),
    }
    tokens, gates = (qkv, qkv.stride(0), batch.device_spans), (ab, ab.stride(0), decay.rate, decay.bias)
    out = qkv.new_empty(len(qkv), heads, value_dim)
    grid = len(batch.spans), heads, triton.cdiv(value_dim, COLUMNS.value)
    if batch.is_decode:
        _advance_token[grid](*tokens, *gates, batch.cache_slots, states, out, value_dim, **sizes)
        return out
    solved = qkv.new_empty(len(qkv), heads, SOLVED_WIDTH.value)
    _solve_chunks[len(batch.spans), heads, triton.cdiv(batch.max_tokens, CHUNK.value)](*tokens, *gates, solved, **sizes)
    _advance_chunks[grid](
        *tokens, solved, batch.cache_slots, states, out, value_dim, **sizes, num_warps=8, num_stages=1
    )
    return out


@triton.jit
def _span(spans):
    """Gives this program's sequence's first token and token count, and whether its page holds earlier positions."""
    span = spans + 3 * tl.program_id(0)
    count = tl.load(span + 1)
    return tl.load(span).to(tl.int64), count, tl.load(span + 2) > count


@triton.jit
def _convolve(
    x, x_stride, taps, spans, cache_slots, tails, out, WIDTH: tl.constexpr, TAIL: tl.constexpr, BLOCK: tl.constexpr
):
    first, count, resumes = _span(spans)
    start = tl.program_id(2) * BLOCK
    if start >= count:
        return
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    places, inside = start + tl.arange(0, BLOCK)[:, None], channels < WIDTH
    live = inside & (places < count)
    x += first * x_stride + channels
    tail = tails + tl.load(cache_slots + first).to(tl.int64) * TAIL * WIDTH + channels

    sums = tl.zeros((BLOCK, CHANNELS), tl.float32)
    for tap in tl.static_range(TAIL + 1):
        tokens = _token_or_tail(x, x_stride, tail, resumes, places + (tap - TAIL), live, WIDTH, TAIL)
        sums += tokens * tl.load(taps + tap * WIDTH + channels, inside, 0.0)
    tl.store(out + (first + places) * WIDTH + channels, sums * tl.sigmoid(sums), live)

    if start == 0:
        kept = inside & (places < TAIL)
        new_tail = _token_or_tail(x, x_stride, tail, resumes, count - TAIL + places, kept, WIDTH, TAIL)
        tl.debug_barrier()  # other threads may still be reading the old one
        tl.store(tail + places * WIDTH, new_tail, kept)


@triton.jit
def _token_or_tail(x, x_stride, tail, resumes, places, live, WIDTH: tl.constexpr, TAIL: tl.constexpr):
    """Negative places lie before this step's tokens."""
    new = tl.load(x + places.to(tl.int64) * x_stride, live & (places >= 0), 0.0)
    return new + tl.load(tail + (TAIL + places) * WIDTH, live & (places < 0) & resumes, 0.0)


@triton.jit
def _queries_and_keys(
    tokens, live, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, KEY_LANES: tl.constexpr
):
    """Loads this head's q and k, [tokens, KEY_LANES], from pointers into qkv. Tokens that are not live get zeros."""
    lanes = tl.arange(0, KEY_LANES)[None, :]
    head = tokens[:, None] + tl.program_id(1) // (HEADS // KEY_HEADS) * KEY_DIM + lanes
    mask = live[:, None] & (lanes < KEY_DIM)
    return tl.load(head, mask, 0.0), tl.load(head + KEY_HEADS * KEY_DIM, mask, 0.0)


@triton.jit
def _unit_scales(q, k, KEY_DIM: tl.constexpr):
    return tl.rsqrt((tl.sum(q * q, 1) + UNIT_EPS) * KEY_DIM), tl.rsqrt(tl.sum(k * k, 1) + UNIT_EPS)


@triton.jit
def _log_decay(a, live, rates, biases):
    head = tl.program_id(1)
    x = tl.load(a + head, live, 0.0) + tl.load(biases + head)
    softplus = tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return tl.where(live, tl.maximum(-tl.load(rates + head) * softplus, MIN_LOG_DECAY), 0.0)


@triton.jit
def _state_part(
    states, page, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, KEY_LANES: tl.constexpr, VALUE_DIM: tl.constexpr
):
    """This program's columns, [1, COLUMNS], then pointers to them in the state, and which of those exist."""
    lanes, columns = tl.arange(0, KEY_LANES)[:, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    head = states + (page.to(tl.int64) * HEADS + tl.program_id(1)) * KEY_DIM * VALUE_DIM
    return columns, head + lanes * VALUE_DIM + columns, (lanes < KEY_DIM) & (columns < VALUE_DIM)


@triton.jit
def _advance_token(
    qkv, qkv_stride, spans, ab, ab_stride, rates, biases, cache_slots, states, out, VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, KEY_LANES: tl.constexpr,
):  # fmt: skip
    _, _, resumes = _span(spans)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, stored, exists = _state_part(states, tl.load(cache_slots + token), HEADS, KEY_DIM, KEY_LANES, VALUE_DIM)
    qkv += token * qkv_stride
    ab += token * ab_stride
    alone = tl.arange(0, 1)
    q, k = _queries_and_keys(qkv + alone, alone == 0, HEADS, KEY_HEADS, KEY_DIM, KEY_LANES)
    q_scale, k_scale = _unit_scales(q, k, KEY_DIM)
    q, k = tl.trans(q * q_scale[:, None]), tl.trans(k * k_scale[:, None])
    v = tl.load(qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, columns < VALUE_DIM, 0.0)

    state = tl.load(stored, exists & resumes, 0.0) * tl.exp(_log_decay(ab, True, rates, biases))
    state += k * (tl.sigmoid(tl.load(ab + HEADS + head)) * (v - tl.sum(k * state, 0)[None, :]))
    tl.store(out + (token * HEADS + head) * VALUE_DIM + columns, tl.sum(q * state, 0)[None, :], columns < VALUE_DIM)
    tl.debug_barrier()  # as for the convolution's tail
    tl.store(stored, state, exists)


@triton.jit
def _solve_chunks(
    qkv, qkv_stride, spans, ab, ab_stride, rates, biases, solved,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, KEY_LANES: tl.constexpr,
):  # fmt: skip
    """Computes everything of a chunk that does not depend on the state."""
    first, count, _ = _span(spans)
    start = tl.program_id(2) * CHUNK
    if start >= count:
        return
    places = tl.arange(0, CHUNK)
    tokens, live = first + start + places, start + places < count
    solved += (tokens * HEADS + tl.program_id(1)) * SOLVED_WIDTH
    q, k = _queries_and_keys(qkv + tokens * qkv_stride, live, HEADS, KEY_HEADS, KEY_DIM, KEY_LANES)
    q_scale, k_scale = _unit_scales(q, k, KEY_DIM)
    total = tl.cumsum(_log_decay(ab + tokens * ab_stride, live, rates, biases), 0)
    whole = tl.min(total, 0)
    tl.store(solved + Q_READS, q_scale * tl.exp(total), live)
    tl.store(solved + K_READS, k_scale * tl.exp(total), live)
    tl.store(solved + K_WRITES, k_scale * tl.exp(whole - total), live)
    tl.store(solved + CHUNK_DECAY, tl.exp(whole), places == 0)

    later, earlier = places[:, None], places[None, :]
    between = tl.exp(tl.where(later >= earlier, total[:, None] - total[None, :], -float("inf"))) * k_scale[None, :]
    to_outputs = tl.dot(q, tl.trans(k)) * between * q_scale[:, None]
    tl.store(solved[:, None] + WRITES_TO_OUTPUTS + earlier, to_outputs, live[:, None])

    strength = tl.sigmoid(tl.load(ab + tokens * ab_stride + HEADS + tl.program_id(1), live, 0.0))
    overlaps = tl.dot(k, tl.trans(k)) * between * (k_scale * strength)[:, None]
    # Inverts 1 + the overlaps below the diagonal: each level joins pairs of inverted diagonal blocks into one.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -overlaps, 0.0))
    for level in range(1, CHUNK_LEVELS):
        joins = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joins, input_precision="tf32x3"), inverse, input_precision="tf32x3")
    tl.store(solved[:, None] + ERRORS_TO_WRITES + earlier, inverse * strength[None, :], live[:, None])


@triton.jit
def _advance_chunks(
    qkv, qkv_stride, spans, solved, cache_slots, states, out, VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, KEY_LANES: tl.constexpr,
):  # fmt: skip
    first, count, resumes = _span(spans)
    columns, stored, exists = _state_part(states, tl.load(cache_slots + first), HEADS, KEY_DIM, KEY_LANES, VALUE_DIM)
    values, places = tl.program_id(1) * VALUE_DIM + columns, tl.arange(0, CHUNK)
    solved += tl.program_id(1) * SOLVED_WIDTH
    state = tl.load(stored, exists & resumes, 0.0)
    for start in range(0, count, CHUNK):
        tokens, live = first + start + places, start + places < count
        q, k = _queries_and_keys(qkv + tokens * qkv_stride, live, HEADS, KEY_HEADS, KEY_DIM, KEY_LANES)
        tokens, live = tokens[:, None], live[:, None]
        own, cells = solved + tokens * HEADS * SOLVED_WIDTH, live & (columns < VALUE_DIM)
        v = tl.load(qkv + tokens * qkv_stride + 2 * KEY_HEADS * KEY_DIM + values, cells, 0.0)

        errors = v - tl.load(own + K_READS, live, 0.0) * tl.dot(k, state)
        writes = tl.dot(tl.load(own + ERRORS_TO_WRITES + places[None, :], live, 0.0), errors)
        result = tl.load(own + Q_READS, live, 0.0) * tl.dot(q, state)
        result += tl.dot(tl.load(own + WRITES_TO_OUTPUTS + places[None, :], live, 0.0), writes)
        tl.store(out + tokens * HEADS * VALUE_DIM + values, result, cells)
        state *= tl.load(solved + (first + start) * HEADS * SOLVED_WIDTH + CHUNK_DECAY)
        state += tl.dot(tl.trans(k), tl.load(own + K_WRITES, live, 0.0) * writes)
    tl.store(stored, state, exists)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    _sigmoid_gate[tokens, triton.cdiv(width, GATED_ITEMS)](
        x, x.stride(0), gate, gate.stride(0), out, width, GATED_ITEMS
    )
    return out


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(tokens, heads * dim, dtype=torch.bfloat16)
    lanes = triton.next_power_of_2(dim)
    block = max(1, GATED_ITEMS // lanes)
    _gated_norm[tokens, triton.cdiv(heads, block)](
        x.contiguous(), gate, gate.stride(0), weight, eps, out, heads, dim, block, lanes
    )
    return out


@triton.jit
def _sigmoid_gate(x, x_stride, gate, gate_stride, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    values = tl.load(x + token * x_stride + columns, live).to(tl.float32)
    values *= tl.sigmoid(tl.load(gate + token * gate_stride + columns, live))
    tl.store(out + token * WIDTH + columns, values.to(tl.bfloat16), live)


@triton.jit
def _gated_norm(
    x, gate, gate_stride, weight, eps, out,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    columns, live = heads * DIM + lanes, (heads < HEADS) & (lanes < DIM)
    values = tl.load(x + token * HEADS * DIM + columns, live, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * tl.load(weight + lanes, lanes < DIM)
    z = tl.load(gate + token * gate_stride + columns, live)
    tl.store(out + token * HEADS * DIM + columns, (values * z * tl.sigmoid(z)).to(tl.bfloat16), live)
