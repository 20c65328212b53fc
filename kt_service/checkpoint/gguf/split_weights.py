"""Weights that a GGUF holds as two tensors, each of which may have a type of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kt_service.checkpoint.cuts import join_rows, take_rows
from kt_service.checkpoint.formats import BF16, Matrix
from kt_service.checkpoint.gguf.weights import GgufWeight
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import StoredTensor


@dataclass(frozen=True, kw_only=True)
class SplitWeight(StoredWeight, ABC):
    """Where its pieces cannot be joined as they are, the whole counts as BF16, and is rounded to that when read."""

    pieces: tuple[GgufWeight, ...]

    @property
    def halves(self) -> tuple[GgufWeight, ...] | None:
        """The pieces, if a layer must read them apart to keep their codes."""
        return None if all(piece.encoding == self.encoding for piece in self.pieces) else self.pieces

    @property
    def tensors(self) -> list[StoredTensor]:
        return [tensor for piece in self.pieces for tensor in piece.tensors]

    def moved(self, move: Callable[[StoredTensor], StoredTensor]) -> Self:
        pieces = tuple(piece.moved(move) for piece in self.pieces)
        return replace(self, codes=pieces[0].codes, pieces=pieces)

    def read_bf16(self) -> np.ndarray:
        return self._joined(*(piece.read_bf16() for piece in self.pieces))

    def read_exact(self) -> np.ndarray:
        return self._joined(*(piece.read_exact() for piece in self.pieces))

    def read_matrix(self) -> Matrix:
        return Matrix(BF16, self.read_bf16())

    def read(self, place: int, rows: slice) -> Matrix:
        return take_rows(self.read_matrix(), np.arange(self.shape[0])[rows])

    @abstractmethod
    def _joined(self, first: np.ndarray, second: np.ndarray) -> np.ndarray: ...


class SplitUp(SplitWeight):
    """MLA's `kv_b_proj`, from the keys' rows and the values'.

    The keys' are [heads * rank, nope], since each head's rows are transposed, and the values' [heads * value, rank].
    """

    def _joined(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        rank = self.shape[1]
        heads = len(keys) // rank
        by_head = keys.reshape(heads, rank, -1).swapaxes(1, 2), values.reshape(heads, -1, rank)
        return np.ascontiguousarray(np.concatenate(by_head, 1)).reshape(self.shape)


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitRows(SplitWeight):
    """A matrix whose rows were dealt out between two tensors."""

    places: np.ndarray  # of each row, among the pieces' rows end to end

    def read_matrix(self) -> Matrix:
        if self.encoding == BF16:
            return super().read_matrix()
        return take_rows(join_rows([piece.read_matrix() for piece in self.pieces]), self.places)

    def locate(self, rows: np.ndarray) -> tuple[int, np.ndarray]:
        """The one piece that holds all these rows, and their places in it."""
        pieces, places = np.divmod(self.places[rows], self.pieces[0].shape[0])  # the second is not the larger
        (piece,) = set(pieces.tolist())
        return piece, places

    def _joined(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.concatenate((first, second))[self.places]
