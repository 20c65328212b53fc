"""What the bits mean in GGUF's block formats. A thread unpacks a whole step, which is 32 weights of a row.

Each format gives unsigned bytes, scales and offsets, and a weight is its byte times a scale, less an offset. All is
elementwise on tensors of uint32: `words` are a step's, `record` the parts of its scale record, and `step` its place in
its group.
"""
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from kt_service.runner.kernels.gpu.bits import as_float, dot_halves, half, permute_bytes
from kt_service.runner.kernels.gpu.grid_formats import GRID_ZERO, is_grid, unpack_grid

STEP = tl.constexpr(32)
TINY = tl.constexpr(2.0**-48)  # small enough that the largest scale stays finite in `tiny_values`


@triton.jit
def dot_step(words, record, step, grids, inputs, NAME: tl.constexpr):
    """Multiplies a step's weights by `inputs`, a tuple of 32 FP32 tensors that hold BF16 values.

    Inputs become integers of 16 bits, so that one instruction serves two bytes as they lie. That changes only inputs
    below 1/128 of the step's largest, by at most 2^-15 of it.
    """
    quads, scales, offsets = unpack_step(words, record, step, grids, NAME)
    largest = tl.abs(inputs[0])
    for k in tl.static_range(1, STEP):
        largest = tl.maximum(largest, tl.abs(inputs[k]), propagate_nan=tl.PropagateNan.ALL)
    unit = as_float(largest.to(tl.uint32, bitcast=True) & 0x7F800000) * 2.0**-14

    QUADS: tl.constexpr = len(quads) // len(scales)
    sums, ones = tl.zeros(words[0].shape, tl.float32), tl.full(unit.shape, 0x01010101, tl.uint32)
    for run in tl.static_range(len(scales)):
        products, total = tl.zeros(sums.shape, tl.int32), tl.zeros(unit.shape, tl.int32)
        for t in tl.static_range(run * QUADS, (run + 1) * QUADS):
            first = _to_halves(inputs[_weight_at(NAME, 4 * t)], inputs[_weight_at(NAME, 4 * t + 1)], unit)
            second = _to_halves(inputs[_weight_at(NAME, 4 * t + 2)], inputs[_weight_at(NAME, 4 * t + 3)], unit)
            products, total = dot_halves(first, second, quads[t], products), dot_halves(first, second, ones, total)
        sums = tl.fma(scales[run], products.to(tl.float32), tl.fma(offsets[run], -total.to(tl.float32), sums))
    return sums * unit


@triton.jit
def _to_halves(low, high, unit):
    """Two numbers, in whole units. Added to a number whose last place is the unit, each shows in the low bits."""
    large = unit * (1.5 * 2**23)
    return permute_bytes((low + large).to(tl.uint32, bitcast=True), (high + large).to(tl.uint32, bitcast=True), 0x5410)


