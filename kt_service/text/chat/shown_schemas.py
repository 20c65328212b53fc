"""Rewrites a tool's schema for a chat template that shows only part of it. Grammars follow the original."""

import json
from typing import Any

from kt_service.text.grammar.schemas import Schema, Schemas, kind_of, value_of

UNIONS = ("anyOf", "oneOf")
SIMPLE_TYPES = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean", "null": "null"}
MAX_GROWTH = 8  # references can multiply a schema without end, so only this many times its size is copied in


def flattened(root: Schema) -> Schema:
    """Moves every argument into `properties`, and replaces each reference by what it means."""
    schemas, room = Schemas(root, "tools"), MAX_GROWTH * len(json.dumps(root))

    def inlined(value: Any, followed: frozenset[str]) -> Any:
        nonlocal room
        if isinstance(value, list):
            return [inlined(item, followed) for item in value]
        if not isinstance(value, dict):
            return value
        if not isinstance(reference := value.get("$ref"), str):
            return {key: inlined(item, followed) for key, item in value.items()}
        target = _schema(schemas.find(reference))
        if reference in followed or room < 0:
            target = {"type": "object"} if "properties" in target else {}
        target = _without(target, "$defs", "definitions")
        room -= len(json.dumps(target))
        return inlined(target | _without(value, "$ref"), followed | {reference})

    flat = _merged(inlined(_without(root, "$defs", "definitions"), frozenset("#")))
    return flat | {"properties": _properties(flat)} if "properties" in flat else flat  # templates fail on `true`


def for_harmony(root: Schema) -> Schema:
    """gpt-oss's template writes types in TypeScript, but knows only simple ones. It prints a list of types as is."""

    def fitted(schema: Schema) -> Schema:
        written = _typescript(schema)
        shown = {key: schema[key] for key in ("description", "enum", "default") if key in schema}
        if "enum" in shown and not isinstance(shown.get("default", ""), str):  # the template would fail on it
            shown["default"] = json.dumps(shown["default"])
        return shown | {"type": written if written in ("string", "number", "boolean") else [written]}

    flat = flattened(root)
    return flat | {"properties": {key: fitted(schema) for key, schema in _properties(flat).items()}}


def single_typed(root: Schema) -> Schema:
    """Gemma's template shows one type for each value. What it would lose of the type goes into the description."""
    return _one_type(flattened(root) | {"type": "object"})


def _one_type(given: Schema) -> Schema:
    schema = given
    while len(options := _options(schema)) == 1:
        schema = _merged(schema) if "properties" in schema else options[0] | _without(schema, *UNIONS, "allOf")
    if options and all("properties" in option for option in options):
        schema = _merged(schema)
    values = [schema["const"]] if "const" in schema else value_of(schema, "enum", list)
    named = _kinds(schema) or [kind for option in options for kind in _kinds(option)]
    kinds = [kind for kind in dict.fromkeys(named) if kind != "null"] or named[:1]
    shown = _without(schema, "const") | {"type": " | ".join(kinds) or "any"} | ({"enum": values} if values else {})
    if "null" in _alternatives(given):
        shown["nullable"] = True
    if kinds == ["object"]:  # without `properties`, the template takes the other keywords for them
        shown["properties"] = {key: _one_type(part) for key, part in _properties(schema).items()}
    if "required" in schema:
        shown["required"] = _required(schema)
    if items := _schema(schema.get("items")):
        shown["items"] = _one_type(items)
    is_row = _parts(schema, "prefixItems") or _parts(schema, "items") or (items and kinds != ["array"])
    if options or is_row or (values and kinds != ["string"]) or _schema(schema.get("additionalProperties")):
        shown["description"] = f"{schema.get('description') or ''}\nType: {_typescript(given)}".lstrip()
    return shown


def _options(schema: Schema) -> list[Schema]:
    """The parts of a union or an intersection, apart from null."""
    return [part for word in (*UNIONS, "allOf") for part in _parts(schema, word) if part.get("type") != "null"]


