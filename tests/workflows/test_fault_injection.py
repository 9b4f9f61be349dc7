"""Whatever ends a run, the store opens, the live model answers, and the next run succeeds."""

import atexit
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter

import fsspec
import numpy as np
import pytest

import routecast
from routecast.storage.model_store import Store
from tests.support.deployment import Deployment, build_trips, format_csv

# A fork of a process that has used Polars may hang, so runs are forked from one that has not.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.support.preload"])


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """A store with one model, whose only file has been overwritten with new trips."""
    deployment = Deployment(tmp_path_factory.mktemp("faults")).configure_tiny("keep_versions = 1")
    deployment.deliver("export.csv", build_trips(0, 30))
    deployment.retrain()
    deployment.deliver("export.csv", build_trips(1, 10))
    shutil.copytree(deployment.store.directory, deployment.directory / "backup")
    return deployment


def restore_store(deployment):
    shutil.rmtree(deployment.store.directory)
    shutil.copytree(deployment.directory / "backup", deployment.store.directory)


def run_until_killed(deployment, stage, delay_s, connection):
    """Die `delay_s` after `stage` is reported. Send the time of each event to `connection`."""
    timer = threading.Timer(delay_s, os.kill, [os.getpid(), signal.SIGKILL])
    timer.daemon = True

    def handle_event(event):
        connection.send((str(event), time.monotonic()))
        if event.startswith(stage) and not timer.ident:
            timer.start()

    deployment.retrain(handle_event)
    handle_event("Done")


def run_with_file_size_limit(deployment, max_bytes):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    assert "can't be written" in deployment.retrain()["reason"]


def train_until_terminated(map_path, store, temporary_directory, stage):
    def terminate_at_stage(event):
        has_download = any(temporary_directory.rglob("trips.csv"))
        if has_download if stage == "reading" else event == "Publishing":
            assert any(temporary_directory.iterdir())
            os.kill(os.getpid(), signal.SIGTERM)

    tempfile.tempdir = str(temporary_directory)
    fsspec.filesystem("memory").pipe_file("/trips.csv", format_csv(build_trips(0)).encode())
    try:
        routecast.train(map_path, "memory://trips.csv", store, progress=terminate_at_stage)
    finally:
        atexit._run_exitfuncs()  # as the interpreter does at exit, but a forked process does not


def run_in_process(function, *arguments):
    process = PROCESSES.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def check_recovery(deployment):
    """Return the version that the interrupted run left live."""
    store = deployment.store
    version = store.get_live_version()
    model = routecast.load(store, version)
    [route] = model.routes(*model.network.format_segment_ids(np.array([0, -1])))["routes"]
    assert route["log_probability"] < 0
    assert deployment.retrain()["outcome"] == ("published" if version == "v1" else "nothing new")
    assert deployment.count_trained_trips() == len(deployment.list_stored_trips()) == 40
    assert len(store.versions()) == 1
    assert list(store.directory.rglob("*.draft")) == []
    return version


def test_a_run_may_be_killed_at_any_moment(deployment, full):
    receiver, sender = PROCESSES.Pipe(duplex=False)
    restore_store(deployment)
    assert run_in_process(run_until_killed, deployment, "Never", 0, sender) == 0
    event_times = {}
    while receiver.poll():
        event_times.setdefault(*receiver.recv())
    first_stage = next(iter(event_times))
    rng = np.random.default_rng(0)
    kill_counts = Counter()
    while kill_counts.total() < (200 if full else 6):
        restore_store(deployment)
        stage = "Publishing" if kill_counts.total() % 2 else first_stage
        delay_s = rng.uniform(0, event_times["Done"] - event_times[stage])
        if run_in_process(run_until_killed, deployment, stage, delay_s, sender) == -signal.SIGKILL:
            kill_counts[stage, check_recovery(deployment)] += 1
        while receiver.poll():
            receiver.recv()
    print("Kills, by the stage that they followed and the version left live:", dict(kill_counts))


@pytest.mark.parametrize("failing_call", range(5))
def test_a_run_may_stop_before_any_of_its_json_writes(deployment, monkeypatch, failing_call):
    """These writes are the commit points, which a random kill rarely falls between."""
    write_json = Store.write_json
    names = []

    def write_json_until_stopped(store, name, document):
        names.append(name)
        if len(names) > failing_call:
            raise KeyboardInterrupt
        write_json(store, name, document)

    restore_store(deployment)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "write_json", write_json_until_stopped)
        with pytest.raises(KeyboardInterrupt):
            deployment.retrain()
    check_recovery(deployment)


@pytest.mark.parametrize("max_bytes", [0, 15_000])
def test_a_run_may_find_the_disk_full(deployment, max_bytes):
    restore_store(deployment)
    assert run_in_process(run_with_file_size_limit, deployment, max_bytes) == 0
    assert check_recovery(deployment) == "v1"


@pytest.mark.parametrize("stage", ["reading", "publishing"])
@pytest.mark.parametrize("store", [None, "memory://models"])
def test_sigterm_leaves_no_trip_or_model_in_the_temporary_directory(
    deployment, tmp_path, store, stage
):
    exit_code = run_in_process(train_until_terminated, deployment.map_path, store, tmp_path, stage)
    assert exit_code == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []
