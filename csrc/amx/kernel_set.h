// What an instruction set provides. kernels/build.cpp is compiled once for each; dispatch.cpp picks one.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "amx/layout.h"
#include "amx/tuning.h"

namespace kt {

using Bf16 = uint16_t;

constexpr size_t kWorkspaceBytes = 8 << 20;   // private to each worker; most products touch only its start
constexpr size_t kScratchBytes = 1280 << 10;  // the start of a workspace, which keeps nothing from task to task
constexpr int kMaxJobRows = 512;

struct Activation {
  enum class Kind { kSwiglu, kGptOss, kGelu, kGeluTanh };
  static constexpr const char* kNames[] = {"swiglu", "gpt_oss", "gelu", "gelu_tanh"};
  Kind kind = Kind::kSwiglu;
  float limit = 0;  // gate is at most this, and up within plus and minus this; 0: no clamp
};

// Some rows times an adapter's A, scaled: row by row for vectors, and as [tile of rows][step][row] for tiles.
// A row is padded with zeros to whole steps.
struct LowRank {
  static constexpr int kTileRows = 16;
  Bf16* values;
  int rank;
  bool on_tiles;

  int steps() const { return ceil_div(rank, kStepDepth); }
  size_t size(int rows) const { return size_t(on_tiles ? round_up(rows, kTileRows) : rows) * steps() * kStepDepth; }
  Bf16* at(unsigned row, unsigned column) const {
    const unsigned step = column / kStepDepth;
    const size_t line =
        on_tiles ? (row / kTileRows * steps() + step) * kTileRows + row % kTileRows : row * steps() + step;
    return values + line * kStepDepth + column % kStepDepth;
  }
};

// Some rows times one or two panels of A.
struct Shrink {
  struct Panel {
    const uint8_t* lines;
    const float* scale;
    LowRank out;
    int column;  // of `out`
  };
  Panel panels[2];
  int panel_count;
  const Bf16* const* rows;
  int row_count, depth;
};

// What an adapter adds to consecutive rows of a product. Each half of a group takes two neighbouring panels of B:
// gate's and up's, or both times down's.
struct Delta {
  struct Half {
    const uint8_t* panels;  // for group 0
    size_t group_bytes;
    LowRank low;  // of rank 0 if this half gets nothing
  };
  int first_row, rows;
  Half halves[2];
};

// Some rows times some groups of a matrix.
struct Product {
  Matrix matrix;
  int first_group, end_group;
  const Bf16* const* rows;
  int row_count;
  bool on_tiles;
  // With an activation, gate and up panels alternate and each group gives 32 BF16 values; without, 64 FP32 values.
  const Activation* activation;
  void* out;  // row 0, column 0 of the whole result
  size_t out_stride;
  bool past_cache;
  std::span<const Delta> deltas;                // in order; they cover all rows from the first of them on
  const std::atomic<int>* shrinks_left;         // if not null, the deltas may be read only once it is zero
  const std::atomic<int>* rows_left = nullptr;  // the same for the rows
  uint64_t rows_key = 0;  // unless it is 0, a workspace's products with one key have the same rows
};

// The results of plain products with gate and with up: row 0, column 0 of each.
struct GateUpSums {
  float *gate, *up;
  size_t stride;
};

// Compiled once, outside the kernels.
void await_zero(const std::atomic<int>& count);

struct DenseKernels;

struct KernelSet {
  const char* name;
  bool has_tiles;
  void (*multiply)(const Product& product, const Tuning& tuning, uint8_t* workspace);
  // Ends a product with an activation from these sums, in place of its matrix and its rows.
  void (*activate_sums)(const Product& product, const GateUpSums& sums);
  void (*shrink)(const Shrink& shrink, const Tuning& tuning, uint8_t* workspace);
  // out = (accumulate ? out : 0) + the weighted rows, over columns [first, end)
  void (*sum_rows)(const float* const* rows, const float* weights, int count, int first, int end, bool accumulate,
                   float* out);
  const DenseKernels& dense;
};

// `isa` is "auto", an instruction set, or one build's exact name. Throws if this CPU cannot run it.
const KernelSet& choose_kernels(const std::string& isa);
// Every build that runs here, emulated ones included.
std::vector<std::string> runnable_kernels();
// Why "auto" passed over something that the CPU has; empty if it did not.
std::string kernel_choice_note();

}  // namespace kt
