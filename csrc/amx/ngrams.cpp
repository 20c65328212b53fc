#include "amx/ngrams.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <bit>

#include "amx/require.h"

namespace kt {
namespace {

constexpr auto kAwakeTime = std::chrono::seconds(2);
// Between looks at a GPU's mailbox. The first is shorter than a layer, and spinning would take an expert thread's core.
constexpr timespec kNap = {0, 30'000}, kIdleNap = {0, 20'000'000};

}  // namespace

NGramReader::NGramReader(std::shared_ptr<RowReader> rows, NGramHash constants)
    : table(std::move(rows)), hash(std::move(constants)) {
  KT_REQUIRE(size() > 1 && hash.sizes.size() % (size() - 1) == 0 && hash.sizes.size() == hash.offsets.size(),
             "each length of n-gram needs as many heads");
  KT_REQUIRE(std::ranges::all_of(hash.sizes, [](int64_t size) { return size > 0; }), "a head needs rows");
}

void NGramReader::read(const int32_t* ids, size_t tokens, uint16_t* out) const {
  const size_t heads = hash.sizes.size() / (size() - 1);
  std::vector<int64_t> rows;
  rows.reserve(tokens * hash.sizes.size());
  for (const int32_t* end = ids + tokens * size(); ids < end; ids += size()) {
    uint64_t mixed = uint64_t(ids[0]) * hash.multipliers[0];
    bool has_ended = false;  // all before an end token, or before the start, reads as end tokens
    for (size_t age = 1, head = 0; age < size_t(size()); ++age) {
      has_ended |= ids[age] < 0 || ids[age] == hash.end_token;
      mixed ^= uint64_t(has_ended ? hash.end_token : ids[age]) * hash.multipliers[age];
      for (; head < age * heads; ++head) {
        const int64_t rest = int64_t(mixed) % hash.sizes[head];
        rows.push_back(hash.offsets[head] + rest + (rest < 0 ? hash.sizes[head] : 0));
      }
    }
  }
  table->read(rows, out);
}

NGramServer::NGramServer(std::shared_ptr<NGramReader> reader, int memfd, int max_tokens) : reader_(std::move(reader)) {
  const MailboxShape shape{max_tokens, reader_->width(), reader_->size(), 1, 0};
  memory_ = Mapping::of_new_file(memfd, Mailbox::at(nullptr, shape).bytes);
  box_ = Mailbox::at(memory_.data(), shape);
  box_.header->version = kMailboxVersion;
  box_.header->shape = shape;
  doorbell_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  require_call(doorbell_ >= 0, "creating the doorbell");
  thread_ = std::thread(&NGramServer::serve, this);
}

NGramServer::~NGramServer() {
  stopping_ = true;
  eventfd_write(doorbell_, 1);
  thread_.join();
  close(doorbell_);
}

void NGramServer::wake() {
  const auto now = Clock::now();
  if (awake_until_.exchange(now + kAwakeTime) <= now) eventfd_write(doorbell_, 1);
}

void NGramServer::replace(std::shared_ptr<NGramReader> reader) {
  KT_REQUIRE(reader->width() == box_.shape.hidden && reader->size() == box_.shape.top_k, "the table has another shape");
  const std::lock_guard lock(mutex_);
  reader_ = std::move(reader);
}

std::string NGramServer::problem() const {
  const std::lock_guard lock(mutex_);
  return problem_;
}

bool NGramServer::answer() {
  MailboxHeader& header = *box_.header;
  const uint64_t ticket = std::atomic_ref(header.request).load(std::memory_order_acquire);
  if (ticket == header.reply) return false;
  std::unique_lock lock(mutex_);
  const auto reader = reader_;
  lock.unlock();
  try {
    rows_.resize(size_t(header.rows) * box_.shape.hidden);
    reader->read(box_.ids, header.rows, rows_.data());
    std::ranges::transform(rows_, box_.sums, [](uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); });
  } catch (const std::exception& error) {
    const std::lock_guard again(mutex_);
    problem_ = error.what();
    header.status = kMailboxRefused;
  }
  std::atomic_ref(header.reply).store(ticket, std::memory_order_release);
  if (std::atomic_ref(header.client_sleeps)) futex_wake(&header.reply);
  return true;
}

// The heartbeat never moves, so a client gives up on a disk that takes kSilenceMs for a step's rows.
void NGramServer::serve() {
  pthread_setname_np(pthread_self(), "kt-rows");
  while (!stopping_) {
    if (answer()) continue;
    const bool rings = std::atomic_ref(box_.header->client_sleeps);
    pollfd bell{doorbell_, POLLIN, 0};
    eventfd_t count;
    if (ppoll(&bell, 1, rings ? nullptr : Clock::now() < awake_until_.load() ? &kNap : &kIdleNap, nullptr) > 0)
      eventfd_read(doorbell_, &count);
  }
}

}  // namespace kt
