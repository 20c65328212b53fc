// Gate and up of different encodings are two plain products. This joins their results.
#pragma once

#include <optional>

#include "amx/kernels/finish.h"

namespace kt {
namespace {

// `deltas` begin at row `first`.
void activate_rows(const Product& product, const GateUpSums& sums, int group, int first, int end, const float* deltas) {
  constexpr int kColumns = kGroupRows / 2;
  for (int row = first; row < end; ++row)
    for (int lane = 0; lane < kColumns; lane += kLanes) {
      const size_t column = group * kColumns + lane, at = row * sums.stride + column;
      F32 gate = load<F32>(sums.gate + at), up = load<F32>(sums.up + at);
      if (deltas) {
        const float* delta = deltas + (row - first) * kGroupRows + lane;
        gate += load<F32>(delta), up += load<F32>(delta + kColumns);
      }
      store_bf16(static_cast<Bf16*>(product.out) + row * product.out_stride + column,
                 activate(*product.activation, gate, up));
    }
}

void activate_sums(const Product& product, const GateUpSums& sums) {
#ifdef KT_TILES
  std::optional<TileScope> tiles;
  if (product.on_tiles && !product.deltas.empty()) tiles.emplace();
#endif
  for (int group = product.first_group; group < product.end_group; ++group)
    for_runs_of_rows(product, group, [&](int first, int end, const float* deltas) {
      activate_rows(product, sums, group, first, end, deltas);
    });
}

}  // namespace
}  // namespace kt
