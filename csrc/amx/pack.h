// Moves checkpoint matrices into the packed layout. No bit of a weight changes.
#pragma once

#include "amx/layout.h"

namespace kt {

// Throws if a code or scale is not a finite number, which the kernels would decode as one.
void check_finite(const Encoding& encoding, const Source& source);

// `layout` may describe a piece of the matrix, from this row and column on. Padding stays as it is, which is zero.
void pack_matrix(const MatrixLayout& layout, const Source& source, uint8_t* packed, int first_row = 0,
                 int first_column = 0);
// The reverse, which writes to the arrays of `target`. A piece begins at a whole panel.
void unpack_matrix(const MatrixLayout& layout, const uint8_t* packed, const Source& target, int first_row = 0,
                   int first_column = 0);
// The values of one row of a packed matrix.
void read_row(const MatrixLayout& layout, const uint8_t* packed, int row, float* out);

}  // namespace kt
