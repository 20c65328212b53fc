// GGUF's grid formats. An index picks the magnitudes of 8 weights (IQ2) or 4 (IQ3) from a grid; bits give the signs.
//
// A step is four octets of weights. Its first words hold the indices' low bytes: for IQ2 one word, octet by octet; for
// IQ3 two, each with its quads in the order 0, 2, 1, 3. Bit 4p + o of its last word signs weight p of octet o.
// Where an octet's signs are even in number, that word has their 7 running parities, and a scale as its top nibble.
//
// In a record's word `high`, byte j has the upper bits of all the indices that lie in byte j of their words.
//   iq2_xxs, iq3_xxs   d
//   iq2_xs             high, whose byte j also has the scale of step j's second half as its top nibble; d
//   iq2_s              high; 8 scales; d
//   iq3_s              high; d; 4 scales
// A scale is a nibble s, and a weight is d (2s + 1) times its signed level: over 8 in IQ2, and over 2 in iq3_xxs.
#pragma once

#include <array>
#include <cstdint>

#include "amx/encoding.h"

namespace kt {

template <int kEntryCount, int kWeights>
struct Grid {
  static constexpr int kEntries = kEntryCount, kWidth = kWeights;
  alignas(64) uint8_t firsts[kEntries], seconds[kEntries];  // each point as two bytes, which grid_tables.py explains
  uint8_t levels[8];                                        // the magnitudes, with no common factor
  uint32_t points[kEntries];                                // a nibble for each weight, which names its level
  uint16_t indices[kEntries];                               // ours, for each of GGUF's
};

#include "grid_tables.h"  // made by grid_tables.py

// Each point in 16 bits. IQ2's last four weights take the upper halves of the nibbles.
template <const auto& kGrid>
alignas(64) constexpr auto kShortPoints = [] {
  std::array<uint16_t, kGrid.kEntries> table{};
  for (int i = 0; i < kGrid.kEntries; ++i) table[i] = kGrid.points[i] | (kGrid.points[i] >> 14 & 0xcccc);
  return table;
}();

template <class Words>
constexpr Words signs_from_parities(const Words& word) {
  return (word & 0x0fffffff) ^ word << 4;
}

// Turns one of GGUF's blocks into two groups.
template <Format kFormat>
void transcode_grid(const uint8_t* block, uint8_t* codes, uint8_t* scales);

// The values of a group's 128 weights, which a float holds exactly.
void decode_grid(Format format, const uint8_t* codes, const uint8_t* record, float* out);

}  // namespace kt
