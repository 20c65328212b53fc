#include "amx/quantize.h"

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "amx/decode.h"
#include "amx/require.h"

#define KT_AVX2 __attribute__((target("avx2,fma")))

namespace kt {
namespace {

constexpr int kStep = 32, kVectors = 4;
// Searching scales takes the RMS error on Granite's experts from 2.63% to 2.55% in FP8, and from 11.6% to 11.3% in
// MXFP4. INT8 does without: 16 candidates would take it from 0.89% to 0.88%.
constexpr int kFp8Candidates = 4;
using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

struct Rounded {
  Floats value;
  Ints code;
};

// A sign, then exponent and fraction, with subnormals below 2^kLeastExponent. Ties go to even; excess is clipped.
template <int kBits, int kFractionBits, int kLeastExponent, int kLargestValue>
struct Minifloat {
  static constexpr float kLargest = kLargestValue;

  KT_AVX2 static Rounded round(Floats x) {
    constexpr int kLeast = (127 + kLeastExponent) << 23, kDropped = 23 - kFractionBits;
    const Ints sign = Ints(x) & INT32_MIN;
    const Floats magnitude = _mm256_min_ps(Floats(Ints(x) ^ sign), _mm256_set1_ps(kLargest));
    const Ints exponent = Ints(_mm256_max_epi32(__m256i(Ints(magnitude) & 0x7f800000), _mm256_set1_epi32(kLeast)));
    // The last bit of `big` is worth one step of the format, so the addition rounds and its low bits count steps.
    const Floats big = Floats(exponent + (kDropped << 23)), sum = magnitude + big;
    const Ints code = Ints(sum) - Ints(big) + ((exponent - kLeast) >> kDropped);
    return {Floats(Ints(sum - big) | sign), code | (sign >> 31 & 1 << (kBits - 1))};
  }
};
using E4m3 = Minifloat<8, 3, -6, 448>;
using E2m1 = Minifloat<4, 1, 0, 6>;

struct Int8 {
  static constexpr float kLargest = 127;

  KT_AVX2 static Rounded round(Floats x) {
    const __m256i whole = _mm256_cvtps_epi32(x);
    return {_mm256_cvtepi32_ps(whole), Ints(whole) & 0xff};
  }
};

KT_AVX2 float total(Floats x) {
  __m128 sum = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}

// As BF16 bits, whose order is that of the magnitudes, with NaN above all.
KT_AVX2 int largest_magnitude(const uint16_t* weights, int count) {
  __m128i most = {};
  for (int i = 0; i < count; i += 8)
    most = _mm_max_epu16(most, _mm_loadu_si128(reinterpret_cast<const __m128i*>(weights + i)) & _mm_set1_epi16(0x7fff));
  const int bits = ~_mm_cvtsi128_si32(_mm_minpos_epu16(~most)) & 0xffff;
  KT_REQUIRE(bits < 0x7f80, "a weight is NaN or infinite");
  return bits;
}

// 32 weights under one scale. The sums of squares are in units of that scale, so they cannot overflow.
struct Step {
  __m256i codes;  // a byte each
  Floats error, size;
};

template <class Element>
KT_AVX2 inline Step round_step(const uint16_t* weights, float inverse_scale) {
  Step step{};
  __m256i codes[kVectors];
  for (int i = 0; i < kVectors; ++i) {
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(weights) + i);
    const Floats x = Floats(Ints(_mm256_cvtepu16_epi32(bits)) << 16) * inverse_scale;
    const Rounded rounded = Element::round(x);
    step.error = _mm256_fmadd_ps(x - rounded.value, x - rounded.value, step.error);
    step.size = _mm256_fmadd_ps(x, x, step.size);
    codes[i] = __m256i(rounded.code);
  }
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packus_epi32(codes[0], codes[1]), _mm256_packus_epi32(codes[2], codes[3]));
  step.codes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  return step;
}

void add(Loss& loss, float error, float size, double scale) {
  loss.error += error * scale * scale;
  loss.size += size * scale * scale;
}

struct RowSums {
  float error, size;
};

template <class Element, bool kStores>
KT_AVX2 RowSums round_row(const uint16_t* weights, int depth, float factor, uint8_t* codes) {
  Floats error = {}, size = {};
  for (int k = 0; k < depth; k += kStep) {
    const Step step = round_step<Element>(weights + k, 1 / factor);
    error += step.error;
    if constexpr (kStores) {
      size += step.size;
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes + k), step.codes);
    }
  }
  return {total(error), total(size)};
}

