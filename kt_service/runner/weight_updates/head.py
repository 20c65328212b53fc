"""The MTP head's part of an update. An old head costs only speed, so nothing here makes an update fail."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import cast

from kt_service.checkpoint.families.family import Block
from kt_service.checkpoint.formats import QUANTIZER_FORMATS, Encoding, Matrix, quantize, quantized_encoding
from kt_service.checkpoint.head_source import head_of
from kt_service.checkpoint.packer import DOWN
from kt_service.checkpoint.published import read_block
from kt_service.checkpoint.spool import Spool
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.tensor_files import Tensors
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import StartError
from kt_service.runner.weight_updates.dense import DenseWeights, Weights
from kt_service.runner.weight_updates.names import WeightNames
from kt_service.runner.worker.head import LoadedHead
from kt_service.runner.worker.weights import RankWeights
from kt_service.sidecar.arena import MAX_PACKERS

logger = logging.getLogger(__name__)


class HeadWeights:
    """`take_folder` and `take_sent` write the experts, on any thread, while no step runs. Then `write_dense` is due."""

    def __init__(self, head: LoadedHead, ranks: RankWeights) -> None:
        self._checkpoint, self._experts, self._ranks, self._spool = head.checkpoint, head.experts, ranks, Spool()
        self._dense = DenseWeights(head.checkpoint, self._spool, ranks.expands)
        self._taken: dict[str, StoredWeight] = {}

    def take_folder(self, model: Checkpoint) -> None:
        with _only_warning():
            if head := head_of(model):
                if len(head.checkpoint.weights) != len(self._checkpoint.weights):
                    raise StartError("of the new head and the served one, only one is from a GGUF")
                dense = dict(zip(self._checkpoint.weights, head.checkpoint.weights.values(), strict=True))
                encodings, experts = enumerate(head.experts.encoding.layers[0]), range(self._experts.layout.experts)
                self._take(cast(Weights, dense), encodings, experts, partial(head.experts.read, 0))

    def take_sent(self, tensors: Tensors) -> None:
        """`tensors` are all of a trainer's call."""
        names = self._names
        sources: dict[int, dict[int, tuple[StoredWeight, Block]]] = defaultdict(dict)  # by expert, and then by matrix
        with _only_warning():
            weights = names.match({name: it for name, it in tensors.items() if _module_of(name) in self._modules})
            dense = {name: weights.pop(name) for name in list(weights) if name in names.dense}
            for name, weight in weights.items():
                for part, block in names.experts[name].blocks.items():
                    sources[part.expert][part.matrix] = weight, block

            def read(expert: int) -> list[Matrix | None]:
                return [read_block(*source) if (source := sources[expert].get(part)) else None for part in range(3)]

            encodings = {(part, weight.encoding) for parts in sources.values() for part, (weight, _) in parts.items()}
            self._take(dense, encodings, list(sources), read)

    def write_dense(self) -> None:
        """Call it on the runner's thread."""
        taken, self._taken = self._taken, {}
        with _only_warning():
            if taken:
                self._ranks.rewrite_head(taken)
        self._dense.forget_replaced()

    def close(self) -> None:
        self._spool.close()

    @cached_property
    def _names(self) -> WeightNames:
        return WeightNames(self._checkpoint.family)

    @cached_property
    def _modules(self) -> set[str]:
        return set(map(_module_of, [*self._names.dense, *self._names.experts]))

    def _take(
        self,
        dense: Weights,
        encodings: Iterable[tuple[int, Encoding]],
        experts: Iterable[int],
        read: Callable[[int], Sequence[Matrix | None]],
    ) -> None:
        """`encodings` are those of the gates, ups and downs that `read` gives."""

        def write(expert: int) -> None:
            fitted = (matrix and self._fitted(matrix, part) for part, matrix in enumerate(read(expert)))
            self._experts.pack(0, expert, *fitted)

        for part, encoding in encodings:
            self._format_for(encoding, part)
        self._dense.check(dense)
        if dense:
            self._checkpoint.require_unchanged(self._checkpoint.weights.keys() - dense.keys())
        copies = {name: self._spool.copy(weight) for name, weight in dense.items()}
        for tensor in (tensor for weight in copies.values() for tensor in weight.tensors):
            self._spool.require_finite(tensor)
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_PACKERS)) as pool:
            list(pool.map(write, experts))
        self._taken = copies

    def _fitted(self, matrix: Matrix, part: int) -> Matrix:
        format = self._format_for(matrix.encoding, part)
        return quantize(matrix, format)[0] if format else matrix

    def _format_for(self, encoding: Encoding, part: int) -> str | None:
        """What makes a matrix one of the served experts', or None if it is so."""
        if encoding == (served := self._experts.encoding.layers[0][part]):
            return None
        depth = self._experts.layout.width if part == DOWN else self._experts.layout.hidden
        if format := next((it for it in QUANTIZER_FORMATS if quantized_encoding(it, depth) == served), None):
            return format
        raise StartError(f"its experts are {encoding}, but the served ones are {served}; give them so")


@contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning(f"the MTP head is not updated, which costs only speed: {error}")


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]
