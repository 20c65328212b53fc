"""Where a packed expert's parts lie, in a bank or in a layer of the arena, and what their bits mean.

Tiles and vectors both read experts through this file, so no other kernel names a format.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kt_service import _engine
from kt_service.runner.kernels.experts import scale_dtype

LANES = tl.constexpr(_engine.PANEL_ROWS)


class Shape(NamedTuple):
    """What the compiler is told of the choices."""

    experts: int
    top_k: int
    max_rank: int  # 0 in kernels for rows without adapters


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


class Layer(NamedTuple):
    """All that the kernels of a layer's experts are compiled for."""

    gate_up: PackedMatrix
    down: PackedMatrix
    activation: str
    limit: float
    shape: Shape


def describe(layout: _engine.Layout, is_down: bool, in_arena: bool) -> PackedMatrix:
    """A bank keeps each expert's records together, and the arena each slice's."""

    def piece(part: _engine.Slice) -> SliceOffsets:
        matrix = part.down if is_down else part.gate_up
        assert matrix is not None
        return SliceOffsets(
            codes=matrix.codes_offset // 4,
            panel_codes=matrix.panel_bytes // 4,
            scales=matrix.scales_offset // 4,
            panel_scales=matrix.panel_scale_bytes // 4,
            factors=matrix.factors_offset // 4,
            biases=matrix.bias_offset // 4,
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


@triton.constexpr_function
def unsigned(bits):
    return getattr(tl, f"uint{bits}")


@triton.jit
def find_piece(words, slot, number, MATRIX: tl.constexpr):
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
def decode_pairs(pairs, FORMAT: tl.constexpr):
    """Turns uint32 [m, n] into exact BF16 [m, 2 n]. Each holds a code at bit 0 and one at bit 16, among any other bits.

    Only integer and BF16 arithmetic is used, since sm_86 has no FP8 type, and each instruction serves both codes.
    """
    # 0x4300 is 128, where the last place of BF16 is 1. An instruction holds only one constant, so a mask and this would
    # take two. The grid's third size is 1, which the compiler cannot know, so it keeps this in a register.
    base = 0x43004300 * tl.num_programs(2).to(tl.uint32)
    if FORMAT == "bf16":
        values = _halves(pairs)
    elif FORMAT == "int8":
        values = _halves(pairs & 0x007F007F | base) - _halves(pairs & 0x00800080 | base)  # the sign bit makes it 256
    elif FORMAT == "int4":
        values = _halves(pairs & 0x000F000F | base) - _bf16(136.0)
    elif FORMAT == "fp8" or FORMAT == "fp8_block":
        # Under the low end of a wider exponent, subnormal codes stay right. The product mends the bias.
        values = _halves(pairs << 4 & 0x07F007F0 | pairs << 8 & 0x80008000) * _bf16(2.0**120)
    else:
        values = _halves(pairs << 6 & 0x01C001C0 | pairs << 12 & 0x80008000) * _bf16(2.0**126)
    return values


@triton.jit
def dot_words(words, inputs, FORMAT: tl.constexpr):
    """Multiplies each word's codes by `inputs`, a tuple with an FP32 tensor for each code, and gives the FP32 sums.

    Unpacking is most of the work, so a code is only masked, and read as a tiny or subnormal FP32. That is exact, and
    powers of two on the input and on the sum make up for it. Inputs must be below 2^60.
    """
    BITS: tl.constexpr = 32 // len(inputs)
    if FORMAT == "bf16":
        sums = tl.fma(_float(words & 0xFFFF0000), inputs[1], _float(words << 16) * inputs[0])
    elif FORMAT == "int8" or FORMAT == "int4":
        # An integer below 2^24 reads as itself times 2^-149. Codes are made unsigned, and their offset comes off last.
        words ^= 0x80808080 if FORMAT == "int8" else 0
        sums, total = tl.zeros(words.shape, tl.float32), inputs[0]
        for at in tl.static_range(0, 32, BITS):
            if at < 24:
                sums = _add_integers(sums, words, inputs[at // BITS], at, BITS)
            else:
                sums = _add_integers(sums, words >> 8, inputs[at // BITS], at - 8, BITS)
            if at:
                total += inputs[at // BITS]
        sums = tl.fma(sums, 2.0**85, total * (-128 if BITS == 8 else -8))
    else:
        # The sign goes to the top, and the rest under the low end of the wider exponent, as in `decode_pairs`.
        sums, signed = tl.zeros(words.shape, tl.float32), words.to(tl.int32, bitcast=True)
        for at in tl.static_range(0, 32, BITS):
            top = signed << (32 - (at + BITS))
            codes = _float(top >> 4 & ~0x780FFFFF if BITS == 8 else top >> 6 & ~0x7E3FFFFF)
            sums = tl.fma(codes, inputs[at // BITS] * 2.0**64, sums)
        sums *= 2.0**56 if BITS == 8 else 2.0**62
    return sums


@triton.jit
def decode_scales(bits, TYPE: tl.constexpr):
    """Reads a scale from the low end of each uint32. Those of one byte come out in BF16, and the others in FP32."""
    if TYPE == "float8_e8m0fnu":  # byte 0 means 2^-127 and reads as zero
        scales = _low_bf16((bits & 0xFF) << 7)
    elif TYPE == "float8_e4m3fn":  # never negative
        scales = _low_bf16((bits & 0x7F) << 4) * _bf16(2.0**120)
    elif TYPE == "bfloat16":
        scales = _float(bits << 16)
    elif TYPE == "float16":
        scales = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        scales = _float(bits)
    return scales


@triton.jit
def _add_integers(sums, words, inputs, AT: tl.constexpr, BITS: tl.constexpr):
    """Adds the codes at that bit of the words, times the inputs and 2^-85."""
    return tl.fma(_float(words & (((1 << BITS) - 1) << AT)), inputs * (2.0**64 / (1 << AT)), sums)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _halves(pairs):
    return tl.interleave(_low_bf16(pairs), _low_bf16(pairs >> 16))


@triton.jit
def _low_bf16(bits):
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _bf16(VALUE: tl.constexpr):
    return tl.full((), VALUE, tl.bfloat16)
