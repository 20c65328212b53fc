// Takes matrices between BF16 and the row-major forms in which checkpoints store the other formats.
#pragma once

#include <cstddef>

#include "amx/encoding.h"

namespace kt {

// Sums of squares: of what rounding changed, and of the weights.
struct Loss {
  double error = 0, size = 0;
};

// `depth` is a multiple of 32. Each throws if a weight is not finite.
Loss quantize_fp8(const uint16_t* weights, int rows, int depth, uint8_t* codes, float* factors);
Loss quantize_int8(const uint16_t* weights, int rows, int depth, uint8_t* codes, float* factors);
Loss quantize_mxfp4(const uint16_t* weights, int rows, int depth, uint8_t* codes, uint8_t* scales);
// `format` is q4_k or q4_1.
Loss quantize_int4(Format format, const uint16_t* weights, int rows, int depth, uint8_t* codes, uint8_t* scales);

void require_avx2();

// Takes so many runs of 32 weights. Throws if a weight is NaN, or so large that its scale is no FP16.
void quantize_q8_0(const uint16_t* weights, size_t steps, uint8_t* codes, uint16_t* scales);

// Rounds a matrix in any encoding to BF16. Throws if a weight is not finite.
Loss expand(const Encoding& encoding, const Source& matrix, uint16_t* weights);

}  // namespace kt
