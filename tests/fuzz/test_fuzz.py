"""Damaged input for each parser that we wrote. `make sanitize` runs these on the sanitized module."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.run import ASAN_CAP

# The cases of a quick run, and the outcomes that they must reach: a fuzzer that is always refused shows little.
TARGETS = {
    "arena_headers": (400, {"refused", "computed"}),
    "packed_adapters": (400, {"refused", "computed"}),
    "mailbox_headers": (400, {"refused", "answered", "not opened", "opened"}),
    "control_messages": (400, {"refused", "answered"}),
    "converted_files": (150, {"refused", "loaded"}),
    "gguf_files": (600, {"refused", "opened"}),
    "reply_streams": (1500, {"text", "broken call", "calls"}),
}
LONGER = 10


@pytest.mark.parametrize("is_long", [False, pytest.param(True, marks=pytest.mark.long)], ids=["quick", "long"])
@pytest.mark.parametrize("target", TARGETS)
def test_damaged_input_is_refused_or_harmless(target, is_long):
    quick, expected = TARGETS[target]
    first, count = (quick, LONGER * quick) if is_long else (0, quick)
    options = {name: f"{value}:{ASAN_CAP}" for name, value in os.environ.items() if name == "ASAN_OPTIONS"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.run", target, str(first), str(count)],
        cwd=Path(__file__).parents[2],
        env=os.environ | options | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    last_line = result.stdout.rstrip().rpartition("\n")[2]
    again = f"python -m tests.fuzz.run {target} {last_line.removeprefix('case ')} 1"
    assert result.returncode == 0, f"status {result.returncode}; repeat it with `{again}`\n{result.stderr[-6000:]}"
    assert json.loads(last_line).keys() >= expected
