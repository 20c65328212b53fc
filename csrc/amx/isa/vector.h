// Vector types of KT_LANES 32-bit lanes. Arithmetic, shifts and masks on them are plain operators.
// Like all kernel code they live in an unnamed namespace, so no caller can be linked to another build's copy.
#pragma once

#include <cstring>
#include <utility>

#include "amx/kernel_set.h"

#ifdef KT_NO_UNROLL  // emulated and sanitized builds would take minutes to compile
#define KT_INLINE inline
#define KT_INLINE_LAMBDA
#define KT_UNROLL
#else
#define KT_INLINE inline __attribute__((always_inline))
#define KT_INLINE_LAMBDA __attribute__((always_inline))
#define KT_UNROLL _Pragma("GCC unroll 16")
#endif

namespace kt {
namespace {

constexpr int kLanes = KT_LANES, kVectorBytes = 4 * kLanes;
constexpr int kPanelStrips = kPanelRows / kLanes;  // a strip is the rows of a panel that one vector covers

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));

template <class T>
KT_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KT_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// The vector whose element i is element(i); constants fold at compile time.
template <class Vector, class Function>
KT_INLINE Vector generate(Function element) {
  using Element = std::remove_reference_t<decltype(Vector{}[0])>;
  return [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
    return Vector{Element(element(i))...};
  }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(Element)>());
}

KT_INLINE F32 splat(float value) { return value - F32{}; }
KT_INLINE F32 to_float(I32 lanes) { return __builtin_convertvector(lanes, F32); }

// Both return `b` when either is NaN.
template <class T>
KT_INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
KT_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

// The bits of `set` under the mask, and those of `clear` elsewhere.
KT_INLINE U32 select(uint32_t mask, U32 set, U32 clear) { return clear ^ ((set ^ clear) & mask); }

KT_INLINE F32 low_bf16(U32 pairs) { return F32(pairs << 16); }
KT_INLINE F32 high_bf16(U32 pairs) { return F32(pairs & 0xffff0000); }

// Makes the compiler finish its stores to this memory, and forget what it holds.
KT_INLINE void publish(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

KT_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 3); }
KT_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }
KT_INLINE void prefetch(const void* address, bool to_l2) { to_l2 ? prefetch_to_l2(address) : prefetch(address); }

}  // namespace
}  // namespace kt
