"""The last valid closures hold through every fault of their file or store."""

import shutil
import tempfile
from types import SimpleNamespace

import fsspec
import pytest

from irl_core.errors import InputError
from routecast.service import closure_watcher
from routecast.service.closure_watcher import ClosureWatcher, check_closures
from routecast.service.remote_sync import pull_remote_store
from routecast.settings import Settings
from routecast.storage.model_store import Store
from tests.support.service_client import create_client, post_request, read_gauge
from tests.support.service_process import find_free_port, wait_until

VALID = "way,penalty_s\n73,\n16,120\n"
TYPO = "way,penalty_s\n73,\n16,2 min\n"
VALID_PENALTIES = [float("inf"), 120]


@pytest.fixture
def clock(monkeypatch):
    """Replaces the watcher's clock, so that its delays take no time."""
    clock = SimpleNamespace(now=0.0)

    def advance_clock(seconds):
        clock.now += seconds

    clock.monotonic = lambda: clock.now
    clock.sleep = advance_clock
    monkeypatch.setattr(closure_watcher, "time", clock)
    return clock


@pytest.fixture
def path(store_copy):
    path = store_copy.directory / "closures.csv"
    path.write_text(VALID)
    return path


@pytest.fixture
def watcher(store_copy, path, clock):
    return start_watcher(store_copy)


def start_watcher(store, /, **settings):
    watcher = ClosureWatcher(Settings(**settings), store)
    watcher.poll("UTC")
    return watcher


def poll_penalties(watcher, clock, elapsed_s=60):
    """Return the penalties in force `elapsed_s` after the watcher sees the file's present state."""
    watcher.poll("UTC")
    clock.sleep(elapsed_s)
    watcher.poll("UTC")
    return [] if watcher.closures is None else watcher.closures.penalties_s.tolist()


@pytest.mark.parametrize(
    "content",
    [TYPO, "way,penalty_s\n7e,\n", "way,toll\n73,2\n", "way,until\n73,soon\n", "wa", "\0"],
)
def test_closures_hold_through_an_invalid_file_and_a_restart(
    watcher, store_copy, path, clock, content
):
    path.write_text(content)
    restarted_watcher = start_watcher(store_copy)
    for instance in (watcher, restarted_watcher):
        assert poll_penalties(instance, clock) == VALID_PENALTIES
        assert "closures.csv" in instance.last_error
    check_closures(Settings(), store_copy, "UTC")

    path.write_text("way,penalty_s\n73,5\n")
    for instance in (watcher, restarted_watcher):
        assert poll_penalties(instance, clock) == [5]
        assert instance.last_error is None


def test_service_refuses_to_start_with_no_valid_closures(store_copy, path, run):
    path.write_text(TYPO)
    message = run(f"serve --store {store_copy.directory} --port {find_free_port()}", fails=True)
    assert "closures.csv line 3" in message
    assert "No earlier valid closures" in message


def test_closures_in_a_missing_directory_stop_the_start(store_copy, tmp_path):
    with pytest.raises(InputError, match="no such directory"):
        check_closures(Settings(closures=tmp_path / "typo" / "closures.csv"), store_copy, "UTC")


@pytest.mark.parametrize("fault", ["directory", "symlink loop"])
def test_closures_hold_through_an_unreadable_file(watcher, path, clock, fault):
    path.unlink()
    if fault == "directory":
        path.mkdir()
    else:
        path.symlink_to(path)
    assert poll_penalties(watcher, clock) == VALID_PENALTIES
    assert "can't be read" in watcher.last_error


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_closures_hold_through_a_vanished_store(watcher, store_copy, clock, leaves_mount_point):
    shutil.rmtree(store_copy.directory)
    if leaves_mount_point:
        store_copy.directory.mkdir()
    assert poll_penalties(watcher, clock) == VALID_PENALTIES
    assert watcher.last_error
    assert store_copy.directory.exists() == leaves_mount_point


