"""From a request's bytes to JSON values, within limits."""

import json
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException

from kt_service.common.errors import RequestError
from kt_service.server.workers import LARGE_BODY
from kt_service.text.validation import well_formed

LARGEST_BODY = 32 << 20
MAX_BRACKETS = 1_000_000  # the parser holds the GIL, for half a second per million lists or objects
MAX_STRINGS = 500_000  # and as long for these, if they are the names of one object's members
DEEPEST_NESTING = 128  # whatever reads the values later may then recurse

# The parser lets other threads run only while it calls Python.
_YIELDING: dict[str, Any] = {
    "parse_int": lambda digits: int(digits),
    "parse_float": lambda digits: float(digits),
    "object_hook": lambda members: members,
}


async def read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"body: is larger than {LARGEST_BODY >> 20} MiB; send less")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise too_large
    return bytes(body)


def parse(body: bytes) -> Any:
    brackets = body.count(b"[") + body.count(b"{")
    if brackets > MAX_BRACKETS:
        raise RequestError("body", f"has more than {MAX_BRACKETS} opening brackets; send less")
    if (body.count(b'"') - body.count(b'\\"')) // 2 > MAX_STRINGS:
        raise RequestError("body", f"has more than {MAX_STRINGS} strings; send less")
    too_deep = RequestError("body", f"is nested more than {DEEPEST_NESTING} levels deep; flatten it")
    try:
        value = json.loads(body, **(_YIELDING if len(body) > LARGE_BODY else {}))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None
    if brackets > DEEPEST_NESTING and _depth(value) > DEEPEST_NESTING:
        raise too_deep
    return well_formed(value)


def _depth(value: Any) -> int:
    depth = 0
    level: list[Any] = [[value]]
    while level := [
        item
        for parent in level
        for item in (parent.values() if isinstance(parent, dict) else parent)
        if isinstance(item, (list, dict))
    ]:
        depth += 1
    return depth
