import json
from argparse import Namespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kt_service.bench import quality
from kt_service.common.settings import Settings
from tests.support.checkpoints import write_random_checkpoint

DENSE, CACHE = "--dense-format int8", "--kv-cache-dtype fp8_e4m3"


def measure(capsys, folder, text, tokens, **options):
    settings = Settings(model=str(folder), device="cpu", **options)
    quality.run(Namespace(settings=settings, text=text, tokens=tokens, output_tokens=2, json=True))
    return {row["options"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}


def test_perplexity_is_that_of_transformers_and_divergence_follows_precision(tmp_path, capsys):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe")
    ids = torch.randint(32, 127, (1, 301), generator=torch.Generator().manual_seed(0))
    (tmp_path / "text").write_bytes(bytes(ids[0].tolist()))
    rows = measure(capsys, folder, tmp_path / "text", 4096, context_length=200, chunked_prefill_size=150)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    surprise = sum(model(window, labels=window).loss * (window.shape[1] - 1) for window in (ids[:, :201], ids[:, 200:]))
    assert rows[""]["tokens"] == 300
    assert rows[""]["perplexity"] == pytest.approx((surprise / 300).exp().item(), rel=0.005)
    int8, fp8, mxfp4 = (rows[f"--expert-format {format}"]["kl_from_bf16"] for format in ("int8", "fp8", "mxfp4"))
    assert 0 == rows[""]["kl_from_bf16"] < int8 < fp8 < mxfp4
    dense, cache, both = (rows[options]["kl_from_bf16"] for options in (DENSE, CACHE, f"{DENSE} {CACHE}"))
    assert 0 < dense < min(cache, both) and cache != both
    assert 0 == rows[""]["perplexity_error"] < rows[DENSE]["perplexity_error"] < rows[CACHE]["perplexity_error"]


def test_options_that_are_given_are_each_compared_with_the_exact_model(tmp_path, capsys):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe")
    rows = measure(capsys, folder, None, 40, expert_format="int8", kv_cache_dtype="fp8_e4m3")
    assert {options: row["format"] for options, row in rows.items()} == {
        "": "bf16",
        "--expert-format int8": "int8",
        CACHE: "bf16",
    }


@pytest.mark.long
@pytest.mark.real_model
def test_eight_bit_formats_keep_the_real_models_perplexity(real_model, capsys):
    rows = measure(capsys, real_model, None, 4096)
    for options in ("--expert-format int8", "--expert-format fp8", DENSE):
        assert rows[options]["perplexity"] == pytest.approx(rows[""]["perplexity"], rel=0.01)
