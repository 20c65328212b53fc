#include "amx/client.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <cstring>

#include "amx/require.h"
#include "amx/waiting.h"

namespace kt {

Client::Client(int mailbox_fd, int doorbell, int connection, bool sleeps, int silence_ms)
    : memory_(Mapping::of_file(mailbox_fd)), silence_ms_(silence_ms), sleeps_(sleeps) {
  auto& header = *reinterpret_cast<MailboxHeader*>(memory_.data());
  KT_REQUIRE(header.version == kMailboxVersion, "the sidecar is of another version");
  box_ = Mailbox::at(memory_.data(), header.shape);
  KT_REQUIRE(box_.bytes == memory_.size(), "the mailbox's size contradicts its header");
  std::atomic_ref(header.client_sleeps) = sleeps;
  reconnect(doorbell, connection);
}

void Client::reconnect(int doorbell, int connection) {
  doorbell_ = doorbell, connection_ = connection;
  ticket_ = box_.header->request, rows_ = 0;
  std::atomic_ref(box_.header->failure) = kMailboxOk;
  close_step();
}

void Client::give_up() const {
  uint32_t sound = kMailboxOk;
  std::atomic_ref(box_.header->failure).compare_exchange_strong(sound, kMailboxSilent);
}

void Client::open_step() const {
  if (sleeps_) return;  // it rings for each request instead
  // Overlapping steps need one ring, and waking a thread can cost a tenth of a step.
  if (!std::atomic_ref(box_.header->step_open).exchange(1)) eventfd_write(doorbell_, 1);
}

void Client::close_step() const { std::atomic_ref(box_.header->step_open) = 0; }

MailboxStatus Client::failure() const { return MailboxStatus(std::atomic_ref(box_.header->failure).load()); }

void Client::set_slot(int slot, int adapter) const {
  KT_REQUIRE(slot >= 1 && slot <= kMaxSlots, "adapters' slots are 1 to 64, not " + std::to_string(slot));
  std::atomic_ref(box_.header->seats[slot]) = adapter;
}

void Client::submit(int layer, int rows, const Bf16* x, const int32_t* ids, const float* weights,
                    const int32_t* slots) {
  KT_REQUIRE(rows <= box_.shape.max_rows, "the mailbox holds " + std::to_string(box_.shape.max_rows) + " rows");
  wait();  // for a request that its caller abandoned
  if (failure()) return;
  rows_ = rows;
  memcpy(box_.x, x, size_t(rows) * box_.shape.hidden * sizeof *x);
  memcpy(box_.ids, ids, size_t(rows) * box_.shape.top_k * sizeof *ids);
  memcpy(box_.weights, weights, size_t(rows) * box_.shape.top_k * sizeof *weights);
  if (slots) memcpy(box_.slots, slots, rows * sizeof *slots);
  box_.header->has_slots = slots != nullptr;
  box_.header->layer = layer;
  box_.header->rows = rows;
  std::atomic_ref(box_.header->request).store(++ticket_, std::memory_order_release);
  if (sleeps_) eventfd_write(doorbell_, 1);
}

void Client::wait() {
  if (!failure())
    if (const MailboxStatus status = await_reply()) std::atomic_ref(box_.header->failure) = status;
  const size_t values = failure() ? 0 : size_t(rows_) * box_.shape.hidden;
  for (int node = 1; node < box_.shape.nodes; ++node) {
    const float* part = box_.sums + size_t(node) * box_.shape.max_rows * box_.shape.hidden;
    for (size_t i = 0; i < values; ++i) box_.sums[i] += part[i];
  }
  rows_ = 0;
}

// Silence is counted in rounds, not by the clock, so that a suspended machine does not fail on waking.
MailboxStatus Client::await_reply() const {
  constexpr int kRoundMs = 50;
  constexpr timespec kRound = {0, kRoundMs * 1'000'000};
  MailboxHeader& header = *box_.header;
  const auto reply = [&] { return std::atomic_ref(header.reply).load(std::memory_order_acquire); };
  uint64_t last_beat = 0;
  for (int silent_ms = 0; silent_ms < silence_ms_; silent_ms += kRoundMs) {
    if (const uint64_t seen = reply(); seen != ticket_ && sleeps_) futex_wait(&header.reply, seen, &kRound);
    if (reply() != ticket_ && !sleeps_)
      for (const auto end = Clock::now() + std::chrono::milliseconds(kRoundMs);
           reply() != ticket_ && Clock::now() < end;)
        __builtin_ia32_pause();
    if (reply() == ticket_) return MailboxStatus(header.status);

    pollfd connection{connection_, POLLRDHUP, 0};
    if (failure() || poll(&connection, 1, 0) > 0) break;
    const uint64_t beat = std::atomic_ref(header.heartbeat).load(std::memory_order_relaxed);
    if (beat != last_beat) last_beat = beat, silent_ms = 0;
  }
  return kMailboxSilent;
}

}  // namespace kt
