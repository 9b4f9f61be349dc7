"""Every format and layout of the same trips gives the same result."""

import json
import subprocess
import sys
import zipfile

import networkx as nx
import numpy as np
import polars as pl
import pytest

from irl_core.ingest.options import ReadOptions
from irl_core.ingest.read import read_trips
from irl_core.matching.batch import match_fleet
from irl_core.matching.matcher import Matcher
from irl_core.network.readers.load import load_network
from irl_core.tables.ingest_stats import IngestStats
from tests.support.sample_files import (
    COORDINATE_LISTS,
    CSV,
    FIXES,
    GEO_POINTS,
    LISBON_TIME,
    NESTED_FIXES,
    SAMPLE_FILES,
    TRIP_LABELS,
    TRIPS,
    UTC_TIME,
)
from tests.support.shared_data import DATA, needs_shared
from tests.support.trip_files import (
    START_TIME,
    build_fix_rows,
    build_trip_rows,
    encode_polyline,
    limit_chunk_size,
    read_batch,
    read_trip_list,
    write_file,
)


@pytest.mark.parametrize("name", SAMPLE_FILES)
def test_every_sample_file_gives_the_same_trips(tmp_path, name):
    content, options = SAMPLE_FILES[name]
    assert read_trip_list(write_file(tmp_path, name, content), **options) == TRIPS


@pytest.fixture(scope="module")
def match_sample_file(tmp_path_factory):
    """A function that matches a sample file to a grid of streets that are 100 m apart."""
    streets = nx.MultiDiGraph(nx.grid_2d_graph(90, 90).to_directed())
    for (east, north), node in streets.nodes.items():
        node.update(x=-8.61 + (east - 45) * 0.0009, y=41.15 + (north - 45) * 0.0009)
    matcher = Matcher(load_network(nx.convert_node_labels_to_integers(streets)))

    def match_file(name):
        content, options = SAMPLE_FILES[name]
        path = write_file(tmp_path_factory.mktemp("trips"), name, content)
        batches = read_trips([path], ReadOptions(**options), IngestStats())
        [batch] = match_fleet(matcher, batches, IngestStats())
        return batch.labels.ids, batch.matches.state_offsets.tolist(), batch.matches.states.tolist()

    return match_file


def test_every_sample_file_gives_the_same_routes(match_sample_file):
    expected = match_sample_file("plain.csv")
    assert len(expected[2]) > 1000
    assert [name for name in SAMPLE_FILES if match_sample_file(name) != expected] == []


@pytest.mark.parametrize(
    "name",
    [
        "newest-first.csv",
        "twice.csv",
        "driver-once.csv",
        "notes.csv",
        "wkt.csv",
        "fixes.parquet",
        "tracks.gpx",
        "lines.geojson",
    ],
)
def test_chunk_size_changes_nothing(tmp_path, name):
    content, options = SAMPLE_FILES[name]
    path = write_file(tmp_path, name, content)
    unchunked_stats = IngestStats()
    chunked_stats = IngestStats()
    read_trip_list(path, stats=unchunked_stats, **options)
    with limit_chunk_size(97):
        assert read_trip_list(path, stats=chunked_stats, **options) == TRIPS
    assert chunked_stats.build_summary() == unchunked_stats.build_summary()


@pytest.mark.parametrize(
    "frame",
    [
        FIXES,
        FIXES.lazy(),
        NESTED_FIXES,
        FIXES.select("trip_id", "driver_id", "time", position=pl.struct("lat", "lon")),
        build_trip_rows(TRIPS)
        .drop("lat", "lon")
        .to_pandas()
        .assign(geom=list(map(np.array, COORDINATE_LISTS))),
        FIXES.with_columns(time=UTC_TIME).to_pandas().astype({"time": "datetime64[s, UTC+05:30]"}),
        FIXES.with_columns(pl.col("driver_id").cast(pl.Categorical), time=LISBON_TIME),
        FIXES.with_columns(time=UTC_TIME).to_pandas().set_index("time"),
        FIXES.to_pandas().astype({"trip_id": float, "driver_id": "category"}),
        GEO_POINTS.to_crs(32629),
    ],
)
def test_data_frames_give_the_same_trips(frame):
    assert read_trip_list(frame) == TRIPS


def test_directory_glob_and_zip(tmp_path):
    write_file(tmp_path, "in/a [1].csv", build_fix_rows(TRIPS[:25]).write_csv())
    write_file(tmp_path, "in/later/b.jsonl", build_fix_rows(TRIPS[25:]).write_ndjson())
    write_file(tmp_path, "in/README.txt", "notes")
    write_file(tmp_path, "in/._a.csv", "AppleDouble metadata")
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted((tmp_path / "in").rglob("*")):
            archive.write(path, path.relative_to(tmp_path))
    stats = IngestStats()
    assert read_trip_list(tmp_path / "in", tmp_path / "in/a [1].csv", stats=stats) == TRIPS
    assert (stats.file_count, stats.read_counts) == (2, {"rows": len(FIXES), "trips": 40})
    assert read_trip_list(f"{tmp_path}/in/*.csv", f"{tmp_path}/**/*.jsonl") == TRIPS
    assert read_trip_list(tmp_path / "all.zip") == TRIPS


def test_a_day_without_driving_does_not_stop_the_run(tmp_path):
    days = {
        "1.gpx": "<gpx/>",
        "2.geojson": '{"features": []}',
        "3.csv": "lat,lon",
        "5.csv": "",
        "4.csv": CSV,
    }
    assert (
        read_trip_list(*(write_file(tmp_path, name, content) for name, content in days.items()))
        == TRIPS
    )


