import asyncio

import pytest
from starlette.requests import ClientDisconnect

from irl_core.errors import InputError
from routecast.service import uploads
from routecast.service.responses import BusyError
from routecast.service.uploads import CONNECTION_BYTES, UploadBuffer

pytestmark = pytest.mark.anyio
CHUNK = b"x" * 100_000


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def buffer(monkeypatch):
    """A buffer with the capacity for three uploads of one chunk, and one that is just starting."""
    monkeypatch.setattr(uploads, "MAX_BUFFERED_BYTES", 3 * len(CHUNK) + 4 * CONNECTION_BYTES)
    return UploadBuffer()


class Sender:
    def __init__(self, buffer):
        self.messages = asyncio.Queue()
        self.task = asyncio.create_task(buffer.read_body(self.messages.get, 0, 3 * len(CHUNK)))

    async def send(self, body, more_body=True):
        self.messages.put_nowait({"type": "http.request", "body": body, "more_body": more_body})
        await asyncio.sleep(0)
        return self

    async def finish(self):
        await self.send(b"", more_body=False)
        return await self.task


async def test_full_buffer_evicts_the_upload_that_has_been_idle_longest(buffer):
    first, second, third = [await Sender(buffer).send(CHUNK) for _ in range(3)]
    await first.send(b"")
    fourth = await Sender(buffer).send(CHUNK)
    with pytest.raises(BusyError):
        await second.task
    for sender in (first, third, fourth):
        assert await sender.finish() == CHUNK


@pytest.mark.parametrize(("body", "expected_count"), [(CHUNK, 3), (b"", 22)], ids=["full", "empty"])
async def test_stalled_uploads_are_bounded_and_refuse_nobody(buffer, body, expected_count):
    senders = [await Sender(buffer).send(body) for _ in range(64)]
    results = await asyncio.gather(*map(Sender.finish, senders), return_exceptions=True)
    assert results[-expected_count:] == [body] * expected_count
    assert all(isinstance(result, BusyError) for result in results[:-expected_count])


async def test_disconnection_and_timeout_free_the_buffer(buffer, monkeypatch):
    first = await Sender(buffer).send(CHUNK)
    abandoning_sender = await Sender(buffer).send(CHUNK)
    abandoning_sender.messages.put_nowait({"type": "http.disconnect"})
    with pytest.raises(ClientDisconnect):
        await abandoning_sender.task
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "BODY_TIMEOUT_S", 0)
        slow_sender = await Sender(buffer).send(CHUNK)
        with pytest.raises(InputError, match="did not arrive"):
            await slow_sender.task
    assert await (await Sender(buffer).send(2 * CHUNK)).finish() == 2 * CHUNK
    assert await first.finish() == CHUNK
