"""The tensors of one call of a trainer, on their way into the spool."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from kt_service.checkpoint.spool import Spool
from kt_service.checkpoint.tensor_files import DTYPES, StoredTensor, Tensors
from kt_service.common.errors import RequestError, StartError
from kt_service.common.records import SentTensor
from kt_service.runner.worker.trainer_group import Payload, TrainerGroup

BATCH_BYTES = 1 << 30  # of experts, which then go into the arena before more are received
STORED_TYPES = {dtype.name: name for name, dtype in DTYPES.items()}


class Broadcast:
    def __init__(self, sent: Sequence[SentTensor], is_flattened: bool, group: TrainerGroup, spool: Spool) -> None:
        """A flattened call is one message that holds all the tensors' bytes."""
        self._group, self._spool, self._is_flattened = group, spool, is_flattened
        self._received = 0
        self.tensors: list[StoredTensor] = []
        self.messages = [Payload.of(tensor) for tensor in sent]
        self._sent = [tensor._replace(dtype=message.dtype) for tensor, message in zip(sent, self.messages, strict=True)]
        if is_flattened:
            self.messages = [Payload("uint8", sum(message.size for message in self.messages))]

    def reserve(self) -> Tensors:
        by_name: Tensors = {}
        for name, dtype, shape in self._sent:
            if name in by_name:
                raise StartError(f"the update holds {name} twice; send each tensor once")
            if dtype not in STORED_TYPES:
                raise RequestError("dtypes", f"{name} is {dtype}, which is not supported; send it in bfloat16")
            by_name[name] = self._spool.reserve(name, STORED_TYPES[dtype], tuple(shape))
        self.tensors = list(by_name.values())
        return by_name

    def batches(self, bulky: set[StoredTensor]) -> Iterator[list[StoredTensor]]:
        batch: list[StoredTensor] = []
        size = 0
        for tensor in self.tensors:
            if size >= BATCH_BYTES and not self._is_flattened:
                yield batch
                batch, size = [], 0
            batch.append(tensor)
            size += tensor.size * (tensor in bulky)
        yield batch

    def receive(self, batch: list[StoredTensor]) -> Future[None]:
        return self._group.submit(self._receive, batch)

    def discard_rest(self) -> None:
        """The trainer sends them whatever we answer, and would otherwise wait for ever. This does not wait for it."""
        self._group.discard(self.messages[self._received :])

    def _receive(self, batch: list[StoredTensor]) -> None:
        if self._is_flattened:
            bucket: np.ndarray = np.empty(self.messages[0].size, np.uint8)
            self._receive_next(bucket)
            for tensor in batch:
                self._spool.bytes_of(tensor)[:], bucket = bucket[: tensor.size], bucket[tensor.size :]
        else:
            for tensor in batch:
                self._receive_next(self._spool.bytes_of(tensor))

    def _receive_next(self, target: np.ndarray) -> None:
        self._group.receive(self.messages[self._received], target)
        self._received += 1
