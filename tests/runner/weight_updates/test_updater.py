"""The lock, the checks and the commit, in a loop that the test steps."""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kt_service.checkpoint.kept_model import keep_model
from kt_service.common.errors import RequestError, ServiceError, StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import Settings
from kt_service.runner.core.engine_core import start_core
from kt_service.runner.offload.link import attach
from kt_service.runner.weight_updates import broadcast
from kt_service.runner.weight_updates.experts import ExpertWeights
from kt_service.sidecar.process import start_sidecar
from kt_service.sidecar.running import RunningSidecar
from tests.runner.weight_updates.training import GROUP, TEXTS, described, from_disk, scores, trained, training
from tests.sidecar.running import Experts
from tests.support.adapters import write_random_adapter
from tests.support.checkpoints import change_config, read_weights, replace_weights, write_random_checkpoint
from tests.support.loops import await_change, complete, load, running_loop, unload
from tests.support.parity import our_logprobs
from tests.support.processes import wait_until

PROMPT = list(range(40, 90))
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
Q, UP = "model.layers.1.self_attn.q_proj.weight", "model.layers.2.mlp.experts.3.up_proj.weight"


def generate(loop, prompt=PROMPT):
    return complete(loop, Request("probe", prompt, GREEDY))[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = [old := write_random_checkpoint(root / "old", "qwen3_moe"), trained(old, root / "new")]
    models = [SimpleNamespace(folder=folder, weights=read_weights(folder)) for folder in folders]
    for model in models:
        with running_loop(model.folder) as loop:
            model.scores, model.tokens = scores(loop), generate(loop).token_ids
    assert models[0].tokens != models[1].tokens
    return models


@pytest.fixture(scope="module")
def shared_loop(models):
    with running_loop(models[0].folder, disable_radix_cache=False, max_running_requests=2) as loop:
        yield loop


@pytest.fixture
def loop(shared_loop, models):
    """On the old weights."""
    from_disk(shared_loop, models[0].folder, version="0")
    return shared_loop


def serves(loop, model):
    return torch.equal(scores(loop), model.scores) and loop.experts.arena.whole and not loop.stats().weights_fault


def serves_nothing(loop):
    with pytest.raises(ServiceError, match="may be a mixture"):
        generate(loop)
    return bool(loop.stats().weights_fault)


def test_earlier_requests_end_on_the_old_weights_and_later_ones_wait(loop, models):
    old, new = models
    for name in ("running", "also running", "queued"):
        loop.add(Request(name, PROMPT, SamplingParams(**vars(GREEDY) | {"max_tokens": 300})))
    updates, arrivals = loop.step(), 0
    change = loop.weights.from_disk(str(new.folder))
    while not change.done():  # a steady stream of readers
        if loop.stats().waiting < 4:
            loop.add(Request(f"later {(arrivals := arrivals + 1)}", PROMPT, GREEDY))
        updates += loop.step()
    change.result()
    assert loop.stats().waiting and not loop.stats().running and not loop.stats().retained_tokens
    while not loop.idle:
        updates += loop.step()

    answers = {}
    for update in updates:
        answers.setdefault((update.id, update.weight_version), []).extend(update.token_ids)
    assert len(answers) == 3 + arrivals and len(answers["queued", "0"]) == 300 and (f"later {arrivals}", "1") in answers
    for (_, version), tokens in answers.items():
        assert tokens[:12] == models[int(version)].tokens
    assert not loop.leaks() and old.tokens != new.tokens


def test_the_prefix_cache_is_dropped(loop, models):
    generate(loop)
    assert generate(loop).cached_tokens
    from_disk(loop, models[1].folder)
    answer = generate(loop)
    assert (answer.cached_tokens, answer.token_ids) == (0, models[1].tokens)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda weights: {"model.layers.9.mlp.gate.weight": weights[Q]}, "layers.9.mlp.gate.weight, which this arch"),
        (lambda weights: {Q: weights[Q].T}, r"q_proj.weight has shape \[160, 288\] where \[288, 160\]"),
        (lambda weights: {UP: weights[UP][:32]}, r"up_proj.weight has shape \[32, 160\]"),
        (lambda weights: {Q: weights[Q].double()}, "is float64"),
        (lambda weights: {UP: weights[UP].to(torch.int8)}, "is I8, but there is no"),
        (lambda weights: {Q: weights[Q].to(torch.float8_e4m3fn), f"{Q}_scale": torch.ones(1)}, "is fp8, but the serv"),
        (lambda weights: {Q: weights[Q].index_fill(0, torch.tensor(287), torch.inf)}, "q_proj.weight holds a NaN or"),
        (lambda weights: {UP: weights[UP].float().index_fill(1, torch.tensor(5), torch.nan)}, "up_proj.weight holds"),
    ],
)
def test_a_bad_broadcast_leaves_the_old_model_and_the_group_working(loop, models, fault, words):
    old, new = models
    with training(loop) as send:
        with pytest.raises(RequestError, match=words):
            send(new.weights | fault(new.weights))
        assert serves(loop, old) and loop.stats().weight_version == "0"
        send(new.weights)
        assert serves(loop, new) and loop.stats().weight_version == "1"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: shutil.rmtree(folder), "there is no folder"),
        (lambda folder: change_config(folder, rope_theta=7.0), "is another model: its rope"),
        (lambda folder: replace_weights(folder, read_weights(folder) | {UP: None}), "lacks model.layers.2"),
        (lambda folder: os.truncate(folder / "model-00002-of-00002.safetensors", 50_000), "is truncated"),
        (lambda folder: replace_weights(folder, (all := read_weights(folder)) | {Q: all[Q] / 0}), "holds a NaN"),
    ],
)
def test_a_bad_folder_leaves_the_old_model_serving(loop, models, tmp_path, spoil, words):
    spoil(folder := shutil.copytree(models[1].folder, tmp_path / "bad"))
    with pytest.raises(RequestError, match=words):
        from_disk(loop, folder)
    assert serves(loop, models[0]) and loop.stats().weight_version == "0"


