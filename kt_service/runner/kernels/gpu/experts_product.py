"""The grouped matrix product over packed experts, in a bank or in a layer of the arena.

Weights are the left operand. They are then decoded in registers, and a tile may hold as few as 16 rows of input.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kt_service import _engine
from kt_service.runner.kernels.experts import scale_dtype
from kt_service.runner.kernels.gpu.experts_deltas import add_deltas
from kt_service.runner.kernels.gpu.experts_places import count_tiles, find_tile
from kt_service.runner.kernels.gpu.rows import gated

LANES = tl.constexpr(_engine.PANEL_ROWS)


class Tile(NamedTuple):
    """What one task of the product computes. The sizes are powers of two."""

    places: int  # at least 16
    outputs: int  # 32 to 256: a gate panel stays with its up panel, and a tile within one slice
    depth: int  # 32 to 128: a step stays within one slice
    warps: int
    stages: int


class SliceOffsets(NamedTuple):
    """Where one slice's part of a matrix lies, in 32-bit words from the start of the expert's record."""

    codes: int
    panel_codes: int
    scales: int
    panel_scales: int
    factors: int
    biases: int


class PackedMatrix(NamedTuple):
    """What the compiler is told of gate and up, or of down. All slices but the last are alike."""

    is_down: bool  # slices cut down along its depth, and gate and up along their outputs
    outputs: int
    depth: int
    slice_span: int  # of the dimension that is cut
    last_slice: int
    slice_words: int  # from an expert's record of one slice to that of the next
    slot_words: int  # from a record to the same one of the next slot
    last_slot_words: int  # the same in the last slice
    piece: SliceOffsets
    last_piece: SliceOffsets
    format: str
    code_bits: int
    scale_type: str
    scale_depth: int
    scale_bytes: int
    scale_lanes: int
    scales_sums: bool  # a code times its scale does not fit BF16, so each group's FP32 sum is scaled instead
    factor_lanes: int
    biased: bool


def describe(layout: _engine.Layout, is_down: bool, in_arena: bool) -> PackedMatrix:
    """A bank keeps each expert's records together, and the arena each slice's."""

    def piece(part: _engine.Slice) -> SliceOffsets:
        at, matrix = (part.gate_up.bytes, part.down) if is_down else (0, part.gate_up)
        return SliceOffsets(
            codes=at // 4,
            panel_codes=matrix.panel_bytes // 4,
            scales=(at + matrix.scales_offset) // 4,
            panel_scales=matrix.panel_scale_bytes // 4,
            factors=(at + matrix.factors_offset) // 4,
            biases=(at + matrix.bias_offset) // 4,
        )

    first, last, storage = layout.slices[0], layout.slices[-1], layout.storage
    last_offset, _ = _engine.record_spans(layout, 0)[-1]
    return PackedMatrix(
        is_down=is_down,
        outputs=layout.hidden if is_down else 2 * layout.width,
        depth=layout.width if is_down else layout.hidden,
        slice_span=first.columns if is_down else 2 * first.columns,
        last_slice=layout.slice_count - 1,
        slice_words=(last_offset // max(1, layout.slice_count - 1) if in_arena else first.record_bytes) // 4,
        slot_words=(first.record_bytes if in_arena else layout.expert_bytes) // 4,
        last_slot_words=(last.record_bytes if in_arena else layout.expert_bytes) // 4,
        piece=piece(first),
        last_piece=piece(last),
        format=layout.format,
        code_bits=storage.code_bits,
        scale_type=str(scale_dtype(layout)).removeprefix("torch."),
        scale_depth=storage.scale_depth,
        scale_bytes=storage.scale_bytes,
        scale_lanes=storage.scale_lanes,
        scales_sums=storage.scale_bytes > 1,
        factor_lanes=storage.factor_lanes,
        biased=layout.biased,
    )


@triton.jit(do_not_specialize=["wave_start", "wave_end"], do_not_specialize_on_alignment=["slot_of", "lora_slots"])
def multiply(
    inputs,
    out,
    bank,
    slot_of,
    starts,
    row_at,
    wave_start,
    wave_end,
    MATRIX: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    low=None,
    lora_slots=None,
    table=None,
    MAX_RANK: tl.constexpr = 0,
):
    """Computes those places of a wave whose experts have a slot. Buffers hold a row for each place of the wave.

    Gate and up read x and write the activation in BF16; down reads that and writes FP32.
    Only the device knows how many tiles there are, so programs take them in turn, and any grid will do.
    With a MAX_RANK, the deltas whose first half `shrink` has left in `low` are added too.
    """
    PLACES: tl.constexpr = TILE.places
    OUTPUTS: tl.constexpr = TILE.outputs
    tile_counts, tile_ends = count_tiles(slot_of, starts, wave_start, wave_end, EXPERTS, PLACES)

    BLOCKS: tl.constexpr = triton.cdiv(MATRIX.outputs, OUTPUTS)
    for task in range(tl.program_id(0), tl.sum(tile_counts) * BLOCKS, tl.num_programs(0)):
        tile, first_output = task // BLOCKS, task % BLOCKS * OUTPUTS
        expert, places, live = find_tile(tile, tile_counts, tile_ends, starts, wave_start, wave_end, PLACES)
        words, slot = bank.to(tl.pointer_type(tl.uint32)), tl.load(slot_of + expert).to(tl.int64)

        rows = places - wave_start if MATRIX.is_down else tl.load(row_at + places, live, 0)
        sums = _product(inputs + rows.to(tl.int64) * MATRIX.depth, live, words, slot, first_output, MATRIX, TILE)
        if MAX_RANK:
            lows = low + (places - wave_start) * 2 * MAX_RANK
            token_slots = tl.load(lora_slots + tl.load(row_at + places, live, 0), live, 0)
            sums = add_deltas(sums, lows, token_slots, table, expert, first_output, MATRIX, MAX_RANK, EXPERTS)
        if MATRIX.is_down:
            _store(out, sums, places - wave_start, live, first_output, MATRIX.outputs)
        else:
            gate, up = sums.reshape(OUTPUTS // (2 * LANES), 2, LANES, PLACES).permute(0, 2, 3, 1).split()
            inner = gated(gate, up, ACTIVATION, LIMIT).reshape(OUTPUTS // 2, PLACES).to(tl.bfloat16)
            _store(out, inner, places - wave_start, live, first_output // 2, MATRIX.outputs // 2)


@triton.jit
def _product(rows, live, words, slot, first_output, MATRIX: tl.constexpr, TILE: tl.constexpr):
    """FP32 [OUTPUTS, rows], with factors and biases. `rows` are pointers. Panels past the end repeat the last."""
    OUTPUTS: tl.constexpr = TILE.outputs
    DEPTH: tl.constexpr = TILE.depth
    tl.static_assert(not MATRIX.scales_sums or MATRIX.scale_depth >= DEPTH)
    own_slice = 0 if MATRIX.is_down else first_output // MATRIX.slice_span
    slice_start = own_slice * MATRIX.slice_span
    last_panel = (MATRIX.outputs - slice_start) // LANES - 1
    panels = tl.minimum((first_output - slice_start) // LANES + tl.arange(0, OUTPUTS // LANES), last_panel)

    sums = tl.zeros((OUTPUTS, rows.shape[0]), tl.float32)
    # Stages given at the launch would fetch only a dot's operands ahead, and not the scales of its sums.
    for step in tl.range(triton.cdiv(MATRIX.depth, DEPTH), num_stages=TILE.stages):
        left = MATRIX.depth - step * DEPTH if MATRIX.depth % DEPTH else DEPTH
        if MATRIX.is_down:
            SLICE_STEPS: tl.constexpr = triton.cdiv(MATRIX.slice_span, DEPTH)
            number, own_step = step // SLICE_STEPS, step % SLICE_STEPS
        else:
            number, own_step = own_slice, step
        record, piece = _piece(words, slot, number, MATRIX)
        depths = tl.arange(0, DEPTH)[None, :]
        x = tl.load(rows[:, None] + step * DEPTH + depths, live[:, None] & (depths < left), 0.0).T
        weights = _load_codes(record + piece.codes + panels * piece.panel_codes, own_step, left, MATRIX, DEPTH)
        if MATRIX.scale_bytes:
            scales = _load_scales(record + piece.scales + panels * piece.panel_scales, own_step, left, MATRIX, DEPTH)
        if MATRIX.scales_sums:
            sums += tl.dot(weights, x) * scales
        else:
            if MATRIX.scale_bytes:
                weights *= _repeat(scales, MATRIX.scale_depth)
            # The select costs nothing, but makes Hopper wait for each dot. Otherwise Triton lets the next step decode
            # into registers that the dot is still reading (triton-lang/triton#9433).
            sums = tl.where(step >= 0, tl.dot(weights, x, sums), sums)

    record, piece = _piece(words, slot, own_slice, MATRIX)
    if MATRIX.factor_lanes:
        sums *= _load_floats(record + piece.factors, panels, MATRIX.factor_lanes)
    if MATRIX.biased:
        sums += _load_floats(record + piece.biases, panels, LANES)
    return sums


@triton.jit
def _piece(words, slot, number, MATRIX: tl.constexpr):
    """The slot's record of that slice, and the matrix's place in it."""
    is_last = number == MATRIX.last_slice
    record = words + slot * tl.where(is_last, MATRIX.last_slot_words, MATRIX.slot_words)
    return record + tl.cast(number, tl.int64) * MATRIX.slice_words, SliceOffsets(
        tl.where(is_last, MATRIX.last_piece.codes, MATRIX.piece.codes),
        tl.where(is_last, MATRIX.last_piece.panel_codes, MATRIX.piece.panel_codes),
        tl.where(is_last, MATRIX.last_piece.scales, MATRIX.piece.scales),
        tl.where(is_last, MATRIX.last_piece.panel_scales, MATRIX.piece.panel_scales),
        tl.where(is_last, MATRIX.last_piece.factors, MATRIX.piece.factors),
        tl.where(is_last, MATRIX.last_piece.biases, MATRIX.piece.biases),
    )


@triton.jit
def _load_codes(panels, step, left, MATRIX: tl.constexpr, DEPTH: tl.constexpr):
    """BF16 [outputs, DEPTH], of which the matrix has `left` columns. Each panel's lines are one run of memory."""
    PANELS: tl.constexpr = panels.shape[0]
    LINES: tl.constexpr = DEPTH * MATRIX.code_bits // 32
    run = tl.arange(0, LINES * LANES)[None, :]
    words = tl.load(panels[:, None] + step * LINES * LANES + run, run < left // 32 * MATRIX.code_bits * LANES, 0)
    words = words.reshape(PANELS, LINES, LANES).permute(0, 2, 1).reshape(PANELS * LANES, LINES)
    return decode_codes(words, tl.constexpr(MATRIX.format), MATRIX.code_bits)


@triton.jit
def _load_scales(panels, step, left, MATRIX: tl.constexpr, DEPTH: tl.constexpr):
    """Gives [outputs, the step's groups]. Whole words are loaded, since nothing smaller can be fetched ahead."""
    PANELS: tl.constexpr = panels.shape[0]
    GROUPS: tl.constexpr = triton.cdiv(DEPTH, MATRIX.scale_depth)
    groups, lanes = tl.arange(0, GROUPS)[None, :, None], tl.arange(0, LANES)[None, None, :] % MATRIX.scale_lanes
    items = (step * DEPTH // MATRIX.scale_depth + groups) * MATRIX.scale_lanes + lanes
    words = tl.load(panels[:, None, None] + items * MATRIX.scale_bytes // 4, groups * MATRIX.scale_depth < left, 0)
    bits = words >> (lanes * MATRIX.scale_bytes % 4 * 8).to(tl.uint32)
    return decode_scales(bits, tl.constexpr(MATRIX.scale_type)).permute(0, 2, 1).reshape(PANELS * LANES, GROUPS)


@triton.jit
def _repeat(scales, TIMES: tl.constexpr):
    repeated = scales[:, :, None].broadcast_to(scales.shape[0], scales.shape[1], TIMES)
    return repeated.reshape(scales.shape[0], scales.shape[1] * TIMES)


@triton.jit
def _load_floats(words, panels, PANEL_LANES: tl.constexpr):
    """Loads each output's factor or bias, as FP32 [outputs, 1]."""
    items = panels[:, None] * PANEL_LANES + tl.arange(0, LANES)[None, :] % PANEL_LANES
    return tl.load(words + items.reshape(panels.shape[0] * LANES)).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _store(out, values, rows, live, first_column, COLUMNS: tl.constexpr):
    columns = first_column + tl.arange(0, values.shape[0])[:, None]
    tl.store(out + rows[None, :] * COLUMNS + columns, values, live[None, :] & (columns < COLUMNS))


@triton.jit
def decode_codes(words, FORMAT: tl.constexpr, BITS: tl.constexpr):
    """Turns uint32 [outputs, words] into exact BF16 [outputs, depth].

    Only integer and BF16 arithmetic is used, since sm_86 has no FP8 type. Codes are decoded two to a 32-bit register.
    """
    if FORMAT == "bf16":
        values = _halves(words)
    else:
        # A tensor core gives each thread two neighbours, so several threads read a word and each takes its pair.
        shifted = words[:, :, None] >> (tl.arange(0, 16 // BITS) * 2 * BITS).to(tl.uint32)
        shifted = shifted.reshape(words.shape[0], words.shape[1] * 16 // BITS)
        # The two codes move to bits 0 and 16. The product leaves copies of them, which the masks below remove.
        pairs = (shifted & 0xFF) * 0x1001 if BITS == 4 else shifted & 0xFF | (shifted & 0xFF00) << 8

        if FORMAT == "int8":
            # 0x4300 is 128, where the last place of BF16 is 1. The sign bit makes it 256.
            values = _halves(pairs & 0x007F007F | 0x43004300) - _halves(pairs & 0x00800080 | 0x43004300)
        elif FORMAT == "int4":
            values = _halves(pairs & 0x000F000F | 0x43004300) - _bf16(136.0)
        elif BITS == 8:
            # Under the low end of a wider exponent, subnormal codes stay right. The product mends the bias.
            values = _halves(pairs << 4 & 0x07F007F0 | pairs << 8 & 0x80008000) * _bf16(2.0**120)
        else:
            values = _halves(pairs << 6 & 0x01C001C0 | pairs << 12 & 0x80008000) * _bf16(2.0**126)
    return values


@triton.jit
def decode_scales(bits, TYPE: tl.constexpr):
    """Reads a scale from the low end of each uint32. Those of one byte come out in BF16, and the others in FP32."""
    if TYPE == "float8_e8m0fnu":  # byte 0 means 2^-127 and reads as zero
        scales = _low_bf16((bits & 0xFF) << 7)
    elif TYPE == "float8_e4m3fn":  # never negative
        scales = _low_bf16((bits & 0x7F) << 4) * _bf16(2.0**120)
    elif TYPE == "bfloat16":
        scales = (bits << 16).to(tl.float32, bitcast=True)
    elif TYPE == "float16":
        scales = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        scales = bits.to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _halves(pairs):
    return tl.interleave(_low_bf16(pairs), _low_bf16(pairs >> 16))


@triton.jit
def _low_bf16(bits):
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _bf16(VALUE: tl.constexpr):
    return tl.full((), VALUE, tl.bfloat16)
