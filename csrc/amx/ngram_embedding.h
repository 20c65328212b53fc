// The n-gram embedding on the CPU runner's threads. runner/kernels/ngram_embedding.py defines what it computes.
#pragma once

#include "amx/waves.h"

namespace kt {

struct NGramEmbedding {
  int streams, hidden, tap_count, dilation, ring_places;
  const float *key_norm, *conv_norm, *taps;
  float eps;
  float* recent;  // page 0
};

void add_ngrams(Dense& dense, const NGramEmbedding& embedding, Strided<float> residual, const Bf16* queries,
                Strided<const float> projected, const Wave& wave);

}  // namespace kt
