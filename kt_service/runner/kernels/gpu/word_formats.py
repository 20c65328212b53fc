"""What the bits mean in the formats whose words each hold a few whole codes. Their weights are never rounded."""

import triton
import triton.language as tl

from kt_service.runner.kernels.gpu.bits import as_float, half


@triton.jit
def decode_pairs(pairs, zeros, NAME: tl.constexpr):
    """Turns uint32 [m, n] into exact BF16 [m, 2 n]. Each holds a code at bit 0 and one at bit 16, among any other bits.

    `zeros` are uint4's, one for each pair. Only integer and BF16 arithmetic is used, since sm_86 has no FP8 type, and
    each instruction serves both codes.
    """
    # 0x4300 is 128, where the last place of BF16 is 1. An instruction holds only one constant, so a mask and this would
    # take two. The grid's third size is 1, which the compiler cannot know, so it keeps this in a register.
    base = 0x43004300 * tl.num_programs(2).to(tl.uint32)
    if NAME == "bf16":
        values = _halves(pairs)
    elif NAME == "int8":
        values = _halves(pairs & 0x007F007F | base) - _halves(pairs & 0x00800080 | base)  # the sign bit makes it 256
    elif NAME == "int4":
        values = _halves(pairs & 0x000F000F | base) - _bf16(136.0)
    elif NAME == "uint4":
        values = _halves((pairs & 0x000F000F) + (0x43104310 - zeros * 0x10001)) - _bf16(144.0)
    elif NAME == "fp8" or NAME == "fp8_block":
        # Under the low end of a wider exponent, subnormal codes stay right. The product mends the bias.
        values = _halves(pairs << 4 & 0x07F007F0 | pairs << 8 & 0x80008000) * _bf16(2.0**120)
    else:
        values = _halves(pairs << 6 & 0x01C001C0 | pairs << 12 & 0x80008000) * _bf16(2.0**126)
    return values


@triton.jit
def dot_words(words, zeros, inputs, NAME: tl.constexpr):
    """Multiplies each word's codes by `inputs`, a tuple with an FP32 tensor for each code, and gives the FP32 sums.

    Unpacking is most of the work, so a code is only masked, and read as a tiny or subnormal FP32. That is exact, and
    powers of two on the input and on the sum make up for it. Inputs must be below 2^60. `zeros` are uint4's.
    """
    BITS: tl.constexpr = 32 // len(inputs)
    if NAME == "bf16":
        sums = tl.fma(as_float(words & 0xFFFF0000), inputs[1], as_float(words << 16) * inputs[0])
    elif NAME == "int8" or NAME == "int4" or NAME == "uint4":
        # An integer below 2^24 reads as itself times 2^-149. Codes are made unsigned, and their offset comes off last.
        words ^= 0x80808080 if NAME == "int8" else 0
        sums, total = tl.zeros(words.shape, tl.float32), inputs[0]
        for at in tl.static_range(0, 32, BITS):
            if at < 24:
                sums = _add_integers(sums, words, inputs[at // BITS], at, BITS)
            else:
                sums = _add_integers(sums, words >> 8, inputs[at // BITS], at - 8, BITS)
            if at:
                total += inputs[at // BITS]
        if NAME == "uint4":
            sums = tl.fma(as_float(zeros), total * -(2.0**64), sums) * 2.0**85
        else:
            sums = tl.fma(sums, 2.0**85, total * (-128 if BITS == 8 else -8))
    else:
        # The sign goes to the top, and the rest under the low end of the wider exponent, as in `decode_pairs`.
        sums, signed = tl.zeros(words.shape, tl.float32), words.to(tl.int32, bitcast=True)
        for at in tl.static_range(0, 32, BITS):
            top = signed << (32 - (at + BITS))
            codes = as_float(top >> 4 & ~0x780FFFFF if BITS == 8 else top >> 6 & ~0x7E3FFFFF)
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
        scales = as_float(bits << 16)
    elif TYPE == "float16":
        scales = half(bits)
    else:
        scales = as_float(bits)
    return scales


@triton.jit
def _add_integers(sums, words, inputs, AT: tl.constexpr, BITS: tl.constexpr):
    """Adds the codes at that bit of the words, times the inputs and 2^-85."""
    return tl.fma(as_float(words & (((1 << BITS) - 1) << AT)), inputs * (2.0**64 / (1 << AT)), sums)


@triton.jit
def _halves(pairs):
    return tl.interleave(_low_bf16(pairs), _low_bf16(pairs >> 16))


@triton.jit
def _low_bf16(bits):
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _bf16(VALUE: tl.constexpr):
    return tl.full((), VALUE, tl.bfloat16)
