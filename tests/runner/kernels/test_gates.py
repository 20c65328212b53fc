import pytest
import torch

from kt_service.runner.kernels import delta_net as reference
from kt_service.runner.kernels.gpu import delta_net as gpu
from tests.runner.kernels.triton_harness import compiled_for, every_target


def strided_gate(rows, width):
    return (torch.randn(rows, width + 5) * 40 ** torch.rand(rows, 1))[:, 5:]


def assert_rounds(out, exact):
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.cpu().double(), exact, rtol=2**-8 + 1e-4, atol=1e-20)


@pytest.mark.parametrize("kernels", [reference, gpu], ids=["torch", "triton"])
def test_the_sigmoid_gate(kernels, triton_device):
    torch.manual_seed(0)
    x, gate = torch.randn(3, 1100).bfloat16(), strided_gate(3, 1100)
    out = kernels.sigmoid_gate(x.to(triton_device), gate.to(triton_device))
    assert_rounds(out, x.double() / (1 + (-gate.double()).exp()))


@every_target
def test_it_compiles(target):
    gate = torch.empty(2, 12288)[:, -4096:]
    with compiled_for(target) as kernels:
        gpu.sigmoid_gate(torch.empty(2, 4096, dtype=torch.bfloat16), gate)
    assert len(kernels) == 1
