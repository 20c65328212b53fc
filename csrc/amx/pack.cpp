#include "amx/pack.h"

#include <algorithm>
#include <cstring>

#include "amx/decode.h"
#include "amx/require.h"

namespace kt {
namespace {

// Packing and unpacking visit the same bytes.
template <bool kPacks>
void move(const void* plain, const uint8_t* packed, size_t bytes) {
  kPacks ? memcpy(const_cast<uint8_t*>(packed), plain, bytes) : memcpy(const_cast<void*>(plain), packed, bytes);
}

// Moves so many items of each row, and leaves both pointers behind them.
template <bool kPacks, size_t kBytes>
void interleave(const uint8_t*& plain, size_t stride, int lane, int rows, size_t items, const uint8_t*& packed) {
  for (size_t item = 0; item < items; ++item, plain += kBytes, packed += kPanelRows * kBytes)
    for (int row = 0; row < rows; ++row) move<kPacks>(plain + row * stride, packed + (lane + row) * kBytes, kBytes);
}

// Moves the rows of `plain` from `first_row` on, as many as fit, to or from a panel's rows from `lane` on.
template <bool kPacks>
void move_panel(const MatrixLayout& layout, const uint8_t* packed, int panel, int lane, const Source& plain,
                int first_row, int first_column) {
  const Storage& storage = layout.storage;
  const int rows = std::min(kPanelRows - lane, plain.rows - first_row);
  if (rows <= 0) return;

  const size_t stride = size_t(plain.depth) * storage.code_bits / 8;
  const uint8_t* codes = plain.codes + first_row * stride + first_column * storage.code_bits / 8;
  const uint8_t* lines = packed + layout.codes_offset + panel * layout.codes_stride;
  interleave<kPacks, 4>(codes, stride, lane, rows, layout.panel_bytes / kLineBytes, lines);

  const size_t scale_stride = ceil_div(plain.depth, storage.scale_depth) * storage.scale_bytes;
  const uint8_t* records = plain.scales + first_column / storage.scale_depth * storage.scale_bytes;
  const uint8_t* parts = packed + layout.scales_offset + panel * layout.scales_stride;
  if (storage.scale_lanes == 1) {
    move<kPacks>(records + first_row / kPanelRows * scale_stride, parts, layout.panel_scale_bytes);
  } else if (storage.scale_bytes) {
    records += first_row * scale_stride;
    for (int groups = ceil_div(layout.depth, storage.scale_depth); groups--;) {
      interleave<kPacks, 4>(records, scale_stride, lane, rows, storage.scale_bytes / 4, parts);
      interleave<kPacks, 2>(records, scale_stride, lane, rows, storage.scale_bytes / 2 % 2, parts);
      interleave<kPacks, 1>(records, scale_stride, lane, rows, storage.scale_bytes % 2, parts);
    }
  }

  const uint8_t* factors = packed + layout.factors_offset + panel * layout.factors_stride;
  for (int row = 0; row < rows && storage.factor_lanes; ++row)
    move<kPacks>(plain.factors + first_row + row, factors + (lane + row) % storage.factor_lanes * sizeof(float),
                 sizeof(float));
  // Pieces along the depth are summed, so only the first carries the bias.
  if (plain.bias && first_column == 0)
    move<kPacks>(plain.bias + first_row,
                 packed + layout.bias_offset + panel * layout.bias_stride + lane * sizeof(float), rows * sizeof(float));
}

template <class T = uint8_t>
int largest(const uint8_t* bytes, size_t count, int mask) {
  // Plain x86-64 has a vector maximum for unsigned bytes and signed words only.
  using Compared = std::conditional_t<sizeof(T) == 1, uint8_t, int16_t>;
  Compared most = 0;
  for (size_t i = 0; i < count; ++i) {
    T item;
    memcpy(&item, bytes + i * sizeof item, sizeof item);
    most = std::max<Compared>(most, item & mask);
  }
  return most;
}

}  // namespace

void check_finite(const Encoding& encoding, const Source& source) {
  const size_t weights = size_t(source.rows) * source.depth;
  if (encoding.format == Format::kBf16)
    KT_REQUIRE(largest<uint16_t>(source.codes, weights, 0x7fff) < 0x7f80, "a BF16 weight is NaN or infinite");
  if (encoding.format == Format::kFp8 || encoding.format == Format::kFp8Block)
    KT_REQUIRE(largest(source.codes, weights, 0x7f) < 0x7f, "an FP8 weight is NaN");
  if (encoding.format == Format::kNvfp4)
    KT_REQUIRE(largest(source.scales, weights / 16, 0xff) < 0x7f, "an NVFP4 scale is NaN or negative");
  if (encoding.format == Format::kMxfp4)
    KT_REQUIRE(largest(source.scales, weights / 32, 0xff) <= 252, "an MXFP4 scale is NaN or overflows FP32");
}

void pack_matrix(const MatrixLayout& layout, const Source& source, uint8_t* packed, int first_row, int first_column) {
  for (int panel = 0; panel < layout.panels; ++panel)
    move_panel<true>(layout, packed, panel, 0, source, first_row + panel * kPanelRows, first_column);
}

void unpack_matrix(const MatrixLayout& layout, const uint8_t* packed, const Source& target, int first_row,
                   int first_column) {
  for (int panel = 0; panel < layout.panels; ++panel)
    move_panel<false>(layout, packed, panel, 0, target, first_row + panel * kPanelRows, first_column);
}

void read_row(const MatrixLayout& layout, const uint8_t* packed, int row, float* out) {
  std::vector<uint8_t> codes(layout.panel_bytes / kPanelRows), scales(layout.panel_scale_bytes);
  float factor = 1;
  const Source plain{1, layout.depth, codes.data(), scales.data(), &factor};
  move_panel<false>(layout, packed, row / kPanelRows, row % kPanelRows, plain, 0, 0);
  decode_row(layout.encoding, plain, 0, out);
}

}  // namespace kt
