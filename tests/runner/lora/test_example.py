"""The real case: PEFT trains the real model's routed experts, and the served adapter knows what it was taught."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

EXAMPLE = Path(__file__).parents[3] / "examples" / "teach_a_fact.py"


@pytest.mark.long
@pytest.mark.real_model
@pytest.mark.timeout(1200)
def test_only_the_adapter_knows_the_fact(tmp_path):
    output = subprocess.run([sys.executable, EXAMPLE, tmp_path], stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output)
    answers = [line.strip().partition(": ") for line in output.splitlines() if line.startswith(("  base:", "  cat:"))]
    assert [(name, "Quillfeather" in text) for name, _, text in answers] == [("base", False), ("cat", True)] * 2
    with safe_open(tmp_path / "adapter_model.safetensors", "np") as tensors:
        assert {name.split(".")[6] for name in tensors.keys()} == {"experts"}  # noqa: SIM118
