"""An expert adapter's way from its folder to the Triton kernels, inside graphs that were recorded before it came."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support.adapters import random_lora
from tests.support.checkpoints import write_random_checkpoint
from tests.support.loops import load
from tests.support.parity import make_reference, our_logprobs, random_texts
from tests.support.simulated_gpu import every_gpu, gpu_loop

TOLERANCE = 0.02


@every_gpu
@pytest.mark.long
def test_adapted_and_base_rows_share_graphs_and_a_streamed_prefill(gpu, tmp_path, monkeypatch):
    """Every token takes all three experts, so no choice can tip, and one of the three is resident."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    small = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 3, "num_attention_heads": 2}
    folder = write_random_checkpoint(tmp_path / "model", "qwen3_moe", **small)
    lora, texts = random_lora(folder, rank=5, targets=r"experts\.", gain=2), random_texts((5, 4))
    base, merged = (make_reference(model, texts).exact for model in (folder, lora.save_merged(tmp_path / "merged")))
    expected = torch.cat([merged[:4], base[4:]])
    assert (merged - base)[:4].abs().mean() > 10 * TOLERANCE

    options = {"kt_num_gpu_experts": 1, "kt_gpu_prefill_token_threshold": 4, "max_running_requests": 2}
    with gpu_loop(gpu, folder, interpreted=True, cuda_graph_bs=[2], **options) as core:
        load(core, "tuned", lora.save(tmp_path / "adapter"))
        add = core.add
        with patch.object(core, "add", lambda request: add(replace(request, adapter={"0": "tuned"}.get(request.id)))):
            for mode in ("prefill batched", "decode batched"):
                assert (our_logprobs(core, texts, mode) - expected).abs().mean() < TOLERANCE, mode
        assert core.runner.graphs.replays and core.runner.executors.streamed_experts
