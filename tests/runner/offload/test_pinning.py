"""Consumer drivers, forced on a GPU whose own driver has neither limit."""

import weakref

import pytest
import torch

from kt_service.runner.kernels import pinning
from tests.support.adapters import random_lora
from tests.support.checkpoints import write_random_checkpoint
from tests.support.loops import load
from tests.support.parity import make_reference, our_logprobs, random_texts
from tests.support.simulated_gpu import gpu_loop

pytestmark = pytest.mark.gpu
LAYERS, TOLERANCE = 4, 0.02
PATHS = {"kt_num_gpu_experts": 1, "kt_gpu_prefill_token_threshold": 4, "gpu_pull_share": 0.5, "cuda_graph_bs": [2]}


class Driver:
    """Refuses what the consumer's would, and passes the rest on to the real one."""

    def __init__(self, monkeypatch, pins_read_only=True, cap=float("inf")):
        from kt_service import _cuda

        self._register, self._pins_read_only, self.cap, self.pinned = _cuda.Registration, pins_read_only, cap, 0
        monkeypatch.setattr(_cuda, "Registration", self.register)
        monkeypatch.setattr(_cuda, "pins_read_only", lambda device: pins_read_only)

    def register(self, address, size, read_only):
        if read_only and not self._pins_read_only:
            raise RuntimeError("operation not supported")
        if self.pinned + size > self.cap:
            raise RuntimeError("out of memory")
        registration = self._register(address, size, read_only)
        self.pinned += size
        weakref.finalize(registration, lambda: setattr(self, "pinned", self.pinned - size))
        return registration


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every token takes all experts, so no choice can tip."""
    shape = {"num_hidden_layers": LAYERS, "num_experts": 4, "num_experts_per_tok": 4, "tie_word_embeddings": False}
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", **shape)


def check(folder, **options):
    """Gives the start's account of its paths."""
    texts = random_texts((9, 6))
    expected = make_reference(folder, texts).exact
    with gpu_loop("cuda", folder, **PATHS, **options) as core:
        for mode in ("prefill batched", "decode batched"):
            assert (our_logprobs(core, texts, mode) - expected).abs().mean() < TOLERANCE, mode
        assert core.runner.executors.streamed_experts
        return "; ".join(core.info.paths)


def test_a_driver_that_pins_no_read_only_memory_loses_no_path(folder, monkeypatch, capsys):
    Driver(monkeypatch, pins_read_only=False)
    paths = check(folder)
    assert "by DMA from the arena" in paths and "pinned buffers" not in paths and "no experts are pulled" not in paths
    assert "cannot" not in capsys.readouterr().err


@pytest.mark.parametrize("pins_read_only", [True, False])
def test_a_cap_leaves_the_layers_that_fit_pinned(folder, monkeypatch, capsys, pins_read_only):
    monkeypatch.setattr(pinning, "SPARE_BYTES", 4096)
    driver = Driver(monkeypatch, pins_read_only)
    with gpu_loop("cuda", folder, **PATHS) as core:
        cap = driver.pinned - core.runner.executors.link.layout.layer(0).bytes
    driver.cap = cap + driver.pinned  # the closed core may still hold its table
    paths = check(folder, max_loras_per_batch=0)
    assert f"in {LAYERS - 2} of {LAYERS} layers" in paths  # one is over the cap, and one would take what is spared
    assert f"beyond {LAYERS - 2} of {LAYERS} layers (out of memory)" in capsys.readouterr().err


def test_a_cap_leaves_room_for_an_adapter(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(pinning, "SPARE_BYTES", 4096)
    driver = Driver(monkeypatch)
    with gpu_loop("cuda", folder, **PATHS) as core:
        cap = driver.pinned - 1
    driver.cap = cap + driver.pinned
    with gpu_loop("cuda", folder, **PATHS, max_lora_rank=16) as core:
        before = driver.pinned
        load(core, "tuned", random_lora(folder, rank=16, targets=r"experts\.").save(tmp_path / "adapter"))
        assert driver.pinned > before and f"in {LAYERS - 2} of {LAYERS} layers" in "; ".join(core.info.paths)


def test_nothing_pinned_still_serves(folder, monkeypatch, capsys):
    Driver(monkeypatch, cap=0)
    assert f"in 0 of {LAYERS} layers" in check(folder)
    assert "the embedding table takes GPU memory" in capsys.readouterr().err


def test_a_table_in_host_memory_takes_no_gpu_memory_and_follows_writes(monkeypatch):
    driver, device = Driver(monkeypatch), torch.device("cuda", 0)
    table, ids = torch.randn(1001, 130).bfloat16(), torch.tensor([1000, 0, 77], device=device)
    before = torch.cuda.memory_allocated()
    held = pinning.in_host_memory(table, device)
    assert held.device == device and torch.cuda.memory_allocated() == before and driver.pinned == table.nbytes
    assert torch.equal(held[ids].cpu(), table[ids.cpu()])
    held.copy_(-table)
    assert torch.equal(held[ids].cpu(), -table[ids.cpu()])
    del held
    assert driver.pinned == 0
