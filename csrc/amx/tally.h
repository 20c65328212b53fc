// What the engine has done for one client, in that client's mailbox. It is written after the reply, while nobody waits.
#pragma once

#include <atomic>

#include "amx/moe.h"

namespace kt {

class Tally {
 public:
  // After these words come [layers, experts]: the rows that chose each expert. runner/worker/meter.py reads them.
  enum Word { kCalls, kNanoseconds, kBytesRead, kFirstExpert };

  explicit Tally(const Engine& engine) : engine_(engine) {}

  int words() const { return kFirstExpert + engine_.shape().layers * engine_.shape().experts; }

  // Follows each call that the engine has accepted.
  void add(uint64_t* words, int layer) {
    const uint64_t nanoseconds = engine_.counters().nanoseconds, bytes_read = engine_.counters().bytes_read;
    raise(words[kCalls], 1);
    raise(words[kNanoseconds], nanoseconds - nanoseconds_);
    raise(words[kBytesRead], bytes_read - bytes_read_);
    nanoseconds_ = nanoseconds, bytes_read_ = bytes_read;
    uint64_t* const choices = words + kFirstExpert + layer * engine_.shape().experts;
    for (const int id : engine_.last_ids())
      if (id >= 0) raise(choices[id], 1);
  }

 private:
  static void raise(uint64_t& word, uint64_t by) {
    const std::atomic_ref shared(word);
    shared.store(shared.load(std::memory_order_relaxed) + by, std::memory_order_relaxed);
  }

  const Engine& engine_;
  uint64_t nanoseconds_ = engine_.counters().nanoseconds, bytes_read_ = engine_.counters().bytes_read;
};

}  // namespace kt
