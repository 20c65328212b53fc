// Block scales for tile products. Folding a scale into BF16 weights would round them, so each block's sums leave the
// tiles and are scaled in FP32. That happens one block late, a few rows at a time, beside the next products.
#pragma once

#include "amx/kernels/tile_step.h"

namespace kt {
namespace {

using BlockScales = float[2];  // of a pair's panels

class BlockSums {
 public:
  static constexpr int kRowsAtOnce = 4;

  // Short tiles leave rows unwritten, and stray denormals there would be slow.
  explicit BlockSums(float* room) : room_(room) { memset(room, 0, kTileRows * kPairRows * sizeof(float)); }

  // Takes the tiles' sums. They will be scaled, panel by panel, and added to `totals` or put there.
  template <bool kTwoTiles>
  KT_INLINE void hold(const BlockScales& scales, float* totals, int rows, bool accumulate) {
    add_rest();
    store_sums<kTwoTiles, kPairRows>(room_);
    held_ = room_, end_ = room_ + round_up(rows, kRowsAtOnce) * kPairRows;
    totals_ = totals, accumulate_ = accumulate;
    scales_[0] = splat(scales[0]), scales_[1] = splat(scales[1]);
  }

  KT_INLINE void add_some() {
    if (held_ == end_) return;
    const auto add = [&](bool accumulate) KT_INLINE_LAMBDA {
      KT_UNROLL
      for (int i = 0; i < 2 * kRowsAtOnce; ++i) {
        float* total = totals_ + i / 2 * kGroupRows + i % 2 * kPanelRows;
        store(total, fma(load<F32>(held_ + i * kPanelRows), scales_[i % 2], accumulate ? load<F32>(total) : F32{}));
      }
    };
    accumulate_ ? add(true) : add(false);
    held_ += kRowsAtOnce * kPairRows, totals_ += kRowsAtOnce * kGroupRows;
  }

  KT_INLINE void add_rest() {
    while (held_ != end_) add_some();
  }

 private:
  F32 scales_[2] = {};
  float *room_, *totals_ = nullptr;
  const float *held_ = nullptr, *end_ = nullptr;
  bool accumulate_ = false;
};

}  // namespace
}  // namespace kt
