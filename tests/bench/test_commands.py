import json
import subprocess
import sys

import numpy as np
import pytest

from kt_service.bench.inputs import save_trace
from kt_service.cli.bench import main
from tests.support.checkpoints import write_random_checkpoint
from tests.support.simulated_gpu import simulated_gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


def bench(*words):
    return subprocess.run(
        [sys.executable, "-m", "kt_service.cli.bench", *map(str, words)], capture_output=True, text=True
    )


def lines(*words):
    result = bench(*words, "--json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_model_takes_the_servers_flags(folder):
    flags = ["--device", "cpu", "--isa", "avx2", "--chunked-prefill-size", 32, "--load-format", "dummy"]
    [line] = lines("model", folder, "--prompt-tokens", 40, "--output-tokens", 4, "--batch", 3, *flags)
    assert line["prefill_tok_s"] > 0 and line["decode_tok_s"] > 0
    assert "avx2" in line["expert_kernels"] and line["batch"] == 3


@pytest.mark.long
def test_model_refuses_what_does_not_fit(folder):
    result = bench("model", folder, "--prompt-tokens", 100, "--context-length", 64)
    assert result.returncode == 1
    assert "raise --context-length" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.long
def test_mixer_times_each_case_of_one_layer(folder):
    cases = lines("mixer", folder, "--layer", 1, "--tokens", "1,20", "--context", 40, "--kt-cpuinfer", 1)
    assert [(case["mixer"], case["tokens"]) for case in cases] == [("Attention", 1), ("Attention", 20)]
    assert all(case["ms"] > 0 and case["kernels"].endswith("1 threads") for case in cases)
    assert "--layer must be from 0 to" in bench("mixer", folder, "--layer", 99).stderr


@pytest.mark.long
def test_memory_counts_every_process(folder):
    [line] = lines("memory", folder, "--prompt-tokens", 40, "--device", "cpu", "--kt-cpuinfer", 1)
    assert line["peak_pss_mib"] > 100  # torch alone, which only the runner loads


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_plan_puts_each_prediction_beside_its_measurement(folder, device):
    flags = ["--prompt-tokens", "40,80", "--output-tokens", 4, "--rounds", 1, "--device", device]
    figures = {line["figure"]: line for line in lines("plan", folder, *flags, "--gpu-kernels", "torch")}
    assert all(figures[name]["ratio"] > 0 for name in ("ram_mib", "decode_tok_s", "prefill_80_tok_s"))
    assert figures["cache_tokens"]["ratio"] == 1 and ("gpu_mib" in figures) == (device == "cuda")


@pytest.mark.long
def test_limits():
    [line] = lines("limits", "--threads", 1)
    assert line["threads"] == 1 and line["dram_gb_per_s"] > 0
    assert {"amx_bf16_tflops", "pcie_gb_per_s"} < set(line)


def test_experts_prints_a_checked_line_for_each_cell():
    small = ["--shape", "granite-1b", "--working-set-gb", 0.05, "--seconds", 0.01]
    cells = lines("experts", *small, "--formats", "bf16,FP8,int8,mxfp4,nvfp4,int4", "--tokens", "1,40")
    assert [(cell["format"], cell["tokens"]) for cell in cells][2:4] == [("fp8", 1), ("fp8", 40)]
    assert len(cells) == 12
    assert all(0 < cell["rel_error"] < 0.004 for cell in cells)
    assert cells[0]["gb_per_s"] == pytest.approx(8 * 3 * 1024 * 512 * 2 / cells[0]["us"] / 1e3, abs=0.1)


def test_experts_takes_a_format_for_each_matrix():
    small = ["--shape", "granite-1b", "--working-set-gb", 0.02, "--seconds", 0.01, "--tokens", 1]
    cells = lines("experts", *small, "--formats", "Q4_K+q6_k,iq2_xxs+uint4+iq3_s")
    for cell, bits in zip(cells, [2 * 4.625 + 6.625, 2.125 + 4.75 + 3.5], strict=True):
        assert cell["gb_per_s"] == pytest.approx(1024 * 512 * bits / cell["us"] / 1e3, abs=0.1)
        assert 0 < cell["rel_error"] < 0.02


def test_experts_times_adapters_beside_the_base_model():
    small = ["--shape", "granite-1b", "--working-set-gb", 0.05, "--seconds", 0.01, "--formats", "bf16"]
    one, many = lines("experts", *small, "--tokens", "1,9", "--adapters", 2, "--lora-rank", 32)
    assert one["bytes_allow"] == round(1024 * 512 / (1024 * 512 + 32 * (1024 + 512)), 3) > many["bytes_allow"]
    assert many["adapter_share"] == pytest.approx(many["us"] / many["adapter_us"], abs=0.002)


@pytest.mark.long
def test_the_experts_table_gives_each_cells_share():
    result = bench("experts", "--shape", "granite-1b", "--working-set-gb", 0.05, "--seconds", 0.01, "--formats", "int8")
    assert result.stdout.count("% of ") == 3


@pytest.mark.long
def test_load_needs_a_converted_folder(folder, tmp_path):
    assert "make one with kt-convert" in bench("load", folder).stderr
    subprocess.run([sys.executable, "-m", "kt_service.cli.convert", folder, tmp_path / "out"], check=True)
    [line] = lines("load", tmp_path / "out", "--rounds", 1)
    assert set(line) == {"load_gb_per_s", "one_reader_gb_per_s", "16_readers_gb_per_s"}


@pytest.mark.long
def test_a_shape_runs_on_uniform_routing_and_counts_the_bytes_that_it_reads():
    small = ["--layers", 1, "--prompt-tokens", 3, "--output-tokens", 3, "--rounds", 1, "--context-length", 64]
    [line] = lines("model", "--shape", "qwen3-30b", "--expert-format", "fp8", "--device", "cpu", "--limits", *small)
    assert line["routing"] == "uniform" and line["expert_kernels"].startswith("fp8")
    assert line["decode_gb_per_s"] == pytest.approx(line["decode_tok_s"] * 8 * 3 * 2048 * 768 / 1e9, rel=0.1, abs=0.01)
    assert line["us_outside_engine_per_layer"] > 0 and line["handoff_us"] > 0 and line["decode_share_of_limit"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either a MODEL or a --shape"),
        (["--shape", "qwen3-30b", "--layers", 49], "at most the 48"),
        (["--shape", "qwen3-30b", "--layers", 1, "--routing", __file__], "record one with kt-bench routing"),
    ],
)
def test_model_names_what_is_wrong_with_a_shape(words, message):
    result = bench("model", *words)
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.long
def test_recorded_routing_replays_and_gives_hit_rates(folder, tmp_path):
    trace = tmp_path / "trace"
    assert lines("routing", folder, "--tokens", 300, "--output", trace) == [{"tokens": 300, "layers": 3, "top_k": 5}]
    half, _, whole, _ = lines("resident", folder, "--learn", trace, "--replay", trace, "--percent", "50,100")
    assert 0.5 < half["hit_rate"] < whole["hit_rate"] == 1
    [line] = lines("model", folder, "--routing", trace, "--prompt-tokens", 9, "--output-tokens", 2, "--rounds", 1)
    assert line["routing"] == str(trace)


