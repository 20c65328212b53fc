// What all products on AMX tiles share: two tiles of rows times two panels, in four tiles of sums.
#pragma once

#include "amx/kernels/dots.h"

namespace kt {
namespace {

constexpr int kBlockSteps = kBlockDepth / kStepDepth;
constexpr int kSweepRows = 2 * kTileRows, kPairRows = 2 * kPanelRows;

// As [tile of rows][step][row]. The last tile's spare rows keep whatever they held: their sums are never read.
template <class Format>
void pack_input_tiles(const Bf16* const* inputs, int row_count, int first_step, int steps, U32* tiles) {
  for (int first = 0; first < row_count; first += kTileRows) {
    const int rows = min(kTileRows, row_count - first);
    const int later_rows = min(kTileRows, row_count - first - rows);
    for (int step = first_step; step < first_step + steps; ++step, tiles += kTileRows) {
      for (int row = 0; row < rows; ++row)
        tiles[row] = load_in_pair_order<Format::kPairs>(inputs[first + row] + step * kStepDepth);
      for (int row = 0; row < later_rows; ++row) prefetch_to_l2(inputs[first + rows + row] + step * kStepDepth);
    }
  }
  publish(tiles);
}

KT_INLINE void zero_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

template <bool kTwoTiles>
KT_INLINE void load_sums(const float* sums) {
  constexpr size_t kStride = kGroupRows * sizeof(float);
  _tile_loadd(0, sums, kStride);
  _tile_loadd(1, sums + kPanelRows, kStride);
  if (!kTwoTiles) return;
  _tile_loadd(2, sums + kTileRows * kGroupRows, kStride);
  _tile_loadd(3, sums + kTileRows * kGroupRows + kPanelRows, kStride);
}

template <bool kTwoTiles, int kColumns = kGroupRows>
KT_INLINE void store_sums(float* sums) {
  constexpr size_t kStride = kColumns * sizeof(float);
  publish(sums);
  _tile_stored(0, sums, kStride);
  _tile_stored(1, sums + kPanelRows, kStride);
  if (kTwoTiles) {
    _tile_stored(2, sums + kTileRows * kColumns, kStride);
    _tile_stored(3, sums + kTileRows * kColumns + kPanelRows, kStride);
  }
  publish(sums);
}

// A streamed tile passes through L1 without pushing out what is used again.
enum class Load { kKeep, kStream };

// A macro, as a tile's number must be a literal.
#define KT_LOAD_TILE(how, tile, from)           \
  if constexpr (how == Load::kStream)           \
    _tile_stream_loadd(tile, from, kLineBytes); \
  else                                          \
    _tile_loadd(tile, from, kLineBytes)

// One step. Each panel's terms follow each other. `beside` is called with each quarter, 0 to 3, between the tile
// instructions: the core looks too short a way ahead to overlap them with other work that comes in one piece.
template <bool kTwoTiles, int kTerms, Load kInputs, Load kWeights, class Beside>
KT_INLINE void multiply_step(const uint8_t* inputs, size_t input_stride, const uint8_t* first, const uint8_t* second,
                             Beside beside) {
  KT_UNROLL
  for (int term = 0; term < kTerms; ++term) {
    const auto after = [&](int product) KT_INLINE_LAMBDA {
      const int place = 4 * term + product;
      publish(first);
      if (place % kTerms == 0) beside(place / kTerms);
      publish(first);
    };
    KT_LOAD_TILE(kWeights, 6, first + term * kTileBytes);
    if (term == 0) {
      KT_LOAD_TILE(kInputs, 4, inputs);
    }
    _tile_dpbf16ps(0, 4, 6);
    after(0);
    KT_LOAD_TILE(kWeights, 7, second + term * kTileBytes);
    if (kTwoTiles) _tile_dpbf16ps(1, 4, 7);
    after(1);
    if (kTwoTiles && term == 0) {
      KT_LOAD_TILE(kInputs, 5, inputs + input_stride);
    }
    if (kTwoTiles) _tile_dpbf16ps(2, 5, 6);
    if (!kTwoTiles) _tile_dpbf16ps(1, 4, 7);
    after(2);
    if (kTwoTiles) _tile_dpbf16ps(3, 5, 7);
    after(3);
  }
}

#undef KT_LOAD_TILE

}  // namespace
}  // namespace kt