// Starts from the factor that makes a row's largest weight the largest code, and tries `candidates` of them spread
// over one octave. Floating-point codes lose nothing by a larger factor, and some put more weights near a code.
template <class Element>
KT_AVX2 Loss quantize_rows(const uint16_t* weights, int rows, int depth, int candidates, uint8_t* codes,
                           float* factors) {
  constexpr float kLeastFactor = 0x1p-100f;  // a row of zeros needs one that has an inverse
  Loss loss;
  for (int row = 0; row < rows; ++row, weights += depth, codes += depth) {
    const float largest = std::bit_cast<float>(largest_magnitude(weights, depth) << 16);
    const float tightest = std::max(largest / Element::kLargest, kLeastFactor);
    float best = tightest, least_error = INFINITY;
    for (int i = 0; candidates > 1 && i < candidates; ++i) {
      const float stretch = 1 + float(i) / candidates;
      const float error =
          round_row<Element, false>(weights, depth, tightest * stretch, codes).error * stretch * stretch;
      if (error < least_error) best = tightest * stretch, least_error = error;
    }
    const RowSums sums = round_row<Element, true>(weights, depth, factors[row] = best, codes);
    add(loss, sums.error, sums.size, best);
  }
  return loss;
}

float e8m0_value(int byte) { return std::bit_cast<float>(byte << 23); }

// Tries the MX standard's scale, which may clip a group's largest weights, and twice that, which never does.
KT_AVX2 Loss quantize_groups(const uint16_t* weights, size_t groups, uint8_t* codes, uint8_t* scales) {
  constexpr int kLeastScale = 2, kLargestScale = 252;  // the bytes that every kernel decodes exactly
  Loss loss;
  for (size_t group = 0; group < groups; ++group, weights += kStep, codes += kStep / 2) {
    const int standard = std::clamp((largest_magnitude(weights, kStep) >> 7) - 2, kLeastScale, kLargestScale - 1);
    const Step fine = round_step<E2m1>(weights, e8m0_value(254 - standard));
    const Step coarse = round_step<E2m1>(weights, e8m0_value(253 - standard));
    const float fine_error = total(fine.error), coarse_error = 4 * total(coarse.error);
    const bool doubled = coarse_error < fine_error;
    scales[group] = standard + doubled;
    const __m256i chosen = _mm256_blendv_epi8(fine.codes, coarse.codes, _mm256_set1_epi8(-doubled));
    const __m256i pairs = _mm256_maddubs_epi16(chosen, _mm256_set1_epi16(0x1001));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(codes),
                     _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
    add(loss, std::min(fine_error, coarse_error), total(fine.size), e8m0_value(standard));
  }
  return loss;
}

KT_AVX2 Loss expand_rows(const Encoding& encoding, const Source& matrix, uint16_t* out) {
  std::vector<float> values(matrix.depth);
  Loss loss;
  for (int row = 0; row < matrix.rows; ++row) {
    decode_row(encoding, matrix, row, values.data());
    Floats error = {}, size = {};
    for (int k = 0; k < matrix.depth; k += 8, out += 8) {
      const Floats x = _mm256_loadu_ps(&values[k]);
      const Words rounded = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
      const Floats change = x - Floats(rounded << 16);
      error = _mm256_fmadd_ps(change, change, error);
      size = _mm256_fmadd_ps(x, x, size);
      const __m256i halves = __m256i(rounded);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out),
                       _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
    }
    add(loss, total(error), total(size), 1);
  }
  KT_REQUIRE(std::isfinite(loss.size), "a weight is NaN or too large");
  return loss;
}

void check(int depth) {
  KT_REQUIRE(depth % kStep == 0, "a matrix's depth must be a multiple of 32");
  require_avx2();
}

}  // namespace

void require_avx2() {
  KT_REQUIRE(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), "changing formats needs a CPU with AVX2");
}

Loss quantize_fp8(const uint16_t* weights, int rows, int depth, uint8_t* codes, float* factors) {
  check(depth);
  return quantize_rows<E4m3>(weights, rows, depth, kFp8Candidates, codes, factors);
}

Loss quantize_int8(const uint16_t* weights, int rows, int depth, uint8_t* codes, float* factors) {
  check(depth);
  return quantize_rows<Int8>(weights, rows, depth, 1, codes, factors);
}

Loss quantize_mxfp4(const uint16_t* weights, int rows, int depth, uint8_t* codes, uint8_t* scales) {
  check(depth);
  return quantize_groups(weights, size_t(rows) * depth / kStep, codes, scales);
}

Loss expand(const Encoding& encoding, const Source& matrix, uint16_t* weights) {
  check(matrix.depth);
  return expand_rows(encoding, matrix, weights);
}

}  // namespace kt
