"""The CPU runner's GatedDeltaNet against its definition in float64, one token at a time."""

from dataclasses import dataclass

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.engine.harness import dense_on, every_isa, sigmoid, with_gaps

PAGES, EPS = 5, 1e-6
# Each step gives the tokens of the sequences that own these pages. The first fills more than a wave.
STEPS = [{4: 3, 1: 259, 2: 1}, {4: 1, 1: 1, 2: 1, 0: 1}, {0: 2, 2: 9, 4: 1, 1: 1}]


@dataclass(frozen=True)
class Net:
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int
    sigmoid_gate: bool = False

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def width(self):
        return self.channels + self.value_heads * (self.value_dim + 2)

    def weights(self):
        rng = np.random.default_rng(0)
        taps, biases, norm = (
            rng.normal(size=s) for s in ((self.taps, self.channels), self.value_heads, self.value_dim)
        )
        rates = np.resize([0.001, 300, 0.02, 0.5], self.value_heads)
        return [array.astype(np.float32) for array in (taps, rates, biases, norm)]

    def poisoned_pages(self):
        shapes = (self.taps, self.channels), (self.value_heads, self.key_dim, self.value_dim)
        return [np.full((PAGES, *shape), np.nan, np.float32) for shape in shapes]


RAGGED = Net(2, 21, 4, 43, 4)


