"""The checks before a request is parsed: its Host header, its API key and its body's size."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from irl_core.errors import RoutecastError, TooBigError
from routecast.service.osrm_endpoints import get_path_label
from routecast.service.responses import build_error_response, convert_error
from routecast.service.uploads import UploadBuffer
from routecast.serving.requests import MAX_BODY_BYTES
from routecast.settings import Settings

BODY_SCOPE_KEY = "routecast.body"
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d*)?")


class AdmissionMiddleware:
    """Refuses a request, or passes it on with the body of a POST in `scope[BODY_SCOPE_KEY]`."""

    def __init__(self, app: ASGIApp, settings: Settings, body_limits: Mapping[str, int]) -> None:
        """`body_limits` has the maximum body length in bytes, by path."""
        self._app = app
        self._api_key = settings.api_key.get_secret_value().encode() if settings.api_key else b""
        # By DNS rebinding, any web page can reach a loopback service under the page's own name.
        self._requires_loopback_host = not (settings.api_key or settings.no_auth)
        self._listening_host = settings.host.lower()
        self._last_loopback_host = b""
        self._body_limits = body_limits
        self._upload_buffer = UploadBuffer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(reversed(scope["headers"]))  # of a repeated header, the first applies
        handler: ASGIApp
        if self._requires_loopback_host and not self._has_loopback_host(headers):
            handler = build_error_response(
                "Forbidden",
                "without an API key, the Host header must be localhost or a loopback address; "
                "set ROUTECAST_API_KEY, or turn authentication off with the setting `no_auth`",
            )
        elif not (scope["path"].startswith("/v1/") or get_path_label(scope["path"])):
            handler = self._app
        elif not self._is_authorized(headers):
            handler = build_error_response(
                "Unauthorized", "send the key as `Authorization: Bearer KEY`"
            )
        elif scope["method"] == "POST":
            handler = await self._read_body(headers, scope, receive)
        else:
            handler = self._app
        await handler(scope, receive, send)

    async def _read_body(
        self, headers: dict[bytes, bytes], scope: Scope, receive: Receive
    ) -> ASGIApp:
        """Put the body into `scope` and return the application, or return an error response."""
        content_length = int(headers.get(b"content-length", 0))
        max_bytes = self._body_limits.get(scope["path"], MAX_BODY_BYTES)
        try:
            body = await self._upload_buffer.read_body(receive, content_length, max_bytes)
        except RoutecastError as error:
            response = convert_error(error)
            # The sender of an oversized body is still writing, and would miss the response.
            if not isinstance(error, TooBigError):
                response.headers["Connection"] = "close"
            return response
        scope[BODY_SCOPE_KEY] = body
        return self._app

    def _has_loopback_host(self, headers: dict[bytes, bytes]) -> bool:
        header = headers.get(b"host")
        if not header:  # an HTTP/1.0 health check; a browser always sends the header
            return True
        if header != self._last_loopback_host:
            if not self._is_loopback_host(header.decode("latin-1")):
                return False
            self._last_loopback_host = header
        return True

    def _is_loopback_host(self, header: str) -> bool:
        match = _HOST_HEADER.fullmatch(header.lower())
        if match is None:
            return False
        host = (match["ipv6"] or match["name"]).removesuffix(".")
        # `serve` has verified that the listening host resolves to a loopback address.
        if host in ("localhost", self._listening_host) or host.endswith(".localhost"):
            return True
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False

    def _is_authorized(self, headers: dict[bytes, bytes]) -> bool:
        if not self._api_key:
            return True
        _, _, bearer_token = headers.get(b"authorization", b"").partition(b" ")
        return hmac.compare_digest(headers.get(b"x-api-key") or bearer_token, self._api_key)
