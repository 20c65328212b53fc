import gc
import logging
import os
from pathlib import Path

import pytest

import kt_service
from kt_service.common.logs import log_to_stderr

REAL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

log_to_stderr()  # as the commands do

if modules := os.environ.get("KT_TEST_MODULES"):  # a sanitized build
    kt_service.__path__.insert(0, modules)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here stays, and the collector would walk it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure() -> None:
    gc.unfreeze()  # or Triton's bindings report leaks at the exit


def pytest_runtest_setup(item: pytest.Item) -> None:
    logging.getLogger("kt_service").propagate = True  # for caplog
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        torch.cuda.empty_cache()  # or a lasting small tensor may pin a large block that the last test has freed


@pytest.fixture(scope="session")
def real_model() -> Path:
    from kt_service.checkpoint.hub import find_model

    return find_model(REAL_MODEL, "auto")


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request: pytest.FixtureRequest):
    """Where a test puts the tensors that it gives to Triton kernels."""
    import torch

    from tests.runner.kernels.triton_harness import interpreted

    if request.param == "cuda":
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with interpreted():
            yield torch.device("cpu")