def defined(net, x):
    """The outputs and the last state."""
    (taps, rates, biases, norm), heads = net.weights(), net.value_heads
    qkv, z, a, b = np.split(x.astype(float), [net.channels, net.width - 2 * heads, net.width - heads], 1)
    padded = np.pad(qkv, ((net.taps - 1, 0), (0, 0)))
    sums = sum(tap * padded[i : i + len(x)] for i, tap in enumerate(taps))
    qk, values = np.split(sums * sigmoid(sums), [2 * net.key_heads * net.key_dim], 1)
    qk = qk.reshape(len(x), 2, net.key_heads, -1).repeat(heads // net.key_heads, 2)
    qk /= np.sqrt((qk**2).sum(3, keepdims=True) + 1e-6)
    state, mixed = np.zeros((heads, net.key_dim, net.value_dim)), []
    decays = np.exp(-rates * np.logaddexp(0, a + biases))
    for (q, k), v, decay, strength in zip(qk, values, decays, sigmoid(b), strict=True):
        state *= decay[:, None, None]
        state += np.einsum("h,hk,hv->hkv", strength, k, v.reshape(heads, -1) - np.einsum("hk,hkv->hv", k, state))
        mixed.append(np.einsum("hk,hkv->hv", q, state) / np.sqrt(net.key_dim))
    normed = mixed / np.sqrt(np.square(mixed).mean(2, keepdims=True) + EPS) * norm
    return normed.reshape(z.shape) * sigmoid(z) * (1 if net.sigmoid_gate else z), state


def run_in_steps(dense, net, steps):
    """Each page's inputs, outputs and last state."""
    rng, (recent, states) = np.random.default_rng(1), net.poisoned_pages()
    inputs, outputs = ({page: np.empty((0, 0)) for page in steps[-1]} for _ in range(2))
    for step in steps:
        tokens = np.array(list(step.values()))
        lengths = tokens + [len(inputs[page]) for page in step]
        spans = np.stack((tokens.cumsum() - tokens, tokens, lengths), 1).astype(np.int32)
        x, table = with_gaps(rng.normal(size=(tokens.sum(), net.width))), np.int32([[page, -1] for page in step])
        out = dense.gated_delta_net(x, *net.weights(), EPS, net.sigmoid_gate, spans, table, recent, states, None, 0)
        for page, (first, count, _) in zip(step, spans, strict=True):
            for kept, new in ((inputs, x), (outputs, out.view(bfloat16).astype(float))):
                kept[page] = np.concatenate((kept[page].reshape(-1, new.shape[1]), new[first : first + count]))
    assert np.isnan(recent[3]).all() and np.isnan(states[3]).all()
    return [(inputs[page], outputs[page], states[page]) for page in inputs]


@every_isa
@pytest.mark.parametrize("net", [RAGGED, Net(1, 32, 1, 160, 1, sigmoid_gate=True), Net(3, 3, 3, 5, 6)], ids=str)
def test_mixed_steps_on_poisoned_pages(isa, net):
    for x, out, state in run_in_steps(dense_on(isa, 2), net, STEPS):
        expected, last = defined(net, x)
        np.testing.assert_allclose(out, expected, rtol=2**-8, atol=1e-3)
        assert (np.linalg.norm(state - last, axis=(1, 2)) <= 1e-5 * np.linalg.norm(last, axis=(1, 2))).all()


@every_isa
def test_the_bits_do_not_depend_on_the_threads(isa):
    """Nine threads cut each head along its columns."""
    net, steps = Net(1, 16, 2, 72, 4), [{1: 20}, {1: 1}]
    np.testing.assert_equal(*(run_in_steps(dense_on(isa, threads), net, steps) for threads in (1, 9)))


@every_isa
@pytest.mark.parametrize("net", [RAGGED, Net(1, 16, 2, 160, 4)], ids=str)
def test_accepted_drafts_give_the_bits_of_decodes(isa, net):
    """Nine threads cut each head along its columns. Each step has its drafts, and how many of them are accepted."""
    steps, rng = [(3, 2), (3, 3), (0, 0), (2, 0), (1, 1), (3, 1), (0, 0)], np.random.default_rng(1)
    dense, x = dense_on(isa, 9), rng.normal(size=(len(steps) * 4, net.width)).astype(np.float32)
    plain, states = net.poisoned_pages(), net.poisoned_pages()[1]
    shapes = (net.taps + 3, net.channels), (3, net.value_heads, net.key_dim + net.value_dim + 4)
    recent, updates = (np.full((PAGES, *shape), np.nan, np.float32) for shape in shapes)

    def run(rows, start, *pages):
        places = np.int32([[0, len(rows), start + len(rows)]]), np.int32([[2]])
        return dense.gated_delta_net(rows, *net.weights(), EPS, False, *places, *pages, len(rows) - 1)

    start = 0
    for drafts, accepted in steps:
        end = start + 1 + accepted
        rows = np.concatenate((x[start:end], -x[end : start + 1 + drafts]))
        expected = np.concatenate([run(x[[position]], position, *plain, None) for position in range(start, end)])
        np.testing.assert_array_equal(run(rows, start, recent, states, updates)[: 1 + accepted], expected)
        start = end
    assert np.isfinite(states[2]).all()
    np.testing.assert_array_equal(states, plain[1])


def test_a_state_that_decays_ends_as_zeros_and_not_as_slow_subnormals():
    net, (recent, states) = RAGGED, RAGGED.poisoned_pages()
    recent[:], states[:] = 0, 1e-30
    x, spans, table = np.zeros((1, net.width), np.float32), np.int32([[0, 1, 9]]), np.int32([[0]])
    dense_on("auto", 1).gated_delta_net(x, *net.weights(), EPS, False, spans, table, recent, states, None, 0)
    assert states[0, 0].all() and not states[0, 1].any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # the caller's thread has its subnormals back


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"table": np.int32([[PAGES]])}, "a page is outside the cache"),
        ({"table": np.int32([[-1]])}, "a page is outside the cache"),
        ({"table": np.int32([[]])}, "outside its row"),
        ({"table": np.int32([[0], [1]])}, "page_table must have shape"),
        ({"spans": np.int32([[1, 2, 2]])}, "a span is outside the batch"),
        ({"spans": np.int32([[0, 2, 1]])}, "a span is outside the batch"),
        ({"x": np.zeros((2, RAGGED.width - 1), np.float32)}, "x must have shape"),
        ({"taps": np.zeros((4, RAGGED.channels + 1), np.float32)}, "a channel for each dim"),
        ({"taps": np.zeros((4, RAGGED.channels + 42), np.float32)}, "must divide the value heads"),
        ({"rates": np.zeros(3, np.float32)}, "rates must have shape"),
        ({"recent": np.zeros((PAGES - 1, 4, RAGGED.channels), np.float32)}, "recent must have shape"),
        ({"states": np.zeros((1, 1, 2049, 1), np.float32)}, "1 to 2048 dims"),
        ({"drafts": 1}, "room for the drafts"),
        ({"updates": np.zeros((PAGES, 2, 4, 68), np.float32), "drafts": 2}, "one token and the drafts"),
        ({"updates": np.zeros((PAGES, 2, 4, 68), np.float32), "drafts": 1}, "recent must have shape"),
    ],
)
def test_what_would_leave_an_array_is_refused(changes, message):
    arguments = {"x": np.zeros((2, RAGGED.width), np.float32)}
    arguments |= zip(("taps", "rates", "biases", "norm"), RAGGED.weights(), strict=True)
    arguments |= {"eps": EPS, "sigmoid_gate": False, "spans": np.int32([[0, 2, 2]]), "table": np.int32([[0]])}
    arguments |= zip(("recent", "states"), RAGGED.poisoned_pages(), strict=True)
    arguments |= {"updates": None, "drafts": 0}
    with pytest.raises(ValueError, match=message):
        dense_on("auto", 1).gated_delta_net(*(arguments | changes).values())
