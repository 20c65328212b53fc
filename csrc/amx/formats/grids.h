// GGUF's grid formats, whose bits amx/grids.h describes.
#pragma once

#include <algorithm>

#include "amx/formats/grid_lookup.h"
#include "amx/formats/strip.h"

namespace kt {
namespace {

// A weight's level and its sign make a nibble, and a table of 16 gives the byte.
template <const auto& kGrid, bool kParities>
struct GridCodes : GridLookup<kGrid> {
  using GridLookup<kGrid>::GridLookup;
  static constexpr int kCodeBits = GridCodes::kStepWords + 1, kLevels = kGrid.kWidth == 8 ? 4 : 8;
  static constexpr int kLargest = std::ranges::max(kGrid.levels), kZero = kLargest;
  static constexpr bool kEvenOdd = true;

  KT_INLINE void unpack(int step, Quads& quads) const {
    U32 octets[4];
    this->look_up(step, octets);
    const U32 signs = kParities ? signs_from_parities(last_word(step)) : last_word(step);
    constexpr int kLevelBit = GridCodes::kLevelBit;
    constexpr uint32_t kSpare = ~(((kLevels - 1) << kLevelBit) * 0x11111111u);
    KT_UNROLL
    for (int o = 0; o < 4; ++o) {
      // IQ2 leaves two bits of a nibble spare, so one shift places the signs of two octets.
      const int sign_bit = kLevels == 4 ? 2 + o % 2 : kLevelBit ? 0 : 3;
      const U32 moved = sign_bit > o ? signs << (sign_bit - o) : signs >> (o - sign_bit);
      const U8 bytes = generate<U8>([&](int i) KT_INLINE_LAMBDA {
        return kZero + (i >> sign_bit & 1 ? -1 : 1) * kGrid.levels[(i >> kLevelBit) % kLevels];
      });
      // AVX2 cannot select bits in one instruction, but its octets have none to clear.
      const U32 nibbles = kLanes == 8 ? octets[o] | (moved & kSpare) : select(kSpare, moved, octets[o]);
      quads[2 * o] = by_low_nibbles(bytes, nibbles), quads[2 * o + 1] = by_low_nibbles(bytes, nibbles >> 4);
    }
  }

  KT_INLINE U32 last_word(int step) const { return this->strip.line(step * kCodeBits + kCodeBits - 1); }
};

template <int kDivisor>
class GridScale {
 public:
  explicit GridScale(F32 d) : unit_(d * (32.f / kDivisor)) {}

  // Of the nibble s at this bit. As the top of a fraction, above a set bit, it gives 1 + (2s + 1) / 32.
  KT_INLINE F32 operator()(U32 words, int bit) const {
    const U32 moved = bit < 19 ? words << (19 - bit) : words >> (bit - 19);
    return fma(F32((moved & 15 << 19) | 0x3f840000), unit_, -unit_);
  }

 private:
  F32 unit_;
};

template <const auto& kGrid, int kDivisor>
struct XxsFormat : GridCodes<kGrid, true> {
  static constexpr int kScaleDepth = 32;
  GridScale<kDivisor> scale_at;

  explicit XxsFormat(const Strip& strip) : GridCodes<kGrid, true>{strip}, scale_at(strip.part_fp16(0)) {}
  KT_INLINE F32 scale(int i) const { return scale_at(this->last_word(i), 28); }
};

using Iq2XxsFormat = XxsFormat<kIq2XxsGrid, 8>;
using Iq3XxsFormat = XxsFormat<kIq3XxsGrid, 2>;

struct Iq2XsFormat : GridCodes<kIq2XsGrid, true> {
  static constexpr int kScaleDepth = 16;
  GridScale<8> scale_at;

  explicit Iq2XsFormat(const Strip& strip) : GridCodes{strip}, scale_at(strip.part_fp16(4)) {}
  KT_INLINE F32 scale(int i) const { return i % 2 ? scale_at(strip.part32(0), 4 * i) : scale_at(last_word(i / 2), 28); }
};

struct Iq2SFormat : GridCodes<kIq2SGrid, false> {
  static constexpr int kScaleDepth = 16;
  GridScale<8> scale_at;

  explicit Iq2SFormat(const Strip& strip) : GridCodes{strip}, scale_at(strip.part_fp16(8)) {}
  KT_INLINE F32 scale(int i) const { return scale_at(strip.part32(4), 4 * i); }
};

struct Iq3SFormat : GridCodes<kIq3SGrid, false> {
  static constexpr int kScaleDepth = 32;
  GridScale<1> scale_at;

  explicit Iq3SFormat(const Strip& strip) : GridCodes{strip}, scale_at(low_fp16(strip.part32(4))) {}
  KT_INLINE F32 scale(int i) const { return scale_at(strip.part32(4), 16 + 4 * i); }
};

}  // namespace
}  // namespace kt
