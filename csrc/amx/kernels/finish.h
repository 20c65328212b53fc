// Turns a group's sums into its output: factors, biases, adapters' deltas, and for gate and up the activation.
#pragma once

#include "amx/kernels/low_rank.h"
#include "amx/kernels/math.h"
#include "amx/kernels/walk.h"

namespace kt {
namespace {

// Finishes a pair of panels, row by row. With an activation they are gate and up, and give 16 outputs.
class PairFinisher {
 public:
  PairFinisher(const Product& product, int pair, float format_factor)
      : activation_(product.activation), past_cache_(product.past_cache) {
    const auto [piece, panel, block] = locate(product.matrix, 2 * pair, 0);
    const MatrixLayout& layout = *piece.layout;
    const uint8_t* factors = piece.data + layout.factors_offset + panel * layout.factors_stride;
    const uint8_t* biases = piece.data + layout.bias_offset + panel * layout.bias_stride;
    if (layout.storage.factor_lanes > 1)  // the same pair of the next group
      for (const int i : {0, 1}) prefetch(factors + (kGroupPanels + i) * layout.factors_stride);
    for (int strip = 0; strip < kPairStrips; ++strip) {
      F32& factor = factors_[strip] = splat(format_factor);
      const int second = strip / kPanelStrips, within = strip % kPanelStrips * kVectorBytes;
      if (layout.storage.factor_lanes == 1) factor *= load<float>(factors + second * layout.factors_stride);
      if (layout.storage.factor_lanes > 1) factor *= load<F32>(factors + second * layout.factors_stride + within);
      biases_[strip] = layout.encoding.biased ? load<F32>(biases + second * layout.bias_stride + within) : F32{};
    }
    const size_t value_bytes = activation_ ? sizeof(Bf16) : sizeof(float);
    const size_t outputs = activation_ ? kPanelRows : 2 * kPanelRows;
    out_ = static_cast<uint8_t*>(product.out) + pair * outputs * value_bytes;
    out_stride_ = product.out_stride * value_bytes;
    first_delta_ = pair % 2 * outputs, delta_stride_ = activation_ ? kGroupRows / 2 : kPanelRows;
  }

  // `sums` are the row's for this pair, and `deltas` the row's for the group, as `expand` leaves them.
  template <bool kAdapted = false>
  KT_INLINE void finish(int row, const float* sums, const float* deltas = nullptr) const {
    const auto value = [&](int strip) KT_INLINE_LAMBDA {
      const F32 base = fma(load<F32>(sums + strip * kLanes), factors_[strip], biases_[strip]);
      const int delta = first_delta_ + strip / kPanelStrips * delta_stride_ + strip % kPanelStrips * kLanes;
      return kAdapted ? base + load<F32>(deltas + delta) : base;
    };
    uint8_t* out = out_ + row * out_stride_;
    if (activation_) {
      prefetch_to_l2(out + kLineBytes);  // where the next group writes
      KT_UNROLL
      for (int i = 0; i < kPanelStrips; ++i)
        store_bf16(reinterpret_cast<Bf16*>(out) + i * kLanes,
                   activate(*activation_, value(i), value(kPanelStrips + i)));
    } else {
      KT_UNROLL
      for (int i = 0; i < kPairStrips; ++i) {
        float* to = reinterpret_cast<float*>(out) + i * kLanes;
        past_cache_ ? store_past_cache(to, value(i)) : store(to, value(i));
      }
    }
  }

 private:
  static constexpr int kPairStrips = 2 * kPanelStrips;
  F32 factors_[kPairStrips], biases_[kPairStrips];
  const Activation* activation_;
  uint8_t* out_;
  size_t out_stride_;
  int first_delta_, delta_stride_;
  bool past_cache_;
};

// `deltas` begin at row `first`.
template <bool kAdapted>
void finish_rows(const Product& product, int group, const float* sums, float format_factor, int first, int end,
                 const float* deltas = nullptr) {
  const PairFinisher pairs[] = {{product, 2 * group, format_factor}, {product, 2 * group + 1, format_factor}};
  for (int row = first; row < end; ++row)
    for (const int i : {0, 1})
      pairs[i].finish<kAdapted>(row, sums + row * kGroupRows + i * 2 * kPanelRows,
                                kAdapted ? deltas + (row - first) * kGroupRows : nullptr);
}

// Calls `finish(first, end, deltas)` for the rows without an adapter, with null, and then for runs of the others.
template <class Finish>
KT_INLINE void for_runs_of_rows(const Product& product, int group, Finish finish) {
  const int base_rows = product.deltas.empty() ? product.row_count : product.deltas[0].first_row;
  if (base_rows) finish(0, base_rows, nullptr);
  if (product.shrinks_left) await_zero(*product.shrinks_left);
  for (const Delta& delta : product.deltas)
    for (int done = 0; done < delta.rows; done += kDeltaRows) {
      alignas(64) float expanded[kDeltaRows * kGroupRows];
      const int first = delta.first_row + done, rows = min(kDeltaRows, delta.rows - done);
      expand(delta, group, done, rows, expanded);
      finish(first, first + rows, expanded);
    }
}

void finish_group(const Product& product, int group, const float* sums, float format_factor) {
  for_runs_of_rows(product, group, [&](int first, int end, const float* deltas) KT_INLINE_LAMBDA {
    deltas ? finish_rows<true>(product, group, sums, format_factor, first, end, deltas)
           : finish_rows<false>(product, group, sums, format_factor, first, end);
  });
}

}  // namespace
}  // namespace kt
