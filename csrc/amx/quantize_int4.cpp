// Four-bit codes with a scale and an offset for each 32 weights. Each lane of a vector searches for one such group.
#include <immintrin.h>

#include <algorithm>
#include <cmath>

#include "amx/planes.h"
#include "amx/quantize.h"
#include "amx/require.h"

#define KT_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace kt {
namespace {

constexpr int kLanes = 8, kBlockGroups = kBlockDepth / kStepDepth;
constexpr float kTopCode = 15, kTopScale = 63;
constexpr int kSpreads = 8;  // of a group's range, over 14 to 17.5 steps
using Floats = float __attribute__((vector_size(32)));

// A weight is about scale * code + offset.
struct Fit {
  Floats scale, offset, error;
};

KT_AVX2 Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
KT_AVX2 Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
// A NaN, as from dividing zero by zero, gives zero.
KT_AVX2 Floats nearest(Floats x, float top) {
  return _mm256_round_ps(lesser(greater(x, Floats{}), Floats{} + top), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

KT_AVX2 void keep_better(Fit& best, const Fit& other) {
  const auto wins = other.error < best.error;
  best = {wins ? other.scale : best.scale, wins ? other.offset : best.offset, wins ? other.error : best.error};
}

class Groups {
 public:
  // Lanes past the last group hold zeros.
  KT_AVX2 Groups(const uint16_t* weights, int count) {
    for (int lane = 0; lane < count; ++lane)
      for (int k = 0; k < kStepDepth; ++k) x_[k][lane] = std::bit_cast<float>(weights[lane * kStepDepth + k] << 16);
    for (const Floats x : x_) low_ = lesser(low_, x), high_ = greater(high_, x), sum_ += x, squares += x * x;
  }

  // Clipping a group's ends, or leaving some room, often puts the other weights nearer to a code.
  KT_AVX2 Fit search() const {
    Fit best = tried((high_ - low_) / kTopCode, low_);
    for (int spread = 0; spread < kSpreads; ++spread) {
      const Floats scale = (high_ - low_) / (14 + 0.5f * spread), excess = high_ - low_ - kTopCode * scale;
      for (const float share : {0.f, 0.5f, 1.f}) keep_better(best, refitted(scale, low_ + share * excess));
    }
    keep_better(best, refitted(best.scale, best.offset));
    return best;
  }

  KT_AVX2 Fit tried(Floats scale, Floats offset) const {
    const Floats inverse = 1 / scale, start = -offset * inverse;
    Floats error = {};
    for (const Floats x : x_) {
      const Floats change = _mm256_fmadd_ps(nearest(_mm256_fmadd_ps(x, inverse, start), kTopCode), scale, offset - x);
      error = _mm256_fmadd_ps(change, change, error);
    }
    return {scale, offset, error};
  }

  KT_AVX2 void write_codes(const Fit& fit, int count, uint8_t* out) const {
    const Floats inverse = 1 / fit.scale, start = -fit.offset * inverse;
    std::array<uint8_t, kStepDepth> codes[kLanes];
    for (int k = 0; k < kStepDepth; ++k) {
      const auto whole = __v8si(_mm256_cvtps_epi32(nearest(_mm256_fmadd_ps(x_[k], inverse, start), kTopCode)));
      for (int lane = 0; lane < kLanes; ++lane) codes[lane][k] = whole[lane];
    }
    for (int lane = 0; lane < count; ++lane)
      write_step<4>(std::bit_cast<Quads>(codes[lane]), out + lane * kStepDepth / 2);
  }

  Floats squares = {};

 private:
  // The least-squares line through the codes that this scale and offset give.
  KT_AVX2 Fit refitted(Floats scale, Floats offset) const {
    const Floats inverse = 1 / scale, start = -offset * inverse;
    Floats codes = {}, code_squares = {}, products = {};
    for (const Floats x : x_) {
      const Floats code = nearest(_mm256_fmadd_ps(x, inverse, start), kTopCode);
      codes += code, code_squares = _mm256_fmadd_ps(code, code, code_squares);
      products = _mm256_fmadd_ps(code, x, products);
    }
    scale = (kStepDepth * products - codes * sum_) / (kStepDepth * code_squares - codes * codes);
    offset = (sum_ - scale * codes) / kStepDepth;
    // q4_k has no positive offsets.
    return {scale, offset, offset <= 0 ? squares - scale * products - offset * sum_ : Floats{} + INFINITY};
  }

  Floats x_[kStepDepth] = {}, low_ = {}, high_ = {}, sum_ = {};
};

KT_AVX2 uint16_t to_half(float value) {
  const uint16_t bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
  KT_REQUIRE(~bits & 0x7c00, "a weight is too large");
  return bits;
}

KT_AVX2 Fit write_q4_1(const Groups& groups, Fit fit, int count, uint8_t* records) {
  for (int lane = 0; lane < count; ++lane) {
    const uint16_t scale = to_half(fit.scale[lane]), offset = to_half(fit.offset[lane]);
    write_at(records + 4 * lane, scale, offset);
    fit.scale[lane] = half_value(scale), fit.offset[lane] = half_value(offset);
  }
  return groups.tried(fit.scale, fit.offset);
}

// For each block, the FP16 of which its largest value is 63 times. A subnormal one is coarse, so it is rounded up.
KT_AVX2 Floats units_of(Floats values) {
  Floats units;
  for (int first = 0; first < kLanes; first += kBlockGroups) {
    const float unit = std::max({values[first], values[first + 1], values[first + 2], values[first + 3]}) / kTopScale;
    const uint16_t bits = to_half(unit);
    for (int i = 0; i < kBlockGroups; ++i) units[first + i] = half_value(bits + (bits < 0x400));
  }
  return units;
}

// Scales and offsets must be whole units. The nearest are not always the best, so their neighbours are tried too.
KT_AVX2 Fit write_q4_k(const Groups& groups, Fit ideal, int count, uint8_t* records) {
  const Floats d = units_of(ideal.scale), dmin = units_of(greater(-ideal.offset, Floats{}));
  Fit best{{}, {}, Floats{} + INFINITY};
  for (const float wider : {0, -1, 1}) {
    const Floats scale = d * nearest(ideal.scale / d + wider, kTopScale);
    const Floats centred = (scale - ideal.scale) * (kTopCode / 2) - ideal.offset;
    for (const float lower : {0, -1, 1})
      keep_better(best, groups.tried(scale, -dmin * nearest(centred / dmin + lower, kTopScale)));
  }
  const Floats scales = nearest(best.scale / d, kTopScale), offsets = nearest(-best.offset / dmin, kTopScale);
  for (int first = 0; first < count; first += kBlockGroups) {
    uint32_t quads[2] = {};
    for (int i = 0; i < kBlockGroups; ++i)
      quads[0] |= uint32_t(scales[first + i]) << 8 * i, quads[1] |= uint32_t(offsets[first + i]) << 8 * i;
    const SixBits both = SixBits::of(quads[0], quads[1]);
    write_at(records + first / kBlockGroups * 10, to_half(d[first]), to_half(dmin[first]), both.word, both.half);
  }
  return best;
}

KT_AVX2 Loss quantize_groups(Format format, const uint16_t* weights, size_t total, uint8_t* codes, uint8_t* records) {
  const Storage storage = storage_of({format});
  Loss loss;
  for (size_t first = 0; first < total; first += kLanes) {
    const int count = std::min<size_t>(kLanes, total - first);
    const Groups groups(weights + first * kStepDepth, count);
    for (int lane = 0; lane < count; ++lane) loss.size += groups.squares[lane];
    KT_REQUIRE(std::isfinite(loss.size), "a weight is NaN or infinite");
    uint8_t* record = records + first * kStepDepth / storage.scale_depth * storage.scale_bytes;
    const Fit fit = (format == Format::kQ4K ? write_q4_k : write_q4_1)(groups, groups.search(), count, record);
    groups.write_codes(fit, count, codes + first * kStepDepth / 2);
    for (int lane = 0; lane < count; ++lane) loss.error += fit.error[lane];
  }
  return loss;
}

}  // namespace

Loss quantize_int4(Format format, const uint16_t* weights, int rows, int depth, uint8_t* codes, uint8_t* scales) {
  KT_REQUIRE(format == Format::kQ4K || format == Format::kQ4_1, "four-bit integers are made as q4_k or q4_1");
  KT_REQUIRE(depth % storage_of({format}).scale_depth == 0, "a matrix's depth must be whole groups");
  require_avx2();
  return quantize_groups(format, weights, size_t(rows) * depth / kStepDepth, codes, scales);
}

}  // namespace kt
