"""Whole models whose memory changes hands while they serve."""

from contextlib import ExitStack, closing
from functools import partial

import pytest

from kt_service.common.errors import SidecarLostError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import Settings
from kt_service.runner.core.engine_core import start_core
from kt_service.runner.scheduler import pace
from kt_service.runner.scheduler.groups import FULL
from kt_service.runner.worker.runner import Runner
from kt_service.sidecar.process import start_sidecar
from tests.runner.core.pooled import OPTIONS, answer_shortly, pooled_loop, pooled_plans, squeeze
from tests.runner.distributed.models import write_qwen3
from tests.runner.lora.mixed import taking
from tests.runner.models import deepseek_v4, test_qwen3_5_moe
from tests.runner.weight_updates.training import from_disk, trained
from tests.support.adapters import random_lora
from tests.support.checkpoints import write_checkpoint, write_random_checkpoint
from tests.support.loops import complete, load, running_loop, unload
from tests.support.parity import RANDOM_BOUND, make_reference, our_logprobs, random_texts
from tests.support.simulated_gpu import gpu_loop, simulated_gpu

SLOTS = 16  # of 21 experts
TEXTS = random_texts((30, 45, 100))


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture(scope="module", params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


@pytest.fixture(scope="module")
def folder(gpu, tmp_path_factory):
    """A real GPU maps 2 MiB at a time, so its experts are wider."""
    sizes = {"moe_intermediate_size": 1024} if gpu == "cuda" else {}
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", **sizes)


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, TEXTS)


def request(id, prompt, max_tokens):
    """So hot that rounding cannot pick another token. The logprobs show what the model saw."""
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=1000, seed=1, logprobs=True)
    return Request(id, prompt, params)


def assert_alike(outputs, expected):
    """A page or an expert that is lost moves a logprob by several units."""
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.token_ids == theirs.token_ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=0.2)


def slots_in_a_short_answer(core):
    answer_shortly(core)
    return core.sizes[-1]


def test_a_prompt_borrows_from_the_experts_and_its_answer_has_them_back(gpu, folder, reference):
    with pooled_loop(gpu, folder, SLOTS) as core:
        assert any("which give way to requests" in path for path in core.info.paths)
        assert reference.ratio(core, "prefill batched") <= RANDOM_BOUND
        assert core.runner.executors.streamed_experts and core.sizes[-1] <= core.sizes[0] - 2
        assert slots_in_a_short_answer(core) == core.sizes[0] >= SLOTS
        assert reference.ratio(core, "mixed batched") <= RANDOM_BOUND


def test_preemption_beside_a_long_prefill(gpu, folder, monkeypatch):
    monkeypatch.setattr(pace, "LONGEST_GAP_SECONDS", 0)
    monkeypatch.setattr(pace, "PREFILL_SHARE", 0)
    requests = [request(str(n), text, 70 - 20 * n) for n, text in enumerate(TEXTS)]
    with gpu_loop(gpu, folder, skip_server_warmup=True, disable_cuda_graph=True) as plain:
        expected = complete(plain, *requests)
    with pooled_loop(gpu, folder, SLOTS, max_total_tokens=256) as core:
        assert_alike(complete(core, *requests), expected)
        assert core.stats().preemptions and len(core.sizes) > 4


def test_experts_may_go_between_the_layers_of_a_long_prefill(gpu, folder):
    """The prompt is so long that each layer's absent experts are fetched ahead."""
    scoring = Request("long", random_texts([200])[0], SamplingParams(max_tokens=0, prompt_logprobs_from=1))
    with pooled_loop(gpu, folder, SLOTS + 4) as core:
        [expected] = complete(core, scoring)
        slots_in_a_short_answer(core)
        core.add(scoring)
        assert core.step() == core.step() == []
        before = core.sizes[-1]
        squeeze(core, 1)
        assert core.sizes[-1] < before - 4
        [output] = core.step() + core.step()
    assert output.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=0.08)


def test_an_adapter_takes_memory_only_while_requests_use_it(gpu, folder, tmp_path):
    loras = {name: random_lora(folder, rank, seed=rank) for name, rank in (("low", 3), ("high", 20))}
    with pooled_loop(gpu, folder, SLOTS) as core:
        for name, lora in loras.items():
            load(core, name, lora.save(tmp_path / name))
        assert slots_in_a_short_answer(core) == core.sizes[0]
        for name, lora in loras.items():
            merged = make_reference(lora.save_merged(tmp_path / f"{name}-merged"), TEXTS[1:])
            with taking(core, [name, name]):
                assert merged.ratio(core, "mixed batched") <= RANDOM_BOUND
        with taking(core, list(loras)):
            complete(core, request("0", [7], 8), request("1", [7], 8))
        assert core.sizes[-1] < core.sizes[0] or gpu == "cuda"  # there, both fit in the first piece
        assert slots_in_a_short_answer(core) == core.sizes[0]
        assert merged.ratio(core, "prefill batched", "high") <= RANDOM_BOUND
        unload(core, "high")


