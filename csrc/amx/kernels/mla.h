// MLA's attention in FP32, in both forms, with a running softmax over stretches of keys.
//
// The cache has a row for each position, so the lanes of scores are queries. A stretch is widened once, into rows
// that serve as both keys and values, and then meets the queries a panel at a time.
#pragma once

#include "amx/kernels/cache_words.h"
#include "amx/kernels/ragged.h"

namespace kt {
namespace {

constexpr int kLatentStretch = 96;
constexpr int kRegisterSums = kStrips * kBlockRows;
constexpr int kQueryStrips = kLanes == 8 ? 3 : 4, kPanelQueries = kQueryStrips * kLanes;
static_assert(kMaxLatentQueries % kPanelQueries == 0);
static_assert((kLatentStretch * share_width(kMaxLatentDims) + kMaxLatentQueries * kMaxLatentDims) * sizeof(float) <=
              kScratchBytes);

struct Operand {
  const float* data;
  size_t row_stride, depth_stride;
};

// The sums over i of left[row][i] * right[i]. `finish` joins each to what `out` holds.
template <int kRows, int kWidth, class Finish>
KT_INLINE void multiply_block(Operand left, const float* right, size_t right_stride, int depth, float* out,
                              size_t out_stride, Finish finish) {
  F32 sums[kRows * kWidth] = {};
  for (int i = 0; i < depth; ++i, left.data += left.depth_stride, right += right_stride) {
    F32 lanes[kWidth];
    KT_UNROLL
    for (int strip = 0; strip < kWidth; ++strip) lanes[strip] = load<F32>(right + strip * kLanes);
    KT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const F32 factor = splat(left.data[row * left.row_stride]);
      KT_UNROLL
      for (int strip = 0; strip < kWidth; ++strip)
        sums[row * kWidth + strip] = fma(lanes[strip], factor, sums[row * kWidth + strip]);
    }
  }
  KT_UNROLL
  for (int row = 0; row < kRows; ++row) {
    KT_UNROLL
    for (int strip = 0; strip < kWidth; ++strip) {
      float* to = out + row * out_stride + strip * kLanes;
      store(to, finish(to, row, sums[row * kWidth + strip]));
    }
  }
}

// scores[key][query] of one panel. Rows past `count` get nonsense.
template <int kWidth = kQueryStrips>
void score_panel(int strips, const float* keys, size_t key_stride, int count, const float* panel, int dims,
                 float* scores) {
  if constexpr (kWidth > 1)
    if (strips < kWidth) return score_panel<kWidth - 1>(strips, keys, key_stride, count, panel, dims, scores);
  constexpr int kRows = kRegisterSums / kWidth < 8 ? kRegisterSums / kWidth : 8;
  constexpr int kDepth = 1536 / kLanes;  // so much of a panel stays in L1
  static_assert(kLatentStretch % kRows == 0);
  for (int first = 0; first < dims; first += kDepth)
    for (int key = 0; key < count; key += kRows)
      multiply_block<kRows, kWidth>(
          {keys + key * key_stride + first, key_stride, 1}, panel + first * kPanelQueries, kPanelQueries,
          min(kDepth, dims - first), scores + key * kPanelQueries, kPanelQueries,
          [&](const float* old, int, F32 sum) KT_INLINE_LAMBDA { return first ? load<F32>(old) + sum : sum; });
}

// Turns a strip of queries' scores into weights. Each sees the keys up to its `last`. Gives what older weights keep.
KT_INLINE F32 weigh_scores(float* scores, int count, I32 last, F32& most, F32& total) {
  F32 now = most, sum{};
  for (int key = 0; key < count; ++key) now = max(now, key <= last ? load<F32>(scores + key * kPanelQueries) : most);
  for (int key = 0; key < count; ++key) {
    const F32 weights = key <= last ? exp(load<F32>(scores + key * kPanelQueries) - now) : F32{};
    store(scores + key * kPanelQueries, weights);
    sum += weights;
  }
  const F32 decay = exp(most - now);
  most = now, total = fma(total, decay, sum);
  return decay;
}

// Decays some columns of some queries' shares, and adds the weighted values.
template <int kRows = kBlockRows>
void add_values(int queries, const float* weights, const float* decays, const float* values, size_t value_stride,
                int count, float* shares, size_t share_stride) {
  if constexpr (kRows > 1)
    if (queries < kRows)
      return add_values<kRows - 1>(queries, weights, decays, values, value_stride, count, shares, share_stride);
  multiply_block<kRows, kStrips>({weights, 1, kPanelQueries}, values, value_stride, count, shares, share_stride,
                                 [&](const float* old, int row, F32 sum)
                                     KT_INLINE_LAMBDA { return fma(load<F32>(old), splat(decays[row]), sum); });
}

template <class T>
KT_INLINE void widen_row(const T* row, int width, float* out) {
  for_strips(width, [&](auto strip) KT_INLINE_LAMBDA { strip.write(out, strip.read(row)); });
}

void read_latent(const LatentCache& cache, const uint16_t* entry, float* out) {
  if (!cache.is_fp8) return widen_row(entry, cache.rank, out);
  const int words = cache.latent_words();
  for_strips(words, [&](auto strip) KT_INLINE_LAMBDA {
    uint16_t own[kLanes] = {};
    memcpy(own, entry + strip.first, strip.count * sizeof(uint16_t));
    for (const int part : {0, 1})
      strip.write(out + part * words,
                  Fp8Words::key(own, part) * Fp8Words::kScale * strip.read(cache.norm + part * words));
  });
}

// A row is the value, then the key unless the value is its first part too, and then the rotated key.
void widen_keys(const LatentAttention& task, int first, int count, float* rows, size_t stride) {
  constexpr int kKeysAhead = 4;
  const LatentCache& cache = task.cache;
  for (int key = first; key < first + count; ++key, rows += stride) {
    const uint16_t* entry = cache.entry(task.pages, key);
    const int ahead = min(key + kKeysAhead, task.end_key - 1);
    if (task.made.data) {
      const float* made = task.made(key - task.first_key);
      for (int i = 0; i < task.dims + task.value; i += kLineBytes / sizeof(float))
        prefetch_to_l2(task.made(ahead - task.first_key) + i);
      widen_row(made + task.dims, task.value, rows);
      widen_row(made, task.dims, rows + task.value);
    } else {
      for (int i = 0; i < cache.entry_words(); i += kLineBytes / sizeof(uint16_t))
        prefetch_to_l2(cache.entry(task.pages, ahead) + i);
      read_latent(cache, entry, rows);
    }
    widen_row(entry + cache.latent_words(), cache.rope, rows + task.dims + (task.made.data ? task.value : 0));
  }
}

// Scales and rotates the queries into panels, [dim][query]. Lanes without a query keep nonsense.
void lay_out_queries(const LatentAttention& task, float* panels) {
  const int dims = task.dims, rope = task.cache.rope;
  const float scale = task.scale;
  for (int query = 0; query < task.end_query - task.first_query; ++query) {
    const int token = (task.first_query + query) / task.heads, head = (task.first_query + query) % task.heads;
    const float* q = task.q(token, head);
    float rotated[kMaxLatentDims];
    rotate_pairs(task.q_rope(token, head), task.cos_sin + size_t(token) * rope, rope, rotated);
    float* to = panels + query / kPanelQueries * (dims + rope) * kPanelQueries + query % kPanelQueries;
    for (int i = 0; i < dims; ++i) to[i * kPanelQueries] = q[i] * scale;
    for (int i = 0; i < rope; ++i) to[(dims + i) * kPanelQueries] = rotated[i] * scale;
  }
}

void attend_latents(const LatentAttention& task, uint8_t* scratch) {
  const int queries = task.end_query - task.first_query, dims = task.dims + task.cache.rope;
  const int first_dim = task.made.data ? task.value : 0;
  const size_t row_stride = share_width(first_dim + dims), share_stride = share_width(task.value);
  float *rows = reinterpret_cast<float*>(scratch), *panels = rows + kLatentStretch * row_stride;
  lay_out_queries(task, panels);

  alignas(64) float scores[kLatentStretch * kPanelQueries], decays[kPanelQueries];
  F32 most[kMaxLatentQueries / kLanes] = {}, totals[kMaxLatentQueries / kLanes] = {};
  I32 positions[kMaxLatentQueries / kLanes] = {};
  for (int query = 0; query < queries; ++query) {
    float* share = task.shares + query * share_stride;
    if (!task.resumes) memset(share, 0, share_stride * sizeof(float)), share[share_stride - 2] = -3e38f;
    most[query / kLanes][query % kLanes] = share[share_stride - 2];
    totals[query / kLanes][query % kLanes] = share[share_stride - 1];
    positions[query / kLanes][query % kLanes] = task.first_position + (task.first_query + query) / task.heads;
  }
  const auto end_for = [&](int query) { return min(task.end_key, positions[query / kLanes][query % kLanes] + 1); };

  for (int start = task.first_key; start < end_for(queries - 1); start += kLatentStretch) {
    widen_keys(task, start, min(kLatentStretch, end_for(queries - 1) - start), rows, row_stride);
    for (int first = 0; first < queries; first += kPanelQueries) {
      const int own = min(kPanelQueries, queries - first), strips = ceil_div(own, kLanes);
      const int count = min(kLatentStretch, end_for(first + own - 1) - start);
      if (count <= 0) continue;
      score_panel(strips, rows + first_dim, row_stride, count, panels + first * dims, dims, scores);
      for (int strip = 0, i = first / kLanes; strip < strips; ++strip, ++i)
        store(decays + strip * kLanes,
              weigh_scores(scores + strip * kLanes, count, positions[i] - start, most[i], totals[i]));
      for (int column = 0; column < task.value; column += kStrips * kLanes)
        for (int sweeps = ceil_div(own, kBlockRows), query = 0; sweeps > 0; --sweeps) {
          const int taken = ceil_div(own - query, sweeps);
          add_values(taken, scores + query, decays + query, rows + column, row_stride, count,
                     task.shares + (first + query) * share_stride + column, share_stride);
          query += taken;
        }
    }
  }
  for (int query = 0; query < queries; ++query) {
    float* end = task.shares + (query + 1) * share_stride;
    end[-2] = most[query / kLanes][query % kLanes], end[-1] = totals[query / kLanes][query % kLanes];
  }
}

void join_shares(const float* shares, size_t stride, int count, int value, float* out) {
  const float* ends = shares + share_width(value) - 2;
  float most = ends[0], total = 0, weights[kMaxLatentSplits];
  for (int i = 1; i < count; ++i) most = max(most, ends[i * stride]);
  for (int i = 0; i < count; ++i) {
    weights[i] = exp(splat(ends[i * stride] - most))[0];
    total += weights[i] * ends[i * stride + 1];
  }
  for (int i = 0; i < count; ++i) {
    const F32 weight = splat(weights[i] / total);
    for_strips(value, [&](auto strip) KT_INLINE_LAMBDA {
      strip.write(out, fma(strip.read(shares + i * stride), weight, i ? strip.read(out) : F32{}));
    });
  }
}

}  // namespace
}  // namespace kt
