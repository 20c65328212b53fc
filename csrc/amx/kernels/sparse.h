// The indexer's scores and block-sparse attention. Their caches lie in rows as MLA's does, so they use its panels.
#pragma once

#include "amx/kernels/mla.h"
#include "amx/sparse_kernels.h"

namespace kt {
namespace {

constexpr int kSparseStretch = 48;
static_assert(kMaxIndexQueries % kPanelQueries == 0);
static_assert((kSparseStretch * share_width(kMaxHeadDim) + kMaxIndexQueries * kMaxHeadDim) * sizeof(float) <=
              kScratchBytes);

KT_INLINE void prefetch_row(const uint16_t* row, int words) {
  for (int i = 0; i < words; i += kLineBytes / sizeof(uint16_t)) prefetch_to_l2(row + i);
}

// Each score adds its heads in order, so its bits do not depend on the tokens beside it.
void score_entries(const IndexScores& task, uint8_t* scratch) {
  const int dim = task.keys.dim, queries = task.tokens * task.heads;
  const size_t stride = share_width(dim);
  float *rows = reinterpret_cast<float*>(scratch), *panels = rows + kSparseStretch * stride;
  for (int query = 0; query < queries; ++query) {
    widen_row(task.q + query * dim, dim, rows);
    float* to = panels + query / kPanelQueries * dim * kPanelQueries + query % kPanelQueries;
    for (int i = 0; i < dim; ++i) to[i * kPanelQueries] = rows[i];
  }

  alignas(64) float products[kSparseStretch * kPanelQueries];
  for (int start = task.first_entry; start < task.end_entry; start += kSparseStretch) {
    const int count = min(kSparseStretch, task.end_entry - start);
    for (int i = 0; i < count; ++i) {
      prefetch_row(task.keys.entry(task.pages, min(start + kSparseStretch + i, task.end_entry - 1)), dim);
      widen_row(task.keys.entry(task.pages, start + i), dim, rows + i * stride);
    }
    for (int first = 0; first < queries; first += kPanelQueries) {
      const int own = min(kPanelQueries, queries - first), strips = ceil_div(own, kLanes);
      score_panel(strips, rows, stride, count, panels + first * dim, dim, products);
      for (int i = 0; i < count; ++i)  // as vectors, since a branch on each sign would be mispredicted
        for (float* strip = products + i * kPanelQueries; strip < products + i * kPanelQueries + own; strip += kLanes)
          store(strip, max(load<F32>(strip), F32{}));
      for (int query = 0; query < own; ++query) {
        const int token = (first + query) / task.heads, head = (first + query) % task.heads;
        const float weight = task.weights.data ? task.weights(token)[head] : 1;
        float* scores = task.scores(token) + start;
        if (!head) memset(scores, 0, count * sizeof(float));
        for (int i = 0; i < count; ++i) scores[i] += weight * products[i * kPanelQueries + query];
      }
    }
  }
}

KT_INLINE void widen_head(const uint16_t* row, int words, bool is_fp8, float* out) {
  if (!is_fp8) return widen_row(row, words, out);
  for_strips(words, [&](auto strip) KT_INLINE_LAMBDA {
    uint16_t own[kLanes] = {};
    memcpy(own, row + strip.first, strip.count * sizeof(uint16_t));
    strip.write(out, Fp8Words::key(own, 0) * Fp8Words::kScale);
    strip.write(out + words, Fp8Words::key(own, 1) * Fp8Words::kScale);
  });
}

void attend_panel(const BlockAttention& task, int first, float* rows) {
  const int dim = task.head_dim, words = task.is_fp8 ? dim / 2 : dim;
  const int queries = min(kPanelQueries, task.heads - first), strips = ceil_div(queries, kLanes);
  const size_t stride = share_width(dim);
  float *panel = rows + kSparseStretch * stride, *shares = task.shares + first * stride;
  for (int query = 0; query < queries; ++query)
    for (int i = 0; i < dim; ++i) panel[i * kPanelQueries + query] = task.q[(first + query) * dim + i] * task.scale;
  memset(shares, 0, queries * stride * sizeof(float));

  alignas(64) float scores[kSparseStretch * kPanelQueries], decays[kPanelQueries];
  F32 most[kQueryStrips], totals[kQueryStrips] = {};
  for (F32& strip : most) strip = splat(-3e38f);
  const auto offset_of = [&](int key) {
    const unsigned position = task.chosen.position(min(key, task.end_key - 1));
    return task.pages[position / kPageTokens] * task.page_stride + position % kPageTokens * words;
  };
  size_t offsets[kSparseStretch];
  for (int i = 0; i < kSparseStretch; ++i) offsets[i] = offset_of(task.first_key + i);
  for (int start = task.first_key; start < task.end_key; start += kSparseStretch) {
    // Blocks are scattered, so the hardware cannot foresee them. Keys and values fetch each other's next rows.
    const int count = min(kSparseStretch, task.end_key - start);
    for (int i = 0; i < count; ++i) {
      prefetch_row(task.values + offsets[i], words);
      widen_head(task.keys + offsets[i], words, task.is_fp8, rows + i * stride);
    }
    score_panel(strips, rows, stride, count, panel, dim, scores);
    for (int i = 0; i < strips; ++i)
      store(decays + i * kLanes, weigh_scores(scores + i * kLanes, count, I32{} + count, most[i], totals[i]));
    for (int i = 0; i < count; ++i) {
      widen_head(task.values + offsets[i], words, task.is_fp8, rows + i * stride);
      offsets[i] = offset_of(start + kSparseStretch + i);
      prefetch_row(task.keys + offsets[i], words);
    }
    for (int column = 0; column < dim; column += kStrips * kLanes)
      for (int query = 0; query < queries; query += kBlockRows)
        add_values(queries - query, scores + query, decays + query, rows + column, stride, count,
                   shares + query * stride + column, stride);
  }
  for (int query = 0; query < queries; ++query) {
    float* end = shares + (query + 1) * stride;
    end[-2] = most[query / kLanes][query % kLanes], end[-1] = totals[query / kLanes][query % kLanes];
  }
}

void attend_blocks(const BlockAttention& task, uint8_t* scratch) {
  for (int first = 0; first < task.heads; first += kPanelQueries)
    attend_panel(task, first, reinterpret_cast<float*>(scratch));
}

}  // namespace
}  // namespace kt