def _kinds(schema: Schema) -> list[str]:
    """The types that a schema names, or else those that its other keywords imply."""
    if "type" in schema:
        return [str(kind).lower() for kind in value_of(schema, "type", list) or [schema["type"]]]
    implied = [kind for word, kind in (("properties", "object"), ("items", "array")) if word in schema]
    return implied or list(map(kind_of, [schema["const"]] if "const" in schema else value_of(schema, "enum", list)))


def _merged(schema: Schema) -> Schema:
    """Merges an object's branches: an argument that several of them have takes any of its forms."""
    if not any(_parts(schema, word) for word in (*UNIONS, "allOf")):
        return schema
    own = _without(schema, *UNIONS, "allOf")
    parts = [own, *map(_merged, _parts(schema, "allOf"))]
    required = [key for part in parts for key in _required(part)]
    for word in UNIONS:
        if options := list(map(_merged, _parts(schema, word))):
            parts += options
            shared = set.intersection(*(set(_required(option)) for option in options))
            required += [key for key in _required(options[0]) if key in shared]
    forms: dict[str, list[Schema]] = {}
    for part in parts:
        for key, form in _properties(part).items():
            forms.setdefault(key, []).append(form)
    properties = {key: each[0] if each.count(each[0]) == len(each) else {"anyOf": each} for key, each in forms.items()}
    return own | {"type": "object", "properties": properties, "required": list(dict.fromkeys(required))}


def _typescript(schema: Schema) -> str:
    return " | ".join(_alternatives(schema))


def _alternatives(schema: Schema) -> list[str]:
    if len(parts := _parts(schema, "allOf")) == 1:
        return _alternatives(parts[0] | _without(schema, "allOf"))
    if "const" in schema or value_of(schema, "enum", list):
        written = [json.dumps(value, ensure_ascii=False) for value in schema.get("enum") or [schema["const"]]]
    elif "properties" in schema or any("properties" in part for part in parts):
        written = [_object(_merged(schema))]
    elif options := _parts(schema, "anyOf") or _parts(schema, "oneOf") or parts:
        inherited = {"type": schema["type"]} if isinstance(schema.get("type"), str) else {}
        written = [text for option in options for text in _alternatives(inherited | option)]
    else:
        kinds = value_of(schema, "type", list) or [schema.get("type")]
        written = [_of_kind(kind, schema) for kind in dict.fromkeys(map(str, kinds))]
    if schema.get("nullable") is True or "null" in value_of(schema, "type", list):
        written.append("null")
    return list(dict.fromkeys(written))


def _of_kind(kind: str, schema: Schema) -> str:
    if kind == "object":
        return _object(schema)
    if kind != "array":
        return SIMPLE_TYPES.get(kind, "any")
    if row := _parts(schema, "prefixItems") or _parts(schema, "items"):
        return f"[{', '.join(map(_typescript, row))}]"
    items = _alternatives(_schema(schema.get("items")))
    return f"({' | '.join(items)})[]" if items[1:] else f"{items[0]}[]"


def _object(schema: Schema) -> str:
    lines, required = [], set(_required(schema))
    for key, member in _properties(schema).items():
        lines += [f"// {member['description']}"] if member.get("description") else []
        default = f" // default: {json.dumps(member['default'], ensure_ascii=False)}" if "default" in member else ""
        lines.append(f"{key}{'' if key in required else '?'}: {_typescript(member)},{default}")
    if others := _schema(schema.get("additionalProperties")):
        lines.append(f"[key: string]: {_typescript(others)},")
    return "\n".join(["{", *lines, "}"]) if lines else "object"


def _properties(schema: Schema) -> dict[str, Schema]:
    return {key: _schema(value) for key, value in value_of(schema, "properties", dict).items() if value is not False}


def _required(schema: Schema) -> list[str]:
    return [key for key in value_of(schema, "required", list) if isinstance(key, str)]


def _parts(schema: Schema, word: str) -> list[Schema]:
    return list(map(_schema, value_of(schema, word, list)))


def _schema(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _without(schema: Schema, *words: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in words}
