"""The CUDA module, built as `pip install .` builds it. CUDACXX names another nvcc than the one on the PATH."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import triton

NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc"))

pytestmark = [pytest.mark.long, pytest.mark.skipif(not NVCC, reason="needs nvcc")]


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def architectures_built(folder):
    root = Path(__file__).parents[3]
    output_of("cmake", "-S", root, "-B", folder, "-GNinja", f"-DPython_EXECUTABLE={sys.executable}")
    output_of("cmake", "--build", folder, "--target", "_cuda")
    [module] = folder.glob("_cuda.*.so")
    listing = output_of(triton.knobs.nvidia.cuobjdump.path, "--list-elf", module)
    return {int(number) for number in re.findall(r"\.sm_(\d+)\.cubin", listing)}


def test_the_default_is_every_gpu_that_can_serve_and_no_older_one(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDAARCHS", raising=False)
    known = {int(number) for number in re.findall(r"sm_(\d+)", output_of(NVCC, "--list-gpu-code"))}
    built = architectures_built(tmp_path)
    assert min(built) == 80  # whose code also runs on 8.6 and 8.9
    assert built >= known & {90, 100, 120}
    assert architectures_built(tmp_path) == built  # `make build` configures the same folder again


def test_the_architectures_can_be_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAARCHS", "86")
    assert architectures_built(tmp_path) == {86}
