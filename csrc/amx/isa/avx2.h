// The instructions that vector operators cannot spell, on 8 lanes.
#pragma once

#include <immintrin.h>

#define KT_LANES 8
#include "amx/isa/vector.h"

namespace kt {
namespace {

// The register block of a product: 12 sums of the 16 registers.
constexpr int kStrips = 2, kBlockRows = 6;

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
// An FMA that leaves the sum in its register. With 12 sums, GCC would move them around, and spill.
KT_INLINE F32 add_product(F32 sum, F32 a, F32 b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
KT_INLINE I32 dot_i16(I32 sum, U32 a, U32 b) {
  sum += I32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sum));  // or GCC reorders the additions into a tree, and spills
  return sum;
}
// Sums of unsigned times signed bytes, in two halves for each lane. They may wrap, as long as their results fit.
using ByteSum = uint16_t;
KT_INLINE U32 dot_bytes(U32 sums, U8 a, U32 b) {
  sums = U32(U16(sums) + U16(_mm256_maddubs_epi16(__m256i(a), __m256i(b))));
  asm("" : "+x"(sums));
  return sums;
}
// Gives low + 256 * high.
KT_INLINE I32 join_byte_sums(U32 low, U32 high) {
  return dot_i16(I32(_mm256_madd_epi16(__m256i(low), __m256i(U16{} + 1))), high, U32(U16{} + 256));
}
// Weights that take a byte's whole range stay signed, and lend their signs to the inputs.
constexpr int kSignedZero = 0;
KT_INLINE U32 dot_wide_bytes(U32 sums, U8 a, U32 b) {
  return dot_bytes(sums, U8(_mm256_abs_epi8(__m256i(a))), U32(_mm256_sign_epi8(__m256i(b), __m256i(a))));
}
KT_INLINE U8 shuffle_bytes(U8 table, U8 index) { return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(index))); }
// Reads a table that repeats every 16 bytes at the low nibble of each byte.
KT_INLINE U8 by_low_nibbles(U8 table, U32 bytes) { return shuffle_bytes(table, U8(bytes) & 15); }
KT_INLINE U32 permute_lanes(U32 table, U32 index) {
  return U32(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(index)));
}
// Lane i is `lane(i)`, which should be a load: the load unit broadcasts, and a blend runs on any port.
template <int kLast = kLanes - 1, class Function>
KT_INLINE U32 load_lanes(Function lane) {
  const __m256i all = _mm256_set1_epi32(lane(kLast));
  if constexpr (kLast == 0)
    return U32(all);
  else
    return U32(_mm256_blend_epi32(__m256i(load_lanes<kLast - 1>(lane)), all, 1 << kLast));
}
KT_INLINE U32 widen_bytes(const void* from) { return U32(_mm256_cvtepu8_epi32(__m128i{load<long long>(from), 0})); }
KT_INLINE U32 widen_words(const void* from) { return U32(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
KT_INLINE F32 widen_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
// Every lane must be below 65536.
KT_INLINE void store_words(void* to, U32 lanes) {
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(lanes)), _mm256_extracti128_si256(__m256i(lanes), 1)));
}
KT_INLINE F32 low_fp16(U32 lanes) {
  uint16_t halves[kLanes];
  store_words(halves, lanes & 0xffff);
  return widen_halves(halves);
}
KT_INLINE void store_past_cache(float* to, F32 lanes) { _mm256_stream_ps(to, lanes); }
KT_INLINE void finish_stores() { _mm_sfence(); }

// Looks up nibbles `j` and `j + 4` of each lane; the signed results land in the high byte of each word.
KT_INLINE U32 lookup_nibbles(const int8_t (&values)[16], U32 line, int j) {
  const U8 table = generate<U8>([&](int i) { return values[i % 16]; });
  const U16 both = U16(shuffle_bytes(table, U8(line >> 4 * (j % 2)) & 15));
  return U32(j < 2 ? both << 8 : both & 0xff00);
}

}  // namespace
}  // namespace kt
