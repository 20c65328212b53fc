// The indexer and its compressor on the CPU. runner/kernels/indexer.py and compressor.py define what each computes.
#pragma once

#include "amx/dense.h"
#include "amx/sparse_kernels.h"

namespace kt {

// What turns a vector into a query or an entry: a norm, unless it is null, and RoPE.
struct HeadRope {
  void apply(const float* x, int token, Bf16* out) const;

  const float *norm, *cos_sin;  // cos_sin is [tokens, rope_dims]
  float eps;
  int dim, rope_dims;
  bool by_halves;
};

struct Compression {
  Strided<const float> x;
  const float* gate_bias;  // null: there are no gates
  int parts, ring_places;
  HeadRope rope;
  float* unfinished;
  const int32_t* state_pages;  // of each token
};

void rope_heads(Dense& dense, Strided<const float> x, int tokens, int heads, const HeadRope& rope, Bf16* out);
void compress(Dense& dense, const Compression& compression, std::span<const Span> spans,
              Strided<const int32_t> page_table, const EntryCache& cache);
void choose_entries(Dense& dense, const Bf16* q, Strided<const float> weights, int heads, std::span<const Span> spans,
                    Strided<const int32_t> page_table, const EntryCache& keys, int top_k, int32_t* chosen);

}  // namespace kt
