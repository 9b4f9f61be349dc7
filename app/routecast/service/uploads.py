"""Reading request bodies, within limits on their size, their duration and their total memory."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from irl_core.errors import InputError, TooBigError
from routecast.service.responses import BusyError

BODY_TIMEOUT_S = 30
MAX_BUFFERED_BYTES = 64 * 1024 * 1024
CONNECTION_BYTES = 16 * 1024  # charged to each upload, so that empty ones are bounded too


class _Upload:
    def __init__(self) -> None:
        self.body = bytearray()
        self.timeout = asyncio.timeout(BODY_TIMEOUT_S)


class UploadBuffer:
    """Holds the incomplete bodies of one process. Only the event loop's thread may use it.

    When it is full, it evicts the uploads that have been idle longest. So stalled uploads never
    cause a new request to be refused.
    """

    def __init__(self) -> None:
        self._charges: dict[_Upload, int] = {}  # in bytes; the least recently active is first
        self._total_bytes = 0

    async def read_body(self, receive: Receive, content_length: int, max_bytes: int) -> bytearray:
        """Return the whole body. `content_length` is 0 for a chunked one.

        Raises:
            TooBigError: The body is longer than `max_bytes`.
            InputError: The body took longer than `BODY_TIMEOUT_S`.
            BusyError: The upload was evicted.
            ClientDisconnect: The caller has gone.
        """
        upload = _Upload()
        try:
            async with upload.timeout:
                while max(content_length, len(upload.body)) <= max_bytes:
                    self._record_activity(upload)
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    if upload not in self._charges:  # evicted just as this message arrived
                        raise TimeoutError
                    upload.body += message.pop("body", b"")
                    if not message.get("more_body") and len(upload.body) <= max_bytes:
                        return upload.body
        except TimeoutError:
            if upload not in self._charges:
                raise BusyError("too many bodies are incomplete; try again shortly") from None
            raise InputError(f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
        finally:
            self._release(upload)
        raise TooBigError(f"a request may have at most {max_bytes:,} bytes")

    def _record_activity(self, upload: _Upload) -> None:
        self._release(upload)
        charge = len(upload.body) + CONNECTION_BYTES
        while self._charges and self._total_bytes + charge > MAX_BUFFERED_BYTES:
            idle_upload = next(iter(self._charges))
            self._release(idle_upload)
            idle_upload.body.clear()
            if not idle_upload.timeout.expired():
                idle_upload.timeout.reschedule(0)
        self._charges[upload] = charge
        self._total_bytes += charge

    def _release(self, upload: _Upload) -> None:
        self._total_bytes -= self._charges.pop(upload, 0)
