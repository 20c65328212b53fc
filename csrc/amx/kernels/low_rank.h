// An adapter's two products, on the BF16 kernels. Shrinking applies A to whole rows, before their product with the
// base weights ends. Expanding applies B to one group, as that group is finished.
#pragma once

#include "amx/formats/bf16.h"
#include "amx/kernels/vector_block.h"
#ifdef KT_TILES
#include "amx/kernels/tile_step.h"
#endif

namespace kt {
namespace {

constexpr int kPanelBatch = 8 / kPanelStrips;  // rows that give one panel eight independent sums
constexpr int kDeltaRows = 32;                 // expanded at a time

// Up to kPanelBatch rows, and up to a block of their depth.
class BlockInputs {
 public:
  template <class RowAt>
  KT_INLINE BlockInputs(int rows, int depth, RowAt row_at) : rows_(rows), depth_(depth) {
    for (int row = 0; row < rows; ++row) FloatDot::prepare<Bf16Format>(row_at(row), depth, words_[row]);
  }

  // Adds their product with these lines of a panel to 16 columns of the sums.
  KT_INLINE void multiply(const uint8_t* lines, int prefetch_bytes, float* sums) const {
    F32 ones[kPanelStrips];
    for (F32& one : ones) one = splat(1);
    const StoredWeights<Bf16Format, kPanelStrips> weights{lines, 0, {lines + prefetch_bytes, 0}};
    multiply_rows<FloatDot, kBlockDepth, kPanelBatch>(rows_, weights, {depth_ / 2, ones, words_[0], nullptr, sums});
  }

 private:
  const int rows_, depth_;
  alignas(64) uint32_t words_[kPanelBatch][kBlockPairs * FloatDot::kOperands];
};

void shrink_on_vectors(const Shrink& shrink, const Tuning& tuning, float* sums) {
  memset(sums, 0, shrink.row_count * kGroupRows * sizeof(float));
  for (int first = 0; first < shrink.row_count; first += kPanelBatch)
    for (int k = 0; k < shrink.depth; k += kBlockDepth) {
      const BlockInputs inputs(min(kPanelBatch, shrink.row_count - first), min(kBlockDepth, shrink.depth - k),
                               [&](int row) { return shrink.rows[first + row] + k; });
      for (int i = 0; i < shrink.panel_count; ++i)
        inputs.multiply(shrink.panels[i].lines + k / 2 * kLineBytes, tuning.adapter_prefetch,
                        sums + first * kGroupRows + i * kPanelRows);
    }
}

KT_INLINE void expand_on_vectors(const uint8_t* panels, const LowRank& low, int first_row, int rows, float* sums) {
  for (int first = 0; first < rows; first += kPanelBatch)
    for (int k = 0; k < low.rank; k += kBlockDepth) {
      const BlockInputs inputs(min(kPanelBatch, rows - first), min(kBlockDepth, low.rank - k),
                               [&](int row) { return low.at(first_row + first + row, k); });
      for (int i = 0; i < 2; ++i)
        inputs.multiply(panels + (i * low.rank + k) / 2 * kLineBytes, 0, sums + first * kGroupRows + i * kPanelRows);
    }
}

#ifdef KT_TILES
// A step of a BF16 panel is a tile as it stands, so these products need no decoding.
struct PanelSweep {
  const uint8_t* inputs;
  const uint8_t *first, *second;
  int steps;
  float* sums;
  bool from_zero;

