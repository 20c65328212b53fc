// The values of a row-major matrix in any encoding, plainly. Products have their own unpackers, in formats/.
#pragma once

#include "amx/encoding.h"

namespace kt {

// `T` is float or double. A NaN code or scale gives NaN. It needs AVX2, as all of the engine does.
template <class T>
__attribute__((target("avx2"), flatten)) void decode_row(const Encoding& encoding, const Source& matrix, int row,
                                                         T* out);

}  // namespace kt
