"""Seeded trips, and helpers that write and read them."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import polars as pl

from irl_core.ingest.options import ReadOptions
from irl_core.ingest.read import read_trips
from irl_core.tables import limits
from irl_core.tables.ingest_stats import IngestStats

START_TIME = 1_373_700_000  # 13 July 2013, 07:20 UTC
DEGREES_PER_METRE = 1 / 111_195
_LEG_SPEEDS = {"drive": 10.0, "creep": 0.1, "wait": 0.0, "silent": 0.0}  # metres per second


class Trip(NamedTuple):
    """A trip in plain values, so that trips can be compared. An unknown time is None."""

    id: str
    driver: str
    lat: list
    lon: list
    time: list


def read_trip_list(*sources, stats=None, map_time_zone=None, **options):
    """Return a `Trip` for each trip that `read_trips` yields."""
    trips = []
    batches = read_trips(sources, ReadOptions(**options), stats or IngestStats(), map_time_zone)
    for batch in batches:
        for index, trip_id in enumerate(batch.labels.ids):
            span = slice(*batch.fix_offsets[index : index + 2])
            lat = batch.fixes.lat[span].round(7).tolist()
            lon = batch.fixes.lon[span].round(7).tolist()
            seconds = batch.fixes.time[span].round(3).tolist()
            times = [None if np.isnan(time) else time for time in seconds]
            trips.append(Trip(trip_id, batch.labels.drivers[index], lat, lon, times))
    return trips


def read_batch(source, map_time_zone=None, **options):
    """Return the only batch of `source`."""
    (batch,) = read_trips([source], ReadOptions(**options), IngestStats(), map_time_zone)
    return batch


def get_drop_counts(stats):
    return {reason: count for (_, reason), count in stats.dropped_counts.items()}


def write_file(directory, name, content):
    """Write text or bytes to `directory / name`, creating its parents, and return the path."""
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@contextmanager
def limit_chunk_size(row_count):
    """Read, sort and batch about `row_count` rows at a time."""
    sizes = dict.fromkeys(["CHUNK_ROWS", "SORT_ROWS", "BATCH_FIXES"], row_count)
    with patch.multiple(limits, CHUNK_BYTES=40 * row_count, **sizes):
        yield


def generate_trips():
    """Return 40 trips: four cabs drive ten each, simultaneously, with a fix every 15 s."""
    rng = np.random.default_rng(40)
    trips = []
    for index in range(40):
        hour, cab = divmod(index, 4)
        fix_count = rng.integers(8, 30)
        steps = rng.uniform(60, 150, (fix_count, 2)) * rng.choice([-1, 1], 2) * DEGREES_PER_METRE
        lat, lon = np.add([41.15, -8.61], steps.cumsum(axis=0)).round(5).T.tolist()
        times = START_TIME + 3600 * hour + cab + 15 * np.arange(fix_count)
        trips.append(Trip(str(index + 1), f"cab{cab}", lat, lon, times.tolist()))
    return trips


def build_trip_rows(trips):
    return pl.DataFrame(trips, schema=["trip_id", "driver_id", "lat", "lon", "time"], orient="row")


def build_fix_rows(trips):
    return build_trip_rows(trips).explode("lat", "lon", "time")


def simulate_log(*legs, interval=10, noise=0.0, seed=0, vehicle="van"):
    """Return the fixes of a vehicle heading north, `interval` seconds apart.

    A leg is (kind, seconds) or (kind, seconds, occupied). `noise` is in metres.
    """
    rng = np.random.default_rng(seed)
    rows = []
    time = START_TIME
    north_metres = 0.0
    for kind, seconds, *occupied in legs:
        for _ in range(seconds // interval):
            time += interval
            north_metres += _LEG_SPEEDS[kind] * interval
            if kind != "silent":
                offset = rng.normal([north_metres, 0], noise) * DEGREES_PER_METRE
                lat, lon = np.array([41, -8]) + offset
                rows.append((vehicle, lat, lon, time, *occupied))
    names = ["vehicle_id", "lat", "lon", "time", "occupied"]
    return pl.DataFrame(rows, schema=names[: len(rows[0])], orient="row")


def encode_polyline(lat, lon, precision=5):
    """A scalar implementation of the encoded polyline specification."""
    points = np.round(np.column_stack([lat, lon]) * 10**precision).astype(int)
    text = ""
    for delta in np.diff(points, axis=0, prepend=0).ravel().tolist():
        zigzag = -2 * delta - 1 if delta < 0 else 2 * delta
        while zigzag >= 32:
            zigzag, low_bits = divmod(zigzag, 32)
            text += chr(63 + 32 + low_bits)
        text += chr(63 + zigzag)
    return text
