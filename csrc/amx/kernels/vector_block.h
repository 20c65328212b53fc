// The inner loop of products on vector registers: one block of weights times a few rows.
#pragma once

#include "amx/kernels/dots.h"
#include "amx/kernels/walk.h"

namespace kt {
namespace {

// Up to two rows need this many sums each, or each FMA waits for the one before.
constexpr int kWideRows = 2, kWideStrips = 4;

// The weights of a later block, fetched at the pace at which this one is used.
struct Upcoming {
  const uint8_t* codes;
  size_t stride;

  template <int kWidth>
  KT_INLINE void fetch(size_t byte) const {
    KT_UNROLL
    for (int panel = 0; panel < kWidth / kPanelStrips; ++panel) prefetch(codes + panel * stride + byte, kWeightsToL2);
  }
};

template <class Format, int kStripCount = kStrips>
struct StoredWeights {
  static constexpr int kPairs = Format::kPairs, kWidth = kStripCount;
  const uint8_t* codes;
  size_t stride;
  Upcoming upcoming;
  const U32* zeros = nullptr;  // [group][strip], each as a pair

  KT_INLINE void fetch_ahead(int line) const { upcoming.fetch<kWidth>(line * kLineBytes); }
  KT_INLINE U32 operand(int line, int j, int half, int strip) const {
    const uint8_t* word = codes + strip / kPanelStrips * stride + strip % kPanelStrips * kVectorBytes;
    U32 pairs = Format::pair(load<U32>(word + line * kLineBytes), j);
    if constexpr (Format::kHasZeros)
      pairs = U32(U16(pairs) - U16(zeros[unsigned(line) * 2 * kPairs / Format::kScaleDepth * kWidth + strip]));
    return Format::Dot::operand(pairs, half);
  }
};

template <class Dot>
struct DecodedWeights {
  static constexpr int kPairs = 1, kWidth = kStrips;
  const U32* operands;  // [pair][half][strip]
  Upcoming upcoming;
  unsigned progress, pace;  // in 1/256 bytes

  KT_INLINE void fetch_ahead(int line) const { upcoming.fetch<kWidth>((progress + line * pace) >> 8); }
  KT_INLINE U32 operand(int line, int, int half, int strip) const {
    return operands[(line * Dot::kOperands + half) * kStrips + strip];
  }
};

struct BlockOperands {
  int pairs;
  const F32* scales;  // [group][strip]
  const uint32_t* inputs;
  const float* row_scales;
  float* sums;

  template <class Dot>
  KT_INLINE BlockOperands after(int rows) const {
    return {pairs, scales, inputs + rows * kBlockPairs * Dot::kOperands, row_scales + rows, sums + rows * kGroupRows};
  }
};

// Adds one block of weights times kRows rows to the sums. A row's bits do not depend on kRows.
template <class Dot, int kScaleDepth, int kRows, class Weights>
__attribute__((noinline)) void multiply_block(const Weights& given, const BlockOperands& block) {
  constexpr int kWidth = Weights::kWidth;
  constexpr int kGroupPairs = kScaleDepth / 2, kRowWords = kBlockPairs * Dot::kOperands;
  const Weights weights = given;
  const auto [pairs, scales, inputs, row_scales, out] = block;
  constexpr bool kOneGroup = kScaleDepth == kBlockDepth;
  for (int first = 0; first < (kOneGroup ? 1 : pairs); first += kGroupPairs) {
    typename Dot::Sum sums[kRows][kWidth] = {};
    const int end = kOneGroup ? pairs : first + kGroupPairs;
    int line = first / Weights::kPairs;
    do {
      weights.fetch_ahead(line);
      KT_UNROLL
      for (int i = 0; i < Weights::kPairs * Dot::kOperands; ++i) {
        const int j = i / Dot::kOperands, half = i % Dot::kOperands;
        U32 operands[kWidth];
        KT_UNROLL
        for (int strip = 0; strip < kWidth; ++strip) operands[strip] = weights.operand(line, j, half, strip);
        KT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const U32 input = U32{} + inputs[row * kRowWords + half * kBlockPairs + line * Weights::kPairs + j];
          auto& sum = sums[row];
          KT_UNROLL
          for (int strip = 0; strip < kWidth; ++strip) sum[strip] = Dot::add(sum[strip], operands[strip], input);
        }
      }
    } while (++line * Weights::kPairs < end);

    KT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      KT_UNROLL
      for (int strip = 0; strip < kWidth; ++strip) {
        F32 sum = Dot::value(sums[row][strip]);
        if (Dot::kScalesRows) sum *= row_scales[row];
        float* total = out + row * kGroupRows + strip * kLanes;
        store(total, fma(sum, scales[first / kGroupPairs * kWidth + strip], load<F32>(total)));
      }
    }
    if (kRows > 2) publish(out);  // or the compiler holds these totals in registers too, and spills the sums
  }
}

template <class Dot, int kScaleDepth, int kMostRows, class Weights>
KT_INLINE void multiply_rows(int rows, const Weights& weights, const BlockOperands& block) {
  if constexpr (kMostRows > 1)
    if (rows < kMostRows) return multiply_rows<Dot, kScaleDepth, kMostRows - 1>(rows, weights, block);
  multiply_block<Dot, kScaleDepth, kMostRows>(weights, block);
}

}  // namespace
}  // namespace kt
