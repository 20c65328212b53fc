// The bit order of the block formats, for one row. A step of 32 weights is 8 quads, each with 4 codes as its bytes.
// It is stored as a plane of the codes' low bits, then one of their high bits, and a shift and a mask give a quad.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace kt {

using Quads = std::array<uint32_t, 8>;
constexpr uint32_t kEachByte = 0x01010101;

template <class T>
T read_at(const uint8_t* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

// Writes the values end to end.
template <class... T>
void write_at(uint8_t* bytes, T... values) {
  ((memcpy(bytes, &values, sizeof values), bytes += sizeof values), ...);
}

template <int kBits>
void write_step(const Quads& quads, uint8_t* step) {
  constexpr int kLow = std::bit_floor(unsigned(kBits)), kHigh = kBits - kLow;
  uint32_t words[kBits] = {};
  for (int t = 0; t < 8; ++t) {
    words[t * kLow / 8] |= (quads[t] & ((1u << kLow) - 1) * kEachByte) << t * kLow % 8;
    if constexpr (kHigh > 0)
      words[kLow + t * kHigh / 8] |= (quads[t] >> kLow & ((1u << kHigh) - 1) * kEachByte) << t * kHigh % 8;
  }
  memcpy(step, words, sizeof words);
}

template <int kBits>
Quads read_step(const uint8_t* step) {
  constexpr int kLow = std::bit_floor(unsigned(kBits)), kHigh = kBits - kLow;
  const auto words = read_at<std::array<uint32_t, kBits>>(step);
  Quads quads;
  for (int t = 0; t < 8; ++t) {
    quads[t] = words[t * kLow / 8] >> t * kLow % 8 & ((1u << kLow) - 1) * kEachByte;
    if constexpr (kHigh > 0)
      quads[t] |= (words[kLow + t * kHigh / 8] >> t * kHigh % 8 & ((1u << kHigh) - 1) * kEachByte) << kLow;
  }
  return quads;
}

// Two quads of six-bit numbers in 48 bits.
struct SixBits {
  uint32_t word;
  uint16_t half;

  static SixBits of(uint32_t first, uint32_t second) {
    const uint32_t low = second & 0x0f0f0f0f;
    return {first | (second & 0x30303030) << 2, uint16_t(low | low >> 12)};
  }
  uint32_t first() const { return word & 0x3f3f3f3f; }
  uint32_t second() const { return ((half | uint32_t(half) << 12) & 0x0f0f0f0f) | (word >> 2 & 0x30303030); }
};

// The value of a finite FP16.
inline float half_value(uint16_t bits) {
  const float magnitude =
      bits & 0x7c00 ? std::bit_cast<float>(((bits & 0x7fff) << 13) + (112 << 23)) : (bits & 0x3ff) * 0x1p-24f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

}  // namespace kt