def test_a_folder_that_breaks_midway_stops_the_serving_until_the_next_update(loop, models, tmp_path):
    new = models[1]
    replace_weights(folder := shutil.copytree(new.folder, tmp_path / "bad"), new.weights | {UP: new.weights[UP] / 0})
    with pytest.raises(RequestError, match="NaN or infinite"):
        from_disk(loop, folder)
    assert serves_nothing(loop) and not loop.experts.arena.whole
    with training(loop) as send:
        send({name: tensor for name, tensor in new.weights.items() if name != UP})
        assert serves_nothing(loop)
        send({UP: new.weights[UP]})
    assert serves(loop, new)


@pytest.mark.parametrize("batch_bytes", [broadcast.BATCH_BYTES, 1], ids=["before a write", "after one"])
def test_a_trainer_that_dies_leaves_no_mixture(loop, models, monkeypatch, batch_bytes):
    old, new = models
    monkeypatch.setattr(broadcast, "BATCH_BYTES", batch_bytes)
    with training(loop) as send:
        send.trainer.send(list(new.weights.values())[:-1])
        send.trainer.die()
        with pytest.raises(RequestError, match="the broadcast failed"):
            await_change(loop, loop.weights.from_trainer(GROUP, described(new.weights)))
    assert serves_nothing(loop) if batch_bytes == 1 else serves(loop, old)
    from_disk(loop, new.folder)
    assert serves(loop, new)


