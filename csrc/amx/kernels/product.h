// Picks a product's format and unit, and cuts it into passes that fit the cache.
#pragma once

#include "amx/formats/bf16.h"
#include "amx/formats/four_bit.h"
#include "amx/formats/fp8.h"
#include "amx/formats/int8.h"
#include "amx/kernels/lone_row.h"
#include "amx/kernels/vector_product.h"
#ifdef KT_TILES
#include "amx/kernels/tile_product.h"
#endif

namespace kt {
namespace {

template <class Format>
void multiply_in_passes(const Product& product, const Tuning& tuning, Workspace& workspace) {
  auto* run = multiply_on_vectors<Format>;
  int rows = product.row_count, input_bytes = sizeof(Bf16) * Format::Dot::kOperands, most_blocks = INT32_MAX;
  int span_kib = tuning.vector_span_kib, sums_kib = tuning.vector_sums_kib;
#ifdef KT_TILES
  if (product.on_tiles) {
    run = multiply_on_tiles<Format>, rows = round_up(rows, kTileRows), input_bytes = sizeof(Bf16);
    most_blocks = most_span_blocks(rows), span_kib = tuning.tile_span_kib, sums_kib = tuning.tile_sums_kib;
  }
#endif
  const int blocks = ceil_div(product.matrix.depth, kBlockDepth);
  const int input_room = min<int>(span_kib << 10, sizeof workspace.inputs);
  const int spans = ceil_div(blocks, max(1, min(most_blocks, input_room / (rows * kBlockDepth * input_bytes))));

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
  if constexpr (requires { Format::kZeroPoint; })
    if (product.row_count == 1 && !product.on_tiles) return multiply_lone_row<Format>(product, tuning, workspace);
  multiply_in_passes<Format>(product, tuning, workspace);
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
  static constexpr decltype(&multiply_as<Bf16Format>) kByFormat[kFormats] = {
      multiply_as<Bf16Format>,  multiply_as<Fp8Format<false>>, multiply_as<Fp8Format<true>>, multiply_as<Int8Format>,
      multiply_as<Mxfp4Format>, multiply_as<Nvfp4Format>,      multiply_as<Int4Format>};
  const Format format = product.matrix.pieces[0].layout->encoding.format;
  if (!kByFormat[int(format)]) __builtin_trap();
  if (product.rows_left) await_rows(product, tuning);
  kByFormat[int(format)](product, tuning, *reinterpret_cast<Workspace*>(workspace));
  if (product.past_cache) finish_stores();
}

}  // namespace
}  // namespace kt
