"""Segmentation of a vehicle's log into trips."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irl_core.tables.ingest_stats import IngestStats
from tests.support.trip_files import (
    START_TIME,
    build_fix_rows,
    generate_trips,
    get_drop_counts,
    limit_chunk_size,
    read_trip_list,
    simulate_log,
)

TWO_TRIPS = (("drive", 600), ("wait", 900), ("drive", 300))


def read_time_spans(rows, **options):
    return [
        (trip.time[0] - START_TIME, trip.time[-1] - START_TIME)
        for trip in read_trip_list(rows, **options)
    ]


def replace_positions(rows, indices, lat, lon):
    is_replaced = pl.int_range(pl.len()).is_in(indices)
    return rows.with_columns(
        lat=pl.when(is_replaced).then(lat).otherwise("lat"),
        lon=pl.when(is_replaced).then(lon).otherwise("lon"),
    )


def test_interleaved_days_without_trip_ids_give_the_same_trips():
    trips = generate_trips()
    actual = read_trip_list(build_fix_rows(trips).drop("trip_id").sort("time", descending=True))
    assert sorted(trip[1:] for trip in actual) == sorted(trip[1:] for trip in trips)
    assert actual[0].id == "cab0@2013-07-13T07:20:00Z"


def test_a_stop_ends_a_trip_and_its_fixes_are_recorded():
    stats = IngestStats()
    assert read_time_spans(simulate_log(*TWO_TRIPS), stats=stats) == [(10, 600), (1500, 1800)]
    assert get_drop_counts(stats) == {"the vehicle stood still": 89}


@pytest.mark.parametrize(("interval", "noise"), [(1, 15), (10, 10), (60, 10)])
def test_a_stop_is_found_through_noise(interval, noise):
    (_, arrival), (departure, _) = read_time_spans(
        simulate_log(*TWO_TRIPS, interval=interval, noise=noise)
    )
    assert arrival == pytest.approx(600, abs=interval + 10)
    assert departure == pytest.approx(1500, abs=interval + 10)


def test_a_red_light_is_no_stop_unless_asked():
    rows = simulate_log(("drive", 300), ("wait", 120), ("drive", 300))
    assert len(read_time_spans(rows)) == 1
    assert len(read_time_spans(rows, stop_seconds=100)) == 2


def test_a_tracker_that_sleeps_while_parked():
    rows = simulate_log(("drive", 300), ("silent", 400), ("wait", 10), ("drive", 300))
    assert read_time_spans(rows) == [(10, 300), (710, 1010)]


def test_a_gap_splits_but_a_tunnel_does_not():
    rows = simulate_log(("drive", 3000))
    tunnel = rows.filter(~(pl.col("time") - START_TIME).is_between(1000, 1400))
    assert len(read_time_spans(tunnel)) == 1
    assert read_time_spans(tunnel, gap_seconds=300) == [(10, 990), (1410, 3000)]


@pytest.mark.parametrize(
    ("indices", "lat", "lon"),
    [([80, 100, 120, 121], 42.0, -7.0), ([*range(70, 140, 2), 101, 103], 0.0, 0.0)],
)
def test_outliers_do_not_hide_a_stop(indices, lat, lon):
    assert read_time_spans(replace_positions(simulate_log(*TWO_TRIPS), indices, lat, lon)) == [
        (10, 600),
        (1500, 1800),
    ]


def test_outliers_stay_in_their_trip():
    (trip,) = read_trip_list(
        replace_positions(
            replace_positions(simulate_log(("drive", 600)), [20], 0.0, 0.0), [30], 50.0, 5.0
        )
    )
    assert (len(trip.lat), trip.lat[20], trip.lat[30]) == (60, 0, 50)


def test_a_wait_at_a_rank_is_no_trip():
    rank = simulate_log(("creep", 1800), ("drive", 600), ("silent", 900), ("wait", 100), noise=3)
    ((departure, arrival),) = read_time_spans(replace_positions(rank, [0], 42.0, -7.0))
    assert (departure, arrival) == pytest.approx((1800, 2400), abs=10)


def test_a_wait_in_mid_trip_is_no_split_with_ids_or_a_passenger():
    rows = simulate_log(*TWO_TRIPS, ("silent", 900), ("drive", 100))
    assert read_time_spans(rows.with_columns(trip_id=1)) == [(10, 2800)]
    assert read_time_spans(rows.with_columns(occupied=True)) == [(10, 2800)]


@pytest.mark.parametrize(("vacant", "hired"), [(0, 2), (False, True), ("Vacant", "HIRED")])
def test_occupancy_splits_and_vacant_driving_is_left_out(vacant, hired):
    legs = (
        ("wait", 600, vacant),
        ("drive", 300, hired),
        ("drive", 20, vacant),
        ("drive", 300, hired),
    )
    stats = IngestStats()
    assert read_time_spans(simulate_log(*legs), stats=stats) == [(610, 900), (930, 1220)]
    assert get_drop_counts(stats) == {"the vehicle was vacant": 62}
    assert read_time_spans(simulate_log(*legs), columns={"occupied": ""}) == [(600, 1220)]


def test_an_id_reused_on_another_day_or_by_another_vehicle():
    days = simulate_log(("drive", 100), ("silent", 86_400), ("drive", 100))
    rows = pl.concat([days, simulate_log(("drive", 100), vehicle="bus")]).with_columns(trip_id=1)
    assert [(trip.id, trip.driver, len(trip.lat)) for trip in read_trip_list(rows)] == [
        ("1", "bus", 10),
        ("1", "van", 10),
        ("1", "van", 10),
    ]


def test_a_driver_spelled_two_ways_or_left_out_splits_no_trip():
    rows = simulate_log(("drive", 40)).with_columns(
        trip_id=1, vehicle_id=pl.Series([None, "Ana", "ANA", "Ana."])
    )
    assert [(trip.driver, len(trip.lat)) for trip in read_trip_list(rows)] == [("Ana", 4)]


@pytest.mark.parametrize("chunk_size", [3, 1000])
def test_a_blank_driver_stays_separate_if_several_share_the_id(chunk_size):
    rows = pl.concat(simulate_log(("drive", 100), vehicle=name) for name in ("a", "b", ""))
    with limit_chunk_size(chunk_size):
        assert [trip.driver for trip in read_trip_list(rows.with_columns(trip_id=1))] == [
            "a",
            "b",
            "",
        ]


def test_a_new_driver_in_the_same_vehicle_begins_a_trip():
    rows = simulate_log(("drive", 600)).with_columns(driver=pl.Series(["Ana"] * 30 + ["Rui"] * 30))
    assert [trip.driver for trip in read_trip_list(rows)] == ["Ana", "Rui"]


def test_a_bare_id_is_a_trip_only_if_it_repeats():
    rows = simulate_log(*TWO_TRIPS)
    assert len(read_time_spans(rows.with_row_index("id"))) == 2
    assert len(read_time_spans(rows.with_columns(id=7))) == 1


def test_duplicate_rows_are_dropped_without_a_gap():
    rows = simulate_log(("drive", 100)).with_columns(trip_id=1)
    stats = IngestStats()
    assert read_trip_list(pl.concat([rows, rows[3:6]]), stats=stats) == read_trip_list(rows)
    assert get_drop_counts(stats) == {"the row repeats another": 3}


def test_times_truncated_to_the_minute_keep_the_order_of_the_file():
    rows = simulate_log(("drive", 600)).with_columns(pl.col("time") // 60 * 60, trip_id=1)
    assert (
        read_trip_list(rows)[0].lat
        == read_trip_list(rows.reverse())[0].lat
        == rows["lat"].round(7).to_list()
    )


def test_without_times_a_round_trip_keeps_its_order():
    rows = pl.DataFrame({"trip_id": 1, "lat": [1.0, 2.0, 2.0, 1.0], "lon": 5.0})
    assert read_trip_list(rows)[0].lat == [1, 2, 1]


LEG = st.tuples(
    st.sampled_from(["drive", "wait", "creep", "silent"]),
    st.sampled_from([30, 120, 330, 900]),
    st.booleans(),
)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(LEG, min_size=3, max_size=12), st.integers(0, 99), st.integers(9, 60))
def test_any_day_splits_identically_in_any_order_and_chunk_size(legs, seed, chunk_size):
    rows = simulate_log(("drive", 300, True), *legs, interval=30, noise=12, seed=seed)
    rows = replace_positions(rows, list(range(seed % 7 + 10, len(rows), 11)), seed % 2 * 40.0, 0.0)
    rows = rows if seed % 3 == 0 else rows.drop("occupied")
    unchunked_stats = IngestStats()
    chunked_stats = IngestStats()
    trips = read_trip_list(rows, stats=unchunked_stats)
    with limit_chunk_size(chunk_size):
        assert (
            read_trip_list(rows.sample(fraction=1, shuffle=True, seed=seed), stats=chunked_stats)
            == trips
        )
    assert chunked_stats.dropped_counts == unchunked_stats.dropped_counts
    assert unchunked_stats.build_summary()["rows"]["used"] == sum(len(trip.lat) for trip in trips)
