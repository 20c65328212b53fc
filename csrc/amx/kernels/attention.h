// Causal attention over cache pages for the CPU runner, in FP32, with a running softmax over stretches of keys.
#pragma once

#include "amx/kernels/cache_words.h"

namespace kt {
namespace {

constexpr int kMostQueries = kLanes / 2, kStretch = 256;
constexpr int kPageStrips = kPageTokens / kLanes;

// sums[query] += the sum over i of left[query][first + i] * (right's row i). Scores and outputs both are this.
template <int kQueries, int kRowStrips, int kWidth, class Read>
KT_INLINE void add_outer_products(F32 (&sums)[kQueries][kRowStrips], const float (&left)[kQueries][kWidth], int first,
                                  int count, Read right) {
  for (int i = 0; i < count; ++i) {
    KT_UNROLL
    for (int strip = 0; strip < kRowStrips; ++strip) {
      const F32 values = right(i, strip * kLanes);
      KT_UNROLL
      for (int query = 0; query < kQueries; ++query)
        sums[query][strip] = fma(values, splat(left[query][first + i]), sums[query][strip]);
    }
  }
}

class RunningSoftmax {
 public:
  KT_INLINE void start_with_sink(float logit) { most_ = logit, total_ = 1; }

  // Of `count` scores, turns those in [first, end) into weights and the rest into zeros. Rescales the earlier output.
  KT_INLINE void add(float* scores, int first, int end, int count, float* output, int width) {
    const I32 lane = generate<I32>([](int i) { return i; });
    const auto visible = [&](int i) { return (lane + i >= first) & (lane + i < end); };
    F32 most = splat(most_), total{};
    for (int i = 0; i < end; i += kLanes) most = max(most, visible(i) ? load<F32>(scores + i) : most);
    const float now = max_of(most);
    for (int i = 0; i < count; i += kLanes) {
      const F32 weights = visible(i) ? exp(load<F32>(scores + i) - now) : F32{};
      store(scores + i, weights);
      total += weights;
    }
    const F32 decay = exp(splat(most_ - now));
    for (int i = 0; i < width; i += kLanes) store(output + i, load<F32>(output + i) * decay);
    total_ = total_ * decay[0] + sum_of(total);
    most_ = now;
  }
  float total() const { return total_; }

 private:
  float most_ = -3e38f, total_ = 0;
};

template <class Words, int kQueries>
void attend_queries(const Attention& task, int first) {
  // Few queries take several pages, or runs of 16 dims, at once, or each FMA would wait for the one before. Past the
  // end they repeat the last one.
  constexpr int kRuns = kQueries > 2 ? 1 : 4 / kPageStrips, kRun = kRuns * kPageTokens, kRunStrips = kRun / kLanes;
  const int dim = task.head_dim, words = dim / Words::kParts;
  const Scoring& scoring = task.scoring;
  const auto position = [&](int query) { return task.first_position + (first + query) / task.group_heads; };
  const auto oldest = [&](int query) { return scoring.window ? max(0, position(query) + 1 - scoring.window) : 0; };
  const auto offset = [&](int query) {
    return (first + query) / task.group_heads * task.token_stride + (first + query) % task.group_heads * dim;
  };
  alignas(64) float q[kQueries][kMaxHeadDim], output[kQueries][kMaxHeadDim], scores[kQueries][kStretch];
  RunningSoftmax softmax[kQueries];
  for (int query = 0; query < kQueries; ++query) {
    if (scoring.sinks) softmax[query].start_with_sink(scoring.sinks[(first + query) % task.group_heads]);
    for (int i = 0; i < dim; i += kLanes) {
      store(q[query] + i, load<F32>(task.q + offset(query) + i) * (scoring.scale * Words::kScale));
      store(output[query] + i, F32{});
    }
  }

  const int length = position(kQueries - 1) + 1;
  for (int start = oldest(0) / kPageTokens * kPageTokens; start < length; start += kStretch) {
    // What lies behind every query's window may be NaN, which a weight of zero would not hide.
    const int count = min(kStretch, length - start), behind = max(0, oldest(0) - start);
    const auto page = [&](int key) {
      return task.pages[min(start + key, length - 1) / kPageTokens] * task.page_stride;
    };
    for (int key = 0; key < count; key += kRun) {
      const uint16_t* keys[kRuns];
      for (int run = 0; run < kRuns; ++run) {
        // Pages are scattered, so the hardware cannot foresee them.
        const int own = key + run * kPageTokens;
        const size_t here = page(own), later = page(own + kRun);
        keys[run] = task.keys + here;
        for (int i = 0; i < words * kPageTokens; i += kLineBytes / sizeof(uint16_t)) {
          prefetch_to_l2(task.keys + later + i);
          prefetch_to_l2(task.values + here + i);
        }
      }
      F32 sums[kQueries][kRunStrips] = {};
      KT_UNROLL
      for (int part = 0; part < Words::kParts; ++part)
        add_outer_products(sums, q, part * words, words, [&](int i, int lane) KT_INLINE_LAMBDA {
          return Words::key(keys[lane / kPageTokens] + i * kPageTokens + lane % kPageTokens, part);
        });
      KT_UNROLL
      for (int i = 0; i < kQueries * kRunStrips; ++i)
        store(scores[i / kRunStrips] + key + i % kRunStrips * kLanes, sums[i / kRunStrips][i % kRunStrips]);
    }
    for (int query = 0; query < kQueries; ++query) {
      float* row = scores[query];
      if (scoring.cap)
        for (int i = 0; i < count; i += kLanes) store(row + i, scoring.cap * tanh(load<F32>(row + i) / scoring.cap));
      softmax[query].add(row, oldest(query) - start, min(count, position(query) + 1 - start), count, output[query],
                         dim);
    }
    for (int column = 0; column < dim; column += kRun) {
      F32 sums[kQueries][kRunStrips] = {};
      for (int key = behind, end; key < count; key = end) {
        end = min(count, key - key % kPageTokens + kPageTokens);
        const uint16_t* values = task.values + page(key) + key % kPageTokens * words;
        add_outer_products(sums, scores, key, end - key, [&](int i, int lane) KT_INLINE_LAMBDA {
          return Words::value(values + i * words + min(column + lane, dim - kLanes) / Words::kParts);
        });
      }
      KT_UNROLL
      for (int i = 0; i < kQueries * kRunStrips; ++i)
        if (const int at = column + i % kRunStrips * kLanes; at < dim) {
          float* total = output[i / kRunStrips] + at;
          store(total, load<F32>(total) + sums[i / kRunStrips][i % kRunStrips]);
        }
    }
  }
  for (int query = 0; query < kQueries; ++query) {
    float* ordered = q[query];
    for (int i = 0; i < dim; ++i) ordered[Words::dim_at(i, dim)] = output[query][i] * Words::kScale;
    for (int i = 0; i < dim; i += kLanes)
      store_bf16(task.out + offset(query) + i, load<F32>(ordered + i) / softmax[query].total());
  }
}

template <class Words, int kQueries = kMostQueries>
void attend_from(const Attention& task, int first) {
  for (; first + kQueries <= task.end_query; first += kQueries) attend_queries<Words, kQueries>(task, first);
  if constexpr (kQueries > 1) attend_from<Words, kQueries / 2>(task, first);
}

void attend(const Attention& task) {
  (task.is_fp8 ? attend_from<Fp8Words> : attend_from<Bf16Words>)(task, task.first_query);
}

}  // namespace
}  // namespace kt
