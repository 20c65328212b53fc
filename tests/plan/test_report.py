"""What a user sees of the plan."""

import re

import pytest

from kt_service.config import Settings
from kt_service.errors import StartError
from kt_service.plan.report import show_plan
from kt_service.server.planning import plan_start
from tests.checkpoint.fake_hub import FakeHub
from tests.server.serving import Server
from tests.sidecar.running import Experts
from tests.simulated_gpu import every_gpu

pytestmark = pytest.mark.usefixtures("quick")


def sections(output):
    return {found[1]: " ".join(found[2].split()) for found in re.finditer(r"^(\w+) +(.*(?:\n .*)*)", output, re.M)}


def test_a_model_on_the_hub_is_planned_without_its_weights(folder, tmp_path, monkeypatch, capsys):
    hub = FakeHub(folder, tmp_path / "cache").install(monkeypatch.setattr)
    show_plan(Settings(model="owner/name", device="cpu", expert_format="int8", kt_cpuinfer=1, context_length=600))
    said = sections(capsys.readouterr().out)
    assert not any(hub.cache.glob("*.safetensors")) and "Download" in said
    assert said["Model"] == "qwen3_moe, 3 layers of 7 experts, 5 for each token"
    assert "in int8, quantised while loading" in said["Experts"] and "1 thread on node" in said["CPU"]
    assert said["Context"].startswith("600 tokens") and said["Switch"].startswith("none")
    assert re.fullmatch(r"about [\d,]+ tok/s at 512 tokens, [\d,]+ tok/s at 600 tokens", said["Prefill"])
    assert "a GPU" in said["Faster"] and "kt-convert --format int8" in said["Faster"]


@every_gpu
def test_a_plan_for_a_gpu_says_what_lives_there(gpu, folder, pretend_gpu, capsys):
    if gpu != "cuda":
        pretend_gpu(8)
    show_plan(
        Settings(model=str(folder), gpu_kernels="triton", kt_num_gpu_experts=2, kt_gpu_prefill_token_threshold=99)
    )
    said = sections(capsys.readouterr().out)
    assert all(part in said["GPU"] for part in ("resident experts", "KV cache", "staging", "LoRA slots", "triton"))
    assert said["Resident"].startswith("6 experts (29%)") and "from 99 tokens on" in said["Switch"]
    assert "PCIe" in said["Measured"] and "other weights" not in said["RAM"]


def test_a_running_sidecar_gives_the_format_and_takes_no_more_ram(folder, capsys):
    with Experts(folder, "--expert-format", "int8") as experts:
        show_plan(Settings(model=str(folder), device="cpu", experts=experts.ready().address))
    said = sections(capsys.readouterr().out)
    assert "in int8, in the sidecar at" in said["Experts"] and "routed experts" not in said["RAM"]


@pytest.mark.long
def test_the_command_prints_the_plan_and_starts_nothing(folder):
    with Server(folder, "--plan", "--device", "cpu") as server:
        assert server.process.wait() == 0
        assert "tok/s" in sections(server.output)["Decode"] and "Loading" not in server.output


def test_a_small_model_starts_after_the_lines_that_need_no_torch(folder, capsys):
    assert plan_start(Settings(model=str(folder))) == (folder, None)
    assert list(sections(capsys.readouterr().out)) == ["Model", "Experts", "CPU"]


@pytest.mark.long
def test_a_large_model_starts_after_its_memory_is_planned(folder, monkeypatch, capsys):
    monkeypatch.setattr("kt_service.supervisor.outline.LARGE_BYTES", 1)
    monkeypatch.setattr("kt_service.sidecar.speed.MOST_BYTES", 1 << 20)
    assert plan_start(Settings(model=str(folder), device="cpu")).dram_rate > 0
    assert list(sections(capsys.readouterr().out)) == ["Model", "Experts", "CPU", "RAM", "GPU", "Context", "DRAM"]
    with pytest.raises(StartError, match=r"--max-total-tokens 10000000000 needs a KV cache of [\d.]+ GiB"):
        plan_start(Settings(model=str(folder), device="cpu", max_total_tokens=10**10))
