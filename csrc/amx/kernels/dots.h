// The arithmetic of vector products. Formats decode a line into pairs of 16-bit weights, one pair to a lane;
// a dot says how activations are prepared for such pairs and how the two are multiplied.
#pragma once

#include "amx/kernels/math.h"

namespace kt {
namespace {

constexpr int kBlockPairs = kBlockDepth / 2;

// Pair j of a word with n pairs holds weights j and j + n. Puts BF16 activations in that order.
template <int kPairs>
KT_INLINE U32 load_in_pair_order(const Bf16* from) {
  if (kPairs == 1) return load<U32>(from);
  const U8 order = generate<U8>([](int byte) {
    const int slot = byte / 2 % 8, word = slot / (2 * kPairs), pair = slot / 2 % kPairs;
    return 2 * (word * 2 * kPairs + pair + slot % 2 * kPairs) + byte % 2;
  });
  return U32(shuffle_bytes(load<U8>(from), order));
}

// Each `prepare` packs one block of one row, scaled by the format's kInputScale. It returns a factor for the sums.

// BF16 pairs, split and multiplied in FP32. Activations lie in two planes, one for each half of a pair.
struct FmaDot {
  using Sum = F32;
  static constexpr int kOperands = 2;
  static constexpr bool kScalesRows = false;

  template <class Format>
  static KT_INLINE float prepare(const Bf16* row, int depth, uint32_t* to) {
    for (int pair = 0; pair < depth / 2; pair += kLanes) {
      const U32 pairs = load_in_pair_order<Format::kPairs>(row + 2 * pair);
      store(to + pair, low_bf16(pairs) * Format::kInputScale);
      store(to + kBlockPairs + pair, high_bf16(pairs) * Format::kInputScale);
    }
    return 1;
  }
  static KT_INLINE U32 operand(U32 pairs, int half) { return U32(half ? high_bf16(pairs) : low_bf16(pairs)); }
  static KT_INLINE Sum add(Sum sum, U32 weights, U32 input) { return add_product(sum, F32(weights), F32(input)); }
  static KT_INLINE F32 value(Sum sum) { return sum; }
};

#ifdef KT_BF16_DOT
struct Bf16Dot {
  using Sum = F32;
  static constexpr int kOperands = 1;
  static constexpr bool kScalesRows = false;

  template <class Format>
  static KT_INLINE float prepare(const Bf16* row, int depth, uint32_t* to) {
    for (int pair = 0; pair < depth / 2; pair += kLanes) {
      const U32 pairs = load_in_pair_order<Format::kPairs>(row + 2 * pair);
      store(to + pair, U32(low_bf16(pairs) * Format::kInputScale) >> 16 | U32(high_bf16(pairs) * Format::kInputScale));
    }
    return 1;
  }
  static KT_INLINE U32 operand(U32 pairs, int) { return pairs; }
  static KT_INLINE Sum add(Sum sum, U32 weights, U32 input) { return dot_bf16(sum, weights, input); }
  static KT_INLINE F32 value(Sum sum) { return sum; }
};
using FloatDot = Bf16Dot;
#else
using FloatDot = FmaDot;
#endif

// 16-bit integers, at twice the rate of FP32. A block of activations gets a power-of-two scale that brings its
// largest value to 14 bits: values down to 1/64 of that stay exact, and no format's sums can overflow.
struct IntDot {
  using Sum = I32;
  static constexpr int kOperands = 1;
  static constexpr bool kScalesRows = true;

  template <class Format>
  static KT_INLINE float prepare(const Bf16* row, int depth, uint32_t* to) {
    U16 largest{};
    for (int k = 0; k < depth; k += 2 * kLanes) largest = max(largest, load<U16>(row + k) & 0x7fff);
    const uint32_t exponent = max(max_of(max(U32(largest), U32(largest) << 16)) >> 23, 32u);
    const F32 enlarge = F32(U32{} + ((127 + 140 - exponent) << 23)), bias = splat(kRoundingBias);
    for (int pair = 0; pair < depth / 2; pair += kLanes) {
      const U32 pairs = load_in_pair_order<Format::kPairs>(row + 2 * pair);
      const U32 low = U32(fma(low_bf16(pairs), enlarge, bias)), high = U32(fma(high_bf16(pairs), enlarge, bias));
      store(to + pair, (low & 0xffff) | high << 16);
    }
    return exponent == 255 ? __builtin_nanf("") : Format::kInputScale / enlarge[0];
  }
  static KT_INLINE U32 operand(U32 pairs, int) { return pairs; }
  static KT_INLINE Sum add(Sum sum, U32 weights, U32 input) { return dot_i16(sum, weights, input); }
  static KT_INLINE F32 value(Sum sum) { return to_float(sum); }
};

}  // namespace
}  // namespace kt
