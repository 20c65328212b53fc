#include "amx/dense_rows.h"

#include <algorithm>

#include "amx/scalars.h"

namespace kt {
namespace {

// An insertion sort of the best so far. NaNs still leave valid ids.
void find_best(const float* ranks, int count, int wanted, int32_t* ids) {
  for (int id = 0; id < count; ++id) {
    int place = std::min(id, wanted);
    for (; place > 0 && ranks[id] > ranks[ids[place - 1]]; --place)
      if (place < wanted) ids[place] = ids[place - 1];
    if (place < wanted) ids[place] = id;
  }
}

void drop_worst_groups(const Router& router, std::vector<float>& ranks) {
  const int size = router.experts / router.groups;
  std::vector<float> sums(router.groups);
  std::vector<int32_t> best(std::max(router.groups, router.group_best));
  for (int group = 0; group < router.groups; ++group) {
    find_best(&ranks[group * size], size, router.group_best, best.data());
    for (int i = 0; i < router.group_best; ++i) sums[group] += ranks[group * size + best[i]];
  }
  find_best(sums.data(), router.groups, router.groups, best.data());
  for (int i = router.kept_groups; i < router.groups; ++i) std::fill_n(&ranks[best[i] * size], size, -INFINITY);
}

void route_token(const Router& router, const float* logits, int32_t* ids, float* weights) {
  const bool has_groups = router.kept_groups < router.groups, by_logits = !router.bias && !has_groups;
  // Every score grows with its logit, so a plain choice needs only the scores of the chosen.
  if (by_logits) find_best(logits, router.experts, router.top_k, ids);
  float most = 0, divisor = 1;
  if (router.scores == Router::Scores::kSoftmax) {
    most = by_logits ? logits[ids[0]] : *std::max_element(logits, logits + router.experts);
    if (!by_logits || !router.renormalize) {
      divisor = 0;
      for (int expert = 0; expert < router.experts; ++expert) divisor += std::exp(logits[expert] - most);
    }
  }
  const auto score = [&](int expert) {
    if (router.scores == Router::Scores::kSoftmax) return std::exp(logits[expert] - most) / divisor;
    return router.scores == Router::Scores::kSigmoid ? logistic(logits[expert]) : std::sqrt(softplus(logits[expert]));
  };
  if (!by_logits) {
    std::vector<float> ranks(router.experts);
    for (int expert = 0; expert < router.experts; ++expert)
      ranks[expert] = score(expert) + (router.bias ? router.bias[expert] : 0);
    if (has_groups) drop_worst_groups(router, ranks);
    find_best(ranks.data(), router.experts, router.top_k, ids);
  }
  float total = 0;
  for (int i = 0; i < router.top_k; ++i) total += weights[i] = score(ids[i]);
  for (int i = 0; i < router.top_k; ++i)
    weights[i] = weights[i] / (router.renormalize ? total + 1e-20f : 1) * router.scale;
}

}  // namespace

void add_norm(Dense& dense, Strided<float> residual, Strided<const float> delta, float scale, const float* weight,
              float eps, int tokens, int width, Bf16* out) {
  dense.for_each_token(tokens, width, [&](size_t token) {
    dense.kernels().dense.add_norm(residual(token), delta(token), scale, weight, eps, width, out + token * width);
  });
}

void round_to_bf16(Dense& dense, Strided<const float> x, int tokens, int heads, int dims, Bf16* out) {
  dense.for_each_token(tokens, heads * dims, [&](size_t token) {
    for (int head = 0; head < heads; ++head)
      dense.kernels().dense.round_row(x(token, head), dims, out + (token * heads + head) * dims);
  });
}

void activate(Dense& dense, const Activation& activation, Strided<const float> gate_up, int tokens, int width,
              Bf16* out) {
  dense.for_each_token(tokens, 2 * width, [&](size_t token) {
    dense.kernels().dense.activate_row(activation, gate_up(token), gate_up(token) + width, width, out + token * width);
  });
}

void add_shared(Dense& dense, Strided<float> shared, Strided<const float> gate, Strided<const float> routed, int tokens,
                int width) {
  dense.for_each_token(tokens, width, [&](int token) {
    const float factor = gate.data ? logistic(*gate(token)) : 1, *added = routed(token);
    float* row = shared(token);
    for (int i = 0, end = width; i < end; ++i) row[i] = row[i] * factor + added[i];
  });
}

void norm_streams(Dense& dense, Strided<float> residual, Strided<const float> delta, const float* norm, float eps,
                  int tokens, int streams, int width, Bf16* out) {
  dense.for_each_token(tokens, streams * width, [&](size_t token) {
    float* row = residual(token);
    for (int stream = 0; stream < streams; ++stream)
      dense.kernels().dense.add_norm(row + stream * width, delta(token), row[streams * width + stream],
                                     norm + stream * width, eps, width, out + (token * streams + stream) * width);
  });
}

void activate_gates(Dense& dense, Strided<const float> projected, int tokens, int rank, int injected, int streams,
                    Strided<float> weights, Bf16* out) {
  dense.for_each_token(tokens, 8 * rank, [&](size_t token) {
    const float* row = projected(token);
    for (int i = 0; i < rank; ++i) out[token * rank + i] = to_bf16(row[i] / streams * logistic(row[i] / streams));
    for (int i = 0; i < injected; ++i) weights(token)[i] = 2 * logistic(row[rank + i] / streams);
  });
}

void gated_mean(Dense& dense, const Bf16* x, Strided<const float> gates, int tokens, int streams, int width,
                Bf16* out) {
  dense.for_each_token(tokens, streams * width, [&](size_t token) {
    dense.kernels().dense.gated_mean(x + token * streams * width, gates(token), streams, width, out + token * width);
  });
}

void norm_heads(Dense& dense, Strided<float> x, float eps, int tokens, int heads, int dims) {
  dense.for_each_token(tokens, heads * dims, [&](int token) {
    for (int head = 0; head < heads; ++head)
      dense.kernels().dense.norm_row(x(token, head), nullptr, 1, eps, dims, nullptr, x(token, head));
  });
}

void split_branches(Dense& dense, Strided<float> residual, Strided<const float> delta, const float* weights, float eps,
                    int tokens, int width, std::span<Bf16* const, 3> outs) {
  const DenseKernels& kernels = dense.kernels().dense;
  dense.for_each_token(tokens, 4 * width, [&](size_t token) {
    kernels.norm_row(delta(token), weights, 1, eps, width, residual(token), residual(token));
    for (const float* weight = weights; Bf16* out : outs)
      kernels.add_norm(residual(token), nullptr, 0, weight += width, eps, width, out + token * width);
  });
}

void join_branches(Dense& dense, Strided<float> residual, Strided<float> first, Strided<const float> second,
                   const float* weights, float scale, float eps, int tokens, int width) {
  const DenseKernels& kernels = dense.kernels().dense;
  dense.for_each_token(tokens, 4 * width, [&](int token) {
    float* sum = first(token);
    kernels.norm_row(sum, weights, 1, eps, width, nullptr, sum);
    kernels.norm_row(second(token), weights + width, 1, eps, width, sum, sum);
    kernels.norm_row(sum, weights + 2 * width, scale, eps, width, nullptr, sum);
    std::for_each_n(residual(token), width, [scale](float& value) { value *= scale; });
  });
}

void route(Dense& dense, const Router& router, Strided<const float> logits, int tokens, int32_t* ids, float* weights) {
  dense.for_each_token(tokens, 8 * router.experts, [&](size_t token) {
    route_token(router, logits(token), ids + token * router.top_k, weights + token * router.top_k);
  });
}

}  // namespace kt
