// A block format is an unpacker, constructed on a strip. A weight's value is scale * (byte - kZero) + offset.
//   kCodeBits                  a step's lines
//   kScaleDepth                the weights under one scale: 16 or 32
//   kZero, kLargest            the byte that means zero, and the largest distance of any byte from it
//   unpack(step, quads)        the step's bytes, where quad t holds weights 4t to 4t + 3 of each row
//   scale(i), maybe offset(i)  for the block's i-th run of kScaleDepth weights
//   maybe kEvenOdd             quads 2i and 2i + 1 hold the even and the odd ones of weights 8i to 8i + 7 instead
// Bytes stay below 128, except in a format whose kZero is kSignedZero and whose kLargest is 128.
#pragma once

#include "amx/isa/vector.h"

namespace kt {
namespace {

constexpr int kStepQuads = kStepDepth / 4;
using Quads = U8[kStepQuads];

template <class Format>
constexpr bool kHasOffsets = requires(Format format) { format.offset(0); };
template <class Format>
constexpr bool kIsEvenOdd = requires { Format::kEvenOdd; };

// One block of as many rows as a vector has lanes. Its last steps may be missing, and must not be read.
struct Strip {
  const uint8_t *codes, *scales;  // of the panel
  int row;                        // within the panel

  KT_INLINE U32 line(int number) const { return load<U32>(codes + number * kLineBytes + 4 * row); }

  // Quad t of the plane of kBits bits that begins at this line, shifted left by kShift within each byte.
  template <int kBits, int kShift = 0>
  KT_INLINE U8 quad(int first_line, int t) const {
    const U32 word = line(first_line + t / (8 / kBits));
    const int right = kBits * (t % (8 / kBits)) - kShift;
    return U8((right < 0 ? word << -right : word >> right) & (((1u << kBits) - 1) << kShift) * 0x01010101);
  }

  // The parts of the scale records, by their offset within one row's records for this block.
  KT_INLINE U32 part32(int offset) const { return load<U32>(scales + offset * kPanelRows + 4 * row); }
  KT_INLINE U32 part16(int offset) const { return widen_words(scales + offset * kPanelRows + 2 * row); }
  KT_INLINE F32 part_fp16(int offset) const { return widen_halves(scales + offset * kPanelRows + 2 * row); }
};

}  // namespace
}  // namespace kt
