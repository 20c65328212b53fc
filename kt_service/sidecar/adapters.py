"""Packs the routed part of an adapter into sealed memory, in the process that wants it computed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kt_service import _engine
from kt_service.checkpoint.adapter.adapter import Adapter
from kt_service.common.errors import RequestError
from kt_service.common.memory_file import new_memory_file
from kt_service.sidecar.machine import free_memory

# Shared memory that does not fit is not refused: the kernel kills some process, most likely the sidecar.
SPARE_BYTES = 256 << 20


@contextmanager
def packed_file(adapter: Adapter, layout: _engine.Layout) -> Iterator[int]:
    """Yields a descriptor of the packed adapter. The memory lasts for as long as any process has it mapped."""
    with ExitStack() as held:
        try:
            held.callback(os.close, memfd := new_memory_file("kt-adapter"))
            writer = _engine.AdapterWriter(memfd, layout)
            for layer in range(layout.layers):
                _add_layer(writer, adapter, layer, layout)
            writer.finish()
        except OSError as error:
            raise RequestError("lora_path", f"cannot make room for the adapter's routed experts: {error}") from None
        yield memfd


def _add_layer(writer: _engine.AdapterWriter, adapter: Adapter, layer: int, layout: _engine.Layout) -> None:
    parts = adapter.read_experts(layer)
    needed = sum(_padded_bytes(a.size + b.size, a.shape[1]) for a, b, _ in parts.values())
    if needed and needed + SPARE_BYTES > (free := free_memory()):
        raise RequestError(
            "lora_path",
            f"there is too little free RAM for the adapter's routed experts: {layer} of {layout.layers} layers took "
            f"{writer.size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is left; unload an adapter or use a lower rank",
        )
    try:
        writer.add_layer(**parts)
    except ValueError as error:
        raise RequestError("lora_path", f"in the routed experts of MoE layer {layer}, {error}") from None


def _padded_bytes(values: int, rank: int) -> int:
    return 2 * values // max(rank, 1) * (rank + -rank % _engine.PANEL_ROWS)
