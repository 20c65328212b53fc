// A software model of the AVX-512 and AMX intrinsics that the kernels use, so that any host can test those sources.
// It follows Intel's pseudocode, including the flushing of BF16 denormals. It is built for tests only.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

using __m128i = long long __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512bh = short __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));

template <class Element, class Vector>
Element at(const Vector& vector, int i) {
  Element element;
  memcpy(&element, reinterpret_cast<const char*>(&vector) + i * sizeof element, sizeof element);
  return element;
}

template <class Vector, class Element, class Function>
__attribute__((noinline)) Vector each(Function function) {
  Element elements[sizeof(Vector) / sizeof(Element)];
  for (size_t i = 0; i < sizeof(Vector) / sizeof(Element); ++i) elements[i] = function(i);
  Vector vector;
  memcpy(&vector, elements, sizeof vector);
  return vector;
}

inline float flushed(float value) { return std::fabs(value) < 0x1p-126f ? std::copysign(0.f, value) : value; }
inline float bf16_value(uint16_t bits) { return flushed(std::bit_cast<float>(uint32_t(bits) << 16)); }
inline float add_product(float sum, uint16_t a, uint16_t b) {
  return flushed(std::fma(bf16_value(a), bf16_value(b), flushed(sum)));
}

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return each<__m512, float>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
inline __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  const auto product = [&](int i) { return uint32_t(at<int16_t>(a, i) * at<int16_t>(b, i)); };
  return each<__m512i, uint32_t>([&](int i) { return at<uint32_t>(sum, i) + product(2 * i) + product(2 * i + 1); });
}
inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  return each<__m512i, uint32_t>([&](int i) {
    uint32_t total = at<uint32_t>(sum, i);
    for (int byte = 4 * i; byte < 4 * i + 4; ++byte) total += at<uint8_t>(a, byte) * at<int8_t>(b, byte);
    return total;
  });
}
inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  return each<__m512, float>(
      [&](int i) { return add_product(add_product(sum[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]); });
}
inline __m512i _mm512_mask_shuffle_epi8(__m512i kept, uint64_t mask, __m512i table, __m512i index) {
  return each<__m512i, uint8_t>([&](int i) -> uint8_t {
    if (!(mask >> i & 1)) return at<uint8_t>(kept, i);
    const uint8_t from = at<uint8_t>(index, i);
    return from & 0x80 ? 0 : at<uint8_t>(table, (i & 48) + (from & 15));
  });
}
inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i index) {
  return _mm512_mask_shuffle_epi8(table, ~uint64_t(0), table, index);
}
inline __m512i _mm512_permutex2var_epi8(__m512i first, __m512i index, __m512i second) {
  return each<__m512i, uint8_t>([&](int i) {
    const uint8_t from = at<uint8_t>(index, i);
    return at<uint8_t>(from & 64 ? second : first, from & 63);
  });
}
inline __m512i _mm512_permutexvar_epi8(__m512i index, __m512i table) {
  return each<__m512i, uint8_t>([&](int i) { return at<uint8_t>(table, at<uint8_t>(index, i) & 63); });
}
inline __m512i _mm512_multishift_epi64_epi8(__m512i starts, __m512i bits) {
  return each<__m512i, uint8_t>([&](int i) { return std::rotr(at<uint64_t>(bits, i / 8), at<uint8_t>(starts, i)); });
}
inline uint64_t _mm512_test_epi8_mask(__m512i a, __m512i b) {
  uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) mask |= uint64_t((at<uint8_t>(a, i) & at<uint8_t>(b, i)) != 0) << i;
  return mask;
}
inline __m512i _mm512_mask_blend_epi8(uint64_t mask, __m512i clear, __m512i set) {
  return each<__m512i, uint8_t>([&](int i) { return at<uint8_t>(mask >> i & 1 ? set : clear, i); });
}
inline __m512i _mm512_permutexvar_epi16(__m512i index, __m512i table) {
  return each<__m512i, uint16_t>([&](int i) { return at<uint16_t>(table, at<uint16_t>(index, i) & 31); });
}
inline __m512i _mm512_permutexvar_epi32(__m512i index, __m512i table) {
  return each<__m512i, uint32_t>([&](int i) { return at<uint32_t>(table, at<uint32_t>(index, i) & 15); });
}
inline __m512i _mm512_subs_epu16(__m512i a, __m512i b) {
  return each<__m512i, uint16_t>([&](int i) {
    const int difference = at<uint16_t>(a, i) - at<uint16_t>(b, i);
    return difference < 0 ? 0 : difference;
  });
}
inline __m512i _mm512_cvtepu8_epi32(__m128i bytes) {
  return each<__m512i, uint32_t>([&](int i) { return at<uint8_t>(bytes, i); });
}
inline __m512i _mm512_cvtepu16_epi32(__m256i words) {
  return each<__m512i, uint32_t>([&](int i) { return at<uint16_t>(words, i); });
}
inline __m256i _mm512_cvtepi32_epi16(__m512i lanes) {
  return each<__m256i, uint16_t>([&](int i) { return at<uint32_t>(lanes, i); });
}
inline __m512 _mm512_cvtph_ps(__m256i halves) {
  return each<__m512, float>([&](int i) {
    const int bits = at<uint16_t>(halves, i), exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float special = fraction ? NAN : INFINITY;
    const float size = exponent ? std::ldexp(1024.f + fraction, exponent - 25) : std::ldexp(float(fraction), -24);
    return (bits >> 15 ? -1 : 1) * (exponent == 31 ? special : size);
  });
}
inline void _mm512_stream_ps(float* to, __m512 lanes) {
  if (uintptr_t(to) % 64) abort();
  memcpy(to, &lanes, sizeof lanes);
}
inline void _mm_sfence() {}

