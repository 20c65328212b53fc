"""One layer's routed experts, computed by a running `kt-experts`, for any torch program."""

import os
import threading
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kt_service.checkpoint import find_model
from kt_service.checkpoint.generic import read_any_config
from kt_service.common.errors import RequestError, ServiceError
from kt_service.runner.offload.link import attach
from kt_service.sidecar.fingerprint import ModelFingerprint
from kt_service.sidecar.running import RunningSidecar, require_config

MAILBOX_ROWS = 1024  # more go in pieces, and other clients get a turn between them
ID_TYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass
class _Job:
    layer: int  # among the MoE layers
    inputs: tuple[Tensor, Tensor, Tensor]  # copies, in the mailbox's types
    device: torch.device
    sums: np.ndarray | None = None


class ExpertClient:
    """Attaches to the `kt-experts` at `address`, and waits until it has loaded.

    With `model`, a folder or a hub name, it checks that the sidecar holds that model. Threads may share a client,
    and each may have one request under way.
    """

    def __init__(self, address: str | os.PathLike[str], *, model: str | os.PathLike[str] | None = None) -> None:
        with ExitStack() as resources:
            self._sidecar = sidecar = resources.enter_context(RunningSidecar(address))
            if model is not None:
                name = os.fspath(model)
                require_config(sidecar.address, name, read_any_config(find_model(name, "dummy", read_any_config)))
                sidecar.require_model(name, find_model(name, "auto", read_any_config))
            with sidecar.blamed():
                self._link = attach(sidecar.address, torch.device("cpu"), MAILBOX_ROWS)
            resources.callback(self._link.close)
            sidecar.wait_ready()
            if not self._link.arena.whole:
                raise ServiceError(f"an update of the experts at {sidecar.address} broke off; restart kt-experts")
            self._release = weakref.finalize(self, resources.pop_all().close)
        self._release.atexit = False  # a daemon thread may still be waiting, and the sidecar sees us go anyway
        self.info: ModelFingerprint = sidecar.card
        self._process = os.getpid()
        self._mailbox_lock = threading.RLock()  # a signal handler may close us while we wait
        self._in_mailbox: _Job | None = None
        self._own = threading.local()

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Starts the experts of the model's layer `layer`. The tensors are copied, and may be changed at once.

        x is [rows, hidden_size]. ids and weights are [rows, top_k], and the id -1 chooses nothing.
        """
        self._require_open()
        if getattr(self._own, "job", None):
            raise RequestError("submit", "this thread has a request under way; call wait() first")
        job = _Job(self._index_of(layer), _checked_copies(self.info, x, ids, weights), x.device)
        with self._mailbox_lock:
            self._post(job)
            self._own.job = job

    def wait(self) -> Tensor:
        """The weighted sums of this thread's request: a new FP32 [rows, hidden_size] on the device of x."""
        job: _Job | None = vars(self._own).pop("job", None)
        self._require_open()
        if job is None:
            raise RequestError("wait", "this thread has no request under way; call submit() first")
        with self._mailbox_lock:
            if job.sums is None:
                if self._in_mailbox is not job:  # another thread failed or was interrupted while collecting it
                    self._post(job)
                self._collect()
        return torch.from_numpy(job.sums).to(job.device)

    def close(self) -> None:
        """Leaves the sidecar running. Also happens on garbage collection."""
        if os.getpid() == self._process:
            with self._mailbox_lock:
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if os.getpid() != self._process:
            raise ServiceError("this ExpertClient belongs to the process that made it; make a new one after a fork")
        if not self._release.alive:
            raise ServiceError("this ExpertClient is closed; make a new one")

    def _index_of(self, layer: int) -> int:
        if isinstance(layer, bool) or not isinstance(layer, Integral) or layer not in self.info.moe_layers:
            raise RequestError("layer", f"must be one of the MoE layers {list(self.info.moe_layers)}, not {layer!r}")
        return self.info.moe_layers.index(layer)

    def _post(self, job: _Job) -> None:
        self._collect()  # for the thread that was here before, so that nobody depends on its calling `wait`
        self._send(job, 0)
        self._in_mailbox = job

    def _collect(self) -> None:
        job, self._in_mailbox = self._in_mailbox, None
        if job is None:
            return
        sums = np.empty(job.inputs[0].shape, np.float32)
        for start in range(0, max(1, len(sums)), MAILBOX_ROWS):
            if start:
                self._send(job, start)
            sums[start : start + MAILBOX_ROWS] = self._receive()
        job.sums = sums

    def _send(self, job: _Job, start: int) -> None:
        self._require_open()
        self._link.begin_step()
        self._link.submit(job.layer, *(tensor[start : start + MAILBOX_ROWS] for tensor in job.inputs))

    def _receive(self) -> np.ndarray:
        self._require_open()
        sums = self._link.wait().numpy()
        try:
            self._link.end_step()
        except ServiceError:
            raise ServiceError(
                f"the sidecar at {self._sidecar.address} has ended or stopped answering; "
                "start kt-experts again, and make a new ExpertClient"
            ) from None
        return sums


def _checked_copies(card: ModelFingerprint, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor, columns in (
        ("x", x, card.hidden_size),
        ("ids", ids, card.top_k),
        ("weights", weights, card.top_k),
    ):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            raise RequestError(name, "must be a dense torch tensor that holds values")
        if tensor.ndim != 2 or tensor.shape != (len(x), columns):
            rows = "rows" if name == "x" else len(x)
            raise RequestError(name, f"must have the shape [{rows}, {columns}], not {list(tensor.shape)}")
        if not (tensor.dtype in ID_TYPES if name == "ids" else tensor.is_floating_point()):
            raise RequestError(
                name, f"must hold {'signed integers' if name == 'ids' else 'floats'}, not {tensor.dtype}"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RequestError(name, "needs a gradient, which the sidecar cannot give; use torch.no_grad()")

    def copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

    ids = copy(ids, torch.int64)  # checked before narrowing could wrap an id into range
    if len(strays := ids[(ids < -1) | (ids >= card.num_experts)]):
        raise RequestError("ids", f"must be from 0 to {card.num_experts - 1}, or -1 for none, not {int(strays[0])}")
    return copy(x, torch.bfloat16), ids.int(), copy(weights, torch.float32)
