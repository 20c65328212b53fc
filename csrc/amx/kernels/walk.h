// The order in which a product visits its weights: span by span along the depth, so that the packed activations
// fit in L2; within a span, a few panels at a time; within those, block by block.
#pragma once

#include "amx/isa/vector.h"

namespace kt {
namespace {

constexpr int kBlockSteps = kBlockDepth / kStepDepth;

// Weights are fetched into L1, but into L2 on AMD's cores with AVX-512. At one row, that gains up to 45% on Zen 4, and
// would lose up to 7% on Sapphire Rapids.
#ifdef KT_BF16_DOT
constexpr bool kWeightsToL2 = true;
#else
constexpr bool kWeightsToL2 = false;
#endif

// A block of a lone row, for lone_row.h.
struct alignas(64) PlaneBlock {
  static constexpr int kLines = kBlockDepth / 8;
  uint32_t lines[kLines][2][2];    // the low and the high bytes, of the inputs that meet a line's even and odd nibbles
  uint32_t starts[kLines / 2][2];  // for each scale and plane, the sum that cancels the weights' zero point
  float scale;
};

struct Workspace {
  alignas(64) uint8_t inputs[kScratchBytes];
  alignas(64) uint8_t decoded[320 << 10];
  float row_scales[sizeof inputs / (kBlockDepth * sizeof(Bf16))];
  uint64_t rounded_key;  // of the rows that `inputs` holds as bytes, or 0
  uint64_t planes_key;   // of the row that `planes` holds
  PlaneBlock planes[kMaxDepth / kBlockDepth];
  alignas(64) float sums[(5120 << 10) / sizeof(float)];  // [group][row][kGroupRows]
};
static_assert(sizeof(Workspace) <= kWorkspaceBytes);

// The part of a product whose partial sums fit in the workspace.
struct Pass {
  const Product& product;
  int first_group, end_group;
  int blocks, span_blocks;
  int padded_rows;

  int block_depth(int block) const { return min(kBlockDepth, product.matrix.depth - block * kBlockDepth); }
  float* sums(Workspace& workspace, int group) const {
    return workspace.sums + (span_blocks < blocks ? group - first_group : 0) * padded_rows * kGroupRows;
  }
};

struct Located {
  const Matrix::Piece& piece;
  int panel, block;  // within the piece
};

KT_INLINE Located locate(const Matrix& matrix, unsigned panel, unsigned block) {
  const MatrixLayout& first = *matrix.pieces[0].layout;
  const unsigned panels = first.panels, blocks = ceil_div(first.depth, kBlockDepth);
  if (matrix.cut_along_depth) return {matrix.pieces[block / blocks], int(panel), int(block % blocks)};
  return {matrix.pieces[panel / panels], int(panel % panels), int(block)};
}

// Stands on one block of `kPanels` neighbouring panels. At the end it stays on the last one.
template <int kPanels>
class Walk {
 public:
  explicit Walk(const Pass& pass) : pass_(pass), panel_(pass.first_group * kGroupPanels) { find(); }

  KT_INLINE void next() {
    if (--run_ <= 0) return leave_run();
    ++block_;
    codes += block_bytes, scales += scale_bytes_;
    depth = pass_.block_depth(block_);
  }

  KT_INLINE void prefetch_scales(bool to_l2 = kWeightsToL2) const {
    for (int panel = 0; panel < kPanels; ++panel)
      for (size_t byte = 0; byte < scale_bytes_; byte += kLineBytes)
        prefetch(scales + panel * scale_stride + byte, to_l2);
  }

  // Fetches the next blocks into L2, and moves past them.
  KT_INLINE void lead_by(int panel_bytes) {
    for (int lead = 0; lead < panel_bytes && !done; lead += block_bytes, next()) {
      prefetch_scales();
      for (size_t byte = 0; byte < block_bytes; byte += kLineBytes)
        for (int panel = 0; panel < kPanels; ++panel) prefetch_to_l2(codes + panel * stride + byte);
    }
  }

  const uint8_t *codes, *scales;
  size_t stride, scale_stride;  // from one panel to the next
  size_t block_bytes;           // of one panel's codes
  int depth;
  bool done = false;

 private:
  __attribute__((noinline)) void leave_run() {
    if (done) return;
    if (++block_ < span_end()) return find();
    if ((panel_ += kPanels) == pass_.end_group * kGroupPanels) {
      panel_ = pass_.first_group * kGroupPanels;
      span_ += pass_.span_blocks;
    }
    block_ = span_;
    done = span_ >= pass_.blocks;
    if (!done) find();
  }

  int span_end() const { return min(span_ + pass_.span_blocks, pass_.blocks); }

  KT_INLINE void find() {
    const auto [piece, panel, block] = locate(pass_.product.matrix, panel_, block_);
    const MatrixLayout& layout = *piece.layout;
    stride = layout.codes_stride, scale_stride = layout.scales_stride, scale_bytes_ = layout.block_scale_bytes;
    codes = piece.data + layout.codes_offset + panel * stride + block * layout.block_bytes;
    scales = piece.data + layout.scales_offset + panel * scale_stride + block * scale_bytes_;
    depth = pass_.block_depth(block_);
    block_bytes = layout.block_bytes;
    run_ = min(span_end() - block_, ceil_div(layout.depth, kBlockDepth) - block);
  }

  const Pass& pass_;
  int panel_, block_ = 0, span_ = 0;
  int run_;  // how many blocks follow each other in memory, from this one on
  size_t scale_bytes_;
};

}  // namespace
}  // namespace kt
