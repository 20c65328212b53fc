// The routed part of a LoRA adapter, packed in shared memory: the one description that the packer, the kernels and
// the GPU share.
//
//   file     a header | the layers that the adapter targets, each on a new page
//   layer    a common block | each expert's record | zeros
//   common   the FP32 scales | the factors that all experts share
//
// A is [rank, inputs] and B is [outputs, rank]. Both are BF16 panels as in layout.h, and are not cut into slices.
#pragma once

#include <array>
#include <vector>

#include "amx/layout.h"
#include "amx/memory.h"

namespace kt {

constexpr int kMaxRank = 512;

// What the header stores of a layer. All offsets follow from it.
struct AdapterForm {
  struct {
    int32_t rank;  // padded to whole panels; 0: not targeted
    uint32_t a_shared, b_shared;
  } parts[kParts];
  uint32_t tied;  // up uses gate's A and scales, as a fused projection does
};

// Offsets count from the common block if the factor is shared, and otherwise from the expert's record.
struct AdapterPart {
  int rank = 0;
  bool a_shared = false, b_shared = false;
  size_t scales_offset = 0, a_offset = 0, b_offset = 0;
};

struct AdapterLayer {
  AdapterLayer(const ExpertShape& shape, const AdapterForm& form, size_t offset);

  // From the start of the file.
  size_t scale_at(Part part, int expert) const { return offset + parts[part].scales_offset + expert * sizeof(float); }
  size_t a_at(Part part, int expert) const { return start(parts[part].a_shared, expert) + parts[part].a_offset; }
  size_t b_at(Part part, int expert) const { return start(parts[part].b_shared, expert) + parts[part].b_offset; }

  AdapterPart parts[kParts];
  bool tied;
  size_t offset, common_bytes = 0, expert_bytes = 0, bytes = 0;  // no bytes: the layer is not targeted

 private:
  size_t start(bool shared, int expert) const { return offset + (shared ? 0 : common_bytes + expert * expert_bytes); }
};

inline int inputs_of(const ExpertShape& shape, Part part) { return part == kDown ? shape.width : shape.hidden; }
inline int outputs_of(const ExpertShape& shape, Part part) { return part == kDown ? shape.hidden : shape.width; }

// The largest common block and the largest record of any adapter up to this rank.
std::pair<size_t, size_t> adapter_layer_bounds(const ExpertShape& shape, int rank);

class PackedAdapter {
 public:
  // Throws unless this is a sealed, whole adapter for experts of that shape. It keeps its own copy of the header,
  // so whoever can still write to the file can change only the numbers that it computes with.
  PackedAdapter(int fd, const ExpertShape& shape);

  const ExpertShape& shape() const { return shape_; }
  const std::vector<AdapterLayer>& layers() const { return layers_; }
  const Mapping& mapping() const { return mapping_; }
  int rank() const;

 private:
  ExpertShape shape_;
  Mapping mapping_;
  std::vector<AdapterLayer> layers_;
};

// One part of one layer in row-major FP32: the delta of expert e is scales[e] * b[e] a[e].
struct FactorSource {
  int rank = 0;  // 0: not targeted
  const float *a = nullptr, *b = nullptr, *scales = nullptr;
  bool a_shared = false, b_shared = false;  // there is one matrix, not one for each expert
};

// Takes every layer in turn, so that the caller holds only one of them unpacked. The descriptor stays the caller's.
class AdapterWriter {
 public:
  AdapterWriter(int empty_memfd, const ExpertShape& shape);

  // Throws if a value is not finite in BF16.
  void add_layer(const std::array<FactorSource, kParts>& sources);
  // Writes the header and seals the file.
  void finish();

  const ExpertShape& shape() const { return shape_; }
  size_t bytes() const { return bytes_; }

 private:
  Mapping grow(size_t bytes);

  const int fd_;
  const ExpertShape shape_;
  std::vector<AdapterForm> forms_;
  size_t bytes_, allocated_ = 0;
};

}  // namespace kt
