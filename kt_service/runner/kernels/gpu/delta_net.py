"""GatedDeltaNet on Triton.

A decode step is two launches, with drafts or without, in FP32 throughout.

A prefill convolves, solves every chunk's triangular system at once, walks each sequence's chunks with the state in
registers, and normalises. Its products read FP16 and sum in FP32, so the state itself is never rounded. FP16 has
three more bits than BF16, and its range is enough: q, k and the chunks' matrices lie within 1, values lie far below
65,504, and what underflows is far below the root of the norm's eps.

The programs of a head all read its old updates. So the last launch writes the parts of the new ones that they share.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels import delta_net as reference
from kt_service.runner.kernels.delta_net import DeltaNetWeights
from kt_service.runner.kernels.gpu.prefill_attention import locate
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.torch_backend import PagedBatch

UNIT_EPS = tl.constexpr(reference.UNIT_EPS)
MIN_LOG_DECAY = tl.constexpr(reference.MIN_LOG_DECAY)
UPDATE_TAIL = tl.constexpr(reference.UPDATE_TAIL)
CHUNK_LEVELS = tl.constexpr(5)
CHUNK = 1 << CHUNK_LEVELS.value  # tokens
# The columns of a head's state do not depend on each other. One program takes this many.
DECODE_COLUMNS, COLUMNS = 32, 64
DRAFTED_TOKENS = 4  # a step with drafts is compiled for a multiple of this, so that few kernels serve every depth
CONVOLVED_TOKENS = 16  # by one program
GATED_ITEMS = 1024  # values of a gate, for each program


def row_bytes(width: int) -> int:
    return 8 * width


def gated_delta_net(
    x: Tensor,
    weights: DeltaNetWeights,
    batch: PagedBatch,
    recent: Tensor,
    states: Tensor,
    updates: Tensor | None = None,
) -> Tensor:
    tokens, spans, sequences, drafts = len(x), batch.device_spans, len(batch.device_spans), batch.drafts
    (taps, channels), (_, heads, key_dim, value_dim) = weights.taps.shape, states.shape
    key_heads, max_drafts = (channels - heads * value_dim) // (2 * key_dim), recent.shape[1] - taps
    sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "KEY_DIM": key_dim, "VALUE_DIM": value_dim}
    _, z, ab = x.tensor_split([channels, -2 * heads], 1)
    inputs, gates = (x, x.stride(0), weights.taps, recent), (ab, x.stride(0), weights.rates, weights.biases)
    out = x.new_empty(tokens, heads * value_dim, dtype=torch.bfloat16)
    drafted = x.new_empty(tokens, heads, key_dim + UPDATE_TAIL.value) if drafts else None  # each k, and then its decay

    def finish(mixed: Tensor, block: int, warps: int) -> Tensor:
        _gate_heads[tokens, triton.cdiv(heads, block)](
            mixed, z, x.stride(0), weights.norm, weights.eps, out,
            updates, drafted, drafts, spans, sequences, batch.page_table, batch.page_table.stride(0),
            weights.sigmoid_gate, max_drafts, heads, key_dim, value_dim, block, num_warps=warps,
        )  # fmt: skip
        return out

    if batch.is_uniform:
        # With the norm inside, a program would need a whole head, and too few would share the reading.
        mixed, room = x.new_empty(out.shape), triton.cdiv(1 + drafts, DRAFTED_TOKENS) * DRAFTED_TOKENS if drafts else 1
        _advance_tokens[triton.cdiv(value_dim, DECODE_COLUMNS), heads, sequences](
            *inputs, *gates, batch.positions, batch.cache_slots, states, updates, drafted, drafts, mixed,
            room, taps, max_drafts, DECODE_COLUMNS, **sizes,
            maxnreg=255 if drafts else 128,  # without one, ptxas delays loads. At 128, four programs fit side by side
        )  # fmt: skip
        return finish(mixed, 1, 1)

    qkv = x.new_empty(tokens, channels, dtype=torch.float16)
    solved, mixed = qkv.new_empty(tokens, heads, 2 * CHUNK), qkv.new_empty(out.shape)
    log_decays, block = x.new_empty(tokens, heads), max(CONVOLVED_TOKENS, taps)
    _convolve[(tokens - 1) // block + sequences, 2 * key_heads + heads](
        *inputs, spans, sequences, batch.cache_slots, qkv, taps, taps + max_drafts, block, **sizes, num_warps=1
    )
    _solve_chunks[(tokens - 1) // CHUNK + sequences, heads](
        qkv, *gates, spans, sequences, solved, log_decays, CHUNK, **sizes, num_warps=1
    )
    _advance_chunks[triton.cdiv(value_dim, COLUMNS), heads, sequences](
        qkv, solved, log_decays, spans, batch.cache_slots, states, updates, mixed, max_drafts, CHUNK, COLUMNS, **sizes
    )
    return finish(mixed, triton.cdiv(GATED_ITEMS, block_of(value_dim)), 4)


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _unit(x):
    """Scales x to length 1 along its last dim."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + UNIT_EPS)


