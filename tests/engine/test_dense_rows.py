"""The CPU runner's operations on single tokens, against float64. Widths are ragged, and NaNs lie between the rows."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kt_service import _engine
from kt_service.checkpoint.formats import BF16, Matrix
from tests.engine.harness import dense_on, every_isa, sigmoid, with_gaps

TOKENS, STREAMS, WIDTH = 130, 3, 43  # two tasks of the streams


def random(*shape):
    return with_gaps(np.random.default_rng(shape).normal(size=shape) * 3)


def unit(x):
    return x / np.sqrt(np.square(x, dtype=float).mean(-1, keepdims=True) + 0.1)


def assert_rounded(bits, exact):
    np.testing.assert_allclose(bits.view(bfloat16).astype(float), exact.reshape(bits.shape), rtol=2**-8, atol=1e-5)


@every_isa
@pytest.mark.parametrize("has_delta", [False, True])
def test_norm_streams(isa, has_delta):
    residual, norm = random(TOKENS, STREAMS * WIDTH + 5), random(STREAMS, WIDTH).copy()
    delta, (streams, tail) = random(TOKENS, WIDTH), np.split(residual.astype(float), [-5], 1)
    streams = streams.reshape(TOKENS, STREAMS, WIDTH) + has_delta * tail[:, :STREAMS, None] * delta[:, None]
    out = dense_on(isa, 2).norm_streams(residual, delta if has_delta else None, norm, 0.1)
    assert_rounded(out, unit(streams) * norm)
    np.testing.assert_allclose(residual, np.hstack((streams.reshape(TOKENS, -1), tail)), rtol=1e-6)
    assert np.isnan(residual.base[:, residual.shape[1] :]).all()


@pytest.mark.parametrize("injected", [0, STREAMS])
def test_activate_gates(injected):
    projected, weights = random(TOKENS, WIDTH + injected), random(TOKENS, 5)
    (low, logits), expected = np.split(projected / STREAMS, [WIDTH], 1), weights.copy()
    expected[:, :injected] = 2 * sigmoid(logits)
    assert_rounded(dense_on("auto", 2).activate_gates(projected, weights, WIDTH, STREAMS), low * sigmoid(low))
    np.testing.assert_allclose(weights, expected, rtol=1e-6)


@every_isa
@pytest.mark.parametrize("streams", [1, STREAMS])
def test_gated_mean(isa, streams):
    gates = random(TOKENS, streams * WIDTH)
    x = gates[::-1].astype(bfloat16, order="C")
    exact = (sigmoid(gates) * x.astype(float)).reshape(TOKENS, streams, WIDTH).mean(1)
    assert_rounded(dense_on(isa, 2).gated_mean(x.view(np.int16), gates, streams), exact)


@every_isa
def test_activate_and_round(isa):
    dense, gate_up, heads = dense_on(isa, 2), random(TOKENS, 2 * WIDTH), random(TOKENS, STREAMS, WIDTH)
    gate, up = np.minimum(gate_up[:, :WIDTH], 2), gate_up[:, WIDTH:].clip(-2, 2)
    assert_rounded(dense.activate(gate_up, "swiglu", 2), gate * sigmoid(gate) * up)
    np.testing.assert_equal(dense.round_to_bf16(heads), heads.astype(bfloat16).view(np.int16).reshape(TOKENS, -1))


@pytest.mark.parametrize("has_gate", [False, True])
def test_add_shared(has_gate):
    shared, gate, routed = random(TOKENS, WIDTH), random(TOKENS, 7)[:, -1:], random(TOKENS, WIDTH + 1)[:, 1:]
    exact = shared * (sigmoid(gate) if has_gate else 1) + routed
    dense_on("auto", 2).add_shared(shared, gate if has_gate else None, routed)
    np.testing.assert_allclose(shared, exact, rtol=0, atol=1e-5)


@every_isa
def test_norms_of_heads_and_branches(isa):
    dense, heads, weights = dense_on(isa, 2), random(TOKENS, STREAMS, WIDTH), random(4, WIDTH).copy()
    exact = unit(heads)
    dense.norm_heads(heads, 0.1)
    np.testing.assert_allclose(heads, exact, rtol=1e-5)

    residual, delta, first, second = random(4, TOKENS, WIDTH)
    exact = residual + unit(delta) * weights[0]
    for out, weight in zip(dense.split_branches(residual, delta, weights, 0.1), weights[1:], strict=True):
        assert_rounded(out, unit(exact) * weight)
    joined = 0.3 * unit(unit(first) * weights[0] + unit(second) * weights[1]) * weights[2]
    dense.join_branches(residual, first, second, weights[:3], 0.3, 0.1)
    np.testing.assert_allclose([residual, first], [0.3 * exact, joined], rtol=0, atol=1e-5)
    assert np.isnan(residual.base[..., WIDTH:]).all()


@pytest.mark.parametrize("heights", [(64, 128), (5, 64, 70)])
def test_products_into_a_given_array(heights):
    x, *parts = (random(rows, 32).astype(bfloat16, order="C") for rows in (3, *heights))
    out = np.full((3, sum(heights)), np.nan, np.float32)
    dense_on("auto", 2).linear(x.view(np.int16), [_engine.DenseMatrix(Matrix(BF16, part)) for part in parts], out)
    np.testing.assert_allclose(out, x.astype(float) @ np.vstack(parts).astype(float).T, rtol=0, atol=1e-3)


def test_what_would_leave_an_array_is_refused():
    dense, rows, bits = dense_on("auto", 1), random(2, 12), np.zeros((2, 32), np.int16)
    matrices = [_engine.DenseMatrix(Matrix(BF16, bits.view(bfloat16)))]
    for call, arguments, message in [
        (dense.linear, (bits, matrices, random(2, 3).copy()), "out must have shape"),
        (dense.add_norm, (rows[:, ::2], None, 1, random(6).copy(), 0.1), "residual must be contiguous"),
        (dense.norm_streams, (rows, None, random(3, 4).copy(), 0.1), "a weight for each"),
        (dense.norm_streams, (rows, random(1, 3), random(3, 3).copy(), 0.1), "delta must have shape"),
        (dense.activate_gates, (rows, random(2, 3), 8, 4), "at most as many columns"),
        (dense.activate_gates, (rows, random(2, 3), 13, 4), "must hold the gates"),
        (dense.gated_mean, (bits, rows, 4), "gates must have shape"),
        (dense.gated_mean, (bits, rows, 0), "must be positive"),
        (dense.activate, (rows[:, 1:], "swiglu", 0), "gate_up must have shape"),
        (dense.add_shared, (rows, None, rows[:1]), "routed must have shape"),
        (dense.split_branches, (rows, rows, random(3, 12).copy(), 0.1), "weights must have shape"),
        (dense.join_branches, (rows, rows, rows[:1], random(3, 12).copy(), 1, 0.1), "second must have shape"),
        (dense.route, (rows, 13, None, True, "softmax", 1, 1, 1, 1), "top_k must be between"),
        (dense.route, (rows, 2, random(11).copy(), True, "softmax", 1, 1, 1, 1), "bias must have shape"),
        (dense.route, (rows, 2, None, True, "sigmoid", 1, 5, 2, 1), "must divide the experts"),
        (dense.route, (rows, 2, None, True, "sigmoid", 1, 4, 2, 4), "at least group_best"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*arguments)


def test_routing_by_groups_gives_valid_ids_for_nans():
    ids, _ = dense_on("auto", 1).route(np.full((2, 12), np.nan, np.float32), 7, None, True, "sigmoid", 1, 4, 2, 2)
    assert all(len(set(row) & set(range(12))) == 7 for row in ids)