def test_files_that_reuse_ids_stay_apart(tmp_path):
    later_trips = [trip._replace(time=[time + 600 for time in trip.time]) for trip in TRIPS]
    write_file(tmp_path, "1.csv", CSV)
    write_file(tmp_path, "2.csv", build_fix_rows(later_trips).write_csv())
    assert read_trip_list(tmp_path) == TRIPS + later_trips


def test_batches_hold_whole_trips_in_writable_contiguous_arrays():
    with limit_chunk_size(100):
        batches = list(read_trips([FIXES], ReadOptions(), IngestStats()))
    assert all(100 <= batch.fix_offsets[-1] < 130 for batch in batches[:-1])
    for batch in batches:
        assert batch.fix_offsets.dtype == np.int64
        for array in (*batch.fixes, batch.labels.departure):
            assert (array.dtype, array.flags.c_contiguous, array.flags.writeable) == (float, 1, 1)


def test_only_named_context_is_kept():
    rows = FIXES.with_columns(CALL_TYPE=pl.lit("A"), ORIGIN_CALL=pl.lit("customer 7"))
    batch = read_batch(rows, context=("call_type",))
    assert batch.labels.context == {"call_type": ["A"] * 40}
    assert "customer" not in repr(batch)


def test_sentinel_accuracy_and_heading_are_unknown():
    rows = FIXES.head(3).with_columns(
        accuracy=pl.Series([4, 0, -1]), bearing=pl.Series([90, 360, -1])
    )
    fixes = read_batch(rows).fixes
    np.testing.assert_equal(fixes.accuracy, [4, np.nan, np.nan])
    np.testing.assert_equal(fixes.heading, [90, 0, np.nan])


def test_a_start_time_without_an_interval_is_only_the_departure():
    polylines = pl.Series([encode_polyline(trip.lat, trip.lon) for trip in TRIPS])
    lines = TRIP_LABELS.rename({"start_time": "timestamp"}).with_columns(polyline=polylines)
    for frame in (lines, FIXES.drop("time").join(TRIP_LABELS, ["trip_id", "driver_id"])):
        batch = read_batch(frame)
        assert np.isnan(batch.fixes.time).all()
        assert batch.labels.departure.tolist() == TRIP_LABELS["start_time"].to_list()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "spaces.csv",
            "trip_id,time,segments\na,1700000005,7:1:2 7:2:3\nb,1700000009,8:3:4 9:4:5\n",
        ),
        (
            "long.csv",
            "trip,time,segment_id\nb,1700000009,8:3:4\na,1700000006,7:2:3\n"
            "a,1700000005,7:1:2\nb,1700000010,9:4:5\n",
        ),
        (
            "lists.jsonl",
            '{"id": "a", "time": 1700000005, "segments": ["7:1:2", "7:2:3"]}\n'
            '{"id": "b", "time": 1700000009, "segments": ["8:3:4", "9:4:5"]}\n',
        ),
    ],
)
def test_prematched_trips_are_read_as_steps(tmp_path, name, content):
    batch = read_batch(write_file(tmp_path, name, content))
    assert batch.steps == [["7:1:2", "7:2:3"], ["8:3:4", "9:4:5"]]
    assert batch.labels.ids == ["a", "b"]
    assert batch.labels.departure.tolist() == [1_700_000_005, 1_700_000_009]
    assert not batch.by_node


def test_node_ids_beside_fixes():
    nodes = pl.DataFrame({"osm_nodes": [[11_000_000_001, 2, 11_000_000_001]]})
    matched, raw = read_trips([nodes, FIXES], ReadOptions(), IngestStats())
    assert (matched.steps, matched.by_node) == ([["11000000001", "2", "11000000001"]], True)
    assert raw.fixes.time[0] == START_TIME


def test_the_column_name_marks_relative_milliseconds():
    rows = FIXES.head(2).drop("time").with_columns(time_ms=pl.Series([0, 1500]))
    assert read_trip_list(rows)[0].time == [0, 1.5]


def test_keys_that_first_appear_late_are_read(tmp_path):
    early = "".join(f'{{"trip": 1, "lat": {i / 1e4}, "lon": 1}}\n' for i in range(1500))
    path = write_file(tmp_path, "a.jsonl", early + '{"trip": 2, "lat": 1, "lon": 1, "time": 7}')
    assert read_trip_list(path)[1].time == [7]


def test_the_service_can_import_options_and_polylines_without_polars():
    code = "import sys, irl_core.ingest.options, irl_core.ingest.polyline; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"polars", "pyarrow", "shapely", "pyproj"} & set(modules)


@needs_shared
@pytest.mark.parametrize(
    ("name", "trip_count", "fix_count"),
    [
        ("etrex_car.gpx", 1, 104),
        ("gpsbabel_multitrack.gpx", 3, 871),
        ("munich_barefoot.geojson", 1, 1194),
        ("sf_gdal_36.gpx", 1, 696),
    ],
)
def test_files_as_devices_wrote_them(name, trip_count, fix_count):
    actual = read_trip_list(DATA / "traces" / name)
    assert (len(actual), sum(len(trip.lat) for trip in actual)) == (trip_count, fix_count)


@needs_shared
def test_porto_equals_a_row_by_row_parse():
    path = DATA / "porto" / "test.csv.gz"
    expected = []
    for row in pl.read_csv(path, infer_schema=False).iter_rows(named=True):
        pairs = json.loads(row["POLYLINE"])
        if pairs:
            lon, lat = np.round(pairs, 7).T.tolist()
            time = [int(row["TIMESTAMP"]) + 15 * i for i in range(len(lat))]
            expected.append((row["TRIP_ID"], row["TAXI_ID"] or "", lat, lon, time))
    assert read_trip_list(path) == expected
