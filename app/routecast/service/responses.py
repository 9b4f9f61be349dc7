"""JSON responses, and the mapping from exceptions to error codes and HTTP statuses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from irl_core.errors import RoutecastError
from routecast.serving.error_codes import DEFAULT_ERROR_CODE, get_error_code


class BusyError(RoutecastError):
    """The service has no capacity for the request now."""


_STATUSES = {
    "Unauthorized": 401,
    "Forbidden": 403,
    "TooBig": 413,
    "InvalidValue": 422,
    "NoSegment": 422,
    "NoMatch": 422,
    "NoRoute": 422,
    "Internal": 500,
    "NoModel": 503,
    "Busy": 503,
}
_HEADERS = {"Unauthorized": {"WWW-Authenticate": "Bearer"}, "Busy": {"Retry-After": "1"}}
_MIN_CHUNK_ITEMS = 16
_MAX_CHUNKS = 64


def build_json_response(
    content: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Return `content`, which may include NumPy values, as JSON."""
    fields = {name: _serialize_long_list(value) for name, value in content.items()}
    return Response(_dump_json(fields), status, headers, media_type="application/json")


def build_short_json_response(content: Mapping[str, Any]) -> Response:
    """A faster `build_json_response` for a small `content`. It holds the GIL throughout."""
    return Response(_dump_json(content), media_type="application/json")


def _serialize_long_list(value: Any) -> Any:
    """Return a long list or array as a JSON fragment, and any other value unchanged.

    orjson holds the GIL throughout a call. Between the chunks, the event loop can take it.
    """
    if not isinstance(value, list | np.ndarray) or len(value) <= _MIN_CHUNK_ITEMS:
        return value
    step = max(_MIN_CHUNK_ITEMS, len(value) // _MAX_CHUNKS)
    chunks = [_dump_json(value[start : start + step])[1:-1] for start in range(0, len(value), step)]
    return orjson.Fragment(b"[%b]" % b",".join(chunks))


def _dump_json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def build_error_response(code: str, message: str) -> Response:
    """Return an error body with the status and headers of the error `code`."""
    content = {"code": code, "message": message}
    return build_json_response(content, _STATUSES[code], _HEADERS.get(code))


async def handle_error(_: Request, error: Exception) -> Response:
    """Return the response for a RoutecastError, or for an HTTPException of the router."""
    if isinstance(error, HTTPException):
        code = "NotFound" if error.status_code == 404 else DEFAULT_ERROR_CODE
        content = {"code": code, "message": error.detail}
        return build_json_response(content, error.status_code, error.headers)
    return convert_error(error)


def convert_error(error: Exception) -> Response:
    """Return the response for a RoutecastError."""
    code = "Busy" if isinstance(error, BusyError) else get_error_code(error)
    return build_error_response(code, str(error))
