// All that is compiled for each block format. The loops around these functions are shared, on vectors and on tiles.
#pragma once

#include "amx/formats/grids.h"
#include "amx/formats/k_quants.h"
#include "amx/kernels/byte_block.h"
#ifdef KT_TILES
#include "amx/kernels/block_tiles.h"
#endif

namespace kt {
namespace {

struct BlockKernels {
  ByteRowForm row_form;
  void (*lone_row)(const ByteBlock&);
  void (*rows)(const ByteBlock&);
#ifdef KT_TILES
  void (*tile_scales)(const uint8_t* codes, const uint8_t* scales, int depth, TileScales& to);
  void (*tile)(const uint8_t* codes, const uint8_t* scales, int step, const TileScales& found, U32* tile);
#endif
};

template <class Format>
constexpr BlockKernels kernels_of() {
  BlockKernels kernels{};
  kernels.row_form = ByteDot<Format>::kForm;
  kernels.lone_row = multiply_lone_byte_row<Format>, kernels.rows = multiply_byte_rows<Format>;
#ifdef KT_TILES
  kernels.tile_scales = find_tile_scales<Format>, kernels.tile = round_into_tile<Format>;
#endif
  return kernels;
}

// Other formats' entries are empty.
constexpr auto kBlockKernels = [] {
  struct {
    BlockKernels all[kFormats];
    constexpr BlockKernels& operator[](Format format) { return all[int(format)]; }
    constexpr const BlockKernels& operator[](Format format) const { return all[int(format)]; }
  } table{};
  table[Format::kQ8_0] = kernels_of<Q80Format>();
  table[Format::kQ4_0] = kernels_of<Q40Format>();
  table[Format::kQ4_1] = kernels_of<Q41Format>();
  table[Format::kQ5_0] = kernels_of<Q50Format>();
  table[Format::kQ5_1] = kernels_of<Q51Format>();
  table[Format::kQ2_0] = kernels_of<Q20Format>();
  table[Format::kIq4Nl] = kernels_of<Iq4NlFormat>();
  table[Format::kIq4Xs] = kernels_of<Iq4XsFormat>();
  table[Format::kQ2K] = kernels_of<Q2KFormat>();
  table[Format::kQ3K] = kernels_of<Q3KFormat>();
  table[Format::kQ4K] = kernels_of<Q4KFormat>();
  table[Format::kQ5K] = kernels_of<Q5KFormat>();
  table[Format::kQ6K] = kernels_of<Q6KFormat>();
  table[Format::kIq3S] = kernels_of<Iq3SFormat>();
  table[Format::kIq3Xxs] = kernels_of<Iq3XxsFormat>();
  table[Format::kIq2S] = kernels_of<Iq2SFormat>();
  table[Format::kIq2Xs] = kernels_of<Iq2XsFormat>();
  table[Format::kIq2Xxs] = kernels_of<Iq2XxsFormat>();
  return table;
}();

// To the tile kernels, all block formats are this one.
struct AnyBlockFormat {
  static constexpr bool kScalesSums = false;
  static constexpr int kPairs = 1;
  static constexpr float kTileFactor = 1;
};

}  // namespace
}  // namespace kt
