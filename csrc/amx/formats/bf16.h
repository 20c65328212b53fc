// A format says how a line decodes. For vectors:
//   Dot, kPairs, pair(line, j)   the arithmetic, and the j-th of a line's kPairs vectors of weight pairs
//   kInputScale                  a power of two on the activations that undoes one left in the weights
//   kScaleDepth, scale(...)      one strip's scales for the `group`-th run of that many weights in a block
// For tiles:
//   decode_half(...)             half the rows of a BF16 tile that holds one step of one panel exactly
//   kScalesSums, sum_scale(...)  whether scales are left for the sums, and a panel's for a step of a block
//   kTileFactor                  a power of two that is left for the finished sums
#pragma once

#include "amx/kernels/dots.h"

namespace kt {
namespace {

struct FormatDefaults {
  static constexpr bool kScalesSums = false, kHasZeros = false;
};

struct Bf16Format : FormatDefaults {
  using Dot = FloatDot;
  static constexpr int kPairs = 1, kScaleDepth = kBlockDepth;
  static constexpr float kInputScale = 1, kTileFactor = 1;

  static KT_INLINE U32 pair(U32 line, int) { return line; }
  static KT_INLINE F32 scale(const Encoding&, const uint8_t*, int, int) { return splat(1); }

#ifdef KT_TILES
  static KT_INLINE void decode_half(const Encoding&, const uint8_t* codes, const uint8_t*, int, int half, U32* tile) {
    KT_UNROLL
    for (int i = 0; i < 8; ++i) tile[8 * half + i] = load<U32>(codes + (8 * half + i) * kLineBytes);
  }
#endif
};

}  // namespace
}  // namespace kt
