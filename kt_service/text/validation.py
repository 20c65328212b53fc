"""What the pydantic models of all requests share: their base, the common types, and the wording of errors."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Strict, ValidationError, model_validator

from kt_service.errors import RequestError

T = TypeVar("T")

SURROGATES = re.compile("[\ud800-\udfff](?:(?<=[\ud800-\udbff])[\udc00-\udfff])?")
# In place of pydantic's words, where those speak of Python and not of JSON.
PROBLEMS = {
    "model_type": "must be an object",
    "dict_type": "must be an object",
    "list_type": "must be a list",
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "string_type": "must be a string",
    "too_long": "must have at most {max_length} items",
    "too_short": "must have {min_length} or more items",
    "value_error": "{error}",
}


def well_formed(value: Any) -> Any:
    """The text or JSON value with U+FFFD for each half of a character, which a client that cuts UTF-16 leaves."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return SURROGATES.sub(
                lambda run: run[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace"), value
            )
    elif isinstance(value, list):
        return [item if isinstance(item, (int, float)) else well_formed(item) for item in value]
    elif isinstance(value, dict):
        return {well_formed(name): well_formed(item) for name, item in value.items()}
    return value


def _as_int(value: Any) -> Any:
    """Many clients have one type for all numbers, and write 4 as 4.0."""
    is_whole = value.is_integer() if isinstance(value, float) else isinstance(value, Integral)
    return int(value) if is_whole and not isinstance(value, bool) else value


Text = Annotated[str, BeforeValidator(lambda value: well_formed(value) if isinstance(value, str) else value)]
Whole = Annotated[int, BeforeValidator(_as_int)]
# It takes a tuple too, and stops at the first bad item, since a body may hold millions.
Items = Annotated[list[T], Strict(False), FailFast()]


class Fields(BaseModel):
    """An object from a user. Null counts as absent, and unknown members are ignored.

    A validator raises ValueError("must be ...") about its value, or RequestError about a member of its value.
    """

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def read(cls, value: Any, field: str = "") -> Self:
        """Raises RequestError. `field` is where the request has the object, unless that is the whole body."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise request_error(error, field) from None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, Mapping) else value


def request_error(error: ValidationError, field: str = "") -> RequestError:
    """The first of pydantic's findings, under the caller's name for the field."""
    first = error.errors(include_url=False)[0]
    kind, path, context = first["type"], [field, *first["loc"]], first.get("ctx", {})
    if isinstance(inner := context.get("error"), RequestError):
        return RequestError(_spelled([*path, inner.field]), inner.problem)
    if kind == "missing":
        return RequestError(_spelled(path), "is missing; the request needs it")
    problem = PROBLEMS[kind].format(**context) if kind in PROBLEMS else re.sub(r"^\w+ should", "must", first["msg"])
    if isinstance(path[-1], int) and kind != "model_type":  # a list of plain values is one field
        problem = f"item {path.pop()} {problem}"
    return RequestError(_spelled(path), f"{problem}, not {shown(first['input'])}")


def wrong(field: str, expected: str, value: Any) -> RequestError:
    return RequestError(field, f"must be {expected}, not {shown(value)}")


def shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "one so large"


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _spelled(path: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".") or "body"
