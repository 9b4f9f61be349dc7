"""Invalid rows are dropped and recorded, and invalid files are refused with the cause."""

import gzip
import json
import tempfile
import zipfile

import polars as pl
import pyarrow as pa
import pytest

from irl_core.errors import InputError, TooBigError
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.read import read_trips
from irl_core.tables import limits
from irl_core.tables.ingest_stats import IngestStats
from tests.support.trip_files import (
    build_fix_rows,
    encode_polyline,
    generate_trips,
    limit_chunk_size,
    read_trip_list,
    simulate_log,
    write_file,
)

HEADER = "trip_id,lat,lon,time\n"
ROWS = "a,41.1,-8.6,10\na,41.2,-8.6,20\n"


def format_csv_with_times(*times):
    return HEADER + "".join(f"a,41.{i},-8.6,{time}\n" for i, time in enumerate(times))


def read_with_drop_reasons(path, **options):
    """Return the trips, and the reason for each dropped line number."""
    drop_reasons = {}

    def record_drop(unit, reason, names):
        drop_reasons.update({int(name.rpartition(" ")[2]): reason for name in names})

    return read_trip_list(path, stats=IngestStats(record_drop), **options), drop_reasons


INVALID_FILES = {
    "empty.csv": ("", "is empty"),
    "header.csv": (HEADER, "holds no trips"),
    "names.csv": ("a,b\n1,2\n", r"\(a, b\).*`columns="),
    "no-header.csv": ("41.1,-8.6\n", r"\(none has a name\).*header row"),
    "utf-16.csv": ((HEADER + ROWS).encode("utf-16"), "UTF-8"),
    "two.csv": ("lat,Latitude,lon\n1,2,3\n", "'lat'.*'Latitude'.*`columns="),
    "day-month.csv": (
        format_csv_with_times("01/02/2024 10:00"),
        "line 2: 01/02/2024 .*`date_order=",
    ),
    "both.csv": (
        format_csv_with_times("13/02/2024 10:00", "02/13/2024 10:00"),
        "line 2.*day first.*line 3",
    ),
    "serial.csv": (format_csv_with_times(45292.5, 45292.5002), "spreadsheet's day numbers"),
    "serial-departures.csv": (format_csv_with_times(45366.60016, 45367.64183), "day numbers"),
    "rounded.csv": (HEADER + "1.37264E+18,41.1,-8.6,10\n", "line 2: the trip id was rounded"),
    "clock.csv": (format_csv_with_times("10:00:00"), "line 2: the times have no date"),
    "rounded-times.csv": (
        format_csv_with_times(*["1.71051E+12"] * 3),
        "line 2: a spreadsheet rounded",
    ),
    "digits.csv": (format_csv_with_times(240315142414, 240315142424), 'line 2.*`date_order="ymd"'),
    "future.csv": (format_csv_with_times(4403151424, 4403151425), "line 2.*in the future"),
    "srid.csv": ("geom\nSRID=999999;POINT(1 2)\n", "SRID 999999.*`crs="),
    "scaled.csv": ("lat,lon\n411000000,-86000000\n412000000,-86000000\n", "`coordinate_scale="),
    "swapped.csv": ("lat,lon\n-122.4,37.7\n-122.5,37.7\n", "line 2.*swapped"),
    "projected.csv": ("x,y\n532000,4555000\n532100,4555000\n", "line 2.*projected.*`crs="),
    "six.csv": (f"polyline\n{encode_polyline([41, 41.1], [-8, -8], 6)}\n", "precision 6"),
    "quote.csv": (HEADER + ROWS + 'a,41.3,-8.6,"30\n' + ROWS, "line 4: a quote"),
    "quotes.csv": (HEADER + 'a,41.3,-8.6,"30\n' + ROWS + '"b",1,1,1\n', "line 2: a quote"),
    "cut.csv.gz": (gzip.compress((HEADER + ROWS).encode())[:-9], "can't be read"),
    "plain.csv.gz": (HEADER, "Not a gzipped file"),
    "plain.zip": (HEADER, "not a zip file"),
    "plain.parquet": (HEADER, "can't be read"),
    "cut.gpx": ("<gpx>\n<trk>", "line 2"),
    "route.gpx": ('<gpx><rte><rtept lat="1" lon="1"/></rte></gpx>', "holds no trips"),
    "cut.json": ('[{"lat": 1, "lon": 1}, {"lat"', "record 2: not valid JSON"),
    "numbers.json": ("[1, 2]", "not a JSON object"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, name):
    content, message_pattern = INVALID_FILES[name]
    with pytest.raises(InputError, match=f"{name}.*{message_pattern}"):
        read_trip_list(write_file(tmp_path, name, content))


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"columns": {"latitude": "lat"}}, "is not a role"),
        ({"columns": {"driver": "who"}}, "no column 'who'"),
        ({"context": ("weather",)}, "no column 'weather'"),
        ({"crs": "EPSG:0"}, "`crs="),
        ({"time_zone": "Lisbon"}, "`time_zone="),
        ({"columns": {"lat": 0}}, "positions run from 1 to 4"),
        ({"columns": {"time": 5}}, "positions run from 1 to 4"),
        ({"columns": "lat"}, "must map roles to columns"),
        ({"encoding": "ansi-ish"}, "`encoding="),
        ({"gap_seconds": "600"}, "`gap_seconds="),
        ({"interval": 0}, "`interval="),
        ({"stop_seconds": float("nan")}, "`stop_seconds="),
    ],
)
def test_a_bad_option_is_refused(tmp_path, options, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        read_trip_list(write_file(tmp_path, "a.csv", HEADER + ROWS), **options)


def test_a_source_without_files_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no file"):
        read_trip_list(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        read_trip_list(tmp_path / "*.csv")
    with pytest.raises(InputError, match="no path"):
        read_trip_list({"lat": [1]})


def test_the_date_order_comes_from_the_option_or_any_later_row(tmp_path):
    path = write_file(tmp_path, "a.csv", format_csv_with_times("01/02/1970 00:00"))
    assert read_trip_list(path, date_order="mdy")[0].time == [86_400]
    assert read_trip_list(path, date_order="dmy")[0].time == [31 * 86_400]
    path = write_file(
        tmp_path, "b.csv", format_csv_with_times(*["01/02/1970 00:00"] * 9, "01/13/1970 00:00")
    )
    with limit_chunk_size(2):
        assert read_trip_list(path)[-1].time == [12 * 86_400]


@pytest.mark.parametrize("chunk_size", [1, 1000])
def test_dropped_rows_are_named_by_their_line_numbers(tmp_path, chunk_size):
    lines = [
        "Export",
        "trip_id,lat,lon,time,note",
        'a,41.1,-8.6,2023-10-29 00:10:00,"two\nlines"',
        "",
        "a,n/a,-8.6,2023-10-29 00:11:00,",
        "a,91,181,2023-10-29 00:12:00,",
        "a,41.1,-8.6,2023-10-29 01:30:00,",
        "a,41.1,-8.6,2023-02-30 00:00:00,",
        "a,41.1,-8.6,,",
        ",41.1,-8.6,2023-10-29 00:13:00,",
        "a,41,1,-8,6,2023-10-29 00:14:00,",
        "a,41.2,-8.6,2023-10-29 00:15:00,",
        "a,41.2,-8",
    ]
    with limit_chunk_size(chunk_size):
        trips, drop_reasons = read_with_drop_reasons(
            write_file(tmp_path, "a.csv", "\n".join(lines)), time_zone="Europe/Lisbon"
        )
    assert [trip.lat for trip in trips] == [[41.1, 41.2]]
    expected_reasons = {6: "no position", 7: "range", 8: "clocks", 9: "time can't", 10: "no time"}
    expected_reasons |= {11: "no trip id", 12: "cells", 14: "cells"}
    assert drop_reasons.keys() == expected_reasons.keys()
    assert all(reason in drop_reasons[line] for line, reason in expected_reasons.items())


def test_an_invalid_geometry_drops_only_its_row(tmp_path):
    cells = ["[[1,2],[3,4]]", "[]", "[[1,2],[3,", "[[1,2],[3]]", "[1,2,3,4,5,6]", "_p~iF", "NULL"]
    cells += ["POLYGON ((0 0, 1 1, 1 0, 0 0))", "POINT (1 2)", "LINESTRING Z (1 2 0, 3 4 0)"]
    trips, drop_reasons = read_with_drop_reasons(
        write_file(tmp_path, "a.csv", pl.DataFrame({"geom": cells}).write_csv())
    )
    assert [(trip.id, trip.lat) for trip in trips] == [("a.csv#2", [2, 4]), ("a.csv#11", [2, 4])]
    assert sorted(drop_reasons) == list(range(3, 11))


def test_an_invalid_record_drops_only_its_line(tmp_path):
    line = {"coordinates": [[1, 2], [3, 4]]}
    records = [json.dumps(line | {"times": times}) for times in ([5, 6], [5], [5, "x"], [7, 8])]
    trips, drop_reasons = read_with_drop_reasons(
        write_file(tmp_path, "a.jsonl", "\n".join([*records, '{"cut": ']))
    )
    assert [trip.time for trip in trips] == [[5, 6], [7, 8]]
    assert sorted(drop_reasons) == [2, 3, 5]


OVERSIZED_FILES = {
    "line.csv.gz": lambda: gzip.compress(b"0" * 2**24) * 500,
    "title.json.gz": lambda: gzip.compress(b'["') + gzip.compress(b"0" * 2**24) * 500,
    "text.gpx.gz": lambda: gzip.compress(b"<gpx>") + gzip.compress(b"0" * 2**24) * 500,
    "rows.csv.gz": lambda: gzip.compress(HEADER.encode()) + gzip.compress(b"\n" * 2**24) * 500,
    "wide.csv": lambda: "a," * 20_000,
    "deep.json": lambda: "[" * 100_000,
    "deep.jsonl": lambda: "[" * 100_000 + "]" * 100_000,
    "deep.gpx": lambda: "<a>" * 100_000,
    "laughs.gpx": lambda: '<!DOCTYPE gpx [<!ENTITY a "ha"><!ENTITY b "&a;&a;">]><gpx>&b;</gpx>',
    "long.csv": lambda: "polyline\n" + "??" * (limits.MAX_FIXES + 1),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_input_past_a_limit_is_refused(tmp_path, name):
    with pytest.raises(TooBigError, match=name):
        read_trip_list(write_file(tmp_path, name, OVERSIZED_FILES[name]()))


def test_parquet_that_arrow_does_not_support_is_named(tmp_path, monkeypatch):
    def raise_unsupported(*_, **__):
        raise pa.ArrowNotImplementedError("an unknown encoding")

    pl.read_csv((HEADER + ROWS).encode()).write_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr("pyarrow.parquet.ParquetFile.iter_batches", raise_unsupported)
    with pytest.raises(InputError, match=r"a\.parquet: can't be read: an unknown encoding"):
        list(read_trips([tmp_path / "a.parquet"], ReadOptions(), IngestStats()))


def test_archives_and_parquet_with_excessive_expansion_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", b"0" * 2**26)
    pl.select(polyline=pl.repeat("??" * 2**16, 1000)).write_parquet(tmp_path / "a.parquet")
    for name in ("a.zip", "a.parquet"):
        with pytest.raises(TooBigError, match="expands"):
            read_trip_list(tmp_path / name)


def test_deeply_nested_wkb_is_one_bad_row():
    nested = b"\x01\x05\x00\x00\x00\x01\x00\x00\x00" * 200_000
    with pytest.raises(InputError, match="no position"):
        read_trip_list(pl.DataFrame({"geometry": [nested]}))


def test_the_limit_on_fixes_is_for_a_trip_not_for_a_continuous_log(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FIXES", 200)
    rows = simulate_log(*[("drive", 600), ("wait", 900)] * 6)
    with limit_chunk_size(100):
        assert len(read_trip_list(rows)) == 6
    with pytest.raises(TooBigError, match="over 200 fixes"):
        read_trip_list(rows.with_columns(trip_id=1))


def test_sorting_on_disk_uses_an_unnamed_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    opened_files = []
    create_temporary_file = tempfile.TemporaryFile

    def create_recorded_file():
        opened_files.append(create_temporary_file())
        return opened_files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", create_recorded_file)
    with limit_chunk_size(100):
        batches = read_trips([build_fix_rows(generate_trips())], ReadOptions(), IngestStats())
        next(batches)
        assert [file.closed for file in opened_files] == [False]
        assert not list(tmp_path.iterdir())
        batches.close()
    assert opened_files[0].closed
