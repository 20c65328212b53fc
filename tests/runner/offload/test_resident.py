"""Results stay right while experts come and go by every way at once: pulls, offers, the host's copies and resizing."""

import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from unittest.mock import patch

import numpy as np
import pytest
import torch

from kt_service.bench.hooks import Replay, reroute
from kt_service.bench.inputs import load_trace, rates_of, save_trace
from kt_service.bench.trials import time_round
from kt_service.checkpoint.families import read_config
from kt_service.common.errors import SidecarLostError
from kt_service.common.records import Request, SamplingParams
from kt_service.runner.kernels.expert_cache import KEPT
from kt_service.runner.offload import popularity
from kt_service.runner.offload.resident import ResidentExperts
from kt_service.sidecar.process import start_sidecar
from tests.runner.offload.mixed import assert_holds_its_experts
from tests.runner.weight_updates.training import from_disk, trained
from tests.support.adapters import random_lora
from tests.support.checkpoints import write_random_checkpoint
from tests.support.loops import complete, load
from tests.support.parity import RANDOM_BOUND, make_reference, our_logprobs, random_texts
from tests.support.simulated_gpu import LateStream, every_gpu, gpu_loop, poisoned

LAYERS, EXPERTS, SLOTS = 3, 7, 12
SIZES = (12, 7, 7, 12, 0, 9, 3, 12)
STEPS_AT_A_SIZE = 7  # which drifts against the reviews


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, random_texts((41, 17, 50, 33)))


