#include "amx/pool.h"

#include <algorithm>
#include <set>
#include <utility>

#include "amx/kernel_set.h"
#include "amx/require.h"
#include "amx/waiting.h"

namespace kt {
namespace {

// Longer than the GPU's share of a decode layer, so that workers stay awake through a token.
constexpr auto kSpinTime = std::chrono::milliseconds(3);
// After `rest`, another pool is about to take the core. Waking a core that has gone idle would delay it.
constexpr auto kLingerTime = std::chrono::microseconds(20);

}  // namespace

Pool::Pool(const CpuLists& cpus)
    : cpus_(cpus), queues_(cpus.size()), caller_workspace_(Mapping::zeros(kWorkspaceBytes)) {
  KT_REQUIRE(!cpus.empty(), "a pool needs a node");
  std::set<int> taken;
  for (const auto& list : cpus) {
    KT_REQUIRE(!list.empty(), "every node needs a thread");
    for (const int cpu : list) cores_are_shared_ |= !taken.insert(cpu).second;
  }
  for (int node = 0; node < nodes(); ++node)
    for (int i = node == 0; i < threads(node); ++i) workers_.emplace_back(&Pool::serve, this, node, cpus[node][i]);
}

Pool::~Pool() {
  stopping_ = true;
  ++round_;
  futex_wake(&round_);
  for (auto& worker : workers_) worker.join();
}

void Pool::pin_caller() const { pin_to(cpus_[0][0]); }

void Pool::wake() {
  spinning_.store(!cores_are_shared_, std::memory_order_relaxed);
  ++round_;
  if (sleepers_ > 0) futex_wake(&round_);
}

void Pool::expect(std::span<const uint8_t> bytes) {
  expected_end_.store(0, std::memory_order_relaxed);
  expected_.store(uintptr_t(bytes.data()), std::memory_order_relaxed);
  expected_end_.store(uintptr_t(bytes.data()) + bytes.size(), std::memory_order_relaxed);
}

// A prefetch cannot fault, so it does no harm if the bytes have changed or gone.
bool Pool::fetch_expected() {
  if (expected_.load(std::memory_order_relaxed) >= expected_end_.load(std::memory_order_relaxed)) return false;
  const uintptr_t page = expected_.fetch_add(kPageBytes, std::memory_order_relaxed);
  for (int byte = 0; byte < kPageBytes; byte += kLineBytes)
    __builtin_prefetch(reinterpret_cast<void*>(page + byte), 0, 2);
  return true;
}

void Pool::run(std::span<const int> tasks_per_node, const Work& work) {
  int total = 0;
  for (const int tasks : tasks_per_node) total += tasks;
  work_ = &work;
  unfinished_.store(total, std::memory_order_relaxed);
  for (size_t node = 0; node < tasks_per_node.size(); ++node)
    queues_[node].state.store(uint64_t(tasks_per_node[node]) << 32, std::memory_order_release);
  if (total > 1 || total > tasks_per_node[0]) wake();
  drain(0, caller_workspace_.data(), true);
  // The round ends with its tasks: a worker that wakes late delays nobody.
  uint64_t polls = 0, last_taken = 0;
  wait_until([&] {
    if (++polls % 4096 == 0 && on_progress) {  // another node may have much left to do
      uint64_t taken = 0;
      for (const Queue& queue : queues_) taken += queue.state.load(std::memory_order_relaxed);
      if (std::exchange(last_taken, taken) != taken) on_progress();
    }
    return unfinished_.load(std::memory_order_acquire) == 0;
  });
}

void Pool::drain(int node, uint8_t* workspace, bool is_caller) {
  for (int finished = 0;; ++finished) {
    const uint64_t state = queues_[node].state.fetch_add(1, std::memory_order_acquire);
    if (uint32_t(state) >= state >> 32) {
      if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
      return;
    }
    (*work_)(node, uint32_t(state), workspace);
    if (is_caller && on_progress) on_progress();
  }
}

void Pool::await_round(uint32_t seen) {
  auto deadline = cores_are_shared_ ? Clock::time_point() : Clock::now() + kSpinTime;
  for (unsigned spins = 0; round_.load(std::memory_order_acquire) == seen; ++spins) {
    const bool is_resting = !spinning_.load(std::memory_order_relaxed);
    if (is_resting) deadline = std::min(deadline, Clock::now() + kLingerTime);
    if ((!is_resting && spins % 256) || Clock::now() < deadline) {
      if (is_resting || !fetch_expected()) __builtin_ia32_pause();
    } else {
      ++sleepers_;
      futex_wait(&round_, seen);
      --sleepers_;
    }
  }
}

void Pool::serve(int node, int cpu) {
  pin_to(cpu);
  const Mapping workspace = Mapping::zeros(kWorkspaceBytes);
  for (;;) {
    const uint32_t seen = round_;
    if (stopping_) return;
    drain(node, workspace.data(), false);
    await_round(seen);
  }
}

}  // namespace kt
