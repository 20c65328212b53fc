// Rows rounded to signed bytes, for the block formats. Each step has its own scale, so an outlier coarsens only 31
// other inputs.
#pragma once

#include "amx/formats/strip.h"
#include "amx/kernels/math.h"

namespace kt {
namespace {

// One step of one row. The arrays have an entry for each of the weights' scales within the step.
struct ByteStep {
  uint32_t quads[kStepQuads];
  float scale;
  uint32_t starts[2];  // the sum that cancels the weights' zero
  float sums[2];       // of the rounded inputs, for the weights' offsets
};

// What a format needs in its rows.
struct ByteRowForm {
  int scale_depth, zero;
  bool even_odd;
  bool short_starts;  // two of 16 bits, for a quad's first and last two products
};

KT_INLINE void round_step(const Bf16* from, const ByteRowForm& form, ByteStep& to) {
  constexpr int kParts = kStepDepth / (2 * kLanes);
  U16 sizes{};
  KT_UNROLL
  for (int part = 0; part < kParts; ++part) sizes = max(sizes, load<U16>(from + part * 2 * kLanes) & 0x7fff);
  const uint32_t bits = max(max_of(max(U32(sizes), U32(sizes) << 16)) & 0xffff0000, 32u << 23);
  const float largest = __builtin_bit_cast(float, bits), scale = largest * (1.f / 127);
  const F32 enlarge = splat(127 / largest), bias = splat(kRoundingBias);

  const U8 evens_then_odds = generate<U8>([](int byte) { return byte % 8 / 2 * 4 + byte % 16 / 8 * 2 + byte % 2; });
  const U32 lane = generate<U32>([](int i) { return i; });
  int sums[2][2];  // for each half of the step, of the even and the odd pairs
  KT_UNROLL
  for (int part = 0; part < kParts; ++part) {
    U32 pairs = load<U32>(from + part * 2 * kLanes);
    if (form.even_odd) pairs = U32(shuffle_bytes(U8(pairs), evens_then_odds));
    const U32 low = U32(fma(low_bf16(pairs), enlarge, bias)), high = U32(fma(high_bf16(pairs), enlarge, bias));
    store_words(to.quads + part * kLanes / 2, (low & 0xff) | (high << 8 & 0xff00));
    U32 sum = low + high;
    sum += permute_lanes(sum, lane ^ 2);
    sum += permute_lanes(sum, lane ^ 4);
    KT_UNROLL
    for (int i = 0; i < kLanes / 4; ++i) sums[part + i / 2][i % 2] = int16_t(sum[i / 2 * 8 + i % 2]);
  }
  if (form.scale_depth == kStepDepth) sums[0][0] += sums[1][0], sums[0][1] += sums[1][1];
  to.scale = scale;
  KT_UNROLL
  for (int i = 0; i < 2; ++i) {
    const uint32_t even = -form.zero * sums[i][0], odd = -form.zero * sums[i][1];
    to.starts[i] = form.short_starts ? (even & 0xffff) | odd << 16 : even + odd;
    to.sums[i] = scale * (sums[i][0] + sums[i][1]);
  }
}

// As [step][row].
void round_rows(const Bf16* const* rows, int row_count, int first_step, int steps, ByteRowForm form, ByteStep* to) {
  for (int row = 0; row < row_count; ++row)
    for (int step = 0; step < steps; ++step)
      round_step(rows[row] + (first_step + step) * kStepDepth, form, to[step * row_count + row]);
}

}  // namespace
}  // namespace kt
