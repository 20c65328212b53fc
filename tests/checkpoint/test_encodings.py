"""GGUF's blocks keep their values on the way into the engine's form, into panels, and back."""

import zlib

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.checkpoint.formats import (
    BLOCK_FORMATS,
    GGUF_TYPES,
    Encoding,
    ExpertEncoding,
    Matrix,
    empty_matrix,
    exact_values,
    expand,
    from_gguf,
)
from kt_service.checkpoint.packer import encoding_of, unpack
from kt_service.checkpoint.random_matrices import RandomMatrices, random_blocks
from tests.engine.harness import arena_of
from tests.support import reference

ENCODINGS = [*reference.ENCODINGS, *reference.OTHER_INT4, *reference.UINT4, *reference.BLOCK_ENCODINGS]


def ours(matrix):
    return Matrix(Encoding(*matrix.encoding), matrix.codes, matrix.scales, matrix.factors, matrix.bias)


@pytest.mark.parametrize("type", BLOCK_FORMATS)
def test_blocks_keep_their_values(type):
    blocks = random_blocks(np.random.default_rng(0), type, 37, 768, 0.02)
    blocks[::2, GGUF_TYPES[type].first_half + 1] ^= 0x80  # real files have negative scales
    matrix, expected = from_gguf(type.upper(), blocks), reference.gguf_values(type, blocks)
    assert np.array_equal(exact_values(matrix, np.float32), expected)
    assert np.array_equal(expand(matrix)[0], expected.astype(np.float32).astype(bfloat16))
    assert matrix.codes.nbytes + matrix.scales.nbytes <= 1.048 * blocks.nbytes


def test_grid_points_keep_the_indices_that_converted_folders_store():
    points = [point for name in sorted(_engine.GRIDS) for point in _engine.GRIDS[name][1]]
    assert zlib.crc32(np.uint16(points).tobytes()) == 0x9DF783DD


@pytest.mark.parametrize(("type", "scales", "most"), [("mxfp4", 1, 250), ("nvfp4", 4, 128)])
def test_four_bit_floats_keep_their_values(type, scales, most):
    blocks = np.random.default_rng(0).integers(0, 256, (37, 40, GGUF_TYPES[type].bytes), np.uint8)
    blocks[..., :scales] %= most
    blocks = blocks.reshape(37, -1)
    assert np.array_equal(exact_values(from_gguf(type, blocks)), reference.gguf_values(type, blocks))


@pytest.mark.parametrize("type", BLOCK_FORMATS)
def test_a_scale_that_is_not_finite_is_refused(type):
    blocks, (_, size, first, halves) = random_blocks(np.random.default_rng(0), type, 2, 256, 1), GGUF_TYPES[type]
    blocks[-1, -size + first + 2 * halves - 1] = 0x7C
    with pytest.raises(ValueError, match="NaN or infinite"):
        from_gguf(type, blocks)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_a_packed_matrix_reads_back(encoding):
    matrix = reference.random_matrix(np.random.default_rng(0), encoding, 80, 384, biased=True)
    layout, back = _engine.MatrixLayout(encoding, 80, 384, True), empty_matrix(Encoding(*encoding), 80, 384, True)
    layout.pack(matrix, packed := np.zeros(layout.bytes, np.uint8))
    layout.unpack(packed, back)
    np.testing.assert_allclose(exact_values(back), matrix.values(), rtol=1e-6, atol=1e-8)
    assert np.array_equal(back.bias, matrix.bias)
    ids = np.array([79, 0, 17], np.int32)
    np.testing.assert_allclose(_engine.DenseMatrix(matrix).embed(ids), matrix.values()[ids], rtol=1e-6, atol=1e-8)


def test_an_arena_holds_any_mix():
    rng = np.random.default_rng(0)
    mixes = [[ENCODINGS[(layer + step) % len(ENCODINGS)] for step in (0, layer % 2 * 5, 3)] for layer in range(26)]
    layers = [[reference.random_expert(rng, mix, 128, 384, biased=True) for _ in range(2)] for mix in mixes]
    arena = arena_of(*layers)
    assert encoding_of(arena.layout) == ExpertEncoding.of(mixes)
    for index, experts in enumerate(layers):
        for number, expert in enumerate(experts):
            for part, matrix in enumerate(expert):
                back = unpack(arena, index, number, part)
                assert np.array_equal(exact_values(back), exact_values(ours(matrix)))
                assert np.array_equal(back.bias, matrix.bias)


@pytest.mark.parametrize("type", GGUF_TYPES)
def test_experts_take_at_most_5_percent_more_than_in_the_file(type):
    layout = _engine.Layout(layers=1, experts=128, hidden=2048, width=768, format=type)
    assert 1 <= layout.bytes / (128 * 3 * 2048 * 768 // GGUF_TYPES[type].weights * GGUF_TYPES[type].bytes) <= 1.05


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_random_matrices_have_the_deviation_that_was_asked_for(encoding):
    pool = RandomMatrices(Encoding(*encoding), 0.01, 64 * 512, 9)
    first, last = (exact_values(pool.matrix(number, 64, 512)) for number in (0, 8))
    assert 0.008 < last.std() < 0.014 and abs(last.mean()) < 0.005
    assert abs(np.corrcoef(first.ravel(), last.ravel())[0, 1]) < 0.1
