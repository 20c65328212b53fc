"""Stands in for a GPU's address ranges. What has no memory is poison, which a read spreads and a write spoils."""

import torch

from kt_service.runner.worker.device_memory import DeviceMemory, Region

POISON = 0xFF


class SimulatedRegion(Region):
    def __init__(self, memory, size, piece_bytes):
        super().__init__(torch.full((size,), POISON, dtype=torch.uint8), piece_bytes)
        self._memory = memory

    def check(self):
        assert (self.data[self.mapped :] == POISON).all(), "bytes without memory were written"

    def resize(self, size):
        self.check()
        before, stream = self.mapped, self._memory.stream
        super().resize(size)
        if self.mapped < before:
            gone = range(self.data.data_ptr() + self.mapped, self.data.data_ptr() + before)
            reads = [events for address, events in stream.last_read.items() if address in gone]
            assert max(reads, default=-1) < stream.reached, "memory went while it may still have been read"
            self.data[self.mapped :] = POISON
        self._memory.note_peak()


class SimulatedMemory(DeviceMemory):
    def __init__(self, stream):
        super().__init__(stream.device)
        self.stream, self.regions, self.peak = stream, [], 0

    def new_region(self, size, piece_bytes):
        self.regions.append(SimulatedRegion(self, size, piece_bytes))
        return self.regions[-1]

    def note_peak(self):
        self.peak = max(self.peak, sum(region.mapped for region in self.regions))

    def close(self):
        while self.regions:
            self.regions.pop().check()
