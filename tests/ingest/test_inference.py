"""Roles that no column name fills are inferred from the values, or the table is refused."""

import numpy as np
import polars as pl
import pytest

from irl_core.errors import InputError
from irl_core.tables.ingest_stats import IngestStats
from tests.support.sample_files import FIXES, TRIPS, UTC_TIME
from tests.support.trip_files import (
    START_TIME,
    build_fix_rows,
    limit_chunk_size,
    read_batch,
    read_trip_list,
    simulate_log,
)

NEWEST_FIRST = FIXES.reverse()
# Each cab numbers its own trips, and the cabs drive at the same times.
REUSED_ID_TRIPS = sorted(
    (trip._replace(id=str(index // 4)) for index, trip in enumerate(TRIPS)),
    key=lambda trip: trip[:2],
)
REUSED_ID_FIXES = build_fix_rows(REUSED_ID_TRIPS).rename({"driver_id": "van"})


@pytest.mark.parametrize(
    "columns",
    [
        {"tracked_at": UTC_TIME.dt.strftime("%FT%TZ")},
        {"zeit": UTC_TIME},
        {"q": pl.col("time") * 1000},
        {"Datum": UTC_TIME.dt.strftime("%d.%m.%Y"), "Uhrzeit": UTC_TIME.dt.strftime("%T")},
        {"date": UTC_TIME.dt.date(), "hora": UTC_TIME.dt.time()},
        {"start_time": pl.col("time").min().over("trip_id"), "tracked_at": UTC_TIME},
        {"tracked_at": UTC_TIME, "exported": pl.lit("2024-01-01T00:00:00Z")},
        {"tracked_at": UTC_TIME, "event_id": pl.int_range(pl.len()) + START_TIME},
    ],
    ids="-".join,
)
def test_the_only_column_of_timestamps_is_the_time(columns):
    assert read_trip_list(NEWEST_FIRST.with_columns(**columns).drop("time")) == TRIPS


def test_the_time_is_inferred_beside_a_blank_time_and_from_a_context_column():
    rows = NEWEST_FIRST.with_columns(seen=UTC_TIME, time=pl.lit(""))
    assert read_trip_list(rows, context=("seen",)) == TRIPS
    assert read_trip_list(rows.tail(1))[0].time == TRIPS[0].time[:1]


def test_two_columns_of_timestamps_are_refused_until_one_is_chosen():
    rows = NEWEST_FIRST.with_columns(sent=UTC_TIME, received=pl.col("time") + 5).drop("time")
    with pytest.raises(InputError, match=r"'sent'.*'received'.*could each be the time"):
        read_trip_list(rows)
    assert read_trip_list(rows, columns={"time": "sent"}) == TRIPS
    assert set(read_trip_list(rows, columns={"time": ""})[0].time) == {None}


def test_further_timestamps_beside_a_named_time_are_unused():
    assert read_trip_list(FIXES.with_columns(sent=UTC_TIME, received=UTC_TIME)) == TRIPS


def test_the_durations_of_steps_are_not_times():
    columns = {"seconds": [9, 2, 7, 1], "duration": ["0:09", "0:02", "0:07", "0:01"]}
    rows = pl.DataFrame({"trip_id": 1, "node_id": [4, 5, 6, 7], **columns})
    assert read_batch(rows).steps == [["4", "5", "6", "7"]]


def test_a_one_row_trip_departs_at_its_pickup_and_never_at_its_arrival():
    rows = pl.DataFrame({"geom": ["LINESTRING (1 2, 3 4)"], "dropoff": ["2013-07-13T07:30:00Z"]})
    assert np.isnan(read_batch(rows).labels.departure).all()
    rows = rows.with_columns(pickup=pl.lit("2013-07-13T07:20:00Z"))
    assert read_batch(rows).labels.departure.tolist() == [START_TIME]


@pytest.mark.parametrize("chunk_size", [300, 10_000])
def test_the_column_that_separates_reused_trip_ids_is_the_vehicle(chunk_size):
    gears = np.random.default_rng(0).integers(0, 3, len(REUSED_ID_FIXES))
    stats = IngestStats()
    with limit_chunk_size(chunk_size):
        trips = read_trip_list(REUSED_ID_FIXES.with_columns(gear=gears), stats=stats)
    assert trips == REUSED_ID_TRIPS
    assert stats.read_counts["rows"] == len(REUSED_ID_FIXES)
    assert stats.interpretations[0]["inferred_roles"] == ["vehicle"]


def test_vehicles_that_reuse_an_id_an_hour_apart_are_separated():
    delay = pl.col("van").str.tail(1).cast(pl.Int64) * 3600
    trips = read_trip_list(REUSED_ID_FIXES.with_columns(pl.col("time") + delay))
    assert [trip[:4] for trip in trips] == [trip[:4] for trip in REUSED_ID_TRIPS]


def test_two_columns_that_separate_vehicles_are_refused():
    with pytest.raises(InputError, match=r"'van'.*'crew'.*could each be the vehicle"):
        read_trip_list(REUSED_ID_FIXES.with_columns(crew="van"))


def test_interleaved_vehicles_without_trip_ids_are_separated_or_refused():
    bus = simulate_log(("drive", 600), vehicle="bus").with_columns(pl.col("lon") + 0.1)
    rows = pl.concat([simulate_log(("drive", 600)), bus]).rename({"vehicle_id": "wagen"})
    assert [trip.driver for trip in read_trip_list(rows)] == ["bus", "van"]
    with pytest.raises(InputError, match="several vehicles"):
        read_trip_list(rows.drop("wagen"))


def test_a_column_that_flags_outliers_is_not_a_vehicle():
    is_outlier = pl.int_range(pl.len()) % 15 == 7
    rows = simulate_log(("drive", 3000)).drop("vehicle_id").with_columns(trip_id=1)
    rows = rows.with_columns(lon=pl.col("lon") + 0.1 * is_outlier, valid=~is_outlier)
    assert [(trip.driver, len(trip.lat)) for trip in read_trip_list(rows)] == [("", 300)]
