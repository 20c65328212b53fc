// The host's side of a mailbox. A GPU runner uses it for the step's edges, and csrc/cuda/ for the layers.
#pragma once

#include "amx/kernel_set.h"
#include "amx/mailbox.h"
#include "amx/memory.h"

namespace kt {

class Client {
 public:
  // `connection` is a socket that the sidecar holds open. The descriptors stay the caller's, and must stay open.
  // A client that `sleeps` leaves its core to the sidecar while it waits; the other kind spins, as a GPU does.
  Client(int mailbox_fd, int doorbell, int connection, bool sleeps, int silence_ms = kSilenceMs);

  // Once another sidecar has taken the mailbox over. It forgets the failure and any open step.
  void reconnect(int doorbell, int connection);
  // From any thread: ends the wait under way, on the host or on the GPU, as a silent sidecar would.
  void give_up() const;

  void open_step() const;
  void close_step() const;
  // `adapter` is a number that the sidecar gave, or 0 for none. No request under way may use the slot.
  void set_slot(int slot, int adapter) const;
  void submit(int layer, int rows, const Bf16* x, const int32_t* ids, const float* weights,
              const int32_t* slots = nullptr);
  // Leaves the result in the first node's sums. After a failure they mean nothing, and later waits return at once.
  void wait();
  MailboxStatus failure() const;

  const Mailbox& box() const { return box_; }

 private:
  MailboxStatus await_reply() const;

  const Mapping memory_;
  Mailbox box_;
  int doorbell_, connection_;
  const int silence_ms_;
  const bool sleeps_;
  uint64_t ticket_;
  int rows_ = 0;
};

}  // namespace kt
