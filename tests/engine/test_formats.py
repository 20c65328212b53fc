"""Reads single weights back through the engine, to check every code and scale exactly."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from kt_service import _engine
from tests.engine.harness import CPUS, Harness, arena_of, empty_arena, every_isa
from tests.support.reference import ENCODINGS, FINITE_E4M3, UINT4, Encoding, Matrix, random_expert

ROWS, DEPTH = 256, 32
both_units = pytest.mark.parametrize("rows_per_call", [1, DEPTH])  # vectors; tiles or decoded blocks


def picker(encoding):
    """A [DEPTH, ROWS] matrix that passes on the first DEPTH inputs, times 32."""
    eye = np.eye(DEPTH, ROWS)

    def nibbles(one, zero=0):
        codes = np.where(eye, one, zero).astype(np.uint8)
        return codes[:, ::2] | codes[:, 1::2] << 4

    factors = np.full(DEPTH, 32, np.float32)
    parts = {
        "bf16": ((32 * eye).astype(bfloat16),),
        "fp8": (eye.astype(float8_e4m3fn), None, factors),
        "fp8_block": (eye.astype(float8_e4m3fn), np.full((DEPTH // 16, ROWS // 128), 32, np.float32)),
        "int8": (eye.astype(np.int8), None, factors),
        "mxfp4": (nibbles(2), np.full((DEPTH, ROWS // 32), 132, np.uint8)),
        "nvfp4": (nibbles(2), np.ones((DEPTH, ROWS // 16), float8_e4m3fn), factors),
        "int4": (nibbles(9, 8), np.full((DEPTH, ROWS // 32), 32, bfloat16)),
    }
    return Matrix(encoding, *parts[encoding.format])


def read_back(down, isa, rows_per_call, picks=None):
    """Input k gives gate = up = 32 in column k alone. SiLU(32) is 32 in FP32, so the output is 1024 * down[:, k]."""
    gate = picker(picks or down.encoding)
    harness = Harness(arena_of([[gate, gate, down]]), isa)
    x = np.eye(DEPTH, ROWS).astype(bfloat16) * bfloat16(2**-5)
    ids, weights = np.zeros((rows_per_call, 1), np.int32), np.ones((rows_per_call, 1), np.float32)
    columns = [harness.run(rows * bfloat16(32), ids, weights) for rows in np.split(x, DEPTH // rows_per_call)]
    return np.vstack(columns).T.astype(np.float64) / 1024


def in_every_position(codes):
    return codes[(np.arange(ROWS)[:, None] + np.arange(DEPTH)) % len(codes)]


def every_code(encoding):
    ones = np.ones(ROWS, np.float32)
    fp8 = in_every_position(FINITE_E4M3).view(float8_e4m3fn)
    codes = np.tile(in_every_position(np.arange(16, dtype=np.uint8))[:1], (ROWS, 1))
    for shift in range(16):  # each row holds every nibble, and so meets its scale; the shifts move them through a word
        nibbles = (codes + shift) % 16
        packed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        if encoding.format == "mxfp4":  # above 242, the probe's 1024 would overflow
            yield Matrix(encoding, packed, np.arange(ROWS).clip(2, 242).astype(np.uint8)[:, None])
        elif encoding.format == "nvfp4":
            yield Matrix(
                encoding,
                packed,
                (np.arange(2 * ROWS) % 127).astype(np.uint8).reshape(ROWS, 2).view(float8_e4m3fn),
                ones,
            )
        elif encoding.format == "int4":
            yield Matrix(encoding, packed, np.linspace(-1, 15, ROWS).astype(bfloat16)[:, None])
    if encoding.format == "bf16":
        exponents = np.arange(ROWS * DEPTH, dtype=np.uint16).reshape(ROWS, DEPTH) * 7 % (240 << 7) + (1 << 7)
        yield Matrix(encoding, (exponents | np.uint16(0x8000) * (exponents % 3 == 0)).view(bfloat16))
    elif encoding.format == "fp8":
        yield Matrix(encoding, fp8, None, ones)
    elif encoding.format == "fp8_block":
        yield Matrix(encoding, fp8, (np.exp2(np.arange(-8, 8)) * 1021).astype(np.float32)[:, None])
    elif encoding.format == "int8":
        yield Matrix(encoding, in_every_position(np.arange(256, dtype=np.uint8)).view(np.int8), None, ones)


@every_isa
@both_units
@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_every_code_and_scale_is_exact(isa, encoding, rows_per_call):
    for down in every_code(encoding):
        np.testing.assert_array_equal(read_back(down, isa, rows_per_call), down.values())


@every_isa
@both_units
def test_every_uint4_code_is_exact_with_every_zero(isa, rows_per_call):
    nibbles, zeros = in_every_position(np.arange(16, dtype=np.uint8)), np.arange(ROWS, dtype=np.uint8)[:, None] % 17
    scales = np.linspace(-1, 15, ROWS).astype(bfloat16)[:, None]
    down = Matrix(UINT4[1], nibbles[:, ::2] | nibbles[:, 1::2] << 4, np.hstack((scales.view(np.uint8), zeros)))
    expected = (nibbles.astype(np.float64) - zeros) * scales.astype(np.float64)
    np.testing.assert_array_equal(read_back(down, isa, rows_per_call, Encoding("int4")), expected)


@every_isa
@both_units
def test_the_smallest_mxfp4_scales_give_next_to_nothing(isa, rows_per_call):
    codes = in_every_position(np.arange(256, dtype=np.uint8))[:, : DEPTH // 2].copy()
    down = Matrix(Encoding("mxfp4"), codes, (np.arange(ROWS, dtype=np.uint8) % 2)[:, None])
    assert np.abs(read_back(down, isa, rows_per_call)).max() <= 6 * 2.0**-125


@every_isa
@pytest.mark.parametrize("format", ["int8", "mxfp4", "int4"])
@pytest.mark.parametrize("value", [-255 / 128, -127 / 64])
def test_integer_sums_cannot_overflow(isa, format, value):
    """The largest weights meet activations that fill the 14 bits, or whose low bytes are all -128."""
    encoding = Encoding(format)
    gate, up, down = random_expert(np.random.default_rng(0), encoding, 256, 128)
    for matrix in (gate, up, down):
        matrix.codes[:] = {"int8": -128, "mxfp4": 0xFF, "int4": 0}[format]
    x = np.full((1, 256), value, bfloat16)
    out = Harness(arena_of([[gate, up, down]]), isa).run(x, np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))
    wide = x.astype(np.float64)
    np.testing.assert_allclose(out, down.apply(gate.apply(wide) * up.apply(wide)), rtol=2e-3)


@every_isa
@pytest.mark.parametrize(("code", "zero"), [(15, 0), (0, 16)])
@pytest.mark.parametrize("value", [-255 / 128, -127 / 64])
def test_uint4_sums_cannot_overflow(isa, code, zero, value):
    records = np.tile(np.uint8([0x80, 0x3F, zero]), (16, 8))  # the scale is 1
    matrix = _engine.DenseMatrix(Matrix(UINT4[1], np.full((16, 128), code * 17, np.uint8), records))
    for rows in (1, 2, 6):
        out = _engine.Dense(isa, CPUS[:1]).linear(np.full((rows, 256), value, bfloat16).view(np.int16), [matrix])
        np.testing.assert_array_equal(out, 256 * (code - zero) * value)


@pytest.mark.parametrize(
    ("format", "part", "byte"),
    [("fp8", "codes", 0x7F), ("fp8_block", "codes", 0xFF), ("mxfp4", "scales", 253), ("nvfp4", "scales", 0x7F)],
)
def test_values_that_are_not_finite_are_refused(format, part, byte):
    expert = random_expert(np.random.default_rng(0), Encoding(format), 64, 32)
    getattr(expert[2], part).view(np.uint8)[-1, -1] = byte
    with pytest.raises(ValueError, match="NaN"):
        arena_of([expert])


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_bf16_weights_that_are_not_finite_are_refused(value):
    expert = random_expert(np.random.default_rng(0), Encoding("bf16"), 64, 32)
    expert[1].codes[-1, -1] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        arena_of([expert])


def test_the_packed_layout_is_as_documented():
    gate, up, down = expert = random_expert(np.random.default_rng(0), Encoding("bf16"), 64, 160)
    stored = np.frombuffer(arena_of([expert]), np.uint32)

    def panels(codes):
        return np.ascontiguousarray(codes).view(np.uint32).reshape(len(codes) // 16, 16, -1).transpose(0, 2, 1)

    for columns in (slice(0, 128), slice(128, 160)):
        gate_up = np.stack((panels(gate.codes[columns]), panels(up.codes[columns])), 1)
        record = np.concatenate((gate_up.ravel(), panels(down.codes[:, columns]).ravel()))
        np.testing.assert_array_equal(stored[: len(record)], record)
        stored = stored[-(-len(record) // 1024) * 1024 :]


@pytest.mark.parametrize(("hidden", "width"), [(1024, 512), (2048, 768), (2880, 2880), (2560, 1728), (7168, 2048)])
@pytest.mark.parametrize(
    ("format", "bits"),
    [("bf16", 16), ("fp8", 8), ("fp8_block", 8), ("int8", 8), ("mxfp4", 4.25), ("nvfp4", 4.5), ("int4", 4.5)],
)
def test_the_arena_is_within_two_percent_of_the_weights(format, bits, hidden, width):
    arena = empty_arena(_engine.Layout(layers=2, experts=32, hidden=hidden, width=width, format=format))
    assert 1 <= arena.size / (2 * 32 * 3 * hidden * width * bits / 8) <= 1.02
