"""Sums and copies of tensors among the ranks: over NCCL if each has a GPU of its own, and otherwise over gloo.

They use no default process group, which is left to a program that embeds the model.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from kt_service.common.memory_file import new_memory_file

CONNECT_TIME = timedelta(seconds=60)
# A rank may be compiling a kernel. A dead or stopped one is noticed long before, by other means.
WAIT_TIME = timedelta(minutes=10)
ABORT_SECONDS = 10
NCCL_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # after a failure, end the collectives but not the process
}


def device_of(rank: int, first: torch.device) -> torch.device:
    """The device of a rank. With more ranks than GPUs, the GPUs are dealt round."""
    return first if first.type == "cpu" else torch.device("cuda", (first.index + rank) % torch.cuda.device_count())


def ranks_per_device(device: torch.device, size: int) -> int:
    return size if device.type == "cpu" or size == 1 else -(-size // torch.cuda.device_count())


@cache
def meeting_file() -> int:
    """Where ranks find each other. It has no name, and all the groups that this process leads share it.

    It is never closed: torch opens it by its number, and writes to it whenever a store happens to be freed.
    """
    return new_memory_file("kt-ranks")


def connect(file: int, group_name: str, rank: int, size: int, device: torch.device) -> "Collectives":
    store = c10d.PrefixStore(group_name, c10d.FileStore(f"/proc/self/fd/{file}", -1))
    store.set_timeout(CONNECT_TIME)
    kind = Nccl if device.type == "cuda" and ranks_per_device(device, size) == 1 else Gloo
    return kind(store, rank, size, device)


class Collectives:
    """Operations on contiguous tensors on the rank's device. A failure is a RuntimeError."""

    name: str
    fits_in_graphs = False
    _backend: Any

    def sum(self, tensor: Tensor) -> None:
        self._run(self._backend.allreduce, c10d.AllreduceOptions(), [tensor])

    def broadcast(self, tensor: Tensor) -> None:
        """Copies rank 0's tensor to the others."""
        options = c10d.BroadcastOptions()
        options.rootRank = options.rootTensor = 0
        self._run(self._backend.broadcast, options, [tensor])

    def stack(self, tensor: Tensor) -> Tensor:
        """Gives every rank's tensor, as [ranks, ...]."""
        whole = tensor.new_empty(self._backend.size(), *tensor.shape)
        self._run(self._backend._allgather_base, c10d.AllgatherOptions(), whole.flatten(0, 1), tensor)
        return whole

    def abort(self) -> None:
        """Ends every wait for the other ranks, once they are dead. Any thread may call it."""

    @staticmethod
    def _run(operation: Any, options: Any, *tensors: Any) -> None:
        options.timeout, options.asyncOp = WAIT_TIME, False  # NCCL then joins the current stream
        if work := operation(*tensors, options):
            work.wait()


class Gloo(Collectives):
    """A GPU's tensors pass through the host. Its sockets close with a rank, which ends every wait for it."""

    name = "gloo"

    def __init__(self, store: c10d.Store, rank: int, size: int, device: torch.device) -> None:
        gloo: Any = c10d.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [gloo.create_device("127.0.0.1")], CONNECT_TIME, 1
        self._backend = gloo(store, rank, size, options)
        self._check_peers(store, rank, size)

    def sum(self, tensor: Tensor) -> None:
        super().sum(on_host := tensor.cpu())
        tensor.copy_(on_host)

    def broadcast(self, tensor: Tensor) -> None:
        super().broadcast(on_host := tensor.cpu())
        tensor.copy_(on_host)

    def stack(self, tensor: Tensor) -> Tensor:
        return super().stack(tensor.cpu()).to(tensor.device)

    def _check_peers(self, store: c10d.Store, rank: int, size: int) -> None:
        """Any local user can reach gloo's ports, so each connection must show a secret from the file before its use."""
        secrets = os.urandom(16 * size)
        store.set(f"secrets of {rank}", secrets.hex())
        sent = torch.frombuffer(bytearray(secrets), dtype=torch.uint8).view(size, -1)
        options, received = c10d.AllToAllOptions(), torch.empty_like(sent)
        options.timeout = CONNECT_TIME
        self._backend.alltoall_base(received, sent, [], [], options).wait()
        for peer, shown in enumerate(received.numpy()):
            if shown.tobytes() != bytes.fromhex(store.get(f"secrets of {peer}").decode())[16 * rank :][:16]:
                raise RuntimeError(f"another program has connected in place of rank {peer}")


class Nccl(Collectives):
    name = "NCCL"
    fits_in_graphs = True

    def __init__(self, store: c10d.Store, rank: int, size: int, device: torch.device) -> None:
        with _environment_defaults(NCCL_DEFAULTS):
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = WAIT_TIME
            self._backend = c10d.ProcessGroupNCCL(store, rank, size, options)
            # Each kind connects and takes memory at its first use, which must come before the plan and any capture.
            self.sum(one := torch.ones(1, device=device))
            self.broadcast(one)
            self.stack(one)

    def abort(self) -> None:
        """It frees the GPU at once, but may not return until the graphs that hold collectives are gone."""
        (aborting := threading.Thread(target=self._backend.abort, daemon=True)).start()
        aborting.join(ABORT_SECONDS)


@contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
