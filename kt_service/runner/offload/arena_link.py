"""A follower's stand-in for a link. The group is one client of the sidecar, and only its leader has a mailbox."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from kt_service import _engine
from kt_service.checkpoint.adapter.adapter import Adapter
from kt_service.runner.distributed.adapters import SentAdapter
from kt_service.runner.offload.link import ExpertLink


class ArenaLink(ExpertLink):
    """It maps the leader's arena and adapters for this rank's GPU, and computes nothing."""

    name = "on rank 0"

    def __init__(self, arena_file: int) -> None:
        self._file, self.arena = arena_file, _engine.Arena.open(arena_file)

    def add_adapter(self, adapter: Adapter, share: Callable[[int], None] | None = None) -> _engine.PackedAdapter:
        assert isinstance(adapter, SentAdapter) and adapter.routed_file is not None
        return _engine.PackedAdapter(adapter.routed_file, self.arena.layout)

    def remove_adapter(self, packed: _engine.PackedAdapter) -> None:
        pass

    def seat(self, slot: int, packed: _engine.PackedAdapter | None) -> None:
        pass

    def begin_step(self) -> None:
        pass

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor, slots: Tensor | None = None) -> None:
        self._shape, self._device = x.shape, x.device

    def wait(self) -> Tensor:
        return torch.zeros(self._shape, dtype=torch.float32, device=self._device)

    def end_step(self) -> None:
        pass

    def close(self) -> None:
        del self.arena
        os.close(self._file)
