"""Takes a JSON schema apart into alternatives of one type each. Agents send schemas with faults, so no fault raises."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from kt_service.common.errors import RequestError

Schema = dict[str, Any]
Parts = tuple[Any, ...]  # schemas that a value must all fit

KIND_OF_TYPE = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
KINDS = frozenset(KIND_OF_TYPE.values())
# Tools that are written by hand have Python's names, and those for Gemini have capitals.
FOREIGN_TYPES = {python.__name__: kind for python, kind in KIND_OF_TYPE.items()}
NUMBER_KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
# What limits the values of each type, and can be enforced.
KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": NUMBER_KEYWORDS,
    "number": NUMBER_KEYWORDS,
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    ),
}
CONDITIONS = ("if", "dependentSchemas", "dependencies")  # they may declare further properties
UNENFORCED = (*CONDITIONS, "not", "contains", "dependentRequired", "unevaluatedItems", "unevaluatedProperties")
INVITATIONS = ("additionalProperties", "patternProperties", "propertyNames", *CONDITIONS)
LIMITING = {*UNENFORCED, *(keyword for keywords in KEYWORDS.values() for keyword in keywords)}
NAMING = {"$id": "", "$anchor": "#"}  # with what a reference puts before the name
FREE_STEPS, STEPS_PER_CHARACTER = 5000, 2


def kind_of(value: Any) -> str:
    return KIND_OF_TYPE[type(value)]


@dataclass(frozen=True)
class Branch:
    """One alternative of a schema: the values of one type that fit all of `parts`, whose unions are resolved."""

    kind: str
    parts: tuple[Schema, ...] = ()
    values: list[Any] | None = None  # the only ones, if the schema lists them

    def each(self, keyword: str, kind: Any = object) -> list[Any]:
        """What the parts give for a keyword, where it has the right type."""
        return [part[keyword] for part in self.parts if keyword in part and isinstance(part[keyword], kind)]

    def bounds(self, counted: str) -> tuple[int, int | None]:
        """Gives the least and the most of the `Length`, the `Items` or the `Properties`."""
        return max([0, *self.each(f"min{counted}", int)]), min(self.each(f"max{counted}", int), default=None)

    @cached_property
    def required(self) -> dict[str, None]:
        """The required keys, in the schema's order."""
        return dict.fromkeys(key for keys in self.each("required", list) for key in keys if isinstance(key, str))

    @cached_property
    def declared(self) -> dict[str, None]:
        return dict.fromkeys(key for named in self.each("properties", dict) for key in named) | self.required

    def member(self, key: str) -> Parts:
        """What an object's value under this key must fit."""
        pairs = zip(self.parts, self._for_unnamed, strict=True)
        return tuple(value_of(part, "properties", dict).get(key, other) for part, other in pairs)

    @cached_property
    def _for_unnamed(self) -> list[Any]:
        """For each part, what a key that it does not name may have. A caller's patterns are too slow to try here."""
        rules = [
            (value_of(part, "patternProperties", dict), part.get("additionalProperties", True)) for part in self.parts
        ]
        return [{"anyOf": [*matched.values(), other]} if matched else other for matched, other in rules]

    def undeclared(self, pattern: str | None) -> Parts:
        """What the value must fit under any other key that matches this one of `patternProperties`, or none of them."""
        patterns = (value_of(part, "patternProperties", dict) for part in self.parts)
        pairs = zip(self.parts, patterns, strict=True)
        return tuple(rules.get(pattern, part.get("additionalProperties", True)) for part, rules in pairs)

    def item(self, place: int | None) -> Parts:
        """What an array's item must fit. None is any place after those that have schemas of their own."""
        layouts = map(_array_layout, self.parts)
        return tuple(first[place] if place is not None and place < len(first) else rest for first, rest in layouts)

    @property
    def placed_items(self) -> int:
        return max((len(_array_layout(part)[0]) for part in self.parts), default=0)


@dataclass(frozen=True)
class _Meet:
    """The intersection of several schemas."""

    kinds: frozenset[str] = KINDS
    parts: tuple[Schema, ...] = ()
    values: dict[str, Any] | None = None  # by their JSON

    def __and__(self, other: "_Meet") -> "_Meet":
        if self.values is None or other.values is None:
            values = other.values if self.values is None else self.values
        else:
            values = {text: value for text, value in self.values.items() if text in other.values}
        parts = {id(part): part for part in self.parts + other.parts}
        return _Meet(self.kinds & other.kinds, tuple(parts.values()), values)

    def __bool__(self) -> bool:
        return bool(self.kinds) and self.values != {}

    def branches(self) -> Iterator[Branch]:
        for kind in sorted(self.kinds):
            if self.values is None:
                if kind != "integer" or "number" not in self.kinds:
                    yield Branch(kind, self.parts)
            elif values := [value for value in self.values.values() if self._kind(value) == kind]:
                if kind in ("object", "array"):
                    yield from (Branch(kind, (*self.parts, _exactly(value))) for value in values)
                else:
                    yield Branch(kind, self.parts, values)

    def _kind(self, value: Any) -> str:
        is_whole = isinstance(value, float) and value.is_integer() and "number" not in self.kinds
        return "integer" if is_whole else kind_of(value)


