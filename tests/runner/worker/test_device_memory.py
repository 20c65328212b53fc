"""--gpu-memory counts what the driver says that the process holds."""

import os
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from kt_service.bench.shaped import shaped
from kt_service.bench.trials import time_round, trial_core
from kt_service.common.settings import Settings
from kt_service.runner.worker import device_memory, driver_memory
from kt_service.runner.worker.device_memory import MARGIN_BYTES, GpuMemory
from kt_service.runner.worker.driver_memory import own_memory_reader
from kt_service.runner.worker.memory import CUDA_CONTEXT_BYTES, GIB, LATE_BYTES, SPARED_BYTES
from kt_service.sidecar.preflight import find_servable_model

GPU, TOTAL = torch.device("cuda", 0), 16 * GIB


@pytest.fixture
def card(monkeypatch):
    """A card on which torch, CUDA itself, the regions and other programs hold so many bytes."""
    card = SimpleNamespace(torch=2 * GIB, cuda=GIB, mapped=0, others=GIB, share=1.0, tells=True, idle=0)

    def own():
        return card.torch + card.idle + card.cuda + card.mapped

    monkeypatch.setattr(device_memory, "own_memory_reader", lambda device: lambda: own() if card.tells else None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (TOTAL - own() - card.others, TOTAL))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: card.torch + card.idle)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(card, "idle", 0))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: card.share)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: setattr(card, "share", share))
    return card


def opened(gpu_memory):
    memory = GpuMemory(GPU, Settings(model="", gpu_memory=gpu_memory))
    memory.allow(0, 1)
    memory.trim(is_at_rest=True)
    return memory


def test_the_pool_and_torch_give_way_to_what_cuda_really_takes(card):
    with closing(opened(12)) as memory:
        assert memory.size(0) == 9 * GIB - MARGIN_BYTES
        card.cuda, card.mapped, card.torch, card.others = 2 * GIB, 5 * GIB, 3 * GIB, 2 * GIB
        assert memory.size(card.mapped) == 8 * GIB - MARGIN_BYTES and memory.temporary_bytes() == GIB
        memory.cap_torch(card.mapped, coming=GIB)
        assert card.share * TOTAL == 4 * GIB - MARGIN_BYTES
    assert card.share == 1


def test_torchs_idle_blocks_go_back_before_the_weights_come_and_after_they_have_gone(card):
    card.idle = 8 * GIB
    with closing(GpuMemory(GPU, Settings(model=""))):
        assert torch.cuda.mem_get_info(GPU)[0] == 12 * GIB
        card.torch, card.idle = 0, card.torch
    assert torch.cuda.mem_get_info(GPU)[0] == 14 * GIB


@pytest.mark.parametrize("gpu_memory", [None, 16])
def test_other_programs_keep_some_room_and_what_they_take(card, gpu_memory):
    memory = opened(gpu_memory)
    assert memory.size(0) == 12 * GIB - SPARED_BYTES - MARGIN_BYTES
    card.others += 3 * GIB
    assert memory.size(0) == 9 * GIB - SPARED_BYTES - MARGIN_BYTES


def test_a_driver_that_does_not_tell_gets_an_allowance_and_a_warning(card, capsys):
    card.tells = False
    assert opened(12).size(0) == 10 * GIB - CUDA_CONTEXT_BYTES - LATE_BYTES - MARGIN_BYTES
    assert "counts CUDA by estimate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ours", "expected"), [(os.getpid(), GIB), (7, GIB), (None, None)], ids=["own", "host", "none"]
)
def test_the_process_is_found_by_its_id_or_by_what_it_takes(monkeypatch, ours, expected):
    sizes = {3: 5 * GIB} | ({ours: GIB} if ours else {})

    class Probe:
        def __init__(self, device, size, piece):
            self.size = size * bool(ours)

        def resize(self, size):
            sizes[ours or 3] += self.size

        def __del__(self):
            sizes[ours or 3] -= self.size

    monkeypatch.setattr(driver_memory, "_process_reader", lambda device: sizes.copy)
    monkeypatch.setattr("kt_service._cuda", SimpleNamespace(AddressRange=Probe), raising=False)
    assert own_memory_reader(GPU)() == expected


@pytest.mark.gpu
@pytest.mark.long
def test_a_model_fills_gpu_memory_and_never_passes_it(monkeypatch):
    torch.cuda.mem_get_info(GPU)
    read, peaks, resize = own_memory_reader(GPU), [], device_memory.GpuRegion.resize
    monkeypatch.setattr(device_memory.GpuRegion, "resize", lambda *args: (resize(*args), peaks.append(read())))
    bound = read() / GIB + 3  # earlier tests have left kernels loaded
    settings = Settings(model=None, expert_format="int8", gpu_memory=bound, max_running_requests=2)
    with shaped(settings, "qwen3-30b", 5) as settings, trial_core(settings, find_servable_model(settings)) as core:
        resident = core.runner.executors.resident
        most = resident.capacity
        for batch, tokens in ((1, 8192), (2, 700)):
            time_round(core, batch, tokens, output_tokens=1, seed=0)
            peaks.append(read())
            assert resident.capacity < most
        time_round(core, 1, 8, output_tokens=100, seed=0)
        assert core.runner.plan.pool_bytes and resident.capacity > most - GIB / 8
    assert bound - 0.5 < max(peaks) / GIB <= bound


@pytest.mark.gpu
@pytest.mark.long
def test_a_closed_core_gives_a_fixed_bank_back_to_the_driver():
    options = {"kt_gpu_experts_ratio": 1.0, "max_loras_per_batch": 0, "cuda_graph_bs": [1], "skip_server_warmup": True}
    settings = Settings(model=None, expert_format="int4", gpu_memory=24, **options)
    with shaped(settings, "qwen3-30b", 2) as settings, trial_core(settings, find_servable_model(settings)) as core:
        time_round(core, 1, 8, output_tokens=2, seed=0)
        bank, held = core.runner.executors.resident.capacity, torch.cuda.memory_reserved(GPU)
    assert held - torch.cuda.memory_reserved(GPU) >= bank > GIB / 2
