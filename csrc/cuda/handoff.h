// The GPU's side of a mailbox: one kernel posts the rows, another waits for the reply and sums it.
// Neither needs the host, so both can be captured in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include "amx/mailbox.h"

namespace kt {

// Host memory that the GPU can reach for as long as this lives.
class Registration {
 public:
  Registration(void* memory, size_t bytes, bool read_only);
  ~Registration();
  Registration(const Registration&) = delete;

  void* on_device() const;

 private:
  void* memory_;
};

class Handoff {
 public:
  struct State;

  Handoff(void* mailbox, size_t bytes);
  ~Handoff();

  // Takes up the mailbox's present ticket and forgets a failure. Captured graphs stay valid. It waits for the device.
  void reset() const;
  // Pointers are to contiguous device memory, aligned to 16 bytes. `slots` may be null.
  void post(int layer, int rows, const void* x, const int32_t* ids, const float* weights, const int32_t* slots,
            cudaStream_t stream) const;
  // After a failure it writes zeros and sets the mailbox's `failure`, and later calls wait for nothing.
  // The host can end a wait by setting that itself.
  void collect(int rows, float* out, cudaStream_t stream) const;

 private:
  Registration registration_;
  const MailboxHeader& on_host_;
  Mailbox box_;
  State* state_ = nullptr;
};

}  // namespace kt
