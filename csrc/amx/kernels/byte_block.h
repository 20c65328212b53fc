// The inner loops for block formats on vectors. A step of weights is unpacked into registers, and the rows pass by it.
#pragma once

#include <bit>

#include "amx/kernels/byte_rows.h"
#include "amx/kernels/vector_block.h"

namespace kt {
namespace {

// Sums the products of bytes under one scale.
template <class Format>
class ByteDot {
  static constexpr int kQuads = Format::kScaleDepth / 4;
  // AVX2 sums in 16 bits. If all quads fit at once, the start takes the zero out of those sums. If not, a few at a time
  // move on to sums of 32 bits.
  static constexpr bool kShort = sizeof(ByteSum) == 2;
  static constexpr unsigned quads_in_16_bits(int largest) { return INT16_MAX / (2 * 127 * largest); }
  static constexpr bool kAtOnce = !kShort || quads_in_16_bits(Format::kLargest) >= kQuads;
  static constexpr int kRun = kAtOnce ? kQuads : std::bit_floor(quads_in_16_bits(Format::kZero + Format::kLargest));

 public:
  static constexpr ByteRowForm kForm{Format::kScaleDepth, Format::kZero, kIsEvenOdd<Format>, kShort && kAtOnce};

  KT_INLINE void begin(uint32_t start) {
    const U32 starts = U32{} + (Format::kZero ? start : 0);
    sums_ = kAtOnce ? starts : U32{}, total_ = I32(kAtOnce ? U32{} : starts);
  }
  KT_INLINE void add(int t, U8 weights, U32 inputs) {
    sums_ = Format::kLargest == 128 ? dot_wide_bytes(sums_, weights, inputs) : dot_bytes(sums_, weights, inputs);
    if (kShort && (t + 1) % kRun == 0) total_ = dot_i16(total_, std::exchange(sums_, U32{}), U32(U16{} + 1));
  }
  KT_INLINE F32 value() const { return to_float(kShort ? total_ : I32(sums_)); }

 private:
  U32 sums_;
  I32 total_;
};

// One step of kWidth strips.
template <class Format, int kWidth>
class UnpackedStep {
 public:
  KT_INLINE void unpack(int strip, const Format& format, int step) {
    format.unpack(step, quads_[strip]);
    KT_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      scales_[strip][run] = format.scale(step * kRuns + run);
      if constexpr (kHasOffsets<Format>) offsets_[strip][run] = format.offset(step * kRuns + run);
    }
  }

  // The rows' instructions alternate, as the core finds too few independent ones by itself.
  template <int kRows>
  KT_INLINE void add_products(const ByteStep* rows, float* totals) const {
    F32 scaled[kRows * kWidth] = {};
    KT_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      ByteDot<Format> dots[kRows * kWidth];
      KT_UNROLL
      for (int i = 0; i < kRows * kWidth; ++i) dots[i].begin(rows[i / kWidth].starts[run]);
      KT_UNROLL
      for (int t = run * kRunQuads; t < (run + 1) * kRunQuads; ++t) {
        KT_UNROLL
        for (int i = 0; i < kRows * kWidth; ++i)
          dots[i].add(t, quads_[i % kWidth][t], U32{} + rows[i / kWidth].quads[t]);
      }
      KT_UNROLL
      for (int i = 0; i < kRows * kWidth; ++i) {
        const F32 scale = scales_[i % kWidth][run];
        scaled[i] = run ? fma(dots[i].value(), scale, scaled[i]) : dots[i].value() * scale;
      }
    }
    KT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float scale = rows[row].scale, sums[] = {rows[row].sums[0], rows[row].sums[1]};
      KT_UNROLL
      for (int strip = 0; strip < kWidth; ++strip) {
        float* at = totals + row * kGroupRows + strip * kLanes;
        F32 total = load<F32>(at);
        KT_UNROLL
        for (int run = 0; run < kRuns * kHasOffsets<Format>; ++run)
          total = fma(offsets_[strip][run], splat(sums[run]), total);
        store(at, fma(scaled[row * kWidth + strip], splat(scale), total));
      }
    }
  }

 private:
  static constexpr int kRuns = kStepDepth / Format::kScaleDepth, kRunQuads = kStepQuads / kRuns;
  Quads quads_[kWidth];
  F32 scales_[kWidth][kRuns], offsets_[kWidth][kRuns];
};

// With AVX2 too, block formats are fetched into L2, which gains 50% on Zen 4.
constexpr bool kBlocksToL2 = kWeightsToL2 || kLanes == 8;

// One block of a panel, and the codes of a later block, which are fetched at the pace at which this one is used.
struct PanelBlock {
  const uint8_t *codes, *scales, *later;

  KT_INLINE Strip strip(int number) const { return {codes, scales, number * kLanes}; }

  template <class Format>
  KT_INLINE void fetch_ahead(int strip, int step) const {
    constexpr int kBytes = Format::kCodeBits * kVectorBytes;
    KT_UNROLL
    for (int byte = 0; byte < kBytes; byte += kLineBytes)
      prefetch(later + (strip * kBlockSteps + step) * kBytes + byte, kBlocksToL2);
  }
};

// One block of a group's panels, and some rows.
struct ByteBlock {
  PanelBlock first;
  size_t stride, scale_stride, later_stride;
  const ByteStep* inputs;
  int steps, rows, step_stride;
  float* sums;

  KT_INLINE PanelBlock panel(int i) const {
    return {first.codes + i * stride, first.scales + i * scale_stride, first.later + i * later_stride};
  }
};

// For a block that has all its steps.
template <class Format>
void multiply_lone_byte_row(const ByteBlock& given) {
  const ByteBlock block = given;
  for (int i = 0; i < kGroupPanels; ++i) {
    const PanelBlock panel = block.panel(i);
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      const Format format(panel.strip(strip));
      float* sums = block.sums + i * kPanelRows + strip * kLanes;
      F32 total = load<F32>(sums);
      KT_UNROLL
      for (int step = 0; step < kBlockSteps; ++step) {
        UnpackedStep<Format, 1> weights;
        panel.fetch_ahead<Format>(strip, step), weights.unpack(0, format, step);
        weights.template add_products<1>(block.inputs + step, reinterpret_cast<float*>(&total));
      }
      store(sums, total);
    }
    publish(block.inputs);  // or the compiler broadcasts all the inputs beforehand, and spills them
  }
}

// Two strips and two rows at a time. A row gets the same bits as when it is alone.
template <class Format>
void multiply_byte_rows(const ByteBlock& given) {
  const ByteBlock block = given;
  for (int first = 0; first < kGroupPanels; first += 2 / kPanelStrips) {
    const PanelBlock panels[] = {block.panel(first), block.panel(first + 1 / kPanelStrips)};
    const Format formats[] = {Format(panels[0].strip(0)), Format(panels[1].strip(1 % kPanelStrips))};
    for (int step = 0; step < block.steps; ++step) {
      UnpackedStep<Format, 2> weights;
      KT_UNROLL
      for (int i = 0; i < 2; ++i)
        panels[i].fetch_ahead<Format>(i % kPanelStrips, step), weights.unpack(i, formats[i], step);
      const ByteStep *row = block.inputs + step * block.step_stride, *end = row + block.rows;
      float* sums = block.sums + first * kPanelRows;
      for (; row + 2 <= end; row += 2, sums += 2 * kGroupRows) weights.template add_products<2>(row, sums);
      if (row < end) weights.template add_products<1>(row, sums);
    }
  }
}

}  // namespace
}  // namespace kt
