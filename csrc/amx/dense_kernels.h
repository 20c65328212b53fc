// What an instruction set provides for the CPU runner, beside products. kernels/build_dense.cpp is compiled for each.
#pragma once

#include "amx/kernel_set.h"

namespace kt {

constexpr int kPageTokens = 16;
constexpr int kMaxHeadDim = 512;

// Rows that may lie apart: one for each token, or for each head of each token. An absent one gives null.
template <class T>
struct Strided {
  T* operator()(ptrdiff_t token, ptrdiff_t head = 0) const { return data + token * token_stride + head * head_stride; }

  T* data = nullptr;
  ptrdiff_t token_stride = 0, head_stride = 0;
};

struct Scoring {
  float scale;
  int window;          // a query sees this many last positions, its own included; 0: all
  float cap;           // scores become cap * tanh(score / cap); 0: no cap
  const float* sinks;  // null, or for each head one more logit, which carries no value
};

// Consecutive queries of one sequence on one KV head. Queries count (token, head of the group) pairs.
struct Attention {
  const float* q;  // the sequence's first token, the group's first head
  Bf16* out;
  const uint16_t *keys, *values;  // page 0, this head
  const int32_t* pages;
  size_t page_stride, token_stride;
  int head_dim, group_heads, first_position, first_query, end_query;
  Scoring scoring;  // its sinks begin at the group's first head
  bool is_fp8;      // a word of the cache is two E4M3 codes, and not a BF16
};

// Between GatedDeltaNet's steps, zeros pad a head to this.
constexpr int padded_head(int dims) { return round_up(dims, 32); }

// The SiLU of a causal convolution of some channels, such as a head of q, k or v, for consecutive tokens of one
// sequence.
struct Convolution {
  const float *x, *taps;  // at the first channel, as is `recent`
  float *recent, *out;    // out is [tokens, padded_head(width)]
  ptrdiff_t x_stride, channels;
  int ring_places, tap_count, dilation, first_position, tokens, width;
  float length;  // each output is scaled to it, unless it is 0
};

constexpr int kMaxStateRows = 2048, kMaxStateColumns = 128;
static_assert(kMaxStateRows * kMaxStateColumns * sizeof(float) <= kScratchBytes);

// A draft's update of one head is its k, the values that it writes, and a tail that begins with its decay.
constexpr int kUpdateTail = 4;

// Takes some columns of one head's state through accepted updates, and then through consecutive tokens.
struct DeltaRule {
  const float *q, *k;  // as the convolution leaves them, as are `values`
  const float* gates;  // each token's decay and strength
  float* values;       // at the first column, as is `state`. The outputs replace them
  float* state;
  float* updates;  // the head's first. A task writes only its own columns of them
  ptrdiff_t update_stride;
  int accepted, tokens, drafts;  // the drafts are the last tokens, and leave updates instead of changing the state
  int key_dim, value_dim, first_column, columns;
  bool starts;  // the state counts as zero, whatever it holds
};

constexpr int kMaxLatentDims = 1024, kMaxLatentQueries = 192, kMaxLatentSplits = 128;

// runner/kernels/mla.py's `LatentPages`.
struct LatentCache {
  int latent_words() const { return is_fp8 ? rank / 2 : rank; }
  int entry_words() const { return latent_words() + rope; }
  const uint16_t* entry(const int32_t* pages, unsigned position) const {
    return entries + (size_t(pages[position / kPageTokens]) * kPageTokens + position % kPageTokens) * entry_words();
  }

  uint16_t* entries;
  const float* norm;
  int rank, rope;
  bool is_fp8;
};

// RoPE that pairs 2i with 2i + 1. `cos_sin` has the cosines first.
inline void rotate_pairs(const float* x, const float* cos_sin, int dims, float* out) {
  for (int i = 0; i < dims / 2; ++i) {
    const float cos = cos_sin[i], sin = cos_sin[dims / 2 + i], even = x[2 * i], odd = x[2 * i + 1];
    out[2 * i] = even * cos - odd * sin, out[2 * i + 1] = odd * cos + even * sin;
  }
}

// A share is a query's attention to some positions: the sum of their weighted values, padding, the largest score, and
// the sum of the weights. Its odd number of lines spreads shares over the cache's sets.
constexpr int share_width(int value) { return round_up(value, 64) + 16; }

// Consecutive queries of one sequence, and some of its positions. Queries count (token, head) pairs.
struct LatentAttention {
  Strided<const float> q, q_rope;  // at the sequence's first token, as is `cos_sin`; q has `dims`
  Strided<const float> made;       // from `first_key` on, a key and a value. If it is absent, the latent is both
  LatentCache cache;
  const float* cos_sin;
  const int32_t* pages;
  float* shares;  // from `first_query` on
  float scale;
  int heads, dims, value, first_position, first_query, end_query, first_key, end_key;
  bool resumes;  // the shares hold earlier positions
};

struct IndexScores;
struct BlockAttention;

struct DenseKernels {
  void (*add_norm)(float* residual, const float* delta, float scale, const float* weight, float eps, int width,
                   Bf16* out);
  // out = base + scale * weight * the RMS norm of x. `weight` and `base` may be null.
  void (*norm_row)(const float* x, const float* weight, float scale, float eps, int width, const float* base,
                   float* out);
  float (*dot_rows)(const float* a, const Bf16* b, int width);
  void (*round_row)(const float* row, int width, Bf16* out);
  void (*activate_row)(const Activation& activation, const float* gate, const float* up, int width, Bf16* out);
  // The mean of sigmoid(gates) * x over `streams` runs of `width`.
  void (*gated_mean)(const Bf16* x, const float* gates, int streams, int width, Bf16* out);

  void (*attend)(const Attention& attention);

  void (*convolve)(const Convolution& convolution);
  void (*delta_rule)(const DeltaRule& rule, uint8_t* scratch);
  void (*gated_norm)(const float* x, const float* z, bool sigmoid_gate, const float* weight, float eps, int width,
                     Bf16* out);

  void (*read_latent)(const LatentCache& cache, const uint16_t* entry, float* out);
  void (*attend_latents)(const LatentAttention& attention, uint8_t* scratch);
  // Makes one query's output from its shares, which are `stride` apart.
  void (*join_shares)(const float* shares, size_t stride, int count, int value, float* out);

  void (*score_entries)(const IndexScores& scores, uint8_t* scratch);
  void (*attend_blocks)(const BlockAttention& attention, uint8_t* scratch);
};

}  // namespace kt
