import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.formats import BF16, Matrix, quantize
from kt_service.checkpoint.random_weights import RandomExperts, weight_deviation
from kt_service.common.errors import StartError
from tests.checkpoint.serving import batch, exact_output, load_arena
from tests.checkpoint.test_layouts import values_of
from tests.engine.harness import Harness
from tests.support.checkpoints import read_weights, write_random_checkpoint
from tests.support.reference import ENCODINGS
from tests.support.releases import write_gpt_oss_release, write_release

QUANTISED = ["fp8", "int8", "mxfp4", "int4"]


def weights_with_hard_rows():
    weights = np.random.default_rng(0).standard_t(4, (64, 288))
    weights[0], weights[1, 32:] = 0, 0
    weights[2:6] *= np.array([1e-20, 1e-6, 1e6, 1e30])[:, None]
    weights[6, ::97] *= 50
    return weights.astype(bfloat16)


@pytest.mark.parametrize(
    ("format", "largest", "nearest"),
    [
        ("fp8", 448, lambda x: x.astype(float8_e4m3fn)),
        ("int8", 127, np.rint),
        ("mxfp4", 6, lambda x: x.astype(float4_e2m1fn)),
    ],
)
def test_every_bf16_value_goes_to_the_nearest_code(format, largest, nearest):
    values = np.arange(0x7F80, dtype=np.uint16).view(bfloat16)
    values = values[values <= largest]
    weights = np.full((len(values), 32), largest, bfloat16)
    weights[:, 5], weights[:, 22] = values, -values
    matrix, _ = quantize(Matrix(BF16, weights), format)
    factors = np.ones((1, 1), np.float32) if matrix.factors is None else matrix.factors[:, None]
    assert (factors == 1).mean() > 0.5  # ties occur in the rows where the search keeps this
    expected = nearest(weights.astype(np.float32) * (1 / factors)).astype(np.float64) * factors
    np.testing.assert_array_equal(values_of(matrix), expected)


@pytest.mark.parametrize(("format", "bound"), [("fp8", 0.04), ("int8", 0.04), ("mxfp4", 0.2)])
def test_rows_of_any_size_keep_their_precision_and_the_loss_is_true(format, bound):
    weights = weights_with_hard_rows()
    matrix, _ = quantize(Matrix(BF16, weights), format)
    exact = weights.astype(np.float64)
    errors = values_of(matrix) - exact
    assert (np.linalg.norm(errors, axis=1) <= bound * np.linalg.norm(exact, axis=1)).all()
    _, loss = quantize(Matrix(BF16, weights[6:]), format)
    assert loss.relative == pytest.approx(np.linalg.norm(errors[6:]) / np.linalg.norm(exact[6:]), rel=1e-4)


@pytest.mark.parametrize(
    ("format", "group", "dtype", "scale_for"),
    [
        ("fp8", 288, float8_e4m3fn, lambda largest: largest / 448),
        ("mxfp4", 32, float4_e2m1fn, lambda largest: np.exp2(np.floor(np.log2(largest)) - 2)),
    ],
)
def test_the_search_beats_the_standard_scale_and_never_loses_to_it(format, group, dtype, scale_for):
    weights = weights_with_hard_rows()[6:]
    groups = weights.astype(np.float64).reshape(-1, group)
    scales = scale_for(np.abs(groups).max(1, keepdims=True))
    standard = (groups / scales).astype(dtype).astype(np.float64) * scales  # E2M1 saturates
    ours = values_of(quantize(Matrix(BF16, weights), format)[0]).reshape(-1, group)
    our_errors, standard_errors = (np.square(values - groups).sum(1) for values in (ours, standard))
    assert (our_errors <= standard_errors * (1 + 1e-5)).all()
    assert (our_errors < 0.9 * standard_errors).mean() > 0.03


@pytest.mark.parametrize(("depth", "format"), [(384, "q4_k"), (288, "q4_1")])
def test_int4_beats_rounding_between_each_groups_ends_and_its_loss_is_true(depth, format):
    weights = np.random.default_rng(0).standard_t(4, (33, depth)) * np.geomspace(1e-3, 1e3, 33)[:, None]
    weights[0], weights[1, 32:], weights[2], weights[3] = 0, 0, abs(weights[2]), -abs(weights[3])
    exact = weights.astype(bfloat16).astype(np.float64)
    matrix, loss = quantize(Matrix(BF16, weights.astype(bfloat16)), "int4")
    errors = np.linalg.norm(values_of(matrix) - exact, axis=1)
    assert matrix.encoding.format == format and errors[0] == 0
    assert loss.relative == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(exact), rel=1e-4)
    groups = exact[1:].reshape(32, -1, 32)
    low, step = groups.min(2, keepdims=True), np.ptp(groups, axis=2, keepdims=True) / 15 + 1e-30
    plain = np.linalg.norm(low + step * np.rint((groups - low) / step) - groups, axis=(1, 2))
    assert (errors[1:] < 1.1 * plain).all() and np.median(errors[1:] / plain) < 0.94


@pytest.mark.parametrize("format", QUANTISED)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_refused(format, value):
    weights = weights_with_hard_rows()[6:]
    weights[-1, -1] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        quantize(Matrix(BF16, weights), format)


def output_error(folder, exact, hidden, format, **activation):
    expected = exact_output(exact, 1, *batch(hidden), **activation)
    out = Harness(load_arena(folder, expert_format=format), "auto", **activation).run(*batch(hidden), layer=1)
    return np.linalg.norm(out - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("format", "least", "most"),
    [("int8", 0.006, 0.02), ("fp8", 0.03, 0.06), ("mxfp4", 0.1, 0.25), ("int4", 0.08, 0.15)],
)
def test_experts_are_quantised_while_loading(original, format, least, most):
    assert least < output_error(original, read_weights(original), 192, format) < most


@pytest.mark.parametrize(("format", "most"), [("bf16", 0.004), ("int8", 0.02)])
def test_a_quantised_release_changes_format_when_asked_and_keeps_its_biases(tmp_path, format, most):
    exact = write_gpt_oss_release(write_random_checkpoint(tmp_path / "original", "gpt_oss"), tmp_path / "release")
    assert output_error(tmp_path / "release", exact, 96, format, activation="gpt_oss", limit=1.5) < most


def test_asking_for_the_format_of_a_release_changes_no_bit(original, tmp_path):
    write_release(original, tmp_path / "release", "block fp8")
    assert bytes(load_arena(tmp_path / "release", expert_format="fp8")) == bytes(load_arena(tmp_path / "release"))


def test_a_format_without_a_quantiser_is_refused(original):
    with pytest.raises(StartError, match="cannot be quantised to nvfp4; choose one of bf16, fp8, int8, mxfp4"):
        load_arena(original, expert_format="nvfp4")


@pytest.mark.parametrize("format", [encoding.format for encoding in ENCODINGS])
def test_dummy_experts_are_made_in_their_format_seeded_and_distinct(original, format, monkeypatch):
    config = read_config(original)
    experts = RandomExperts(config, format)
    matrices = [matrix for layer in range(3) for expert in range(7) for matrix in experts.read(layer, expert)]
    assert len({matrix.codes.tobytes() for matrix in matrices}) == len(matrices)
    assert values_of(matrices[-1]).std() == pytest.approx(weight_deviation(config), rel=0.45)
    monkeypatch.delattr("kt_service.checkpoint.packer.quantize")
    first, second = (load_arena(original, load_format="dummy", expert_format=format) for _ in range(2))
    assert bytes(first) == bytes(second)
    assert np.linalg.norm(Harness(first, "auto").run(*batch(192))[:-1], axis=1).min() > 0
