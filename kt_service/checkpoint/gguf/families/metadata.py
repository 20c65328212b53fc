"""Checked access to what a GGUF's header says about its model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kt_service.checkpoint.tensor_files import Tensors
from kt_service.common.errors import StartError

CONVERT_AGAIN = "download the file again, or convert the model with a recent llama.cpp"


@dataclass(frozen=True)
class Metadata:
    """Keys are given without the architecture's name, with which they start in the file."""

    path: Path
    architecture: str
    values: Mapping[str, Any]
    tensors: Tensors

    def get(self, key: str, default: Any = None) -> Any:
        """A list that gives every layer the same value reads as that value."""
        value = self.values.get(f"{self.architecture}.{key}", default)
        if isinstance(value, str) or not isinstance(value, Sequence):
            return value
        return value[0] if len(set(value)) == 1 else list(value)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        if type(value := self.get(key, default)) is not int or value < least:
            raise self._invalid(key, value, f"a whole number of at least {least}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 <= value < math.inf:
            raise self._invalid(key, value, "a number of at least 0")
        return value

    def require(self, key: str, *supported: Any) -> None:
        """Refuses a key that would change the model's equations in a way that is not implemented."""
        if (value := self.get(key)) is not None and value not in supported:
            raise self.error(f"{self.architecture}.{key} = {value!r:.80} is not supported; use a model without it")

    def has(self, tensor: str) -> bool:
        """Whether any layer has this tensor."""
        return self._in_any_layer(tensor) is not None

    def has_layer(self, number: int) -> bool:
        return any(name.startswith(f"blk.{number}.") for name in self.tensors)

    def size(self, *tensors: str, axis: int = -1) -> int:
        """A size of the first of these tensors that there is, for what older files have no key."""
        for name in tensors:
            if (found := self._in_any_layer(name)) and len(shape := self.tensors[found].shape) >= -axis:
                return shape[axis]
        raise self.error(f"there is no matrix {tensors[0]}; {CONVERT_AGAIN}")

    @property
    def pre_tokenizer(self) -> Any:
        """It tells apart the makers whose models share an architecture."""
        return self.values.get("tokenizer.ggml.pre")

    def error(self, problem: str) -> StartError:
        return StartError(f"{self.path}: {problem}")

    def _in_any_layer(self, tensor: str) -> str | None:
        return next((name for name in self.tensors if tensor in (name, name.split(".", 2)[-1])), None)

    def _invalid(self, key: str, value: Any, wanted: str) -> StartError:
        problem = "is missing" if value is None else f"must be {wanted}, not {value!r:.80}"
        return self.error(f"{self.architecture}.{key} {problem}; {CONVERT_AGAIN}")
