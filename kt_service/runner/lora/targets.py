"""The modules that a model's layers have opened to adapters, and where each one's pair goes."""

from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from kt_service.checkpoint.adapter.adapter import Adapter, dense_targets
from kt_service.checkpoint.cuts import Cut
from kt_service.checkpoint.families.family import Family
from kt_service.checkpoint.shards import Shard
from kt_service.common.errors import RequestError
from kt_service.runner.kernels.lora import LoRASite, PairStore
from kt_service.runner.kernels.torch_backend import TorchBackend


class Part(NamedTuple):
    """One module's rows within a stacked matrix."""

    module: str
    rows: np.ndarray | None = None  # of this rank's part of the module's matrix; None: all


class Targets:
    def __init__(self, family: Family, kernels: TorchBackend, shard: Shard) -> None:
        self.store = kernels.operation(PairStore)(kernels)
        targets = dense_targets(family)
        self._cuts = {module: shard.cut(f"{module}.weight") for module in targets}
        self._shapes = {module: self._cuts[module].shape(*shape) for module, shape in targets.items()}
        self._sites: list[tuple[LoRASite, tuple[Part, ...]]] = []

    @property
    def modules(self) -> set[str]:
        return {part.module for _, parts in self._sites for part in parts}

    def add(self, *parts: Part, by_rows: bool = True) -> LoRASite:
        widths = tuple(self._shapes[module][0] if rows is None else len(rows) for module, rows in parts)
        site = self.store.add_site(self._shapes[parts[0].module][1], widths, by_rows)
        self._sites.append((site, parts))
        return site

    def pack(self, adapter: Adapter) -> Any:
        """Packs an adapter's pairs for the store's `set_slot`."""
        if left := sorted(adapter.dense.keys() - self.modules):
            raise RequestError("lora_path", f"changes {', '.join(left)}, which take no adapter; train without them")
        return self.store.pack(
            (site, [_read(adapter, part, self._cuts[part.module]) for part in parts])
            for site, parts in self._sites
            if any(part.module in adapter.dense for part in parts)
        )


def _read(adapter: Adapter, part: Part, cut: Cut) -> np.ndarray | None:
    if part.module not in adapter.dense:
        return None
    a, b, scale = adapter.read_dense(part.module)
    a, b = cut.of_pair(a, b)
    scaled = (b if part.rows is None else b[part.rows]) * np.float32(scale)
    return np.concatenate((a.astype(bfloat16), scaled.astype(bfloat16).T), 1)
