"""Turns the packed codes and scales of each format into exact BF16 or FP32 values.

Only integer and BF16 arithmetic is used, since sm_86 has no FP8 type. Codes are decoded two to a 32-bit register.
"""

import triton
import triton.language as tl


@triton.jit
def decode_codes(words, FORMAT: tl.constexpr, BITS: tl.constexpr):
    """uint32 [outputs, words] to BF16 [outputs, depth]."""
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
    """From the low end of each uint32. Scales of one byte come out in BF16, and the others in FP32."""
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
