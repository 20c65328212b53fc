// Picks a product's format and unit, and cuts it into passes that fit the cache.
#pragma once

#include "amx/formats/bf16.h"
#include "amx/formats/four_bit.h"
#include "amx/formats/fp8.h"
#include "amx/formats/int8.h"
#include "amx/kernels/byte_product.h"
#include "amx/kernels/lone_row.h"
#include "amx/kernels/vector_product.h"
#ifdef KT_TILES
#include "amx/kernels/tile_product.h"
#endif

namespace kt {
namespace {

// `run` takes each pass. It packs a block of each row into `block_bytes`.
void multiply_in_passes(void (*run)(const Pass&, const Tuning&, Workspace&), int block_bytes, const Product& product,
                        const Tuning& tuning, Workspace& workspace) {
  int rows = product.row_count, most_blocks = INT32_MAX;
  int span_kib = tuning.vector_span_kib, sums_kib = tuning.vector_sums_kib;
#ifdef KT_TILES
  if (product.on_tiles) {
    rows = round_up(rows, kTileRows), most_blocks = most_span_blocks(rows);
    span_kib = tuning.tile_span_kib, sums_kib = tuning.tile_sums_kib;
  }
#endif
  const int blocks = ceil_div(product.matrix.depth, kBlockDepth);
  const int input_room = min<int>(span_kib << 10, sizeof workspace.inputs);
  const int spans = ceil_div(blocks, max(1, min(most_blocks, input_room / (rows * block_bytes))));

  const int groups = product.end_group - product.first_group;
  const int sums_room = min<int>(sums_kib << 10, sizeof workspace.sums);
  const int passes = spans == 1 ? 1 : ceil_div(groups, max(1, sums_room / int(rows * kGroupRows * sizeof(float))));
  for (int i = 0; i < passes; ++i) {
    const int first = product.first_group + groups * i / passes, end = product.first_group + groups * (i + 1) / passes;
    run({product, first, end, blocks, ceil_div(blocks, spans), rows}, tuning, workspace);
  }
}

template <class Format>
void multiply_as(const Product& product, const Tuning& tuning, Workspace& workspace) {
  constexpr int kBytes = kBlockDepth * sizeof(Bf16);
  workspace.rounded_key = 0;
#ifdef KT_TILES
  if (product.on_tiles) return multiply_in_passes(multiply_on_tiles<Format>, kBytes, product, tuning, workspace);
#endif
  if constexpr (requires { Format::kZeroPoint; })
    if (product.row_count == 1) return multiply_lone_row<Format>(product, tuning, workspace);
  multiply_in_passes(multiply_on_vectors<Format>, kBytes * Format::Dot::kOperands, product, tuning, workspace);
}

void multiply_blocks(const Product& product, const Tuning& tuning, Workspace& workspace) {
#ifdef KT_TILES
  if (product.on_tiles) {
    workspace.rounded_key = 0;
    return multiply_in_passes(multiply_on_tiles<AnyBlockFormat>, kBlockDepth * sizeof(Bf16), product, tuning,
                              workspace);
  }
#endif
  multiply_in_passes(multiply_on_bytes, kBlockSteps * sizeof(ByteStep), product, tuning, workspace);
}

// Fetches weights for as long as the rows are not ready.
void await_rows(const Product& product, const Tuning& tuning) {
  const int blocks = ceil_div(product.matrix.depth, kBlockDepth);
  const Pass pass{product, product.first_group, product.end_group, blocks, blocks, 0};
  size_t room = size_t(tuning.waiting_prefetch_kib) << 10;
  const size_t block_bytes = kGroupPanels * product.matrix.pieces[0].layout->block_bytes;
  for (Walk<kGroupPanels> walk(pass); !walk.done && room >= block_bytes; room -= block_bytes) {
    walk.lead_by(1);
    if (!product.rows_left->load(std::memory_order_relaxed)) break;
  }
  await_zero(*product.rows_left);
}

void multiply(const Product& product, const Tuning& tuning, uint8_t* workspace) {
  // In the order of enum Format.
  static constexpr decltype(&multiply_as<Bf16Format>) kByFormat[int(Format::kQ8_0)] = {
      multiply_as<Bf16Format>,  multiply_as<Fp8Format<false>>, multiply_as<Fp8Format<true>>, multiply_as<Int8Format>,
      multiply_as<Mxfp4Format>, multiply_as<Nvfp4Format>,      multiply_as<Int4Format>,      multiply_as<Uint4Format>};
  const Format format = product.matrix.pieces[0].layout->encoding.format;
  if (product.rows_left) await_rows(product, tuning);
  const auto multiply_in_format = is_block_format(format) ? multiply_blocks : kByFormat[int(format)];
  multiply_in_format(product, tuning, *reinterpret_cast<Workspace*>(workspace));
  if (product.past_cache) finish_stores();
}

}  // namespace
}  // namespace kt