  template <bool kTwoTiles>
  void run() const {
    from_zero ? zero_sums() : load_sums<kTwoTiles>(sums);
    for (size_t at = 0, end = size_t(steps) * kTileBytes; at < end; at += kTileBytes)
      multiply_step<kTwoTiles, Load::kKeep, Load::kKeep>(
          inputs + at, end, first + at, second + at, [](int) {}, [](int) {});
    store_sums<kTwoTiles>(sums);
  }
  void run(int rows) const { rows > kTileRows ? run<true>() : run<false>(); }
};

void shrink_on_tiles(const Shrink& shrink, Workspace& workspace) {
  const TileScope tiles;
  workspace.rounded_key = 0;
  const int all_steps = shrink.depth / kStepDepth;
  const int span_steps = sizeof workspace.inputs / (ceil_div(shrink.row_count, kTileRows) * kTileBytes);
  for (int span = 0; span < all_steps; span += span_steps) {
    const int steps = min(span_steps, all_steps - span);
    pack_input_tiles<Bf16Format>(shrink.rows, shrink.row_count, span, steps, reinterpret_cast<U32*>(workspace.inputs));
    const auto lines = [&](int panel) { return shrink.panels[panel].lines + size_t(span) * kTileBytes; };
    for (int first = 0; first < shrink.row_count; first += kSweepRows)
      PanelSweep{workspace.inputs + size_t(first / kTileRows) * steps * kTileBytes,
                 lines(0),
                 lines(shrink.panel_count - 1),
                 steps,
                 workspace.sums + first * kGroupRows,
                 span == 0}
          .run(shrink.row_count - first);
  }
}

KT_INLINE void expand_on_tiles(const uint8_t* panels, const LowRank& low, int first_row, int rows, float* sums) {
  static_assert(kDeltaRows == kSweepRows && kTileRows == LowRank::kTileRows);
  const auto* inputs = reinterpret_cast<const uint8_t*>(low.at(first_row, 0));
  publish(inputs);
  PanelSweep{inputs, panels, panels + low.rank / 2 * kLineBytes, low.steps(), sums, true}.run(rows);
}
#endif

void shrink(const Shrink& shrink, const Tuning& tuning, uint8_t* memory) {
  auto& workspace = *reinterpret_cast<Workspace*>(memory);
  for (int i = 0; i < shrink.panel_count; ++i) prefetch(shrink.panels[i].scale);
#ifdef KT_TILES
  if (shrink.panels[0].out.on_tiles)
    shrink_on_tiles(shrink, workspace);
  else
#endif
    shrink_on_vectors(shrink, tuning, workspace.sums);

  for (int i = 0; i < shrink.panel_count; ++i) {
    const auto& [lines, scale, out, column] = shrink.panels[i];
    const F32 factor = splat(*scale);
    const bool ends_within_a_step = column + kPanelRows == out.rank && out.rank % kStepDepth;
    for (int row = 0; row < shrink.row_count; ++row) {
      const float* sums = workspace.sums + row * kGroupRows + i * kPanelRows;
      Bf16* to = out.at(row, column);
      for (int lane = 0; lane < kPanelRows; lane += kLanes) store_bf16(to + lane, load<F32>(sums + lane) * factor);
      if (ends_within_a_step) memset(to + kPanelRows, 0, kPanelRows * sizeof(Bf16));
    }
  }
}

// Writes [rows][kGroupRows], for up to kDeltaRows of the delta's rows. On tiles, the caller has configured them.
void expand(const Delta& delta, int group, int first_row, int rows, float* sums) {
  memset(sums, 0, rows * kGroupRows * sizeof(float));
  for (const auto& [panels, group_bytes, low] : delta.halves) {
#ifdef KT_TILES
    if (low.rank && low.on_tiles)
      expand_on_tiles(panels + group * group_bytes, low, first_row, rows, sums);
    else
#endif
      expand_on_vectors(panels + group * group_bytes, low, first_row, rows, sums);
    sums += 2 * kPanelRows;
  }
}

// One of `shares` parts of what `expand` will read for this group.
KT_INLINE void prefetch_deltas(const Product& product, int group, int share, int shares) {
  for (const Delta& delta : product.deltas)
    for (const auto& [panels, group_bytes, low] : delta.halves) {
      const int lines = low.rank;  // two panels, with a line for every two of the rank
      for (int line = share; line < lines; line += shares)
        prefetch_to_l2(panels + group * group_bytes + line * kLineBytes);
    }
}

}  // namespace
}  // namespace kt
