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

from kt_service.checkpoint.generic import read_any_config
from kt_service.checkpoint.hub import find_model
from kt_service.common.errors import RequestError, ServiceError
from kt_service.runner.offload.link import attach
from kt_service.sidecar.fingerprint import ModelFingerprint
from kt_service.sidecar.running import RunningSidecar, require_config

MAILBOX_ROWS = 1024  # more go in pieces, and other clients get a turn between them
ID_TYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass
class _ExpertCall:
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
        self.info: ModelFingerprint = sidecar.fingerprint
        self._process = os.getpid()
        self._mailbox_lock = threading.RLock()  # a signal handler may close us while we wait
        self._in_mailbox: _ExpertCall | None = None
        self._own = threading.local()

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Starts the experts of the model's layer `layer`. The tensors are copied, and may be changed at once.

        x is [rows, hidden_size]. ids and weights are [rows, top_k], and the id -1 chooses nothing.
        """
        self._require_open()
        if getattr(self._own, "call", None):
            raise RequestError("submit", "this thread has a request under way; call wait() first")
        call = _ExpertCall(self._index_of(layer), _checked_copies(self.info, x, ids, weights), x.device)
        with self._mailbox_lock:
            self._post(call)
            self._own.call = call

    def wait(self) -> Tensor:
        """The weighted sums of this thread's request: a new FP32 [rows, hidden_size] on the device of x."""
        call: _ExpertCall | None = vars(self._own).pop("call", None)
        self._require_open()
        if call is None:
            raise RequestError("wait", "this thread has no request under way; call submit() first")
        with self._mailbox_lock:
            if call.sums is None:
                if self._in_mailbox is not call:  # another thread failed or was interrupted while collecting it
                    self._post(call)
                self._collect()
        return torch.from_numpy(call.sums).to(call.device)

    def close(self) -> None:
        """Detaches, and leaves the sidecar running. Also happens on garbage collection."""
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

    def _post(self, call: _ExpertCall) -> None:
        self._collect()  # for the thread that was here before, so that nobody depends on its calling `wait`
        self._send(call, 0)
        self._in_mailbox = call

    def _collect(self) -> None:
        call, self._in_mailbox = self._in_mailbox, None
        if call is None:
            return
        sums = np.empty(call.inputs[0].shape, np.float32)
        for start in range(0, max(1, len(sums)), MAILBOX_ROWS):
            if start:
                self._send(call, start)
            sums[start : start + MAILBOX_ROWS] = self._receive()
        call.sums = sums

    def _send(self, call: _ExpertCall, start: int) -> None:
        self._require_open()
        self._link.begin_step()
        self._link.submit(call.layer, *(tensor[start : start + MAILBOX_ROWS] for tensor in call.inputs))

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


def _checked_copies(
    fingerprint: ModelFingerprint, x: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor, columns in (
        ("x", x, fingerprint.hidden_size),
        ("ids", ids, fingerprint.top_k),
        ("weights", weights, fingerprint.top_k),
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
    if len(strays := ids[(ids < -1) | (ids >= fingerprint.num_experts)]):
        raise RequestError(
            "ids", f"must be from 0 to {fingerprint.num_experts - 1}, or -1 for none, not {int(strays[0])}"
        )
    return copy(x, torch.bfloat16), ids.int(), copy(weights, torch.float32)
