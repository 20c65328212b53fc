// An arena of random experts that all differ, and a plain FP64 reference to check timed results against.
#pragma once

#include <vector>

#include "amx/moe.h"

namespace kt {

class RandomExperts {
 public:
  RandomExperts(const ExpertShape& shape, Format format, const std::vector<int>& cpus);

  const Arena& arena() const { return arena_; }
  // The relative error of one token's output.
  double error(const Batch& batch, int token) const;

 private:
  Source source(int layer, int expert, Part part) const;
  double weight(const Source& source, int row, int column) const;

  const Format format_;
  const Arena arena_;
  std::vector<uint8_t> codes_, scales_;
  std::vector<float> factors_;
};

float bf16_value(Bf16 bits);
std::vector<Bf16> random_bf16(size_t count, float deviation);

}  // namespace kt
