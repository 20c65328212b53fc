// Finds the grid points that a strip's indices name. AVX-512 permutes the table in registers, and AVX2 loads each
// point. Gather instructions take half as long again on Zen 4, and many times as long on some of Intel's cores.
#pragma once

#include <array>
#include <bit>

#include "amx/formats/strip.h"
#include "amx/grids.h"

namespace kt {
namespace {

// The indices of a strip.
template <const auto& kGrid>
struct GridIndices {
  static constexpr int kStepWords = 8 / kGrid.kWidth, kHighBits = std::countr_zero(kGrid.kEntries / 256u);
  Strip strip;

  static constexpr int line(int step, int word) { return step * (kStepWords + 1) + word; }
  KT_INLINE U32 low(int step, int word) const { return strip.line(line(step, word)); }
  // The upper bits lie at the bottom of each byte, under bits that mean nothing.
  KT_INLINE U32 high(int step, int word) const {
    return kHighBits ? strip.part32(0) >> (step * kStepWords + word) * kHighBits : U32{};
  }
  // Those of the even or of the odd bytes.
  KT_INLINE U16 whole(int step, int word, bool odd) const {
    const U16 upper = U16(high(step, word) << (odd ? 0 : 8)) & uint16_t(kGrid.kEntries - 256);
    return upper | (odd ? U16(low(step, word)) >> 8 : U16(low(step, word)) & 0xff);
  }
};

// Each `look_up` gives a step's four octets, with a nibble for each weight. Bits above a level's mean nothing.

#if KT_LANES == 16

// Each point in 16 bits, or one byte of those. IQ2's last four weights take the upper halves of the nibbles.
template <class Element, const auto& kGrid, int kShift = 0>
alignas(64) constexpr auto kShortPoints = [] {
  std::array<Element, kGrid.kEntries> table{};
  for (int i = 0; i < kGrid.kEntries; ++i) table[i] = (kGrid.points[i] | (kGrid.points[i] >> 14 & 0xcccc)) >> kShift;
  return table;
}();

// `choose(entries, second, first)` picks between the results for the two halves of so many entries.
template <int kEntries, class Element, class Vector, class Choose>
KT_INLINE Vector permute_table(const Element* table, Vector indices, Choose choose) {
  if constexpr (kEntries * sizeof(Element) > sizeof(Vector))
    return choose(kEntries, permute_table<kEntries / 2>(table + kEntries / 2, indices, choose),
                  permute_table<kEntries / 2>(table, indices, choose));
#ifdef KT_VBMI
  else
    return permute_bytes(load<Vector>(table), indices);
#else
  else
    return permute_words(load<Vector>(table), indices);
#endif
}

template <const auto& kGrid>
class GridLookup {
 public:
  explicit GridLookup(const Strip& strip) : indices_{strip} {}

  KT_INLINE void look_up(int step, U32 (&octets)[4]) const {
    KT_UNROLL
    for (int i = 0; i < 2 * indices_.kStepWords; ++i) {
      const U32 both = two_points(step, i / 2, i % 2);
      octets[i] = kGrid.kWidth == 4 ? both : select(0xffff, both, both << 14);
      if constexpr (kGrid.kWidth == 8) octets[2 + i] = select(0xffff, both >> 16, both >> 2);
    }
  }

 private:
  // Of a word's even or odd bytes. The compiler shares the work between the two.
  KT_INLINE U32 two_points(int step, int word, bool odd) const {
    constexpr int kEntries = kGrid.kEntries;
#ifdef KT_VBMI
    const U32 low = indices_.low(step, word), high = indices_.high(step, word);
    const auto choose = [&](int entries, U8 second, U8 first) KT_INLINE_LAMBDA {
      const U32 tops = entries == 128 ? low + low : entries == 256 ? low : entries == 512 ? high << 7 : high << 6;
      return by_top_bits(U8(tops), second, first);
    };
    const U32 firsts = U32(permute_table<kEntries>(kShortPoints<uint8_t, kGrid>.data(), U8(low), choose));
    const U32 seconds = U32(permute_table<kEntries>(kShortPoints<uint8_t, kGrid, 8>.data(), U8(low), choose));
    return odd ? select(0x00ff00ff, firsts >> 8, seconds) : select(0x00ff00ff, firsts, seconds << 8);
#else
    const U16 whole = indices_.whole(step, word, odd);
    const auto choose = [&](int entries, U16 second, U16 first)
                            KT_INLINE_LAMBDA { return whole & uint16_t(entries / 2) ? second : first; };
    return U32(permute_table<kEntries>(kShortPoints<uint16_t, kGrid>.data(), whole, choose));
#endif
  }

  GridIndices<kGrid> indices_;
};

#else

template <const auto& kGrid>
class GridLookup {
  using Indices = GridIndices<kGrid>;

 public:
  // Long indices are joined for the whole block at once. Step by step, their loads would wait for all the arithmetic
  // before them, which costs 40% of the speed.
  KT_INLINE explicit GridLookup(const Strip& strip) : low_(strip.codes + 4 * strip.row) {
    if constexpr (Indices::kHighBits > 0) {
      KT_UNROLL
      for (int i = 0; i < kWords; ++i)
        for (const int odd : {0, 1})
          store(whole_[i][odd], Indices{strip}.whole(i / Indices::kStepWords, i % Indices::kStepWords, odd));
      asm("" : "+m"(whole_));  // or GCC extracts each one from its vector
    }
  }

  KT_INLINE void look_up(int step, U32 (&octets)[4]) const {
    KT_UNROLL
    for (int o = 0; o < 4; ++o)
      octets[o] =
          kGrid.kWidth == 8 ? points(step, 0, o) : points(step, o / 2, o % 2) | points(step, o / 2, o % 2 + 2) << 16;
  }

 private:
  static constexpr int kWords = kBlockDepth / kStepDepth * Indices::kStepWords;

  KT_INLINE U32 points(int step, int word, int byte) const {
    const uint8_t* low = low_ + Indices::line(step, word) * kLineBytes + byte;
    const uint16_t* whole = whole_[step * Indices::kStepWords + word][byte % 2] + byte / 2;
    return load_lanes(
        [&](int row) KT_INLINE_LAMBDA { return kGrid.points[Indices::kHighBits ? whole[2 * row] : low[4 * row]]; });
  }

  const uint8_t* low_;
  alignas(kVectorBytes) uint16_t whole_[kWords][2][2 * kLanes];
};

#endif

}  // namespace
}  // namespace kt
