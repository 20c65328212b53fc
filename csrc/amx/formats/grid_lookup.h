// Finds the grid points that a strip's indices name. AVX-512 permutes the table in registers, and AVX2 loads each
// point. With gather instructions, a product takes up to 2.5 times as long on Zen 4. On Sapphire Rapids, iq2_s is as
// fast, and the others take up to 1.6 times as long.
#pragma once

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
  static constexpr int first_high_bit(int step, int word) { return (step * kStepWords + word) * kHighBits; }

  // Those of a word's even or odd bytes, with their upper bits.
  KT_INLINE U16 whole(int step, int word, bool odd) const {
    const U16 low = U16(strip.line(line(step, word)));
    const U32 high = kHighBits ? strip.part32(0) >> first_high_bit(step, word) : U32{};
    return (U16(odd ? high : high << 8) & uint16_t(kGrid.kEntries - 256)) | (odd ? low >> 8 : low & 0xff);
  }
};

// Each `look_up` gives a step's four octets, with a nibble for each weight, whose level begins at bit kLevelBit.
// Its other bits mean nothing.

#if KT_LANES == 8

template <const auto& kGrid>
class GridLookup : public GridIndices<kGrid> {
  using Indices = GridIndices<kGrid>;

 public:
  static constexpr int kLevelBit = 0;

  // Long indices are joined for the whole block at once. Step by step, their loads would wait for all the arithmetic
  // before them, which costs 40% of the speed.
  KT_INLINE explicit GridLookup(const Strip& strip) : Indices{strip} {
    if constexpr (Indices::kHighBits > 0) {
      KT_UNROLL
      for (int i = 0; i < kWords; ++i)
        for (const int odd : {0, 1})
          store(whole_[i][odd], this->whole(i / Indices::kStepWords, i % Indices::kStepWords, odd));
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
    const uint8_t* low = this->strip.codes + 4 * this->strip.row + Indices::line(step, word) * kLineBytes + byte;
    const uint16_t* whole = whole_[step * Indices::kStepWords + word][byte % 2] + byte / 2;
    return load_lanes(
        [&](int row) KT_INLINE_LAMBDA { return kGrid.points[Indices::kHighBits ? whole[2 * row] : low[4 * row]]; });
  }

  alignas(kVectorBytes) uint16_t whole_[kWords][2][2 * kLanes];
};

#else

template <const auto& kGrid>
class GridLookup : public GridIndices<kGrid> {
 public:
  explicit GridLookup(const Strip& strip) : GridIndices<kGrid>{strip} {}

  KT_INLINE void look_up(int step, U32 (&octets)[4]) const {
    KT_UNROLL
    for (int i = 0; i < 2 * this->kStepWords; ++i) {
      const U32 both = two_points(step, i / 2, i % 2);
      octets[i] = kGrid.kWidth == 4 ? both : widen(both, 0);
      if constexpr (kGrid.kWidth == 8) octets[2 + i] = widen(both, 16);
    }
  }

#ifdef KT_VBMI
  static constexpr int kLevelBit = kGrid.kWidth == 4;

 private:
  // Of a word's even or odd bytes. The compiler shares the lookups between the two.
  KT_INLINE U32 two_points(int step, int word, bool odd) const {
    const U8 firsts = read<kGrid.kEntries>(kGrid.firsts, step, word);
    const U8 seconds = kGrid.kEntries > 256 ? firsts + low_bytes(step, word) : read<256>(kGrid.seconds, step, word);
    return U32(odd ? with_neighbours<0>(seconds, firsts) : with_neighbours<1>(firsts, seconds));
  }

  KT_INLINE U8 low_bytes(int step, int word) const { return U8(this->strip.line(this->line(step, word))); }

  template <int kEntries>
  KT_INLINE U8 read(const uint8_t* table, int step, int word) const {
    if constexpr (kEntries > 256) {
      const uint8_t bit = kEntries / 512 << this->first_high_bit(step, word);
      return where_bit(U8(this->strip.part32(0)), bit, read<kEntries / 2>(table + kEntries / 2, step, word),
                       read<kEntries / 2>(table, step, word));
    } else {
      const U8 low = low_bytes(step, word);
      U8 found = permute_bytes(load<U8>(table), low);
      KT_UNROLL
      for (int first = 64; first < 256; first += 64)
        found = low >= uint8_t(first) ? permute_bytes(load<U8>(table + first), low) : found;
      return found;
    }
  }

  // The octet of the IQ2 point at this bit.
  static KT_INLINE U32 widen(U32 both, int bit) {
    return U32(pick_bytes(both, generate<U8>([&](int i) { return i / 4 % 2 * 32 + bit + i % 2 * 8 + (i & 2); })));
  }
#else
  static constexpr int kLevelBit = 0;

 private:
  KT_INLINE U32 two_points(int step, int word, bool odd) const {
    return U32(read<kGrid.kEntries>(kShortPoints<kGrid>.data(), this->whole(step, word, odd)));
  }

  template <int kEntries>
  static KT_INLINE U16 read(const uint16_t* table, U16 indices) {
    constexpr uint16_t kHalf = kEntries / 2;
    if constexpr (kHalf == kLanes)
      return permute_words(load<U16>(table), indices);
    else
      return indices & kHalf ? read<kHalf>(table + kHalf, indices) : read<kHalf>(table, indices);
  }

  static KT_INLINE U32 widen(U32 both, int bit) { return select(0xffff, both >> bit, bit ? both >> 2 : both << 14); }
#endif
};

#endif

}  // namespace
}  // namespace kt
