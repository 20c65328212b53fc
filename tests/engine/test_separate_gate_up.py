"""Layers whose gate and up have different encodings, which the engine multiplies one after the other."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.engine.harness import SMALL_BLOCKS, Harness, arena_of, every_isa, pack_adapter
from tests.support.reference import (
    BLOCK_BOUND,
    UINT4,
    Encoding,
    RoutedAdapter,
    assert_close,
    random_batch,
    random_expert,
    random_factors,
    run_experts,
)

MIXES = [
    ("nvfp4", "int4", "bf16"),
    ("fp8", "bf16", "int8"),
    ("iq2_xxs", "iq3_s", "q5_0"),
    ("q4_k", "fp8_block", "q8_0"),
]


def experts_of(rng, mix, count, width, biased=False):
    return [random_expert(rng, [Encoding(name) for name in mix], 128, width, biased) for _ in range(count)]


@every_isa
@pytest.mark.parametrize("mix", MIXES, ids="+".join)
@pytest.mark.parametrize(("width", "threads"), [(32, (1,)), (352, (2, 1))])
def test_any_rows_match_float64(isa, mix, width, threads):
    """Neither width fills its last group of 64."""
    rng, rows, activation = np.random.default_rng(0), [1, 3, 7, 40], {"activation": "gpt_oss", "limit": 1.5}
    experts, batch = experts_of(rng, mix, len(rows), width, biased=True), random_batch(rng, rows, 128)
    out = Harness(arena_of(experts), isa, threads, {"min_task_kib": 1}, **activation).run(*batch)
    assert_close(out, run_experts(experts, *batch, **activation), BLOCK_BOUND if "q" in mix[0] else 0.004)


@every_isa
@pytest.mark.parametrize("tuning", [{}, SMALL_BLOCKS])
def test_adapters_in_jobs_and_waves(isa, tuning):
    rng, rows = np.random.default_rng(0), [300, 220, 9, 1]
    experts, batch = experts_of(rng, MIXES[0], len(rows), 160), random_batch(rng, rows, 128)
    arena, factors = arena_of(experts), [random_factors(rng, len(rows), 128, 160, rank) for rank in (16, 40)]
    slots = rng.integers(0, 3, len(batch[0]), np.int32)
    adapters = [pack_adapter(RoutedAdapter(parts), arena.layout) for parts in factors]
    out = Harness(arena, isa, (2, 1), tuning).run(*batch, slots=slots, adapters=adapters)
    assert_close(out, run_experts(experts, *batch, slots, factors))


@every_isa
def test_a_token_is_prepared_anew_for_each_format_and_gets_the_same_bits_on_any_threads(isa):
    rng = np.random.default_rng(0)
    mixes = [Encoding("mxfp4"), UINT4[0], Encoding("int4")], [Encoding("int4")] * 3, [UINT4[1], *UINT4[::2]]
    layers = [[random_expert(rng, mix, 128, 256) for _ in range(3)] for mix in mixes]
    one, three = (Harness(arena_of(*layers), isa, (threads,), {"min_task_kib": 1}) for threads in (1, 3))
    for layer in (0, 1, 2, 0):
        batch = rng.standard_normal((1, 128)).astype(bfloat16), np.int32([[2, 0]]), rng.random((1, 2), np.float32)
        assert_close(out := one.run(*batch, layer=layer), run_experts(layers[layer], *batch))
        np.testing.assert_array_equal(three.run(*batch, layer=layer), out)
