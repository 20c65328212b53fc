"""A forward pass that is queued, as sampling and the drafter need it, and the drafts that it checks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kt_service.runner.offload.stream import Stream, sleep_until, upload
from kt_service.runner.worker.graphs import DecodeGraphs, Hidden
from kt_service.runner.worker.layerwise import SubBatch

Head = Callable[[list[int]], Tensor]  # the logits of the step's tokens at some indices


class Drafts:
    def __init__(self, ids: Tensor, stream: Stream) -> None:
        """`ids` is int32 [sequences, depth], with -1 in an empty place and all after it."""
        self.ids, self._on_host, self._event = ids, stream.download(ids), stream.record_event()

    def read(self) -> list[list[int]]:
        """Waits for the drafter, but not for the layers that are queued after it."""
        sleep_until(self._event)
        return self._on_host.tolist()

    def shorten(self, ids: list[list[int]]) -> None:
        """Takes what `read` gave, with fewer drafts."""
        if ids != self.read():
            self.ids = upload(ids, torch.int32, self.ids.device)

    def check(self, tokens: Tensor) -> Tensor:
        """Takes what was sampled before and after each draft, and puts -1 for all that follows a wrong one."""
        tokens[:, 1:].masked_fill_(self.are_wrong(tokens).cumsum(1, dtype=torch.int32) > 0, -1)
        return tokens

    def are_wrong(self, tokens: Tensor) -> Tensor:
        return tokens[:, :-1] != self.ids


@dataclass(frozen=True)
class Forward:
    head: Head
    hidden: Hidden  # of all its tokens
    sub_batches: list[SubBatch]  # as its mixers took them
    drafts: Drafts | None = None
    graphs: DecodeGraphs | None = None  # if it ran in one of them
