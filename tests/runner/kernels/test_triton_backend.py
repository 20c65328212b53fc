"""The Triton backend as a whole: how it is chosen, and models on its interpreted kernels."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
import triton

from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.runner.kernels import choose_backend
from tests.support.checkpoints import write_random_checkpoint
from tests.support.parity import check_interpreted, make_reference, random_texts
from tests.support.releases import write_release, write_twin

GPU = torch.device("cuda", 0)
TRITON = Settings(model="", gpu_kernels="triton")
BROKEN_DRIVER = Mock(get_current_target=Mock(side_effect=RuntimeError("no gcc")))


def test_it_is_chosen_by_its_flag(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", Mock())
    kernels = choose_backend(GPU, TRITON)
    assert (kernels.name, kernels.device) == ("triton", GPU)
    assert choose_backend(GPU, Settings(model="", gpu_kernels="torch")).name == "torch"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: m.setitem(sys.modules, "triton", None), "pip install 'triton>=3.6'"),
        (lambda m: m.setattr(triton, "__version__", "3.5.1"), "found triton 3.5.1"),
        (lambda m: m.setattr(triton.runtime.driver, "_active", BROKEN_DRIVER), "no gcc.*C compiler"),
    ],
)
def test_an_obstacle_is_named_with_its_cure(monkeypatch, spoil, message):
    spoil(monkeypatch)
    with pytest.raises(StartError, match=f"{message}.*--gpu-kernels torch"):
        choose_backend(GPU, TRITON)


def test_it_is_refused_on_the_cpu():
    with pytest.raises(StartError, match="needs a GPU"):
        choose_backend(torch.device("cpu"), TRITON)


def test_the_other_backends_do_without_triton():
    code = "import sys; sys.modules['triton'] = None; import kt_service.runner.core.engine_core"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.long
def test_a_whole_model_in_fp8(tmp_path):
    original = write_random_checkpoint(tmp_path / "original", "qwen3_moe")
    twin = write_twin(original, tmp_path / "twin", write_release(original, tmp_path / "release", "block fp8"))
    check_interpreted(tmp_path / "release", make_reference(twin, random_texts((9, 5, 7))))


@pytest.mark.long
def test_a_whole_model_with_windows_and_sinks(tmp_path):
    folder = write_random_checkpoint(tmp_path, "gpt_oss")
    reference = make_reference(folder, random_texts((2, 75, 17)))
    check_interpreted(folder, reference, ["prefill batched"], chunked_prefill_size=50)
