#include "amx/dense.h"

#include <algorithm>

#include "amx/scalars.h"

namespace kt {
namespace {

void cache_head(const float* head, const PagedCache& cache, uint16_t* words, int stride) {
  const int count = cache.head_words();
  for (int i = 0; i < count; ++i)
    words[i * stride] = cache.is_fp8 ? to_e4m3(head[i]) | to_e4m3(head[count + i]) << 8 : to_bf16(head[i]);
}

// Normalises one head if it has a weight, then rotates dimensions i and i + rope_dims / 2 of the first `rope_dims`
// together.
void rotate_head(const float* head, const float* norm, float eps, const float* cos_sin, int rope_dims, int dim,
                 float* out) {
  float normal[kMaxHeadDim];
  if (norm) {
    float squares = 0;
    for (int i = 0; i < dim; ++i) squares += head[i] * head[i];
    const float inverse = 1 / std::sqrt(squares / dim + eps);
    for (int i = 0; i < dim; ++i) normal[i] = head[i] * inverse * norm[i];
    head = normal;
  }
  std::copy(head + rope_dims, head + dim, out + rope_dims);
  const int half = rope_dims / 2;
  for (int i = 0; i < half; ++i) {
    out[i] = head[i] * cos_sin[i] - head[half + i] * cos_sin[half + i];
    out[half + i] = head[half + i] * cos_sin[i] + head[i] * cos_sin[half + i];
  }
}

}  // namespace

DenseMatrix::DenseMatrix(const Encoding& encoding, const Source& source)
    : rows(source.rows), layout(encoding, rows, source.depth), memory(Mapping::zeros(layout.bytes)) {
  pack_matrix(layout, source, memory.data());
}

void DenseMatrix::read_row(int row, float* out) const { kt::read_row(layout, memory.data(), row, out); }

// Subnormal numbers take a hundred times as long on Intel's cores, and decaying states and softmaxes make many.
void Dense::run(int tasks, const std::function<void(int task, uint8_t* scratch)>& work) {
  constexpr unsigned kFlushSubnormals = 0x8040;
  pool_.run(tasks, [&](int, int task, uint8_t* workspace) {
    const unsigned modes = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(modes | kFlushSubnormals);
    work(task, workspace);
    __builtin_ia32_ldmxcsr(modes);
  });
}

float* Dense::scratch(size_t floats) {
  if (scratch_.size() < floats * sizeof(float)) scratch_ = Mapping::zeros(std::bit_ceil(floats * sizeof(float)));
  return reinterpret_cast<float*>(scratch_.data());
}

void Dense::linear(const Bf16* x, int tokens, int x_width, std::span<const DenseMatrix* const> matrices, float* out) {
  struct Share {
    const DenseMatrix* matrix;
    Job job;
    int first_input, first_output;
    uint64_t rows_key;
  };
  const int depth = matrices[0]->layout.depth;
  std::vector<Job> jobs;
  split_rows(0, 0, tokens, min_tile_rows(kernels_, {&matrices[0]->layout.encoding, 1}, tuning_), tuning_, jobs);
  std::vector<Share> shares;
  size_t stride = 0;
  double remaining = 0;
  for (int first_input = 0; const DenseMatrix* matrix : matrices) {
    for (uint64_t key = next_key_; const Job& job : jobs) {
      shares.push_back({matrix, job, first_input, int(stride), key++});
      remaining += matrix->padded_rows() / kGroupRows * job_cost(job);
    }
    stride += matrix->padded_rows();
    if (x_width > depth) first_input += depth, next_key_ += jobs.size();
  }
  next_key_ += jobs.size();
  std::vector<Task> tasks;
  for (int number = 0; const Share& share : shares)
    remaining = split_groups({Task::Phase::kDown, number++, 0, 0, 0, 0}, share.matrix->padded_rows() / kGroupRows,
                             job_cost(share.job), remaining, pool_.threads(0) * tuning_.tasks_per_thread, tasks);

  pool_.run(tasks.size(), [&](int, int index, uint8_t* workspace) {
    const Task& task = tasks[index];
    const auto& [matrix, job, first_input, first_output, rows_key] = shares[task.job];
    const Bf16* rows[kMaxJobRows];
    for (int i = 0; i < job.rows; ++i) rows[i] = x + size_t(job.first + i) * x_width + first_input;
    kernels_.multiply({.matrix = {{{matrix->memory.data(), &matrix->layout}}, false, depth},
                       .first_group = task.first,
                       .end_group = task.end,
                       .rows = rows,
                       .row_count = job.rows,
                       .on_tiles = job.on_tiles,
                       .activation = nullptr,
                       .out = out + job.first * stride + first_output,
                       .out_stride = stride,
                       .past_cache = false,
                       .deltas = {},
                       .shrinks_left = nullptr,
                       .rows_key = rows_key},
                      tuning_, workspace);
  });
  expect_after(*matrices[0]);
}

// Products come in the same order for each token, so the workers can fetch the next matrix while Python runs.
void Dense::expect_after(const DenseMatrix& matrix) {
  constexpr size_t kMaxBytes = 1 << 20;
  *last_successor_ = {matrix.memory.data(), std::min(matrix.layout.bytes, kMaxBytes)};
  last_successor_ = &successors_[&matrix];
  pool_.expect(*last_successor_);
}

void Dense::rope_and_cache(const float* qkv, size_t stride, const float* cos_sin, int rope_dims,
                           const float* head_norms, float eps, const int32_t* slots, int tokens, int heads,
                           const PagedCache& cache, float* q) {
  const int dim = cache.head_dim;
  // A task takes a page of tokens, since their keys share lines.
  for_each_token(tokens, kTaskValues / kPageTokens, [&](size_t token) {
    const float *row = qkv + token * stride, *angles = cos_sin + token * rope_dims;
    for (int head = 0; head < heads; ++head)
      rotate_head(row + head * dim, head_norms, eps, angles, rope_dims, dim, q + (token * heads + head) * dim);
    const size_t page = slots[token] / kPageTokens, place = slots[token] % kPageTokens;
    for (int head = 0; head < cache.kv_heads; ++head) {
      float key[kMaxHeadDim];
      rotate_head(row + (heads + head) * dim, head_norms ? head_norms + dim : nullptr, eps, angles, rope_dims, dim,
                  key);
      const float* value = row + (heads + cache.kv_heads + head) * dim;
      const size_t start = (page * cache.kv_heads + head) * cache.head_words() * kPageTokens;
      const size_t own_row = start + place * cache.head_words();
      if (cache.keys_in_rows)
        cache_head(key, cache, cache.keys + own_row, 1);
      else
        cache_head(key, cache, cache.keys + start + place, kPageTokens);
      cache_head(value, cache, cache.values + own_row, 1);
    }
  });
}

void Dense::attention(const float* q, int heads, const Scoring& scoring, std::span<const Span> spans,
                      const int32_t* page_table, size_t table_stride, const PagedCache& cache, Bf16* out) {
  // A decode step has few queries on few KV heads. Smaller tasks read the cache more often, but use all the threads.
  int all_queries = 0;
  for (const Span& span : spans) all_queries += span.rows * heads;
  const int task_queries = std::bit_floor<unsigned>(std::clamp(all_queries / pool_.threads(0), 1, 64));
  const int dim = cache.head_dim, group_heads = heads / cache.kv_heads;
  const size_t head_stride = size_t(cache.head_words()) * kPageTokens, token_stride = size_t(heads) * dim;
  std::vector<Attention> tasks;
  for (const Span& span : spans) {
    const int queries = span.rows * group_heads;
    for (int head = 0; head < cache.kv_heads; ++head) {
      const size_t start = span.first_row * token_stride + head * group_heads * dim;
      Scoring of_group = scoring;
      if (scoring.sinks) of_group.sinks += head * group_heads;
      // Later queries see more keys, so they go first.
      for (int first = (queries - 1) / task_queries * task_queries; first >= 0; first -= task_queries)
        tasks.push_back({q + start, out + start, cache.keys + head * head_stride, cache.values + head * head_stride,
                         page_table, cache.kv_heads * head_stride, token_stride, dim, group_heads,
                         span.length - span.rows, first, std::min(first + task_queries, queries), of_group,
                         cache.is_fp8});
    }
    page_table += table_stride;
  }
  pool_.run(tasks.size(), [&](int, int task, uint8_t*) { kernels_.dense.attend(tasks[task]); });
}

}  // namespace kt
