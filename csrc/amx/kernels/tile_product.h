// Products on AMX tiles: for each span of the depth and each pair of panels, sweeps over the rows.
#pragma once

#include <optional>

#include "amx/kernels/tile_sweep.h"

namespace kt {
namespace {

// Several sweeps share a span's decoded weights, so these must fit the ring.
constexpr int most_span_blocks(int rows) {
  return rows > kSweepRows ? (Ring::kMostSlots - kLeadSteps - 1) / kBlockSteps : INT32_MAX;
}

template <class Format>
void multiply_on_tiles(const Pass& pass, const Tuning& tuning, Workspace& workspace) {
  static constexpr decltype(&run_sweep<Format, false, false>) kSweeps[2][2] = {
      {run_sweep<Format, false, false>, run_sweep<Format, false, true>},
      {run_sweep<Format, true, false>, run_sweep<Format, true, true>}};
  const Product& product = pass.product;
  const int rows = product.row_count, sweeps = ceil_div(rows, kSweepRows);
  // Short tiles are faster, so all are as short as their number allows. An adapter's products come in full ones.
  const int tile_rows = product.deltas.empty() ? ceil_div(rows, ceil_div(rows, kTileRows)) : min(rows, kTileRows);
  const MatrixLayout& layout = *product.matrix.pieces[0].layout;
  const int all_steps = product.matrix.depth / kStepDepth, span_steps = pass.span_blocks * kBlockSteps;
  const int kept_steps = sweeps > 1 ? span_steps : 0, slots = kept_steps + kLeadSteps + 1 + (sweeps == 1);

  PairScales scales[Ring::kMostSlots];
  TileScales block_scales[2];
  std::optional<PairFinisher> finishers[2];
  Walk<2> here(pass), ahead(pass);
  Pipeline<Format> pipeline{{workspace.decoded, workspace.decoded + slots * Ring::kSlotBytes, scales, block_scales},
                            {ahead, sweeps},
                            {here, layout.encoding, workspace.decoded},
                            {},
                            {}};
  // A first sweep decodes faster than the fetcher moves, so that must start further ahead.
  const int lead_steps = kept_steps - kept_steps / sweeps + tuning.tile_prefetch / step_bytes<Format>(here);
  for (int quarter = 0; quarter < 4 * lead_steps && !ahead.done; ++quarter) pipeline.fetcher.fetch_quarter();
  for (int quarter = 0; quarter < 4 * kLeadSteps; ++quarter)
    pipeline.decoder.decode_quarter(quarter % 4, pipeline.ring);

  const auto sums_at = [&](int pair, int row) {
    return pass.sums(workspace, pair / 2) + row * kGroupRows + pair % 2 * kPairRows;
  };
  const int first_pair = 2 * pass.first_group, end_pair = 2 * pass.end_group;
  const TileScope tiles(tile_rows);
  int slot = 0;
  for (int span = 0; span < all_steps; span += span_steps) {
    const int steps = min(span_steps, all_steps - span);
    const bool last_span = span + steps == all_steps;
    pack_input_tiles<Format>(product.rows, rows, span, steps, reinterpret_cast<U32*>(workspace.inputs), tile_rows);
    for (int pair = first_pair; pair < end_pair; ++pair) {
      uint8_t* weights = workspace.decoded + slot * Ring::kSlotBytes;
      slot = (slot + steps) % slots;
      const bool finishes = last_span && product.deltas.empty();
      if (finishes) finishers[pair % 2].emplace(product, pair, Format::kTileFactor);
      if (last_span) prefetch_deltas(product, pair / 2, pair % 2, 2);
      for (int row = 0; row < rows; row += 2 * tile_rows) {
        const int end = min(row + 2 * tile_rows, rows);
        const float* next_sums =
            end < rows ? sums_at(pair, end) : sums_at(pair + 1 < end_pair ? pair + 1 : first_pair, 0);
        const Sweep sweep{.rows = end - row,
                          .tile_rows = tile_rows,
                          .steps = steps,
                          .scale_steps = layout.storage.scale_depth / kStepDepth,
                          .inputs = workspace.inputs + size_t(row / tile_rows) * steps * kTileBytes,
                          .weights = weights,
                          .sums = sums_at(pair, row),
                          .next_sums = span_steps < all_steps ? next_sums : nullptr,
                          .from_zero = span == 0};
        kSweeps[sweep.rows > tile_rows][row == 0](sweep, pipeline);
        if (finishes) pipeline.unfinished = {&*finishers[pair % 2], sweep.sums, row, end};
      }
      if (last_span && !finishes && pair % 2)  // an adapter's B needs the tiles
        finish_group(product, pair / 2, pass.sums(workspace, pair / 2), Format::kTileFactor);
    }
  }
  pipeline.unfinished.finish(kSweepRows);
}

}  // namespace
}  // namespace kt
