// An arena of random experts that all differ, and a plain FP64 reference to check timed results against.
#pragma once

#include <vector>

#include "amx/moe.h"

namespace kt {

class RandomExperts {
 public:
  RandomExperts(const ExpertShape& shape, const LayerEncoding& encodings, const std::vector<int>& cpus);

  const Arena& arena() const { return arena_; }
  // The relative error of one token's output, and how large it may be.
  double error(const Batch& batch, int token) const;
  double tolerance() const;

 private:
  // Each of a part's matrices is a window into the same codes and scales.
  struct RandomBytes {
    RandomBytes(Format format, size_t weights);

    std::vector<uint8_t> codes, scales;
  };

  Source source(int layer, int expert, Part part) const;

  const LayerEncoding encodings_;
  const Arena arena_;
  std::vector<RandomBytes> parts_;
  std::vector<float> factors_;
};

float bf16_value(Bf16 bits);
std::vector<Bf16> random_bf16(size_t count, float deviation);

}  // namespace kt
