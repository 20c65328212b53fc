import pytest
import torch

from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from tests.support.checkpoints import write_random_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("kt_service.sidecar.speed.MAX_CALLS", 3)
    monkeypatch.setattr("kt_service.runner.plan.probes.GPU_BYTES", 1 << 20)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Makes the plan see a GPU with so many GiB free. What it would put there stays on the CPU."""

    def kernels(device, settings):
        return (TritonBackend if settings.gpu_kernels == "triton" else TorchBackend)(torch.device("cpu"))

    def pretend(gib):
        monkeypatch.setattr("kt_service.runner.plan.budget.choose_device", lambda name: torch.device("cuda", 0))
        monkeypatch.setattr("kt_service.runner.plan.budget.choose_backend", kernels)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(gib * 2**30), int(gib * 2**30)))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Pretended GPU")

    return pretend
