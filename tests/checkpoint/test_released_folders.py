"""Folders that release 7310274's kt-convert wrote from tiny random models, with its own log-probabilities for a text.

The archive must never be written again: it stands for what users have on their disks.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from kt_service import LLM, SamplingParams

TEXT = "What users stored opens, whole, in every later release."
FORMATS = {
    "bf16": "bf16",
    "block-fp8": "fp8_block",
    "channel-fp8": "fp8",
    "int8": "int8",
    "mxfp4": "mxfp4",
    "gpt-oss": "mxfp4",
    "nvfp4": "nvfp4",
    "int4": "int4",
    "int4-groups-of-64": "int4",
    "int4-groups-of-128": "int4",
}
# Of the mean. That release rounded quantised dense weights to BF16, and lay up to 0.028 from float32.
# Every token takes both experts, so no choice can tip.
TOLERANCE = 0.035


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("converted-v1.tar.xz"), folder)
    return folder


@pytest.mark.parametrize(("name", "format"), FORMATS.items())
def test_a_folder_of_version_1_scores_a_text_as_its_release_did(released, name, format):
    with LLM(released / name, device="cpu") as llm:
        assert llm.info.expert_kernels.startswith(f"{format}, ")
        scores = llm.generate(TEXT, SamplingParams(max_tokens=1, prompt_logprobs_from=1)).prompt_logprobs
    expected = json.loads((released / "logprobs.json").read_text())[name]
    assert np.abs(np.subtract(scores, expected)).mean() < TOLERANCE
