// GatedDeltaNet on the CPU runner's threads. runner/kernels/delta_net.py defines what it computes.
#pragma once

#include "amx/waves.h"

namespace kt {

struct DeltaNet {
  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  int ring_places() const { return tap_count + max_drafts; }
  int update_width() const { return key_dim + value_dim + kUpdateTail; }
  float* update(size_t page, int draft, int head) const {
    return updates ? updates + ((page * max_drafts + draft) * value_heads + head) * update_width() : nullptr;
  }
  // The count of positions that a page's states hold.
  float& held(int page) const { return update(page, 0, 0)[update_width() - 1]; }

  int key_heads, key_dim, value_heads, value_dim, tap_count;
  const float *taps, *rates, *biases, *norm;
  float eps;
  bool sigmoid_gate;
  float *recent, *states, *updates;  // page 0. Without `max_drafts` there are no updates
  int max_drafts, drafts;            // `drafts` are the last tokens of each of the batch's sequences
};

void gated_delta_net(Dense& dense, const DeltaNet& net, Strided<const float> x, const Wave& wave, Bf16* out);

}  // namespace kt
