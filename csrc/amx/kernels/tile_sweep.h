// The inner loop of products on AMX tiles. A sweep takes up to 32 rows through one span of a pair of panels.
// Everything else runs between its products: fetching, decoding, and finishing the sweep before it.
// The core does not overlap tile products with work that comes in one piece. With loading tiles by the streaming hint,
// this is worth 14% to 21% at 4,096 tokens.
#pragma once

#include "amx/kernels/finish.h"
#include "amx/kernels/tile_feed.h"

namespace kt {
namespace {

constexpr int kLeadSteps = 2;  // by which decoding runs ahead of the products

// Rows whose sums are complete, and are still to be written out.
struct Unfinished {
  const PairFinisher* finisher = nullptr;
  const float* sums = nullptr;
  int row = 0, end = 0;

  KT_INLINE void finish(int rows) {
    for (; rows > 0 && row < end; --rows, ++row, sums += kGroupRows) finisher->finish(row, sums);
  }
};

// What one sweep leaves for the next.
template <class Format>
struct Pipeline {
  Ring<Format> ring;
  Fetcher<Format> fetcher;
  Decoder<Format> decoder;
  BlockSums block_sums;
  Unfinished unfinished;
};

struct Sweep {
  int rows, steps;
  const uint8_t* inputs;
  uint8_t* weights;  // a slot of the ring
  float* sums;
  const float* next_sums;  // what the next sweep adds to, or null
  bool from_zero;
};

// A pair's first sweep decodes its weights. The others find them in L2.
template <class Format, bool kTwoTiles, bool kDecodes>
__attribute__((noinline)) void run_sweep(const Sweep& sweep, Pipeline<Format>& pipeline) {
  // Copies, which can stay in registers.
  const Ring<Format> ring = pipeline.ring;
  Fetcher<Format> fetcher = pipeline.fetcher;
  Decoder<Format> decoder = pipeline.decoder;
  BlockSums block_sums = pipeline.block_sums;
  Unfinished unfinished = pipeline.unfinished;
  constexpr int kTerms = Format::kTileTerms;
  constexpr Load kWeights = kDecodes ? Load::kKeep : Load::kStream;
  // The sweep before this one must have stored its sums, and scaled its last block.
  constexpr int kFirstFinishingStep = Format::kBlockScales ? kBlockSteps : 1;
  static_assert((kBlockSteps - 1) * 3 * BlockSums::kRowsAtOnce >= kSweepRows, "a block's steps scale the one before");
  const int steps = sweep.steps, rows_per_step = ceil_div(kSweepRows, max(1, steps - kFirstFinishingStep));
  const size_t input_stride = size_t(steps) * kTileBytes;
  const uint8_t* inputs = sweep.inputs;
  uint8_t* weights = sweep.weights;

  sweep.from_zero || Format::kBlockScales ? zero_sums() : load_sums<kTwoTiles>(sweep.sums);
  for (int step = 0; step < steps; ++step) {
    const auto beside = [&](int quarter) KT_INLINE_LAMBDA {
      if (kDecodes) decoder.decode_quarter(quarter, ring);
      fetcher.tick();
      // A block's first step leaves time for the tiles of the one before to be stored.
      const int in_block = step % kBlockSteps;
      if (Format::kBlockScales && in_block > 0 && (quarter < 3 || in_block == kBlockSteps - 1)) block_sums.add_some();
      if (quarter == 3 && step >= kFirstFinishingStep) unfinished.finish(rows_per_step);
      if (quarter == 1 && sweep.next_sums && step < kSweepRows)
        for (const int panel : {0, 1}) prefetch_to_l2(sweep.next_sums + step * kGroupRows + panel * kPanelRows);
    };
    multiply_step<kTwoTiles, kTerms, Load::kStream, kWeights>(inputs, input_stride, weights,
                                                              weights + kTerms * kTileBytes, beside);
    inputs += kTileBytes;
    if (Format::kBlockScales && ((step + 1) % kBlockSteps == 0 || step + 1 == steps)) {
      block_sums.template hold<kTwoTiles>(ring.scales_of(weights), sweep.sums, sweep.rows,
                                          !sweep.from_zero || step >= kBlockSteps);
      zero_sums();
    }
    weights = ring.after(weights);
  }
  if (!Format::kBlockScales) store_sums<kTwoTiles>(sweep.sums);
  unfinished.finish(kSweepRows);
  pipeline = {ring, fetcher, decoder, block_sums, unfinished};
}

}  // namespace
}  // namespace kt