def test_experts_that_come_back_after_a_weight_update_are_the_new_ones(gpu, folder, tmp_path):
    new = trained(folder, tmp_path / "new")
    with pooled_loop(gpu, folder, SLOTS) as core:
        our_logprobs(core, TEXTS, "prefill batched")
        assert slots_in_a_short_answer(core) == core.sizes[0]  # whose new slots may still be filling
        from_disk(core, new)
        assert make_reference(new, TEXTS).ratio(core, "mixed batched") <= RANDOM_BOUND
        assert make_reference(new, TEXTS[:1]).ratio(core, "decode alone") <= RANDOM_BOUND


def test_memory_changes_hands_across_a_killed_sidecar(gpu, folder, reference):
    options = OPTIONS | {"gpu_kernels": "triton", "max_running_requests": 4, "disable_radix_cache": True}
    settings = Settings(model=str(folder), device="cuda" if gpu == "cuda" else "cpu", **options)
    with ExitStack() as stack:
        stack.enter_context(pooled_plans(gpu))
        if gpu != "cuda":
            stack.enter_context(simulated_gpu())
        sidecar = stack.enter_context(start_sidecar(settings, folder))
        core = stack.enter_context(closing(start_core(settings, folder, sidecar.address)))
        answer_shortly(core)
        squeeze(core, SLOTS // 2)
        core.add(request("lost", TEXTS[2], 50))
        while not core.step():
            pass
        assert core.sizes[-1] < core.sizes[0] and sidecar.restart()
        with pytest.raises(SidecarLostError):
            for _ in range(10):
                core.step()
        core.reattach(sidecar.address)
        assert slots_in_a_short_answer(core) == core.sizes[0]
        assert reference.ratio(core, "mixed batched") <= RANDOM_BOUND


def write_hybrid(root):
    return write_checkpoint(root, test_qwen3_5_moe.published_config(), test_qwen3_5_moe.random_weights())


@pytest.mark.parametrize(
    "write", [write_hybrid, pytest.param(lambda root: deepseek_v4.write_release(root)[0], marks=pytest.mark.long)]
)
def test_prefixes_and_snapshots_outrank_experts_and_survive_being_moved(tmp_path, write):
    folder, prompts = write(tmp_path), random_texts((90, 91, 92))
    turns = [request(str(n), prompt, 6 + 14 * n) for n, prompt in enumerate(prompts)]
    with running_loop(folder) as plain:
        expected = complete(plain, *turns)
    options = {"disable_radix_cache": False, "max_total_tokens": 1024, "disable_cuda_graph": True}
    with pooled_loop("simulated", folder, 20, **options) as core:
        assert_alike(complete(core, *turns), expected)
        assert slots_in_a_short_answer(core) < core.sizes[0]
        assert_alike(again := complete(core, *turns), expected)
        assert all(output.cached_tokens == 80 for output in again) and core.flush_cache()
        assert slots_in_a_short_answer(core) == core.sizes[0]


@pytest.mark.parametrize("gpu", ["simulated"], indirect=True)
def test_a_lone_high_page_does_not_keep_the_memory_below_it(gpu, folder):
    requests = [request("long", random_texts([400])[0], 2), request("lone", [7, 8], 14)]
    with pooled_loop(gpu, folder, SLOTS) as core:
        [expected], extents = complete(core, requests[1]), partial(getattr, core.scheduler.allocator, "extents")
        for one in requests:
            core.add(one)
        logprobs, largest = [], 0
        while len(logprobs) < 13:
            logprobs += [logprob for output in core.step() if output.id == "lone" for logprob in output.logprobs]
            largest = max(largest, extents()[FULL])
        assert (largest, extents()[FULL], core.sizes[-1]) == (28, 2, core.sizes[0])
    assert logprobs == pytest.approx(expected.logprobs[:13], abs=0.08)


@pytest.mark.long
def test_two_ranks_divide_their_memory_alike(tmp_path):
    folder = write_qwen3(tmp_path)
    with pooled_loop("simulated", folder, 8, ranks=2) as core:
        assert make_reference(folder, TEXTS).ratio(core, "mixed batched") <= RANDOM_BOUND
        assert min(core.sizes) < slots_in_a_short_answer(core) == core.sizes[0]


@pytest.mark.timeout(100)
def test_ranks_start_together_though_one_has_less_room_by_the_recording(tmp_path, monkeypatch):
    def record_with_less_room(runner, sizes, record=Runner.record_graphs):
        with monkeypatch.context() as briefly:
            briefly.setattr(runner.pool._memory, "_size", 0)
            briefly.setattr(runner.pool, "_looked_at", float("-inf"))
            briefly.setattr(runner.pool, "_order", lambda *_: pytest.fail("one rank divided the pool alone"))
            return record(runner, sizes)

    monkeypatch.setattr(Runner, "record_graphs", record_with_less_room)
    with pooled_loop("simulated", write_qwen3(tmp_path / "model"), SLOTS // 4, ranks=2, cuda_graph_bs=[1]) as core:
        assert core.runner.graphs.replays
