"""Start an HTTP server on loopback, and send it requests over keep-alive connections."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

from common import read_process_peak_mb

HOST = "127.0.0.1"
POLL_INTERVAL_S = 0.02
MAX_IDLE_S = 3  # the server closes connections that are idle for longer


class ServerProcess:
    """A running server. Each thread has its own connection to it."""

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        """Wait until the server is ready. Raises RuntimeError if `process` exits first."""
        self._process = process
        self._port = port
        self._thread_state = threading.local()
        start_time = time.perf_counter()
        self._wait_until_ready()
        self.startup_seconds = time.perf_counter() - start_time

    def send_request(self, path: str, body: bytes) -> bytes:
        """POST the JSON `body` to `path`, and return the response body, whatever its status."""
        state = self._thread_state
        if time.monotonic() > getattr(state, "expiry_time", 0):
            state.connection = HTTPConnection(HOST, self._port)
        state.expiry_time = time.monotonic() + MAX_IDLE_S
        connection: HTTPConnection = state.connection
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        return connection.getresponse().read()

    def read_peak_mb(self) -> float:
        """Return the server's peak resident memory so far, in MB."""
        return read_process_peak_mb(self._process.pid)

    def _wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with suppress(OSError), closing(HTTPConnection(HOST, self._port)) as connection:
                connection.request("GET", "/readyz")
                if connection.getresponse().status == HTTPStatus.OK:
                    return
            time.sleep(POLL_INTERVAL_S)
        raise RuntimeError(f"{self._process.args!r} exited with status {self._process.returncode}")


@contextmanager
def start_server(
    *arguments: object, source_directory: Path | None = None
) -> Iterator[ServerProcess]:
    """Run `python -m ARGUMENTS --port PORT` on a free port, and yield it once it is ready.

    With `source_directory`, routecast is imported from that checkout.
    """
    environment = dict(os.environ)
    if source_directory is not None:
        root = source_directory.resolve()
        import_paths = [str(root), str(root / "app"), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(
        command, stderr=subprocess.DEVNULL, cwd=source_directory, env=environment
    ) as process:
        try:
            yield ServerProcess(process, port)
        finally:
            process.terminate()
