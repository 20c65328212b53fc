// What all products on AMX tiles share: two tiles of rows times two panels, in four tiles of sums.
#pragma once

#include "amx/kernels/dots.h"
#include "amx/kernels/walk.h"

namespace kt {
namespace {

constexpr int kSweepRows = 2 * kTileRows, kPairRows = 2 * kPanelRows;

// As [tile of rows][step][kTileRows], with `tile_rows` in use.
// The last tile's spare rows keep whatever they held: their sums are never read.
template <class Format>
void pack_input_tiles(const Bf16* const* inputs, int row_count, int first_step, int steps, U32* tiles,
                      int tile_rows = kTileRows) {
  for (int first = 0; first < row_count; first += tile_rows) {
    const int rows = min(tile_rows, row_count - first);
    const int later_rows = min(tile_rows, row_count - first - rows);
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
KT_INLINE void load_sums(const float* sums, int tile_rows = kTileRows) {
  constexpr size_t kStride = kGroupRows * sizeof(float);
  _tile_loadd(0, sums, kStride);
  _tile_loadd(1, sums + kPanelRows, kStride);
  if (!kTwoTiles) return;
  _tile_loadd(2, sums + tile_rows * kGroupRows, kStride);
  _tile_loadd(3, sums + tile_rows * kGroupRows + kPanelRows, kStride);
}

template <bool kTwoTiles>
KT_INLINE void store_sums(float* sums, int tile_rows = kTileRows) {
  constexpr size_t kStride = kGroupRows * sizeof(float);
  publish(sums);
  _tile_stored(0, sums, kStride);
  _tile_stored(1, sums + kPanelRows, kStride);
  if (kTwoTiles) {
    _tile_stored(2, sums + tile_rows * kGroupRows, kStride);
    _tile_stored(3, sums + tile_rows * kGroupRows + kPanelRows, kStride);
  }
  publish(sums);
}

// Stores one tile of sums, line after line, and zeroes it. A tile's number must be a literal.
template <int kTile>
KT_INLINE void take_tile(float* to) {
  publish(to);
  if (kTile == 0) _tile_stored(0, to, kLineBytes);
  if (kTile == 1) _tile_stored(1, to, kLineBytes);
  if (kTile == 2) _tile_stored(2, to, kLineBytes);
  if (kTile == 3) _tile_stored(3, to, kLineBytes);
  if (kTile == 0) _tile_zero(0);
  if (kTile == 1) _tile_zero(1);
  if (kTile == 2) _tile_zero(2);
  if (kTile == 3) _tile_zero(3);
  publish(to);
}

// A streamed tile passes through L1 without pushing out what is used again.
enum class Load { kKeep, kStream };

// A macro, as a tile's number must be a literal.
#define KT_LOAD_TILE(how, tile, from)           \
  if constexpr (how == Load::kStream)           \
    _tile_stream_loadd(tile, from, kLineBytes); \
  else                                          \
    _tile_loadd(tile, from, kLineBytes)

// One step. `before` is called with the number of each tile of sums, as a constant, before its product. `beside` is
// called with each quarter, 0 to 3, between the tile instructions: the core looks too short a way ahead to overlap them
// with other work that comes in one piece.
template <bool kTwoTiles, Load kInputs, Load kWeights, class Before, class Beside>
KT_INLINE void multiply_step(const uint8_t* inputs, size_t input_stride, const uint8_t* first, const uint8_t* second,
                             Before before, Beside beside) {
  const auto after = [&](int quarter) KT_INLINE_LAMBDA {
    publish(first);
    beside(quarter);
    publish(first);
  };
  KT_LOAD_TILE(kWeights, 6, first);
  KT_LOAD_TILE(kInputs, 4, inputs);
  before(std::integral_constant<int, 0>());
  _tile_dpbf16ps(0, 4, 6);
  after(0);
  KT_LOAD_TILE(kWeights, 7, second);
  if (!kTwoTiles) after(1);
  before(std::integral_constant<int, 1>());
  _tile_dpbf16ps(1, 4, 7);
  if (kTwoTiles) {
    after(1);
    KT_LOAD_TILE(kInputs, 5, inputs + input_stride);
    before(std::integral_constant<int, 2>());
    _tile_dpbf16ps(2, 5, 6);
  }
  after(2);
  if (kTwoTiles) {
    before(std::integral_constant<int, 3>());
    _tile_dpbf16ps(3, 5, 7);
  }
  after(3);
}

#undef KT_LOAD_TILE

}  // namespace
}  // namespace kt
