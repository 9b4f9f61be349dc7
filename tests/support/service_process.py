"""A real service on loopback, in a separate process."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

needs_proc = pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's /proc")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_s=180):
    """Poll `condition`, and return its first true result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_s} s"
        time.sleep(0.03)
    return result


class ServiceProcess(NamedTuple):
    process: subprocess.Popen
    port: int
    log_path: Path

    def open_connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send_request(self, path, body=None, connection=None):
        """POST `body` (bytes or JSON values), or GET without one. Return the status and bytes."""
        if connection is None:
            with closing(self.open_connection()) as new_connection:
                return self.send_request(path, body, new_connection)
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        method = "GET" if body is None else "POST"
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()

    def get_json(self, path):
        _, content = self.send_request(path)
        return json.loads(content)

    def get_model_version(self):
        """Return the served version, or None if the service is not ready."""
        assert self.process.poll() is None, self.log_path.read_text()
        with suppress(OSError):
            return self.get_json("/readyz").get("model_version")

    def read_log_entries(self):
        return [json.loads(line) for line in self.log_path.read_text().splitlines()]

    def wait_for_log(self, message, count=1, timeout_s=180):
        wait_until(lambda: self.log_path.read_text().count(message) >= count, timeout_s)

    def list_worker_pids(self):
        """Return the ids of all worker processes that have started, oldest first."""
        matches = re.findall(r"Started server process \[(\d+)\]", self.log_path.read_text())
        return [int(pid) for pid in matches]

    def measure_memory_mb(self, field="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def find_mapped_cache_entries(pid):
    """Return the paths of the model cache entries that a process has memory-mapped."""
    return set(re.findall(r"(?m)(/\S+/v\d+-\w+\.cache)$", Path(f"/proc/{pid}/maps").read_text()))


@contextmanager
def run_service(store, log_directory, *flags, **environment):
    """Serve `store`, a Store or a URL, and yield the ServiceProcess once it is ready."""
    port = find_free_port()
    log_path = log_directory / "service.log"
    location = store if isinstance(store, str) else str(store.directory)
    arguments = ["serve", "--store", location, "--port", str(port), *flags]
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "routecast", *arguments],
            stderr=log_file,
            env=os.environ | environment,
        )
    try:
        service = ServiceProcess(process, port, log_path)
        wait_until(service.get_model_version)
        yield service
    finally:
        process.terminate()
        process.wait(60)
