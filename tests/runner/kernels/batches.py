"""A step's inputs, as kernels get them."""

import pytest
import torch

from kt_service.runner.kernels.fp8_cache import FP8_PAIRS, dims_in_word, from_words
from kt_service.runner.kernels.torch_backend import PAGE_TOKENS, KVPages, PagedBatch

every_cache = pytest.mark.parametrize("dtype", [torch.bfloat16, FP8_PAIRS], ids=["bf16", "fp8"])


def batch_of(page_table, starts, ends, page_tokens=PAGE_TOKENS):
    """On the table's device. With no `page_tokens`, a sequence has one page."""
    with page_table.device:
        positions = torch.cat([torch.arange(start, end) for start, end in zip(starts, ends, strict=True)])
        rows = torch.tensor(ends) - torch.tensor(starts)
        spans = torch.stack((rows.cumsum(0) - rows, rows, torch.tensor(ends)), 1).int()
    pages = page_table[torch.repeat_interleave(rows), positions // page_tokens if page_tokens else 0]
    slots = pages * page_tokens + positions % page_tokens if page_tokens else pages
    return PagedBatch(positions.int(), slots.int(), page_table.int(), spans.cpu(), spans)


def poison_of(dtype):
    """A cache's word that is NaN, in FP8 twice."""
    return -1 if dtype == FP8_PAIRS else torch.nan


def poisoned_pages(pages, kv_heads, dim, dtype):
    words = dim // dims_in_word(dtype)
    shapes = (words, PAGE_TOKENS), (PAGE_TOKENS, words)
    return KVPages(*(torch.full((pages, kv_heads, *page), poison_of(dtype), dtype=dtype) for page in shapes))


def assert_same_pages(ours, theirs):
    """A key that was computed in another order may round the other way, which is rare."""
    keys, expected = (from_words(cache.keys.cpu().mT) for cache in (ours, theirs))
    rtol, atol = (2**-3, 2**-9) if ours.keys.dtype == FP8_PAIRS else (2**-7, 1e-6)
    torch.testing.assert_close(keys, expected, rtol=rtol, atol=atol, equal_nan=True)
    assert (keys.nan_to_num() != expected.nan_to_num()).sum() <= 2 + 0.01 * expected.isfinite().sum()
    torch.testing.assert_close(ours.values.cpu(), theirs.values, rtol=0, atol=0, equal_nan=True)


def random_angles(rows, dims):
    angles = torch.rand(rows, dims // 2) * 7
    return torch.cat((angles.cos(), angles.sin()), 1)
