"""A runner's connection to the sidecar: rows go into the mailbox, and the experts' weighted sums come back."""

import importlib.util
import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kt_service import _engine
from kt_service.checkpoint.adapter import Adapter
from kt_service.errors import RequestError, ServiceError
from kt_service.sidecar import protocol
from kt_service.sidecar.adapters import packed_file


def attach(address: str, device: torch.device, max_rows: int) -> "ExpertLink":
    """Blocks until the sidecar has loaded."""
    return GpuLink(address, device, max_rows) if device.type == "cuda" else CpuLink(address, max_rows)


def has_cuda_module() -> bool:
    return importlib.util.find_spec("kt_service._cuda") is not None


class ExpertLink(ABC):
    """Between `begin_step` and `end_step`, each `submit` is followed by one `wait`. Steps may overlap."""

    def __init__(self, address: str, max_rows: int, sleeps: bool) -> None:
        self._address = address
        self._connection, self._descriptors = protocol.attach(address, protocol.Attach(max_rows))
        arena, mailbox, doorbell = self._descriptors
        self.arena = _engine.Arena.open(arena)
        self._client = _engine.Client(mailbox, doorbell, self._connection.fileno(), sleeps)
        self._rows = self._open_steps = 0
        self._conversation = protocol.Conversation(address, self._connection)
        self._numbers: dict[_engine.PackedAdapter, int] = {}  # as the sidecar knows them
        sidecar = protocol.ask(address, "describe")
        self.name = f"{sidecar['format']}, {sidecar['kernels']}, {' + '.join(map(str, sidecar['threads']))} threads"

    def add_adapter(self, adapter: Adapter) -> _engine.PackedAdapter:
        """Packs its routed part and gives that to the sidecar. Any thread may, while steps run."""
        layout = self.arena.layout
        with packed_file(adapter, layout) as memfd:
            packed = _engine.PackedAdapter(memfd, layout)
            try:
                self._numbers[packed] = self._conversation.add_adapter(memfd)
            except protocol.RefusedError as error:
                raise RequestError("lora_path", str(error)) from None
        return packed

    def remove_adapter(self, packed: _engine.PackedAdapter) -> None:
        """No step may use it any more. Its memory goes with the last reference to `packed`."""
        self._conversation.remove_adapter(self._numbers.pop(packed))

    def seat(self, slot: int, packed: _engine.PackedAdapter | None) -> None:
        """No step under way may use the slot. The rows of an empty one get the base model's experts."""
        self._client.seat(slot, 0 if packed is None else self._numbers[packed])

    def begin_step(self) -> None:
        self._open_steps += 1
        self._client.open_step()

    @abstractmethod
    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor, slots: Tensor | None = None) -> None:
        """`layer` counts MoE layers. x is BF16 [rows, hidden]; ids (int32) and weights (FP32) are [rows, top_k].

        `slots` is int32 [rows], with 0 for the base model.
        """

    @abstractmethod
    def wait(self) -> Tensor:
        """FP32 [rows, hidden], valid until the next `submit`."""

    def end_step(self) -> None:
        """Call it once the step's results are on the host. If it raises, they must not be used."""
        self._open_steps = max(0, self._open_steps - 1)
        if not self._open_steps:
            self._client.close_step()
        if self._client.failure == _engine.REFUSED:
            raise ServiceError("the sidecar refused a layer, an expert or an adapter that it lacks; restart the server")
        if self._client.failure:
            raise ServiceError("the sidecar has died or stopped answering; restart the server")

    @property
    def tally(self) -> np.ndarray:
        """What the sidecar has done for this client, as it goes on counting."""
        return self._client.tally

    def stats(self) -> dict[str, Any]:
        return protocol.ask(self._address, "stats")

    def close(self) -> None:
        if self._connection.fileno() >= 0:
            del self._client, self.arena
            self._numbers.clear()
            self._connection.close()
            for descriptor in self._descriptors:
                os.close(descriptor)


class CpuLink(ExpertLink):
    """Sleeps while it waits, since the sidecar runs on the same cores."""

    def __init__(self, address: str, max_rows: int) -> None:
        super().__init__(address, max_rows, sleeps=True)

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor, slots: Tensor | None = None) -> None:
        self._rows = x.shape[0]
        self._client.submit(
            layer, x.view(torch.int16).numpy(), ids.numpy(), weights.numpy(), None if slots is None else slots.numpy()
        )

    def wait(self) -> Tensor:
        self._client.wait()
        return torch.from_numpy(self._client.sums[: self._rows])


class GpuLink(ExpertLink):
    """`submit` and `wait` only queue kernels, so a CUDA graph can capture them."""

    def __init__(self, address: str, device: torch.device, max_rows: int) -> None:
        from kt_service import _cuda

        super().__init__(address, max_rows, sleeps=False)
        self._device = device
        self._sums = torch.empty(self._client.sums.shape, dtype=torch.float32, device=device)
        with torch.cuda.device(device):
            self._handoff = _cuda.Handoff(self._client.address, self._client.size)

    def submit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor, slots: Tensor | None = None) -> None:
        self._rows = rows = x.shape[0]
        choices = (rows, self._client.top_k)
        self._handoff.post(
            layer=layer,
            rows=rows,
            x=_address(x, torch.bfloat16, (rows, self._sums.shape[1])),
            ids=_address(ids, torch.int32, choices),
            weights=_address(weights, torch.float32, choices),
            slots=0 if slots is None else _address(slots, torch.int32, (rows,)),
            stream=self._stream(),
        )

    def wait(self) -> Tensor:
        self._handoff.collect(rows=self._rows, out=self._sums.data_ptr(), stream=self._stream())
        return self._sums[: self._rows]

    def close(self) -> None:
        if self._connection.fileno() >= 0:
            torch.cuda.synchronize(self._device)
            del self._handoff, self._sums  # before the memory that they pin is unmapped
        super().close()

    def _stream(self) -> int:
        return torch.cuda.current_stream(self._device).cuda_stream


def _address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    if not (tensor.is_cuda and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        raise ValueError(f"expected a contiguous {dtype} {shape} on the GPU, not {tensor.dtype} {tuple(tensor.shape)}")
    return tensor.data_ptr()
