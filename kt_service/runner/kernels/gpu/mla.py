"""Multi-head latent attention on Triton. `up` stays in FP8 if it was published so, and serves both forms."""

from itertools import groupby

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service.checkpoint.formats import BF16, Matrix
from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.gpu.compressor import entry_starts
from kt_service.runner.kernels.gpu.matrices import SCALE_DEPTH, Fp8Matrix, e4m3_to_bf16, load_scales
from kt_service.runner.kernels.gpu.rows import block_of
from kt_service.runner.kernels.gpu.softmax import LOG2_E, MAX_SPLITS, add_tile, join_splits
from kt_service.runner.kernels.mla import MLAShape, UpPairs, blocks_from_last
from kt_service.runner.kernels.torch_backend import PagedBatch, stack_bf16

# The absorbed form gives a program one row, this many heads, and one split of the row's context.
PROGRAM_HEADS = 16
MAX_PROGRAMS = 1024  # enough to fill a GPU; each leaves 32 KB of sums
MIN_SPLIT_POSITIONS = 128


def cache_latents(
    x: Tensor, query_norm: Tensor | None, latent_norm: Tensor, eps: float, cos_sin: Tensor, slots: Tensor, cache: Tensor
) -> Tensor:
    entry, rank = cache.shape[2], len(latent_norm)
    width = x.shape[1] - entry
    q = x[:, :width] if query_norm is None else x.new_empty(len(x), width, dtype=torch.bfloat16)
    _cache_latents[(len(x),)](
        x, x.stride(0), query_norm, latent_norm, eps, cos_sin, slots, cache, q, width, rank, entry - rank
    )
    return q


