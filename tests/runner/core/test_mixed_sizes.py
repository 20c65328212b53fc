"""Whole models whose layers have experts of different sizes, while the cache is divided among those again and again."""

import numpy as np
import pytest

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.offload import popularity, resident
from kt_service.runner.offload.size_classes import expert_bytes_of
from kt_service.runner.offload.switch import Threshold
from tests.runner.core.pooled import answer_shortly, pooled_loop
from tests.runner.distributed.groups import group_loop
from tests.runner.distributed.models import FOUR_HEADS
from tests.runner.lora.mixed import taking
from tests.runner.offload.mixed import assert_holds_its_experts, write_mixed
from tests.support.adapters import random_lora
from tests.support.balance import even_balance
from tests.support.loops import complete, load
from tests.support.parity import RANDOM_BOUND, make_reference, random_texts
from tests.support.simulated_gpu import gpu_loop

LAYERS, EXPERTS, TOP_K = 3, 7, 5
TEXTS = random_texts((30, 45, 100))


@pytest.fixture(scope="module", params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


@pytest.fixture(scope="module")
def model(gpu, tmp_path_factory):
    """A real GPU maps 2 MiB at a time, so its experts are wider."""
    sizes = {"moe_intermediate_size": 2048} if gpu == "cuda" else {}
    release, twin = write_mixed(tmp_path_factory.mktemp("model"), **FOUR_HEADS, **sizes)
    return release, twin, make_reference(twin, TEXTS)


@pytest.fixture
def divisions(tmp_path, monkeypatch):
    """The host swaps at every review, and every other one divides the bank by random scores. This lists those."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(popularity, "MIN_GAIN", -np.inf)
    monkeypatch.setattr(popularity, "KEPT_SHARE", 2)
    monkeypatch.setattr(resident, "LATE_STEPS", 0)
    monkeypatch.setattr(resident, "DIVISION_REVIEWS", 2)
    rng, divisions = np.random.default_rng(0), []

    def at_random(cache, scores):
        divisions.append(tuple(cache.classes.divide(rng.random(scores.shape), cache.capacity)))
        return list(divisions[-1])

    monkeypatch.setattr(resident.ResidentExperts, "_better_division", at_random)
    return divisions


def assert_sound(core):
    core.runner.stream.synchronize()
    assert_holds_its_experts(core.runner.executors.resident, core.experts.arena)


def test_they_are_cached_pulled_and_streamed_in_a_small_pool(gpu, model, divisions):
    release, _, reference = model
    with pooled_loop(gpu, release, 14, max_loras_per_batch=0, cuda_graph_bs=[4]) as core:
        executors = core.runner.executors
        for mode in ("prefill batched", "decode batched", "mixed batched"):
            assert reference.ratio(core, mode) <= RANDOM_BOUND, mode
            assert_sound(core)
        tally = executors.resident.reviewed.tally
        assert len(executors.resident.division) == 3 and (tally[:, [resident.HITS, resident.KEPT]] > 0).all()
        assert executors.streamed_experts and executors.resident.swaps
        assert len(set(divisions)) > 3 and min(core.sizes) < core.sizes[0] - 2


@pytest.mark.parametrize("gpu", ["simulated"], indirect=True)
@pytest.mark.parametrize("each", [0, EXPERTS], ids=["none", "all"])
def test_the_flag_may_ask_for_none_or_all_and_the_metrics_count_their_bytes(gpu, model, divisions, each):
    release, _, reference = model
    options = {"kt_num_gpu_experts": each, "skip_server_warmup": True, "cuda_graph_bs": [1]}
    with gpu_loop(gpu, release, **options) as core:
        before, sizes = core.stats(), sum(expert_bytes_of(core.experts.layout))
        complete(core, Request("a", [7], SamplingParams(max_tokens=1)))
        after = core.stats()
        assert (after.resident_slots, after.resident_bytes) == (each * LAYERS, each * sizes)
        assert after.engine_bytes - before.engine_bytes == (0 if each else TOP_K * sizes)
        assert reference.ratio(core, "prefill batched") <= RANDOM_BOUND


@pytest.mark.long
@pytest.mark.timeout(200)
@pytest.mark.parametrize("gpu", ["simulated"], indirect=True)
def test_two_ranks_share_a_small_pool_with_an_adapter_and_streamed_prompts(gpu, model, divisions, tmp_path):
    release, twin, reference = model
    lora = random_lora(twin, 20)
    merged = make_reference(lora.save_merged(tmp_path / "merged"), TEXTS[1:])
    with pooled_loop(gpu, release, 8, ranks=2) as core:
        load(core, "tuned", lora.save(tmp_path / "adapter"))
        assert reference.ratio(core, "mixed batched") <= RANDOM_BOUND
        with taking(core, ["tuned", "tuned"]):
            for mode in ("prefill batched", "decode batched"):
                assert merged.ratio(core, mode) <= RANDOM_BOUND
                assert_sound(core)
        answer_shortly(core)
        assert core.runner.executors.streamed_experts and len(set(divisions)) > 2
        assert min(core.sizes) < core.sizes[-1] == core.sizes[0]


@pytest.mark.long
@pytest.mark.timeout(200)
def test_two_ranks_measure_the_switch_and_share_prompts_with_the_sidecar(gpu, model, divisions, monkeypatch):
    release, _, reference = model
    options = {"kt_num_gpu_experts": 3, "kt_gpu_prefill_token_threshold": None, "gpu_pull_share": 0.3}
    options |= {"max_loras_per_batch": 0, "skip_server_warmup": gpu == "cuda"}
    with group_loop(gpu, release, 2, chunked_prefill_size=64, **options) as core:
        executors = core.runner.executors
        monkeypatch.setattr(executors, "switch", Threshold(None))
        monkeypatch.setattr(Threshold, "streamed_share", lambda switch, rows: 0.5)
        monkeypatch.setattr(executors, "balance", even_balance(executors.link.layout))
        for mode in ("decode batched", "prefill batched"):
            assert reference.ratio(core, mode) <= RANDOM_BOUND
        executors.refresh_experts()
        assert_sound(core)
        assert executors.streamed_experts and len(set(divisions)) > 1
