"""Pooling with one program for each entry that a step's rows add to."""

import triton
import triton.language as tl
from torch import Tensor

from kt_service.runner.kernels.compressor import Unfinished
from kt_service.runner.kernels.entries import Entries, Norm
from kt_service.runner.kernels.gpu.entries import normalised, turned
from kt_service.runner.kernels.gpu.rows import block_of


def pool(x: Tensor, gate_bias: Tensor, norm: Norm, cos_sin: Tensor, unfinished: Unfinished, entries: Entries) -> None:
    batch, (ratio, parts, dim) = entries.batch, gate_bias.shape
    most_rows = 1 if batch.is_decode else int(batch.spans[:, 1].max())
    # With many rows, one program would overwrite what another has yet to read.
    before = unfinished.pages if batch.is_decode else unfinished.pages.clone()
    _pool[triton.cdiv(most_rows - 1, ratio) + parts, len(batch.spans)](
        x,
        x.stride(0),
        gate_bias,
        norm.weight,
        norm.eps,
        cos_sin,
        before,
        unfinished.pages,
        unfinished.slots,
        entries.pages,
        batch.page_table,
        batch.page_table.stride(0),
        batch.device_spans,
        RATIO=ratio,
        PARTS=parts,
        PAGE=entries.pages.shape[1],
        DIM=dim,
        TURNED=cos_sin.shape[1],
        BLOCK_DIM=block_of(dim),
    )


@triton.jit(do_not_specialize=["table_stride"])
def _pool(
    x,
    stride,
    gate_bias,
    weight,
    eps,
    cos_sin,
    before,
    after,
    slots,
    pages,
    table,
    table_stride,
    spans,
    RATIO: tl.constexpr,
    PARTS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    sequence = tl.program_id(1)
    first, end = tl.load(spans + 3 * sequence), tl.load(spans + 3 * sequence + 2)
    start = end - tl.load(spans + 3 * sequence + 1)
    number = start // RATIO + tl.program_id(0)
    opens, closes = (number + 1 - PARTS) * RATIO, (number + 1) * RATIO
    if opens < end:
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        inside = dims < DIM
        kept = (tl.load(slots + first).to(tl.int64) * PARTS + number % PARTS) * 2 * DIM + dims
        resumed = inside & (opens < start) & (start > 0)
        weighted = tl.load(before + kept, resumed, 0.0)
        top = tl.load(before + kept + DIM, resumed, float("-inf"))
        total = resumed.to(tl.float32)
        for position in range(tl.maximum(opens, start), tl.minimum(closes, end)):
            channels = (position - opens) // RATIO * DIM + dims
            projected = x + (first + position - start).to(tl.int64) * stride + channels
            gate = tl.load(projected + PARTS * DIM, inside, 0.0)
            gate += tl.load(gate_bias + position % RATIO * PARTS * DIM + channels, inside, 0.0)
            new_top = tl.maximum(top, gate)
            old, new = tl.exp(top - new_top), tl.exp(gate - new_top)
            weighted = weighted * old + tl.load(projected, inside, 0.0) * new
            total, top = total * old + new, new_top

        if closes <= end:
            angles = cos_sin + (first + closes - 1 - start).to(tl.int64) * TURNED
            entry = turned(normalised(weighted / total, weight, eps, DIM), angles, 1.0, DIM, TURNED)
            page = tl.load(table + sequence * table_stride + number // PAGE).to(tl.int64)
            tl.store(pages + (page * PAGE + number % PAGE) * DIM + dims, entry, inside)
        else:
            tl.debug_barrier()  # in a decode step, other threads may still be reading `before`
            tl.store(after + kept, weighted / total, inside)
            tl.store(after + kept + DIM, top + tl.log(total), inside)
