"""One table in many files, and the columns that paths define."""

import random
import string
import zipfile
from pathlib import Path

import polars as pl
import pytest

from irl_core.errors import InputError
from irl_core.ingest.read import group_trip_files
from irl_core.tables.ingest_stats import IngestStats
from tests.support.sample_files import FIXES, TRIPS, UTC_TIME
from tests.support.trip_files import (
    build_fix_rows,
    limit_chunk_size,
    read_batch,
    read_trip_list,
    write_file,
)

PART_NAMES = [
    "part-{:05}-5f1c-c000.csv",
    "part.{}.csv",
    "trips-{:012}.csv",
    "data_{}.csv",
    "bucket={}/rows.csv",
]


@pytest.mark.parametrize("name_format", [*PART_NAMES, "{:06}_0.csv", "{}.part"])
def test_part_files_form_one_group(name_format):
    paths = [Path("export", name_format.format(index)) for index in range(3)]
    other_path = Path("other", name_format.format(0))
    assert group_trip_files([*paths, other_path]) == [paths, [other_path]]


@pytest.mark.parametrize(
    "name_format",
    ["2024-01-0{}.csv", "day{}.csv", "depart{}.csv", "20240101000{}.csv", "a=b/c/{}.csv"],
)
def test_other_files_stand_alone(name_format):
    paths = [Path(name_format.format(index)) for index in range(3)]
    assert group_trip_files(paths) == [[path] for path in paths]


@pytest.mark.parametrize("chunk_size", [50, 10_000])
def test_rows_are_joined_across_parts_with_different_column_orders(tmp_path, chunk_size):
    for index in range(4):
        rows = FIXES.gather_every(4, index)
        rows = rows.select(reversed(rows.columns)) if index % 2 else rows
        write_file(tmp_path, f"part-{index:05}.csv", rows.write_csv())
    with limit_chunk_size(chunk_size):
        assert read_trip_list(tmp_path) == TRIPS


