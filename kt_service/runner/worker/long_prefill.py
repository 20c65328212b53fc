"""Prompts that go through the model one layer at a time, so that the experts' weights cross PCIe once for them all."""

from kt_service.runner.offload.stream import Stream
from kt_service.runner.scheduler import Chunk
from kt_service.runner.worker.layerwise import LayerwisePrefill


class LongPrefill:
    """Other steps may run between its layers, and it may be dropped there."""

    def __init__(self, pieces: LayerwisePrefill, queue: Stream) -> None:
        self.pieces, self._queue = pieces, queue
        self.last_layer = queue.mark()

    @property
    def chunks(self) -> list[Chunk]:
        return self.pieces.chunks

    def advance(self) -> None:
        """Queues a layer and waits for the one before: the GPU stays busy, and the host knows how far it is."""
        self.pieces.queue_layer()
        before, self.last_layer = self.last_layer, self._queue.mark()
        before.synchronize()
