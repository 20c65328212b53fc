// Moves the bits of GGUF's blocks into the engine's row-major form. No value changes.
#pragma once

#include <cstddef>

#include "amx/encoding.h"

namespace kt {

struct GgufType {
  Format format;
  int weights, bytes;      // of a block
  int first_half, halves;  // the byte at which its FP16 scales begin, and their number
};

constexpr GgufType kGgufTypes[] = {
    {Format::kQ8_0, 32, 34, 0, 1},   {Format::kQ4_0, 32, 18, 0, 1},    {Format::kQ4_1, 32, 20, 0, 2},
    {Format::kQ5_0, 32, 22, 0, 1},   {Format::kQ5_1, 32, 24, 0, 2},    {Format::kIq4Nl, 32, 18, 0, 1},
    {Format::kQ2_0, 64, 18, 0, 1},   {Format::kMxfp4, 32, 17, 0, 0},   {Format::kNvfp4, 64, 36, 0, 0},
    {Format::kQ2K, 256, 84, 80, 2},  {Format::kQ3K, 256, 110, 108, 1}, {Format::kQ4K, 256, 144, 0, 2},
    {Format::kQ5K, 256, 176, 0, 2},  {Format::kQ6K, 256, 210, 208, 1}, {Format::kIq4Xs, 256, 136, 0, 1},
    {Format::kIq3S, 256, 110, 0, 1}, {Format::kIq3Xxs, 256, 98, 0, 1}, {Format::kIq2S, 256, 82, 0, 1},
    {Format::kIq2Xs, 256, 74, 0, 1}, {Format::kIq2Xxs, 256, 66, 0, 1}};

const GgufType& gguf_type(Format format);

// Throws if an FP16 scale is not finite.
void from_gguf(const GgufType& type, const uint8_t* blocks, size_t count, uint8_t* codes, uint8_t* scales);

}  // namespace kt
