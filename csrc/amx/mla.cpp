#include "amx/mla.h"

#include <algorithm>

#include "amx/scalars.h"

namespace kt {
namespace {

constexpr int kBlockQueries = 64;
// A split of fewer positions would spend much of its time on laying out its queries, and on its share.
constexpr int kSplitStep = 96;

void cache_fp8(const float* latent, int rank, float eps, uint16_t* words) {
  float squares = 0;
  for (int i = 0; i < rank; ++i) squares += latent[i] * latent[i];
  const float inverse = 1 / std::sqrt(squares / rank + eps);
  for (int i = 0; i < rank / 2; ++i)
    words[i] = to_e4m3(latent[i] * inverse) | to_e4m3(latent[rank / 2 + i] * inverse) << 8;
}

Strided<const float> from(Strided<const float> rows, int token, int head, int dim) {
  return {rows(token, head) + dim, rows.token_stride, rows.head_stride};
}

}  // namespace

void cache_latents(Dense& dense, Strided<const float> x, float eps, const float* cos_sin,
                   std::span<const int32_t> slots, const LatentCache& cache) {
  const DenseKernels& kernels = dense.kernels().dense;
  dense.for_each_token(slots.size(), cache.rank, [&](size_t token) {
    uint16_t* entry = cache.entries + size_t(slots[token]) * cache.entry_words();
    if (cache.is_fp8)
      cache_fp8(x(token), cache.rank, eps, entry);
    else
      kernels.add_norm(const_cast<float*>(x(token)), nullptr, 0, cache.norm, eps, cache.rank, entry);
    float key[kMaxLatentDims];
    rotate_pairs(x(token) + cache.rank, cos_sin + token * cache.rope, cache.rope, key);
    kernels.round_row(key, cache.rope, entry + cache.latent_words());
  });
}

void read_latents(Dense& dense, const LatentCache& cache, const int32_t* pages, int first, int count, float* out) {
  dense.for_each_token(count, cache.rank, [&](size_t i) {
    dense.kernels().dense.read_latent(cache, cache.entry(pages, first + i), out + i * cache.rank);
  });
}

// Where blocks of queries are few, their positions are split too. How does not depend on the threads, so nor do the
// bits.
void attend_absorbed(Dense& dense, const LatentQueries& queries, std::span<const Span> spans,
                     Strided<const int32_t> page_table, const LatentCache& cache, float* latents) {
  struct Join {
    size_t first_share;
    int queries, splits;
  };
  const int heads = queries.heads, rank = cache.rank, width = share_width(rank);
  int64_t work = 0;
  for (const Span& span : spans) work += int64_t(ceil_div(span.rows * heads, kBlockQueries)) * span.length;
  const int split_keys = round_up(ceil_div(work, kMaxLatentSplits), kSplitStep);

  std::vector<Join> joins;
  size_t shares = 0;
  for (const Span& span : spans) {
    joins.push_back({shares, span.rows * heads, ceil_div(span.length, split_keys)});
    shares += size_t(joins.back().queries) * joins.back().splits;
  }
  float* scratch = dense.scratch(shares * width);
  std::vector<LatentAttention> tasks;
  std::vector<std::pair<int, int>> outputs;  // a span, and a query of it
  for (int i = 0; const auto& [first_row, rows, length] : spans) {
    const auto [first_share, count, splits] = joins[i];
    for (int split = 0; split < splits; ++split)
      for (int first = 0; first < count; first += kBlockQueries)
        tasks.push_back({.q = {latents + size_t(first_row) * heads * rank, heads * rank, rank},
                         .q_rope = from(queries.q, first_row, 0, queries.nope),
                         .made = {},
                         .cache = cache,
                         .cos_sin = queries.cos_sin + size_t(first_row) * cache.rope,
                         .pages = page_table(i),
                         .shares = scratch + (first_share + size_t(split) * count + first) * width,
                         .scale = queries.scale,
                         .heads = heads,
                         .dims = rank,
                         .value = rank,
                         .first_position = length - rows,
                         .first_query = first,
                         .end_query = std::min(first + kBlockQueries, count),
                         .first_key = split * split_keys,
                         .end_key = std::min(length, (split + 1) * split_keys),
                         .resumes = false});
    for (int query = 0; query < count; ++query) outputs.emplace_back(i, query);
    ++i;
  }
  const DenseKernels& kernels = dense.kernels().dense;
  dense.run(tasks.size(), [&](int task, uint8_t* workspace) { kernels.attend_latents(tasks[task], workspace); });
  dense.for_each_token(outputs.size(), shares / std::max<size_t>(1, outputs.size()) * rank, [&](int output) {
    const auto [span, query] = outputs[output];
    const auto [first_share, count, splits] = joins[span];
    kernels.join_shares(scratch + (first_share + query) * width, size_t(count) * width, splits, rank,
                        latents + (size_t(spans[span].first_row) * heads + query) * rank);
  });
}

void attend_expanded(Dense& dense, const LatentQueries& queries, int tokens, int length, const MadeKeys& keys,
                     const int32_t* pages, const LatentCache& cache, float* shares, float* out) {
  const DenseKernels& kernels = dense.kernels().dense;
  const int heads = queries.heads, width = share_width(keys.value), earlier = length - tokens;
  const int first_token = std::max(0, keys.first - earlier), seeing = tokens - first_token;
  // Larger blocks widen the keys less often.
  const bool are_many = heads * (seeing / kMaxLatentQueries) >= 4 * dense.pool().threads(0);
  const int size = are_many ? kMaxLatentQueries : kBlockQueries, blocks = ceil_div(seeing, size);
  dense.run(heads * blocks, [&](int task, uint8_t* workspace) {
    // Later tokens see more keys, so they go first.
    const int head = task % heads, first = first_token + (blocks - 1 - task / heads) * size;
    kernels.attend_latents({.q = from(queries.q, 0, head, 0),
                            .q_rope = from(queries.q, 0, head, queries.nope),
                            .made = from(keys.made, 0, head, 0),
                            .cache = cache,
                            .cos_sin = queries.cos_sin,
                            .pages = pages,
                            .shares = shares + (size_t(head) * tokens + first) * width,
                            .scale = queries.scale,
                            .heads = 1,
                            .dims = queries.nope,
                            .value = keys.value,
                            .first_position = earlier,
                            .first_query = first,
                            .end_query = std::min(first + size, tokens),
                            .first_key = keys.first,
                            .end_key = keys.first + keys.count,
                            .resumes = keys.first > 0},
                           workspace);
  });
  if (keys.first + keys.count < length) return;
  dense.for_each_token(tokens, heads * keys.value, [&](size_t token) {
    for (size_t head = 0; head < size_t(heads); ++head)
      kernels.join_shares(shares + (head * tokens + token) * width, 0, 1, keys.value,
                          out + (token * heads + head) * keys.value);
  });
}

}  // namespace kt