def test_parts_in_an_archive_are_joined(tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for index in range(2):
            archive.writestr(f"part-{index}.csv", FIXES.gather_every(2, index).write_csv())
    assert read_trip_list(tmp_path / "export.zip") == TRIPS


@pytest.mark.parametrize(("gap_seconds", "trip_count"), [(15, 1), (3600, 2)])
def test_an_id_continues_in_the_next_partition_only_if_the_times_adjoin(
    tmp_path, gap_seconds, trip_count
):
    rows = build_fix_rows(TRIPS[:1])
    write_file(tmp_path, "day=1/rows.csv", rows[:4].write_csv())
    write_file(
        tmp_path, "day=2/rows.csv", rows[4:].with_columns(pl.col("time") + gap_seconds).write_csv()
    )
    assert len(read_trip_list(tmp_path)) == trip_count


def test_a_gap_inside_overlapping_parts_does_not_split_a_trip(tmp_path):
    rows = build_fix_rows(TRIPS[:1])
    rows = rows.with_columns(pl.col("time") + 3600 * (pl.int_range(pl.len()) >= 4))
    for index in range(2):
        write_file(tmp_path, f"part-{index}.csv", rows.gather_every(2, index).write_csv())
    assert read_trip_list(tmp_path) == read_trip_list(rows)


def test_parts_without_times_are_joined_in_numeric_order(tmp_path):
    for index in range(11):
        write_file(tmp_path, f"part.{index}.csv", f"trip_id,lat,lon\n1,{index + 1},5\n")
    assert [trip.lat for trip in read_trip_list(tmp_path)] == [list(range(1, 12))]


@pytest.mark.parametrize("name_format", ["van={}/rows.csv", "part-{}.csv"])
def test_vehicles_that_reuse_ids_in_separate_files_stay_apart(tmp_path, name_format):
    for cab in range(4):
        trips = [trip._replace(id=str(index)) for index, trip in enumerate(TRIPS[cab::4])]
        write_file(
            tmp_path, name_format.format(cab), build_fix_rows(trips).drop("driver_id").write_csv()
        )
    assert sorted(trip[2:] for trip in read_trip_list(tmp_path)) == sorted(
        trip[2:] for trip in TRIPS
    )


def test_a_dropped_row_is_named_by_its_part_file(tmp_path):
    for index in range(2):
        write_file(tmp_path, f"part-{index}.csv", FIXES[:1].write_csv())
    stats = IngestStats()
    read_trip_list(tmp_path, stats=stats)
    assert list(stats.examples.values()) == [[f"{tmp_path}/part-1.csv line 2"]]


@pytest.mark.parametrize(
    ("value", "driver"),
    [("ana", "ana"), ("Jo%C3%A3o%2F2", "João/2"), ("__HIVE_DEFAULT_PARTITION__", "")],
)
def test_directory_keys_are_columns_even_for_a_single_file(tmp_path, value, driver):
    rows = build_fix_rows(TRIPS[:1]).drop("driver_id")
    path = write_file(tmp_path, f"driver_id={value}/weather=rain/part-0.csv", rows.write_csv())
    labels = read_batch(path, context=("weather",)).labels
    assert labels.drivers == [driver]
    assert labels.context == {"weather": ["rain"]}
    assert labels.sources == [str(path)]


def test_a_directory_gives_the_date_of_a_time_of_day(tmp_path):
    rows = FIXES.with_columns(time=UTC_TIME.dt.strftime("%T"))
    assert read_trip_list(write_file(tmp_path, "date=2013-07-13/a.csv", rows.write_csv())) == TRIPS


def test_a_raw_log_takes_its_vehicle_from_the_file_name(tmp_path):
    rows = build_fix_rows(TRIPS[:1]).select("lat", "lon", pl.lit(1), "time").reverse()
    with zipfile.ZipFile(tmp_path / "cabs.zip", "w") as archive:
        for name in ("ana.txt", "rui.2.txt"):
            archive.writestr(name, rows.write_csv(include_header=False, separator=" "))
    columns = {"lat": 1, "lon": 2, "occupied": 3, "time": 4, "vehicle": "@file"}
    trips = read_trip_list(tmp_path / "cabs.zip", columns=columns)
    assert [trip[1:] for trip in trips] == [(name, *TRIPS[0][2:]) for name in ("ana", "rui.2")]


@pytest.mark.parametrize("seed", range(20))
def test_a_renamed_shuffled_and_sharded_table_is_read_correctly_or_refused(tmp_path, seed):
    rng = random.Random(seed)
    time_name = "".join(rng.choices(string.ascii_letters + "_", k=rng.randint(3, 12)))
    time_formats = [
        UTC_TIME.dt.strftime(text) for text in ("%FT%TZ", "%d/%m/%Y %T", "%Y%m%d%H%M%S")
    ]
    times = rng.choice([pl.col("time"), pl.col("time") * 1000, *time_formats])
    rows = FIXES.with_columns(time=times).rename({"time": time_name})
    rows = rng.choice([rows, rows.reverse(), rows.sample(fraction=1, shuffle=True, seed=seed)])
    is_ambiguous = rng.random() < 0.2
    if is_ambiguous:
        rows = rows.with_columns(duplicate=time_name)
    name_format = rng.choice(PART_NAMES)
    separator = rng.choice(",;\t|")
    boundaries = [0, *sorted(rng.sample(range(len(rows)), rng.randint(0, 5))), len(rows)]
    for index in range(len(boundaries) - 1):
        part = rows[boundaries[index] : boundaries[index + 1]]
        write_file(tmp_path, name_format.format(index), part.write_csv(separator=separator))

    if is_ambiguous:
        with pytest.raises(InputError, match=f"{time_name}.*duplicate.*could each be the time"):
            read_trip_list(tmp_path)
    else:
        assert read_trip_list(tmp_path) == TRIPS
