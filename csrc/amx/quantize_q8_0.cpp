// Quantises to q8_0: INT8 with an FP16 scale for each 32 weights.
#include <immintrin.h>

#include <algorithm>
#include <bit>

#include "amx/quantize.h"
#include "amx/require.h"

namespace kt {
namespace {

__attribute__((target("avx2,f16c"))) void quantize_steps(const __m128i* weights, size_t steps, __m256i* codes,
                                                         uint16_t* scales) {
  constexpr int kVectors = kStepDepth / 8;
  for (size_t step = 0; step < steps; ++step, weights += kVectors) {
    // The bits of BF16 have the order of the magnitudes, with NaN above all.
    __m128i most = {};
    for (int i = 0; i < kVectors; ++i)
      most = _mm_max_epu16(most, _mm_loadu_si128(weights + i) & _mm_set1_epi16(0x7fff));
    const float largest = std::bit_cast<float>(~_mm_cvtsi128_si32(_mm_minpos_epu16(~most)) << 16);
    // The scale is rounded up, so that no code is clipped even where it is subnormal.
    scales[step] = std::max<uint16_t>(1, _cvtss_sh(largest / 127, _MM_FROUND_TO_POS_INF));
    KT_REQUIRE(scales[step] < 0x7c00, "a weight is NaN or too large");
    const float inverse = 1 / _cvtsh_ss(scales[step]);
    __m256i whole[kVectors];
    for (int i = 0; i < kVectors; ++i) {
      const __m256i bits = _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(weights + i)), 16);
      whole[i] = _mm256_cvtps_epi32(_mm256_castsi256_ps(bits) * inverse);
    }
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
    _mm256_storeu_si256(codes + step, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
}

}  // namespace

void quantize_q8_0(const uint16_t* weights, size_t steps, uint8_t* codes, uint16_t* scales) {
  KT_REQUIRE(__builtin_cpu_supports("avx2"), "changing formats needs a CPU with AVX2");
  quantize_steps(reinterpret_cast<const __m128i*>(weights), steps, reinterpret_cast<__m256i*>(codes), scales);
}

}  // namespace kt
