// Signed bytes, with a factor for each row.
#pragma once

#include "amx/formats/bf16.h"

namespace kt {
namespace {

struct Int8Format : FormatDefaults {
  using Dot = IntDot;
  static constexpr int kPairs = 2, kScaleDepth = kBlockDepth;
  static constexpr float kInputScale = 1, kTileFactor = 0x1p-24f;

  static KT_INLINE U32 pair(U32 line, int j) { return U32(I16(j ? line : line << 8) >> 8); }
  static KT_INLINE F32 scale(const Encoding&, const uint8_t*, int, int) { return splat(1); }

#ifdef KT_TILES
  // Converts each byte from the top of its lane. Eight bits fit BF16 exactly.
  static KT_INLINE void decode_half(const Encoding&, const uint8_t* codes, const uint8_t*, int, int half, U32* tile) {
    codes += 4 * half * kLineBytes, tile += 8 * half;
    KT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const U8 line = load<U8>(codes + i * kLineBytes);
      const auto weight = [&](int k) {
        const U8 to_top = generate<U8>([&](int byte) { return byte % 4 == 3 ? byte % 16 - 3 + k : 0x80; });
        return U32(to_float(I32(k == 0   ? U32(line) << 24
                                : k == 3 ? U32(line) & 0xff000000
                                         : U32(shuffle_bytes(line, to_top)))));
      };
      tile[2 * i] = join_high_words(weight(0), weight(2));
      tile[2 * i + 1] = join_high_words(weight(1), weight(3));
    }
  }
#endif
};

}  // namespace
}  // namespace kt
