// One row times four-bit weights, where unpacking them takes most of the time. Bytes unpack in a third of the
// instructions that 16-bit words do, so the row's integers are split into two planes of bytes. The sums are the same
// integers as in vector_block.h, and the results the same bits.
#pragma once

#include "amx/kernels/finish.h"
#include "amx/kernels/vector_block.h"

namespace kt {
namespace {

struct NaturalOrder {
  static constexpr int kPairs = 1;
  static constexpr float kInputScale = 1;
};

template <class Format>
KT_INLINE void split_into_planes(const Bf16* row, int depth, PlaneBlock& block) {
  block.scale = Format::kUnit * IntDot::prepare<NaturalOrder>(row, depth, block.lines[0][0]);
  const U8 order = generate<U8>([](int byte) { return byte % 4 * 4 + byte / 4 % 2 * 2 + byte / 8 % 2; });
  uint32_t offsets[PlaneBlock::kLines][2][2];
  for (int line = 0; line < depth / 8; line += kLanes / 4) {
    // A low byte counts as signed, so from 128 on it borrows from the high one.
    const U32 planes = U32(shuffle_bytes(U8((load<U16>(block.lines[line]) + 128) ^ 128), order));
    store(block.lines[line], planes);
    store(offsets[line], dot_bytes(U32{}, U8{} + Format::kZeroPoint, planes));
  }
  using Line = ByteSum __attribute__((vector_size(sizeof offsets[0])));
  using Words = uint32_t __attribute__((vector_size(sizeof offsets[0])));
  constexpr int kGroupLines = Format::kScaleDepth / 8;
  for (int group = 0; group < depth / Format::kScaleDepth; ++group) {
    Line sums{};
    KT_UNROLL
    for (int line = 0; line < kGroupLines; ++line) sums -= load<Line>(offsets[group * kGroupLines + line]);
    const Words words = Words(sums), both = Words(sums + Line(Words{words[1], words[0], words[3], words[2]}));
    block.starts[group][0] = both[0], block.starts[group][1] = both[2];
  }
}

// Adds one block of kWideStrips strips to the totals.
template <class Format>
KT_INLINE void multiply_planes(const Encoding& encoding, const Walk<kGroupPanels>& here, int panel,
                               const Upcoming& upcoming, const PlaneBlock& block, F32* totals) {
  constexpr int kGroupLines = Format::kScaleDepth / 8;
  const uint8_t *codes = here.codes + panel * here.stride, *scales = here.scales + panel * here.scale_stride;
  const size_t stride = here.stride, scale_stride = here.scale_stride;
  for (int group = 0, groups = here.depth / Format::kScaleDepth; group < groups; ++group) {
    U32 sums[kWideStrips][2];
    const U32 starts[] = {U32{} + block.starts[group][0], U32{} + block.starts[group][1]};
    KT_UNROLL
    for (auto& sum : sums)
      for (const int plane : {0, 1}) sum[plane] = Format::kHasZeros ? U32{} : starts[plane];
    KT_UNROLL
    for (int i = 0; i < kGroupLines; ++i) {
      const size_t line = group * kGroupLines + i;
      const auto& words = block.lines[line];
      const U32 inputs[2][2] = {{U32{} + words[0][0], U32{} + words[0][1]}, {U32{} + words[1][0], U32{} + words[1][1]}};
      upcoming.fetch<kWideStrips>(line * kLineBytes);
      KT_UNROLL
      for (int strip = 0; strip < kWideStrips; ++strip) {
        const U32 bytes =
            load<U32>(codes + strip / kPanelStrips * stride + strip % kPanelStrips * kVectorBytes + line * kLineBytes);
        KT_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const U8 values = Format::unsigned_values(U8(bytes >> 4 * odd & 0x0f0f0f0f));
          KT_UNROLL
          for (int plane = 0; plane < 2; ++plane)
            sums[strip][plane] = dot_bytes(sums[strip][plane], values, inputs[plane][odd]);
        }
      }
    }
    KT_UNROLL
    for (int strip = 0; strip < kWideStrips; ++strip) {
      const uint8_t* records = scales + strip / kPanelStrips * scale_stride;
      const int row = strip % kPanelStrips * kLanes;
      F32 sum = to_float(join_byte_sums(sums[strip][0], sums[strip][1]));
      if constexpr (Format::kHasZeros)  // all are integers below 2^24
        sum = fma(to_float(I32(Format::zero(encoding, records, group, row))),
                  to_float(join_byte_sums(starts[0], starts[1])), sum);
      totals[strip] = fma(sum * block.scale, Format::scale(encoding, records, group, row), totals[strip]);
    }
  }
}

template <class Format>
void multiply_lone_row(const Product& product, const Tuning& tuning, Workspace& workspace) {
  const int blocks = ceil_div(product.matrix.depth, kBlockDepth);
  const Pass pass{product, product.first_group, product.end_group, blocks, blocks, 1};
  const Encoding encoding = product.matrix.pieces[0].layout->encoding;
  Walk<kGroupPanels> here(pass), ahead(pass);
  ahead.lead_by(tuning.vector_prefetch);
  const uint64_t key = product.rows_key * kFormats + int(encoding.format);  // each format has its own planes
  if (!product.rows_key || key != workspace.planes_key)
    for (int i = 0; i < blocks; ++i)
      split_into_planes<Format>(product.rows[0] + i * kBlockDepth, pass.block_depth(i), workspace.planes[i]);
  workspace.planes_key = key;

  for (int group = product.first_group; group < product.end_group; ++group) {
    F32 totals[kGroupRows / kLanes] = {};
    for (int i = 0; i < blocks; ++i, here.next(), ahead.next()) {
      prefetch_deltas(product, group, i, blocks);
      ahead.prefetch_scales();
      for (int panel = 0; panel < kGroupPanels; panel += kWideStrips / kPanelStrips) {
        const Upcoming upcoming{ahead.codes + panel * ahead.stride, ahead.stride};
        multiply_planes<Format>(encoding, here, panel, upcoming, workspace.planes[i], totals + panel * kPanelStrips);
      }
    }
    memcpy(workspace.sums, totals, sizeof totals);
    finish_group(product, group, workspace.sums, 1);
  }
}

}  // namespace
}  // namespace kt
