"""A step's inputs, as kernels get them."""

import torch

from kt_service.runner.kernels.torch_backend import PAGE_TOKENS, PagedBatch


def batch_of(page_table, starts, ends, page_tokens=PAGE_TOKENS):
    """On the table's device. With no `page_tokens`, a sequence has one page."""
    with page_table.device:
        positions = torch.cat([torch.arange(start, end) for start, end in zip(starts, ends, strict=True)])
        rows = torch.tensor(ends) - torch.tensor(starts)
        spans = torch.stack((rows.cumsum(0) - rows, rows, torch.tensor(ends)), 1).int()
    pages = page_table[torch.repeat_interleave(rows), positions // page_tokens if page_tokens else 0]
    slots = pages * page_tokens + positions % page_tokens if page_tokens else pages
    return PagedBatch(positions.int(), slots.int(), page_table.int(), spans.cpu(), spans)


def random_angles(rows, dims):
    angles = torch.rand(rows, dims // 2) * 7
    return torch.cat((angles.cos(), angles.sin()), 1)
