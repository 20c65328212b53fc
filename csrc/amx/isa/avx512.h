// The instructions that vector operators cannot spell, on 16 lanes.
#pragma once

#ifdef KT_EMULATE
#include "amx/isa/emulated.h"
#else
// GCC 12 and 13 warn of the deliberately undefined operands inside their own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define KT_LANES 16
#include "amx/isa/vector.h"

namespace kt {
namespace {

// The register block of a product: 24 sums of the 32 registers.
constexpr int kStrips = 4, kBlockRows = 6;

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
KT_INLINE F32 add_product(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }
KT_INLINE I32 dot_i16(I32 sum, U32 a, U32 b) { return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b))); }
// Sums of unsigned times signed bytes.
using ByteSum = uint32_t;
KT_INLINE U32 dot_bytes(U32 sums, U8 a, U32 b) {
  return U32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
// Gives low + 256 * high.
KT_INLINE I32 join_byte_sums(U32 low, U32 high) { return I32(low + (high << 8)); }
// Weights that take a byte's whole range are made unsigned by adding this.
constexpr int kSignedZero = 128;
KT_INLINE U32 dot_wide_bytes(U32 sums, U8 a, U32 b) { return dot_bytes(sums, a, b); }
KT_INLINE U8 shuffle_bytes(U8 table, U8 index) { return U8(_mm512_shuffle_epi8(__m512i(table), __m512i(index))); }
KT_INLINE U16 permute_words(U16 table, U16 index) {
  return U16(_mm512_permutexvar_epi16(__m512i(index), __m512i(table)));
}
KT_INLINE U32 permute_lanes(U32 table, U32 index) {
  return U32(_mm512_permutexvar_epi32(__m512i(index), __m512i(table)));
}
KT_INLINE U32 widen_bytes(const void* from) { return U32(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
KT_INLINE U32 widen_words(const void* from) { return U32(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
KT_INLINE F32 widen_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
KT_INLINE void store_words(void* to, U32 lanes) { store(to, _mm512_cvtepi32_epi16(__m512i(lanes))); }
KT_INLINE F32 low_fp16(U32 lanes) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(lanes))); }
KT_INLINE void store_past_cache(float* to, F32 lanes) { _mm512_stream_ps(to, lanes); }
KT_INLINE void finish_stores() { _mm_sfence(); }

// Looks up nibbles `j` and `j + 4` of each lane; the signed results land in the high byte of each word.
KT_INLINE U32 lookup_nibbles(const int8_t (&values)[16], U32 line, int j) {
  return U32(permute_words(generate<U16>([&](int i) { return values[i % 16] * 256; }), U16(line >> 4 * j)));
}

#ifdef KT_VBMI
KT_INLINE U8 permute_bytes(U8 table, U8 index) { return U8(_mm512_permutexvar_epi8(__m512i(index), __m512i(table))); }
// Each byte is the 8 bits of its 64 that begin where `starts` says, in a ring.
KT_INLINE U8 pick_bytes(U32 bits, U8 starts) {
  return U8(_mm512_multishift_epi64_epi8(__m512i(starts), __m512i(bits)));
}
// The bytes of `set` where those of `tested` have the bit, and of `clear` elsewhere.
KT_INLINE U8 where_bit(U8 tested, uint8_t bit, U8 set, U8 clear) {
  return U8(_mm512_mask_blend_epi8(_mm512_test_epi8_mask(__m512i(tested), __m512i(U8{} + bit)), __m512i(clear),
                                   __m512i(set)));
}
// Byte kTo of each 16 bits becomes the other byte of those in `from`.
template <int kTo>
KT_INLINE U8 with_neighbours(U8 into, U8 from) {
  const U8 index = generate<U8>([](int i) { return i % 16 ^ 1; });
  return U8(_mm512_mask_shuffle_epi8(__m512i(into), 0x5555555555555555ull << kTo, __m512i(from), __m512i(index)));
}
// Reads a table that repeats every 16 bytes at the low nibble of each byte.
KT_INLINE U8 by_low_nibbles(U8 table, U32 bytes) { return permute_bytes(table, U8(bytes)); }
#else
KT_INLINE U8 by_low_nibbles(U8 table, U32 bytes) { return shuffle_bytes(table, U8(bytes) & 15); }
#endif

#ifdef KT_BF16_DOT
KT_INLINE F32 dot_bf16(F32 sum, U32 a, U32 b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#endif

}  // namespace
}  // namespace kt
