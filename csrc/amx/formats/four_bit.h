// MXFP4, NVFP4 and both kinds of grouped INT4: sixteen codes, and a scale for each row of each short group.
#pragma once

#include "amx/formats/fp8.h"

namespace kt {
namespace {

// `Self` gives kDoubled, twice the value of each code, and the scales.
template <class Self>
struct FourBitFormat : FormatDefaults {
  using Dot = IntDot;
  static constexpr int kPairs = 4;
  static constexpr float kInputScale = 0x1p-9f, kTileFactor = 1;

  static KT_INLINE U32 pair(U32 line, int j) { return lookup_nibbles(Self::kDoubled, line, j); }

  // For a lone row: each byte's nibble as an unsigned byte, whose value is (byte - kZeroPoint) * kUnit.
  static KT_INLINE U8 unsigned_values(U8 nibbles) {
    return shuffle_bytes(generate<U8>([](int i) { return Self::kDoubled[i % 16] + Self::kZeroPoint; }), nibbles);
  }
};

struct E2m1 {
  static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr int kZeroPoint = 12;
  static constexpr float kUnit = 0.5f;
};

struct Mxfp4Format : FourBitFormat<Mxfp4Format>, E2m1 {
  static constexpr int kScaleDepth = 32;

  // Scale byte 0 means 2^-127 and reads as zero.
  static KT_INLINE F32 scale(const Encoding&, const uint8_t* scales, int group, int row) {
    return F32(widen_bytes(scales + group * kPanelRows + row) << 23);
  }

#ifdef KT_TILES
  // The table holds each value at the largest scale, byte 252. Subtracting from the exponent scales it down
  // exactly, and saturation leaves zeros alone. Bytes 0 and 1 would borrow from the sign, and read as 2^-125.
  static KT_INLINE void decode_half(const Encoding&, const uint8_t* codes, const uint8_t* scales, int step, int half,
                                    U32* tile) {
    const U16 values =
        generate<U16>([](int i) { return __builtin_bit_cast(uint32_t, kDoubled[i % 16] * 0x1p124f) >> 16; });
    const U32 lower = (252 - max(widen_bytes(scales + step * kPanelRows), U32{} + 2)) << 7;
    const U16 lower_both = U16(lower | lower << 16);
    const U32 lines[] = {load<U32>(codes + 2 * half * kLineBytes), load<U32>(codes + (2 * half + 1) * kLineBytes)};
    KT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const U16 nibbles = U16(lines[i / 4] >> 4 * (i % 4));
      tile[8 * half + i] = U32(subtract_to_zero(permute_words(values, nibbles), lower_both));
    }
  }
#endif
};

struct Nvfp4Format : FourBitFormat<Nvfp4Format>, E2m1 {
  static constexpr int kScaleDepth = 16;

  static KT_INLINE F32 scale(const Encoding&, const uint8_t* scales, int group, int row) {
    return e4m3_value(widen_bytes(scales + group * kPanelRows + row));
  }

#ifdef KT_TILES
  // A code times its scale fits the high half of an FP32.
  static KT_INLINE void decode_half(const Encoding& encoding, const uint8_t* codes, const uint8_t* scales, int step,
                                    int half, U32* tile) {
    const U32 values = U32(generate<F32>([](int i) { return kDoubled[i] / 2.f; }));
    const F32 factor = scale(encoding, scales, 2 * step + half, 0);
    KT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const U32 line = load<U32>(codes + (2 * half + i / 4) * kLineBytes);
      const auto weight = [&](int k) { return U32(F32(permute_lanes(values, line >> 4 * k)) * factor); };
      tile[8 * half + i] = join_high_words(weight(i % 4), weight(i % 4 + 4));
    }
  }
#endif
};

// A strip of INT4 scales, from the `index`-th on.
KT_INLINE F32 load_int4_scales(const Encoding& encoding, const uint8_t* scales, int index) {
  if (encoding.int4_scale == ScaleType::kF32) return load<F32>(scales + 4 * index);
  if (encoding.int4_scale == ScaleType::kF16) return widen_halves(scales + 2 * index);
  return F32(widen_words(scales + 2 * index) << 16);
}

