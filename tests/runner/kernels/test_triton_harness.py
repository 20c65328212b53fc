import pytest
import torch
import triton
import triton.language as tl

from tests.runner.kernels.triton_harness import compiled_for, every_target, interpreted, machine_code, resources


@triton.jit
def _halve(x):
    return x * 0.5


@triton.jit
def _squares(x, out, repeats, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for repeat in range(repeats):
        rounded = tl.load(x + repeat * SIZE * SIZE + places).to(tl.bfloat16)
        total = tl.dot(_halve(rounded * rounded), rounded, total)
    tl.store(out + places, total - total.max(1)[:, None])


def test_bf16_is_rounded_and_multiplied_as_by_torch(triton_device):
    x = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).to(triton_device)
    out = torch.empty(16, 16, device=triton_device)
    _squares[(1,)](x, out, 2, 16)
    total = ((x.bfloat16().square() / 2).double() @ x.bfloat16().double()).sum(0).float()
    torch.testing.assert_close(out, total - total.amax(1, keepdim=True))


def test_new_tensors_are_poisoned_and_stray_loads_fail():
    with interpreted():
        out = torch.empty(16, 16)
        assert out.isnan().all()
        with pytest.raises(AssertionError, match="outside its tensors"):
            _squares[(1,)](torch.zeros(255), out, 1, 16)


@every_target
def test_launches_are_compiled_after_they_were_interpreted(target):
    x = torch.zeros(2, 16, 16)
    with interpreted():
        _squares[(1,)](x, x, 2, 16)
    with compiled_for(target) as kernels:
        _squares[(1,)](x, x, 2, 16)
        _squares[(1,)](x, x, 3, 16)
    (kernel,) = kernels
    assert f".target sm_{target}" in kernel.asm["ptx"] and "HMMA" in machine_code(kernel)
    assert resources(kernel)["REG"] > 0
