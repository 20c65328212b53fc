"""The routed experts' half of an update. They are written straight into the arena, one expert at a time."""

import os
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kt_service import _engine
from kt_service.checkpoint.converted import ConvertedExperts
from kt_service.checkpoint.families.family import Block
from kt_service.checkpoint.formats import (
    BF16,
    QUANTIZER_FORMATS,
    Encoding,
    Matrix,
    exact_values,
    quantize,
    quantized_encoding,
)
from kt_service.checkpoint.packer import DOWN, Packer, encoding_of, unpack
from kt_service.checkpoint.published import PublishedExperts, read_bias, read_block
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.common.errors import ServiceError, StartError
from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.weight_updates.names import ExpertPart, ExpertTensor, WeightNames
from kt_service.sidecar import protocol
from kt_service.sidecar.arena import MAX_PACKERS, write_experts
from kt_service.sidecar.fingerprint import Origin

Sources = dict[ExpertPart, tuple[StoredWeight, Block]]


class ExpertWeights:
    def __init__(self, link: ExpertLink) -> None:
        self._link, self._encoding = link, encoding_of(link.layout)
        self._threads = min(len(os.sched_getaffinity(0)), MAX_PACKERS)
        self._borrowed: _engine.Arena | None = None

    @property
    def is_dirty(self) -> bool:
        return not self._link.arena.whole

    @property
    def origin(self) -> Origin | None:
        return Origin.of(self._link.arena)

    def check_stored(self, stored: PublishedExperts | ConvertedExperts) -> None:
        for layer, encodings in enumerate(stored.encoding.layers):
            for matrix, encoding in enumerate(encodings):
                self._require_fit("a routed expert", encoding, layer, matrix, isinstance(stored, PublishedExperts))

    def check(self, names: WeightNames, weights: Mapping[str, StoredWeight]) -> None:
        for name, weight in weights.items():
            tensor = names.experts[name]
            if weight.encoding != BF16 and (tensor.is_bias or names.family.flat_experts):
                raise StartError(f"{name} is {weight.encoding}, which this architecture does not allow; send BF16")
            for layer, matrix in {(part.layer, part.matrix) for part in tensor.blocks if not part.is_bias}:
                self._require_fit(name, weight.encoding, layer, matrix)

    def borrow(self) -> None:
        """Gets the arena for writing. No other client may have it, and none can attach until it is given back."""
        try:
            descriptor = self._link.borrow_arena()  # each time: a restarted sidecar knows of no loan
        except protocol.RefusedError as error:
            raise StartError(str(error)) from None
        try:
            if self._borrowed is None:
                self._borrowed = _engine.Arena.open(descriptor)
        finally:
            os.close(descriptor)

    def give_back(self) -> None:
        if self._borrowed is not None:
            self._borrowed = None
            with suppress(ServiceError):  # the next step says so
                self._link.return_arena()

    def mark_dirty(self) -> None:
        self._arena.begin_update()

    def commit(self, origin: Origin) -> None:
        origin.commit_to(self._arena)

    def write_all(self, stored: PublishedExperts | ConvertedExperts) -> None:
        format = "auto" if stored.encoding == self._encoding else self._asked
        source = Packer(stored, format) if isinstance(stored, PublishedExperts) else stored
        write_experts(self._arena, source, self._threads)

    def write(self, names: WeightNames, weights: Mapping[str, StoredWeight]) -> None:
        by_expert: dict[tuple[int, int], Sources] = defaultdict(dict)
        for name, weight in weights.items():
            for part, block in names.experts[name].blocks.items():
                by_expert[part.layer, part.expert][part] = weight, block
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(self._write_expert, by_expert, by_expert.values()))

    def read(self, names: WeightNames, tensor: ExpertTensor, count: int) -> np.ndarray:
        """The first `count` items of the tensor, from what the arena holds."""
        out = np.empty((count, *tensor.shape[1:]))
        is_stack = tensor.is_bias or len(tensor.shape) > 2
        for part, block in tensor.blocks.items():
            first = block.place if is_stack else block.rows.start or 0
            if first < count:
                matrix = unpack(self._link.arena, *part[:3])
                values = matrix.bias if part.is_bias else exact_values(matrix)
                assert values is not None
                if is_stack:
                    out[first][block.rows] = values
                else:
                    out[block.rows] = (values.T if block.transposed else values)[: count - first]
        return out.swapaxes(1, 2) if names.family.transposed_experts and not tensor.is_bias else out

    @property
    def _asked(self) -> str:
        return self._link.description["asked_format"]

    @property
    def _arena(self) -> _engine.Arena:
        assert self._borrowed is not None
        return self._borrowed

    def _require_fit(self, name: str, encoding: Encoding, layer: int, matrix: int, may_convert: bool = True) -> None:
        """Nothing is quantised unless the sidecar's --expert-format asks for it."""
        if encoding == (served := self._encoding.layers[layer][matrix]):
            return
        depth = self._link.layout.width if matrix == DOWN else self._link.layout.hidden
        makers = (format for format in QUANTIZER_FORMATS if quantized_encoding(format, depth) == served)
        format = next((format for format in makers if may_convert and not encoding.satisfies(format)), None)
        if format != self._asked:
            option = f", or start with --expert-format {format} to have them converted" if format else ""
            raise StartError(f"{name} is {encoding}, but the served experts are {served}; give them so{option}")

    def _write_expert(self, slot: tuple[int, int], sources: Sources) -> None:
        self._arena.pack(*slot, *(self._new_matrix(slot, number, sources) for number in range(3)))

    def _new_matrix(self, slot: tuple[int, int], number: int, sources: Sources) -> Matrix | None:
        """A matrix and its bias are packed together, but may come apart."""
        codes, bias = (sources.get(ExpertPart(*slot, number, is_bias)) for is_bias in (False, True))
        if not (codes or bias):
            return None
        matrix = read_block(*codes) if codes else unpack(self._arena, *slot, number)
        if matrix.encoding != self._encoding.layers[slot[0]][number]:
            matrix, _ = quantize(matrix, self._asked)
        if not self._arena.layout.biased:
            return matrix
        return replace(matrix, bias=read_bias(*bias) if bias else unpack(self._arena, *slot, number).bias)
