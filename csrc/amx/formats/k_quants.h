// GGUF's K types: a block has FP16 scales, and each run of 16 or 32 weights has small integers that multiply them.
#pragma once

#include "amx/formats/blocks.h"

namespace kt {
namespace {

KT_INLINE F32 bit_field(U32 words, int first, int bits) { return to_float(I32(words >> first & ((1 << bits) - 1))); }

// Eight numbers of six bits. The first four are the low bits of a word's bytes. The last four have their top bits above
// those, and their low bits in the nibbles of a half word.
KT_INLINE U32 last_four_of_six_bits(U32 word, U32 half) {
  return ((half | half << 12) & 0x0f0f0f0f) | (word >> 2 & 0x30303030);
}

struct Q2KFormat : PlainCodes<2, 2, 0> {
  static constexpr int kScaleDepth = 16;
  F32 d, minus_dmin;

  explicit Q2KFormat(const Strip& strip)
      : PlainCodes{strip}, d(low_fp16(strip.part32(0))), minus_dmin(-low_fp16(strip.part32(0) >> 16)) {}
  KT_INLINE F32 scale(int i) const { return d * bit_field(strip.part32(4), i % 4 * 8 + i / 4 * 4, 4); }
  KT_INLINE F32 offset(int i) const { return minus_dmin * bit_field(strip.part32(8), i % 4 * 8 + i / 4 * 4, 4); }
};

struct Q3KFormat : PlainCodes<3, 2, 4> {
  static constexpr int kScaleDepth = 16;
  F32 d;
  U32 last_four;

  explicit Q3KFormat(const Strip& strip)
      : PlainCodes{strip},
        d(low_fp16(strip.part32(4))),
        last_four(last_four_of_six_bits(strip.part32(0), strip.part32(4) >> 16)) {}
  KT_INLINE F32 scale(int i) const {
    return fma(bit_field(i < 4 ? strip.part32(0) : last_four, i % 4 * 8, 6), d, d * -32);
  }
};

// Q4_K and Q5_K.
template <int kBits>
struct KFormatWithMins : PlainCodes<kBits, 4, 0> {
  static constexpr int kScaleDepth = 32;
  F32 d, minus_dmin;
  U32 mins;

  explicit KFormatWithMins(const Strip& strip)
      : PlainCodes<kBits, 4, 0>{strip},
        d(low_fp16(strip.part32(0))),
        minus_dmin(-low_fp16(strip.part32(0) >> 16)),
        mins(last_four_of_six_bits(strip.part32(4), strip.part16(8))) {}
  KT_INLINE F32 scale(int i) const { return d * bit_field(this->strip.part32(4), 8 * i, 6); }
  KT_INLINE F32 offset(int i) const { return minus_dmin * bit_field(mins, 8 * i, 8); }
};
using Q4KFormat = KFormatWithMins<4>;
using Q5KFormat = KFormatWithMins<5>;

struct Q6KFormat : PlainCodes<6, 4, 32> {
  static constexpr int kScaleDepth = 16;
  F32 d;

  explicit Q6KFormat(const Strip& strip) : PlainCodes{strip}, d(strip.part_fp16(8)) {}
  KT_INLINE F32 scale(int i) const { return d * signed_byte(strip.part32(i / 4 * 4), i % 4); }
};

}  // namespace
}  // namespace kt
