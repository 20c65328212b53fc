// E4M3, with a scale for each block of 128 or a factor for each row.
#pragma once

#include "amx/formats/bf16.h"

namespace kt {
namespace {

// Rewrites magnitudes with a fifth exponent bit, so that subnormal codes become normal and zero stays zero.
// Shifted into a BF16 or FP32 exponent, the result is exactly the value times 2^-117.
KT_INLINE U8 normalize_e4m3(U8 codes) {
  constexpr uint8_t kIncrease[16] = {0, 7, 14, 17, 20, 21, 22, 23, 24};
  const U8 magnitude = codes & 0x7f;
  return magnitude + shuffle_bytes(generate<U8>([&](int i) { return kIncrease[i % 16]; }), min(magnitude, U8{} + 8));
}

// Of non-negative codes, one in the low byte of each lane.
KT_INLINE F32 e4m3_value(U32 codes) { return F32(U32(normalize_e4m3(U8(codes))) << 20) * 0x1p117f; }

template <bool kBlocks>
struct Fp8Format : FormatDefaults {
  static constexpr bool kScalesSums = kBlocks;
  using Dot = FloatDot;
  static constexpr int kPairs = 2, kScaleDepth = kBlockDepth;
  // The missing 2^117 comes in two parts, so that neither activations nor sums leave the range of FP32.
  static constexpr float kInputScale = 0x1p64f, kTileFactor = 1;

  static KT_INLINE float block_scale(const uint8_t* scales) { return kBlocks ? load<float>(scales) : 1; }

  static KT_INLINE U32 pair(U32 line, int j) {
    const U32 normal = U32(normalize_e4m3(U8(line)));
    return ((j ? normal >> 4 : normal << 4) & 0x0ff00ff0) | ((j ? line : line << 8) & 0x80008000);
  }
  static KT_INLINE F32 scale(const Encoding&, const uint8_t* scales, int, int) {
    return splat(block_scale(scales) * 0x1p53f);
  }

#ifdef KT_TILES
  static KT_INLINE F32 sum_scale(const Encoding&, const uint8_t* scales, int) { return splat(block_scale(scales)); }

  // Looks up both bytes of each BF16 value from the code's magnitude.
  static KT_INLINE void decode_half(const Encoding&, const uint8_t* codes, const uint8_t*, int, int half, U32* tile) {
    codes += 4 * half * kLineBytes, tile += 8 * half;
    static constexpr auto kBytes = [] {
      struct {
        alignas(64) uint8_t low[128], high[128];
      } bytes{};
      for (int code = 0; code < 128; ++code) {
        const int exponent = code / 8, fraction = code % 8;
        const float value = exponent ? (8 + fraction) * (1 << exponent) / 1024.f : fraction / 512.f;
        const auto bits = __builtin_bit_cast(uint32_t, value);
        bytes.low[code] = bits >> 16, bytes.high[code] = bits >> 24;
      }
      return bytes;
    }();
    KT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const U32 line = load<U32>(codes + i * kLineBytes);
      const U8 low = lookup_bytes(load<U8>(kBytes.low), load<U8>(kBytes.low + 64), U8(line));
      const U32 high =
          U32(lookup_bytes(load<U8>(kBytes.high), load<U8>(kBytes.high + 64), U8(line))) ^ (line & 0x80808080);
      tile[2 * i] = select(0x00ff00ff, U32(low), high << 8);
      tile[2 * i + 1] = select(0x00ff00ff, U32(low) >> 8, high);
    }
  }
#endif
};

}  // namespace
}  // namespace kt
