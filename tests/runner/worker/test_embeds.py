"""Prompts given as embeddings, against `inputs_embeds` in transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kt_service.common.errors import RequestError
from kt_service.common.records import Request, SamplingParams
from tests.runner.models import deepseek_v4, grouped_query
from tests.support.checkpoints import read_weights, write_random_checkpoint
from tests.support.loops import complete, running_loop
from tests.support.simulated_gpu import every_gpu, gpu_loop

PARAMS = SamplingParams(max_tokens=20, ignore_eos=True, temperature=0, logprobs=True)
IDS = list(b"The tide went out")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Granite scales its embeddings, given ones too."""
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "granitemoe")


def embedded(id, rows):
    return Request(id, [0] * len(rows), PARAMS, embeds=rows.float().numpy().tobytes())


@torch.inference_mode()
def assert_as_transformers(core, folder, lengths):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    table, generator = model.get_input_embeddings().weight, torch.Generator().manual_seed(0)
    prompts = [table[IDS], *(table.std() * torch.randn(n, table.shape[1], generator=generator) for n in lengths)]
    requests = [Request("ids", IDS, PARAMS), *(embedded(str(n), rows) for n, rows in enumerate(prompts[1:]))]
    for prompt, whole in zip(prompts, complete(core, *requests), strict=True):
        logits = model(inputs_embeds=torch.cat((prompt, table[whole.token_ids[:-1]]))[None]).logits[0]
        expected = logits[len(prompt) - 1 :].log_softmax(-1)[range(20), whole.token_ids]
        assert (torch.tensor(whole.logprobs) - expected).abs().mean() < 0.02


def test_in_chunks_and_again_after_pre_emption(folder):
    with running_loop(folder, chunked_prefill_size=7, max_total_tokens=112) as core:
        assert_as_transformers(core, folder, (30, 1, 15))
        assert core.stats().preemptions


@every_gpu
@pytest.mark.long
def test_in_a_long_prefill_and_beside_graphs(gpu, folder):
    with gpu_loop(gpu, folder, kt_gpu_prefill_token_threshold=40, chunked_prefill_size=25) as core:
        assert_as_transformers(core, folder, (30, 9))
        assert core.runner.executors.streamed_experts and core.runner.graphs.replays
        row = read_weights(folder)["model.embed_tokens.weight"][[65]]  # alone, its step looks like a decode
        assert complete(core, embedded("row", row))[0].logprobs == pytest.approx(
            complete(core, Request("id", [65], PARAMS))[0].logprobs, abs=0.02
        )


@pytest.mark.long
def test_grok_takes_them_as_scaled_already(tmp_path):
    folder = grouped_query.write_model(tmp_path, "grok-1")
    scale = grouped_query.published_config("grok-1")["embedding_multiplier_scale"]
    rows = read_weights(folder)["model.embed_tokens.weight"][IDS].float() * scale
    with running_loop(folder) as core:
        [given], [looked_up] = complete(core, embedded("rows", rows)), complete(core, Request("ids", IDS, PARAMS))
    assert given.logprobs == pytest.approx(looked_up.logprobs, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("hash_layers", [0, 1])
def test_deepseek_v4_takes_them_unless_it_routes_by_token(tmp_path, hash_layers):
    folder, exact = deepseek_v4.write_release(tmp_path, num_hash_layers=hash_layers)
    request = embedded("rows", read_weights(exact)["embed.weight"][IDS])
    with running_loop(folder) as core:
        if hash_layers:
            with pytest.raises(RequestError, match="input_embeds"):
                core.add(request)
        else:
            assert complete(core, request)[0].logprobs == complete(core, Request("ids", IDS, PARAMS))[0].logprobs
