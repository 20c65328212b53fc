#include "cuda/staging.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <vector>

#include "cuda/check.h"

namespace kt {
namespace {

constexpr size_t kCopyThreads = 4, kLeastThreadBytes = 1 << 20;  // one core cannot keep up with PCIe

void copy_in_parallel(uint8_t* target, const uint8_t* source, size_t bytes) {
  const size_t share = std::max(kLeastThreadBytes, (bytes + kCopyThreads - 1) / kCopyThreads);
  std::vector<std::future<void>> others;
  for (size_t first = share; first < bytes; first += share)
    others.push_back(std::async(std::launch::async,
                                [=] { memcpy(target + first, source + first, std::min(share, bytes - first)); }));
  memcpy(target, source, std::min(share, bytes));
}

}  // namespace

void copy_directly(const Records& records, cudaStream_t stream) {
  const auto& [source, target, bytes, count, source_pitch, pitch] = records;
  check(count == 1
            ? cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream)
            : cudaMemcpy2DAsync(target, pitch, source, source_pitch, bytes, count, cudaMemcpyHostToDevice, stream),
        "copying experts to the GPU");
}

Relay::Relay(size_t buffer_bytes) : buffer_bytes_(buffer_bytes) {
  for (Buffer& buffer : buffers_) {
    void* memory;
    check(cudaHostAlloc(&memory, buffer_bytes, cudaHostAllocDefault), "pinning a buffer for the experts");
    buffer.memory.reset(memory);
    cudaEvent_t read;
    check(cudaEventCreateWithFlags(&read, cudaEventDisableTiming), "creating an event");
    buffer.read.reset(read);
  }
}

void Relay::copy(const Records& records, cudaStream_t stream) {
  const auto& [source, target, bytes, count, source_pitch, pitch] = records;
  // A piece is several neighbouring records, or a part of one.
  const size_t at_once = source_pitch == bytes ? std::max<size_t>(1, buffer_bytes_ / bytes) : 1;
  for (size_t first = 0; first < count; first += at_once)
    for (size_t done = 0; done < bytes; done += buffer_bytes_)
      copy_piece({source + first * source_pitch + done, target + first * pitch + done,
                  std::min(buffer_bytes_, bytes - done), std::min(at_once, count - first), bytes, pitch},
                 stream);
}

void Relay::copy_piece(const Records& piece, cudaStream_t stream) {
  const Buffer& buffer = buffers_[next_ ^= 1];
  const auto pinned = static_cast<uint8_t*>(buffer.memory.get());
  check(cudaEventSynchronize(buffer.read.get()), "waiting for a pinned buffer");
  copy_in_parallel(pinned, piece.source, piece.bytes * piece.count);
  copy_directly({pinned, piece.target, piece.bytes, piece.count, piece.bytes, piece.pitch}, stream);
  check(cudaEventRecord(buffer.read.get(), stream), "recording an event");
}

}  // namespace kt
