// Products on vector registers. Lanes are outputs and activations are broadcast. A few rows decode weights straight
// into registers; more rows decode each block once, into L1, and run over that.
#pragma once

#include "amx/formats/int8.h"
#include "amx/kernels/finish.h"
#include "amx/kernels/vector_block.h"

namespace kt {
namespace {

// On Zen 3 with AVX2, decoding into L1 costs as much as one or two more rows do.
constexpr int kDirectRows = kLanes == 8 ? kBlockRows : 4;
// These formats are so cheap to decode that two direct sweeps are quicker still.
template <class Format>
constexpr bool kDecodesTwice =
    kLanes == 8 && (std::is_same_v<Format, Bf16Format> || std::is_same_v<Format, Int8Format>);

template <class Format>
KT_INLINE void multiply_decoded(int rows, const StoredWeights<Format>& stored, BlockOperands block, U32* decoded) {
  using Dot = Format::Dot;
  U32* next = decoded;
  for (int line = 0; line < block.pairs / Format::kPairs; ++line) {
    KT_UNROLL
    for (int i = 0; i < Format::kPairs * Dot::kOperands; ++i) {
      KT_UNROLL
      for (int strip = 0; strip < kStrips; ++strip)
        next[i * kStrips + strip] = stored.operand(line, i / Dot::kOperands, i % Dot::kOperands, strip);
    }
    next += Format::kPairs * Dot::kOperands * kStrips;
  }
  int sweeps = ceil_div(rows, kBlockRows);
  DecodedWeights<Dot> weights{decoded, stored.upcoming, 0, ceil_div(256u * kLineBytes / Format::kPairs, sweeps)};
  for (; sweeps > 0; --sweeps) {
    const int taken = ceil_div(rows, sweeps);
    multiply_rows<Dot, Format::kScaleDepth, kBlockRows>(taken, weights, block);
    rows -= taken;
    weights.progress += weights.pace * block.pairs;
    block = block.after<Dot>(taken);
  }
}

template <class Format, int kWidth>
KT_INLINE void multiply_group(const Encoding& encoding, const Walk<kGroupPanels>& here, const Walk<kGroupPanels>& ahead,
                              int rows, BlockOperands block, Workspace& workspace) {
  F32 scales[kBlockDepth / Format::kScaleDepth * kWidth];
  U32 zeros[Format::kHasZeros ? std::size(scales) : 1];
  block.scales = scales;
  ahead.prefetch_scales();
  for (int panel = 0; panel < kGroupPanels; panel += kWidth / kPanelStrips, block.sums += kWidth * kLanes) {
    for (int group = 0; group * Format::kScaleDepth < here.depth; ++group) {
      KT_UNROLL
      for (int strip = 0; strip < kWidth; ++strip) {
        const uint8_t* records = here.scales + (panel + strip / kPanelStrips) * here.scale_stride;
        const int row = strip % kPanelStrips * kLanes;
        scales[group * kWidth + strip] = Format::scale(encoding, records, group, row);
        if constexpr (Format::kHasZeros) {
          const U32 zero = Format::zero(encoding, records, group, row);
          zeros[group * kWidth + strip] = zero | zero << 16;
        }
      }
    }
    const StoredWeights<Format, kWidth> stored{
        here.codes + panel * here.stride, here.stride, {ahead.codes + panel * ahead.stride, ahead.stride}, zeros};
    using Dot = Format::Dot;
    if constexpr (kWidth != kStrips) {
      multiply_rows<Dot, Format::kScaleDepth, kWideRows>(rows, stored, block);
    } else if (rows <= kDirectRows) {
      multiply_rows<Dot, Format::kScaleDepth, kDirectRows>(rows, stored, block);
    } else if (kDecodesTwice<Format> && rows <= 2 * kDirectRows) {
      multiply_rows<Dot, Format::kScaleDepth, kDirectRows>(rows - rows / 2, stored, block);
      multiply_rows<Dot, Format::kScaleDepth, kDirectRows>(rows / 2, stored, block.after<Dot>(rows - rows / 2));
    } else {
      multiply_decoded(rows, stored, block, reinterpret_cast<U32*>(workspace.decoded));
    }
  }
}

template <class Format>
void multiply_on_vectors(const Pass& pass, const Tuning& tuning, Workspace& workspace) {
  using Dot = Format::Dot;
  constexpr int kRowWords = kBlockPairs * Dot::kOperands;
  const Product& product = pass.product;
  const int rows = product.row_count;
  auto* inputs = reinterpret_cast<uint32_t*>(workspace.inputs);  // [block][row][kRowWords]

  Walk<kGroupPanels> here(pass), ahead(pass);
  ahead.lead_by(tuning.vector_prefetch);
  for (int span = 0; span < pass.blocks; span += pass.span_blocks) {
    const int blocks = min(pass.span_blocks, pass.blocks - span);
    for (int row = 0; row < rows; ++row)
      for (int i = 0; i < blocks; ++i)
        workspace.row_scales[i * rows + row] =
            Dot::template prepare<Format>(product.rows[row] + (span + i) * kBlockDepth, pass.block_depth(span + i),
                                          inputs + (i * rows + row) * kRowWords);

    for (int group = pass.first_group; group < pass.end_group; ++group) {
      float* sums = pass.sums(workspace, group);
      if (span == 0) memset(sums, 0, rows * kGroupRows * sizeof(float));
      for (int i = 0; i < blocks; ++i, here.next(), ahead.next()) {
        const BlockOperands block{here.depth / 2, nullptr, inputs + i * rows * kRowWords,
                                  workspace.row_scales + i * rows, sums};
        const Encoding& encoding = product.matrix.pieces[0].layout->encoding;
        if (span + blocks == pass.blocks) prefetch_deltas(product, group, i, blocks);
        if (kStrips < kWideStrips && rows <= kWideRows)
          multiply_group<Format, kWideStrips>(encoding, here, ahead, rows, block, workspace);
        else
          multiply_group<Format, kStrips>(encoding, here, ahead, rows, block, workspace);
      }
      if (span + blocks == pass.blocks) finish_group(product, group, sums, 1);
    }
  }
}

}  // namespace
}  // namespace kt
