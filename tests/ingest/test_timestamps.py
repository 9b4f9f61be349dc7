"""Timestamp formats, and the choice of time zone."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pyarrow.parquet
import pytest

from irl_core.errors import InputError
from tests.support.trip_files import read_batch, read_trip_list, write_file

EXPECTED_TIME = datetime(2024, 3, 15, 14, 24, 14, tzinfo=UTC).timestamp()
NEW_YORK = "America/New_York"


def build_rows(times, name="time"):
    lat = 40.75 + 0.001 * np.arange(len(times))
    return pl.DataFrame({"trip_id": 1, "lat": lat, "lon": -73.99, name: times})


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-15T14:24:14Z",
        "2024-03-15 10:24:14",
        "2024-03-15T19:54:14+05:30[Asia/Kolkata]",
        "2024-03-15 15:24:14 +0100 CET",
        "Fri Mar 15 2024 14:24:14 GMT+0000 (UTC)",
        "Fri Mar 15 2024 07:24:14 GMT-0700 (Pacific Daylight Time)",
        "Fri Mar 15 14:24:14 UTC 2024",
        "Friday, 15 March 2024 10:24:14",
        "03/15/2024 09:24:14 AM EST",
        "3/15/24 8:24:14 am CST",
        "15.03.2024 16:24:14 CEST",
        "15/Mar/2024:14:24:14 +0000",
        "20240315T142414Z",
        "20240315102414",
        "1710512654000",
    ],
)
def test_each_format_gives_the_same_instant(text):
    assert read_trip_list(build_rows([text]), map_time_zone=NEW_YORK)[0].time == [EXPECTED_TIME]


def test_an_ambiguous_abbreviation_is_read_only_in_a_zone_that_uses_it():
    rows = build_rows(["2024-03-15 19:54:14 IST"])
    assert read_trip_list(rows, map_time_zone="Asia/Kolkata")[0].time == [EXPECTED_TIME]
    with pytest.raises(InputError, match="the time can't be read"):
        read_trip_list(rows, map_time_zone=NEW_YORK)


@pytest.mark.parametrize(("digits", "order"), [(240315142414, "ymd"), (150324142414, "dmy")])
def test_the_date_order_resolves_twelve_digits(digits, order):
    assert read_trip_list(build_rows([digits]), date_order=order)[0].time == [EXPECTED_TIME]


def test_digits_that_fit_one_format_need_no_option():
    assert read_trip_list(build_rows([202403151424]))[0].time == [EXPECTED_TIME - 14]


@pytest.mark.parametrize("name", ["named.csv", "track.gpx", "int96.parquet"])
def test_times_defined_as_utc_ignore_the_map_zone_but_not_the_option(tmp_path, name):
    rows = build_rows([datetime.fromisoformat("2024-03-15T14:24:14")])
    write_file(tmp_path, "named.csv", rows.rename({"time": "timestamp_utc"}).write_csv())
    point = '<trkpt lat="40.75" lon="-73.99"><time>2024-03-15T14:24:14</time></trkpt>'
    write_file(tmp_path, "track.gpx", f"<gpx><trk><trkseg>{point}</trkseg></trk></gpx>")
    pyarrow.parquet.write_table(
        rows.to_arrow(),
        tmp_path / "int96.parquet",
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    path = tmp_path / name
    assert read_trip_list(path, map_time_zone=NEW_YORK)[0].time == [EXPECTED_TIME]
    assert read_trip_list(path, time_zone=NEW_YORK)[0].time == [EXPECTED_TIME + 4 * 3600]


def test_relative_times_give_durations_but_no_departure():
    batch = read_batch(build_rows([0, 10, 20, 30]))
    assert batch.fixes.time.tolist() == [0, 10, 20, 30]
    assert np.isnan(batch.labels.departure).all()


@pytest.mark.parametrize(
    "cell",
    [
        "1710512654,1710512664",
        "{1710512654,1710512664}",
        "[[1710512654], [1710512664]]",
        "2024-03-15T14:24:14Z;2024-03-15T14:24:24Z",
        "1710512654 1710512664",
    ],
)
def test_a_list_gives_each_point_its_time(cell):
    rows = pl.DataFrame({"geom": ["LINESTRING (1 2, 3 4)"], "time": [cell]})
    assert read_trip_list(rows)[0].time == [EXPECTED_TIME, EXPECTED_TIME + 10]
