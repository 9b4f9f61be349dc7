"""Periodic background work, and detection of changed files."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from routecast.service.logs import logger

type FileSignature = tuple[int, ...]

_JOIN_TIMEOUT_S = 3


@contextmanager
def poll_in_background(poll: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Call `poll` in a thread every `interval_s` seconds, until the block ends."""
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(interval_s):
            try:
                poll()
            except Exception:
                logger.exception("Polling failed")

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        # Let a running call finish, so that it writes no file after the caller has cleaned up.
        thread.join(_JOIN_TIMEOUT_S)


def read_file_signature(path: Path) -> FileSignature:
    """Return a value that changes when the file is rewritten, replaced or has its mode changed.

    The signature of an absent file is empty.

    Raises:
        OSError: It is unknown whether the file exists.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size
