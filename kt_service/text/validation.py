"""What the pydantic models of all requests share: their base, the common types, and the wording of errors."""

import json
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from numbers import Integral
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Strict, ValidationError, model_validator

from kt_service.common.errors import RequestError

T = TypeVar("T")

LONGEST_QUOTED_NAME = 100
EMPTY: tuple[Any, ...] = ("", [], {})
SURROGATES = re.compile("[\ud800-\udfff](?:(?<=[\ud800-\udbff])[\udc00-\udfff])?")  # a pair, or one alone
# In place of pydantic's words, where those speak of Python and not of JSON.
PROBLEMS = {
    "model_type": "must be an object",
    "dict_type": "must be an object",
    "list_type": "must be a list",
    "tuple_type": "must be a list",
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "string_type": "must be a string",
    "too_long": "must have at most {max_length} {units}",
    "too_short": "must have {min_length} or more {units}",
    "string_too_short": "must have {min_length} or more {units}",
    "value_error": "{error}",
}


def well_formed(value: Any) -> Any:
    """The text or JSON value with U+FFFD for each half of a character, which a client that cuts UTF-16 leaves."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return SURROGATES.sub(_joined_or_replaced, value)
    elif isinstance(value, list | tuple):
        return [item if isinstance(item, (int, float)) else well_formed(item) for item in value]
    elif isinstance(value, Mapping):
        return {well_formed(name): well_formed(item) for name, item in value.items()}
    return value


def _joined_or_replaced(halves: re.Match[str]) -> str:
    return halves[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_int(value: Any) -> Any:
    """Many clients have one type for all numbers, and write 4 as 4.0."""
    is_whole = value.is_integer() if isinstance(value, float) else isinstance(value, Integral)
    return int(value) if is_whole and not isinstance(value, bool) else value


Text = Annotated[str, BeforeValidator(lambda value: well_formed(value) if isinstance(value, str) else value)]
Whole = Annotated[int, BeforeValidator(as_int)]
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


class ClosedFields(Fields):
    """An object of which no member goes unnoticed."""

    ignored: ClassVar[Collection[str]] = ()
    # The options that we lack, each with the values that ask for nothing. An empty value never asks for anything.
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {}

    @classmethod
    @cache
    def spellings(cls) -> frozenset[str]:
        """Names the model's fields as the caller spells them."""
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def settle_unknown(cls, names: Sequence[str]) -> None:
        if names:
            raise RequestError(names[0], "is not a field of this route; check its spelling or leave it out")

    @model_validator(mode="before")
    @classmethod
    def _settle_rest(cls, value: Any) -> Any:
        unknown = []
        for name, item in value.items() if isinstance(value, Mapping) else ():
            if item is None or name in cls.spellings() or name in cls.ignored:
                continue
            if (neutral := cls.unsupported.get(name)) is None:
                unknown.append(name[:LONGEST_QUOTED_NAME])
            elif item not in EMPTY and not any(is_same(item, harmless) for harmless in neutral):
                alternative = f" or send {json.dumps(neutral[0])}" if neutral else ""
                raise RequestError(name, f"is not supported; leave it out{alternative}")
        cls.settle_unknown(unknown)
        return value


def request_error(error: ValidationError, field: str = "") -> RequestError:
    """Words the first of pydantic's findings, under the caller's name for the field."""
    first = error.errors(include_url=False)[0]
    kind, path, context = first["type"], [field, *first["loc"]], first.get("ctx", {})
    if isinstance(inner := context.get("error"), RequestError):
        return RequestError(_spelled([*path, inner.field]), inner.problem)
    if kind == "missing":
        return RequestError(_spelled(path), "is missing; the request needs it")
    context["units"] = "characters" if isinstance(first["input"], str) else "items"
    problem = PROBLEMS[kind].format(**context) if kind in PROBLEMS else re.sub(r"^\w+ should", "must", first["msg"])
    item = ""
    while isinstance(path[-1], int) and kind != "model_type":  # a list of plain values is one field
        item = f"item {path.pop()} "
    return RequestError(_spelled(path), f"{item}{problem}, not {shown(first['input'])}")


def wrong(field: str, expected: str, value: Any) -> RequestError:
    return RequestError(field, f"must be {expected}, not {shown(value)}")


def shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "one so large"


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_same(value: Any, other: Any) -> bool:
    """Equality as in JSON, where false is not 0."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)


def _spelled(path: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".") or "body"
