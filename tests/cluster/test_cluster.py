"""A real Dask scheduler and two worker processes, on loopback."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from distributed import Client

import routecast
from irl_core.errors import InputError
from irl_core.tables import limits
from routecast.storage.trip_store import TripStore
from routecast.workflows.trip_source import TripSource
from tests.support.deployment import Deployment, build_trips
from tests.support.executors import assert_models_equal
from tests.support.service_process import find_free_port, wait_until

LOOPBACK_OPTIONS = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


@pytest.fixture
def dask_cluster(tmp_path):
    """The scheduler's address, the worker processes and a client."""
    with ExitStack() as stack:

        def start_process(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_OPTIONS]
            process = subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        port = find_free_port()
        address = f"tcp://127.0.0.1:{port}"
        start_process("scheduler", "--port", str(port))
        workers = [
            start_process("worker", address, "--no-nanny", "--nthreads", "1") for _ in range(2)
        ]
        with Client(address, timeout=60, set_as_default=False) as client:
            wait_until(lambda: len(client.nthreads()) == 2)
            yield address, workers, client


@pytest.mark.usefixtures("short_mlp_training")
def test_a_cluster_trains_the_same_model_even_if_a_worker_is_killed(
    dask_cluster, town, tmp_path, monkeypatch
):
    address, workers, client = dask_cluster
    stored_trips = routecast.simulate(town, 40, seed=1)
    trips = tmp_path / "trips.csv"
    routecast.simulate(town, 110).to_polars().write_csv(trips)
    routecast.train(town, stored_trips, tmp_path / "cluster")
    shutil.copytree(tmp_path / "cluster", tmp_path / "local")
    task_counts = []

    def kill_first_worker(event):
        """That worker holds the catalog and the endpoints, and half of the routes."""
        if "offsets, step 1" in event and not task_counts:
            counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
            task_counts.extend(counts.values())
            process_ids = client.run(os.getpid)
            os.kill(process_ids[min(process_ids)], signal.SIGKILL)

    with monkeypatch.context() as patch:
        patch.delattr(TripSource, "read")  # no fix passes through the coordinator
        cluster_model = routecast.train(
            town, trips, tmp_path / "cluster", scheduler=address, progress=kill_first_worker
        )
    local_model = routecast.train(town, trips, tmp_path / "local")
    assert cluster_model.summary == local_model.summary
    assert min(task_counts) > 5
    assert sum(worker.poll() is not None for worker in workers) == 1
    assert_models_equal(cluster_model.store.load("v2"), local_model.store.load("v2"))
    cluster_history, local_history = (
        TripStore(model.store).history.build_demonstrations(town)
        for model in (cluster_model, local_model)
    )
    np.testing.assert_equal(vars(cluster_history), vars(local_history))
    monkeypatch.setattr(limits, "BATCH_FIXES", 1000)
    cluster_matches = routecast.match(town, trips, scheduler=address).to_polars()
    assert cluster_matches.equals(routecast.match(town, trips).to_polars())


def test_nightly_runs_on_a_cluster_equal_those_on_one_machine(full, request, tmp_path):
    if not full:
        pytest.skip("it trains several models; use --full")
    address, _, _ = request.getfixturevalue("dask_cluster")
    results = []
    for name, settings in (("cluster", {"scheduler": address}), ("local", {})):
        deployment = Deployment(tmp_path / name).configure_tiny()
        deployment.deliver("0.csv", build_trips(0, 120))
        deployment.retrain(**settings)
        routecast.erase(deployment.store, "cab-1")
        deployment.deliver("1.csv", build_trips(0, 20) + build_trips(1, 40))
        record = deployment.retrain(**settings)
        assert record["outcome"] == "published"
        results.append((record, deployment.store.load(record["version"])))
    (record, model), (expected_record, expected_model) = results
    for key in ("trips", "new_trips", "test"):
        assert record[key] == expected_record[key]
    assert_models_equal(model, expected_model)


def test_an_unreachable_scheduler_is_named(town, monkeypatch):
    monkeypatch.setattr("irl_core.cluster._CONNECT_TIMEOUT_S", 0.3)
    with pytest.raises(InputError, match=r"127\.0\.0\.1:\d+: no Dask scheduler answers"):
        routecast.train(town, "trips.csv", scheduler=f"tcp://127.0.0.1:{find_free_port()}")