@pytest.fixture(autouse=True)
def restless(tmp_path, monkeypatch):
    """The host swaps at every review, whatever that gains."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(popularity, "MIN_GAIN", -np.inf)
    monkeypatch.setattr(popularity, "KEPT_SHARE", 2)
    monkeypatch.setattr("kt_service.runner.offload.resident.LATE_STEPS", 0)
    monkeypatch.setattr(popularity, "SAMPLED_PAIRS", 2)
    monkeypatch.setattr("kt_service.runner.offload.resident.BATCH_BYTES", 1)


def assert_sound(core):
    core.runner.stream.synchronize()
    assert_holds_its_experts(core.runner.executors.resident, core.experts.arena)


@contextmanager
def churning(gpu, folder, **options):
    """A core whose bank changes size every few steps or layers. Bytes without memory must keep their poison."""
    usual = {"kt_num_gpu_experts": SLOTS // LAYERS, "gpu_pull_share": 0.4, "kt_gpu_prefill_token_threshold": 12}
    usual |= {"skip_server_warmup": True, "cuda_graph_bs": [1, 4]}
    with gpu_loop(gpu, folder, **usual | options) as core:
        resident, step = core.runner.executors.resident, core.step
        sizes = cycle(map(resident.classes.bank_bytes, np.repeat(SIZES, STEPS_AT_A_SIZE).tolist()))

        def resize_and_step():
            if not core.weights.is_busy and (size := next(sizes)) != resident.capacity:
                assert (resident.memory[resident.capacity :] == 0xFF).all()
                with torch.inference_mode():
                    resident.resize(size)
                    core.runner.stream.synchronize()
                    poisoned(resident.memory[size:])
                assert_sound(core)
            return step()

        with patch.object(core, "step", resize_and_step):
            yield core
        assert_sound(core)


@every_gpu
def test_with_prompts_decodes_and_preemption(gpu, folder, reference):
    with churning(gpu, folder, max_total_tokens=112, chunked_prefill_size=16) as core:
        for mode in ("decode batched", "prefill alone", "mixed batched"):
            assert reference.ratio(core, mode) <= RANDOM_BOUND, mode
        resident = core.runner.executors.resident
        assert core.stats().preemptions and resident.swaps and resident.reviewed.pulled
        assert core.runner.executors.streamed_experts


@every_gpu
@pytest.mark.long
def test_with_an_adapter_a_weight_update_and_a_killed_sidecar(gpu, folder, reference, tmp_path):
    lora, texts, sidecars = random_lora(folder, 4), reference.texts[:2], []
    adapted = make_reference(lora.save_merged(tmp_path / "merged"), texts)
    updated = make_reference(new := trained(folder, tmp_path / "new"), texts)

    def start(*arguments):
        sidecars.append(start_sidecar(*arguments))
        return sidecars[0]

    with patch("tests.support.loops.start_sidecar", start), churning(gpu, folder) as core:
        load(core, "tuned", lora.save(tmp_path / "adapter"))
        errors = our_logprobs(core, texts, "decode batched", "tuned") - adapted.exact
        assert errors.abs().mean() <= RANDOM_BOUND * adapted.bf16_error

        from_disk(core, new)
        assert_sound(core)
        core.add(Request("lost", texts[0], SamplingParams(max_tokens=99, ignore_eos=True)))
        for _ in range(9):
            core.step()
        os.kill(sidecars[0].pid, signal.SIGKILL)
        with pytest.raises(SidecarLostError):
            while not core.idle:
                core.step()
        assert sidecars[0].restart()
        core.reattach(sidecars[0].address)
        assert updated.ratio(core, "decode batched") <= RANDOM_BOUND


@every_gpu
def test_shrinking_keeps_the_best_and_growing_brings_the_next_best(gpu, folder, monkeypatch):
    monkeypatch.setattr("kt_service.runner.offload.resident.BATCH_BYTES", 1 << 30)
    monkeypatch.setattr(popularity, "MIN_GAIN", np.inf)
    with gpu_loop(gpu, folder, kt_num_gpu_experts=4, skip_server_warmup=True, disable_cuda_graph=True) as core:
        resident, ranks = core.runner.executors.resident, np.random.default_rng(0).permutation(LAYERS * EXPERTS)
        with torch.inference_mode():
            resident.reset(ranks.reshape(LAYERS, EXPERTS) / 99)
            for slots in (5, 9):
                resident.resize(resident.classes.bank_bytes(slots))
                for _ in range(20):
                    core.runner.poll()
                    core.runner.executors.synchronize()
                assert_sound(core)
                assert (resident.slot_of.flatten() >= 0).tolist() == (ranks >= LAYERS * EXPERTS - slots).tolist()


@every_gpu
@pytest.mark.parametrize("threshold", [0, 2], ids=["on the CPU", "streamed"])
def test_a_prompt_warms_the_cache_for_its_answer(gpu, tmp_path, threshold, monkeypatch):
    """A prompt of one repeated token chooses the same expert of each layer throughout."""
    monkeypatch.setattr("kt_service.runner.offload.resident.BATCH_BYTES", 1 << 30)
    monkeypatch.setattr(popularity, "MIN_GAIN", 0.02)
    folder = write_random_checkpoint(tmp_path / "model", "qwen3_moe", num_experts_per_tok=1)
    options = {"kt_num_gpu_experts": 1, "kt_gpu_prefill_token_threshold": threshold, "disable_cuda_graph": True}
    with gpu_loop(gpu, folder, skip_server_warmup=True, **options) as core:
        resident, request = core.runner.executors.resident, Request("a", [7] * 60, SamplingParams(max_tokens=0))
        complete(core, request)
        for _ in range(0 if threshold else 20):
            core.runner.poll()
            core.runner.executors.synchronize()
        with torch.inference_mode():
            before = resident._read()
            complete(core, replace(request, id="b"))
            assert before.hits < before.choices == resident._read().hits - before.hits
        assert bool(resident.swaps) != bool(threshold)


@pytest.mark.parametrize("fault", ["publishes early", "keeps the slots open"])
def test_the_simulation_notices_a_careless_copy(folder, reference, monkeypatch, fault):
    if fault == "publishes early":
        wait = LateStream.wait_event
        monkeypatch.setattr(LateStream, "wait_event", lambda own, event: type(own) is LateStream or wait(own, event))
        monkeypatch.setattr(ResidentExperts, "_publish_if_copied", ResidentExperts._publish)
    else:
        assign = ResidentExperts._assign
        monkeypatch.setattr(ResidentExperts, "_assign", lambda own, at, new: np.ndim(new) and assign(own, at, new))
    with pytest.raises(AssertionError), churning("simulated", folder, kt_gpu_prefill_token_threshold=0) as core:
        assert reference.ratio(core, "decode batched") <= RANDOM_BOUND


@every_gpu
def test_a_whole_set_counts_the_choices_of_short_and_long_steps(gpu, folder, monkeypatch):
    monkeypatch.setattr("kt_service.runner.offload.dispatch.MAX_HELD_TOKENS", 8)
    with gpu_loop(gpu, folder, kt_num_gpu_experts=EXPERTS, skip_server_warmup=True, cuda_graph_bs=[4]) as core:
        reroute(core.runner, lambda layer, ids: torch.arange(layer, layer + 5, device=ids.device).int() + 0 * ids)
        complete(core, Request("a", [7] * 20, SamplingParams(max_tokens=4, ignore_eos=True)))
        with torch.inference_mode():
            reading = core.runner.executors.resident._read()
    assert reading.chosen.tolist() == [[23 * (0 <= e - layer < 5) for e in range(EXPERTS)] for layer in range(LAYERS)]
    assert reading.hits == reading.choices


def test_layers_that_are_not_pinned_pull_nothing(folder, reference):
    with gpu_loop("simulated", folder, kt_num_gpu_experts=4, gpu_pull_share=1, skip_server_warmup=True) as core:
        core.runner.executors._copier.pinned_layers = 2
        assert reference.ratio(core, "decode batched") <= RANDOM_BOUND
        assert (core.runner.executors.resident.reviewed.tally[:, KEPT] > 0).tolist() == [True, True, False]


@every_gpu
def test_a_benchmarks_round_gives_the_hits_of_its_decode_alone(gpu, folder, tmp_path, monkeypatch):
    """The trace has two layers. Both take experts 0 to 4, which stay, but the first takes 2 to 6 in its second half."""
    monkeypatch.setattr(popularity, "MIN_GAIN", np.inf)
    trace = np.tile(np.arange(5), (20, 2, 1))
    trace[10:, 0] += 2
    save_trace(tmp_path / "trace", trace, EXPERTS)
    trace = load_trace(tmp_path / "trace", read_config(folder))
    with gpu_loop(gpu, folder, kt_num_gpu_experts=5, skip_server_warmup=True, cuda_graph_bs=[1]) as core:
        reroute(core.runner, Replay(trace, core.runner.stream.device))
        with torch.inference_mode():
            core.runner.executors.resident.reset(rates_of(trace[:10], EXPERTS))
        timed = time_round(core, batch=1, prompt_tokens=25, output_tokens=9, seed=0)
        expert_bytes = core.experts.layout.layer(0).expert_bytes
    assert (timed.hit_rate, timed.resident_bytes) == ((3 + 5 + 3) / 15, 15 * expert_bytes)