struct Int4Format : FourBitFormat<Int4Format> {
  static constexpr int8_t kDoubled[16] = {-16, -14, -12, -10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 10, 12, 14};
  static constexpr int kZeroPoint = 8;
  static constexpr float kUnit = 1;
  static constexpr int kScaleDepth = 32;     // longer groups repeat their scale
  static constexpr bool kScalesSums = true;  // a code times its scale does not fit a BF16

  static KT_INLINE U8 unsigned_values(U8 nibbles) { return nibbles; }

  static KT_INLINE F32 scale(const Encoding& encoding, const uint8_t* scales, int group, int row) {
    return load_int4_scales(encoding, scales,
                            (group * kScaleDepth >> __builtin_ctz(encoding.int4_group)) * kPanelRows + row);
  }

#ifdef KT_TILES
  static KT_INLINE F32 sum_scale(const Encoding& encoding, const uint8_t* scales, int step) {
    return scale(encoding, scales, step, 0);
  }

  static KT_INLINE void decode_half(const Encoding&, const uint8_t* codes, const uint8_t*, int, int half, U32* tile) {
    const U16 values = generate<U16>([](int i) { return __builtin_bit_cast(uint32_t, kDoubled[i % 16] / 2.f) >> 16; });
    const U32 lines[] = {load<U32>(codes + 2 * half * kLineBytes), load<U32>(codes + (2 * half + 1) * kLineBytes)};
    KT_UNROLL
    for (int i = 0; i < 8; ++i) tile[8 * half + i] = U32(permute_words(values, U16(lines[i / 4] >> 4 * (i % 4))));
  }
#endif
};

// Each row of each group has its own zero, from 0 to 16. It comes off in integers, so nothing more is rounded.
struct Uint4Format : FormatDefaults {
  using Dot = IntDot;
  static constexpr int kPairs = 4, kScaleDepth = 32;
  static constexpr int kZeroPoint = 1;  // a lone row multiplies what this takes off by each zero
  static constexpr float kInputScale = 1, kTileFactor = 1, kUnit = 1;
  static constexpr bool kScalesSums = true, kHasZeros = true;

  static KT_INLINE U32 pair(U32 line, int j) { return line >> 4 * j & 0x000f000f; }
  static KT_INLINE U8 unsigned_values(U8 nibbles) { return nibbles; }

  static KT_INLINE F32 scale(const Encoding& encoding, const uint8_t* scales, int group, int row) {
    return load_int4_scales(encoding, scales + record(encoding, group), row);
  }
  static KT_INLINE U32 zero(const Encoding& encoding, const uint8_t* scales, int group, int row) {
    return widen_bytes(scales + record(encoding, group) + scale_bytes(encoding) + row);
  }

#ifdef KT_TILES
  static KT_INLINE F32 sum_scale(const Encoding& encoding, const uint8_t* scales, int step) {
    return scale(encoding, scales, step, 0);
  }

  // A code less its zero, plus 16, picks from a table of 32.
  static KT_INLINE void decode_half(const Encoding& encoding, const uint8_t* codes, const uint8_t* scales, int step,
                                    int half, U32* tile) {
    const U16 values = generate<U16>([](int i) { return __builtin_bit_cast(uint32_t, i - 16.f) >> 16; });
    const U8 to_all_bytes = generate<U8>([](int i) { return i % 16 / 4 * 4; });
    const U8 offsets = shuffle_bytes(U8(16 - zero(encoding, scales, step, 0)), to_all_bytes);
    const U32 lines[] = {load<U32>(codes + 2 * half * kLineBytes), load<U32>(codes + (2 * half + 1) * kLineBytes)};
    KT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const U8 indices = U8(lines[i / 4] >> 4 * (i % 2) & 0x0f0f0f0f) + offsets;
      tile[8 * half + i] = U32(permute_words(values, U16(indices) >> (i & 2) * 4));
    }
  }
#endif

 private:
  static KT_INLINE int scale_bytes(const Encoding& encoding) {
    return (encoding.int4_scale == ScaleType::kF32 ? 4 : 2) * kPanelRows;
  }
  static KT_INLINE int record(const Encoding& encoding, int group) {
    return (group * kScaleDepth >> __builtin_ctz(encoding.int4_group)) * (scale_bytes(encoding) + kPanelRows);
  }
};

}  // namespace
}  // namespace kt