@triton.jit
def _log_decay(a, rate, bias):
    softplus = tl.maximum(a + bias, 0.0) + tl.log(1 + tl.exp(-tl.abs(a + bias)))
    return tl.maximum(-rate * softplus, MIN_LOG_DECAY)


@triton.jit
def _convolve_tokens(
    x, x_stride, drafts, taps, ring, position, channels, inside,
    TOKENS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Gives a tuple of the tokens' inputs in those channels, and one of their outputs."""
    weights, earlier, own, outputs = (), (), (), ()
    for token in tl.static_range(TOKENS):
        own += (tl.load(x + token * x_stride + channels, inside & (token <= drafts), 0.0),)  # type: ignore[assignment]
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + tap * CHANNELS + channels, inside, 0.0),)  # type: ignore[assignment]
    for offset in tl.static_range(1 - TAPS, 0):
        kept = ring + (position + RING + offset) % RING * CHANNELS + channels
        earlier += (tl.load(kept, inside & (position + offset >= 0), 0.0),)  # type: ignore[assignment]
    inputs = earlier + own
    for token in tl.static_range(TOKENS):
        sums = own[token] * weights[TAPS - 1]  # type: ignore[var-annotated]
        for age in tl.static_range(1, TAPS):
            sums += inputs[token + TAPS - 1 - age] * weights[TAPS - 1 - age]
        outputs += (_silu(sums),)  # type: ignore[assignment]
    return own, outputs


@triton.jit
def _accepted(updates, position, MAX_DRAFTS: tl.constexpr, WIDTH: tl.constexpr):
    """How many of a page's updates lie before the position."""
    return tl.minimum(position - tl.load(updates + WIDTH - 1, position > 0, 0.0).to(tl.int32), MAX_DRAFTS)


