// MLA on the CPU runner's threads. runner/kernels/mla.py defines what it computes, and describes its two forms.
#pragma once

#include "amx/dense.h"

namespace kt {

// Each row of x is a latent and a key.
void cache_latents(Dense& dense, Strided<const float> x, float eps, const float* cos_sin,
                   std::span<const int32_t> slots, const LatentCache& cache);
// `out` is [count, rank].
void read_latents(Dense& dense, const LatentCache& cache, const int32_t* pages, int first, int count, float* out);

// Each head's query, whose last dims are not yet rotated.
struct LatentQueries {
  Strided<const float> q;
  const float* cos_sin;
  int heads, nope;
  float scale;
};

// `latents`, [tokens, heads, rank], holds the absorbed queries, and then what they attend to.
void attend_absorbed(Dense& dense, const LatentQueries& queries, std::span<const Span> spans,
                     Strided<const int32_t> page_table, const LatentCache& cache, float* latents);

// The keys and values that `up` has made for some positions: [count, heads, nope + value].
struct MadeKeys {
  Strided<const float> made;
  int first, count, value;
};

// A sequence's tokens meet its positions a block at a time, in order. `shares`, [heads, tokens, share_width(value)],
// carries them from call to call, and the last block fills `out`, [tokens, heads, value].
void attend_expanded(Dense& dense, const LatentQueries& queries, int tokens, int length, const MadeKeys& keys,
                     const int32_t* pages, const LatentCache& cache, float* shares, float* out);

}  // namespace kt
