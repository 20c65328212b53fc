"""Qwen3.8-Flash-Next and Qwen4 against transformers, on random checkpoints in the layouts of their releases."""

import pytest

from tests.runner.models.qwen4 import write_qwen4
from tests.support.parity import check_family, every_runner, make_reference, random_texts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_qwen4(tmp_path_factory.mktemp("bf16"))


@pytest.fixture(scope="module")
def reference(folder):
    return make_reference(folder, random_texts())


@every_runner
def test_the_bf16_release(folder, reference, runner):
    check_family(folder, reference, runner)
