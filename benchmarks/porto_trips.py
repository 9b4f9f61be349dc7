"""Porto's test cases and trips, in the forms that the benchmarks use."""

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np
from paths import PORTO_CASES, PORTO_DIRECTORY, PORTO_TEST_TRIPS, PORTO_TRAINING_TRIPS

from irl_core.ingest.options import ReadOptions
from irl_core.ingest.read import read_trips
from irl_core.metrics.routes import is_point_to_point
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.traces import Fixes, Trips
from irl_core.utils.arrays import Ints, compute_offsets, take_ragged
from irl_core.utils.progress import ignore_progress
from routecast.workflows.trip_source import TripSource, build_demonstrations

type Json = dict[str, Any]


def read_cases(directory: Path = PORTO_DIRECTORY) -> list[Json]:
    """Return Porto's test cases: `gps` as lon, lat rows, `times`, and any reference `route`."""
    with gzip.open(directory / PORTO_CASES.name) as lines:
        return [json.loads(line) for line in lines]


def read_cases_with_routes() -> list[Json]:
    """Return the test cases that have a reference route."""
    return [case for case in read_cases() if case["route"]]


def build_trace_points(case: Json) -> list[Json]:
    """Return the fixes of `case` as the points of a request's trace."""
    fixes = zip(case["gps"], case["times"], strict=True)
    return [{"lat": lat, "lon": lon, "time": timestamp} for (lon, lat), timestamp in fixes]


def match_test_trips(network: Network, directory: Path = PORTO_DIRECTORY) -> Demonstrations:
    """Return Porto's point-to-point test trips, matched to `network`."""
    stats = IngestStats()
    batches = TripSource([directory / PORTO_TEST_TRIPS.name]).read(network, stats)
    trips = build_demonstrations(network, batches, stats, ignore_progress)
    return trips.filter(is_point_to_point(network, trips))


def read_training_batches(stats: IngestStats) -> list[Trips]:
    """Return Porto's training trips, in the batches that the reader yields."""
    batches = read_trips([PORTO_TRAINING_TRIPS], ReadOptions(), stats)
    return [batch for batch in batches if isinstance(batch, Trips)]


def read_training_fixes() -> tuple[Fixes, Ints]:
    """Return the fixes and fix offsets of the training trips that have at least two fixes."""
    batches = read_training_batches(IngestStats())
    fix_counts = np.concatenate([np.diff(batch.fix_offsets) for batch in batches])
    columns = zip(*(batch.fixes for batch in batches), strict=True)
    fixes = Fixes._make(np.concatenate(column) for column in columns)
    return take_trips(fixes, compute_offsets(fix_counts), np.flatnonzero(fix_counts > 1))


def take_trips(fixes: Fixes, fix_offsets: Ints, trip_indices: Ints) -> tuple[Fixes, Ints]:
    """Return the fixes and fix offsets of the trips at `trip_indices`."""
    new_offsets, fix_indices = take_ragged(fix_offsets, trip_indices)
    return Fixes._make(column[fix_indices] for column in fixes), new_offsets
