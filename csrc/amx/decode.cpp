#include "amx/decode.h"

#include <algorithm>
#include <cmath>

#include "amx/grids.h"
#include "amx/layout.h"
#include "amx/planes.h"

namespace kt {
namespace {

constexpr int kRunDepth = 16;  // no scale spans less

// A run's weights are scale * (code's value) - offset.
template <class T>
struct Affine {
  T scale, offset = 0;
};

constexpr float kE2m1[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.f, -.5, -1, -1.5, -2, -3, -4, -6};

// For each byte, the values of its two nibbles.
constexpr auto pairs_of(auto value) {
  std::array<std::array<float, 2>, 256> pairs{};
  for (int byte = 0; byte < 256; ++byte) pairs[byte] = {value(byte & 15), value(byte >> 4)};
  return pairs;
}
constexpr auto kE2m1Pairs = pairs_of([](int code) { return kE2m1[code]; });
constexpr auto kIntegerPairs = pairs_of([](int code) { return float(code); });

float bf16_value(const uint8_t* bytes) { return std::bit_cast<float>(read_at<uint16_t>(bytes) << 16); }
float f16_value(const uint8_t* bytes) { return half_value(read_at<uint16_t>(bytes)); }
float e8m0_value(int byte) { return byte == 0xff ? NAN : byte ? std::bit_cast<float>(byte << 23) : 0x1p-127f; }
// It chooses by masks, so that a loop of it becomes vector code.
float e4m3_value(uint8_t code) {
  const int32_t bits = code & 0x7f, is_small = -(bits < 8), is_nan = -(bits == 0x7f);
  const int32_t small = std::bit_cast<int32_t>(bits / 512.f), normal = (bits << 20) + (120 << 23);
  return std::bit_cast<float>((small & is_small) | (normal & ~is_small) | is_nan | (code & 0x80) << 24);
}
int byte_of(uint32_t word, int byte) { return word >> 8 * byte & 0xff; }

// The values of the codes of a block, or of what is left of one.
void decode_codes(Format format, int bits, const uint8_t* codes, int count, float* __restrict out) {
  const auto bytes = [&](auto value) {
    for (int k = 0; k < count; ++k) out[k] = value(codes[k]);
  };
  const auto nibbles = [&](const auto& pairs) {
    for (int k = 0; k < count / 2; ++k) memcpy(out + 2 * k, &pairs[codes[k]], sizeof pairs[0]);
  };
  if (format == Format::kFp8 || format == Format::kFp8Block)
    return bytes([](uint8_t code) { return e4m3_value(code); });
  if (bits == 8) return bytes([](int8_t code) { return code; });
  if (format == Format::kMxfp4 || format == Format::kNvfp4) return nibbles(kE2m1Pairs);
  if (format == Format::kInt4 || format == Format::kUint4) return nibbles(kIntegerPairs);
  if (format == Format::kBf16) {
    for (int k = 0; k < count; ++k) out[k] = bf16_value(codes + 2 * k);
    return;
  }

  constexpr decltype(&read_step<2>) kReaders[] = {read_step<2>, read_step<3>, read_step<4>, read_step<5>, read_step<6>};
  Quads steps[kBlockDepth / kStepDepth];
  for (int step = 0; step < count / kStepDepth; ++step) steps[step] = kReaders[bits - 2](codes + step * 4 * bits);
  codes = reinterpret_cast<const uint8_t*>(steps);
  if (format == Format::kIq4Nl || format == Format::kIq4Xs) return bytes([](uint8_t code) { return kIq4Values[code]; });
  bytes([](uint8_t code) { return code; });
}

// What must come off each code first, so that the scale multiplies a small integer.
int zero_point(const Encoding& encoding, const uint8_t* record) {
  switch (encoding.format) {
      // clang-format off
    case Format::kUint4: return record[encoding.int4_scale == ScaleType::kF32 ? 4 : 2];
    case Format::kQ2_0: return 1;
    case Format::kQ3K: return 4;
    case Format::kInt4: case Format::kQ4_0: return 8;
    case Format::kQ5_0: return 16;
    case Format::kQ6K: return 32;
    default: return 0;
      // clang-format on
  }
}

// Of the `run`-th 16 weights of the group that has this record.
template <class T>
Affine<T> affine_of(const Encoding& encoding, const uint8_t* record, int run) {
  const auto half = [&](int at) { return T(f16_value(record + at)); };
  switch (encoding.format) {
    case Format::kBf16:
    case Format::kFp8:
    case Format::kInt8:
      return {1};
    case Format::kFp8Block:
      return {read_at<float>(record)};
    case Format::kMxfp4:
      return {e8m0_value(*record)};
    case Format::kNvfp4:
      return {e4m3_value(*record)};
    case Format::kInt4:
    case Format::kUint4:
      if (encoding.int4_scale == ScaleType::kF32) return {read_at<float>(record)};
      return {encoding.int4_scale == ScaleType::kF16 ? half(0) : bf16_value(record)};
    case Format::kQ4_1:
    case Format::kQ5_1:
      return {half(0), -half(2)};
    case Format::kIq4Xs:
      return {half(4) * int8_t(record[run / 2])};
    case Format::kQ2K: {
      const auto nibble = [&](int at) { return record[at + run % 4] >> run / 4 * 4 & 15; };
      return {half(0) * nibble(4), half(2) * nibble(8)};
    }
    case Format::kQ3K: {
      const SixBits both{read_at<uint32_t>(record), read_at<uint16_t>(record + 6)};
      return {half(4) * (byte_of(run < 4 ? both.first() : both.second(), run % 4) - 32)};
    }
    case Format::kQ4K:
    case Format::kQ5K: {
      const SixBits both{read_at<uint32_t>(record + 4), read_at<uint16_t>(record + 8)};
      return {half(0) * byte_of(both.first(), run / 2), half(2) * byte_of(both.second(), run / 2)};
    }
    case Format::kQ6K:
      return {half(8) * int8_t(record[run])};
    default:
      return {half(0)};
  }
}

}  // namespace

template <class T>
__attribute__((target("avx2"), flatten)) void decode_row(const Encoding& encoding, const Source& matrix, int row,
                                                         T* out) {
  const Storage storage = storage_of(encoding);
  const size_t scale_row = storage.scale_lanes == 1 ? row / kPanelRows : row;
  const uint8_t* codes = matrix.codes + size_t(row) * matrix.depth / 8 * storage.code_bits;
  const uint8_t* records =
      matrix.scales + scale_row * ceil_div(matrix.depth, storage.scale_depth) * storage.scale_bytes;
  const float factor = matrix.factors ? matrix.factors[row] : 1;
  const int run_depth = is_block_format(encoding.format) ? kRunDepth : storage.scale_depth;
  for (int first = 0; first < matrix.depth; first += kBlockDepth, codes += kBlockDepth / 8 * storage.code_bits) {
    const int count = std::min(kBlockDepth, matrix.depth - first);
    float values[kBlockDepth];
    if (is_grid_format(encoding.format)) {
      decode_grid(encoding.format, codes, records + first / kBlockDepth * storage.scale_bytes, values);
      std::ranges::copy(values, out + first);
      continue;
    }
    decode_codes(encoding.format, storage.code_bits, codes, count, values);
    for (int group = 0; group < count; group += storage.scale_depth, records += storage.scale_bytes)
      for (int at = group; at < std::min(count, group + storage.scale_depth); at += run_depth) {
        const auto [scale, offset] = affine_of<T>(encoding, records, (at - group) / kRunDepth);
        const T zero = zero_point(encoding, records), whole = scale * factor;
        for (int k = at, end = std::min(count, at + run_depth); k < end; ++k)
          out[first + k] = (values[k] - zero) * whole - offset;
      }
  }
}

template void decode_row(const Encoding&, const Source&, int, float*);
template void decode_row(const Encoding&, const Source&, int, double*);

}  // namespace kt
