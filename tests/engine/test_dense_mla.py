"""The CPU runner's MLA against float64 on the cached values."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from kt_service import _engine
from kt_service.common.records import PAGE_TOKENS
from tests.engine.harness import dense_on, every_isa, with_gaps

SCALE, EPS = 0.3, 0.1
every_cache = pytest.mark.parametrize("is_fp8", [False, True], ids=["bf16", "fp8"])


def rotated(x, cos_sin):
    cos, sin = np.split(cos_sin.astype(float), 2, -1)
    return (np.ascontiguousarray(x, float).view(complex) * (cos + 1j * sin)).view(float)


def attended(q, keys, values):
    """[tokens, heads, dims], whose last token stands at the last position."""
    scores = np.einsum("thd,phd->htp", q, keys) * SCALE
    scores[:, ~np.tri(len(q), len(keys), len(keys) - len(q), bool)] = -np.inf
    weights = np.exp(scores - scores.max(2, keepdims=True))
    return np.einsum("htp,phd->thd", weights / weights.sum(2, keepdims=True), values)


class Cache:
    """Sequences that the engine has written to shuffled pages, which are NaN elsewhere."""

    def __init__(self, dense, lengths, rank, rope, is_fp8):
        self.rng = rng = np.random.default_rng(0)
        self.rank, self.rope, self.is_fp8, self.lengths = rank, rope, is_fp8, lengths
        counts = [-(-length // PAGE_TOKENS) for length in lengths]
        self.table, free = np.full((len(lengths), max(counts) + 1), -1, np.int32), rng.permutation(sum(counts))
        self.bytes = np.full((len(free), PAGE_TOKENS, (1 if is_fp8 else 2) * rank + 2 * rope), 255, np.uint8)
        self.norm = rng.uniform(0.3, 1.3, rank).astype(np.float32)
        self.stored, self.given = (self.bytes if is_fp8 else self.bytes.view(np.int16), self.norm), []
        for number, pages in enumerate(np.split(free, np.cumsum(counts)[:-1])):
            self.table[number, : len(pages)] = pages
            x, cos_sin = with_gaps(rng.normal(size=(lengths[number], rank + rope))), self.angles(lengths[number])
            dense.cache_latents(x, EPS, cos_sin, self.slots(number), *self.stored)
            self.given.append((x, cos_sin))

    def angles(self, tokens):
        angles = self.rng.uniform(0, 7, (tokens, self.rope // 2))
        return np.concatenate((np.cos(angles), np.sin(angles)), 1).astype(np.float32)

    def slots(self, number):
        positions = np.arange(self.lengths[number], dtype=np.int32)
        return self.table[number, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS

    def values(self, number):
        """A sequence's latents and keys."""
        rows = self.bytes.reshape(-1, self.bytes.shape[2])[self.slots(number)]
        latents, keys = (part.copy() for part in np.split(rows, [-2 * self.rope], 1))
        if self.is_fp8:
            latents = np.hstack((latents[:, ::2], latents[:, 1::2])).view(float8_e4m3fn).astype(float) * self.norm
        else:
            latents = latents.view(bfloat16).astype(float)
        return latents, keys.view(bfloat16).astype(float)


@every_isa
@every_cache
def test_caching_and_reading(isa, is_fp8):
    dense, rank = dense_on(isa, 2), 42
    cache = Cache(dense, [37], rank, 6, is_fp8)
    ((x, cos_sin),), (latents, keys) = cache.given, cache.values(0)
    exact = x[:, :rank] / np.sqrt(np.square(x[:, :rank]).mean(1, keepdims=True) + EPS) * cache.norm
    np.testing.assert_allclose(latents, exact, rtol=2**-4 if is_fp8 else 2**-8, atol=2**-9 if is_fp8 else 1e-6)
    np.testing.assert_allclose(keys, rotated(x[:, rank:], cos_sin), rtol=2**-8, atol=1e-6)
    assert (cache.bytes == 255).all(2).sum() == 3 * PAGE_TOKENS - 37
    np.testing.assert_allclose(dense.read_latents(cache.table[0], 15, 21, *cache.stored), latents[15:36], rtol=1e-6)


def absorbed(dense, heads, rank, rope, spans, is_fp8=False):
    """The results, and what they should be. `spans` has each sequence's tokens and length."""
    tokens, lengths = np.array(spans).T
    cache, firsts = Cache(dense, lengths, rank, rope, is_fp8), tokens.cumsum() - tokens
    q, cos_sin = with_gaps(cache.rng.normal(size=(tokens.sum(), heads, 5 + rope))), cache.angles(tokens.sum())
    latents = cache.rng.normal(size=(len(q), heads, rank)).astype(np.float32)
    queries, expected = np.concatenate((latents, rotated(q[..., 5:], cos_sin[:, None])), 2), []
    for number, own in enumerate(np.split(queries, firsts[1:])):
        keys = np.hstack(cache.values(number))[:, None]
        expected.append(attended(own, keys, keys[..., :rank]))
    places = np.stack((firsts, tokens, lengths), 1).astype(np.int32)
    dense.attend_absorbed(q, cos_sin, SCALE, latents, places, cache.table, *cache.stored)
    return latents, np.concatenate(expected)


