"""Experts of different sizes in one bank: its division, and the bytes that move when that changes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from threading import Barrier

import numpy as np
import pytest
import torch

from kt_service._engine import Layout
from kt_service.bench.simulator import SimulatedCache
from kt_service.checkpoint.formats import Encoding
from kt_service.runner.distributed.group import Group
from kt_service.runner.kernels.expert_cache import CacheTables
from kt_service.runner.offload.resident import ResidentExperts
from kt_service.runner.offload.size_classes import SizeClasses
from kt_service.runner.offload.staging import Staging
from tests.engine.harness import empty_arena
from tests.runner.offload.mixed import assert_holds_its_experts
from tests.support.simulated_gpu import POISON, LateCopier, LateStream, poisoned

SIZES, EXPERTS = (230, 390, 230, 350, 230, 350), 64
CPU = torch.device("cpu")


def test_the_best_experts_get_room_whatever_their_size():
    classes, rng = SizeClasses(SIZES, EXPERTS), np.random.default_rng(0)
    for size in rng.integers(0, EXPERTS * sum(SIZES), 50).tolist():
        scores = rng.random((len(SIZES), EXPERTS)) * rng.random((len(SIZES), 1))
        division = classes.divide(scores, size)
        best = scores >= np.append(np.inf, np.sort(scores, None)[::-1])[sum(division)]
        assert division == [best[layers].sum() for layers in classes.layers]
        runs = zip(classes.runs(division), classes.sizes, strict=True)
        edges = [edge * each for run, each in runs if run for edge in (run.start, run.stop)]
        assert all(low <= high for low, high in pairwise([*edges, size]))
        assert size - best.sum(1) @ SIZES < 3 * max(SIZES)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("each", [0, 1, 5, EXPERTS])
def test_a_number_for_each_layer_gets_just_those_bytes_until_more_is_known(ranks, each):
    classes = SizeClasses(SIZES, EXPERTS, ranks)
    size = classes.bank_bytes(slots := each * len(SIZES) // ranks)
    division = classes.divide(np.zeros((len(SIZES), EXPERTS)), size)
    extra = np.subtract(division, [-(-each * layers // ranks) for layers in (1, 3, 2)])
    assert set(extra) <= {0, 1} and extra.sum() <= 1  # the gap between two runs may hold one
    assert classes.slots_in(size) >= slots and 0 <= size - each * sum(SIZES) / ranks < 4 * max(SIZES)


def test_every_size_has_room_for_its_pulls_though_its_experts_are_the_worst():
    rates = np.outer([1, 0.01, 1, 1], np.ones(EXPERTS))
    cache = SimulatedCache(rates, 4, 12, pull_share=0.5, sizes=(2 << 20, 3 << 20, 2 << 20, 2 << 20))
    assert cache.decode(np.arange(40, 56, dtype=np.int32).reshape(1, 4, 4)).pulled == 4 * 2


def test_memory_follows_the_routing_from_one_size_to_another():
    """One layer keeps to 4 experts and the other to 24, and then they change parts."""
    rng, cache = np.random.default_rng(0), SimulatedCache(np.zeros((2, EXPERTS)), 4, 32, 0.5, sizes=(3 << 20, 2 << 20))
    for favourites in ((4, 24), (24, 4)):
        trace = np.stack([rng.random((700, count)).argsort()[:, :4] for count in favourites], 1).astype(np.int32)
        cache.decode(trace[:600])
        outcome = cache.decode(trace[600:])
        assert outcome.byte_hit_rate > 0.97 and outcome.filled_share > 0.9


@pytest.fixture
def arena():
    encodings = [(Encoding(format),) * 3 for format in ("int4", "bf16", "int8", "int4", "mxfp4")]
    arena = empty_arena(Layout(layers=5, experts=9, hidden=64, width=32, encodings=encodings))
    weights = np.asarray(memoryview(arena))
    weights[:] = np.random.default_rng(0).integers(0, POISON, len(weights))
    return arena


def test_a_staging_buffer_holds_more_of_the_smaller_experts(arena):
    with closing(LateCopier(arena, stream := LateStream(CPU))) as copier:
        staging = Staging(stream, copier, 2)
        assert [staging.room(layer) for layer in range(3)] == [7, 2, 3]
        staging.fetch(np.arange(9))
        assert (staging.experts_moved, staging.bytes_moved) == (9, 9 * copier.expert_bytes[0])


class ThreadGroup(Group):
    def __init__(self, rank, barrier, said):
        super().__init__(rank, barrier.parties)
        self._barrier, self._said = barrier, said

    def agree(self, value):
        if self.leads:
            self._said[:] = [value]
        self._barrier.wait()
        [value] = self._said
        self._barrier.wait()
        return value


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_best_experts_keep_their_bytes_however_the_runs_shift(arena, ranks):
    barrier, said = Barrier(ranks, timeout=10), []

    @torch.inference_mode()
    def run_rank(rank):
        rng, stream, group = np.random.default_rng(0), LateStream(CPU), ThreadGroup(rank, barrier, said)
        with closing(LateCopier(arena, stream)) as copier:
            classes = SizeClasses(copier.expert_bytes, 9, ranks)
            memory = torch.empty(classes.bank_bytes(classes.all_slots), dtype=torch.uint8)
            tables = CacheTables(classes.class_of.tolist(), 9, 2, classes.max_slots(len(memory)), CPU)
            resident = ResidentExperts(stream, copier, classes, tables, memory, 0, group=group)
            for size in rng.integers(0, len(memory) * 1.1, 40).clip(max=len(memory)).tolist():
                resident.reset(rates := rng.random((5, 9)) * rng.random((5, 1)))
                assert_holds_its_experts(resident, arena)
                before, held = resident.division, resident.slot_of.numpy() >= 0
                assert held.sum() == resident.all_slots
                resident.reviewed.rates[:] = rng.random((5, 9)) * rng.random((5, 1))
                resident.resize(size)
                poisoned(memory[size:])
                assert_holds_its_experts(resident, arena)
                kept = resident.slot_of.numpy() >= 0
                for layers, old, new in (
                    zip(classes.layers, before, resident.division, strict=True) if ranks == 1 else ()
                ):
                    best = np.sort(rates[layers][held[layers]])[old - min(old, new) :]
                    assert np.array_equal(np.sort(rates[layers][kept[layers]]), best)

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(run_rank, range(ranks)))
