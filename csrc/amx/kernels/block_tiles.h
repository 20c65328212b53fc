// Block formats on tiles. A weight's value has more bits than a BF16, so it is rounded on its way into the tile.
#pragma once

#include "amx/formats/strip.h"

namespace kt {
namespace {

// Cutting an FP32 to its high half loses this share of it on average. Made up for beforehand, the cut is unbiased and
// errs by at most 0.005. A true rounding would err by 0.004, and take 40% more instructions.
constexpr float kCutLoss = 0x1p-8f * 0.7213f;

// Writes the rows of a tile that hold half a step. `codes` are the step's, and `scales` the block's.
template <class Format, int kHalf>
void round_into_tile(const uint8_t* codes, const uint8_t* scales, int step, U32* tile) {
  // Placed in the fraction of a power of two, a byte adds itself to that.
  constexpr int kPlace = Format::kLargest < 128 ? 2 : 1;
  constexpr float kPower = kPlace == 2 ? 0x1p7f : 0x1p15f;
  const Format format(Strip{codes - step * Format::kCodeBits * kLineBytes, scales, 0});
  const int run = Format::kScaleDepth == kStepDepth ? step : 2 * step + kHalf;
  const F32 scale = format.scale(run) * (1 + kCutLoss);
  F32 offset = scale * -(kPower + Format::kZero);
  if constexpr (kHasOffsets<Format>) offset = fma(format.offset(run), splat(1 + kCutLoss), offset);
  Quads quads;
  format.unpack(step, quads);
  const auto weight = [&](int k) KT_INLINE_LAMBDA {
    const int quad = kIsEvenOdd<Format> ? k / 8 * 2 + k % 2 : k / 4, byte = kIsEvenOdd<Format> ? k % 8 / 2 : k % 4;
    return U32(fma(F32(insert_byte<kPlace>(U32(splat(kPower)), quads[quad], byte)), scale, offset));
  };
  KT_UNROLL
  for (int row = 8 * kHalf; row < 8 * kHalf + 8; ++row)
    tile[row] = join_high_words(weight(2 * row), weight(2 * row + 1));
}

}  // namespace
}  // namespace kt
