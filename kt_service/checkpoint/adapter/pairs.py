"""The ways in which a file lays out an A and a B."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kt_service.checkpoint.adapter.adapter import expert_targets
from kt_service.checkpoint.adapter.folder import read_floats
from kt_service.checkpoint.config import ModelConfig
from kt_service.checkpoint.layouts import Shape
from kt_service.checkpoint.tensor_files import StoredTensor

Arrays = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class PairLayout:
    """The shapes that the stored A and B may have, and the way from those to [.., rank, in] and [.., out, rank]."""

    a_shapes: tuple[Shape, ...]
    b_shapes: tuple[Shape, ...]
    arrange: Callable[[np.ndarray, np.ndarray], Arrays] = lambda a, b: (a, b)

    def transposed(self) -> "PairLayout":
        """Gives the layout of factors whose product is the transpose of the delta."""

        def arrange(a: np.ndarray, b: np.ndarray) -> Arrays:
            a, b = self.arrange(a, b)
            return b.mT, a.mT

        return PairLayout(self.a_shapes, self.b_shapes, arrange)


def shape_of(config: ModelConfig, parts: tuple[str, ...]) -> tuple[int, int]:
    """Gives the (out, in) of one expert's matrix that holds these parts."""
    rows, depth = expert_targets(config)[parts[0]]
    return len(parts) * rows, depth


def plain(rank: int, rows: int, depth: int) -> PairLayout:
    return PairLayout(((rank, depth),), ((rows, rank),))


def stacked(rank: int, rows: int, depth: int, experts: int) -> PairLayout:
    """Either factor may be shared by all experts."""
    return PairLayout(((experts, rank, depth), (1, rank, depth)), ((experts, rows, rank), (1, rows, rank)))


def fused(rank: int, rows: int, depth: int, experts: int, grouped: bool) -> PairLayout:
    """An expert has a block of A's rows. Of B's columns it has every `experts`-th, or a block if `grouped`."""

    def arrange(a: np.ndarray, b: np.ndarray) -> Arrays:
        b = b.reshape(rows, experts, rank) if grouped else b.reshape(rows, rank, experts).mT
        return a.reshape(experts, rank, depth), b.swapaxes(0, 1)

    return PairLayout(((experts * rank, depth),), ((rows, experts * rank),), arrange)


def flat(rank: int, rows: int, depth: int, experts: int) -> PairLayout:
    """One pair for a matrix that holds the experts end to end."""
    return PairLayout(
        ((rank, depth),), ((experts * rows, rank),), lambda a, b: (a[None], b.reshape(experts, rows, rank))
    )


@dataclass(frozen=True, slots=True, eq=False)
class StoredPair:
    a: StoredTensor
    b: StoredTensor
    layout: PairLayout
    rank: int
    scale: float

    def read(self) -> Arrays:
        return self.layout.arrange(read_floats(self.a), read_floats(self.b))
