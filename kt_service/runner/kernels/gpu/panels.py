"""Reads the engine's packed panels, in any encoding: as vectors for a few rows of input, and as tiles for more.

Routed experts and dense matrices are both read through this file, so none of their kernels names a format. `codes` and
`scales` point to where a panel's codes and scale records begin, as uint32.
"""
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service import _engine
from kt_service.runner.kernels.gpu.bits import as_float, unsigned
from kt_service.runner.kernels.gpu.block_formats import STEP, TINY, dot_step, tiny_values
from kt_service.runner.kernels.gpu.grid_formats import grid_table
from kt_service.runner.kernels.gpu.word_formats import decode_pairs, decode_scales, dot_words

LANES = tl.constexpr(_engine.PANEL_ROWS)
THREAD_LANES = tl.constexpr(4)  # the rows of a panel that a thread of a vector reads: 16 bytes of each line
LINE_THREADS = tl.constexpr(LANES // THREAD_LANES)
WORD_FORMATS = ("bf16", "fp8", "fp8_block", "int8", "mxfp4", "nvfp4", "int4", "uint4")
SCALE_TYPES = {"fp8_block": "float32", "mxfp4": "float8_e8m0fnu", "nvfp4": "float8_e4m3fn"}


class Format(NamedTuple):
    """What the compiler is told of an encoding."""

    name: str
    is_block: bool  # tiles round such a format's weights to BF16
    code_bits: int
    unit_depth: int  # the weights of a row that are unpacked together: a step of a block format, or else a word
    scale_type: str  # unless it is a block format
    scale_depth: int
    scale_bytes: int
    scale_lanes: int
    scales_sums: bool  # a code times its scale does not fit BF16, so each group's FP32 sum is scaled instead
    factor_lanes: int


def format_of(matrix: _engine.MatrixLayout) -> Format:
    (name, _, int4_scale), storage = matrix.encoding, matrix.storage
    is_block = name not in WORD_FORMATS
    return Format(
        name=name,
        is_block=is_block,
        code_bits=storage.code_bits,
        unit_depth=STEP.value if is_block else 32 // storage.code_bits,
        scale_type=SCALE_TYPES.get(name, int4_scale),
        scale_depth=storage.scale_depth,
        scale_bytes=storage.scale_bytes,
        scale_lanes=storage.scale_lanes,
        scales_sums=not is_block and storage.scale_bytes > 1,
        factor_lanes=storage.factor_lanes,
    )


def grids_for(format: Format, device: torch.device) -> Tensor | None:
    """The table that a format's codes point into, if it has one."""
    return grid_table(device) if format.name in _engine.GRIDS else None


@triton.constexpr_function
def _part_count(record_bytes):
    """A scale record is cut into parts of 4 bytes, then of 2 and of 1. Each is laid out for all of a panel's rows."""
    return record_bytes // 4 + (record_bytes % 4).bit_count()


@triton.constexpr_function
def _part_start(record_bytes, part):
    return 4 * part if part <= record_bytes // 4 else record_bytes - 1


@triton.constexpr_function
def _part_bytes(record_bytes, part):
    return min(4, 1 << (record_bytes - _part_start(record_bytes, part)).bit_length() - 1)


@triton.jit
def load_inputs(row, units, live, UNIT_DEPTH: tl.constexpr):
    """The BF16 inputs that meet each thread's unit, as a tuple of FP32 [threads, 1]."""
    PAIRS: tl.constexpr = min(UNIT_DEPTH // 2, 4)  # in one load
    firsts, inputs = row.to(tl.pointer_type(tl.uint32)) + units * (UNIT_DEPTH // 2), ()
    for at in tl.static_range(0, UNIT_DEPTH // 2, PAIRS):
        inputs += columns_of(tl.load((firsts + at)[:, None] + tl.arange(0, PAIRS)[None, :], live[:, None], 0))
    return inputs


@triton.jit
def load_units(codes, scales, units, live, FORMAT: tl.constexpr, lanes=None, FAR: tl.constexpr = False):
    """Gives the words of each thread's unit of its four rows, and the parts of their scale records.

    Tensors are [threads, ...], so that threads exchange nothing before their last sum. FAR is for a block format in
    the host's memory; units must then count up from an even one.
    """
    LINES: tl.constexpr = FORMAT.unit_depth * FORMAT.code_bits // 32
    GROUP_UNITS: tl.constexpr = FORMAT.scale_depth // FORMAT.unit_depth
    SIZE: tl.constexpr = FORMAT.scale_bytes
    words, record = (), ()
    if FAR:
        words = _load_far_steps(codes, units, live, LINES)
    else:
        for line in tl.static_range(LINES):
            words += (load_lanes(codes + (units * LINES + line) * LANES, live, LANES, lanes),)
    for part in tl.static_range(_part_count(SIZE)):
        first = scales + (units // GROUP_UNITS * SIZE + _part_start(SIZE, part)) * (FORMAT.scale_lanes // 4)
        if FORMAT.scale_lanes == 1:
            first = scales + units // GROUP_UNITS
        first = first.to(tl.pointer_type(unsigned(8 * _part_bytes(SIZE, part))))
        record += (load_lanes(first, live, FORMAT.scale_lanes, lanes).to(tl.uint32),)
    return words, record


@triton.jit
def _load_far_steps(codes, steps, live, LINES: tl.constexpr):
    """PCIe is slow with requests of one line. So two steps' threads load neighbouring lines, and then trade them."""
    odd, lines, words = steps % 2, (), ()
    even_live, odd_live = _by_parity(live[:, None])
    for first in tl.static_range(0, 2 * LINES, 2):
        exists = _in_turn(even_live if first < LINES else odd_live, even_live if first + 1 < LINES else odd_live)
        exists = exists.reshape(live.shape)
        lines += _by_parity(load_lanes(codes + ((steps - odd) * LINES + first + odd) * LANES, exists, LANES))
    for line in tl.static_range(LINES):
        words += (_in_turn(lines[line], lines[LINES + line]),)
    return words


@triton.jit
def _by_parity(items):
    """Parts [threads, n] into the items of the even units' threads, and those of the odd ones'."""
    return (
        items.reshape(items.shape[0] // (2 * LINE_THREADS), 2, LINE_THREADS, items.shape[1]).permute(0, 2, 3, 1).split()
    )


@triton.jit
def _in_turn(even, odd):
    return tl.join(even, odd).permute(0, 3, 1, 2).reshape(2 * even.shape[0] * LINE_THREADS, even.shape[2])


@triton.jit
def dot_loaded(inputs, loaded, grids, units, FORMAT: tl.constexpr):
    """Multiplies what `load_units` gave by the inputs: FP32 [threads, 4], without factors."""
    words, record = loaded
    if FORMAT.is_block:
        sums = dot_step(
            words, record, (units % (FORMAT.scale_depth // STEP))[:, None], grids, inputs, tl.constexpr(FORMAT.name)
        )
    else:
        sums = dot_words(words[0], record[1] if len(record) > 1 else None, inputs, tl.constexpr(FORMAT.name))
        if FORMAT.scale_bytes:
            sums *= decode_scales(record[0], tl.constexpr(FORMAT.scale_type)).to(tl.float32)
    return sums


@triton.jit
def load_lanes(first, live, PANEL_LANES: tl.constexpr, lanes=None):
    """Loads the items of each thread's rows, from where a panel has one for each row, or one for all.

    `lanes`, [threads, rows], may choose other rows than a vector's.
    """
    threads = tl.arange(0, live.shape[0])
    if PANEL_LANES == 1:
        items = tl.load(first + tl.zeros_like(threads), live, 0)[:, None]
    elif lanes is not None:
        items = tl.load(
            tl.multiple_of(first[:, None], (16, 16)) + lanes, live[:, None], 0, eviction_policy="evict_first"
        )
    else:
        lanes = (first + threads % LINE_THREADS * THREAD_LANES)[:, None] + tl.arange(0, THREAD_LANES)[None, :]
        items = tl.load(lanes, live[:, None], 0, eviction_policy="evict_first")  # it is read only once
    return items


@triton.jit
def columns_of(pairs):
    if pairs.shape[1] == 1:
        columns = as_float(pairs << 16), as_float(pairs & 0xFFFF0000)
    else:
        first, second = pairs.reshape(pairs.shape[0], 2, pairs.shape[1] // 2).permute(0, 2, 1).split()
        columns = columns_of(first) + columns_of(second)
    return columns


@triton.jit
def add_tile(
    sums, rows, live, codes, scales, grids, step, left,
    FORMAT: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr = STEP,
):  # fmt: skip
    """Adds to FP32 [outputs, rows] the product of the panels' `step`-th DEPTH columns, of which `left` exist.

    `rows` point to the inputs of those columns. Weights are the left operand, so a tile may hold as few as 8 rows.
    The sums mean nothing before `finish_tile`.

    A block format's steps take turns along the dot's depth, with RUN weights each. A tensor core gives four threads
    runs of 4 in turn, or of 2 in Hopper's groups of four warps. With that RUN, a DEPTH of 128 and no two warps on one
    panel, the weights stay in the registers where they are unpacked. Otherwise they pass through shared memory.
    """
    if FORMAT.is_block:
        places = tl.arange(0, DEPTH)
        starts = places // RUN % (DEPTH // STEP) * STEP
        depths = starts + places // (RUN * DEPTH // STEP) * RUN + places % RUN
        depths = tl.max_contiguous(tl.multiple_of(depths, RUN), RUN)
        x = tl.load(rows[:, None] + depths[None, :], live[:, None] & (starts < left)[None, :], 0.0).T
        weights = _load_steps(codes, scales, grids, step, left, FORMAT, DEPTH).to(tl.bfloat16)
        # A tensor core also gives a thread rows that are 8 apart. `finish_tile` makes them neighbours again.
        weights = weights.reshape(codes.shape[0], LANES // 2, DEPTH // STEP, 2, STEP // RUN, RUN)
        sums = _add_dot(sums, weights.permute(0, 3, 1, 4, 2, 5).reshape(sums.shape[0], DEPTH), x, step)
    else:
        DOT: tl.constexpr = min(DEPTH, FORMAT.scale_depth) if FORMAT.scales_sums else DEPTH  # under one scale
        for part in tl.static_range(DEPTH // DOT):
            depths, own_step = tl.arange(0, DOT)[None, :] + part * DOT, step * (DEPTH // DOT) + part
            x = tl.load(rows[:, None] + depths, live[:, None] & (depths < left), 0.0).T
            weights, group_scales = _load_words(codes, scales, own_step, left - part * DOT, FORMAT, DOT)
            if FORMAT.scales_sums:
                sums += tl.dot(weights, x) * group_scales
            else:
                if FORMAT.scale_bytes:
                    weights *= _repeat(group_scales, FORMAT.scale_depth)
                sums = _add_dot(sums, weights, x, step)
    return sums


@triton.jit
def _add_dot(sums, weights, x, step):
    # The select costs nothing, but makes Hopper wait for each dot. Otherwise Triton lets the next step decode into
    # registers that the dot is still reading (triton-lang/triton#9433).
    return tl.where(step >= 0, tl.dot(weights, x, sums), sums)


@triton.jit
def finish_tile(sums, factors, FORMAT: tl.constexpr):
    """`factors` point to each panel's, if the format has any."""
    if FORMAT.is_block:
        by_panel = sums.reshape(sums.shape[0] // LANES, 2, LANES // 2, sums.shape[1])
        sums = by_panel.permute(0, 2, 1, 3).reshape(sums.shape) * (1 / TINY)
    if FORMAT.factor_lanes:
        sums *= load_floats(factors, FORMAT.factor_lanes)
    return sums


@triton.jit
def load_values(codes, scales, grids, step, left, FORMAT: tl.constexpr, DEPTH: tl.constexpr):
    """The weights that `add_tile` would take, as FP32 [outputs, DEPTH], without factors."""
    if FORMAT.is_block:
        values = _load_steps(codes, scales, grids, step, left, FORMAT, DEPTH) * (1 / TINY)
        values = values.reshape(codes.shape[0] * LANES // 2, DEPTH // STEP, 2, STEP).permute(0, 2, 1, 3)
        values = values.reshape(codes.shape[0] * LANES, DEPTH)
    else:
        values, group_scales = _load_words(codes, scales, step, left, FORMAT, DEPTH)
        values = values.to(tl.float32)
        if FORMAT.scale_bytes:
            values *= _repeat(group_scales.to(tl.float32), min(DEPTH, FORMAT.scale_depth))
    return values


@triton.jit
def load_floats(panels, PANEL_LANES: tl.constexpr):
    """Loads each output's factor or bias, as FP32 [outputs, 1]."""
    items = panels[:, None] + tl.arange(0, LANES)[None, :] % PANEL_LANES
    return as_float(tl.load(items.reshape(panels.shape[0] * LANES)))[:, None]


@triton.jit
def _load_steps(codes, scales, grids, step, left, FORMAT: tl.constexpr, DEPTH: tl.constexpr):
    """A block format's weights times TINY, as FP32 [panels * pairs of rows * steps, 2, STEP].

    A thread takes a step of two neighbouring rows. Then even the shortest part of their records can be fetched ahead,
    and with only two axes, Triton gives all loads one layout.
    """
    STEPS: tl.constexpr = DEPTH // STEP
    GROUP_STEPS: tl.constexpr = FORMAT.scale_depth // STEP
    SIZE: tl.constexpr = FORMAT.scale_bytes
    threads = tl.arange(0, codes.shape[0] * LANES // 2 * STEPS)[:, None]
    steps, live = threads % STEPS + step * STEPS, threads % STEPS * STEP < left
    lanes, words, record = threads // STEPS % (LANES // 2) * 2 + tl.arange(0, 2)[None, :], (), ()
    lines = _spread(codes, LANES // 2 * STEPS) + steps * FORMAT.code_bits * LANES
    for line in tl.static_range(tl.constexpr(FORMAT.code_bits)):
        words += (tl.load(lines + line * LANES + lanes, live, 0),)
    parts = _spread(scales, LANES // 2 * STEPS) + steps // GROUP_STEPS * (SIZE * LANES // 4)
    for part in tl.static_range(_part_count(SIZE)):
        items = (parts + _part_start(SIZE, part) * LANES // 4).to(
            tl.pointer_type(unsigned(8 * _part_bytes(SIZE, part)))
        )
        record += (tl.load(items + lanes, live, 0).to(tl.uint32),)
    return tiny_values(words, record, steps % GROUP_STEPS, grids, tl.constexpr(FORMAT.name))


@triton.jit
def _spread(panels, THREADS: tl.constexpr):
    """Gives each of a panel's threads its pointer."""
    each = panels[:, None].broadcast_to(panels.shape[0], THREADS).reshape(panels.shape[0] * THREADS)
    return tl.multiple_of(each, 16)[:, None]


@triton.jit
def _load_words(codes, scales, step, left, FORMAT: tl.constexpr, DEPTH: tl.constexpr):
    """Any other format's codes as BF16 [outputs, DEPTH], and their scales as [outputs, groups].

    Each panel's lines are one run of memory. A tensor core gives each thread two neighbours, so codes come in pairs.
    """
    PANELS: tl.constexpr = codes.shape[0]
    BITS: tl.constexpr = FORMAT.code_bits
    LINES: tl.constexpr = DEPTH * BITS // 32
    GROUPS: tl.constexpr = triton.cdiv(DEPTH, FORMAT.scale_depth)
    firsts = (codes + step * LINES * LANES).to(tl.pointer_type(unsigned(2 * BITS)))
    run = tl.arange(0, DEPTH // 2 * LANES)[None, :]
    pairs = tl.load(firsts[:, None] + run, run < left // 32 * 16 * LANES, 0)
    pairs = pairs.reshape(PANELS, LINES, LANES, 16 // BITS).permute(0, 2, 1, 3).reshape(PANELS * LANES, DEPTH // 2)
    # Without the detour through a third axis, Triton decodes first, and then rearranges in shared memory.
    pairs = pairs[:, :, None].to(tl.uint32).reshape(pairs.shape)
    if BITS == 4:
        pairs *= 0x1001
    elif BITS == 8:
        pairs |= pairs << 8

    own = tl.arange(0, GROUPS)[None, :, None]
    record = _load_records(scales, own + step * DEPTH // FORMAT.scale_depth, own * FORMAT.scale_depth < left, FORMAT)
    zeros = _repeat(_by_output(record[1] & 0xFF), DEPTH // GROUPS // 2) if len(record) > 1 else None
    group_scales = _by_output(decode_scales(record[0], tl.constexpr(FORMAT.scale_type))) if len(record) else 1.0
    return decode_pairs(pairs, zeros, tl.constexpr(FORMAT.name)), group_scales


@triton.jit
def _load_records(scales, groups, live, FORMAT: tl.constexpr):
    """Gives the parts of those groups' records, each at the low end of [panels, groups, LANES].

    Whole words are loaded, since nothing smaller can be fetched ahead.
    """
    SIZE: tl.constexpr = FORMAT.scale_bytes
    lanes, record = tl.arange(0, LANES)[None, None, :] % max(FORMAT.scale_lanes, 1), ()
    for part in tl.static_range(_part_count(SIZE)):
        firsts = groups * (SIZE * FORMAT.scale_lanes // 4) + _part_start(SIZE, part) * LANES // 4
        if _part_bytes(SIZE, part) == 4:
            bits = tl.load(scales[:, None, None] + firsts + lanes, live, 0)
        else:
            at = lanes * _part_bytes(SIZE, part)
            bits = tl.load(scales[:, None, None] + firsts + at // 4, live, 0) >> (at % 4 * 8).to(tl.uint32)
        record += (bits,)
    return record


@triton.jit
def _by_output(parts):
    return parts.permute(0, 2, 1).reshape(parts.shape[0] * LANES, parts.shape[1])


@triton.jit
def _repeat(scales, TIMES: tl.constexpr):
    repeated = scales[:, :, None].broadcast_to(scales.shape[0], scales.shape[1], TIMES)
    return repeated.reshape(scales.shape[0], scales.shape[1] * TIMES)
