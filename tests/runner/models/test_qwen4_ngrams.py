"""Qwen4's n-gram embedding in a whole model: beside graphs and long prefills, and when its files change."""

import os
import shutil
import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.kept_model import keep_model
from kt_service.common.errors import RequestError, ServiceError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import Settings
from kt_service.runner.core.engine_core import start_core
from kt_service.runner.kernels.torch_backend import PagedBatch
from kt_service.runner.layers import ngram_embedding
from kt_service.runner.plan.report import memory_lines
from kt_service.runner.worker import inputs
from kt_service.sidecar.process import start_sidecar
from tests.runner.models.ngrams import is_table, without_table
from tests.runner.models.qwen4 import write_qwen4
from tests.runner.models.test_qwen3_5_moe import EXPERTS, HIDDEN
from tests.runner.plan.plans import budget
from tests.runner.weight_updates.training import from_disk, scores, trained, training
from tests.support.adapters import random_lora
from tests.support.checkpoints import EOS, read_weights
from tests.support.loops import load, running_loop
from tests.support.parity import RANDOM_BOUND, make_reference, our_logprobs, random_texts
from tests.support.simulated_gpu import every_gpu, gpu_loop

# Every token takes every expert and sees every position, so rounding tips no choice over.
write = partial(write_qwen4, num_experts_per_tok=EXPERTS, indexer_budget=2048)
TEXTS = [[EOS if at % 11 in (4, 5) else token for at, token in enumerate(text)] for text in random_texts((3, 47, 30))]
TOLERANCE = 0.02


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, TEXTS)


@pytest.fixture(scope="module")
def loop(folder):
    with running_loop(folder, chunked_prefill_size=7, max_running_requests=4) as running:
        yield running


@pytest.mark.parametrize("phase", ["prefill", "mixed"])
def test_chunks_that_are_shorter_than_the_convolution(loop, reference, phase):
    assert reference.ratio(loop, f"{phase} batched") <= RANDOM_BOUND


def test_planted_faults_fail_the_parity_test(loop, reference, monkeypatch):
    ngrams = inputs._ngrams

    def forgetting_earlier_chunks(chunks, padding, blanks, owners, size):
        ids = ngrams(chunks, padding, blanks, owners, size)
        ids[np.unique(owners, return_index=True)[1], 1:] = -1
        return ids

    def without_the_ring(*arguments):
        ngram_embedding.add_ngrams(*arguments[:-1], torch.zeros_like(arguments[-1]))

    layer = loop.runner.model.layers[1]._add_ngrams
    for fault in ((inputs, "_ngrams", forgetting_earlier_chunks), (layer, "_add", without_the_ring)):
        with monkeypatch.context() as planted:
            planted.setattr(*fault)
            assert reference.ratio(loop, "prefill batched") > 2 * RANDOM_BOUND


def test_embeddings_in_place_of_ids_are_refused(loop):
    with pytest.raises(RequestError, match="input_embeds: this model needs token ids"):
        loop.add(Request("given", [0], SamplingParams(), embeds=bytes(4 * HIDDEN)))


@pytest.mark.long
@pytest.mark.parametrize("target", ["key_proj", "value_proj"])
def test_an_adapter(loop, folder, tmp_path, target):
    lora = random_lora(folder, targets=target, gain=2)
    merged = make_reference(lora.save_merged(tmp_path / "merged"), TEXTS)
    load(loop, target, lora.save(tmp_path / "adapter"))
    assert max(merged.ratio(loop, f"{phase} batched", target) for phase in ("prefill", "mixed")) <= RANDOM_BOUND
    assert merged.ratio(loop, "prefill batched") > 2 * RANDOM_BOUND


@every_gpu
def test_overlapped_steps_in_padded_graphs_and_beside_prompts(gpu, loop, folder, monkeypatch):
    """The CPU runner judges them, which the tests above hold to transformers."""
    options = {"chunked_prefill_size": 7, "max_running_requests": 4, "max_loras_per_batch": 0, "cuda_graph_bs": [4]}
    expected = our_logprobs(loop, TEXTS, "prefill batched")
    if gpu == "simulated":  # it replays torch's kernels, which read the spans on the host
        monkeypatch.setattr(inputs, "PagedBatch", lambda *fields: PagedBatch(*fields[:3], fields[4], fields[4]))
    with gpu_loop(gpu, folder, skip_server_warmup=True, **options) as core:
        for mode in ("decode batched", "mixed batched"):
            assert (our_logprobs(core, TEXTS, mode) - expected).abs().mean() < TOLERANCE
        assert core.runner.overlaps and core.runner.graphs.replays > 46


