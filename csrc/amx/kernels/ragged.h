// Loops over rows whose width need not be a multiple of the lanes.
#pragma once

#include "amx/kernels/math.h"

namespace kt {
namespace {

// The columns of a row that one vector covers.
struct WholeStrip {
  static constexpr int count = kLanes;
  int first;

  KT_INLINE F32 read(const float* row) const { return load<F32>(row + first); }
  KT_INLINE F32 read(const Bf16* row) const { return load_bf16(row + first); }
  KT_INLINE void write(float* row, F32 lanes) const { store(row + first, lanes); }
  KT_INLINE void write(Bf16* row, F32 lanes) const { store_bf16(row + first, lanes); }
};

// It touches nothing beyond the row, and reads zeros there.
struct LastStrip {
  int first, count;

  template <class T>
  KT_INLINE F32 read(const T* row) const {
    T values[kLanes] = {};
    memcpy(values, row + first, count * sizeof(T));
    return WholeStrip{0}.read(values);
  }
  template <class T>
  KT_INLINE void write(T* row, F32 lanes) const {
    T values[kLanes];
    WholeStrip{0}.write(values, lanes);
    memcpy(row + first, values, count * sizeof(T));
  }
};

template <class Function>
KT_INLINE void for_strips(int width, Function function) {
  int first = 0;
  for (; first + kLanes <= width; first += kLanes) function(WholeStrip{first});
  if (first < width) function(LastStrip{first, int(unsigned(width) % kLanes)});
}

}  // namespace
}  // namespace kt
