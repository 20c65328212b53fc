"""Each backend's products with MLA's `up`, whole or in a GGUF's halves, against float64."""

from contextlib import closing
from itertools import product

import pytest
import torch

from kt_service.common.settings import Settings
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.latent_up import Halves, LatentUp
from kt_service.runner.kernels.torch_backend import TorchBackend
from tests.runner.kernels.stacks import random_stack
from tests.runner.kernels.triton_harness import compiled_for, every_target, resources
from tests.support.reference import assert_close

HEADS = 3
CASES = {  # rank, nope and value; then the encoding of the whole, or those of the halves
    "whole": (256, 96, 32, ["q4_k"]),
    "whole fp8": (160, 32, 48, ["fp8_block"]),
    "ragged": (160, 40, 24, ["q8_0"]),
    "halves": (256, 160, 96, ["q5_0", "q6_k"]),
    "glm-4.7-flash": (512, 192, 256, ["q5_0", "q4_k"]),
    "one half in bf16": (96, 32, 24, ["int8", "bf16"]),
}
QUICK = {("whole", 1), ("whole fp8", 2), ("ragged", 70), ("halves", 2)}


def random_up(rank, nope, value, formats, heads=HEADS):
    """As it is read, and its values as [heads, nope + value, rank]."""
    if len(formats) == 1:
        (up,), values = random_stack(rank, [(formats[0], heads * (nope + value))])
        return up, values.unflatten(0, (heads, -1))
    ((keys,), of_keys), ((values,), of_values) = (
        random_stack(depth, [(format, heads * rows)])
        for format, depth, rows in zip(formats, (nope, rank), (rank, value), strict=True)
    )
    return Halves(keys, values), torch.cat((of_keys.view(heads, rank, nope).mT, of_values.view(heads, value, rank)), 1)


def check(kernels, case, tokens, dtype):
    torch.manual_seed(0)
    (rank, nope, *_), (stored, exact) = CASES[case], random_up(*CASES[case])
    up = kernels.operation(LatentUp)(kernels, stored, HEADS, nope)
    q = torch.randn(tokens, HEADS, nope + 16).to(kernels.device)[..., :nope]
    latents = torch.randn(tokens, HEADS, rank).to(kernels.device, dtype)
    for multiply, x, equation, weights in (
        (up.absorb, q, "thn,hnr->thr", exact[:, :nope]),
        (up.values, latents, "thr,hvr->thv", exact[:, nope:]),
        (up.expand, latents[:, 0], "tr,hor->tho", exact),
    ):
        expected = torch.einsum(equation, x.cpu().double(), weights)
        out = torch.full(expected.shape, torch.nan, dtype=dtype, device=kernels.device)
        multiply(x, out)
        assert_close(out.cpu().double().flatten(0, 1).numpy(), expected.flatten(0, 1).numpy(), 0.015)


@pytest.mark.parametrize("case", CASES)
def test_on_the_host(case):
    check(TorchBackend(torch.device("cpu")), case, 5, torch.float32)
    with closing(CpuBackend(Settings(model=""))) as kernels:
        check(kernels, case, 5, torch.float32)


@pytest.mark.parametrize(
    ("case", "tokens"),
    [
        pytest.param(case, tokens, marks=[pytest.mark.long] * ((case, tokens) not in QUICK))
        for case, tokens in product(CASES, (1, 2, 70))
    ],
)
def test_on_triton(triton_device, case, tokens):
    check(TritonBackend(triton_device), case, tokens, torch.bfloat16)


@pytest.mark.long
@every_target
def test_packed_halves_compile_without_spills(target):
    kernels = TritonBackend(torch.device("cpu"))
    up = kernels.operation(LatentUp)(kernels, random_up(512, 128, 128, ["q8_0", "q4_k"], heads=2)[0], 2, 128)
    with compiled_for(target) as compiled:
        for tokens in (1, 100):
            latents = torch.empty(tokens, 2, 512, dtype=torch.bfloat16)
            up.absorb(torch.empty(tokens, 2, 192)[..., :128], latents)
            up.expand(latents[:, 0], latents.new_empty(tokens, 2, 256))
    assert not any(resources(kernel)["STACK"] for kernel in compiled)
