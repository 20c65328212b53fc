import json
import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[2] / "build/dev/kt-microbench"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="`make test` builds it")


def test_every_suite_checks_its_results_and_prints_json():
    small = ["--shape", "160,96,6,2", "--tokens", "1,20", "--seconds", "0.002", "--working-set-gb", "0.002"]
    output = subprocess.run(
        [PROGRAM, *small, "--set", "job_rows=32"], capture_output=True, text=True, check=True
    ).stdout
    lines = [json.loads(line) for line in output.splitlines()]
    assert {line["suite"] for line in lines} == {"kernels", "layer", "barrier", "mailbox", "limits"}
    layers = [line for line in lines if line["suite"] == "layer"]
    assert len(layers) == 14 * 2 * 2  # the other formats' groups do not fit this shape
    assert all(0 < line["rel_error"] < (0.02 if "q" in line["format"] else 0.004) for line in layers)


@pytest.mark.parametrize(("options", "count"), [([], 26), (["--formats", "q4_k+q6_k,iq2_s+int8+uint4"], 2)])
def test_a_layer_takes_every_format_and_mixes(options, count):
    small = ["--shape", "256,128,4,2", "--tokens", "3", "--seconds", "0.001", "--working-set-gb", "0.001"]
    lines = [json.loads(line) for line in subprocess.check_output([PROGRAM, "layer", *small, *options]).splitlines()]
    assert len({line["format"] for line in lines}) == count
    assert all(0 < line["rel_error"] < 0.02 for line in lines)


def test_an_unknown_option_prints_the_usage():
    result = subprocess.run([PROGRAM, "--fast", "1"], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("usage: kt-microbench")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--seconds", "0", "a positive number, not 0"),
        ("--seconds", "nan", "a positive number, not nan"),
        ("--tokens", "1,4k", "a positive integer, not 4k"),
        ("--working-set-gb", "1e-9", "at least 0.001"),
        ("--working-set-gb", "1e9", "less than the machine's memory"),
    ],
)
def test_an_impossible_number_is_refused(option, value, message):
    result = subprocess.run([PROGRAM, "barrier", option, value], capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr


def test_emulated_kernels_are_timed_only_when_named():
    def timed(*options):
        words = [PROGRAM, "kernels", "--formats", "int8", "--tokens", "1", "--seconds", "0.001", *options]
        return [json.loads(line)["isa"] for line in subprocess.check_output(words).splitlines()]

    assert timed("--isa", "emulated_amx") == ["emulated_amx"]
    assert not any(isa.startswith("emulated") for isa in timed())
