// Tiles, and the vector instructions that every CPU with tiles has.
// The compiler does not know which memory tile instructions read: `publish` it first, or stores to it may vanish.
#pragma once

#include "amx/isa/avx512.h"

namespace kt {
namespace {

constexpr int kTileRows = 16, kTileBytes = kTileRows * kLineBytes;

// Configured for each task: in the runner, torch may use the same thread's tiles in between.
struct TileScope {
  // Tiles 0 to 5, the sums and the inputs, get so many rows: short tiles are faster.
  explicit TileScope(int rows = kTileRows) {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile)
      config.row_bytes[tile] = kLineBytes, config.rows[tile] = tile < 6 ? rows : kTileRows;
    publish(&config);
    _tile_loadconfig(&config);
  }
  ~TileScope() { _tile_release(); }
};

// Reads a table of 128 bytes at the low 7 bits of each index.
KT_INLINE U8 lookup_bytes(U8 first, U8 second, U8 index) {
  return U8(_mm512_permutex2var_epi8(__m512i(first), __m512i(index), __m512i(second)));
}
KT_INLINE U16 subtract_to_zero(U16 a, U16 b) { return U16(_mm512_subs_epu16(__m512i(a), __m512i(b))); }
// Each lane of `into`, with its byte kTo replaced by that lane's byte `from` of `bytes`.
template <int kTo>
KT_INLINE U32 insert_byte(U32 into, U8 bytes, int from) {
  if (from == kTo) return select(0xffu << 8 * kTo, U32(bytes), into);
  const U8 index = generate<U8>([&](int i) { return i % 16 / 4 * 4 + from; });
  return U32(_mm512_mask_shuffle_epi8(__m512i(into), 0x1111111111111111ull << kTo, __m512i(bytes), __m512i(index)));
}
// Each lane gets the high word of `low` below the high word of `high`.
KT_INLINE U32 join_high_words(U32 low, U32 high) {
  const U8 index = generate<U8>([](int i) { return (i + 2) % 16; });
  return U32(_mm512_mask_shuffle_epi8(__m512i(high), 0x3333333333333333, __m512i(low), __m512i(index)));
}

}  // namespace
}  // namespace kt
