// Qwen4's n-gram embedding: the hash that picks a token's rows, and a thread that fetches them for a mailbox.
#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "amx/mailbox.h"
#include "amx/memory.h"
#include "amx/row_reader.h"
#include "amx/waiting.h"

namespace kt {

struct NGramHash {
  std::vector<int64_t> multipliers;     // for a token, and for each of those before it
  std::vector<int64_t> sizes, offsets;  // of each head's rows. The heads of two tokens come first, then those of three
  int32_t end_token;
};

struct NGramReader {
  NGramReader(std::shared_ptr<RowReader> table, NGramHash hash);

  int size() const { return hash.multipliers.size(); }
  int width() const { return hash.sizes.size() * table->width(); }
  // `ids` is [tokens, size]: a token, then those before it, and -1 before the start. `out` is BF16 [tokens, width].
  void read(const int32_t* ids, size_t tokens, uint16_t* out) const;

  const std::shared_ptr<RowReader> table;
  const NGramHash hash;
};

// Answers a mailbox like the experts', so that the same kernels serve inside a CUDA graph. A request's `ids` are those
// of `NGramReader::read`, and its `sums` are the rows. Nothing else in it is read.
class NGramServer {
 public:
  NGramServer(std::shared_ptr<NGramReader> reader, int memfd, int max_tokens);
  ~NGramServer();

  int doorbell() const { return doorbell_; }
  // A GPU cannot ring the doorbell. Call this when its request is queued, or the answer may be late.
  void wake();
  // The new reader must have the same size and width.
  void replace(std::shared_ptr<NGramReader> reader);
  // Why a request was refused, if one was.
  std::string problem() const;

 private:
  bool answer();
  void serve();

  mutable std::mutex mutex_;  // for these two
  std::shared_ptr<NGramReader> reader_;
  std::string problem_;

  Mapping memory_;
  Mailbox box_;
  std::vector<uint16_t> rows_;
  int doorbell_;
  std::atomic<Clock::time_point> awake_until_{};
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kt
