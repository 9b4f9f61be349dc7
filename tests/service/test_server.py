"""The `serve` process: its start, its workers and its shutdown."""

import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import closing

import pytest

import routecast
from irl_core.errors import InputError
from tests.support.service_process import (
    find_free_port,
    find_mapped_cache_entries,
    needs_proc,
    run_service,
    wait_until,
)

KUBERNETES_VARIABLES = {
    "ROUTECAST_PORT": "tcp://10.0.0.1:8000",
    "ROUTECAST_SERVICE_HOST": "10.0.0.1",
}
# Serves one request in a fresh interpreter, and prints the modules that it imported.
IMPORT_SCRIPT = """
import sys
import routecast.cli, routecast.service.server
from tests.support.service_client import create_client
with create_client(sys.argv[1]) as client:
    assert client.get("/v1/model").json()["closures"]["closed"] > 0
print(*sys.modules)
"""


@pytest.fixture
def temporary_directory(tmp_path):
    directory = tmp_path / "tmp"
    directory.mkdir()
    return directory


def test_public_address_needs_a_key_or_no_auth(tmp_path, run):
    message = run(f"serve --store {tmp_path} --host 0.0.0.0", fails=True)
    assert "ROUTECAST_API_KEY, or pass --no-auth" in message


def test_python_keywords_are_validated(tmp_path):
    with pytest.raises(InputError, match="apikey: no such setting; did you mean `api_key`"):
        routecast.serve(tmp_path, apikey="secret")
    with pytest.raises(InputError, match="no such store"):
        routecast.serve(tmp_path / "absent", api_key="secret", port=find_free_port())


def test_service_imports_no_training_module(store_copy, pytestconfig):
    (store_copy.directory / "closures.csv").write_text("way\n73\n")
    command = [sys.executable, "-c", IMPORT_SCRIPT, store_copy.directory]
    output = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    modules = output.split()
    assert "routecast.serving.predictor" in modules
    prefixes = "irl_core.training", "irl_core.evaluation", "irl_core.optimization"
    assert [name for name in modules if name.startswith((*prefixes, "routecast.workflows"))] == []


def test_remote_store_leaves_no_file_after_sigterm(town_store, tmp_path, temporary_directory):
    archive_path = tmp_path / "store.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name in ("v1.model", "live.json"):
            archive.write(town_store.directory / name, f"models/{name}")
    url = f"zip://models::file://{archive_path}"
    flags = "--keep-alive-seconds", "1"
    environment = KUBERNETES_VARIABLES | {"TMPDIR": str(temporary_directory)}
    with run_service(url, tmp_path, *flags, **environment) as service:
        assert list(temporary_directory.rglob("v1.model"))
        with closing(service.open_connection()) as connection:
            service.send_request("/healthz", connection=connection)
            connection.sock.settimeout(4)  # below uvicorn's default keep-alive timeout
            assert connection.sock.recv(1) == b""
    assert service.process.returncode == 0
    assert list(temporary_directory.iterdir()) == []


@needs_proc
def test_workers_share_state_and_a_killed_one_is_replaced(
    store_copy, example_bodies, tmp_path, temporary_directory
):
    # Simulate a read-only store with no cache entry, in ways that also stop root.
    shutil.rmtree(store_copy.cache_directory, ignore_errors=True)
    store_copy.cache_directory.symlink_to("/proc/self")
    (store_copy.directory / ".closures").touch()
    closures_path = store_copy.directory / "closures.csv"
    closures_path.write_text("way\n73\n")
    environment = {"TMPDIR": str(temporary_directory)}
    with run_service(store_copy, tmp_path, "--workers", "2", **environment) as service:
        service.wait_for_log("Serving model", count=2)
        first_pid, second_pid = service.list_worker_pids()
        assert len(find_mapped_cache_entries(first_pid)) == 1
        assert find_mapped_cache_entries(first_pid) == find_mapped_cache_entries(second_pid)

        closures_path.write_text("way\n73 oops\n")
        # While the worker is stopped, the supervisor starts a health check that gets no answer.
        os.kill(first_pid, signal.SIGSTOP)
        time.sleep(1)
        os.kill(first_pid, signal.SIGKILL)
        service.wait_for_log(f"Child process [{first_pid}] died", timeout_s=20)
        service.wait_for_log("Serving model", count=3)
        entries = service.read_log_entries()
        closed_counts = [entry["closed"] for entry in entries if "closed" in entry]
        assert len(closed_counts) == 3
        assert closed_counts[2] == closed_counts[0] > 0

        for _ in range(20):
            assert service.send_request("/v1/nearest", example_bodies["nearest"])[0] == 200
        expected_sample = b'routecast_requests_total{path="/v1/nearest",status="200"} 20.0'
        wait_until(lambda: expected_sample in service.send_request("/metrics")[1], timeout_s=20)
    assert list(temporary_directory.iterdir()) == []
