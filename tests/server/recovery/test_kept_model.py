"""A server keeps the model that it started with, whatever happens to its folder."""

import os
import re
import shutil
import signal
from contextlib import closing

import pytest
import torch

from kt_service import LLM, SamplingParams
from kt_service.checkpoint.kept_model import KeptModel, keep_model
from kt_service.common.errors import RequestError, StartError
from kt_service.common.settings import Settings
from kt_service.sidecar.process import SidecarProcess
from kt_service.text.grammar.matcher_process import _kept_tokens
from tests.server.recovery.rig import FLAGS, PROMPTS, request, scored_tokens
from tests.server.recovery.test_spare import WITH_A_SPARE
from tests.server.serving import Server
from tests.support.adapters import PREFIX, pair_tensors, write_adapter
from tests.support.checkpoints import change_config, read_weights, replace_weights, write_random_checkpoint
from tests.support.loops import load, running_loop
from tests.support.processes import wait_until
from tests.text.tokenizer.test_tokenizer import only_code, with_code  # noqa: F401

HEAD = "lm_head.weight"


@pytest.fixture
def folder(tmp_path):
    return write_random_checkpoint(
        tmp_path / "model", "qwen3_moe", max_position_embeddings=200_000, num_attention_heads=4
    )


def edit(folder):
    change_config(folder, rope_theta=3.0, rope_parameters={"rope_theta": 3.0}, num_experts_per_tok=1)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(256))}}}')
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))


def move_and_replace(folder):
    folder.rename(folder.with_name("moved"))
    edit(write_random_checkpoint(folder, "qwen3_moe", seed=1))


def with_saved_head(folder, head):
    """An adapter whose load reads the model's own weights."""
    pair = pair_tensors("lm_head", torch.ones(2, head.shape[1]), torch.ones(head.shape[0], 2))
    options = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["lm_head"]}
    return write_adapter(folder, options, pair | {f"{PREFIX}lm_head.base_layer.weight": head})


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("change", [edit, move_and_replace])
def test_it_outlasts_its_folder_and_then_leaves_nothing(folder, change, load_format):
    def seen(kept):
        checkpoint = KeptModel.at(kept.address).open()
        return checkpoint.config, checkpoint.read(HEAD).tobytes(), _kept_tokens(kept.address, 260)

    descriptors = len(os.listdir("/proc/self/fd"))
    with keep_model(Settings(model=str(folder), load_format=load_format), folder) as kept:
        before = seen(kept)
        change(folder)
        assert seen(kept) == before
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_tokenizer_that_is_code_and_lies_elsewhere_is_kept_too(only_code, model):  # noqa: F811
    with keep_model(Settings(model=str(model), tokenizer_path=str(only_code), trust_remote_code=True), model) as kept:
        shutil.rmtree(only_code)
        assert _kept_tokens(kept.address, 260)[98] == b"a"  # its ids are shifted


def test_weights_that_are_gone_are_named_and_may_be_put_back(folder, tmp_path):
    backup = shutil.copytree(folder, tmp_path / "backup")
    with keep_model(Settings(model=str(folder)), folder) as kept:
        checkpoint = kept.open()
        assert str(checkpoint.weights[HEAD].codes).startswith(f"{HEAD} in {folder}/")
        shutil.rmtree(folder)
        with pytest.raises(StartError, match=re.escape(f"the weights in {folder} have changed or gone")):
            kept.open()
        backup.rename(folder)
        assert kept.open().stamp == kept.stamp


def test_an_adapter_is_compared_with_the_weights_that_are_served(folder, tmp_path):
    weights = read_weights(folder)
    with running_loop(folder) as loop:
        move_and_replace(folder)
        load(loop, "ours", with_saved_head(tmp_path / "ours", weights[HEAD]))
        replace_weights(tmp_path / "moved", others := read_weights(folder))
        with pytest.raises(RequestError, match="moved, whose files have changed since the start"):
            load(loop, "theirs", with_saved_head(tmp_path / "theirs", others[HEAD]))


def test_a_load_that_broke_off_is_not_repeated_from_other_files(folder):
    with closing(SidecarProcess(Settings(model=str(folder)), folder)) as sidecar:
        os.kill(sidecar.pid, signal.SIGKILL)
        edit(folder)
        with pytest.raises(StartError, match="changed while they were being loaded"):
            sidecar.restart()


def test_an_llms_first_grammar_has_the_tokenizer_of_its_start(folder):
    with LLM(folder, device="cpu", context_length=64) as llm:
        move_and_replace(folder)
        assert llm.generate("x", SamplingParams(regex="aab", max_tokens=8)).text == "aab"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ((), {}),
        pytest.param(("--tp-size", 2), {"launcher": ("-c", WITH_A_SPARE)}, marks=pytest.mark.long),
    ],
    ids=["one rank", "a spare and a follower"],
)
def test_restarted_processes_serve_the_same_model(folder, flags, options):
    def answer():
        return scored_tokens(server.ready().post("/generate", request(PROMPTS["long"], 8, None)).json())

    def pids():
        return server.http.get("/server_info").json().get("pids")

    with Server(folder, *FLAGS, *flags, **options) as server:
        expected = answer()
        edit(folder)
        move_and_replace(folder)
        for name in ("sidecar", "runner"):
            os.kill(pid := pids()[name], signal.SIGKILL)
            wait_until(lambda name=name, pid=pid: (now := pids()) and now[name] != pid)
            assert answer() == expected
        body = {"text": "x", "sampling_params": {"regex": "aab"}}
        assert server.post("/generate", body).json()["text"] == "aab"
