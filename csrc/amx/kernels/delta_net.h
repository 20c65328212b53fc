// GatedDeltaNet's three steps for one head of one sequence, all in FP32.
#pragma once

#include "amx/dense_kernels.h"
#include "amx/kernels/ragged.h"

namespace kt {
namespace {

void convolve(const Convolution& task) {
  constexpr int kTokensAhead = 4;
  constexpr float kUnitEps = 1e-6f;
  const int tap_count = task.tap_count, first = task.first_position, tokens = task.tokens, width = task.width;
  const int dilation = task.dilation, places = task.ring_places;
  const auto kept = [&](int position) { return task.recent + position % places * task.channels; };
  const auto given = [&](int position) { return task.x + (position - task.first_position) * task.x_stride; };
  for (int token = 0; token < tokens; ++token) {
    // Tokens lie pages apart, so the hardware cannot foresee them.
    for (int i = 0; token + kTokensAhead < tokens && i < width; i += kLineBytes / sizeof(float))
      prefetch(given(first + token + kTokensAhead) + i);
    float* sums = task.out + token * padded_head(width);
    for (int i = 0; i < padded_head(width); i += kLanes) store(sums + i, F32{});
    for (int back = min(tap_count - 1, (first + token) / dilation); back >= 0; --back) {
      const int position = first + token - back * dilation;
      const float* input = position < first ? kept(position) : given(position);
      const float* tap = task.taps + (tap_count - 1 - back) * task.channels;
      for_strips(width, [&](auto strip) KT_INLINE_LAMBDA {
        store(sums + strip.first, fma(strip.read(input), strip.read(tap), load<F32>(sums + strip.first)));
      });
    }
    F32 squares{};
    for (int i = 0; i < width; i += kLanes) {
      const F32 sum = load<F32>(sums + i), value = sum * sigmoid(sum);
      store(sums + i, value);
      squares = fma(value, value, squares);
    }
    if (!task.length) continue;
    const float factor = task.length / __builtin_sqrtf(sum_of(squares) + kUnitEps);
    for (int i = 0; i < width; i += kLanes) store(sums + i, load<F32>(sums + i) * factor);
  }
  for (int position = first + max(0, tokens - places); position < first + tokens; ++position)
    memcpy(kept(position), given(position), width * sizeof(float));
}

// A state's columns do not meet, so a tile of them goes through all the tokens while it is in L1.
constexpr int kStateStrips = 2, kStateColumns = kStateStrips * kLanes;
static_assert(padded_head(1) % kStateColumns == 0);

float* written_values(const DeltaRule& task, int draft, int column) {
  return task.updates + draft * task.update_stride + task.key_dim + task.first_column + column;
}

// It repeats the arithmetic of the drafts, so the bits are as if they had been decoded.
void catch_up_tile(const DeltaRule& task, F32* tile, int column) {
  for (int draft = 0; draft < task.accepted; ++draft) {
    const float* k = task.updates + draft * task.update_stride;
    const F32 decay = splat(k[task.key_dim + task.value_dim]);
    F32 writes[kStateStrips] = {};
    memcpy(writes, written_values(task, draft, column), min(kStateColumns, task.columns - column) * sizeof(float));
    for (int row = 0; row < task.key_dim; ++row) {
      const F32 own_k = splat(k[row]);
      KT_UNROLL
      for (int i = 0; i < kStateStrips; ++i)
        tile[row * kStateStrips + i] = fma(tile[row * kStateStrips + i], decay, own_k * writes[i]);
    }
  }
}

// One pass over the tile does a token's write, its query, and the next token's key.
template <bool kAreDrafts>
void advance_tile(const DeltaRule& task, F32* tile, int column) {
  const int rows = task.key_dim, key_stride = padded_head(rows), value_stride = padded_head(task.value_dim);
  const int first = kAreDrafts ? task.tokens - task.drafts : 0, end = task.tokens - (kAreDrafts ? 0 : task.drafts);
  float* values = task.values + first * value_stride + column;
  F32 recalled[kStateStrips] = {};
  for (int row = 0; row < rows; ++row) {
    KT_UNROLL
    for (int i = 0; i < kStateStrips; ++i)
      recalled[i] = fma(tile[row * kStateStrips + i], splat(task.k[first * key_stride + row]), recalled[i]);
  }
  for (int token = first; token < end; ++token, values += value_stride) {
    const float *q = task.q + token * key_stride, *k = task.k + token * key_stride;
    const float* next_k = token + 1 < end ? k + key_stride : k;
    const F32 decay = splat(task.gates[2 * token]);
    F32 writes[kStateStrips], out[kStateStrips] = {};
    KT_UNROLL
    for (int i = 0; i < kStateStrips; ++i) {
      writes[i] = task.gates[2 * token + 1] * (load<F32>(values + i * kLanes) - decay * recalled[i]);
      recalled[i] = F32{};
      if constexpr (kAreDrafts) store(values + i * kLanes, writes[i]);
    }
    if constexpr (kAreDrafts)
      memcpy(written_values(task, token - first, column), values,
             min(kStateColumns, task.columns - column) * sizeof(float));
    for (int row = 0; row < rows; ++row) {
      const F32 own_q = splat(q[row]), own_k = splat(k[row]), next = splat(next_k[row]);
      KT_UNROLL
      for (int i = 0; i < kStateStrips; ++i) {
        F32& state = tile[row * kStateStrips + i];
        state = fma(state, decay, own_k * writes[i]);
        out[i] = fma(state, own_q, out[i]);
        recalled[i] = fma(state, next, recalled[i]);
      }
    }
    KT_UNROLL
    for (int i = 0; i < kStateStrips; ++i) store(values + i * kLanes, out[i]);
  }
}

// The same arithmetic for a lone token, whose time goes to fetching the state. So it takes the rows whole, in place.
void advance_rows(const DeltaRule& task) {
  constexpr int kRowsAhead = 8;
  const int rows = task.key_dim, columns = task.columns, stride = task.value_dim;
  const F32 decay = splat(task.gates[0]);
  F32 writes[kMaxStateColumns / kLanes] = {}, out[kMaxStateColumns / kLanes] = {};
  for (int row = 0; row < rows; ++row) {
    const float* state = task.state + row * stride;
    const F32 k = splat(task.k[row]);
    for (int i = 0; row + kRowsAhead < rows && i < columns; i += kLineBytes / sizeof(float))
      prefetch(state + kRowsAhead * stride + i);
    for_strips(columns, [&](auto strip) KT_INLINE_LAMBDA {
      F32& recalled = writes[unsigned(strip.first) / kLanes];
      recalled = fma(strip.read(state), k, recalled);
    });
  }
  for (int i = 0; i * kLanes < columns; ++i)
    writes[i] = task.gates[1] * (load<F32>(task.values + i * kLanes) - decay * writes[i]);
  for (int row = 0; row < rows; ++row) {
    float* state = task.state + row * stride;
    const F32 q = splat(task.q[row]), k = splat(task.k[row]);
    for_strips(columns, [&](auto strip) KT_INLINE_LAMBDA {
      const unsigned i = unsigned(strip.first) / kLanes;
      const F32 now = fma(strip.read(state), decay, k * writes[i]);
      strip.write(state, now);
      out[i] = fma(now, q, out[i]);
    });
  }
  memcpy(task.values, out, columns * sizeof(float));
}

// Tiles are copied out of the state, where their rows would all fall into a few sets of the cache.
void delta_rule(const DeltaRule& task, uint8_t* scratch) {
  if (task.tokens == 1 && !task.starts && !task.accepted) return advance_rows(task);
  const int rows = task.key_dim, columns = task.columns;
  const auto place = [&](int row, unsigned column) {
    return reinterpret_cast<F32*>(scratch) + (column / kStateColumns * rows + row) * kStateStrips +
           column % kStateColumns / kLanes;
  };
  for (int row = 0; row < rows; ++row) {
    const int known = task.starts ? 0 : columns;
    const float* from = task.state + row * task.value_dim;
    for_strips(known, [&](auto strip) KT_INLINE_LAMBDA { *place(row, strip.first) = strip.read(from); });
    for (int column = round_up(known, kLanes); column < round_up(columns, kStateColumns); column += kLanes)
      *place(row, column) = F32{};
  }
  for (int column = 0; column < columns; column += kStateColumns) {
    catch_up_tile(task, place(0, column), column);
    advance_tile<false>(task, place(0, column), column);
  }
  for (int row = 0; row < rows; ++row) {
    float* to = task.state + row * task.value_dim;
    for_strips(columns, [&](auto strip) KT_INLINE_LAMBDA { strip.write(to, *place(row, strip.first)); });
  }
  for (int column = 0; task.drafts && column < columns; column += kStateColumns)
    advance_tile<true>(task, place(0, column), column);
}

void gated_norm(const float* x, const float* z, bool sigmoid_gate, const float* weight, float eps, int width,
                Bf16* out) {
  F32 squares{};
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA { squares = fma(strip.read(x), strip.read(x), squares); });
  const float inverse = 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA {
    const F32 gate = strip.read(z), normed = strip.read(x) * inverse * strip.read(weight);
    strip.write(out, normed * (sigmoid_gate ? sigmoid(gate) : gate * sigmoid(gate)));
  });
}

}  // namespace
}  // namespace kt
