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
  Ring ring;
  Fetcher<Format> fetcher;
  Decoder<Format> decoder;
  Unfinished unfinished;
  HeldTiles held;
};

struct Sweep {
  int rows, tile_rows;
  int steps, scale_steps;  // so many steps share their scales: a power of two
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
  const Ring ring = pipeline.ring;
  Fetcher<Format> fetcher = pipeline.fetcher;
  Decoder<Format> decoder = pipeline.decoder;
  Unfinished unfinished = pipeline.unfinished;
  ScaledSums scaled(pipeline.held, sweep.sums, sweep.tile_rows);
  constexpr Load kWeights = kDecodes ? Load::kKeep : Load::kStream;
  // The first step leaves time for the sums of the sweep before to be stored.
  const int steps = sweep.steps, rows_per_step = ceil_div(kSweepRows, max(1, steps - 1));
  const size_t input_stride = size_t(steps) * kTileBytes;
  const uint8_t* inputs = sweep.inputs;
  uint8_t* weights = sweep.weights;

  sweep.from_zero || Format::kScalesSums ? zero_sums() : load_sums<kTwoTiles>(sweep.sums, sweep.tile_rows);
  if (sweep.from_zero && Format::kScalesSums)
    for (int row = 0; row < sweep.rows; ++row) memset(sweep.sums + row * kGroupRows, 0, kPairRows * sizeof(float));
  for (int step = 0; step < steps; ++step) {
    const bool rescales = Format::kScalesSums && !(step & (sweep.scale_steps - 1));
    if (rescales) scaled.begin(ring.scales_of(weights));
    const auto before = [&](auto tile) KT_INLINE_LAMBDA {
      if (rescales) scaled.empty<tile>();
    };
    const auto beside = [&](int quarter) KT_INLINE_LAMBDA {
      if (kDecodes) decoder.decode_quarter(quarter, ring);
      fetcher.tick();
      if (quarter == 3 && step > 0) unfinished.finish(rows_per_step);
      if (quarter == 1 && sweep.next_sums && step < kSweepRows)
        for (const int panel : {0, 1}) prefetch_to_l2(sweep.next_sums + step * kGroupRows + panel * kPanelRows);
    };
    multiply_step<kTwoTiles, Load::kStream, kWeights>(inputs, input_stride, weights, weights + kTileBytes, before,
                                                      beside);
    inputs += kTileBytes;
    weights = ring.after(weights);
  }
  Format::kScalesSums ? scaled.finish<kTwoTiles>() : store_sums<kTwoTiles>(sweep.sums, sweep.tile_rows);
  unfinished.finish(kSweepRows);
  pipeline.fetcher = fetcher, pipeline.decoder = decoder, pipeline.unfinished = unfinished;
}

}  // namespace
}  // namespace kt
