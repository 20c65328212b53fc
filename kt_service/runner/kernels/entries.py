"""Cached vectors that are both key and value, and the norm and rotation that they and their queries get."""

from dataclasses import dataclass

from torch import Tensor

from kt_service.runner.kernels.torch_backend import PagedBatch, rms_norm, turn_pairs


@dataclass(frozen=True)
class Entries:
    """Entry n stands for the n-th block of `ratio` positions, and is visible from that block's last position on."""

    pages: Tensor  # BF16 [pages, entries in a page, dim]
    ratio: int
    batch: PagedBatch

    def slots(self, sequences: Tensor | int, numbers: Tensor) -> Tensor:
        """Rows of `vectors`."""
        size = self.pages.shape[1]
        return self.batch.page_table[sequences, numbers // size].long() * size + numbers % size

    @property
    def vectors(self) -> Tensor:
        return self.pages.flatten(0, 1)


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # FP32 [dim]
    eps: float


def turn_heads(x: Tensor, norm: Norm | None, cos_sin: Tensor) -> Tensor:
    """Normalises and turns FP32 [rows, heads, dim], and rounds it to BF16."""
    return turn_pairs(rms_norm(x, norm.weight, norm.eps) if norm else x, cos_sin).bfloat16()


def cache_rows(x: Tensor, norm: Norm, cos_sin: Tensor, recent: Entries) -> None:
    """Normalises and turns FP32 [rows, dim], and makes each row the entry of its position."""
    recent.vectors[recent.batch.cache_slots] = turn_heads(x[:, None], norm, cos_sin)[:, 0]
