"""A `torch.distributed` group that a trainer leads as rank 0, formed as SGLang and its trainers form it."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import distributed
from torch.distributed import distributed_c10d as c10d

from kt_service.common.errors import RequestError, StartError
from kt_service.common.records import GroupAddress, SentTensor

CONNECT_PATIENCE = timedelta(seconds=60)
PATIENCE = timedelta(seconds=300)  # for the other members, and for each tensor
NCCL_BYTES = 512 << 20  # an allowance for the kernels and buffers that it takes at the first broadcast


class Payload(NamedTuple):
    dtype: str
    size: int  # in bytes

    @classmethod
    def of(cls, tensor: SentTensor) -> Self:
        if not isinstance(dtype := vars(torch).get(tensor.dtype), torch.dtype):
            raise RequestError("dtypes", f"{tensor.dtype!r} is no type of torch's; give one such as 'bfloat16'")
        return cls(str(dtype).removeprefix("torch."), math.prod(tensor.shape) * dtype.itemsize)


class TrainerGroup:
    """It has a thread of its own, so that steps go on while it waits."""

    def __init__(self, address: GroupAddress, rank: int, device: torch.device) -> None:
        self._device = device if address.backend == "nccl" else torch.device("cpu")
        self._thread = ThreadPoolExecutor(1, "kt-trainer")
        self._group: Any = None
        self._expected: deque[Payload] = deque()
        self.joined = self.submit(self._join, address, address.rank_offset + rank)

    @property
    def gpu_bytes(self) -> tuple[int, int]:
        """The GPU memory for NCCL itself, and for the largest broadcast that is expected."""
        if self._device.type != "cuda":
            return 0, 0
        return NCCL_BYTES, max((payload.size for payload in self._expected.copy()), default=0)

    def expect(self, payloads: Sequence[Payload]) -> None:
        self._expected.extend(payloads)

    def submit(self, work: Callable[..., None], *arguments: Any) -> Future[None]:
        return self._thread.submit(work, *arguments)

    def receive(self, payload: Payload, target: np.ndarray | None = None) -> None:
        """Receives one broadcast, into `target` if there is one. Call it on the group's thread."""
        try:
            if target is None or self._device.type == "cuda":
                buffer = torch.empty(payload.size, dtype=torch.uint8, device=self._device)
            else:
                buffer = torch.from_numpy(target)
            dtype = getattr(torch, payload.dtype)
            self._group.broadcast(buffer.view(dtype) if dtype.itemsize > 1 else buffer, 0).wait()  # gloo lacks FP8
            if target is not None and buffer.is_cuda:
                torch.from_numpy(target).copy_(buffer)
        except torch.OutOfMemoryError:
            cure = "send smaller tensors, lower --mem-fraction-static, or use gloo"
            raise StartError(f"the GPU has no room to receive {payload.size:,} bytes; {cure}") from None
        except RuntimeError as error:
            raise StartError(f"the broadcast failed ({_cause(error)}); destroy the group and form it again") from None
        finally:
            if self._expected:
                self._expected.popleft()

    def discard(self, payloads: Sequence[Payload]) -> None:
        def receive_all() -> None:
            for payload in payloads:
                self.receive(payload)

        self.submit(receive_all)

    def leave(self) -> Future[None]:
        left = self.submit(self._destroy)
        self._thread.shutdown(wait=False)
        return left

    def _join(self, address: GroupAddress, rank: int) -> None:
        """torch's public functions make only the default group and parts of it, so trainers all use its helper."""
        name, size = address.group_name, address.world_size
        if address.backend == "nccl":
            if self._device.type != "cuda":
                raise RequestError("backend", 'the runner is on the CPU, where NCCL cannot receive; use "gloo"')
            torch.cuda.set_device(self._device)
        try:
            store = distributed.TCPStore(address.master_address, address.master_port, size, timeout=CONNECT_PATIENCE)
            store.set_timeout(PATIENCE)
            helper: Any = c10d._new_process_group_helper
            prefixed, backend = distributed.PrefixStore(name, store), distributed.Backend(address.backend)
            self._group, _ = helper(size, rank, [], backend, prefixed, group_name=name, timeout=PATIENCE)
        except (RuntimeError, ValueError) as error:
            place = f"{address.master_address}:{address.master_port}"
            cure = "the trainer must form it at the same time, as rank 0"
            raise StartError(f"cannot join the group at {place} ({_cause(error)}); {cure}") from None
        c10d._world.pg_group_ranks[self._group] = {number: number for number in range(size)}

    def _destroy(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            distributed.destroy_process_group(group)


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
