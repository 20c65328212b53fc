"""What a rank can do with the others. Rank 0 leads: it alone schedules, samples and talks to the sidecar."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from torch import Tensor

from kt_service.common.errors import ServiceError, StartError


class Group:
    """The group of a lone rank, which launches no kernel. With a `size`, it stands for rank 0 in a memory plan.

    But for `ask`, one thread at a time may use a group. Every rank makes the same calls in the same order, from
    `agree` on. Each raises the group's failure, if there is one.
    """

    is_alone = True
    fits_in_graphs = True

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leads = rank, size, rank == 0
        self.paths: list[str] = []
        self.failure: Future[StartError | ServiceError] = Future()  # its result is why a rank has ended

    def share_of(self, items: np.ndarray) -> np.ndarray:
        return np.array_split(items, self.size)[self.rank]

    def obey(self, order: str, handler: Callable[..., Any]) -> None:
        """Says what a follower does when it is told or asked. An exception there ends the group."""

    def tell(self, order: str, *arguments: Any) -> None:
        """On the leader, has the followers carry out an order, in turn with the steps. It does not wait for that."""

    def ask(self, order: str, *arguments: Any) -> list[Any]:
        """On the leader, from any thread: the followers carry out an order beside their steps, and answer."""
        return []

    def agree(self, value: Any) -> Any:
        """Gives every rank the leader's value."""
        return value

    def gather(self, value: Any) -> list[Any]:
        """Gives every rank the values of all."""
        return [value]

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over the ranks, perhaps in place."""
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites the followers' tensors with the leader's."""

    def stack(self, tensor: Tensor) -> Tensor:
        """Gives every rank's tensor, as [ranks, ...]."""
        return tensor[None]

    def check(self) -> None:
        """Call it once a step's results are on the host. If it raises, they must not be used."""
        if self.failure.done():
            error = self.failure.result()
            raise type(error)(str(error))

    def close(self) -> None:
        pass
