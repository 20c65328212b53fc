"""Checks of single values that come from users. Each returns the value as a plain Python type."""

import reprlib
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from kt_service.errors import RequestError
from kt_service.text.validation import well_formed


def wrong(field: str, expected: str, value: Any) -> RequestError:
    return RequestError(field, f"must be {expected}, not {_shown(value)}")


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "one so large"


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def whole_number(field: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise wrong(field, f"a whole number from {least} to {most}", value)
    return int(value)


def number(field: str, value: Any, least: float, most: float) -> float:
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most:
        raise wrong(field, f"a number from {least} to {most}", value)
    return float(value)


def flag(field: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong(field, "true or false", value)
    return value


def text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong(field, "a string", value)
    return well_formed(value)