// Only rows of 64 bytes are modelled. Like the hardware, it faults on tiles that are not configured or do not match.
struct TileState {
  bool configured = false;
  uint8_t rows[8];
  uint16_t words[8][16][32];
};
thread_local TileState tile_state;

inline auto& tile_words(int tile) {
  if (!tile_state.configured) abort();
  return tile_state.words[tile];
}
inline void _tile_loadconfig(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  for (int tile = 0; tile < 8; ++tile)
    if (bytes[0] != 1 || bytes[16 + 2 * tile] != 64 || bytes[48 + tile] < 1 || bytes[48 + tile] > 16) abort();
  tile_state = {true, {}, {}};
  memcpy(tile_state.rows, bytes + 48, sizeof tile_state.rows);
}
inline void _tile_release() { tile_state.configured = false; }
inline void _tile_zero(int tile) { memset(tile_words(tile), 0, 1024); }
inline void _tile_loadd(int tile, const void* from, size_t stride) {
  for (int row = 0; row < tile_state.rows[tile]; ++row)
    memcpy(tile_words(tile)[row], static_cast<const char*>(from) + row * stride, 64);
}
inline void _tile_stream_loadd(int tile, const void* from, size_t stride) { _tile_loadd(tile, from, stride); }
inline void _tile_stored(int tile, void* to, size_t stride) {
  for (int row = 0; row < tile_state.rows[tile]; ++row)
    memcpy(static_cast<char*>(to) + row * stride, tile_words(tile)[row], 64);
}
inline void _tile_dpbf16ps(int sums, int left, int right) {
  if (sums == left || sums == right || left == right) abort();
  if (tile_state.rows[sums] != tile_state.rows[left] || tile_state.rows[right] != 16) abort();
  const auto &a = tile_words(left), &b = tile_words(right);
  for (int row = 0; row < tile_state.rows[sums]; ++row) {
    float sum[16];
    memcpy(sum, tile_words(sums)[row], sizeof sum);
    for (int k = 0; k < 32; ++k)
      for (int n = 0; n < 16; ++n) sum[n] = add_product(sum[n], a[row][k], b[k / 2][2 * n + k % 2]);
    memcpy(tile_words(sums)[row], sum, sizeof sum);
  }
}

}  // namespace
