"""The tensors in which the layers keep their pages, and copies between pages."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from kt_service.runner.layers.batch import Caches
from kt_service.runner.offload.stream import upload
from kt_service.runner.scheduler import CacheGroup, PageCopy

Copies = dict[CacheGroup, Tensor]  # on the device, int64 [2, copies]: the pages to read, and those to write


class LayerCaches:
    def __init__(self, layers: list[Caches], device: torch.device) -> None:
        self._layers, self._device = layers, device

    def copy(self, copies: list[PageCopy]) -> None:
        if copies:
            uploaded = self.upload(copies)
            for layer in range(len(self._layers)):
                self.copy_in(layer, uploaded)

    def upload(self, copies: Iterable[PageCopy]) -> Copies:
        by_group = defaultdict(list)
        for group, source, target in copies:
            by_group[group].append((source, target))
        return {group: upload(pages, torch.int64, self._device).T for group, pages in by_group.items()}

    def copy_in(self, layer: int, copies: Copies) -> None:
        for group, pages in self._layers[layer]:
            if group in copies:
                sources, targets = copies[group]
                pages.index_copy_(0, targets, pages.index_select(0, sources))