@triton.jit
def tiny_values(words, record, step, grids, NAME: tl.constexpr):
    """A step's weights times TINY, in FP32, along a new last axis."""
    quads, scales, offsets = unpack_step(words, record, step, grids, NAME)
    SPAN: tl.constexpr = STEP // len(scales)
    values = ()
    for k in tl.static_range(STEP):
        scale, offset = scales[k // SPAN] * (2.0**149 * TINY), offsets[k // SPAN] * -TINY
        values += (tl.fma(_tiny_byte(quads, _place_of(NAME, k)), scale, offset),)
    return stack(values, 0, 1).reshape(words[0].shape + [STEP])  # noqa: RUF005


@triton.jit
def unpack_step(words, record, step, grids, NAME: tl.constexpr):
    """Gives eight words of four bytes; and the scales and offsets, of all 32 weights or of each 16."""
    if is_grid(NAME):
        quads, scales = unpack_grid(words, record, step, grids, NAME)
    elif NAME == "iq4_nl" or NAME == "iq4_xs":
        quads = _look_up(words[0]) + _look_up(words[1]) + _look_up(words[2]) + _look_up(words[3])
    else:
        quads = _join_planes(words)

    if is_grid(NAME):
        offsets = [scale * GRID_ZERO for scale in scales]
    elif NAME == "q4_1" or NAME == "q5_1":
        scales, offsets = (half(record[0]),), (-half(record[0] >> 16),)
    elif NAME == "q4_k" or NAME == "q5_k":
        first, second = _six_bit_numbers(record[1], record[2] & 0xFFFF)
        scales = (half(record[0]) * _number(first >> _bits(8 * step), 8),)
        offsets = (half(record[0] >> 16) * _number(second >> _bits(8 * step), 8),)
    elif NAME == "q2_k":
        at, d, dmin = _bits(step % 2 * 16 + step // 2 * 4), half(record[0]), half(record[0] >> 16)
        scales = d * _number(record[1] >> at, 4), d * _number(record[1] >> at >> 8, 4)
        offsets = dmin * _number(record[2] >> at, 4), dmin * _number(record[2] >> at >> 8, 4)
    else:
        scales = _symmetric_scales(record, step, NAME)
        offsets = [scale * _zero(NAME) for scale in scales]
    return quads, scales, offsets


@triton.jit
def _symmetric_scales(record, step, NAME: tl.constexpr):
    if NAME == "q3_k":
        first, second = _six_bit_numbers(record[0], record[1] >> 16)
        pair, d = _own_pair(first, second, step), half(record[1])
        scales = d * (_number(pair, 8) - 32), d * (_number(pair >> 8, 8) - 32)
    elif NAME == "q6_k":
        pair, d = _own_pair(record[0], record[1], step), half(record[2])
        scales = d * _signed_byte(pair), d * _signed_byte(pair >> 8)
    elif NAME == "iq4_xs":
        scales = (half(record[1]) * _signed_byte(record[0] >> _bits(8 * step)),)
    else:
        scales = (half(record[0]),)
    return scales


@triton.constexpr_function
def _zero(name):
    """The byte that means zero."""
    return {"q2_0": 1, "q3_k": 4, "q4_0": 8, "q5_0": 16, "q6_k": 32, "q8_0": 128, "iq4_nl": 128, "iq4_xs": 128}[name]


@triton.jit
def _join_planes(words):
    """The quads of a step whose codes are a low plane, and perhaps a high one."""
    LOW: tl.constexpr = 8 if len(words) == 8 else 4 if len(words) >= 4 else 2
    quads = ()
    for t in tl.static_range(8):
        if LOW == 8:
            quad = words[t] ^ 0x80808080  # these alone are signed
        else:
            quad = _plane(words, 0, LOW, t)
            if len(words) > LOW:
                quad |= _plane(words, LOW, len(words) - LOW, t)
        quads += (quad,)
    return quads


@triton.jit
def _plane(words, FIRST: tl.constexpr, BITS: tl.constexpr, QUAD: tl.constexpr):
    """A quad of the plane that holds that many bits of each code, from bit FIRST on. They come out in their place."""
    word = words[FIRST + QUAD * BITS // 8]
    AT: tl.constexpr = QUAD * BITS % 8
    moved = word >> (AT - FIRST) if AT >= FIRST else word << (FIRST - AT)
    return moved & (((1 << BITS) - 1 << FIRST) * 0x01010101)


@triton.jit
def _look_up(word):
    """IQ4's values plus 128, for the nibbles of a word from the lowest on.

    Codes 0 to 7 are negative and the others positive. Each table holds eight magnitudes, all below 128, and so gives
    zero for a selector that has its top bit set.
    """
    quads = ()
    for at in tl.static_range(0, 32, 16):
        below = permute_bytes(0x4153687F, 0x0A162331, word >> at)  # 127, 104, 83, 65, 49, 35, 22, 10
        above = permute_bytes(0x26190D01, 0x71594535, (word >> at) ^ 0x8888)  # 1, 13, 25, 38, 53, 69, 89, 113
        quads += (above - below + 0x80808080,)
    return quads


@triton.constexpr_function
def _weight_at(name, place):
    """Whose is that one of the 32 unpacked bytes. A look-up leaves the weights of two quads alternating."""
    return place // 8 * 8 + place % 2 * 4 + place % 8 // 2 if name in ("iq4_nl", "iq4_xs") else place


@triton.constexpr_function
def _place_of(name, weight):
    return next(place for place in range(32) if _weight_at(name, place) == weight)


@triton.jit
def _tiny_byte(quads, PLACE: tl.constexpr):
    """Reads a byte as a subnormal FP32, which is exactly the byte times 2^-149."""
    return as_float(permute_bytes(quads[PLACE // 4], 0, 0x4440 + PLACE % 4))


@triton.jit
def stack(values, FIRST: tl.constexpr, STRIDE: tl.constexpr):
    """Joins every STRIDE-th tensor from the FIRST on, along new axes of two."""
    if len(values) == STRIDE:
        stacked = values[FIRST]
    else:
        stacked = tl.join(stack(values, FIRST, 2 * STRIDE), stack(values, FIRST + STRIDE, 2 * STRIDE))
    return stacked


@triton.jit
def _six_bit_numbers(word, nibbles):
    """Eight numbers, as two words of four bytes. The second four have their low bits in the 16 of `nibbles`."""
    return word & 0x3F3F3F3F, (nibbles | nibbles << 12) & 0x0F0F0F0F | word >> 2 & 0x30303030


@triton.jit
def _own_pair(first, second, step):
    """Brings a step's two of these eight bytes to the low end."""
    return tl.where(step < 2, first, second) >> _bits(step % 2 * 16)


@triton.jit
def _number(bits, BITS: tl.constexpr):
    return (bits & ((1 << BITS) - 1)).to(tl.float32)


@triton.jit
def _signed_byte(bits):
    return _number(bits ^ 0x80, 8) - 128


@triton.jit
def _bits(count):
    return count.to(tl.uint32)
