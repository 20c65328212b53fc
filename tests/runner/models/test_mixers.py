"""What the mixers owe drafts and draft heads, beside their results."""

import json
from dataclasses import replace
from importlib.resources import files

import pytest
import torch

from kt_service.checkpoint.weights import open_checkpoint
from kt_service.common.settings import Settings
from kt_service.runner.kernels.cpu.backend import CpuBackend
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.layers.attention import GatedAttention
from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_model
from kt_service.runner.scheduler.groups import FULL, STATE
from tests.runner.kernels.batches import batch_of
from tests.support.checkpoints import write_config


@pytest.fixture
def checkpoint(tmp_path):
    config = json.loads((files("kt_service.bench") / "shapes/qwen3.5-35b.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 4, "hidden_size": 64, "vocab_size": 64, "num_attention_heads": 4}
    return open_checkpoint(write_config(tmp_path, config), "dummy")


def test_only_drafts_make_a_state_page_larger(checkpoint):
    plain, drafting = (
        load_model(Loader(checkpoint, TorchBackend(torch.device("meta")), max_drafts=most)).layers[0].mixer.page_bytes
        for most in (0, 7)
    )
    assert plain == {STATE: 4 * (4 * 8192 + 32 * 128 * 128)}
    assert 1.2 < drafting[STATE] / plain[STATE] < 1.21


def check_last_tokens(checkpoint, kernels):
    torch.manual_seed(0)
    mixer, device = GatedAttention(Loader(checkpoint, kernels), 3), kernels.device
    table, x = torch.randperm(6).view(3, 2).to(device), torch.randn(26, 64).bfloat16().to(device)
    paged, results = batch_of(table, [0, 0, 0], [18, 1, 7]), []
    batch = ForwardBatch(paged.positions, paged.positions, {FULL: paged}, None)
    for reads_last in (False, True):
        caches = [pages.fill_(torch.nan) for _, pages in mixer.allocate({FULL: 6})]
        results.append((mixer(x, replace(batch, reads_last=reads_last)), caches))
    (whole, expected), (last, caches) = results
    rows = [17, 18, 25]
    assert ((last[rows] - whole[rows]).norm(dim=1) < 0.01 * whole[rows].norm(dim=1)).all()
    assert last.any(1).nonzero().flatten().tolist() == rows
    torch.testing.assert_close(caches, expected, rtol=0, atol=0, equal_nan=True)


def test_attention_caches_every_token_and_attends_only_for_the_last_if_asked(checkpoint):
    check_last_tokens(checkpoint, TorchBackend(torch.device("cpu")))
    check_last_tokens(checkpoint, CpuBackend(Settings(model="")))


@pytest.mark.long
def test_the_same_in_triton(checkpoint, triton_device):
    check_last_tokens(checkpoint, TritonBackend(triton_device))
