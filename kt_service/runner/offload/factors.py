"""Where the GPU's executors find the adapters' factors: in place, in pinned host memory, unless the GPU has room.

Kernels get addresses from a table, so an adapter displaces no resident expert and needs no new graph.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from kt_service._engine import AdapterLayer, AdapterPart, PackedAdapter
from kt_service.common.errors import RequestError
from kt_service.runner.kernels.experts import GATE, PARTS, UP, ExpertShapes, FactorEntry
from kt_service.runner.offload.copier import Copier, Reachable
from kt_service.runner.offload.stream import Stream

logger = logging.getLogger(__name__)

IN_PLACE, PINNED_COPY, ON_THE_GPU = "pinned host memory", "a pinned copy in host memory", "GPU memory"


@dataclass(eq=False)
class Placed:
    """An adapter that the GPU can read."""

    packed: PackedAdapter
    place: str
    entries: np.ndarray  # int64 [layers, experts, PARTS, a FactorEntry]
    held: list[Reachable] = field(default_factory=list)

    def let_go(self) -> None:
        while self.held:
            self.held.pop()  # one by one, so that other threads run in between


class GpuAdapters:
    def __init__(self, stream: Stream, copier: Copier, shapes: ExpertShapes, spare_bytes: int) -> None:
        self._stream, self._copier, self._shapes = stream, copier, shapes
        self.table = shapes.new_table(shapes.layout.layers)
        self._spare_bytes = spare_bytes
        self._placed: set[Placed] = set()
        self._slots: dict[int, Placed | None] = {}
        self._placing = threading.Lock()

    @torch.inference_mode()
    def place(self, packed: PackedAdapter) -> Placed:
        """Any thread may call it. It goes layer by layer, since the driver may hold up steps while it pins memory."""
        if packed.rank > (most := self._shapes.max_rank):
            raise RequestError("lora_path", f"its experts have rank {packed.rank}, over {most}; raise --max-lora-rank")
        with self._placing:
            self._placed.add(placed := self._find_place(packed))
        return placed

    @torch.inference_mode()
    def set_slot(self, slot: int, placed: Placed | None) -> None:
        """The change takes effect in order with the steps."""
        target = self.table[:, slot - 1]
        self._stream.write(target, placed.entries if placed else np.zeros(target.shape, np.int64))
        self._slots[slot] = placed

    def release(self, placed: Placed) -> None:
        """Any thread may call it. It waits for the steps that may still read the factors."""
        if placed in list(self._slots.values()):
            raise ValueError("an adapter must leave its slot before it is unloaded")
        self._stream.synchronize()  # steps that were queued while it was in a slot
        with self._placing:
            placed.let_go()
            self._placed.discard(placed)

    def close(self) -> None:
        self._slots.clear()
        for placed in list(self._placed):
            self.release(placed)

    def _find_place(self, packed: PackedAdapter) -> Placed:
        taken = sum(other.packed.size for other in self._placed if other.place == ON_THE_GPU)
        ways = {ON_THE_GPU: self._copier.upload} if taken + packed.size <= self._spare_bytes else {}
        ways |= {IN_PLACE: self._copier.pin, PINNED_COPY: self._copier.pin_copy}
        for place, reach in ways.items():
            try:
                return self._reach(packed, place, reach)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                logger.warning(f"the GPU cannot read an adapter's factors from {place} ({cause})")
        size = f"{packed.size / 2**30:.2f} GiB"
        raise RequestError("lora_path", f"its {size} cannot be pinned for the GPU ({cause}); unload another adapter")

    def _reach(self, packed: PackedAdapter, place: str, reach: Callable[[np.ndarray], Reachable]) -> Placed:
        data, experts = np.asarray(memoryview(packed)), self._shapes.layout.experts
        placed = Placed(packed, place, np.zeros(self.table[:, 0].shape, np.int64))
        try:
            for number, layer in enumerate(packed.layers):
                if layer:
                    stored = data[layer.offset :][: layer.bytes]
                    placed.held.append(reach(stored))
                    placed.entries[number] = entries_of(layer, stored, placed.held[-1].address, experts)
        except BaseException:
            placed.let_go()
            raise
        return placed


def entries_of(layer: AdapterLayer, stored: np.ndarray, address: int, experts: int) -> np.ndarray:
    """The table's entries for a layer whose bytes, `stored`, the kernels will find at that address."""
    records = address + layer.common_bytes + layer.expert_bytes * np.arange(experts)

    def entry(part: AdapterPart) -> tuple[int | np.ndarray, ...]:
        scales = stored[part.scales_offset :][: 4 * experts].view(np.int32)
        a = (address if part.a_shared else records) + part.a_offset
        return part.rank, scales, a, (address if part.b_shared else records) + part.b_offset

    entries = np.zeros((experts, PARTS, len(FactorEntry._fields)), np.int64)
    for number, part in enumerate((layer.gate, layer.up, layer.down)):
        if part:
            entries[:, number] = np.stack(np.broadcast_arrays(*entry(part)), 1)
    a = FactorEntry._fields.index("a")
    if (entries[:, GATE, : a + 1] == entries[:, UP, : a + 1]).all():  # a fused gate_up_proj
        entries[:, UP, a] = 0
    return entries
