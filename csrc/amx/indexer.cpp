#include "amx/indexer.h"

#include <algorithm>
#include <numeric>

#include "amx/scalars.h"

namespace kt {
namespace {

constexpr int kTaskQueries = 48, kTaskEntries = 960;
constexpr size_t kWaveScores = 1 << 21;  // so that memory does not grow with the context times the tokens

float* unfinished_at(const Compression& task, const Span& span, int position, int dim) {
  const size_t place = size_t(task.state_pages[span.first_row]) * task.ring_places + position % task.ring_places;
  return task.unfinished + place * task.parts * 2 * dim;
}

// `before` has the sequence's unfinished entries as of the position before the span.
void compress_entry(const Compression& task, const Span& span, const float* before, const int32_t* pages,
                    const EntryCache& cache, int number) {
  const int dim = cache.dim, ratio = cache.ratio, parts = task.parts, start = span.length - span.rows;
  const int opens = (number + 1 - parts) * ratio, closes = (number + 1) * ratio, own = number % parts * 2 * dim;
  const bool resumes = opens < start && start > 0;
  float mean[kMaxHeadDim], top[kMaxHeadDim], total[kMaxHeadDim];
  for (int i = 0; i < dim; ++i)
    mean[i] = resumes ? before[own + i] : 0, top[i] = resumes ? before[own + dim + i] : -3e38f, total[i] = resumes;
  for (int position = std::max(opens, start); position < std::min(closes, span.length); ++position) {
    const int part = (position - opens) / ratio, first_bias = (position % ratio * parts + part) * dim;
    const float* values = task.x(span.first_row + position - start) + part * dim;
    for (int i = 0; i < dim; ++i) {
      const float gate = task.gate_bias ? values[parts * dim + i] + task.gate_bias[first_bias + i] : 0;
      const float smaller = std::exp(-std::abs(gate - top[i]));
      const float kept = gate > top[i] ? smaller : 1, added = gate > top[i] ? 1 : smaller;
      mean[i] = mean[i] * kept + values[i] * added, total[i] = total[i] * kept + added, top[i] = std::max(top[i], gate);
    }
    if (position + 1 == closes || position < span.length - task.ring_places) continue;
    float* after = unfinished_at(task, span, position, dim) + own;
    for (int i = 0; i < dim; ++i) after[i] = mean[i] / total[i], after[dim + i] = top[i] + std::log(total[i]);
  }
  if (closes > span.length) return;
  for (int i = 0; i < dim; ++i) mean[i] /= total[i];
  task.rope.apply(mean, span.first_row + closes - 1 - start, cache.entry(pages, number));
}

// An integer in the order of the floats, among which NaN has a place too.
int32_t rank_of(float score) {
  const auto bits = std::bit_cast<int32_t>(score);
  return bits ^ (bits >> 31 & 0x7fffffff);
}

void keep_best(const float* scores, int count, int top_k, int32_t* chosen) {
  std::vector<int32_t> ranks(count);
  std::transform(scores, scores + count, ranks.begin(), rank_of);
  std::nth_element(ranks.begin(), ranks.begin() + top_k - 1, ranks.end(), std::greater());
  const int32_t last = ranks[top_k - 1];
  int ties = std::count(ranks.begin(), ranks.begin() + top_k, last);
  for (int number = 0; number < count; ++number)
    if (const int32_t rank = rank_of(scores[number]); rank > last || (rank == last && ties-- > 0)) *chosen++ = number;
}

}  // namespace

void HeadRope::apply(const float* x, int token, Bf16* out) const {
  float squares = 0, head[kMaxHeadDim];
  for (int i = 0; norm && i < dim; ++i) squares += x[i] * x[i];
  const float inverse = 1 / std::sqrt(squares / dim + eps);
  for (int i = 0; i < dim; ++i) head[i] = norm ? x[i] * inverse * norm[i] : x[i];
  const int pairs = rope_dims / 2;
  const float* angles = cos_sin + size_t(token) * rope_dims;
  for (int i = 0; i < pairs; ++i) {
    const int first = by_halves ? i : dim - rope_dims + 2 * i, second = first + (by_halves ? pairs : 1);
    const float cos = angles[i], sin = angles[pairs + i], low = head[first], high = head[second];
    head[first] = low * cos - high * sin, head[second] = high * cos + low * sin;
  }
  std::transform(head, head + dim, out, to_bf16);
}

void rope_heads(Dense& dense, Strided<const float> x, int tokens, int heads, const HeadRope& rope, Bf16* out) {
  dense.for_each_token(tokens, heads * rope.dim, [&](size_t token) {
    for (int head = 0; head < heads; ++head) rope.apply(x(token, head), token, out + (token * heads + head) * rope.dim);
  });
}

void compress(Dense& dense, const Compression& task, std::span<const Span> spans, Strided<const int32_t> page_table,
              const EntryCache& cache) {
  // One entry's task would overwrite the unfinished one that another has yet to read.
  const size_t place_floats = task.parts * 2 * cache.dim;
  float* before = dense.scratch(spans.size() * place_floats);
  std::vector<std::pair<int, int>> entries;  // a span, and an entry that its tokens add to
  for (int i = 0; const auto& [first_row, rows, length] : spans) {
    if (length > rows)
      std::copy_n(unfinished_at(task, spans[i], length - rows - 1, cache.dim), place_floats, before + i * place_floats);
    for (int number = (length - rows) / cache.ratio; number < (length - 1) / cache.ratio + task.parts; ++number)
      entries.emplace_back(i, number);
    ++i;
  }
  dense.for_each_token(entries.size(), place_floats * cache.ratio, [&](int index) {
    const auto [span, number] = entries[index];
    compress_entry(task, spans[span], before + span * place_floats, page_table(span), cache, number);
  });
}

void choose_entries(Dense& dense, const Bf16* q, Strided<const float> weights, int heads, std::span<const Span> spans,
                    Strided<const int32_t> page_table, const EntryCache& keys, int top_k, int32_t* chosen) {
  struct Choice {
    const float* scores;
    int visible;
    int32_t* out;
  };
  const int task_tokens = std::max(1, kTaskQueries / heads);
  size_t room = kWaveScores, used = 0;
  for (const Span& span : spans) room = std::max(room, size_t(task_tokens) * (span.length / keys.ratio));
  float* scores = dense.scratch(room);
  std::vector<IndexScores> tasks;
  std::vector<Choice> choices;
  const auto run_wave = [&] {
    if (choices.empty()) return;
    dense.run(tasks.size(), [&](int i, uint8_t* scratch) { dense.kernels().dense.score_entries(tasks[i], scratch); });
    dense.run(choices.size(),
              [&](int i, uint8_t*) { keep_best(choices[i].scores, choices[i].visible, top_k, choices[i].out); });
    tasks.clear(), choices.clear(), used = 0;
  };

  for (int sequence = 0; const auto& [first_row, rows, length] : spans) {
    const int end_row = first_row + rows, shift = length - end_row + 1;
    const auto visible = [&](int token) { return (token + shift) / keys.ratio; };
    int first = first_row;
    for (; first < end_row && visible(first) <= top_k; ++first)
      std::iota(chosen + size_t(first) * top_k, chosen + size_t(first + 1) * top_k, 0);
    for (; first < end_row; first += task_tokens) {
      const int tokens = std::min(task_tokens, end_row - first), width = visible(first + tokens - 1);
      if (used + size_t(tokens) * width > room) run_wave();
      const Strided<float> own{scores + used, width};
      for (int entry = 0; entry < width; entry += kTaskEntries)
        tasks.push_back({.q = q + size_t(first) * heads * keys.dim,
                         .weights = {weights(first), weights.token_stride},
                         .keys = keys,
                         .pages = page_table(sequence),
                         .scores = own,
                         .tokens = tokens,
                         .heads = heads,
                         .first_entry = entry,
                         .end_entry = std::min(width, entry + kTaskEntries)});
      for (int i = 0; i < tokens; ++i)
        choices.push_back({own(i), visible(first + i), chosen + size_t(first + i) * top_k});
      used += size_t(tokens) * width;
    }
    ++sequence;
  }
  run_wave();
}

}  // namespace kt
