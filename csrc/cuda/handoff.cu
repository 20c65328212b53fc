#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/check.h"
#include "cuda/handoff.h"

namespace kt {

// In device memory, so that each replay of a graph takes new tickets.
struct Handoff::State {
  uint64_t ticket;
  uint32_t blocks_posted, failure;
  uint32_t skipped;  // the last rows chose no expert, and were not posted
};

namespace {

constexpr int kThreads = 512, kMostBlocks = 32;  // enough loads in flight to fill PCIe

int blocks_for(size_t items) { return std::clamp<size_t>((items + kThreads - 1) / kThreads, 1, kMostBlocks); }

template <class T>
__device__ volatile T& shared_word(T& word) {
  return word;
}

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Every block looks for itself, so that all agree without waiting for each other.
__device__ bool chooses_any(const int32_t* ids, size_t count) {
  for (size_t i = threadIdx.x; i - threadIdx.x < count; i += blockDim.x)
    if (__syncthreads_or(i < count && ids[i] >= 0)) return true;
  return false;
}

__global__ void post_rows(Mailbox box, Handoff::State* state, int layer, int rows, const uint4* x, const int32_t* ids,
                          const float* weights, const int32_t* slots, bool always) {
  const uint64_t ticket = state->ticket + 1;
  const uint32_t failure = state->failure;
  const size_t first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  const bool skips = !always && !chooses_any(ids, size_t(rows) * box.shape.top_k);
  if (first == 0) state->skipped = skips;
  if (skips || failure) return;
  for (size_t i = first; i < size_t(rows) * box.shape.hidden / 8; i += stride)
    reinterpret_cast<uint4*>(box.x)[i] = x[i];
  for (size_t i = first; i < size_t(rows) * box.shape.top_k; i += stride)
    box.ids[i] = ids[i], box.weights[i] = weights[i];
  if (slots)
    for (size_t i = first; i < size_t(rows); i += stride) box.slots[i] = slots[i];
  if (first == 0) box.header->layer = layer, box.header->rows = rows, box.header->has_slots = slots != nullptr;
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) {  // the last block to finish raises the ticket
    if (atomicInc(&state->blocks_posted, gridDim.x - 1) != gridDim.x - 1) return;
    __threadfence_system();
  }
  shared_word(box.header->request) = ticket;
  state->ticket = ticket;
}

// The ticket and the status in one load, since each crosses PCIe. The sidecar writes the status first.
__device__ ulonglong2 load_reply(const MailboxHeader& header) {
  static_assert(offsetof(MailboxHeader, reply) % 16 == 0 &&
                offsetof(MailboxHeader, status) == offsetof(MailboxHeader, reply) + 8);
  ulonglong2 reply;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(reply.x), "=l"(reply.y)
               : "l"(&header.reply)
               : "memory");
  return reply;
}

__device__ uint32_t await_reply(MailboxHeader& header, uint64_t ticket) {
  uint64_t last_beat = 0, last_change = nanoseconds();
  for (unsigned polls = 1;; ++polls) {
    if (const ulonglong2 reply = load_reply(header); reply.x == ticket) return uint32_t(reply.y);
    if (polls % 1024) continue;
    if (const uint32_t failure = shared_word(header.failure)) return failure;
    const uint64_t beat = shared_word(header.heartbeat), now = nanoseconds();
    if (beat != last_beat) last_beat = beat, last_change = now;
    if (int64_t(now - last_change) > kSilenceMs * 1'000'000ll) return kMailboxSilent;
  }
}

__global__ void collect_sums(Mailbox box, Handoff::State* state, int rows, float4* out, bool adds) {
  __shared__ uint32_t failure;
  const bool skipped = state->skipped;
  if (skipped && adds) return;
  if (threadIdx.x == 0 && !skipped) {
    failure = shared_word(state->failure);
    if (!failure) failure = await_reply(*box.header, state->ticket);
    if (failure) shared_word(state->failure) = failure, shared_word(box.header->failure) = failure;
  }
  __syncthreads();
  const int nodes = skipped || failure ? 0 : box.shape.nodes;
  const size_t node_stride = size_t(box.shape.max_rows) * box.shape.hidden / 4,
               count = size_t(rows) * box.shape.hidden / 4;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    float4 sum = adds ? out[i] : float4{};
    for (int node = 0; node < nodes; ++node) {
      const float4 part = __ldcv(reinterpret_cast<const float4*>(box.sums) + node * node_stride + i);
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    out[i] = sum;
  }
}

}  // namespace

Registration::Registration(void* memory, size_t bytes, bool read_only) : memory_(memory), bytes_(bytes) {
  const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped | (read_only ? cudaHostRegisterReadOnly : 0);
  check(cudaHostRegister(memory, bytes, flags), "registering shared memory with CUDA");
}

Registration::~Registration() { cudaHostUnregister(memory_); }

void* Registration::on_device() const {
  void* pointer;
  check(cudaHostGetDevicePointer(&pointer, memory_, 0), "mapping shared memory to the GPU");
  return pointer;
}

bool pins_read_only(int device) {
  int supported;
  check(cudaDeviceGetAttribute(&supported, cudaDevAttrHostRegisterReadOnlySupported, device), "asking the driver");
  return supported;
}

Handoff::Handoff(void* mailbox, size_t bytes)
    : registration_(mailbox, bytes, false), on_host_(*static_cast<const MailboxHeader*>(mailbox)) {
  box_ = Mailbox::at(registration_.on_device(), on_host_.shape);
  check(cudaMalloc(&state_, sizeof(State)), "allocating the ticket");
  reset();
}

void Handoff::reset() const {
  const State start{on_host_.request, 0, 0, 0};
  check(cudaMemcpy(state_, &start, sizeof start, cudaMemcpyHostToDevice), "setting the ticket");
  check(cudaDeviceSynchronize(), "setting the ticket");
}

Handoff::~Handoff() { cudaFree(state_); }

void Handoff::post(int layer, int rows, const void* x, const int32_t* ids, const float* weights, const int32_t* slots,
                   bool always, cudaStream_t stream) const {
  if (rows < 0 || rows > box_.shape.max_rows)
    throw std::invalid_argument("the mailbox holds " + std::to_string(box_.shape.max_rows) + " rows");
  post_rows<<<blocks_for(size_t(rows) * box_.shape.hidden / 8), kThreads, 0, stream>>>(
      box_, state_, layer, rows, static_cast<const uint4*>(x), ids, weights, slots, always);
  check(cudaGetLastError(), "posting rows");
}

void Handoff::collect(int rows, float* out, bool adds, cudaStream_t stream) const {
  collect_sums<<<blocks_for(size_t(rows) * box_.shape.hidden / 4), kThreads, 0, stream>>>(
      box_, state_, rows, reinterpret_cast<float4*>(out), adds);
  check(cudaGetLastError(), "collecting sums");
}

}  // namespace kt
