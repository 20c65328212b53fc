#include "amx/layout.h"

#include <algorithm>
#include <string>

#include "amx/require.h"

namespace kt {

Storage storage_of(const Encoding& encoding) {
  KT_REQUIRE(encoding.int4_scale <= ScaleType::kF32, "unknown type of scale");
  switch (encoding.format) {
    case Format::kBf16:
      return {16, kBlockDepth, 0, 0, 0};
    case Format::kFp8:
    case Format::kInt8:
      return {8, kBlockDepth, 0, 0, kPanelRows};
    case Format::kFp8Block:
      return {8, kBlockDepth, 4, 1, 0};
    case Format::kMxfp4:
      return {4, 32, 1, kPanelRows, 0};
    case Format::kNvfp4:
      return {4, 16, 1, kPanelRows, 1};
    case Format::kInt4:
      const int group = encoding.int4_group;
      KT_REQUIRE(group == 32 || group == 64 || group == 128,
                 "INT4 groups must hold 32, 64 or 128 weights, not " + std::to_string(group));
      return {4, group, encoding.int4_scale == ScaleType::kF32 ? 4 : 2, kPanelRows, 0};
  }
  throw std::invalid_argument("unknown weight format");
}

MatrixLayout::MatrixLayout(const Encoding& encoding, int rows, int depth)
    : encoding(encoding), storage(storage_of(encoding)), panels(round_up(rows, kGroupRows) / kPanelRows), depth(depth) {
  KT_REQUIRE(rows > 0 && depth > 0 && depth % kStepDepth == 0,
             "a layer's widths must be positive multiples of 32, not " + std::to_string(depth));
  const size_t scale_bytes = storage.scale_bytes * storage.scale_lanes;
  panel_bytes = size_t(depth) * kPanelRows * storage.code_bits / 8;
  block_bytes = kBlockDepth * kPanelRows * storage.code_bits / 8;
  panel_scale_bytes = ceil_div(depth, storage.scale_depth) * scale_bytes;
  block_scale_bytes = kBlockDepth / storage.scale_depth * scale_bytes;
  scales_offset = panels * panel_bytes;
  factors_offset = round_up(scales_offset + panels * panel_scale_bytes, kLineBytes);
  bias_offset = round_up(factors_offset + panels * storage.factor_lanes * sizeof(float), kLineBytes);
  bytes = bias_offset + (encoding.biased ? panels * kPanelRows * sizeof(float) : 0);
}

ExpertLayout::ExpertLayout(const ExpertShape& shape, const Encoding& encoding) : shape(shape), encoding(encoding) {
  for (const int size : {shape.layers, shape.experts})
    KT_REQUIRE(size > 0 && size <= 1 << 12, "layers and experts must number 1 to 4096, not " + std::to_string(size));
  for (const int size : {shape.hidden, shape.width})
    KT_REQUIRE(
        size > 0 && size <= kMaxDepth && size % kStepDepth == 0,
        "the hidden size and the expert width must be multiples of 32 up to 131072, not " + std::to_string(size));
  const int columns = round_up(ceil_div(shape.width, kMaxSlices), kBlockDepth);
  for (int first = 0; first < shape.width; first += columns) {
    Slice& slice = slices[slice_count++];
    slice.first_column = first;
    slice.columns = std::min(columns, shape.width - first);
    slice.gate_up = MatrixLayout(encoding, 2 * slice.columns, shape.hidden);
    slice.down = MatrixLayout(encoding, shape.hidden, slice.columns);
    slice.record_bytes = slice.gate_up.bytes + slice.down.bytes;
    slice.offset = layer_bytes;
    layer_bytes += round_up(shape.experts * slice.record_bytes, kPageBytes);
  }
}

int ExpertLayout::first_slice(int pool, int pools) const {
  KT_REQUIRE(pools >= 1 && pools <= slice_count, "experts of width " + std::to_string(shape.width) +
                                                     " can be split among at most " + std::to_string(slice_count) +
                                                     " thread pools; lower --kt-threadpool-count");
  // Rounding down gives the spare slices to the last pools, where the short slice is.
  return pool * slice_count / pools;
}

}  // namespace kt