class Schemas:
    """A schema, and the alternatives that any part of it offers. `oneOf` counts as `anyOf`."""

    def __init__(self, schema: Schema, field: str) -> None:
        self.schema = schema
        self.field = field  # where the request has it
        self.faults: list[str] = []  # of the parts that have been read so far; a faulty part allows anything
        self._steps_left = FREE_STEPS + STEPS_PER_CHARACTER * len(json.dumps(schema))
        # By the identity of what they were made from, so that a part which many refer to is read once.
        self._unions: dict[int, tuple[Any, list[_Meet]]] = {}
        self._branches: dict[frozenset[int], list[Branch]] = {}

    def branches(self, *parts: Any) -> list[Branch]:
        """Gives the alternatives that fit all these parts. Raises RequestError if unions make far too many."""
        unions = {id(union): union for union in (self._union(part) for part in parts if part is not True)}
        if (key := frozenset(unions)) not in self._branches:
            self._branches[key] = [branch for meet in self._all_of(unions.values()) for branch in meet.branches()]
        return self._branches[key]

    def _union(self, part: Any) -> list[_Meet]:
        if id(part) not in self._unions:
            self._unions[id(part)] = part, []  # no value comes of a part that is only a reference to itself
            self._unions[id(part)] = part, self._read(part)
        return self._unions[id(part)][1]

    def _read(self, schema: Any) -> list[_Meet]:
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self.faults.append(f"{json.dumps(schema):.40} stands where a schema should")
            return [] if schema is False else [_Meet()]
        if schema.get("not") in ({}, True):  # how zod says that a value may be absent
            return []
        own = _Meet(self._kinds(schema), (schema,) if schema.keys() & LIMITING else (), _listed(schema))
        unions = [[own] if own else []] if own != _Meet() else []
        unions += map(self._union, value_of(schema, "allOf", list))
        if isinstance(reference := schema.get("$ref"), str):
            unions.append(self._union(self.find(reference)))
        for word in ("anyOf", "oneOf"):
            if options := value_of(schema, word, list):
                unions.append(list({id(meet): meet for option in options for meet in self._union(option)}.values()))
        meets = self._all_of(unions)
        return [*meets, _Meet(frozenset(["null"]))] if schema.get("nullable") is True else meets  # as OpenAPI says it

    def _all_of(self, unions: Iterable[list[_Meet]]) -> list[_Meet]:
        meets, *others = list(unions) or [[_Meet()]]
        for union in others:
            self._spend(len(meets) * len(union))
            meets = [both for first in meets for second in union if (both := first & second)]
        return meets

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise RequestError(self.field, "has too many alternatives, through its unions and references; simplify it")

    def _kinds(self, schema: Schema) -> frozenset[str]:
        if "type" not in schema:
            return KINDS
        named = value_of(schema, "type", list) or [schema["type"]]
        if not all(isinstance(name, str) and name in KINDS for name in named):
            self.faults.append(f"{json.dumps(schema['type']):.40} is not a type of JSON")
            named = [FOREIGN_TYPES.get(name, name) for name in map(str.lower, map(str, named))]
            if not KINDS.issuperset(named):
                return KINDS
        return frozenset(named + ["integer"] * ("number" in named))

    def find(self, reference: str) -> Any:
        """The part that a `$ref` means."""
        name, _, pointer = unquote(reference).partition("#")
        with suppress(LookupError, TypeError, ValueError):
            if pointer and not pointer.startswith("/"):
                return self._named[f"#{pointer}"]
            found: Any = self._named[name] if name else self.schema
            for step in pointer.split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
            return found
        self.faults.append(f"the reference {reference!r:.80} leads nowhere in it")
        return True

    @cached_property
    def _named(self) -> dict[str, Any]:
        """The parts that have an `$id` or an `$anchor`."""
        named: dict[str, Schema] = {}
        waiting: list[Any] = [self.schema]
        for part in waiting:
            if isinstance(part, dict):
                named |= {mark + part[word]: part for word, mark in NAMING.items() if isinstance(part.get(word), str)}
            waiting += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        return named


class Parameters(Schemas):
    """The schema of a tool's arguments. `shapes` are the objects that it allows."""

    def __init__(self, schema: Schema, field: str) -> None:
        super().__init__(schema, field)
        if not (shapes := [branch for branch in self.branches(schema) if branch.kind == "object"]):
            self.faults.append("it allows no object")
        self.shapes = self._closed(shapes) if any(shape.each("properties") for shape in shapes) else shapes

    def readings(self, key: str) -> list[list[Branch]]:
        """What an argument may be, in each shape that allows it."""
        return [branches for shape in self.shapes if (branches := self.branches(*shape.member(key)))]

    def _closed(self, shapes: list[Branch]) -> list[Branch]:
        """A model that invents an argument has made a mistake, unless the schema invites it to.

        Each shape takes the arguments of the others, or one of those would force the model into another shape.
        """
        known: dict[str, Schema] = {}
        for shape in shapes:
            for key in shape.declared:
                known.setdefault(key, {"anyOf": []})["anyOf"].append({"allOf": list(shape.member(key))})
        closed = []
        for shape in shapes:
            self._spend(len(known))
            closure = {"properties": known | dict.fromkeys(shape.declared, True), "additionalProperties": False}
            closed.append(shape if any(map(shape.each, INVITATIONS)) else Branch("object", (*shape.parts, closure)))
        return closed


def value_of(schema: Schema, keyword: str, kind: type) -> Any:
    """Gives an empty value where the keyword is absent, or has another type."""
    return value if isinstance(value := schema.get(keyword), kind) else kind()


def _listed(schema: Schema) -> dict[str, Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return {json.dumps(value, sort_keys=True): value for value in values} if isinstance(values, list) else None


def _exactly(value: dict[str, Any] | list[Any]) -> Schema:
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _array_layout(schema: Schema) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of the rest."""
    if isinstance(schema.get("items"), list):  # as before draft 2020
        return schema["items"], schema.get("additionalItems", True)
    return value_of(schema, "prefixItems", list), schema.get("items", True)
