#include "bench/random_experts.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <random>

namespace kt {
namespace {

constexpr size_t kWindows = 1 << 16, kWindowStep = 4;

Arena new_arena(const ExpertShape& shape, Format format) {
  const int fd = memfd_create("kt-microbench", MFD_ALLOW_SEALING);
  const Arena arena = Arena::create(fd, ExpertLayout(shape, Encoding{format}));
  close(fd);
  return arena;
}

template <class T>
T read(const uint8_t* bytes, size_t index) {
  T value;
  memcpy(&value, bytes + index * sizeof value, sizeof value);
  return value;
}

template <class T, class Function>
std::vector<uint8_t> bytes_of(size_t size, Function next) {
  std::vector<uint8_t> bytes(round_up(size + kWindows * kWindowStep, sizeof(T)));
  for (size_t i = 0; i < bytes.size(); i += sizeof(T)) {
    const T value = next();
    memcpy(&bytes[i], &value, sizeof value);
  }
  return bytes;
}

double e4m3_value(uint8_t code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  return (code & 0x80 ? -1 : 1) * (exponent ? (8 + fraction) * (1 << exponent) / 1024.0 : fraction / 512.0);
}

}  // namespace

float bf16_value(Bf16 bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

std::vector<Bf16> random_bf16(size_t count, float deviation) {
  std::minstd_rand random;
  std::uniform_real_distribution<float> uniform(-1.73f * deviation, 1.73f * deviation);
  std::vector<Bf16> values(count);
  for (Bf16& value : values) value = std::bit_cast<uint32_t>(uniform(random)) >> 16;
  return values;
}

RandomExperts::RandomExperts(const ExpertShape& shape, Format format, const std::vector<int>& cpus)
    : format_(format), arena_(new_arena(shape, format)), factors_(std::max(shape.hidden, shape.width), 2e-4f) {
  std::mt19937 random;
  const size_t weights = size_t(shape.hidden) * shape.width;
  const auto small_bf16 = [&](int exponent) { return Bf16((random() & 0x81ff) + (exponent << 7)); };
  if (format == Format::kBf16)
    codes_ = bytes_of<Bf16>(2 * weights, [&] { return small_bf16(119); });
  else
    codes_ = bytes_of<uint8_t>(weights, [&] { return random() % 127 | (random() & 0x80); });
  if (format == Format::kFp8Block) scales_ = bytes_of<float>(weights, [&] { return (1000 + random() % 1000) * 2e-7f; });
  if (format == Format::kMxfp4) scales_ = bytes_of<uint8_t>(weights / 32, [&] { return 119 + random() % 3; });
  if (format == Format::kNvfp4) scales_ = bytes_of<uint8_t>(weights / 16, [&] { return 80 + random() % 24; });
  if (format == Format::kInt4) scales_ = bytes_of<Bf16>(weights / 16, [&] { return small_bf16(117); });

  constexpr size_t kStretch = 16 << 20;
  Pool pool({cpus});
  pool.run(ceil_div(arena_.mapping().size(), kStretch),
           [&](int, int task, uint8_t*) { arena_.mapping().populate_huge_pages(task * kStretch, kStretch); });
  pool.run(shape.layers * shape.experts, [&](int, int task, uint8_t*) {
    const int layer = task / shape.experts, expert = task % shape.experts;
    for (const Part part : {kGate, kUp, kDown}) arena_.pack(layer, expert, part, source(layer, expert, part));
  });
}

Source RandomExperts::source(int layer, int expert, Part part) const {
  const auto& [layers, experts, hidden, width] = arena_.layout().shape;
  const size_t start = ((layer * experts + expert) * 3 + part) % kWindows * kWindowStep;
  return {part == kDown ? hidden : width, part == kDown ? width : hidden, &codes_[start],
          scales_.empty() ? nullptr : &scales_[start], factors_.data()};
}

double RandomExperts::weight(const Source& source, int row, int column) const {
  const size_t index = size_t(row) * source.depth + column;
  const int nibble = source.codes[index / 2] >> index % 2 * 4 & 15;
  constexpr double kE2m1[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  switch (format_) {
    case Format::kBf16:
      return bf16_value(read<Bf16>(source.codes, index));
    case Format::kFp8:
      return e4m3_value(source.codes[index]) * source.factors[row];
    case Format::kFp8Block:
      return e4m3_value(source.codes[index]) *
             read<float>(source.scales, row / kPanelRows * ceil_div(source.depth, 128) + column / 128);
    case Format::kInt8:
      return int8_t(source.codes[index]) * double(source.factors[row]);
    case Format::kMxfp4:
      return kE2m1[nibble] * bf16_value(source.scales[index / 32] << 7);
    case Format::kNvfp4:
      return kE2m1[nibble] * e4m3_value(source.scales[index / 16]) * source.factors[row];
    default:
      return (nibble - 8) * double(bf16_value(read<Bf16>(source.scales, index / 32)));
  }
}

double RandomExperts::error(const Batch& batch, int token) const {
  const int hidden = arena_.layout().shape.hidden;
  const auto times = [&](const Source& matrix, const std::vector<double>& input) {
    std::vector<double> output(matrix.rows);
    for (int row = 0; row < matrix.rows; ++row)
      for (int k = 0; k < matrix.depth; ++k) output[row] += weight(matrix, row, k) * input[k];
    return output;
  };
  std::vector<double> x(hidden), expected(hidden);
  for (int i = 0; i < hidden; ++i) x[i] = bf16_value(batch.x[size_t(token) * hidden + i]);
  for (int choice = token * batch.top_k; choice < (token + 1) * batch.top_k; ++choice) {
    const int expert = batch.ids[choice];
    if (expert < 0) continue;
    std::vector<double> gated = times(source(batch.layer, expert, kGate), x);
    const std::vector<double> up = times(source(batch.layer, expert, kUp), x);
    for (size_t i = 0; i < up.size(); ++i) gated[i] *= up[i] / (1 + std::exp(-gated[i]));
    const std::vector<double> down = times(source(batch.layer, expert, kDown), gated);
    for (int i = 0; i < hidden; ++i) expected[i] += batch.weights[choice] * down[i];
  }
  double wrong = 0, size = 0;
  for (int i = 0; i < hidden; ++i) {
    wrong += std::pow(batch.out[size_t(token) * hidden + i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(wrong / size);
}

}  // namespace kt
