import json
from argparse import Namespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kt_service.bench import quality
from kt_service.common.settings import Settings
from tests.support.checkpoints import write_random_checkpoint


def measure(capsys, folder, text, tokens, **options):
    settings = Settings(model=str(folder), device="cpu", **options)
    quality.run(Namespace(settings=settings, text=text, tokens=tokens, output_tokens=2, json=True))
    return {row["format"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}


def test_perplexity_is_that_of_transformers_and_divergence_follows_precision(tmp_path, capsys):
    folder = write_random_checkpoint(tmp_path, "qwen3_moe")
    ids = torch.randint(32, 127, (1, 301), generator=torch.Generator().manual_seed(0))
    (tmp_path / "text").write_bytes(bytes(ids[0].tolist()))
    rows = measure(capsys, folder, tmp_path / "text", 4096, context_length=200, chunked_prefill_size=150)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    surprise = sum(model(window, labels=window).loss * (window.shape[1] - 1) for window in (ids[:, :201], ids[:, 200:]))
    assert rows["bf16"]["tokens"] == 300
    assert rows["bf16"]["perplexity"] == pytest.approx((surprise / 300).exp().item(), rel=0.005)
    bf16, int8, fp8, mxfp4 = (rows[format]["kl_from_bf16"] for format in ("bf16", "int8", "fp8", "mxfp4"))
    assert 0 == bf16 < int8 < fp8 < mxfp4


@pytest.mark.long
@pytest.mark.real_model
def test_eight_bit_formats_keep_the_real_models_perplexity(real_model, capsys):
    rows = measure(capsys, real_model, None, 4096)
    for format in ("int8", "fp8"):
        assert rows[format]["perplexity"] == pytest.approx(rows["bf16"]["perplexity"], rel=0.01)
