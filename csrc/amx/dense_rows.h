// The CPU runner's operations that take each token alone. runner/kernels/ defines what each computes.
#pragma once

#include "amx/dense.h"

namespace kt {

// A null `delta` adds nothing, and leaves the residual alone.
void add_norm(Dense& dense, Strided<float> residual, Strided<const float> delta, float scale, const float* weight,
              float eps, int tokens, int width, Bf16* out);
void round_to_bf16(Dense& dense, Strided<const float> x, int tokens, int heads, int dims, Bf16* out);
void activate(Dense& dense, const Activation& activation, Strided<const float> gate_up, int tokens, int width,
              Bf16* out);
// `gate` may be null.
void add_shared(Dense& dense, Strided<float> shared, Strided<const float> gate, Strided<const float> routed, int tokens,
                int width);

// A row of `residual` holds the streams, and then their weights for `delta`.
void norm_streams(Dense& dense, Strided<float> residual, Strided<const float> delta, const float* norm, float eps,
                  int tokens, int streams, int width, Bf16* out);
// A row of `projected` holds `rank` gates, and then the logits of the `injected` that go to `weights`.
void activate_gates(Dense& dense, Strided<const float> projected, int tokens, int rank, int injected, int streams,
                    Strided<float> weights, Bf16* out);
void gated_mean(Dense& dense, const Bf16* x, Strided<const float> gates, int tokens, int streams, int width, Bf16* out);

void norm_heads(Dense& dense, Strided<float> x, float eps, int tokens, int heads, int dims);
// `weights` is [4, width], and `outs` takes the norms with the last three.
void split_branches(Dense& dense, Strided<float> residual, Strided<const float> delta, const float* weights, float eps,
                    int tokens, int width, std::span<Bf16* const, 3> outs);
// `weights` is [3, width]. The result replaces `first`.
void join_branches(Dense& dense, Strided<float> residual, Strided<float> first, Strided<const float> second,
                   const float* weights, float scale, float eps, int tokens, int width);

// checkpoint/config.py's `Routing`.
struct Router {
  enum class Scores { kSoftmax, kSigmoid, kSqrtSoftplus };
  static constexpr const char* kScoreNames[] = {"softmax", "sigmoid", "sqrt_softplus"};

  int experts, top_k;
  bool renormalize;
  Scores scores;
  float scale;
  int groups, kept_groups, group_best;
  const float* bias;  // or null
};

void route(Dense& dense, const Router& router, Strided<const float> logits, int tokens, int32_t* ids, float* weights);

}  // namespace kt
