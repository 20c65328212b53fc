// Block-sparse GQA on the CPU. runner/kernels/sparse_attention.py defines what it computes.
#pragma once

#include "amx/dense.h"
#include "amx/sparse_kernels.h"

namespace kt {

// A token, with what it reads.
struct SparseQuery {
  int token;
  const int32_t* pages;
  ChosenKeys keys;
};

// q and out are [tokens, heads, head_dim]. The cache's keys lie in rows.
void attend_blocks(Dense& dense, const float* q, int heads, float scale, std::span<const SparseQuery> queries,
                   const PagedCache& cache, Bf16* out);

}  // namespace kt
