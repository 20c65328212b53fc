"""Checks of single values that come from users. Each returns the value as a plain Python type."""

from typing import Any

from kt_service.text.validation import is_list, well_formed, wrong

__all__ = ["flag", "is_list", "text", "wrong"]


def flag(field: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong(field, "true or false", value)
    return value


def text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong(field, "a string", value)
    return well_formed(value)
