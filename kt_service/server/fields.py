"""Reads a request's JSON so that no field goes unnoticed."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kt_service.errors import RequestError
from kt_service.server import bodies
from kt_service.text import checks

LONGEST_QUOTED_NAME = 100


class Fields:
    """A JSON object whose fields are taken one by one. Null counts as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise checks.wrong(path or "body", "a JSON object", value)
        self._left = {name: item for name, item in value.items() if item is not None}
        self.nulls = value.keys() - self._left.keys()
        self._prefix = f"{path}." if path else ""

    @classmethod
    def parse(cls, body: bytes) -> Any:
        return bodies.parse(body)

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def take_flag(self, name: str) -> bool:
        return checks.flag(self._prefix + name, self.take(name, False))

    def take_object(self, name: str) -> "Fields":
        return Fields(self.take(name, {}), self._prefix + name)

    def take_present(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self.take(name) for name in names if name in self._left}

    def names_left(self) -> list[str]:
        return list(self._left)

    def refuse_rest(self, neutral: Mapping[str, Sequence[Any]]) -> None:
        """`neutral` lists options that we lack, each with the values that ask for nothing."""
        for name, value in self._left.items():
            field = self._prefix + name[:LONGEST_QUOTED_NAME]
            if name not in neutral:
                raise RequestError(field, "is not a field of this route; check its spelling or leave it out")
            if not any(_same(value, harmless) for harmless in neutral[name]):
                alternative = f" or send {json.dumps(neutral[name][0])}" if neutral[name] else ""
                raise RequestError(field, f"is not supported; leave it out{alternative}")


def _same(value: Any, other: Any) -> bool:
    return value == other and isinstance(value, bool) == isinstance(other, bool)
