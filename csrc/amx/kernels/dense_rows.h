// The CPU runner's operations on single rows, of any width.
#pragma once

#include "amx/kernels/ragged.h"

namespace kt {
namespace {

void add_norm(float* residual, const float* delta, float scale, const float* weight, float eps, int width, Bf16* out) {
  F32 squares{};
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA {
    F32 value = strip.read(residual);
    if (delta) strip.write(residual, value = fma(strip.read(delta), splat(scale), value));
    squares = fma(value, value, squares);
  });
  const float inverse = 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
  for_strips(width, [&](auto strip)
                        KT_INLINE_LAMBDA { strip.write(out, strip.read(residual) * inverse * strip.read(weight)); });
}

void norm_row(const float* x, const float* weight, float scale, float eps, int width, const float* base, float* out) {
  F32 squares{};
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA { squares = fma(strip.read(x), strip.read(x), squares); });
  const float factor = scale / __builtin_sqrtf(sum_of(squares) / width + eps);
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA {
    const F32 normed = strip.read(x) * factor * (weight ? strip.read(weight) : splat(1));
    strip.write(out, base ? strip.read(base) + normed : normed);
  });
}

float dot_rows(const float* a, const Bf16* b, int width) {
  F32 sums{};
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA { sums = fma(strip.read(a), strip.read(b), sums); });
  return sum_of(sums);
}

void round_row(const float* row, int width, Bf16* out) {
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA { strip.write(out, strip.read(row)); });
}

void activate_row(const Activation& activation, const float* gate, const float* up, int width, Bf16* out) {
  for_strips(width, [&](auto strip)
                        KT_INLINE_LAMBDA { strip.write(out, activate(activation, strip.read(gate), strip.read(up))); });
}

void gated_mean(const Bf16* x, const float* gates, int streams, int width, Bf16* out) {
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA {
    F32 sum{};
    for (int first = 0; first < streams * width; first += width)
      sum = fma(sigmoid(strip.read(gates + first)), strip.read(x + first), sum);
    strip.write(out, sum * (1.f / streams));
  });
}

}  // namespace
}  // namespace kt
