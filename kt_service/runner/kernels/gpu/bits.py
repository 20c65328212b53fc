"""Reads words of 32 bits as numbers, and moves their bytes."""

import triton
import triton.language as tl


@triton.constexpr_function
def unsigned(bits):
    return getattr(tl, f"uint{bits}")


@triton.jit
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def half(bits):
    """The FP16 at the low end of each word, in FP32."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def permute_bytes(low, high, selectors):
    """Byte i is the one of those eight that nibble i of `selectors` names, or copies of its top bit if 8 is added."""
    low, high = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32)
    operands = low, high, tl.cast(selectors, tl.uint32)
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, is_pure=True, pack=1)


@triton.jit
def dot_halves(first, second, quad, total):
    """Adds to an int32 the products of a quad's unsigned bytes with the four signed halves of two words."""
    return _dot_pair("dp2a.hi", second, quad, _dot_pair("dp2a.lo", first, quad, total))


@triton.jit
def _dot_pair(NAME: tl.constexpr, halves, quad, total):
    CODE: tl.constexpr = NAME + ".s32.u32 $0, $1, $2, $3;"
    operands = halves.to(tl.int32, bitcast=True), quad.to(tl.int32, bitcast=True), total
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1)
