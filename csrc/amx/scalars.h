// Roundings and functions of single values, for the CPU runner.
#pragma once

#include <bit>
#include <cmath>

#include "amx/kernel_set.h"

namespace kt {

inline Bf16 to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds to the nearest even. Whatever is out of range saturates, NaN included.
inline uint8_t to_e4m3(float value) {
  const float size = std::abs(value) < 448 ? std::abs(value) : 448;
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0x1p14f) & 15;  // the sum's last bit is worth 2^-9
  return (size < 0x1p-6f ? subnormal : normal) | std::signbit(value) << 7;
}

inline float logistic(float x) { return 1 / (1 + std::exp(-x)); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace kt
