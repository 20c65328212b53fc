#include "amx/gguf.h"

#include <algorithm>

#include "amx/grids.h"
#include "amx/planes.h"
#include "amx/require.h"

namespace kt {
namespace {

// Each of these takes one GGUF block. One of 256 weights becomes two groups, each with its own copy of d and dmin.
using Transcoder = void (*)(const uint8_t* block, uint8_t* codes, uint8_t* scales);

// So many bits of each of four bytes.
template <int kBits>
uint32_t bits_of(const uint8_t* bytes, int shift) {
  return read_at<uint32_t>(bytes) >> shift & ((1u << kBits) - 1) * kEachByte;
}

template <int kBits, class Function>
void write_steps(int steps, uint8_t* codes, Function quad) {
  for (int step = 0; step < steps; ++step) {
    Quads quads;
    for (int t = 0; t < 8; ++t) quads[t] = quad(step, t);
    write_step<kBits>(quads, codes + step * 4 * kBits);
  }
}

// In 16 bytes, the low nibbles are the first 16 weights.
uint32_t split_nibbles(const uint8_t* bytes, int t) { return bits_of<4>(bytes + t % 4 * 4, t / 4 * 4); }

// Four bytes as four neighbouring nibbles.
uint16_t as_nibbles(uint32_t quad) {
  const uint32_t pairs = (quad | quad >> 4) & 0x00ff00ff;
  return pairs | pairs >> 8;
}

void q8_0(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  memcpy(scales, block, 2);
  memcpy(codes, block + 2, 32);
}

template <int kBits, int kScaleBytes>
void q4_or_q5(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  memcpy(scales, block, kScaleBytes);
  const uint32_t fifths = kBits == 5 ? read_at<uint32_t>(block + kScaleBytes) : 0;
  write_steps<kBits>(1, codes, [&](int, int t) {
    const uint32_t high = (fifths >> 4 * t & 15) * 0x00204081 & kEachByte;
    return split_nibbles(block + kScaleBytes + (kBits - 4) * 4, t) | high << 4;
  });
}

void q2_0(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  memcpy(scales, block, 2);
  write_steps<2>(2, codes, [&](int step, int t) {
    const uint32_t byte = block[2 + 8 * step + t];
    return byte | byte << 6 | byte << 12 | byte << 18;
  });
}

void mxfp4(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  *scales = *block;
  for (int t = 0; t < 8; ++t) write_at(codes + 2 * t, as_nibbles(split_nibbles(block + 1, t)));
}

void nvfp4(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  for (int group = 0; group < 4; ++group) {
    scales[group] = block[group] == 0x7f ? 0 : block[group];  // GGUF reads NaN as zero
    for (int t = 0; t < 4; ++t)
      write_at(codes + 8 * group + 2 * t, as_nibbles(bits_of<4>(block + 4 + 8 * group + t % 2 * 4, t / 2 * 4)));
  }
}

// In 32 bytes, each pair of bits is a step.
uint32_t two_bits(const uint8_t* bytes, int step, int t) {
  return bits_of<2>(bytes + step / 4 * 32 + 4 * t, step % 4 * 2);
}

void q2_k(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  write_steps<2>(8, codes, [&](int step, int t) { return two_bits(block + 16, step, t); });
  for (int half = 0; half < 2; ++half) {
    const auto eight = [&](int shift) {
      return bits_of<4>(block + 8 * half, shift) | bits_of<4>(block + 8 * half + 4, shift) << 4;
    };
    write_at(scales + 12 * half, read_at<uint32_t>(block + 80), eight(0), eight(4));
  }
}

void q3_k(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  write_steps<3>(8, codes,
                 [&](int step, int t) { return two_bits(block + 32, step, t) | bits_of<1>(block + 4 * t, step) << 2; });
  const auto four = [&](int i) {
    return bits_of<4>(block + 96 + i % 2 * 4, i / 2 * 4) | bits_of<2>(block + 104, 2 * i) << 4;
  };
  for (int half = 0; half < 2; ++half) {
    const SixBits both = SixBits::of(four(2 * half), four(2 * half + 1));
    write_at(scales + 8 * half, both.word, read_at<uint16_t>(block + 108), both.half);
  }
}

template <int kBits>
void q4_k_or_q5_k(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  write_steps<kBits>(8, codes, [&](int step, int t) {
    const uint32_t low = bits_of<4>(block + 16 + (kBits - 4 + step / 2) * 32 + 4 * t, step % 2 * 4);
    return kBits == 5 ? low | bits_of<1>(block + 16 + 4 * t, step) << 4 : low;
  });
  const auto late = [&](int i) { return bits_of<4>(block + 12, 4 * i) | bits_of<2>(block + 4 + 4 * i, 6) << 4; };
  const SixBits halves[] = {SixBits::of(bits_of<6>(block + 4, 0), bits_of<6>(block + 8, 0)),
                            SixBits::of(late(0), late(1))};
  for (int i = 0; i < 2; ++i) write_at(scales + 10 * i, read_at<uint32_t>(block), halves[i].word, halves[i].half);
}

void q6_k(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  write_steps<6>(8, codes, [&](int step, int t) {
    const uint32_t low = bits_of<4>(block + step / 4 * 64 + step % 2 * 32 + 4 * t, step / 2 % 2 * 4);
    return low | two_bits(block + 128, step, t) << 4;
  });
  for (int half = 0; half < 2; ++half)
    write_at(scales + 10 * half, read_at<uint64_t>(block + 192 + 8 * half), read_at<uint16_t>(block + 208));
}

void iq4_xs(const uint8_t* block, uint8_t* codes, uint8_t* scales) {
  write_steps<4>(8, codes, [&](int step, int t) { return split_nibbles(block + 8 + 16 * step, t); });
  const uint32_t high = read_at<uint16_t>(block + 2), low = read_at<uint32_t>(block + 4);
  for (int i = 0; i < 8; ++i) scales[i / 4 * 6 + i % 4] = ((low >> 4 * i & 15) | (high >> 2 * i & 3) << 4) - 32;
  for (int half = 0; half < 2; ++half) memcpy(scales + 6 * half + 4, block, 2);
}

Transcoder transcoder_of(Format format) {
  switch (format) {
      // clang-format off
    case Format::kQ8_0: return q8_0;
    case Format::kQ4_0: case Format::kIq4Nl: return q4_or_q5<4, 2>;
    case Format::kQ4_1: return q4_or_q5<4, 4>;
    case Format::kQ5_0: return q4_or_q5<5, 2>;
    case Format::kQ5_1: return q4_or_q5<5, 4>;
    case Format::kQ2_0: return q2_0;
    case Format::kMxfp4: return mxfp4;
    case Format::kNvfp4: return nvfp4;
    case Format::kQ2K: return q2_k;
    case Format::kQ3K: return q3_k;
    case Format::kQ4K: return q4_k_or_q5_k<4>;
    case Format::kQ5K: return q4_k_or_q5_k<5>;
    case Format::kQ6K: return q6_k;
    case Format::kIq4Xs: return iq4_xs;
    case Format::kIq3S: return transcode_grid<Format::kIq3S>;
    case Format::kIq3Xxs: return transcode_grid<Format::kIq3Xxs>;
    case Format::kIq2S: return transcode_grid<Format::kIq2S>;
    case Format::kIq2Xs: return transcode_grid<Format::kIq2Xs>;
    case Format::kIq2Xxs: return transcode_grid<Format::kIq2Xxs>;
    default: throw std::invalid_argument("the engine cannot read this type");
      // clang-format on
  }
}

}  // namespace

const GgufType& gguf_type(Format format) {
  const auto* type = std::ranges::find(kGgufTypes, format, &GgufType::format);
  KT_REQUIRE(type != std::end(kGgufTypes), std::string("GGUF has no type for ") + name_of(format));
  return *type;
}

void from_gguf(const GgufType& type, const uint8_t* blocks, size_t count, uint8_t* codes, uint8_t* scales) {
  const Storage storage = storage_of({type.format});
  const Transcoder transcode = transcoder_of(type.format);
  const int code_bytes = type.weights * storage.code_bits / 8;
  const int scale_bytes = type.weights / storage.scale_depth * storage.scale_bytes;
  for (size_t i = 0; i < count; ++i, blocks += type.bytes, codes += code_bytes, scales += scale_bytes) {
    for (int half = 0; half < type.halves; ++half)
      KT_REQUIRE(~read_at<uint16_t>(blocks + type.first_half + 2 * half) & 0x7c00, "a scale is NaN or infinite");
    transcode(blocks, codes, scales);
  }
}

}  // namespace kt