@triton.jit
def _caught_up(
    state, updates, accepted, head, columns, KEY_AXIS: tl.constexpr, TOGETHER: tl.constexpr,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """Applies a page's first updates. Several are read together, so that they wait for memory once.

    They are read as vectors, since the state would take on the layout of a matrix with one column.
    """
    rows = tl.arange(0, block_of(KEY_DIM))
    for first in tl.range(0, accepted, TOGETHER, num_stages=1):
        ks, writes, decays = (), (), ()
        for offset in tl.static_range(TOGETHER):
            update = updates + ((first + offset) * HEADS + head) * (KEY_DIM + VALUE_DIM + UPDATE_TAIL)
            counts = first + offset < accepted
            ks += (tl.load(update + rows, counts & (rows < KEY_DIM), 0.0),)  # type: ignore[assignment]
            writes += (tl.load(update + KEY_DIM + columns, counts & (columns < VALUE_DIM), 0.0),)  # type: ignore[assignment]
            decays += (tl.load(update + KEY_DIM + VALUE_DIM, counts, 1.0),)  # type: ignore[assignment]
        for offset in tl.static_range(TOGETHER):
            k, write = tl.expand_dims(ks[offset], 1 - KEY_AXIS), tl.expand_dims(writes[offset], KEY_AXIS)
            state = state * decays[offset] + k * write
    return state


@triton.jit(do_not_specialize=["drafts"], do_not_specialize_on_alignment=["positions", "cache_slots"])
def _advance_tokens(
    x, x_stride, taps, recent, ab, ab_stride, rates, biases, positions, cache_slots, states, updates, drafted, drafts,
    out, TOKENS: tl.constexpr, TAPS: tl.constexpr, MAX_DRAFTS: tl.constexpr, COLUMNS: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """The tokens' places in the ring are ones that no tap reads, so heads that share q and k need not wait to write."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    RING: tl.constexpr = TAPS + MAX_DRAFTS
    WIDTH: tl.constexpr = KEY_DIM + VALUE_DIM + UPDATE_TAIL
    if TOKENS == 1:
        drafts = 0
    head, first = tl.program_id(1), tl.program_id(2).to(tl.int64) * (1 + drafts)
    position, page = tl.load(positions + first), tl.load(cache_slots + first).to(tl.int64)
    rows, columns = tl.arange(0, block_of(KEY_DIM)), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    stored = states + (page * HEADS + head) * (KEY_DIM * VALUE_DIM) + rows[:, None] * VALUE_DIM + columns[None, :]
    exists = (rows < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    state = tl.load(stored, exists & (position > 0), 0.0)
    if updates is not None:
        updates += page * (MAX_DRAFTS * HEADS * WIDTH)
        accepted = _accepted(updates, position, MAX_DRAFTS, WIDTH)

    x, ring, ab = x + first * x_stride, recent + page * (RING * CHANNELS), ab + first * ab_stride + head
    rate, bias, gates = tl.load(rates + head), tl.load(biases + head), ()
    for token in tl.static_range(TOKENS):
        a = tl.load(ab + token * ab_stride, token <= drafts, 0.0)
        b = tl.load(ab + token * ab_stride + HEADS, token <= drafts, 0.0)
        gates += (tl.exp(_log_decay(a, rate, bias)), tl.sigmoid(b))  # type: ignore[assignment]
    # With q and k in one tile, Triton convolves each channel once, and not in every thread that needs it.
    sides = tl.arange(0, 2)[:, None]
    qk_channels = (sides * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + rows[None, :]
    v_channels = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    in_qk, in_v = rows[None, :] < KEY_DIM, columns < VALUE_DIM
    own_qk, qk = _convolve_tokens(
        x, x_stride, drafts, taps, ring, position, qk_channels, in_qk, TOKENS, TAPS, RING, CHANNELS
    )
    own_v, v = _convolve_tokens(
        x, x_stride, drafts, taps, ring, position, v_channels, in_v, TOKENS, TAPS, RING, CHANNELS
    )
    if updates is not None:
        state = _caught_up(state, updates, accepted, head, columns, 0, min(TOKENS, 4), HEADS, KEY_DIM, VALUE_DIM)
    if TOKENS > 1:
        tl.debug_barrier()  # other threads may still be reading the old updates

    for token in tl.static_range(TOKENS):
        if token <= drafts:
            unit = _unit(qk[token])
            q, k = tl.split(tl.trans(unit))
            state *= gates[2 * token]
            write = gates[2 * token + 1] * (v[token] - tl.sum(k[:, None] * state, 0))
            state += k[:, None] * write[None, :]
            if token == 0:
                tl.store(stored, state, exists)
            else:
                tl.store(updates + ((token - 1) * HEADS + head) * WIDTH + KEY_DIM + columns, write, in_v)
                shared = drafted + ((first + token) * HEADS + head) * (KEY_DIM + UPDATE_TAIL)
                leads = tl.program_id(0) == 0
                tl.store(shared + (sides - 1) * KEY_DIM + rows[None, :], unit, leads & in_qk & (sides == 1))
                tl.store(shared + KEY_DIM, gates[2 * token], leads)
            result = tl.sum(q[:, None] * state, 0) * KEY_DIM**-0.5
            tl.store(out + ((first + token) * HEADS + head) * VALUE_DIM + columns, result, in_v)
            place = ring + (position + token) % RING * CHANNELS
            tl.store(place + qk_channels, own_qk[token], in_qk)
            tl.store(place + v_channels, own_v[token], in_v)


@triton.jit
def _span(spans, sequence):
    """Gives a sequence's first token, its count of tokens, and the first one's position."""
    count = tl.load(spans + 3 * sequence + 1)
    return tl.load(spans + 3 * sequence).to(tl.int64), count, tl.load(spans + 3 * sequence + 2) - count


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["spans", "cache_slots"])
def _convolve(
    x, x_stride, taps, recent, spans, sequences, cache_slots, qkv,
    TAPS: tl.constexpr, RING: tl.constexpr, BLOCK: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """Makes one head's q, k or v for a block of tokens. Only a sequence's first block touches its ring."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    sequence, start = locate(tl.program_id(0), spans, sequences, 1, BLOCK)
    first, count, position = _span(spans, sequence)
    if start >= count:
        return
    part, lanes = tl.program_id(1), tl.arange(0, block_of(max(KEY_DIM, VALUE_DIM)))
    is_v = part >= 2 * KEY_HEADS
    channels = part * KEY_DIM + tl.maximum(part - 2 * KEY_HEADS, 0) * (VALUE_DIM - KEY_DIM) + lanes
    inside = lanes < tl.where(is_v, VALUE_DIM, KEY_DIM)
    ring = recent + tl.load(cache_slots + first).to(tl.int64) * (RING * CHANNELS) + channels
    x += first * x_stride + channels

    weights, inputs = (), ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + tap * CHANNELS + channels, inside, 0.0),)  # type: ignore[assignment]
    for offset in tl.static_range(1 - TAPS, BLOCK):
        place = start + offset
        row = tl.load(x + place.to(tl.int64) * x_stride, inside & (place >= 0) & (place < count), 0.0)
        if offset < 0:
            then = position + place
            row += tl.load(ring + then % RING * CHANNELS, inside & (place < 0) & (then >= 0), 0.0)
        inputs += (row,)  # type: ignore[assignment]
    for offset in tl.static_range(BLOCK):
        sums = tl.zeros(lanes.shape, tl.float32)
        for tap in tl.static_range(TAPS):
            sums += inputs[offset + tap] * weights[tap]
        made = _silu(sums)
        made = tl.where(is_v, made, _unit(made) * tl.where(part < KEY_HEADS, KEY_DIM**-0.5, 1.0))
        tl.store(qkv + (first + start + offset) * CHANNELS + channels, made, inside & (start + offset < count))

    if start == 0:
        tl.debug_barrier()  # other threads may still be reading the ring
        for last in range(tl.maximum(count - RING, 0), count):
            tl.store(
                ring + (position + last) % RING * CHANNELS, tl.load(x + last * x_stride.to(tl.int64), inside), inside
            )