def test_a_trace_alone_gives_the_hit_rates_of_its_second_half(tmp_path):
    """The first half chooses at random, and the second always the same 2 of a layer's 16 experts."""
    trace = np.random.default_rng(0).random((80, 3, 16)).argsort()[..., :2]
    trace[40:] = 5, 9
    save_trace(path := tmp_path / "trace", trace, 16)
    tiny, enough = lines("resident", "--replay", path, "--percent", "2,25")
    assert (tiny["percent"], enough["percent"]) == (2, 25)
    assert tiny["hit_rate"] <= 1 / 6 and 0.9 < enough["hit_rate"] < 1 and 0 < enough["kept_share"] <= 0.5


def test_a_trace_of_fewer_layers_is_repeated_and_decoded_to_its_end(folder, tmp_path):
    save_trace(path := tmp_path / "trace", np.random.default_rng(0).random((12, 2, 7)).argsort()[..., :5], 7)
    [line] = lines("model", folder, "--routing", path, "--prompt-tokens", 9, "--output-tokens", 99, "--rounds", 2)
    assert line["output_tokens"] == 5 and line["resident_gib"] == line["hit_rate"] == 0


@pytest.mark.long
@pytest.mark.parametrize("benchmark", ["model", "resident"])
def test_a_trace_is_decoded_through_the_cache_of_a_simulated_gpu(folder, tmp_path, monkeypatch, capsys, benchmark):
    """Every token chooses the same 5 experts of 7, for which there is room."""
    save_trace(path := tmp_path / "trace", np.tile(np.arange(2, 7), (12, 2, 1)), 7)
    words = {
        "model": ["--routing", path, "--prompt-tokens", 9, "--rounds", 2, "--kt-num-gpu-experts", 5],
        "resident": ["--learn", path, "--replay", path, "--percent", 72, "--decode"],
    }[benchmark]
    words += ["--device", "cpu", "--gpu-kernels", "triton", "--context-length", 64, "--cuda-graph-bs", 1, "--json"]
    monkeypatch.setattr(sys, "argv", ["kt-bench", benchmark, *map(str, [folder, *words])])
    with simulated_gpu():
        main()
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert found and all(line["hit_rate"] == 1 and line["decode_tok_s"] > 0 for line in found)
    assert not any(line.get("cpu_experts_per_token") for line in found)
