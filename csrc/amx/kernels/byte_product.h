// Products of block formats on vector registers.
#pragma once

#include "amx/kernels/block_kernels.h"
#include "amx/kernels/finish.h"

namespace kt {
namespace {

void multiply_on_bytes(const Pass& pass, const Tuning& tuning, Workspace& workspace) {
  const Product& product = pass.product;
  const Format format = product.matrix.pieces[0].layout->encoding.format;
  const BlockKernels& kernels = kBlockKernels[format];
  const int rows = product.row_count, all_steps = product.matrix.depth / kStepDepth;
  const int sweep_rows = ceil_div(rows, ceil_div(rows, max(1, tuning.byte_sweep_rows)));
  const uint64_t key =
      product.rows_key && pass.span_blocks == pass.blocks ? product.rows_key * kFormats + int(format) : 0;
  auto* inputs = reinterpret_cast<ByteStep*>(workspace.inputs);

  Walk<kGroupPanels> here(pass), ahead(pass);
  ahead.lead_by(tuning.vector_prefetch);
  for (int span = 0; span < pass.blocks; span += pass.span_blocks) {
    const int blocks = min(pass.span_blocks, pass.blocks - span), first_step = span * kBlockSteps;
    if (!key || key != workspace.rounded_key)
      round_rows(product.rows, rows, first_step, min(blocks * kBlockSteps, all_steps - first_step), kernels.row_form,
                 inputs);
    workspace.rounded_key = key;

    for (int group = pass.first_group; group < pass.end_group; ++group) {
      float* sums = pass.sums(workspace, group);
      if (span == 0) memset(sums, 0, rows * kGroupRows * sizeof(float));
      for (int i = 0; i < blocks; ++i, here.next(), ahead.next()) {
        if (span + blocks == pass.blocks) prefetch_deltas(product, group, i, blocks);
        ahead.prefetch_scales(kBlocksToL2);
        const auto multiply_block = rows == 1 && here.depth == kBlockDepth ? kernels.lone_row : kernels.rows;
        for (int row = 0; row < rows; row += sweep_rows)
          multiply_block({.first = {here.codes, here.scales, ahead.codes},
                          .stride = here.stride,
                          .scale_stride = here.scale_stride,
                          .later_stride = ahead.stride,
                          .inputs = inputs + i * kBlockSteps * rows + row,
                          .steps = here.depth / kStepDepth,
                          .rows = min(sweep_rows, rows - row),
                          .step_stride = rows,
                          .sums = sums + row * kGroupRows});
      }
      if (span + blocks == pass.blocks) finish_group(product, group, sums, 1);
    }
  }
}

}  // namespace
}  // namespace kt
