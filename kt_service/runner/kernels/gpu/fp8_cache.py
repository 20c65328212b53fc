"""Reads and writes a cache's words, which are BF16 values or pairs of E4M3 codes. Only Ada and later have FP8 types."""

import triton
import triton.language as tl

from kt_service.runner.kernels import fp8_cache

MAX_E4M3 = tl.constexpr(fp8_cache.MAX_E4M3)


@triton.jit
def store_dims(starts, dims, x, mask, DIMS: tl.constexpr, STRIDE: tl.constexpr):
    """Rounds FP32 values into the vectors at `starts`, whose words lie STRIDE apart. Gives them as rounded."""
    if starts.dtype.element_ty == tl.int16:
        codes = _to_e4m3(x)
        words = starts + dims % (DIMS // 2) * STRIDE
        tl.store(words.to(tl.pointer_type(tl.int8)) + dims // (DIMS // 2), codes.to(tl.int8), mask)
        rounded = _from_e4m3(codes.to(tl.int16), 0)
    else:
        rounded = x.to(tl.bfloat16)
        tl.store(starts + dims * STRIDE, rounded, mask)
    return rounded


@triton.jit
def unpacked(words):
    """A tuple of BF16 tiles: one with all the vectors' dims, or one for each half of them."""
    return (_from_e4m3(words, 0), _from_e4m3(words, 1)) if words.dtype == tl.int16 else (words,)


@triton.jit
def dot_words(parts, words):
    """The product of two matrices. The left one is cut by columns as `unpacked` cuts the right one by rows."""
    right = unpacked(words)
    products = tl.dot(parts[0], right[0])
    if len(right) == 2:
        products = tl.dot(parts[1], right[1], products)
    return products


@triton.jit
def _to_e4m3(x):
    """Gives the nearest codes in int32, with ties to even. The minimum also turns NaN into the largest value."""
    size = tl.minimum(tl.abs(x), MAX_E4M3)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # the sum's last bit is worth 2^-9
    return tl.where(size < 2.0**-6, subnormal, normal) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)


@triton.jit
def _from_e4m3(words, BYTE: tl.constexpr):
    """Moved into BF16's sign, exponent and fraction, a code is its value times 2^-120, even a subnormal one.

    The assembly extends the signs of two words' codes, and shifts both at once. Triton's own takes twice the steps.
    """
    SPREAD: tl.constexpr = "prmt.b32 $0, $1, 0, 0xB391;" if BYTE else "prmt.b32 $0, $1, 0, 0xA280;"
    CODE: tl.constexpr = SPREAD + "shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87F087F0;"
    small = tl.inline_asm_elementwise(CODE, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)
    return small * tl.full((), 2.0**120, tl.bfloat16)
