// Block formats on tiles. A weight's value has more bits than a BF16, so it is rounded on its way into the tile.
#pragma once

#include "amx/formats/strip.h"
#include "amx/kernels/walk.h"

namespace kt {
namespace {

// Cutting an FP32 to its high half loses this share of it on average. Made up for beforehand, the cut is unbiased and
// errs by at most 0.005. A true rounding would err by 0.004, and take 40% more instructions.
constexpr float kCutLoss = 0x1p-8f * 0.7213f;

// Placed at this byte of the fraction of a power of two, a weight's byte adds itself to that power.
template <class Format>
struct Placed {
  static constexpr int kByte = Format::kLargest < 128 ? 2 : 1;
  static constexpr float kPower = kByte == 2 ? 0x1p7f : 0x1p15f;
};

// What turns a panel's placed bytes into values, for each of a block's scales.
struct TileScales {
  F32 scales[2 * kBlockSteps], offsets[2 * kBlockSteps];
};

template <class Format>
void find_tile_scales(const uint8_t* codes, const uint8_t* scales, int depth, TileScales& __restrict to) {
  const Format format(Strip{codes, scales, 0});
  KT_UNROLL
  for (int run = 0; run < kBlockDepth / Format::kScaleDepth; ++run) {
    if (run * Format::kScaleDepth == depth) break;
    to.scales[run] = format.scale(run) * (1 + kCutLoss);
    to.offsets[run] = to.scales[run] * -(Placed<Format>::kPower + Format::kZero);
    if constexpr (kHasOffsets<Format>) to.offsets[run] = fma(format.offset(run), splat(1 + kCutLoss), to.offsets[run]);
  }
}

template <class Format>
void round_into_tile(const uint8_t* codes, const uint8_t* scales, int step, const TileScales& found,
                     U32* __restrict tile) {
  Quads quads;
  Format(Strip{codes, scales, 0}).unpack(step, quads);
  const auto weight = [&](int k) KT_INLINE_LAMBDA {
    const int quad = kIsEvenOdd<Format> ? k / 8 * 2 + k % 2 : k / 4, byte = kIsEvenOdd<Format> ? k % 8 / 2 : k % 4;
    const int run = step * (kStepDepth / Format::kScaleDepth) + k / Format::kScaleDepth;
    const U32 placed = insert_byte<Placed<Format>::kByte>(U32(splat(Placed<Format>::kPower)), quads[quad], byte);
    return U32(fma(F32(placed), found.scales[run], found.offsets[run]));
  };
  KT_UNROLL
  for (int row = 0; row < kTileRows; ++row) tile[row] = join_high_words(weight(2 * row), weight(2 * row + 1));
}

}  // namespace
}  // namespace kt
