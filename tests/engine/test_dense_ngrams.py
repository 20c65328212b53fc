"""The CPU runner's n-gram embedding against its definition on whole sequences, in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.engine.harness import dense_on, every_isa, sigmoid, with_gaps

STREAMS, HIDDEN, TAPS, DILATION, EPS = 3, 91, 4, 3, 0.1
WIDTH, SPAN = STREAMS * HIDDEN, (TAPS - 1) * DILATION + 1


def unit(x):
    return x / np.sqrt(np.square(x, dtype=float).mean(-1, keepdims=True) + EPS)


def random_layer(tokens):
    """The residual, the queries and the products; then the weights."""
    rng = np.random.default_rng(0)
    residual, queries, projected = (rng.normal(size=(tokens, width)) for width in (WIDTH, WIDTH, WIDTH + HIDDEN))
    weights = [rng.normal(size=shape).astype(np.float32) for shape in [(STREAMS, HIDDEN)] * 2 + [(TAPS, WIDTH)]]
    return (with_gaps(residual), queries.astype(bfloat16), with_gaps(projected)), weights


def defined(residual, queries, projected, key_norm, conv_norm, taps):
    keys, value = np.split(projected.reshape(len(residual), -1, HIDDEN), [STREAMS], 1)
    scores = (unit(keys) * key_norm * queries.astype(float).reshape(keys.shape)).sum(2, keepdims=True) / HIDDEN**0.5
    gated = sigmoid(np.sign(scores) * np.sqrt(np.abs(scores).clip(1e-6))) * value
    padded = np.pad((unit(gated) * conv_norm).reshape(residual.shape), ((SPAN - 1, 0), (0, 0)))
    sums = sum(tap * padded[i * DILATION :][: len(residual)] for i, tap in enumerate(taps))
    return residual + gated.reshape(residual.shape) + sums * sigmoid(sums)


@every_isa
def test_two_sequences_in_steps_on_poisoned_pages(isa):
    (rows, weights), dense = random_layer(300), dense_on(isa, 2)
    rows[1][5] = 0  # scores of exactly 0
    expected = [defined(*(x[own] for x in rows), *weights) for own in (slice(275), slice(275, None))]
    recent, table = np.full((3, SPAN, WIDTH), np.nan, np.float32), np.int32([[2], [0]])
    # Each span has its first row, its tokens and its length. The second step fills more than a wave.
    for spans in ([0, 2, 2], [275, 1, 1]), ([2, 260, 262], [276, 4, 5]), ([262, 13, 275], [280, 20, 25]):
        dense.add_ngrams(*rows, *weights, DILATION, EPS, np.int32(spans), table, recent)
    np.testing.assert_allclose(rows[0], np.concatenate(expected), rtol=1e-4, atol=1e-4)
    assert np.isnan(recent[1]).all() and np.isnan(rows[0].base[:, WIDTH:]).all()


@pytest.mark.parametrize(
    ("tokens", "dilation", "page", "message"),
    [
        (3, DILATION, 0, "a span is outside the batch"),
        (2, DILATION + 1, 0, "a place for each position"),
        (2, 0, 0, "a positive dilation"),
        (2, DILATION, 1, "a page is outside the cache"),
    ],
)
def test_what_would_leave_an_array_is_refused(tokens, dilation, page, message):
    (rows, weights), recent = random_layer(2), np.zeros((1, SPAN, WIDTH), np.float32)
    with pytest.raises(ValueError, match=message):
        places = np.int32([[0, tokens, 9]]), np.int32([[page]])
        dense_on("auto", 1).add_ngrams(*rows, *weights, dilation, EPS, *places, recent)