@every_isa
@pytest.mark.parametrize(
    ("heads", "rank", "rope", "spans", "is_fp8"),
    [
        (20, 202, 12, [(1, 1), (1, 97), (1, 16)], True),
        (3, 42, 2, [(1, 300), (30, 110), (2, 2), (1, 17)], False),  # the first tokens see nothing of the last split
        (67, 18, 8, [(1, 96), (2, 193)], False),
        pytest.param(128, 512, 64, [(1, 700), (3, 20)], True, marks=pytest.mark.long),
        pytest.param(1, 1000, 24, [(1, 13_000)], False, marks=pytest.mark.long),
    ],
)
def test_the_absorbed_form(isa, heads, rank, rope, spans, is_fp8):
    np.testing.assert_allclose(*absorbed(dense_on(isa, 2), heads, rank, rope, spans, is_fp8), rtol=0, atol=1e-4)


def expanded(dense, heads, nope, value, tokens, length, block, is_fp8=False):
    cache = Cache(dense, [length], 10, 6, is_fp8)
    q, cos_sin = with_gaps(cache.rng.normal(size=(tokens, heads, nope + 6))), cache.angles(tokens)
    made = with_gaps(cache.rng.normal(size=(length, heads, nope + value)))
    shares = np.full((heads, tokens, _engine.share_width(value)), np.nan, np.float32)
    out, pages = np.full((tokens, heads, value), np.nan, np.float32), cache.table[0]
    for first in range(0, length, block):
        keys = made[first : first + block]
        dense.attend_expanded(q, cos_sin, SCALE, keys, first, length, pages, *cache.stored, shares, out)
    queries = np.concatenate((q[..., :nope], rotated(q[..., nope:], cos_sin[:, None])), 2)
    keys = np.concatenate((made[..., :nope], cache.values(0)[1][:, None].repeat(heads, 1)), 2)
    return out, attended(queries, keys, made[..., nope:].astype(float))


@every_isa
@pytest.mark.parametrize(
    ("heads", "nope", "value", "tokens", "length", "block", "is_fp8"),
    [
        (3, 21, 70, 75, 75, 75, False),
        (2, 8, 5, 90, 211, 100, True),
        (1, 24, 16, 2, 40, 1, False),
        pytest.param(8, 192, 256, 400, 500, 300, False, marks=pytest.mark.long),
    ],
)
def test_the_expanded_form(isa, heads, nope, value, tokens, length, block, is_fp8):
    results = expanded(dense_on(isa, 2), heads, nope, value, tokens, length, block, is_fp8)
    np.testing.assert_allclose(*results, rtol=0, atol=1e-4)


def test_the_bits_do_not_depend_on_the_threads():
    """One thread takes larger blocks of the expanded form's queries."""
    one, many = (
        [absorbed(dense, 4, 32, 8, [(1, 400), (5, 100)])[0], expanded(dense, 4, 8, 8, 200, 230, 120)[0]]
        for dense in (dense_on("auto", 1), dense_on("auto", 9))
    )
    np.testing.assert_equal(one, many)


def test_what_would_leave_an_array_is_refused():
    dense = dense_on("auto", 1)
    cache = Cache(dense, [20], 8, 4, False)
    (entries, norm), pages, spans = cache.stored, cache.table[0], np.int32([[0, 2, 20]])

    def zeros(*shape):
        return np.zeros(shape, np.float32)

    step = {"q": zeros(2, 3, 9), "cos_sin": zeros(2, 4), "scale": SCALE}
    stored = {"entries": entries, "norm": norm}
    calls = {
        "cache_latents": {"x": zeros(2, 12), "eps": EPS, "cos_sin": zeros(2, 4), "slots": np.int32([0, 1])} | stored,
        "read_latents": {"pages": pages, "first": 0, "count": 20} | stored,
        "attend_absorbed": step | {"latents": zeros(2, 3, 8), "spans": spans, "table": cache.table} | stored,
        "attend_expanded": step | {"made": zeros(20, 3, 11), "first": 0, "length": 20, "pages": pages} | stored,
    }
    calls["attend_expanded"] |= {"shares": zeros(3, 2, _engine.share_width(6)), "out": zeros(2, 3, 6)}
    for name, arguments in calls.items():
        getattr(dense, name)(*arguments.values())
    for name, changes, message in [
        ("cache_latents", {"slots": np.int32([0, 32])}, "a slot is outside"),
        ("cache_latents", {"x": zeros(2, 11)}, "x must have shape"),
        ("cache_latents", {"norm": zeros(14)}, "a latent as long as norm"),
        ("cache_latents", {"norm": zeros(1022), "entries": np.zeros((1, 16, 1026), np.int16)}, "at most 1024"),
        ("read_latents", {"count": 33}, "a page is outside"),
        ("read_latents", {"first": 2**31 - 1}, "outside its row"),
        ("read_latents", {"first": -1}, "must not be negative"),
        ("attend_absorbed", {"table": cache.table + 1}, "a page is outside"),
        ("attend_absorbed", {"spans": np.int32([[0, 2, 49]])}, "outside its row"),
        ("attend_absorbed", {"spans": np.int32([[0, 3, 20]])}, "outside the batch"),
        ("attend_absorbed", {"latents": zeros(2, 2, 8)}, "latents must have shape"),
        ("attend_absorbed", {"q": zeros(2, 3, 3)}, "end with the rotated dims"),
        ("attend_absorbed", {"cos_sin": zeros(1, 4)}, "cos_sin must have shape"),
        ("attend_expanded", {"first": 1}, "outside the sequence"),
        ("attend_expanded", {"length": 33}, "a page is outside"),
        ("attend_expanded", {"made": zeros(20, 3, 10)}, "made must have shape"),
        ("attend_expanded", {"shares": zeros(3, 2, 8)}, "shares must have shape"),
        ("attend_expanded", {"out": zeros(2, 3, 1016)}, "at most 1024"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(dense, name)(*(calls[name] | changes).values())
