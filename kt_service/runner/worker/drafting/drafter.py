"""What the runner asks of a drafter."""

from abc import abstractmethod

from torch import Tensor

from kt_service.runner.layers.batch import ForwardBatch
from kt_service.runner.scheduler.depth import DraftForecast
from kt_service.runner.scheduler.sequence import Chunk
from kt_service.runner.worker.forward import Forward
from kt_service.runner.worker.graphs import DecodeGraphs
from kt_service.runner.worker.layerwise import LayerCaches


class Drafter(DraftForecast):
    """Its guesses change only the speed. While it makes them, the step before may still be under way."""

    lookahead = 0  # the tokens after a position on which its cached entry depends

    @abstractmethod
    def propose(
        self, chunks: list[Chunk], batch: ForwardBatch, sampled: Tensor | None, graphs: DecodeGraphs | None
    ) -> Tensor:
        """Gives int32 [chunks, drafts], with -1 from the first draft that it cannot make or that is too unlikely.

        The batch is the step's, with all but the drafts in place. `sampled` is from the step under way.
        """

    @abstractmethod
    def follow(self, chunks: list[Chunk], forward: Forward, sampled: Tensor | None, caches: LayerCaches) -> None:
        """Is shown every step, once its sampling is queued. A head's caches are the last of `caches`."""

    @abstractmethod
    def record(self, graphs: DecodeGraphs) -> None:
        """Adds its own graphs."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of its tensors, since the tuner keeps it."""