def test_a_large_call_passes_through_little_memory(loop, models, monkeypatch):
    new, held, write = models[1], [], ExpertWeights.write
    dense = sum(-(-t.nbytes // 4096) * 4096 for name, t in new.weights.items() if ".experts." not in name)
    experts = {name: tensor for name, tensor in new.weights.items() if ".experts." in name}

    def spooled():
        return os.stat(loop.weights._spool.path).st_blocks * 512

    monkeypatch.setattr(broadcast, "BATCH_BYTES", 2 * new.weights[UP].nbytes)
    monkeypatch.setattr(ExpertWeights, "write", lambda *arguments: held.append(spooled()) or write(*arguments))
    with training(loop) as send:
        send(experts)
        assert max(held) == dense + broadcast.BATCH_BYTES and len(held) > 20
        send(new.weights)
    assert serves(loop, new) and spooled() == dense


def test_an_adapter_stays_loaded_and_applies_to_the_new_weights(loop, models, tmp_path):
    def adapted():
        return our_logprobs(loop, TEXTS, "prefill batched", "kept")

    load(loop, "kept", adapter := write_random_adapter(tmp_path, models[0].folder, rank=4, seed=1))
    from_disk(loop, models[1].folder)
    kept = adapted()
    unload(loop, "kept")
    load(loop, "kept", adapter)
    assert torch.equal(adapted(), kept) and not torch.equal(kept, models[1].scores)
    unload(loop, "kept")


def test_a_flattened_bucket(loop, models):
    new = models[1]
    with training(loop) as send:
        send.trainer.send([torch.cat([tensor.flatten().view(torch.uint8) for tensor in new.weights.values()])])
        await_change(loop, loop.weights.from_trainer(GROUP, described(new.weights), is_flattened=True))
    assert serves(loop, new)


@pytest.mark.parametrize("retracts", [True, False], ids=["retract", "in place"])
def test_a_pause_holds_requests_and_commits_its_calls_together(loop, models, retracts):
    old, new = models
    loop.add(Request("begun", PROMPT, GREEDY))
    tokens = [token for _ in range(4) for update in loop.step() for token in update.token_ids]
    assert not loop.flush_cache()
    paused = loop.weights.pause(retracts)
    while not paused.done():
        tokens += [token for update in loop.step() for token in update.token_ids]
    assert loop.flush_cache() == retracts
    version, names = loop.experts.arena.weight_version, list(new.weights)
    with training(loop) as send:
        for half in (names[::2], names[1::2]):
            send({name: new.weights[name] for name in half})
            assert not loop.experts.arena.whole and not loop.step()
    await_change(loop, loop.weights.resume())
    assert loop.experts.arena.weight_version == version + 1
    begun = len(tokens)
    while not loop.idle:
        tokens += [token for update in loop.step() for token in update.token_ids]
    assert tokens[:begun] == old.tokens[:begun] and serves(loop, new)
    assert tokens[begun:] == generate(loop, PROMPT + tokens[:begun]).token_ids[: 12 - begun]


def test_a_call_that_fails_among_others_must_be_sent_again(loop, models):
    old, new = models
    with training(loop) as send:
        for others in ({}, {name: tensor for name, tensor in new.weights.items() if name != Q}):
            await_change(loop, loop.weights.pause())
            with pytest.raises(RequestError, match="has shape"):
                send({Q: new.weights[Q].T})
            if not others:
                await_change(loop, loop.weights.resume())
                assert serves(loop, old)
        send(others)
        with pytest.raises(RequestError, match="were not sent again"):
            await_change(loop, loop.weights.resume())
        assert serves_nothing(loop)
        send({Q: new.weights[Q]})
    assert serves(loop, new)


def test_a_layer_is_never_rebuilt_from_files_that_have_changed(models, tmp_path):
    old, new = models
    folder = shutil.copytree(old.folder, tmp_path / "live")
    with running_loop(folder) as loop, training(loop) as send:
        replace_weights(folder, new.weights)
        with pytest.raises(RequestError, match="files have changed since the start"):
            send({Q: old.weights[Q]})
        assert serves(loop, old)
        from_disk(loop, folder)
        shutil.rmtree(folder)
        send({Q: new.weights[Q]})
        assert serves(loop, new)


def test_a_restarted_runner_catches_up_with_the_arena_or_serves_nothing(models, tmp_path):
    old, new = models
    settings, folder = Settings(model=str(old.folder), device="cpu"), shutil.copytree(new.folder, tmp_path / "saved")
    with start_sidecar(settings, old.folder) as sidecar:

        def runner(model=old.folder):
            return closing(start_core(settings, model, sidecar.address))

        with keep_model(settings, old.folder) as kept, runner(replace(kept, stamp="another")) as loop:
            assert serves_nothing(loop) and "have changed since the start" in loop.stats().weights_fault
            from_disk(loop, folder, version="step 7")
        with runner() as loop:
            assert serves(loop, new)
            assert (loop.stats().weight_version, loop.stats().model_path) == ("step 7", str(folder))
        replace_weights(folder, old.weights)
        with runner() as loop, training(loop) as send:
            assert serves_nothing(loop) and "has changed since the last update" in loop.stats().weights_fault
            send(new.weights)
            assert serves(loop, new)
        with runner() as loop:
            assert serves_nothing(loop) and "came from a trainer" in loop.stats().weights_fault
            await_change(loop, loop.weights.pause())
            from_disk(loop, folder)
        with runner() as loop:
            assert serves_nothing(loop) and "broke off" in loop.stats().weights_fault


@pytest.mark.long
def test_a_shared_sidecar_refuses_while_others_are_attached_and_then_names_its_new_model(models):
    old, new = models
    settings = Settings(model=str(old.folder), device="cpu")
    with Experts(old.folder) as experts, closing(start_core(settings, old.folder, experts.ready().address)) as loop:
        with closing(attach(experts.address, torch.device("cpu"), 1)):
            with pytest.raises(RequestError, match="while other clients use them"):
                from_disk(loop, new.folder)
            assert serves(loop, old)
        wait_until(lambda: loop.experts.stats()["clients"] == 1)
        from_disk(loop, new.folder)
        assert serves(loop, new)
        with RunningSidecar(experts.address) as sidecar:
            sidecar.require_model("new", new.folder)
            with pytest.raises(StartError, match="its weights differ"):
                sidecar.require_model("old", old.folder)


@pytest.mark.long
def test_a_client_that_attaches_to_a_restarted_sidecar_stops_the_calls_of_a_pause(models):
    old, new = models
    settings = Settings(model=str(old.folder), device="cpu")
    with (
        start_sidecar(settings, old.folder) as sidecar,
        closing(start_core(settings, old.folder, sidecar.address)) as loop,
    ):
        await_change(loop, loop.weights.pause())
        from_disk(loop, old.folder)
        assert sidecar.restart()
        loop.reattach(sidecar.address)
        other = attach(sidecar.address, torch.device("cpu"), 1)
        with closing(other), pytest.raises(RequestError, match="while other clients use them"):
            from_disk(loop, new.folder)
        await_change(loop, loop.weights.resume())
        assert serves(loop, old)