@triton.jit
def _load_rows(starts, live, DIM: tl.constexpr):
    lanes = tl.arange(0, block_of(DIM))[None, :]
    return tl.load(starts[:, None] + lanes, live[:, None] & (lanes < DIM), 0.0)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["spans"])
def _solve_chunks(
    qkv, ab, ab_stride, rates, biases, spans, sequences, solved, log_decays, CHUNK: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """Computes what of a chunk does not depend on the state.

    That is each token's decay since the chunk's start, and its rows of two matrices. One turns the errors of the
    state at the chunk's start into what the tokens write, and the other turns those writes into outputs.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    sequence, start = locate(tl.program_id(0), spans, sequences, 1, CHUNK)
    first, count, _ = _span(spans, sequence)
    if start >= count:
        return
    head, places = tl.program_id(1), tl.arange(0, CHUNK)
    tokens, live = first + start + places, start + places < count
    qkv += tokens * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM
    q, k = _load_rows(qkv, live, KEY_DIM), _load_rows(qkv + KEY_HEADS * KEY_DIM, live, KEY_DIM)
    ab += tokens * ab_stride + head
    strength = tl.sigmoid(tl.load(ab + HEADS, live, 0.0))
    total = tl.cumsum(_log_decay(tl.load(ab, live, 0.0), tl.load(rates + head), tl.load(biases + head)), 0)
    tl.store(log_decays + tokens * HEADS + head, total, live)

    later, earlier = places[:, None], places[None, :]
    solved += (tokens[:, None] * HEADS + head) * (2 * CHUNK) + earlier
    between = tl.exp(tl.where(later >= earlier, total[:, None] - total[None, :], -float("inf")))
    tl.store(solved + CHUNK, tl.dot(q, tl.trans(k)) * between, live[:, None])

    overlaps = tl.dot(k, tl.trans(k)) * between * strength[:, None]
    # Inverts 1 + the overlaps below the diagonal: each level joins pairs of inverted diagonal blocks into one.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -overlaps, 0.0))
    for level in tl.static_range(1, CHUNK_LEVELS):
        joins, blocks = tl.where((later ^ earlier) >> level == 1, -overlaps, 0.0), inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, joins.to(tl.float16)).to(tl.float16), blocks, inverse)
    tl.store(solved, inverse * strength[None, :], live[:, None])


@triton.jit(do_not_specialize_on_alignment=["spans", "cache_slots"])
def _advance_chunks(
    qkv, solved, log_decays, spans, cache_slots, states, updates, out,
    MAX_DRAFTS: tl.constexpr, CHUNK: tl.constexpr, COLUMNS: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    """It works on transposes. Then each product's result is the next one's left side, and stays in its registers."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    first, count, position = _span(spans, tl.program_id(2))
    head, places, rows = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, block_of(KEY_DIM))[None, :]
    own_columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    columns, across = own_columns[:, None], own_columns[None, :]
    identity = (places[:, None] == places[None, :]).to(tl.float16)
    page = tl.load(cache_slots + first).to(tl.int64)
    stored = states + (page * HEADS + head) * (KEY_DIM * VALUE_DIM) + rows * VALUE_DIM + columns
    exists = (rows < KEY_DIM) & (columns < VALUE_DIM)
    state = tl.load(stored, exists & (position > 0), 0.0)
    if updates is not None:
        WIDTH: tl.constexpr = KEY_DIM + VALUE_DIM + UPDATE_TAIL
        updates += page * (MAX_DRAFTS * HEADS * WIDTH)
        accepted = _accepted(updates, position, MAX_DRAFTS, WIDTH)
        state = _caught_up(state, updates, accepted, head, own_columns, 1, 1, HEADS, KEY_DIM, VALUE_DIM)

    qkv += first * CHANNELS
    solved += (first * HEADS + head) * (2 * CHUNK)
    log_decays += first * HEADS + head
    out += (first * HEADS + head) * VALUE_DIM
    for start in tl.range(0, count, CHUNK, num_stages=3):
        live, earlier = start + places < count, tl.cast(start, tl.int64)
        cells, own = live[None, :] & (columns < VALUE_DIM), qkv + earlier * CHANNELS
        queries = own + head // (HEADS // KEY_HEADS) * KEY_DIM + places * CHANNELS
        q, k = _load_rows(queries, live, KEY_DIM), _load_rows(queries + KEY_HEADS * KEY_DIM, live, KEY_DIM)
        values = own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM
        v = tl.load(values + (places[:, None] * CHANNELS + across), live[:, None] & (across < VALUE_DIM), 0.0)
        matrices = solved + earlier * (HEADS * 2 * CHUNK) + places * (HEADS * 2 * CHUNK)
        to_writes, to_outputs = _load_rows(matrices, live, CHUNK), _load_rows(matrices + CHUNK, live, CHUNK)
        total = tl.load(log_decays + (start + places) * HEADS, live, -float("inf"))[None, :]
        whole = tl.load(log_decays + (tl.minimum(start + CHUNK, count) - 1) * HEADS)

        rounded, since_start = state.to(tl.float16), tl.exp(total)
        # v passes through a dot, since only then does the compiler prefetch it into shared memory.
        errors = tl.dot(tl.trans(v), identity, tl.dot(rounded, tl.trans(k)) * -since_start)
        result = tl.dot(rounded, tl.trans(q)) * since_start
        writes = tl.dot(errors.to(tl.float16), tl.trans(to_writes))
        result = tl.dot(writes.to(tl.float16), tl.trans(to_outputs), result)
        tl.store(out + earlier * (HEADS * VALUE_DIM) + (places[None, :] * (HEADS * VALUE_DIM) + columns), result, cells)
        until_end = tl.exp(tl.minimum(whole - total, 0.0))
        state = tl.dot((writes * until_end).to(tl.float16), k, state * tl.exp(whole))
    tl.store(stored, state, exists)


