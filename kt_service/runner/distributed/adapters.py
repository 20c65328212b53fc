"""An adapter on its way from the leader, which has read and checked its files, to the followers."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kt_service.checkpoint.adapter.adapter import Adapter, ExpertPairs, Pair
from kt_service.common.memory_file import new_memory_file
from kt_service.runner.distributed.channel import Descriptor


@contextmanager
def exported_pairs(adapter: Adapter) -> Iterator[tuple[Descriptor, dict[str, Any]]]:
    """Writes all but the routed experts' pairs into one memory file. Gives it, and where each pair lies."""
    places = {}
    with open(new_memory_file("kt-pairs"), "wb") as file:
        for name in adapter.dense:
            a, b, scale = adapter.read_dense(name)
            places[name] = file.tell(), a.shape, b.shape, scale
            file.writelines((a.data, b.data))
        file.flush()
        yield Descriptor(file.fileno()), places


class SentAdapter(Adapter):
    def __init__(self, pairs_file: int, places: dict[str, Any], expert_rank: int, routed_file: int | None) -> None:
        """`routed_file` holds the routed experts' part as the sidecar has it, so that it exists once."""
        super().__init__({name: a_shape[0] for name, (_, a_shape, _, _) in places.items()}, expert_rank)
        self._pairs = mmap.mmap(pairs_file, 0, prot=mmap.PROT_READ) if places else b""
        self._places, self.routed_file = places, routed_file

    def read_dense(self, name: str) -> Pair:
        offset, a_shape, b_shape, scale = self._places[name]
        a = np.ndarray(a_shape, np.float32, self._pairs, offset)
        return Pair(a, np.ndarray(b_shape, np.float32, self._pairs, offset + a.nbytes), scale)

    def read_experts(self, moe_index: int) -> dict[str, ExpertPairs]:
        raise TypeError("the routed experts' part is packed already")
