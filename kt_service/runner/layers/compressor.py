"""A cache with one entry for each block of positions, which attention or an indexer reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kt_service.runner.kernels.compressor import Entries, Pooling, Unfinished, compress
from kt_service.runner.layers.batch import Cache, ForwardBatch
from kt_service.runner.layers.loader import Loader
from kt_service.runner.layers.rope import Rope
from kt_service.runner.scheduler.groups import STATE, CacheGroup


@dataclass(frozen=True)
class BlockRope(Rope):
    """The angles of the first position in each token's block. Equal ones share a batch's angles."""

    rope: Rope
    ratio: int

    def __call__(self, positions: Tensor) -> Tensor:
        return self.rope(positions & -self.ratio)


class Compressor:
    def __init__(self, load: Loader, group: CacheGroup, ratio: int, pooling: Pooling, rope: Rope) -> None:
        self._compress, self._pooling, self._rope = load.kernels.operation(compress), pooling, BlockRope(rope, ratio)
        dim = len(pooling.norm.weight)
        self._entries = Cache(group, group.page_tokens // ratio, dim)
        self._unfinished = Cache(STATE, 1 + load.max_drafts, pooling.parts, 2, dim, dtype=torch.float32)
        self.caches = self._entries, self._unfinished

    def __call__(self, projected: Tensor, batch: ForwardBatch) -> Entries:
        entries = Entries(self._entries.pages, self._rope.ratio, batch.paged[self._entries.group])
        unfinished = Unfinished(self._unfinished.pages, batch.paged[STATE].cache_slots)
        self._compress(projected, self._pooling, batch.angles(self._rope), unfinished, entries)
        return entries
