"""Views of some of a matrix's rows, in each backend's forms."""

from contextlib import closing

import pytest
import torch

from kt_service.common.settings import Settings
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from tests.runner.kernels.stacks import random_stack
from tests.runner.kernels.test_packed_matrices import random_inputs
from tests.support.reference import BLOCK_BOUND, assert_close

DEPTH, ROWS = 256, 213
QUICK = ("bf16", "fp8_block", "q6_k")
FORMATS = (*QUICK, "fp8", "int8", "nvfp4", "mxfp4", "q8_0", "q4_k")
every_format = pytest.mark.parametrize(
    "format", [pytest.param(it, marks=[pytest.mark.long] * (it not in QUICK)) for it in FORMATS]
)


def check_views(kernels, format, bound):
    parts, values = random_stack(DEPTH, [(format, ROWS)])
    matrix = kernels.load_matrix(parts)
    for rows, tokens in (range(64, 128), 1), (range(192, ROWS), 1), (range(128, 149), 3):
        x = random_inputs(tokens, DEPTH)
        ours = kernels.linear(x.to(kernels.device), kernels.view_rows(matrix, rows))
        assert_close(ours.cpu().numpy(), (x.double() @ values[rows.start : rows.stop].T).numpy(), bound)


@every_format
def test_in_torch_and_on_the_cpu(format):
    check_views(TorchBackend(torch.device("cpu")), format, 0.004)
    with closing(CpuBackend(Settings(model="", device="cpu", kt_cpuinfer=1))) as kernels:
        check_views(kernels, format, BLOCK_BOUND)


@every_format
def test_in_triton(triton_device, format):
    check_views(TritonBackend(triton_device), format, 0.004)


def test_the_cpus_view_follows_an_update_and_stays_within_the_matrix():
    with closing(CpuBackend(Settings(model="", device="cpu", kt_cpuinfer=1))) as kernels:
        (part,), values = random_stack(DEPTH, [("bf16", ROWS)])
        matrix, x = kernels.load_matrix([part]), random_inputs(1, DEPTH)
        view = kernels.view_rows(matrix, range(64, 100))
        part.codes[:] = -part.codes
        matrix[0].copy_from(kernels.load_matrix([part])[0])
        assert_close(kernels.linear(x, view).numpy(), (x.double() @ -values[64:100].T).numpy())
        for rows in range(16, 64), range(192, ROWS + 1):
            with pytest.raises(ValueError, match="multiple of 64"):
                kernels.view_rows(matrix, rows)
