"""The GPU's unpackers, one packed matrix at a time, against each format's own definition."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.checkpoint.formats import GGUF_TYPES
from kt_service.runner.kernels.gpu import panels
from tests.support.reference import BLOCK_ENCODINGS, ENCODINGS, OTHER_INT4, UINT4, Encoding, gguf_matrix, random_matrix

ROWS, INPUTS = 64, 16
HALVES = np.array([0, 2**-24, 2**-14, -1, 1.001, 65504, -65504], np.float16)


@triton.jit
def read_as_tiles(
    packed,
    grids,
    x,
    values,
    sums,
    AT: tl.constexpr,
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    RUN: tl.constexpr,
):
    numbers, rows, inputs = tl.arange(0, 4), tl.arange(0, 64)[:, None], tl.arange(0, 16)
    codes, scales = packed + numbers * AT[0], packed + AT[1] + numbers * AT[2]
    total = tl.zeros((64, 16), tl.float32)
    for step in range(triton.cdiv(DEPTH, STEP)):
        left, columns = DEPTH - step * STEP, step * STEP + tl.arange(0, STEP)[None, :]
        tile = panels.load_values(codes, scales, grids, step, left, FORMAT, STEP)
        tl.store(values + rows * DEPTH + columns, tile, columns < DEPTH)
        sources = x + inputs * DEPTH + step * STEP
        total = panels.add_tile(total, sources, inputs >= 0, codes, scales, grids, step, left, FORMAT, STEP, RUN)
    tl.store(sums + rows * 16 + inputs[None, :], panels.finish_tile(total, packed + AT[3] + numbers * AT[4], FORMAT))


@triton.jit
def read_as_vectors(packed, grids, x, sums, AT: tl.constexpr, FORMAT: tl.constexpr, DEPTH: tl.constexpr):
    """Each thread's sums stay apart, as [units, panels, lanes]."""
    threads = tl.arange(0, triton.next_power_of_2(DEPTH // FORMAT.unit_depth * 16))
    numbers, units = threads // 4 % 4, threads // 16
    live = units < DEPTH // FORMAT.unit_depth
    inputs = panels.load_inputs(x, units, live, FORMAT.unit_depth)
    loaded = panels.load_units(packed + numbers * AT[0], packed + AT[1] + numbers * AT[2], units, live, FORMAT)
    own = panels.dot_loaded(inputs, loaded, grids, units, FORMAT)
    tl.store(sums + threads[:, None] * 4 + tl.arange(0, 4)[None, :], own, live[:, None])


class Packed:
    def __init__(self, matrix, device):
        self.values, self.device = matrix.values(), device
        self.depth = self.values.shape[1]
        layout = _engine.MatrixLayout(matrix.encoding, ROWS, self.depth)
        layout.pack(matrix, packed := np.full(layout.bytes, 0xFF, np.uint8))
        self.format = panels.format_of(layout)
        at = (
            layout.codes_stride,
            layout.scales_offset,
            layout.scales_stride,
            layout.factors_offset,
            layout.factors_stride,
        )
        self._constants = tuple(size // 4 for size in at), self.format, self.depth
        self._memory = torch.from_numpy(packed).view(torch.uint32).to(device), panels.grids_for(self.format, device)
        self.factors = 1 if matrix.factors is None else matrix.factors[:, None].astype(np.float64)
        self.x = np.random.default_rng(1).standard_normal((INPUTS, self.depth)).astype(bfloat16).astype(np.float64)

    def tiles(self, step):
        values, sums = self._poisoned(ROWS, self.depth), self._poisoned(ROWS, INPUTS)
        read_as_tiles[(1,)](
            *self._memory, self._inputs(), values, sums, *self._constants, step, 4 if step == 128 else 32
        )
        return values.cpu().numpy(), sums.cpu().numpy()

    def vectors(self):
        sums = self._poisoned(self.depth // self.format.unit_depth, ROWS)
        read_as_vectors[(1,)](*self._memory, self._inputs(), sums, *self._constants)
        return sums.cpu().numpy().T * self.factors

    def _inputs(self):
        return torch.from_numpy(self.x).bfloat16().to(self.device)

    def _poisoned(self, *shape):
        return torch.full(shape, torch.nan, device=self.device)


def check(packed, step):
    """Sums in FP32 may be off by a few of its last places of the largest term, and a term of a vector has an offset.

    A block format's vectors may round the inputs that are far smaller than the largest of their step.
    """
    values, sums = packed.tiles(step)
    np.testing.assert_array_equal(values, (packed.values / packed.factors).astype(np.float32))
    in_tiles = packed.values.astype(bfloat16).astype(np.float64) if packed.format.is_block else packed.values
    assert (abs(sums - in_tiles @ packed.x.T) <= 2**-19 * abs(in_tiles) @ abs(packed.x.T)).all()

    by_unit = ROWS, -1, packed.format.unit_depth
    expected = (packed.values * packed.x[0]).reshape(by_unit).sum(2)
    largest = abs(packed.values).max(1, keepdims=True) * abs(packed.x[0]).reshape(by_unit[1:]).sum(1)
    rounding = 2**-15 * abs(packed.x[0]).reshape(by_unit[1:]).max(1, keepdims=True) * packed.format.is_block
    small = abs(packed.x[0]).reshape(by_unit[1:]) < 2**8 * rounding
    allowed = 2**-19 * largest + (abs(packed.values).reshape(by_unit) * rounding * small).sum(2)
    assert (abs(packed.vectors() - expected) <= allowed).all()


@pytest.mark.parametrize("encoding", BLOCK_ENCODINGS, ids=str)
def test_any_bytes_of_a_gguf_type_with_extreme_scales(triton_device, encoding):
    weights, size, first, halves = GGUF_TYPES[encoding.format]
    rng, count = np.random.default_rng(0), max(1, 192 // weights)
    blocks = rng.integers(0, 256, (ROWS, count, size), np.uint8)
    scales = rng.choice(HALVES, (ROWS, 1, 1)) * rng.uniform(0.5, 1, (ROWS, count, halves))
    blocks[..., first : first + 2 * halves] = scales.astype(np.float16).view(np.uint8)
    check(Packed(gguf_matrix(encoding.format, blocks.reshape(ROWS, -1)), triton_device), 128)


@pytest.mark.parametrize("encoding", ENCODINGS + OTHER_INT4 + UINT4, ids=str)
def test_the_formats_that_are_never_rounded(triton_device, encoding):
    check(Packed(random_matrix(np.random.default_rng(0), encoding, ROWS, 160), triton_device), 128)


@pytest.mark.parametrize(("format", "step"), [("q3_k", 32), ("q6_k", 64), ("q2_0", 32), ("iq2_xs", 64), ("uint4", 64)])
def test_a_tile_may_be_shallower_than_a_group(triton_device, format, step):
    encoding = next(one for one in BLOCK_ENCODINGS + UINT4 if one.format == format)
    check(Packed(random_matrix(np.random.default_rng(0), encoding, ROWS, 256), triton_device), step)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_vectors_pass_on_an_input_that_is_not_finite_and_take_any_other(triton_device, bad):
    packed = Packed(random_matrix(np.random.default_rng(0), Encoding("q8_0"), ROWS, 128), triton_device)
    packed.x[0] = np.repeat([1, 0, -(2 - 2**-7) * 2.0**80, 2.0**-100], 32)
    packed.x[0, 7] = bad
    sums, expected = packed.vectors(), (packed.values * packed.x[0]).reshape(ROWS, 4, 32).sum(2)
    assert not np.isfinite(sums[:, 0]).any()
    assert (abs(sums - expected)[:, 1:] <= 1e-5 * abs(expected).max(0)[1:]).all()
