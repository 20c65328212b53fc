// GGUF's types with one level of scales, and IQ4_XS, which shares a table with one of them.
#pragma once

#include "amx/formats/strip.h"

namespace kt {
namespace {

// Codes that are the bytes themselves: a low plane of kLowBits, and then a high one if there are more bits.
template <int kBits, int kLowBits, int kZeroCode>
struct PlainCodes {
  static constexpr int kCodeBits = kBits, kZero = kZeroCode, kLargest = kZero ? 1 << (kBits - 1) : (1 << kBits) - 1;
  Strip strip;

  KT_INLINE void unpack(int step, Quads& quads) const {
    KT_UNROLL
    for (int t = 0; t < kStepQuads; ++t) {
      quads[t] = strip.quad<kLowBits>(step * kBits, t);
      if constexpr (kBits > kLowBits) quads[t] |= strip.quad<kBits - kLowBits, kLowBits>(step * kBits + kLowBits, t);
    }
  }
};

struct SignedCodes {
  static constexpr int kCodeBits = 8, kZero = kSignedZero, kLargest = 128;
  Strip strip;

  KT_INLINE void unpack(int step, Quads& quads) const {
    KT_UNROLL
    for (int t = 0; t < kStepQuads; ++t) quads[t] = U8(strip.line(step * kCodeBits + t)) ^ kZero;
  }
};

struct TableCodes {
  static constexpr int kCodeBits = 4, kZero = kSignedZero, kLargest = 128;
  Strip strip;

  KT_INLINE void unpack(int step, Quads& quads) const {
    const U8 table = generate<U8>([](int i) { return kIq4Values[i % 16] + kZero; });
    KT_UNROLL
    for (int t = 0; t < kStepQuads; ++t) quads[t] = shuffle_bytes(table, strip.quad<4>(step * kCodeBits, t));
  }
};

// An FP16 scale for each group of so many steps.
template <class Codes, int kGroupSteps = 1>
struct ScaledFormat : Codes {
  static constexpr int kScaleDepth = 32;

  explicit ScaledFormat(const Strip& strip) : Codes{strip} {}
  KT_INLINE F32 scale(int i) const { return this->strip.part_fp16(i / kGroupSteps * 2); }
};

// An FP16 scale and an FP16 offset for each step.
template <class Codes>
struct OffsetFormat : Codes {
  static constexpr int kScaleDepth = 32;

  explicit OffsetFormat(const Strip& strip) : Codes{strip} {}
  KT_INLINE F32 scale(int i) const { return low_fp16(this->strip.part32(4 * i)); }
  KT_INLINE F32 offset(int i) const { return low_fp16(this->strip.part32(4 * i) >> 16); }
};

using Q80Format = ScaledFormat<SignedCodes>;
using Q40Format = ScaledFormat<PlainCodes<4, 4, 8>>;
using Q50Format = ScaledFormat<PlainCodes<5, 4, 16>>;
using Q20Format = ScaledFormat<PlainCodes<2, 2, 1>, 2>;
using Q41Format = OffsetFormat<PlainCodes<4, 4, 0>>;
using Q51Format = OffsetFormat<PlainCodes<5, 4, 0>>;
using Iq4NlFormat = ScaledFormat<TableCodes>;

KT_INLINE F32 signed_byte(U32 words, int byte) { return to_float(I32(words << (24 - 8 * byte)) >> 24); }

struct Iq4XsFormat : TableCodes {
  static constexpr int kScaleDepth = 32;
  F32 d;

  explicit Iq4XsFormat(const Strip& strip) : TableCodes{strip}, d(strip.part_fp16(4)) {}
  KT_INLINE F32 scale(int i) const { return d * signed_byte(strip.part32(0), i); }
};

}  // namespace
}  // namespace kt
