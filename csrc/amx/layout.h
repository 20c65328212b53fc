// The packed layout: the one description of sizes and offsets that the packer, the kernels and the GPU share.
//
// A matrix is cut into panels of 16 output rows. A panel is a run of 64-byte lines along the depth (the input
// dimension), and a line holds one 32-bit word of each row. docs/architecture.md has the picture.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kt {

constexpr int kLineBytes = 64;
constexpr int kPageBytes = 4096;
constexpr int kPanelRows = 16;
constexpr int kGroupPanels = 4;  // the narrowest piece of a matrix that a task takes
constexpr int kGroupRows = kGroupPanels * kPanelRows;
constexpr int kStepDepth = 32;    // one tile deep; every width is a multiple of it
constexpr int kBlockDepth = 128;  // no scale spans more, so matrices may be cut at its multiples
constexpr int kMaxDepth = 1 << 17;
constexpr int kMaxSlices = 8;
constexpr int kMaxTopK = 64;

static_assert(kPanelRows * sizeof(uint32_t) == kLineBytes);
static_assert(kGroupRows == 2 * kStepDepth, "a group of gate and up panels must cover one step of the width");

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
  return (value + T(divisor) - 1) / T(divisor);
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * T(multiple);
}

// Stored in converted files: never renumber.
enum class Format : uint32_t { kBf16, kFp8, kFp8Block, kInt8, kMxfp4, kNvfp4, kInt4 };
enum class ScaleType : uint32_t { kBf16, kF16, kF32 };
constexpr int kFormats = 7;

struct Encoding {
  Format format = Format::kBf16;
  int32_t int4_group = 32;
  ScaleType int4_scale = ScaleType::kBf16;
  uint32_t biased = false;
};

// What a format stores beside its codes. Scales vary along the depth; factors multiply a finished sum.
struct Storage {
  int code_bits;
  int scale_depth;  // weights under one scale
  int scale_bytes;  // of one scale; 0 if there are none
  int scale_lanes;  // 16: a scale per row; 1: one for the panel
  int factor_lanes;
};
Storage storage_of(const Encoding& encoding);

// Codes come first, then scales, FP32 factors and FP32 biases, each panel by panel.
struct MatrixLayout {
  MatrixLayout() = default;
  MatrixLayout(const Encoding& encoding, int rows, int depth);

  Encoding encoding;
  Storage storage{};
  int panels = 0;  // padded to whole groups
  int depth = 0;
  size_t panel_bytes = 0, panel_scale_bytes = 0, block_bytes = 0, block_scale_bytes = 0;
  size_t scales_offset = 0, factors_offset = 0, bias_offset = 0, bytes = 0;
};

// A matrix in memory, in pieces that follow each other along its rows or along its depth.
// All pieces but the last have one size.
struct Matrix {
  struct Piece {
    const uint8_t* data;
    const MatrixLayout* layout;
  };
  Piece pieces[kMaxSlices];
  bool cut_along_depth;
  int depth;
};

struct ExpertShape {
  int32_t layers, experts, hidden, width;

  bool operator==(const ExpertShape&) const = default;
};

// A run of the experts' intermediate columns. One expert's part of it is a record: gate and up panels in turn,
// then the matching columns of down. A layer's records lie slice by slice, so a NUMA node's share is contiguous.
struct Slice {
  int first_column = 0, columns = 0;
  MatrixLayout gate_up, down;
  size_t record_bytes = 0;
  size_t offset = 0;  // within the layer
};

struct ExpertLayout {
  ExpertLayout(const ExpertShape& shape, const Encoding& encoding);

  size_t record_offset(int layer, int expert, int slice) const {
    return layer * layer_bytes + slices[slice].offset + expert * slices[slice].record_bytes;
  }
  // Pool `pool` of `pools` owns the slices from first_slice(pool) up to first_slice(pool + 1).
  int first_slice(int pool, int pools) const;

  ExpertShape shape;
  Encoding encoding;
  int slice_count = 0;
  Slice slices[kMaxSlices];
  size_t layer_bytes = 0;
};

}  // namespace kt
