// Reads the BF16 or FP8 of a KV cache.
#pragma once

#include "amx/dense_kernels.h"
#include "amx/kernels/math.h"

namespace kt {
namespace {

// The words of a cache. `key` reads a vector of words, and gives one part of each. `value` reads a vector of values
// in the order in which they are stored, and `dim_at` gives the dim of each.
struct Bf16Words {
  static constexpr int kParts = 1;
  static constexpr float kScale = 1;
  static KT_INLINE F32 key(const uint16_t* words, int) { return load_bf16(words); }
  static KT_INLINE F32 value(const uint16_t* words) { return load_bf16(words); }
  static KT_INLINE int dim_at(int place, int) { return place; }
};

// With its sign, exponent and fraction moved into FP16's, a code is its value over kScale, even a subnormal one.
struct Fp8Words {
  static constexpr int kParts = 2;
  static constexpr float kScale = 256;
  using Codes = int8_t __attribute__((vector_size(kLanes)));
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));

  static KT_INLINE F32 widen(Halves shifted) {
    shifted &= ~0x407f;
    return widen_halves(&shifted);
  }
  static KT_INLINE F32 key(const uint16_t* words, int part) {
    return widen((part ? load<Halves>(words) : load<Halves>(words) << 8) >> 1);
  }
  static KT_INLINE F32 value(const uint16_t* words) {
    const Codes codes = load<Codes>(words);
    return widen(generate<Halves>([&](int i) KT_INLINE_LAMBDA { return codes[i]; }) << 7);
  }
  static KT_INLINE int dim_at(int place, int dim) { return place % 2 * (dim / 2) + place / 2; }
};

}  // namespace
}  // namespace kt
