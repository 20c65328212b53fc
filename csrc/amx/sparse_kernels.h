// The tasks of the indexer and of block-sparse attention, as an instruction set's kernels take them.
#pragma once

#include "amx/dense_kernels.h"

namespace kt {

constexpr int kMaxIndexQueries = 192;

// runner/kernels/compressor.py's `Entries`.
struct EntryCache {
  Bf16* entry(const int32_t* pages, unsigned number) const {
    return entries + (size_t(pages[number / page_entries]) * page_entries + number % page_entries) * dim;
  }

  Bf16* entries;
  int page_entries, dim, ratio;
};

// Consecutive tokens of one sequence, and some of its entries.
struct IndexScores {
  const Bf16* q;                 // at the first token, as are `weights` and `scores`
  Strided<const float> weights;  // if they are absent, each is 1
  EntryCache keys;
  const int32_t* pages;
  Strided<float> scores;  // a row starts at entry 0
  int tokens, heads, first_entry, end_entry;
};

// The positions that a token reads, one after another: those of its chosen blocks, and then of its unfinished one.
struct ChosenKeys {
  int whole_blocks() const { return end / block < top_k ? end / block : top_k; }
  int count() const { return whole_blocks() * block + end % block; }
  int position(int key) const {
    return (key / block < whole_blocks() ? chosen[key / block] : end / block) * block + key % block;
  }

  const int32_t* chosen;
  int top_k, block, end;
};

// One token's queries on one KV head, and some of its keys.
struct BlockAttention {
  const float* q;                 // at the group's first head, as is `shares`
  const uint16_t *keys, *values;  // page 0, this head. Both lie in rows
  const int32_t* pages;
  size_t page_stride;
  ChosenKeys chosen;
  float* shares;
  float scale;
  int heads, head_dim, first_key, end_key;
  bool is_fp8;
};

}  // namespace kt
