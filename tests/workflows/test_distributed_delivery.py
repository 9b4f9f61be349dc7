"""Sharded reading and matching against reading in one process, with in-process workers."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import fsspec
import numpy as np
import polars as pl
import pytest

import routecast
from irl_core.errors import InputError
from irl_core.tables import limits
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.progress import ignore_progress
from routecast.storage.trip_store import TripStore
from routecast.workflows import distributed_delivery
from routecast.workflows.distributed_delivery import read_delivery_on_workers
from routecast.workflows.train import read_delivery
from routecast.workflows.trip_source import TripSource
from tests.support.executors import ShardingExecutor


@pytest.fixture(scope="module")
def fixes(town):
    return routecast.simulate(town, 30).to_polars()


@pytest.fixture
def trip_directory(fixes, tmp_path, monkeypatch):
    """A relative directory whose files have a repeated trip, a bad row and a trip with one fix."""
    monkeypatch.setattr(limits, "BATCH_FIXES", 300)
    monkeypatch.chdir(tmp_path)
    directory = Path("trips")
    directory.mkdir()
    trip_id = pl.col(fixes.columns[0])
    fixes.write_csv(directory / "a.csv")
    single_fix = fixes.head(1).with_columns(trip_id + "-short")
    bad_row = single_fix.with_columns(lat=pl.lit(None, pl.Float64))
    repeated = fixes.filter(trip_id == trip_id.first())
    pl.concat([repeated, single_fix, bad_row]).write_csv(directory / "b.csv")
    return directory


@pytest.mark.parametrize("worker_count", [2, 9])
def test_shards_give_the_trips_and_statistics_of_one_process(town, trip_directory, worker_count):
    expected_drops = []
    expected_stats = IngestStats(lambda *record: expected_drops.append(record))
    source = TripSource([trip_directory.absolute()])
    expected = read_delivery(town, source, expected_stats, ignore_progress)
    drops = []
    stats = IngestStats(lambda *record: drops.append(record))
    executor = ShardingExecutor(worker_count)
    delivery = read_delivery_on_workers(town, TripSource([trip_directory]), stats, executor)

    assert delivery.trips.catalog.drop("part").equals(expected.trips.catalog.drop("part"))
    assert delivery.drivers.fetch() == expected.drivers.fetch()
    assert delivery.context_columns == expected.context_columns
    np.testing.assert_equal(
        delivery.trips.build_demonstrations(town).routes,
        expected.trips.build_demonstrations(town).routes,
    )
    assert stats.build_summary() == expected_stats.build_summary()
    assert sorted(drops) == sorted(expected_drops)
    assert len(stats.dropped_counts) == 3


def test_workers_download_urls_themselves(town, fixes):
    url = "memory://distributed-delivery/trips.csv"
    with fsspec.open(url, "wb") as file:
        file.write(fixes.write_csv().encode())
    delivery = read_delivery_on_workers(town, TripSource([url]), IngestStats(), ShardingExecutor(2))
    fsspec.filesystem("memory").rm(url)
    assert delivery.trips.catalog["source"].unique().to_list() == [url]


def test_other_bytes_on_the_workers_are_not_used(town, trip_directory, caplog):
    executor = ShardingExecutor(2, before_tasks=(trip_directory / "b.csv").unlink)
    stats = IngestStats()
    assert read_delivery_on_workers(town, TripSource([trip_directory]), stats, executor) is None
    assert stats == IngestStats()
    assert "this process reads them" in caplog.text


@pytest.mark.parametrize("source", ["-", "absent.csv", pl.DataFrame({"lat": [1.0]})])
def test_sources_that_workers_cannot_open_are_left_to_the_caller(town, source):
    executor = ShardingExecutor(2)
    assert read_delivery_on_workers(town, TripSource([source]), IngestStats(), executor) is None


def test_an_error_names_the_path_as_the_user_wrote_it(town, trip_directory):
    (trip_directory / "c.csv").write_text("colour,size\nred,3\n")
    source = TripSource([trip_directory])
    with pytest.raises(InputError, match=r"^trips/c\.csv"):
        read_delivery(town, source, IngestStats(), ignore_progress, ShardingExecutor(2))


def test_a_lost_shard_is_not_replaced_by_other_files(town, trip_directory):
    tasks = []

    class RecordingExecutor(ShardingExecutor):
        def submit_task(self, function, arguments, worker_index):
            tasks.append((function, arguments))
            return super().submit_task(function, arguments, worker_index)

    read_delivery_on_workers(
        town, TripSource([trip_directory]), IngestStats(), RecordingExecutor(1)
    )
    read_shard, arguments = tasks[0]
    files = read_shard(*arguments).summary.files
    (trip_directory / "b.csv").unlink()
    with pytest.raises(InputError, match="trip files have changed"):
        distributed_delivery._get_batch(read_shard(*arguments), 0, files)


def list_nested_values(value):
    items = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | tuple):
        return [nested for item in items for nested in list_nested_values(item)]
    return [value]


@pytest.mark.usefixtures("short_mlp_training")
def test_the_coordinator_receives_only_bounded_samples_of_the_trips(
    town, town_store, tmp_path, monkeypatch
):
    sample_size = 120  # the validation set is smaller
    for limit in (
        "irl_core.training.destination._MAX_EXAMPLES",
        "irl_core.training.travel_time._MAX_REGRESSION_TRIPS",
    ):
        monkeypatch.setattr(limit, sample_size)
    executor = ShardingExecutor(2)
    monkeypatch.setattr("routecast.api.operations.connect_cluster", lambda _: nullcontext(executor))
    shutil.copytree(town_store.directory, tmp_path / "store")
    routecast.simulate(town, 20).to_polars().write_csv(tmp_path / "trips.csv")
    model = routecast.train(town, tmp_path / "trips.csv", tmp_path / "store")

    values = list_nested_values(executor.fetched_values)
    trip_counts = [value.trip_count for value in values if isinstance(value, Demonstrations)]
    assert max(trip_counts) == sample_size
    assert not any(isinstance(value, pl.DataFrame) for value in values)
    stored_count = TripStore(model.store).history.trip_count
    assert stored_count == model.record["data"]["trips"]["used"] > 4 * sample_size


def test_the_order_of_the_catalog_does_not_affect_the_partitions(town, trip_directory):
    """A cluster may compute a lost catalog again, and use it with partitions that survived."""
    table = read_delivery(town, TripSource([trip_directory]), IngestStats(), ignore_progress).trips
    partitions, reversed_partitions = (
        [trips.fingerprint for trips in item.build_trip_set(town).partitions.fetch()]
        for item in (table, table.transform(pl.DataFrame.reverse))
    )
    assert len(partitions) > 1
    np.testing.assert_equal(partitions, reversed_partitions)
