// Element-wise functions and reductions over vectors.
#pragma once

#include "amx/isa/vector.h"

namespace kt {
namespace {

// Adding this to a float below 2^22 leaves the nearest integer in the low bits.
constexpr float kRoundingBias = 0x1.8p23f;

// Every lane gets the result.
template <class Vector, class Operation>
KT_INLINE Vector reduce(Vector lanes, Operation combine) {
  const U32 index = generate<U32>([](int i) { return i; });
  KT_UNROLL
  for (unsigned distance = 1; distance < kLanes; distance *= 2)
    lanes = combine(lanes, Vector(permute_lanes(U32(lanes), index ^ distance)));
  return lanes;
}
KT_INLINE float sum_of(F32 lanes) {
  return reduce(lanes, [](F32 a, F32 b) { return a + b; })[0];
}
template <class Vector>
KT_INLINE auto max_of(Vector lanes) {
  return reduce(lanes, [](Vector a, Vector b) { return max(a, b); })[0];
}

// Within 3e-7 of the true value. Arguments are held to +-80, which keeps products clear of slow denormals.
KT_INLINE F32 exp(F32 x) {
  x = min(splat(80), max(splat(-80), x));
  const F32 biased = fma(x, splat(1.44269504f), splat(kRoundingBias)), twos = biased - kRoundingBias;
  const F32 rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  F32 series = splat(1.f / 720);
  KT_UNROLL
  for (const float term : kTaylor) series = fma(series, rest, splat(term));
  return series * F32((U32(biased) + 127) << 23);
}

KT_INLINE F32 sigmoid(F32 x) { return 1 / (1 + exp(-x)); }
KT_INLINE F32 tanh(F32 x) { return 2 * sigmoid(2 * x) - 1; }

// The standard normal distribution function, from formula 7.1.26 of Abramowitz and Stegun.
KT_INLINE F32 normal_cdf(F32 x) {
  const F32 z = max(x, -x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1));
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  F32 series = splat(1.061405429f);
  KT_UNROLL
  for (const float term : kTerms) series = fma(series, t, splat(term));
  const F32 tail = 0.5f * series * t * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

KT_INLINE F32 activate(const Activation& activation, F32 gate, F32 up) {
  if (activation.limit > 0) {
    const F32 limit = splat(activation.limit);
    gate = min(limit, gate);
    up = min(limit, max(-limit, up));
  }
  switch (activation.kind) {
    case Activation::Kind::kGptOss:
      return gate * sigmoid(1.702f * gate) * (up + 1);
    case Activation::Kind::kGelu:
      return gate * normal_cdf(gate) * up;
    case Activation::Kind::kGeluTanh:
      return gate * sigmoid(1.5957691216f * gate * (1 + 0.044715f * gate * gate)) * up;
    default:
      return gate * sigmoid(gate) * up;
  }
}

KT_INLINE F32 load_bf16(const Bf16* from) { return F32(widen_words(from) << 16); }

// Rounds to the nearest even. The NaNs that arithmetic makes have an empty low half, so they stay NaN.
KT_INLINE void store_bf16(Bf16* to, F32 lanes) {
  const U32 bits = U32(lanes);
  store_words(to, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace
}  // namespace kt
