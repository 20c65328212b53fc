// The weighted sum of a token's experts. Widths are multiples of 32.
#pragma once

#include "amx/kernels/math.h"

namespace kt {
namespace {

void sum_rows(const float* const* rows, const float* weights, int count, int first, int end, bool accumulate,
              float* out) {
  for (int column = first; column < end; column += kLanes) {
    F32 sum = accumulate ? load<F32>(out + column) : F32{};
    for (int i = 0; i < count; ++i) sum = fma(load<F32>(rows[i] + column), splat(weights[i]), sum);
    store(out + column, sum);
  }
}

}  // namespace
}  // namespace kt