class MLAHeads:
    def __init__(self, shape: MLAShape, up: Matrix, scale: float, device: torch.device) -> None:
        self._shape, self._log2_scale = shape, scale * LOG2_E.value
        if up.encoding == BF16:
            self._weights, self._scales = stack_bf16([up]).to(device), None
            self._layout = {"DEPTH": shape.rank, "SCALE_ROWS": 1, "SCALE_WIDTH": 1}
        else:
            matrix = Fp8Matrix.stack([up], device)
            self._weights, self._scales, self._layout = matrix.codes, matrix.scales, matrix.layout

    @property
    def row_bytes(self) -> int:
        shape = self._shape
        return shape.heads * (2 * shape.still + 8 * shape.value + 4) + 4 * shape.entry

    def __call__(
        self, q: Tensor, cos_sin: Tensor, batch: PagedBatch, cache: Tensor, pairs: UpPairs | None = None
    ) -> Tensor:
        shape = self._shape
        q = q.unflatten(1, (shape.heads, -1))
        out = q.new_empty(len(q), shape.heads, shape.value, dtype=torch.bfloat16)
        most = MAX_PROGRAMS // triton.cdiv(shape.heads, PROGRAM_HEADS)

        def absorb(first: int, page_table: Tensor) -> None:
            for number, pages in enumerate(page_table.split(most)):
                own = slice(first + number * most, first + number * most + len(pages))
                self._absorbed(q[own], cos_sin[own], cache, pages, batch.positions[own], out[own], pairs and pairs[own])

        if batch.is_decode:
            absorb(0, batch.page_table)
            return out.flatten(1)
        for are_decodes, run in groupby(enumerate(batch.spans.tolist()), lambda numbered: numbered[1][1] == 1):
            spans = list(run)
            if are_decodes:
                sequence, (first, _, _) = spans[0]
                absorb(first, batch.page_table[sequence : sequence + len(spans)])
                continue
            for sequence, (first, rows, length) in spans:
                pages, own = batch.page_table[sequence], slice(first, first + rows)
                if shape.expands(rows, length):
                    self._expanded(q[own], cos_sin[own], cache, pages, length, out[own], pairs and pairs[own])
                else:
                    absorb(first, pages.expand(rows, -1))
        return out.flatten(1)

    def _absorbed(
        self,
        q: Tensor,
        cos_sin: Tensor,
        cache: Tensor,
        page_table: Tensor,
        positions: Tensor,
        out: Tensor,
        pairs: UpPairs | None,
    ) -> None:
        """Each row has its own row of `page_table`."""
        shape, rows = self._shape, len(q)
        head_groups = triton.cdiv(shape.heads, PROGRAM_HEADS)
        splits = min(MAX_SPLITS, MAX_PROGRAMS // (rows * head_groups))
        latents = out.new_empty(rows, shape.heads, shape.rank)  # the absorbed queries, and then what they attend to
        shares = q.new_empty(rows * shape.heads, splits, shape.rank)
        log_totals = q.new_empty(rows * shape.heads, splits)
        self._multiply(q[..., : shape.still], latents, transposed=True)
        if pairs:
            pairs.absorb(q[..., : shape.still], latents)
        _attend_absorbed[head_groups, splits, rows](
            latents, q, q.stride(0), cos_sin, cache, page_table, page_table.stride(0), positions, shares, log_totals,
            self._log2_scale, shape.heads, shape.rank, shape.still, shape.turning,
            PROGRAM_HEADS, MIN_SPLIT_POSITIONS, PAGE_TOKENS, TILE=32, num_warps=4, num_stages=3,
        )  # fmt: skip
        join_splits(shares, log_totals, latents)
        self._multiply(latents, out, first_row=shape.still)
        if pairs:
            pairs.add_values(latents, out)

    def _expanded(
        self, q: Tensor, cos_sin: Tensor, cache: Tensor, pages: Tensor, length: int, out: Tensor, pairs: UpPairs | None
    ) -> None:
        shape, rows, tile_rows = self._shape, len(q), 128
        made = out.new_empty(rows, shape.heads, shape.still + shape.value)
        mixed, log_totals = q.new_empty(out.shape), q.new_empty(rows, shape.heads)
        for block, entries in enumerate(blocks_from_last(cache, pages, length, rows)):
            self._multiply(entries[:, None, : shape.rank].expand(-1, shape.heads, -1), made[: len(entries)])
            if pairs:
                pairs.expand(entries[:, : shape.rank], made[: len(entries)].flatten(1))
            target = mixed if (block + 1) * rows < length else out
            _attend_expanded[triton.cdiv(rows, tile_rows), shape.heads](
                q, q.stride(0), cos_sin, entries, made, mixed, log_totals, target,
                rows, len(entries), block * rows, self._log2_scale,
                shape.heads, shape.rank, shape.still, shape.turning, shape.value,
                tile_rows, TILE=32, num_warps=8, num_stages=2,
            )  # fmt: skip

    def _multiply(self, x: Tensor, out: Tensor, first_row: int = 0, transposed: bool = False) -> None:
        """Multiplies each head of x, [rows, heads, inputs], by that head's rows of `up` from `first_row` on."""
        shape, (rows, heads, outputs) = self._shape, out.shape
        tile_rows, tile_outputs, tile_inputs, warps = (16, 64, 128, 4) if rows <= 64 else (128, 128, 64, 8)
        # FP32 inputs are rounded in registers, which a pipelined dot may lose on Hopper (triton-lang/triton#9433).
        stages = 1 if x.dtype == torch.float32 else 2
        _multiply[triton.cdiv(rows, tile_rows), triton.cdiv(outputs, tile_outputs), heads](
            x, x.stride(0), x.stride(1), self._weights, self._scales, out, rows,
            heads, x.shape[2], outputs, shape.still + shape.value, first_row, transposed,
            tile_rows, tile_outputs, tile_inputs, **self._layout, num_warps=warps, num_stages=stages,
        )  # fmt: skip


@triton.jit
def _load_rows(starts, live, WIDTH: tl.constexpr):
    columns = tl.arange(0, block_of(WIDTH))[None, :]
    return tl.load(starts[:, None] + columns, live[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def _store_rows(starts, live, values, WIDTH: tl.constexpr):
    columns = tl.arange(0, block_of(WIDTH))[None, :]
    tl.store(starts[:, None] + columns, values, live[:, None] & (columns < WIDTH))


@triton.jit
def _load_turned(starts, cos_sin_starts, live, TURNING: tl.constexpr):
    """As BF16."""
    x = _load_rows(starts, live, TURNING)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    pairs = tl.arange(0, x.shape[1] // 2)[None, :]
    wanted = live[:, None] & (pairs < TURNING // 2)
    cos = tl.load(cos_sin_starts[:, None] + pairs, wanted, 0.0)
    sin = tl.load(cos_sin_starts[:, None] + TURNING // 2 + pairs, wanted, 0.0)
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape).to(tl.bfloat16)


@triton.jit
def _normalise(x, weight, eps, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, block_of(WIDTH))
    live = columns < WIDTH
    values = tl.load(x + columns, live, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + columns, values * tl.load(weight + columns, live, 0.0), live)


@triton.jit(do_not_specialize=["slots"])
def _cache_latents(
    x, x_stride, query_norm, latent_norm, eps, cos_sin, slots, cache, q,
    QUERY: tl.constexpr, RANK: tl.constexpr, TURNING: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x += row * x_stride
    entry = cache + tl.load(slots + row).to(tl.int64) * (RANK + TURNING)
    if query_norm is not None:
        _normalise(x, query_norm, eps, q + row * QUERY, QUERY)
    _normalise(x + QUERY, latent_norm, eps, entry, RANK)
    lone = tl.arange(0, 1)
    key = _load_turned(x + QUERY + RANK + lone, cos_sin + row * TURNING + lone, lone == 0, TURNING)
    _store_rows(entry + RANK + lone, lone == 0, key, TURNING)


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    x, x_row_stride, x_head_stride, up, scales, out, row_count,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEAD_ROWS: tl.constexpr, FIRST_ROW: tl.constexpr, TRANSPOSED: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
    DEPTH: tl.constexpr, SCALE_ROWS: tl.constexpr, SCALE_WIDTH: tl.constexpr,
):  # fmt: skip
    tl.static_assert(SCALE_DEPTH % TILE_OUTPUTS == 0 and SCALE_DEPTH % TILE_INPUTS == 0)  # a tile's row has one scale
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    first_output, head = tl.program_id(1) * TILE_OUTPUTS, tl.program_id(2)
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[None, :]
    x += rows * x_row_stride + head * x_head_stride
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        inputs = first_input + tl.arange(0, TILE_INPUTS)
        if TRANSPOSED:
            own_rows, height, columns, first_column = inputs[:, None], INPUTS, outputs, first_output
        else:
            own_rows, height, columns, first_column = outputs, OUTPUTS, inputs[:, None], first_input
        up_rows = head * HEAD_ROWS + FIRST_ROW + own_rows
        weights = tl.load(up + up_rows * DEPTH + columns, (own_rows < height) & (columns < DEPTH), 0)
        if scales is not None:
            factors = load_scales(scales, up_rows, first_column, own_rows < height, SCALE_ROWS, SCALE_WIDTH)
            weights = (e4m3_to_bf16(weights).to(tl.float32) * factors).to(tl.bfloat16)
        left = tl.load(x + inputs[None, :], (rows < row_count) & (inputs[None, :] < INPUTS), 0.0)
        sums = tl.dot(left.to(tl.bfloat16), weights, sums)
    tl.store(out + (rows * HEADS + head) * OUTPUTS + outputs, sums, (rows < row_count) & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["page_table", "table_stride", "positions"])
def _attend_absorbed(
    absorbed, q, q_stride, cos_sin, cache, page_table, table_stride, positions, shares, log_totals, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, STILL: tl.constexpr, TURNING: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr, MIN_POSITIONS: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    heads = tl.program_id(0) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS)
    split, splits, row, live = tl.program_id(1), tl.num_programs(1), tl.program_id(2), heads < HEADS
    length = tl.load(positions + row) + 1
    stretch = tl.maximum(tl.cdiv(length, splits * TILE) * TILE, MIN_POSITIONS)
    start, end = split * stretch, tl.minimum((split + 1) * stretch, length)
    share = (row * HEADS + heads) * splits + split
    if start >= length:
        tl.store(log_totals + share, -float("inf"), live)
    else:
        q_latent = _load_rows(absorbed + (row * HEADS + heads) * RANK, live, RANK)
        angles = cos_sin + row * TURNING + tl.zeros_like(heads)
        q_turned = _load_turned(q + row * q_stride + heads * (STILL + TURNING) + STILL, angles, live, TURNING)
        most = tl.full((PROGRAM_HEADS,), -float("inf"), tl.float32)
        total = tl.zeros((PROGRAM_HEADS,), tl.float32)
        sums = tl.zeros(q_latent.shape, tl.float32)
        for first in range(start, end, TILE):
            places = first + tl.arange(0, TILE)
            seen = places < end
            pages = tl.load(page_table + row * table_stride + places // PAGE, seen, 0)
            entries = entry_starts(cache, pages, places, PAGE, RANK + TURNING)
            latents, keys = _load_rows(entries, seen, RANK), _load_rows(entries + RANK, seen, TURNING)
            scores = tl.dot(q_turned, tl.trans(keys), tl.dot(q_latent, tl.trans(latents)))
            scores = tl.where(seen[None, :], scores * scale, -float("inf"))
            most, total, sums = add_tile(scores, latents, most, total, sums)
        _store_rows(shares + share * RANK, live, sums / total[:, None], RANK)
        tl.store(log_totals + share, most + tl.log2(total), live)


@triton.jit(do_not_specialize=["row_count", "entry_count", "lead"])
def _attend_expanded(
    q, q_stride, cos_sin, entries, made, mixed, log_totals, out, row_count, entry_count, lead, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, STILL: tl.constexpr, TURNING: tl.constexpr, VALUE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Row i sees the entries up to i + lead. With a lead, the result is joined to `mixed` and `log_totals`."""
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_ROWS  # the rows that see most go first
    rows, head = first_row + tl.arange(0, TILE_ROWS), tl.program_id(1)
    live, ends = rows < row_count, tl.minimum(rows + lead + 1, entry_count)
    queries = rows.to(tl.int64) * HEADS + head
    q += rows.to(tl.int64) * q_stride + head * (STILL + TURNING)
    q_still = _load_rows(q, live, STILL).to(tl.bfloat16)
    q_turned = _load_turned(q + STILL, cos_sin + rows * TURNING, live, TURNING)
    most = tl.full((TILE_ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((TILE_ROWS,), tl.float32)
    sums = tl.zeros((TILE_ROWS, block_of(VALUE)), tl.float32)
    for first in range(0, tl.minimum(first_row + TILE_ROWS + lead, entry_count), TILE):
        places = first + tl.arange(0, TILE)
        there = places < entry_count
        own = made + (places.to(tl.int64) * HEADS + head) * (STILL + VALUE)
        shared_keys = _load_rows(entries + places * (RANK + TURNING) + RANK, there, TURNING)
        scores = tl.dot(q_turned, tl.trans(shared_keys), tl.dot(q_still, tl.trans(_load_rows(own, there, STILL))))
        scores = tl.where(places[None, :] < ends[:, None], scores * scale, -float("inf"))
        most, total, sums = add_tile(scores, _load_rows(own + STILL, there, VALUE), most, total, sums)
    if lead > 0:
        before = tl.load(log_totals + queries, live, 0.0)
        now = tl.maximum(most, before)
        own_weight, weight = tl.exp2(most - now), tl.exp2(before - now)
        sums = sums * own_weight[:, None] + _load_rows(mixed + queries * VALUE, live, VALUE) * weight[:, None]
        most, total = now, total * own_weight + weight
        tl.debug_barrier()  # what was just read is overwritten next
    _store_rows(out + queries * VALUE, live, sums / total[:, None], VALUE)
    tl.store(log_totals + queries, most + tl.log2(total), live)
