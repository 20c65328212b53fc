"""JSON, server-sent events and errors, as they go on the wire."""

import json
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from starlette.exceptions import HTTPException

from kt_service.common.errors import QueueFullError, RequestError
from kt_service.server.supervision.runner_link import UnavailableError

END_OF_STREAM = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"
RETRY_SECONDS = 1
ITEMS_AT_ONCE = 256

# ASCII only: some clients split a stream at U+2028, and an error may quote a lone surrogate.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_large(value: Any) -> str:
    """As `encode`, which holds the GIL from start to end, but in parts."""
    return "".join(_parts(value))


def json_response(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def event(encoded: str) -> bytes:
    return f"data: {encoded}\n\n".encode()


def error_response(error: Exception) -> Response:
    response = json_response(error_body(error), status_of(error))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    if response.status_code == 503:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response


def error_body(error: Exception) -> dict[str, Any]:
    """OpenAI's shape, which SGLang's clients read too."""
    status = status_of(error)
    return {
        "error": {
            "message": error.detail if isinstance(error, HTTPException) else str(error),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": error.field if isinstance(error, RequestError) else None,
            "code": status,
        }
    }


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, RequestError):
        return 400
    return 503 if isinstance(error, UnavailableError | QueueFullError) else 500


def _parts(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and any(isinstance(item, dict | list) for item in value.values()):
        for place, (name, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{encode(name)}:"
            yield from _parts(item)
        yield "}"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), ITEMS_AT_ONCE):
            yield "," if start else "["
            yield _slice(value[start : start + ITEMS_AT_ONCE])
        yield "]"
    else:
        yield encode(value)


def _slice(items: list[Any]) -> str:
    if isinstance(items[0], dict):  # such as a choice, which may be large itself
        return ",".join(map(encode_large, items))
    return encode(items)[1:-1]
