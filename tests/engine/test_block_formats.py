"""GGUF's types. Vectors round their inputs to bytes, and tiles round their weights to BF16. Nothing else may err."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.checkpoint.formats import GGUF_TYPES
from kt_service.checkpoint.random_matrices import random_blocks
from tests.engine.harness import CPUS, SMALL_BLOCKS, Harness, arena_of, every_isa, pack_adapter
from tests.support.reference import (
    BLOCK_BOUND,
    BLOCK_ENCODINGS,
    ENCODINGS,
    Encoding,
    RoutedAdapter,
    assert_close,
    gguf_matrix,
    random_batch,
    random_expert,
    random_factors,
    random_matrix,
    run_experts,
)

every_encoding = pytest.mark.parametrize("encoding", BLOCK_ENCODINGS, ids=str)
Q4_K, Q6_K, Q5_0, Q8_0 = map(Encoding, ("q4_k", "q6_k", "q5_0", "q8_0"))
TILE_ROWS = 33  # enough for tiles, where there are any


def multiply(isa, matrix, x, rows_per_call):
    dense, stack = _engine.Dense(isa, CPUS[:1]), [_engine.DenseMatrix(matrix)]
    bits = x.astype(bfloat16).view(np.int16)
    return np.vstack([dense.linear(bits[at : at + rows_per_call], stack) for at in range(0, len(x), rows_per_call)])


def rounded_to_bytes(x):
    steps = x.astype(np.float32).reshape(-1, 32)
    largest = np.abs(steps).max(1, keepdims=True)
    return (np.rint(steps.astype(np.float64) * (127 / largest)) * largest / 127).reshape(x.shape)


def ragged(encoding, blocks):
    """A depth whose last block is as short as the format allows."""
    return 128 * blocks + _engine.Storage(encoding).scale_depth


@every_isa
@every_encoding
def test_vectors_err_only_by_rounding_their_inputs(isa, encoding):
    rng = np.random.default_rng(0)
    matrix = random_matrix(rng, encoding, 80, ragged(encoding, 2))
    x = rng.standard_normal((3, matrix.values().shape[1])).astype(bfloat16)
    x[:, 5::70] *= bfloat16(50)
    together = multiply(isa, matrix, x, 3)
    assert_close(together, rounded_to_bytes(x) @ matrix.values().T, bound=2e-6)
    np.testing.assert_array_equal(multiply(isa, matrix, x, 1), together)


@every_isa
@every_encoding
def test_each_weight_reads_back(isa, encoding):
    """Tiles cut a weight to BF16 after adding the mean loss, which leaves at most 1.28 / 256 of it, and no bias."""
    blocks = random_blocks(np.random.default_rng(0), encoding.format, 48, 256, 0.002)  # some scales are subnormal
    blocks[::2, GGUF_TYPES[encoding.format].first_half + 1] ^= 0x80
    values = (matrix := gguf_matrix(encoding.format, blocks)).values()
    out, share = multiply(isa, matrix, np.eye(256), 128).T, 0.005 if isa.endswith("amx") else 0
    np.testing.assert_allclose(out, values, rtol=share, atol=5e-5 * np.abs(values).max())
    assert abs((out * values).sum() / (values**2).sum() - 1) < 5e-4


@every_isa
@every_encoding
def test_the_largest_codes_and_inputs_overflow_no_sum(isa, encoding):
    blocks, type = random_blocks(np.random.default_rng(0), encoding.format, 8, 256, 1), GGUF_TYPES[encoding.format]
    each = blocks.reshape(8, -1, type.bytes)
    not_fp16 = np.r_[: type.first_half, type.first_half + 2 * type.halves : type.bytes]
    each[..., not_fp16] = np.uint8([0, 0xFF, 0x80, 0x7F, 0x55, 0xAA, 0x0F, 0xF0])[:, None, None]
    matrix, x = gguf_matrix(encoding.format, blocks), np.outer([1, -1], np.ones(256))
    errors = multiply(isa, matrix, x, 2) - x @ matrix.values().T
    assert np.abs(errors).max() < 1e-5 * 256 * np.abs(matrix.values()).max()


def case(encodings, rows, hidden, width, biased=False):
    rng = np.random.default_rng(0)
    return [random_expert(rng, encodings, hidden, width, biased) for _ in rows], random_batch(rng, rows, hidden)


@every_isa
@every_encoding
def test_experts_match_float64(isa, encoding):
    experts, batch = case(encoding, [1, 2, 7, 17, TILE_ROWS], ragged(encoding, 1), ragged(encoding, 1), biased=True)
    harness = Harness(arena_of(experts), isa)
    assert_close(harness.run(*batch), run_experts(experts, *batch), BLOCK_BOUND)
    assert harness.engine.counters()["tile_jobs"] == (2 if isa.endswith("amx") else 0)


@every_isa
@pytest.mark.parametrize("threads", [(2,), (1, 1)])
def test_spans_passes_jobs_and_waves_with_adapters(isa, threads):
    rng, rows = np.random.default_rng(0), [200, 170, 150, 3, 1]
    experts, batch = case([Q4_K, Q4_K, Q5_0], rows, 256, 160)
    arena, factors = arena_of(experts), [random_factors(rng, len(rows), 256, 160, rank) for rank in (16, 40)]
    slots = rng.integers(0, 3, len(batch[0]), np.int32)
    adapters = [pack_adapter(RoutedAdapter(parts), arena.layout) for parts in factors]
    for tuning in ({}, SMALL_BLOCKS):
        out = Harness(arena, isa, threads, tuning).run(*batch, slots=slots, adapters=adapters)
        assert_close(out, run_experts(experts, *batch, slots, factors), BLOCK_BOUND)


@every_isa
def test_rounded_rows_are_kept_only_for_the_same_rows_and_format(isa):
    rng = np.random.default_rng(0)
    mixes = [Q4_K, Q4_K, Q6_K], [Q8_0, Q8_0, ENCODINGS[0]], [ENCODINGS[6], ENCODINGS[6], Q5_0]
    layers = [[random_expert(rng, mix, 128, 256) for _ in range(3)] for mix in mixes]
    one, three = (Harness(arena_of(*layers), isa, (threads,), {"min_task_kib": 1}) for threads in (1, 3))
    for turn in range(12):
        x, ids, weights = random_batch(rng, [1, 1, 1] if turn % 2 else [TILE_ROWS, 3, 1], 128)
        batch, layer = (x[:-1], ids[:-1], weights[:-1]), turn % 3
        out = one.run(*batch, layer=layer)
        assert_close(out, run_experts(layers[layer], *batch), BLOCK_BOUND)
        np.testing.assert_array_equal(three.run(*batch, layer=layer), out)


@every_isa
def test_a_lone_token_may_name_an_expert_twice(isa):
    experts, (x, _, _) = case(Q4_K, [1, 1, 1], 128, 128)
    batch = x[:1], np.array([[0, 1, 1, 2]], np.int32), np.array([[0.4, 0.3, 0.2, 0.1]], np.float32)
    assert_close(Harness(arena_of(experts), isa, (1,)).run(*batch), run_experts(experts, *batch), BLOCK_BOUND)


@every_isa
@pytest.mark.parametrize("encoding", [Q4_K, Q8_0], ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_in_its_row(isa, encoding, bad):
    experts, (x, ids, weights) = case(encoding, [TILE_ROWS, 3], 128, 128)
    expected = run_experts(experts, x, ids, weights)
    x[0, 3], x[1] = bad, 0
    out = Harness(arena_of(experts), isa).run(x, ids, weights)
    assert np.isnan(out[0]).all() and not out[1].any()
    assert_close(out[2:], expected[2:], BLOCK_BOUND)
