"""Multiplies weights by a few tokens on tensor cores, straight from the registers into which they are loaded.

Each warp has a dot of its own, over a span of 128 columns. A thread holds 32 of them, for a few rows and for every
eighth token. A dot does not care about the order of its rows or of its columns, so both are declared to be in the order
in which a tensor core takes them from the threads, and nothing passes through shared memory.

Sums are FP32 [warps, outputs, tokens]. `left` counts the columns that exist from the start of each thread's span on.
"""
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from kt_service.runner.kernels.gpu.block_formats import STEP, TINY, stack, tiny_values
from kt_service.runner.kernels.gpu.matrices import RUN
from kt_service.runner.kernels.gpu.panels import LANES, load_units
from kt_service.runner.kernels.gpu.word_formats import decode_pairs, decode_scales

FEW_TOKENS = 8  # that one instruction multiplies
SPAN = tl.constexpr(128)
# A warp is 8 teams of 4 threads. A team has the same rows or the same token, and its threads take columns in turn.
TEAMS, TEAM = tl.constexpr(8), tl.constexpr(4)
RUNS = tl.constexpr(STEP // RUN)  # of a thread, in a span


@triton.constexpr_function
def share_of(is_block):
    """How many neighbouring columns a thread takes. Short shares keep each dot under one scale."""
    return STEP.value if is_block else RUN.value


@triton.constexpr_function
def _turn(scale_bytes):
    """The columns that Triton gives a thread at a time. They are more where an operand is made from single bytes."""
    return 8 if scale_bytes % 2 else 4


@triton.jit
def teams_of(threads):
    return threads // TEAM % TEAMS


@triton.jit
def _run_start(threads, NUMBER: tl.constexpr, SHARE: tl.constexpr):
    """Where in its span that run of each thread starts."""
    return threads % TEAM * SHARE + (NUMBER * RUN // SHARE * TEAM * SHARE + NUMBER * RUN % SHARE)


@triton.jit
def team_rows(threads, ROWS: tl.constexpr):
    """Each thread's panel, counted from the tile's first, and its ROWS lanes there."""
    firsts = teams_of(threads) * ROWS
    return firsts // LANES, (firsts % LANES)[:, None] + tl.arange(0, ROWS)[None, :]


@triton.jit
def output_rows(OUTPUTS: tl.constexpr):
    """The tile's row of each output. The teams' first rows come first, then their second ones, and so on."""
    places = tl.arange(0, OUTPUTS)[:, None]
    return places % TEAMS * (OUTPUTS // TEAMS) + places // TEAMS


@triton.jit
def load_tokens(firsts, count, left, STRIDE: tl.constexpr, SHARE: tl.constexpr, TOKENS: tl.constexpr):
    """`firsts` point to the first token's span. Gives each run as BF16 [threads, TOKENS / 8, RUN]."""
    threads, runs = tl.arange(0, firsts.shape[0]), ()
    for number in tl.static_range(RUNS):
        starts, each = _run_start(threads, number, SHARE), ()
        for first_token in tl.static_range(0, TOKENS, TEAMS):
            tokens = first_token + teams_of(threads)
            places = (firsts + tokens * STRIDE + starts)[:, None] + tl.arange(0, RUN)[None, :]
            each += (tl.load(places, ((tokens < count) & (starts < left))[:, None], 0.0),)
        runs += (_stack_rows(each),)
    return runs


@triton.jit
def load_span(codes, scales, lanes, spans, left, FORMAT: tl.constexpr):
    """Starts to read each thread's units of a panel."""
    SHARE: tl.constexpr = share_of(FORMAT.is_block)
    threads, loaded = tl.arange(0, lanes.shape[0]), ()
    for number in tl.static_range(0, RUNS, SHARE // RUN):
        starts = _run_start(threads, number, SHARE)
        for unit in tl.static_range(SHARE // FORMAT.unit_depth):
            units = spans * (SPAN // FORMAT.unit_depth) + starts // FORMAT.unit_depth + unit
            loaded += (load_units(codes, scales, units, starts < left, FORMAT, lanes),)
    return loaded


@triton.jit
def add_span(sums, tokens, loaded, grids, spans, FORMAT: tl.constexpr):
    """Adds the product of what `load_tokens` and `load_span` gave. Only a block format's weights are rounded."""
    if FORMAT.is_block:
        words, record = loaded[0]
        steps = (spans * TEAM + tl.arange(0, spans.shape[0]) % TEAM) % (FORMAT.scale_depth // STEP)
        weights = tiny_values(words, record, steps[:, None], grids, tl.constexpr(FORMAT.name))
        sums = _add_dot(sums, weights.to(tl.bfloat16), _join_runs(tokens), None, _turn(FORMAT.scale_bytes))
    else:
        UNITS: tl.constexpr = RUN // FORMAT.unit_depth  # in a run
        GROUP: tl.constexpr = FORMAT.scale_depth // STEP if FORMAT.scales_sums else RUNS  # the runs of one dot
        for first in tl.static_range(0, RUNS, GROUP):
            own = loaded[first * UNITS : (first + GROUP) * UNITS]
            scales = decode_scales(own[0][1][0], tl.constexpr(FORMAT.scale_type)) if FORMAT.scales_sums else None
            inputs = _halves_in_turn(_join_runs(tokens[first : first + GROUP]), FORMAT.unit_depth)
            sums = _add_dot(sums, _decode(own, FORMAT), inputs, scales, _turn(FORMAT.scale_bytes))
    return sums


@triton.jit
def unscaled(sums, FORMAT: tl.constexpr):
    """The true values of what `add_span` has added."""
    return sums * (1 / TINY) if FORMAT.is_block else sums


@triton.jit
def _add_dot(sums, weights, inputs, scales, TURN: tl.constexpr):
    """Weights are BF16 [threads, rows, n], and inputs [threads, tokens / 8, n]. Scales are as for `by_output`."""
    left, right = _operand(weights, TURN), _operand(inputs, TURN).permute(0, 2, 1)
    return tl.dot(left, right, sums) if scales is None else sums + tl.dot(left, right) * by_output(scales, sums)


@triton.jit
def sum_warps(sums):
    """`tl.sum` would put all threads' sums into the same banks of shared memory, and take 2 us for 16 warps."""
    return _sum_last(sums.reshape(sums.shape[0], sums.numel // sums.shape[0]).T).reshape(sums.shape[1:])


@triton.jit
def _sum_last(values):
    if values.shape[1] > 1:
        even, odd = values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
        total = _sum_last(even) + _sum_last(odd)
    else:
        total = values
    return total


@triton.jit
def by_output(values, sums):
    """Sets each thread's values, [threads, rows or 1], beside its sums. All threads of a team must have the same."""
    WARPS: tl.constexpr = sums.shape[0]
    values = values.reshape(WARPS, TEAMS, TEAM, values.shape[1], 1, 1).permute(0, 3, 1, 4, 2, 5)
    return values.broadcast_to(WARPS, sums.shape[1] // TEAMS, TEAMS, sums.shape[2] // TEAMS, TEAM, 2).reshape(
        sums.shape
    )


@triton.jit
def own_tokens(threads):
    """The two of eight tokens whose sums each thread holds."""
    return (threads % TEAM * 2)[:, None] + tl.arange(0, 2)[None, :]


@triton.jit
def by_token(values, sums):
    """Sets the values of each thread's `own_tokens` beside its sums."""
    values = values.reshape(sums.shape[0], 1, TEAMS, TEAMS)
    return values.broadcast_to(sums.shape[0], sums.shape[1] // TEAMS, TEAMS, TEAMS).reshape(sums.shape)


@triton.jit
def _stack_rows(rows):
    """Several of [threads, n] as [threads, rows, n]."""
    return stack(rows, 0, 1).reshape(rows[0].shape[0], rows[0].shape[1], len(rows)).permute(0, 2, 1)


@triton.jit
def _join_runs(runs):
    """Several of [threads, rows, n], end to end."""
    THREADS: tl.constexpr = runs[0].shape[0]
    joined = stack(runs, 0, 1).reshape(THREADS, runs[0].shape[1], runs[0].shape[2], len(runs)).permute(0, 1, 3, 2)
    return joined.reshape(THREADS, runs[0].shape[1], len(runs) * runs[0].shape[2])


@triton.jit
def _operand(values, TURN: tl.constexpr):
    WARPS: tl.constexpr = values.shape[0] // 32
    ROWS: tl.constexpr = values.shape[1]
    by_turn = values.reshape(WARPS, TEAMS, TEAM, ROWS, values.shape[2] // TURN, TURN)
    return by_turn.permute(0, 3, 1, 4, 2, 5).reshape(WARPS, ROWS * TEAMS, TEAM * values.shape[2])


@triton.jit
def _decode(units, FORMAT: tl.constexpr):
    """One shift brings a code of each half of a word into place, so the halves' codes come out in turn."""
    pairs, scales, zeros = (), (), ()
    for unit in tl.static_range(len(units)):
        words, record = units[unit]
        for at in tl.static_range(0, 16, tl.constexpr(FORMAT.code_bits)):
            pairs += (words[0] >> at,)
            if FORMAT.scale_bytes == 1:
                scale = decode_scales(record[0], tl.constexpr(FORMAT.scale_type))
                scales += (scale, scale)
            if len(record) > 1:
                zeros += (units[0][1][1],)
    weights = decode_pairs(_along(pairs), _along(zeros) if len(zeros) else None, tl.constexpr(FORMAT.name))
    return weights * _along(scales) if len(scales) else weights


@triton.jit
def _halves_in_turn(inputs, UNIT: tl.constexpr):
    halves = inputs.reshape(inputs.shape[0], inputs.shape[1], inputs.shape[2] // UNIT, 2, UNIT // 2)
    first, second = halves.permute(0, 1, 2, 4, 3).split()
    return tl.join(first, second).reshape(inputs.shape)


@triton.jit
def _along(values):
    return stack(values, 0, 1).reshape(values[0].shape[0], values[0].shape[1], len(values))
