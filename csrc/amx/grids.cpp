#include "amx/grids.h"

#include "amx/planes.h"

namespace kt {
namespace {

// An octet's signs, or their running parities, with a nibble for each.
template <bool kParities>
constexpr auto kSpread = [] {
  std::array<uint32_t, kParities ? 128 : 256> spread{};
  for (unsigned signs = 0; signs < spread.size(); ++signs)
    for (int p = 0; p < 8 - kParities; ++p)
      spread[signs] |= ((kParities ? std::popcount(signs & ((2 << p) - 1)) : signs >> p) & 1) << 4 * p;
  return spread;
}();

// The four octets' signs lie kStride bits apart.
template <bool kParities, int kStride>
uint32_t sign_word(uint64_t signs) {
  uint32_t word = 0;
  for (int o = 0; o < 4; ++o) word |= kSpread<kParities>[(signs >> kStride * o) % kSpread<kParities>.size()] << o;
  return word;
}

// GGUF keeps these scales in the top nibble too.
uint32_t parities_and_scale(const uint8_t* bytes) {
  const uint32_t word = read_at<uint32_t>(bytes);
  return sign_word<true, 7>(word) | (word & 0xf0000000);
}

uint32_t swap_middle_bytes(uint32_t word) { return (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word & 0xff00) << 8; }

// Our index for each of GGUF's: the low byte, and from bit 32 on the upper bits.
template <const auto& kGrid>
constexpr auto kSplitIndices = [] {
  std::array<uint64_t, kGrid.kEntries> table{};
  for (int i = 0; i < kGrid.kEntries; ++i) table[i] = kGrid.indices[i] % 256 | uint64_t(kGrid.indices[i] / 256) << 32;
  return table;
}();

// Writes a word of our indices' low bytes, and returns their upper bits. `in_file` gives GGUF's index for each byte.
template <const auto& kGrid, class Function>
uint32_t write_long_indices(uint8_t* codes, Function in_file) {
  uint64_t both = 0;
  for (int byte = 0; byte < 4; ++byte) both |= kSplitIndices<kGrid>[in_file(byte)] << 8 * byte;
  write_at(codes, uint32_t(both));
  return both >> 32;
}

// Each of these writes one step of a block, and returns the step's part of `high`, at the bottom of each byte.

uint32_t iq2_xxs_step(const uint8_t* block, int step, uint8_t* codes) {
  write_at(codes, read_at<uint32_t>(block + 2 + 8 * step), parities_and_scale(block + 6 + 8 * step));
  return 0;
}

uint32_t iq2_xs_step(const uint8_t* block, int step, uint8_t* codes) {
  const uint64_t octets = read_at<uint64_t>(block + 2 + 8 * step);
  write_at(codes + 4, sign_word<true, 16>(octets >> 9) | uint32_t(block[66 + step]) << 28);
  return write_long_indices<kIq2XsGrid>(codes, [&](int o) { return octets >> 16 * o & 511; });
}

uint32_t iq2_s_step(const uint8_t* block, int step, uint8_t* codes) {
  const uint32_t low = read_at<uint32_t>(block + 2 + 4 * step), high = block[66 + step];
  write_at(codes + 4, sign_word<false, 8>(read_at<uint32_t>(block + 34 + 4 * step)));
  return write_long_indices<kIq2SGrid>(codes, [&](int o) { return (low >> 8 * o & 255) | (high >> 2 * o & 3) << 8; });
}

uint32_t iq3_xxs_step(const uint8_t* block, int step, uint8_t* codes) {
  const auto indices = [&](int word) { return swap_middle_bytes(read_at<uint32_t>(block + 2 + 8 * step + 4 * word)); };
  write_at(codes, indices(0), indices(1), parities_and_scale(block + 66 + 4 * step));
  return 0;
}

uint32_t iq3_s_step(const uint8_t* block, int step, uint8_t* codes) {
  const uint64_t low = read_at<uint64_t>(block + 2 + 8 * step), high = block[66 + step];
  const auto write_word = [&](int word) {
    return write_long_indices<kIq3SGrid>(codes + 4 * word, [&](int byte) {
      const int quad = 4 * word + byte % 2 * 2 + byte / 2;
      return (low >> 8 * quad & 255) | (high >> quad & 1) << 8;
    });
  };
  write_at(codes + 8, sign_word<false, 8>(read_at<uint32_t>(block + 74 + 4 * step)));
  return write_word(0) | write_word(1) << 1;
}

// `scale` gives the nibble for each 16 weights.
template <class Grid, class Scale>
void decode_group(const Grid& grid, bool parities, const uint8_t* codes, uint32_t high, float unit, Scale scale,
                  float* out) {
  constexpr int kIndexWords = 8 / Grid::kWidth, kHighBits = std::countr_zero(Grid::kEntries / 256u);
  for (int step = 0; step < 4; ++step, codes += 4 * (kIndexWords + 1)) {
    const uint32_t last = read_at<uint32_t>(codes + 4 * kIndexWords);
    const uint32_t signs = parities ? signs_from_parities(last) : last;
    for (int first = 0; first < kStepDepth; first += Grid::kWidth) {
      const int number = first / Grid::kWidth, word = number / 4;
      const int byte = kIndexWords == 1 ? number : number % 2 * 2 + number / 2 % 2;
      const int upper = high >> (8 * byte + (step * kIndexWords + word) * kHighBits) & ((1 << kHighBits) - 1);
      const uint32_t point = grid.points[upper << 8 | codes[4 * word + byte]];
      const float factor = unit * (2 * scale(step, first / 16, last) + 1);
      for (int k = first; k < first + Grid::kWidth; ++k) {
        const int sign = 1 - 2 * int(signs >> (k % 8 * 4 + k / 8) & 1);
        *out++ = factor * (sign * grid.levels[point >> 4 * (k - first) & 7]);
      }
    }
  }
}

}  // namespace

template <Format kFormat>
void transcode_grid(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  using enum Format;
  constexpr Storage kStorage = kFormatTable[int(kFormat)].storage;
  constexpr auto write_step = kFormat == kIq2Xxs   ? iq2_xxs_step
                              : kFormat == kIq2Xs  ? iq2_xs_step
                              : kFormat == kIq2S   ? iq2_s_step
                              : kFormat == kIq3Xxs ? iq3_xxs_step
                                                   : iq3_s_step;
  const uint16_t d = read_at<uint16_t>(block);
  for (int group = 0; group < 2; ++group, scales += kStorage.scale_bytes) {
    uint32_t high = 0;
    for (int step = 0; step < 4; ++step, codes += 4 * kStorage.code_bits)
      high |= write_step(block, 4 * group + step, codes) << (kFormat == kIq2Xs ? step : 2 * step);
    if (kFormat == kIq2Xxs || kFormat == kIq3Xxs) write_at(scales, d);
    if (kFormat == kIq2Xs) write_at(scales, high | (read_at<uint32_t>(block + 66 + 4 * group) & 0xf0f0f0f0), d);
    if (kFormat == kIq2S) write_at(scales, high, read_at<uint32_t>(block + 74 + 4 * group), d);
    if (kFormat == kIq3S) write_at(scales, high, d, read_at<uint16_t>(block + 106 + 2 * group));
  }
}

template void transcode_grid<Format::kIq2Xxs>(const uint8_t*, uint8_t*, uint8_t*);
template void transcode_grid<Format::kIq2Xs>(const uint8_t*, uint8_t*, uint8_t*);
template void transcode_grid<Format::kIq2S>(const uint8_t*, uint8_t*, uint8_t*);
template void transcode_grid<Format::kIq3Xxs>(const uint8_t*, uint8_t*, uint8_t*);
template void transcode_grid<Format::kIq3S>(const uint8_t*, uint8_t*, uint8_t*);

void decode_grid(Format format, const uint8_t* codes, const uint8_t* record, float* out) {
  const auto d = [&](int at) { return half_value(read_at<uint16_t>(record + at)); };
  const auto high = [&] { return read_at<uint32_t>(record); };
  const auto on_top = [](int, int, uint32_t last) { return last >> 28; };
  const auto of_iq2_xs = [&](int step, int half, uint32_t last) { return half ? record[step] >> 4 : last >> 28; };
  const auto of_iq2_s = [&](int step, int half, uint32_t) { return record[4 + step] >> 4 * half & 15; };
  const auto of_iq3_s = [&](int step, int, uint32_t) { return record[6 + step / 2] >> step % 2 * 4 & 15; };
  if (format == Format::kIq2Xxs) decode_group(kIq2XxsGrid, true, codes, 0, d(0) / 8, on_top, out);
  if (format == Format::kIq2Xs) decode_group(kIq2XsGrid, true, codes, high(), d(4) / 8, of_iq2_xs, out);
  if (format == Format::kIq2S) decode_group(kIq2SGrid, false, codes, high(), d(8) / 8, of_iq2_s, out);
  if (format == Format::kIq3Xxs) decode_group(kIq3XxsGrid, true, codes, 0, d(0) / 2, on_top, out);
  if (format == Format::kIq3S) decode_group(kIq3SGrid, false, codes, high(), d(4), of_iq3_s, out);
}

}  // namespace kt
