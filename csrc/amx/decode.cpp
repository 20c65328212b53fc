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

constexpr auto kE4m3 = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const float magnitude = exponent ? (8 + fraction) * (1 << exponent) / 1024.f : fraction / 512.f;
    values[code] = (code & 0x7f) == 0x7f ? NAN : code & 0x80 ? -magnitude : magnitude;
  }
  return values;
}();
constexpr float kE2m1[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.f, -.5, -1, -1.5, -2, -3, -4, -6};

float bf16_value(const uint8_t* bytes) { return std::bit_cast<float>(read_at<uint16_t>(bytes) << 16); }
float f16_value(const uint8_t* bytes) { return half_value(read_at<uint16_t>(bytes)); }
float e8m0_value(int byte) { return byte == 0xff ? NAN : byte ? std::bit_cast<float>(byte << 23) : 0x1p-127f; }
int byte_of(uint32_t word, int byte) { return word >> 8 * byte & 0xff; }

// The values of a step's codes.
void decode_step(Format format, int bits, const uint8_t* step, float* out) {
  const auto each = [&](auto value) {
    for (int k = 0; k < kStepDepth; ++k) out[k] = value(k);
  };
  const auto nibble = [&](int k) { return step[k / 2] >> k % 2 * 4 & 15; };
  if (format == Format::kBf16) return each([&](int k) { return bf16_value(step + 2 * k); });
  if (format == Format::kFp8 || format == Format::kFp8Block) return each([&](int k) { return kE4m3[step[k]]; });
  if (bits == 8) return each([&](int k) { return int8_t(step[k]); });
  if (format == Format::kMxfp4 || format == Format::kNvfp4) return each([&](int k) { return kE2m1[nibble(k)]; });
  if (!is_block_format(format)) return each(nibble);

  constexpr decltype(&read_step<2>) kReaders[] = {read_step<2>, read_step<3>, read_step<4>, read_step<5>, read_step<6>};
  const auto codes = std::bit_cast<std::array<uint8_t, kStepDepth>>(kReaders[bits - 2](step));
  if (format == Format::kIq4Nl || format == Format::kIq4Xs) return each([&](int k) { return kIq4Values[codes[k]]; });
  each([&](int k) { return codes[k]; });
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
      return {kE4m3[*record]};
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
void decode_row(const Encoding& encoding, const Source& matrix, int row, T* out) {
  const Storage storage = storage_of(encoding);
  const size_t scale_row = storage.scale_lanes == 1 ? row / kPanelRows : row;
  const uint8_t* codes = matrix.codes + size_t(row) * matrix.depth / 8 * storage.code_bits;
  const uint8_t* records =
      matrix.scales + scale_row * ceil_div(matrix.depth, storage.scale_depth) * storage.scale_bytes;
  if (is_grid_format(encoding.format)) {
    for (int first = 0; first < matrix.depth; first += kBlockDepth, records += storage.scale_bytes) {
      float values[kBlockDepth];
      decode_grid(encoding.format, codes + first / 8 * storage.code_bits, records, values);
      std::ranges::copy(values, out + first);
    }
    return;
  }
  const float factor = matrix.factors ? matrix.factors[row] : 1;
  const int group_shift = std::countr_zero(unsigned(storage.scale_depth));
  for (int first = 0; first < matrix.depth; first += kStepDepth) {
    float values[kStepDepth];
    decode_step(encoding.format, storage.code_bits, codes + first / 8 * storage.code_bits, values);
    for (int at = first; at < first + kStepDepth; at += kRunDepth) {
      const uint8_t* record = records + (at >> group_shift) * storage.scale_bytes;
      const auto [scale, offset] = affine_of<T>(encoding, record, (at & (storage.scale_depth - 1)) / kRunDepth);
      const float zero = zero_point(encoding, record);
      for (int k = 0; k < kRunDepth; ++k) out[at + k] = (values[at - first + k] - zero) * (scale * factor) - offset;
    }
  }
}

template void decode_row(const Encoding&, const Source&, int, float*);
template void decode_row(const Encoding&, const Source&, int, double*);

}  // namespace kt