@triton.jit(
    do_not_specialize=["drafts", "sequences", "table_stride"], do_not_specialize_on_alignment=["spans", "table"]
)
def _gate_heads(
    x, gate, gate_stride, norm, eps, out, updates, drafted, drafts, spans, sequences, table, table_stride,
    SIGMOID: tl.constexpr, MAX_DRAFTS: tl.constexpr,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """It also finishes the updates. All its loads come before its stores, so that they wait for memory together."""
    WIDTH: tl.constexpr = KEY_DIM + DIM + UPDATE_TAIL
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = heads < HEADS
    values = _load_rows(x + (token * HEADS + heads) * DIM, live, DIM).to(tl.float32)
    gates = _load_rows(gate + token * gate_stride + heads * DIM, live, DIM)
    lanes = tl.arange(0, block_of(DIM))[None, :]
    gains = tl.load(norm + lanes, lanes < DIM, 0.0)
    if updates is not None:
        # Without drafts, the n-th token stands for the n-th sequence, whichever it belongs to.
        sequence = tl.program_id(0) if drafted is None else tl.program_id(0) // (1 + drafts)
        draft = -1 if drafted is None else tl.program_id(0) % (1 + drafts) - 1
        notes = (sequence < sequences) & (draft < 0) & (tl.program_id(1) == 0)
        held = tl.load(spans + 3 * sequence + 2, notes, 0) - drafts
        page = tl.load(table + sequence * table_stride, sequence < sequences, 0).to(tl.int64)
        updates += page * (MAX_DRAFTS * HEADS * WIDTH)
        if drafted is not None:
            shared, copies = drafted + (token * HEADS + heads) * (KEY_DIM + UPDATE_TAIL), live & (draft >= 0)
            k, decay = _load_rows(shared, copies, KEY_DIM), tl.load(shared + KEY_DIM, copies, 0.0)
            update, rows = updates + (draft * HEADS + heads) * WIDTH, tl.arange(0, block_of(KEY_DIM))[None, :]
            tl.store(update[:, None] + rows, k, copies[:, None] & (rows < KEY_DIM))
            tl.store(update + KEY_DIM + DIM, decay, copies)
        tl.store(updates + WIDTH - 1, held.to(tl.float32), notes)
    gains *= tl.sigmoid(gates) if SIGMOID else _silu(gates)
    result = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps) * gains
    tl.store(out + (token * HEADS + heads[:, None]) * DIM + lanes, result, live[:, None] & (lanes < DIM))
