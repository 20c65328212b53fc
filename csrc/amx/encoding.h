// How a matrix stores its weights: small codes, times a scale for each group, less at most an offset.
//
// GGUF's types become the block formats, bit for bit but in another order. Converted folders store that order.
// planes.h has it for the codes, and grids.h for the grid formats. These are the other scale records, with d, dmin and
// m in FP16. A GGUF block of 256 is two groups.
//
//   q8_0, iq4_nl       d                          d q, where iq4's q is from kIq4Values
//   q4_0, q5_0, q2_0   d                          d (q - 8), d (q - 16), d (q - 1)
//   q4_1, q5_1         d, m                       d q + m
//   iq4_xs             4 int8 s, d                d s q
//   q4_k, q5_k         d, dmin, SixBits of s, m   d s q - dmin m
//   q3_k               SixBits' word, d, half     d (s - 32) (q - 4)
//   q6_k               8 int8 s, d                d s (q - 32)
//   q2_k               d, dmin, 8 s, 8 m          d s q - dmin m; byte j has the j-th low and the (j + 4)-th high
//   uint4              the scale, a byte z        scale (q - z), with nibbles in order as in int4
#pragma once

#include <cstdint>

namespace kt {

constexpr int kPanelRows = 16;
constexpr int kStepDepth = 32;    // one tile deep; every width is a multiple of it
constexpr int kBlockDepth = 128;  // no scale spans more, so matrices may be cut at its multiples

enum class Format : uint8_t {
  // clang-format off
  kBf16, kFp8, kFp8Block, kInt8, kMxfp4, kNvfp4, kInt4, kUint4,
  kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kIq4Nl, kQ2_0, kQ2K, kQ3K, kQ4K, kQ5K, kQ6K, kIq4Xs,
  kIq3S, kIq3Xxs, kIq2S, kIq2Xs, kIq2Xxs,
  // clang-format on
};
constexpr int kFormats = int(Format::kIq2Xxs) + 1;
constexpr bool is_block_format(Format format) { return format >= Format::kQ8_0; }
constexpr bool is_grid_format(Format format) { return format >= Format::kIq3S; }

enum class ScaleType : uint8_t { kBf16, kF16, kF32 };

struct Encoding {
  Format format = Format::kBf16;
  uint8_t int4_group = 32;  // these two are for int4 and uint4
  ScaleType int4_scale = ScaleType::kBf16;
  uint8_t biased = false;

  bool operator==(const Encoding&) const = default;
};

// What a format stores beside its codes. Scales vary along the depth; factors multiply a finished sum.
struct Storage {
  int code_bits;
  int scale_depth;  // weights in a group
  int scale_bytes;  // of a group's scale record; 0 if there is none
  int scale_lanes;  // 16: a record for each row; 1: one for the panel
  int factor_lanes;
};

// In the order of the enum.
constexpr struct {
  const char* name;  // converted folders store it
  Storage storage;
} kFormatTable[kFormats] = {
    {"bf16", {16, 128, 0, 0, 0}},   {"fp8", {8, 128, 0, 0, 16}},     {"fp8_block", {8, 128, 4, 1, 0}},
    {"int8", {8, 128, 0, 0, 16}},   {"mxfp4", {4, 32, 1, 16, 0}},    {"nvfp4", {4, 16, 1, 16, 1}},
    {"int4", {4, 32, 2, 16, 0}},    {"uint4", {4, 32, 3, 16, 0}},    {"q8_0", {8, 32, 2, 16, 0}},
    {"q4_0", {4, 32, 2, 16, 0}},    {"q4_1", {4, 32, 4, 16, 0}},     {"q5_0", {5, 32, 2, 16, 0}},
    {"q5_1", {5, 32, 4, 16, 0}},    {"iq4_nl", {4, 32, 2, 16, 0}},   {"q2_0", {2, 64, 2, 16, 0}},
    {"q2_k", {2, 128, 12, 16, 0}},  {"q3_k", {3, 128, 8, 16, 0}},    {"q4_k", {4, 128, 10, 16, 0}},
    {"q5_k", {5, 128, 10, 16, 0}},  {"q6_k", {6, 128, 10, 16, 0}},   {"iq4_xs", {4, 128, 6, 16, 0}},
    {"iq3_s", {3, 128, 8, 16, 0}},  {"iq3_xxs", {3, 128, 2, 16, 0}}, {"iq2_s", {2, 128, 10, 16, 0}},
    {"iq2_xs", {2, 128, 6, 16, 0}}, {"iq2_xxs", {2, 128, 2, 16, 0}}};

constexpr const char* name_of(Format format) { return kFormatTable[int(format)].name; }
Storage storage_of(const Encoding& encoding);

// The values of iq4_nl's and iq4_xs's codes.
constexpr int8_t kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// A row-major matrix. Parts that its encoding lacks are null.
struct Source {
  int rows = 0, depth = 0;
  const uint8_t* codes = nullptr;
  const uint8_t* scales = nullptr;  // [rows, groups], or [panels, groups] where a panel shares one scale
  const float* factors = nullptr;   // [rows]
  const float* bias = nullptr;      // [rows]
};

}  // namespace kt
