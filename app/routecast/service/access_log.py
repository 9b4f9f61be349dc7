"""Request ids, access logging and request metrics."""

import random
import re
import time

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from routecast.service.logs import log_fields, logger
from routecast.service.metrics import Metrics
from routecast.service.osrm_endpoints import get_path_label
from routecast.service.responses import build_error_response

_REQUEST_ID = re.compile(rb"[\w-]{1,64}")
_CLIENT_CLOSED_STATUS = 499  # nginx's convention; it is logged and counted, but never sent
_PROBE_PATHS = ("/healthz", "/readyz", "/metrics")


class AccessLogMiddleware:
    """Logs and counts each request, and turns an unhandled exception into status 500."""

    def __init__(self, app: ASGIApp, metrics: Metrics, known_paths: frozenset[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._known_paths = known_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()
        status = 0
        request_id = _get_request_id(scope)
        # An unknown path is arbitrary text from the caller, and may hold a position.
        path = scope["path"]
        if path not in self._known_paths:
            path = get_path_label(path) or "other"
        fields = {"request_id": request_id, "path": path}

        async def send_with_request_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except ClientDisconnect:
            status = _CLIENT_CLOSED_STATUS
        except Exception:
            logger.exception("Failed", extra={"fields": fields})
            if not status:
                message = f"an internal error in routecast; see {request_id} in its log"
                response = build_error_response("Internal", message)
                await response(scope, receive, send_with_request_id)
        elapsed_s = time.perf_counter() - start_time
        self._metrics.record_request(path, status, elapsed_s)
        if path not in _PROBE_PATHS:
            fields |= {"status": status, "ms": round(1000 * elapsed_s, 2)}
            log_fields("Answered", fields)


def _get_request_id(scope: Scope) -> str:
    """Return the caller's `X-Request-ID` if it is well-formed, or else a new id."""
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _REQUEST_ID.fullmatch(value):
            return str(value, "ascii")
    return random.randbytes(8).hex()