def test_closures_hold_through_every_prefix_of_a_rewrite(watcher, path, clock):
    path.unlink()
    assert poll_penalties(watcher, clock, elapsed_s=2) == VALID_PENALTIES
    for length in range(len(VALID) + 1):
        path.write_text(VALID[:length])
        assert poll_penalties(watcher, clock, elapsed_s=2) == VALID_PENALTIES
    assert poll_penalties(watcher, clock) == VALID_PENALTIES
    assert watcher.last_error is None


def test_added_closure_takes_effect_within_a_second(watcher, path, clock):
    path.write_text(VALID + "17,60\n")
    assert poll_penalties(watcher, clock, elapsed_s=0.5) == [*VALID_PENALTIES, 60]


def test_deleting_the_file_reopens_the_roads_permanently(watcher, store_copy, path, clock):
    path.unlink()
    assert poll_penalties(watcher, clock) == []
    assert watcher.last_error is None
    path.write_text(TYPO)
    with pytest.raises(InputError, match="No earlier valid closures"):
        check_closures(Settings(), store_copy, "UTC")


@pytest.mark.parametrize("has_state_directory", [True, False])
def test_closures_of_a_read_only_store_outlast_a_restart(
    store_copy, path, clock, tmp_path, monkeypatch, has_state_directory
):
    # A file in place of a directory is unwritable even for root.
    (store_copy.directory / ".closures").touch()
    if not has_state_directory:
        (tmp_path / "state").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    start_watcher(store_copy)
    path.write_text(TYPO)
    assert poll_penalties(start_watcher(store_copy), clock) == VALID_PENALTIES


def test_closures_of_a_remote_store_outlast_a_restart_and_an_outage(
    store_copy, path, clock, tmp_path
):
    url = f"memory://{tmp_path.name}/store"
    filesystem = fsspec.filesystem("memory")
    for name in ("v1.model", "live.json", "closures.csv"):
        filesystem.put_file(str(store_copy.directory / name), f"{url}/{name}")
    start_watcher(Store.at(url, live_only=True), store=url)

    filesystem.pipe_file(f"{url}/closures.csv", TYPO.encode())
    store = Store.at(url, live_only=True)
    watcher = start_watcher(store, store=url)
    assert poll_penalties(watcher, clock) == VALID_PENALTIES
    assert watcher.last_error

    filesystem.pipe_file(f"{url}/closures.csv", b"way,penalty_s\n73,5\n")
    pull_remote_store(store)
    assert poll_penalties(watcher, clock) == [5]
    assert watcher.last_error is None

    filesystem.rm(url, recursive=True)
    pull_remote_store(store)
    assert poll_penalties(watcher, clock) == [5]
    assert watcher.last_error


def test_running_service_follows_the_file(store_copy, example_bodies, town_model, monkeypatch):
    def get_best_route():
        return post_request(client, "routes", **example_bodies["flow"])["routes"][0]

    def get_summary():
        return client.get("/v1/model").json()["closures"]

    monkeypatch.setattr(closure_watcher, "REOPEN_DELAY_S", 0.3)
    path = store_copy.directory / "closures.csv"
    with create_client(store_copy.directory) as client:
        open_route = get_best_route()
        closed_id = open_route["segments"][4]
        path.write_text(f"Roadworks\nSegment;Penalty (s);why\n{closed_id};;bridge\n1:2:3;;typo\n")
        wait_until(lambda: get_summary()["closed"] == 1)
        assert closed_id not in get_best_route()["segments"]
        assert get_summary()["unknown_examples"] == ["'1:2:3'"]
        assert read_gauge(client, "routecast_closures_damaged") == 0

        path.write_text(TYPO)
        wait_until(lambda: read_gauge(client, "routecast_closures_damaged"))
        assert "line 3" in get_summary()["error"]
        store_copy.publish(town_model)
        wait_until(lambda: client.get("/readyz").json()["model_version"] == "v2")
        assert closed_id not in get_best_route()["segments"]

        path.unlink()
        wait_until(lambda: get_best_route() == open_route)
        assert read_gauge(client, "routecast_closures_damaged") == 0
