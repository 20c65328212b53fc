// GatedDeltaNet on the CPU runner's threads. runner/kernels/delta_net.py defines what it computes.
#pragma once

#include "amx/waves.h"

namespace kt {

struct DeltaNet {
  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }

  int key_heads, key_dim, value_heads, value_dim, tap_count;
  const float *taps, *rates, *biases, *norm;
  float eps;
  bool sigmoid_gate;
  float *recent, *states;  // page 0
};

void gated_delta_net(Dense& dense, const DeltaNet& net, Strided<const float> x, const Wave& wave, Bf16* out);

}  // namespace kt
