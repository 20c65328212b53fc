#include "amx/sparse_attention.h"

namespace kt {
namespace {

constexpr size_t kWaveTokens = 128;  // which bounds the memory of the shares
constexpr int kMinSplitKeys = 96;

// Where tokens are few, their keys are split too. How does not depend on the threads, so nor do the bits.
void attend_wave(Dense& dense, const float* q, int heads, float scale, std::span<const SparseQuery> queries,
                 const PagedCache& cache, Bf16* out) {
  const DenseKernels& kernels = dense.kernels().dense;
  const int dim = cache.head_dim, group = heads / cache.kv_heads;
  const size_t width = share_width(dim), head_stride = size_t(cache.head_words()) * kPageTokens;
  const int max_splits = std::max<int>(1, kMaxLatentSplits / (queries.size() * cache.kv_heads));
  const auto split_keys = [&](int count) { return round_up(ceil_div(count, max_splits), kMinSplitKeys); };
  float* shares = dense.scratch(queries.size() * max_splits * heads * width);
  const auto share_of = [&](size_t i, int split, int head) {
    return shares + ((i * max_splits + split) * heads + head) * width;
  };

  std::vector<BlockAttention> tasks;
  for (int head = 0; head < cache.kv_heads; ++head)
    for (int i = 0; const auto& [token, pages, keys] : queries) {
      const int count = keys.count(), size = split_keys(count);
      for (int first = 0; first < count; first += size)
        tasks.push_back({.q = q + (size_t(token) * heads + head * group) * dim,
                         .keys = cache.keys + head * head_stride,
                         .values = cache.values + head * head_stride,
                         .pages = pages,
                         .page_stride = cache.kv_heads * head_stride,
                         .chosen = keys,
                         .shares = share_of(i, first / size, head * group),
                         .scale = scale,
                         .heads = group,
                         .head_dim = dim,
                         .first_key = first,
                         .end_key = std::min(count, first + size),
                         .is_fp8 = cache.is_fp8});
      ++i;
    }
  dense.run(tasks.size(), [&](int task, uint8_t* scratch) { kernels.attend_blocks(tasks[task], scratch); });
  dense.for_each_token(queries.size() * heads, max_splits * dim, [&](int query) {
    const int i = query / heads, head = query % heads, count = queries[i].keys.count();
    float mean[kMaxHeadDim];
    kernels.join_shares(share_of(i, 0, head), heads * width, ceil_div(count, split_keys(count)), dim, mean);
    kernels.round_row(mean, dim, out + (size_t(queries[i].token) * heads + head) * dim);
  });
}

}  // namespace

void attend_blocks(Dense& dense, const float* q, int heads, float scale, std::span<const SparseQuery> queries,
                   const PagedCache& cache, Bf16* out) {
  for (size_t first = 0; first < queries.size(); first += kWaveTokens)
    attend_wave(dense, q, heads, scale, queries.subspan(first, std::min(kWaveTokens, queries.size() - first)), cache,
                out);
}

}  // namespace kt
