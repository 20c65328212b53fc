"""The runner's half of an update: every weight but the routed experts.

A layer is rebuilt from all its tensors, however few have changed. So those that an update brought are kept in a spool,
and the others are read from the folder that the server started with.
"""

import math
from collections.abc import Mapping

import numpy as np

from kt_service.checkpoint.formats import BF16, exact_values
from kt_service.checkpoint.gguf.split_weights import SplitWeight
from kt_service.checkpoint.gguf.weights import GgufWeight
from kt_service.checkpoint.layouts import ID_TABLES
from kt_service.checkpoint.random_weights import RandomWeight
from kt_service.checkpoint.spool import Spool
from kt_service.checkpoint.stored_weight import StoredWeight
from kt_service.checkpoint.weights import Checkpoint
from kt_service.common.errors import StartError

Weights = Mapping[str, StoredWeight]


class DenseWeights:
    def __init__(self, checkpoint: Checkpoint, spool: Spool, expands: bool) -> None:
        self._checkpoint, self._spool, self._expands = checkpoint, spool, expands
        self._served = {name: _encoding_of(weight) for name, weight in checkpoint.weights.items()}

    def check(self, weights: Weights) -> None:
        """Checks from their headers that the weights can replace the served ones."""
        for name, weight in weights.items():
            new, served = _encoding_of(weight), self._served[name]
            becomes_bf16 = self._expands or (served == "bf16" and new not in ("fp8", "fp8_block"))
            if new != served and not becomes_bf16:
                raise StartError(
                    f"{name} is {new}, but the served one is {served}; give it so, or restart with --dense-format bf16"
                )
        layers = set(map(self._layer_of, weights))
        self._checkpoint.require_unchanged(
            n for n in self._checkpoint.weights if n not in weights and self._layer_of(n) in layers
        )

    def check_tables(self, weights: Weights) -> None:
        experts = self._checkpoint.config.num_experts
        for name in weights:
            if name.endswith(ID_TABLES) and not np.isin(weights[name].read_exact(), range(experts)).all():
                raise StartError(f"{name} names experts beyond the model's {experts}; check the table")

    def by_layer(self, weights: Weights) -> dict[int | None, dict[str, StoredWeight]]:
        layers: dict[int | None, dict[str, StoredWeight]] = {}
        for name, weight in weights.items():
            layers.setdefault(self._layer_of(name), {})[name] = weight
        return layers

    def forget_replaced(self) -> None:
        held = (weight for weight in self._checkpoint.weights.values() if isinstance(weight, StoredWeight))
        self._spool.keep_only(tensor for weight in held for tensor in weight.tensors)

    def read(self, name: str, count: int) -> np.ndarray:
        """Reads a weight's first `count` items."""
        self._checkpoint.require_unchanged([name])
        weight = self._checkpoint.weights[name]
        if isinstance(weight, RandomWeight):
            return weight.read_exact()[:count]
        if weight.encoding != BF16:
            return exact_values(weight.read(0, slice(count)))
        if isinstance(weight, GgufWeight | SplitWeight):
            return weight.read_exact()[:count]
        return weight.codes.read(0, count * math.prod(weight.shape[1:])).reshape(count, *weight.shape[1:])

    def _layer_of(self, name: str) -> int | None:
        """The layer that a weight is in; None for the embedding and the head."""
        inside = name.removeprefix(f"{self._checkpoint.family.layers}.")
        return None if inside == name else int(inside.partition(".")[0])


def _encoding_of(weight: StoredWeight | RandomWeight) -> str:
    return " and ".join(str(part.encoding) for part in getattr(weight, "halves", None) or [weight])
