// Pinned workers that take numbered tasks from one queue per NUMA node. The caller of `run` is worker 0.
#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "amx/memory.h"

namespace kt {

using CpuLists = std::vector<std::vector<int>>;  // for each node, the CPU of each of its workers

class Pool {
 public:
  using Work = std::function<void(int node, int task, uint8_t* workspace)>;

  explicit Pool(const CpuLists& cpus);
  ~Pool();

  // Returns when all tasks are done. A node's tasks start in order, so a task may wait for an earlier one.
  void run(std::span<const int> tasks_per_node, const Work& work);
  void run(int tasks, const Work& work) { run({&tasks, 1}, work); }
  // Sends the workers to sleep in a moment, not when their spinning expires.
  void rest() { spinning_.store(false, std::memory_order_relaxed); }
  void pin_caller() const;

  int nodes() const { return cpus_.size(); }
  int threads(int node) const { return cpus_[node].size(); }

  // Called by worker 0 after each of its tasks, and while it sees others take theirs.
  std::function<void()> on_progress;
  // Has the workers spin again, for a round that is about to come.
  void wake();
  // While they wait, workers fetch these bytes into the cache.
  void expect(std::span<const uint8_t> bytes);

 private:
  struct alignas(128) Queue {
    std::atomic<uint64_t> state{0};  // the number of tasks in the high half, the next one in the low half
  };

  void serve(int node, int cpu);
  bool fetch_expected();
  void await_round(uint32_t seen);
  void drain(int node, uint8_t* workspace, bool is_caller);

  const CpuLists cpus_;
  bool cores_are_shared_ = false;
  std::vector<Queue> queues_;
  Mapping caller_workspace_;
  alignas(128) std::atomic<uintptr_t> expected_{0}, expected_end_{0};
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint32_t> round_{0};
  std::atomic<bool> spinning_{false}, stopping_{false};
  const Work* work_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace kt
