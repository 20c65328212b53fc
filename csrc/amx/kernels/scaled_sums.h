// Scales for tile products. Folding a scale into BF16 weights would round them, so the sums under each scale leave the
// tiles and are scaled in FP32. Tiles take turns, and are scaled one turn late, so that nothing waits for a store.
#pragma once

#include "amx/kernels/tile_step.h"

namespace kt {
namespace {

struct PairScales {
  F32 panels[2];
};

// Short tiles leave rows unwritten, and those must add nothing.
struct alignas(64) HeldTiles {
  float rows[4][kTileRows][kPanelRows] = {};
};

// The totals of one sweep.
class ScaledSums {
 public:
  ScaledSums(HeldTiles& held, float* totals, int tile_rows) : held_(held), totals_(totals), tile_rows_(tile_rows) {}

  // Says under which scales the products from now on are summed. Each tile must then be emptied first.
  KT_INLINE void begin(const PairScales& scales) {
    of_held_ = of_tiles_, of_tiles_ = of_next_, of_next_ = scales;
    ++runs_;
  }

  template <int kTile>
  KT_INLINE void empty() const {
    if (runs_ > 2) add(kTile, of_held_);
    if (runs_ > 1) take_tile<kTile>(held_.rows[kTile][0]);
  }

  template <bool kTwoTiles>
  KT_INLINE void finish() {
    begin({});
    empty<0>(), empty<1>();
    if (kTwoTiles) empty<2>(), empty<3>();
    KT_UNROLL
    for (int tile = 0; tile < (kTwoTiles ? 4 : 2); ++tile) add(tile, of_tiles_);
  }

 private:
  static constexpr int kRowsAtOnce = 4;

  KT_INLINE void add(int tile, const PairScales& scales) const {
    float* total = totals_ + tile / 2 * tile_rows_ * kGroupRows + tile % 2 * kPanelRows;
    const float *held = held_.rows[tile][0], *end = held + tile_rows_ * kPanelRows;
    do {
      KT_UNROLL
      for (int row = 0; row < kRowsAtOnce; ++row, held += kPanelRows, total += kGroupRows)
        store(total, fma(load<F32>(held), scales.panels[tile % 2], load<F32>(total)));
    } while (held < end);
  }

  HeldTiles& held_;
  float* const totals_;
  const int tile_rows_;
  int runs_ = 0;
  PairScales of_held_{}, of_tiles_{}, of_next_{};
};

}  // namespace
}  // namespace kt