@every_gpu
@pytest.mark.long
@pytest.mark.parametrize("layers_done", [0, 1, 2])
def test_a_prompt_leaves_a_long_prefill_before_the_embedding_or_after_it(gpu, loop, folder, layers_done):
    scoring = SamplingParams(max_tokens=0, prompt_logprobs_from=1)
    expected = our_logprobs(loop, TEXTS[2:], "prefill alone")
    with gpu_loop(gpu, folder, kt_gpu_prefill_token_threshold=60, chunked_prefill_size=20, cuda_graph_bs=[1]) as core:
        for name, text in (("gone", TEXTS[1]), ("stays", TEXTS[2])):
            core.add(Request(name, text, scoring))
        assert not any(core.step() for _ in range(1 + layers_done))
        core.abort("gone")
        [output] = [output for _ in range(3 - layers_done) for output in core.step()]
    assert (torch.tensor(output.prompt_logprobs) - expected).abs().mean() < TOLERANCE


@every_gpu
@pytest.mark.long
def test_requests_go_on_decoding_while_a_long_prompts_rows_are_read(gpu, loop, folder):
    expected, disk = our_logprobs(loop, TEXTS[1:2], "prefill alone"), threading.Event()
    with gpu_loop(gpu, folder, kt_gpu_prefill_token_threshold=40, disable_cuda_graph=True) as core:
        core.add(Request("running", TEXTS[0], SamplingParams(max_tokens=99, ignore_eos=True)))
        while not core.step():
            pass
        core.runner.ngrams._thread.submit(disk.wait, 60)  # the prompt's reads queue behind this
        core.add(Request("long", TEXTS[1], SamplingParams(max_tokens=0, prompt_logprobs_from=1)))
        assert [[output.id for output in core.step()] for _ in range(8)] == [["running"]] * 8
        disk.set()
        core.abort("running")
        [output] = [output for _ in range(4) for output in core.step()]
    assert (torch.tensor(output.prompt_logprobs) - expected).abs().mean() < TOLERANCE


def both_ways(loop):
    return torch.cat((scores(loop), our_logprobs(loop, random_texts((6,)), "decode alone")))


@pytest.mark.long
def test_the_table_follows_an_update_from_disk_and_a_restart(folder, tmp_path):
    old = shutil.copytree(folder, tmp_path / "old")
    new, settings = trained(old, tmp_path / "new", is_table), Settings(model=str(old), device="cpu")
    with running_loop(new) as fresh:
        expected = both_ways(fresh)
    with keep_model(settings, old) as kept, start_sidecar(settings, old) as sidecar:
        sidecar.wait_ready()
        with closing(start_core(settings, kept, sidecar.address)) as core:
            before = both_ways(core)
            old.rename(tmp_path / "moved")
        with closing(start_core(settings, kept, sidecar.address)) as core:
            assert torch.equal(both_ways(core), before) and (before - expected).abs().mean() > 0.1
            from_disk(core, new)
            assert torch.equal(both_ways(core), expected)
        with closing(start_core(settings, kept, sidecar.address)) as core:
            shutil.rmtree(new)  # as a trainer does
            assert torch.equal(both_ways(core), expected)


@pytest.mark.long
def test_a_trainer_can_neither_send_the_table_nor_leave_it_random(loop, folder):
    weights = read_weights(folder)
    others = without_table(weights)
    with running_loop(folder, load_format="dummy") as core, training(core) as send:
        with pytest.raises(RequestError, match="the n-gram table is random"):
            send(others)
        from_disk(core, folder)
        with pytest.raises(RequestError, match=r"ple_embedding\..* belongs to the n-gram table"):
            send(weights)
        send(others)
        assert (scores(core) - scores(loop)).abs().mean() < TOLERANCE


@pytest.mark.long
def test_a_converted_folder_serves_alone_and_as_the_experts_of_its_source(loop, folder, tmp_path):
    source, out = shutil.copytree(folder, tmp_path / "source"), tmp_path / "out"
    Converter(source, out, "bf16").run(1, lambda _: None, lambda _: None)
    shutil.rmtree(source)
    for model, options in ((out, {}), (folder, {"kt_weight_path": str(out)})):
        with running_loop(model, **options) as core:
            assert (scores(core) - scores(loop)).abs().mean() < TOLERANCE


@pytest.mark.long
def test_no_token_comes_of_a_truncated_table(tmp_path):
    with running_loop(write(tmp_path)) as core:
        core.add(Request("", TEXTS[1], SamplingParams(max_tokens=9, ignore_eos=True)))
        assert core.step()
        for path in tmp_path.glob("*.safetensors"):
            os.truncate(path, 100)
        with pytest.raises(ServiceError, match="was truncated while it was being served"):
            core.step()


@pytest.mark.long
def test_a_plan_needs_only_headers_and_gives_the_table_no_memory(folder, tmp_path):
    for path in shutil.copytree(folder, tmp_path, dirs_exist_ok=True).glob("*.safetensors"):
        size = path.stat().st_size
        os.truncate(path, 8 + int.from_bytes(path.read_bytes()[:8], "little"))
        os.truncate(path, size)
    small = budget(tmp_path, device="cpu")
    large = budget(write(tmp_path / "large", ngram_vocab_size_base=10**9), device="cpu", load_format="dummy")
    assert large.ram(100) == pytest.approx(small.ram(100), abs=32 << 20)
    assert dict(memory_lines(small))["Disk"].startswith("the n-gram table, of 0.00 GiB, stays in its files")
