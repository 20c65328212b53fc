"""What every backend makes of a value that it caches in FP8, against ml_dtypes."""

import numpy as np
import torch
from ml_dtypes import float8_e4m3fn

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.kernels.fp8_cache import FP8_PAIRS, MAX_E4M3
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.kernels.torch_backend import AttentionScoring, KVPages, TorchBackend
from tests.engine.harness import every_isa
from tests.runner.kernels.batches import batch_of
from tests.runner.kernels.test_cpu import native  # noqa: F401

HEADS, DIM = 8, 144


def hard_values():
    """Every code, every tie between two and its neighbours, and what is out of range, with both signs."""
    codes = np.arange(127, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    ties = (codes[1:] + codes[:-1]) / 2
    far = np.array([1e-42, 1e-20, 449, 464, 465, 480, 512, 1e30, np.inf], np.float32)
    sizes = np.concatenate((codes, ties, np.nextafter(ties, 0), np.nextafter(ties, MAX_E4M3), far))
    return np.random.default_rng(0).permutation(np.resize(np.concatenate((sizes, -sizes, [np.nan])), HEADS * DIM))


def check_rounding(kernels, tokens):
    """With scores of zero, a first token's attention is its own value. One token takes the decode's kernel."""
    values, device = hard_values().astype(np.float32), kernels.device
    qkv = torch.zeros(tokens, 3, HEADS * DIM)
    qkv[0, 2] = torch.from_numpy(values)
    pages = (DIM // 2, PAGE_TOKENS), (PAGE_TOKENS, DIM // 2)
    cache = KVPages(*(torch.full((1, HEADS, *page), -1, dtype=FP8_PAIRS, device=device) for page in pages))
    batch, qkv = batch_of(torch.zeros(1, 1, device=device), [0], [tokens]), qkv.flatten(1).to(device)
    out = kernels.self_attention(qkv, qkv[:, :0].contiguous(), None, 0, AttentionScoring(1), batch, cache)

    expected = np.nan_to_num(values, nan=MAX_E4M3).clip(-MAX_E4M3, MAX_E4M3).astype(float8_e4m3fn)
    stored = cache.values[0, :, 0].cpu().contiguous().numpy().view(np.uint8).reshape(HEADS, DIM // 2, 2)
    assert np.array_equal(stored.swapaxes(1, 2).ravel(), expected.view(np.uint8))
    assert np.array_equal(out[0].cpu().float().numpy(), expected.astype(np.float32))


def test_torch_rounds_to_the_nearest_and_saturates():
    check_rounding(TorchBackend(torch.device("cpu")), 2)


def test_triton_rounds_to_the_nearest_and_saturates(triton_device):
    for tokens in (1, 2):
        check_rounding(TritonBackend(triton_device), tokens)


@every_isa
def test_the_engine_rounds_to_the_nearest_and_saturates(native):  # noqa: F811
    check_rounding(native, 2)
