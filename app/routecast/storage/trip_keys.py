"""The catalog of stored trips: one row per trip, with the hashes by which it is recognised.

A key is 0 where it is unknown. A trip's points are its GPS fixes or, if another program matched
it, its segments. Stores hold these keys, so their definitions are part of the file format.
"""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from irl_core.matching.to_demonstrations import GENERATED_ID_PATTERN
from irl_core.network.network import Network
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Array, Ints, compute_row_indices
from irl_core.utils.hashing import hash_rows, hash_text

CATALOG_SCHEMA = pl.Schema(
    {
        "fingerprint": pl.Int64,
        "driver": pl.Int64,
        "departure_s": pl.Int64,  # Unix seconds
        "arrival_s": pl.Int64,  # the departure, if the duration is unknown
        "id_key": pl.Int64,  # the trip id, unless the reader generated it
        "trace_key": pl.Int64,  # all points, without their times
        "start_key": pl.Int64,  # the first GPS fix
        "leading_key": pl.Int64,  # the first two GPS fixes
        "end_key": pl.Int64,  # the last point
        "origin_key": pl.Int64,  # the first segment
        "content_key": pl.Int64,  # all points, times and context values
        "point_count": pl.Int64,  # 0 for a trip from a format 1 store
        "point_hashes": pl.Binary,  # one byte for each of the first `MAX_HASHED_POINTS` points
        "length_m": pl.Int64,  # of the matched routes
        "map_key": pl.Int64,  # the segments of the map on which the trip was matched
        "options_key": pl.Int64,  # the read options
        "file_key": pl.Int64,  # the bytes of the file that last delivered the trip
        "source": pl.String,  # the path or URL of that file
        "quarantine_run": pl.Int64,  # the number of the run that found it anomalous, or 0
    }
)
MAX_HASHED_POINTS = 256

# The reader appends the departure to an id that it splits into several trips.
_DEPARTURE_SUFFIX = re.compile(r"@\d{4}-\d\d-\d\dT[\d:.]+Z$")
_UNITS_PER_DEGREE = 1e5  # about a metre


def build_catalog(trips: Demonstrations, network: Network, **columns: object) -> pl.DataFrame:
    """Return the catalog of `trips`, with the `columns` that demonstrations do not determine.

    A value of `columns` has an item for each trip, or is one scalar for all.
    """
    departure = np.nan_to_num(trips.departure).round().astype(np.int64)
    duration = np.nan_to_num(trips.duration).round().astype(np.int64)
    step_lengths = network.segments.length[trips.routes.segment]
    values = {
        "fingerprint": trips.fingerprint,
        "driver": trips.driver,
        "departure_s": departure,
        "arrival_s": np.where(departure != 0, departure + duration, 0),
        "origin_key": network.segment_keys[trips.first_segments],
        "content_key": trips.fingerprint,
        "point_hashes": b"",
        "length_m": _sum_ranges(step_lengths.round().astype(np.int64), trips.step_offsets),
        "map_key": int(network.segment_keys.sum()),
        "source": "",
    } | columns
    series = []
    for name, dtype in CATALOG_SCHEMA.items():
        value = values.get(name, 0)
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.tolist()
        if isinstance(value, np.ndarray | list):
            series.append(pl.Series(name, value, dtype))
        else:
            series.append(pl.Series(name, [value] * trips.trip_count).cast(dtype))
    return pl.DataFrame(series)


def compute_id_keys(trip_ids: Sequence[str]) -> Ints:
    """Return the `id_key` of each trip."""
    keys = [
        0 if GENERATED_ID_PATTERN.search(trip_id) else hash_text(_DEPARTURE_SUFFIX.sub("", trip_id))
        for trip_id in trip_ids
    ]
    return np.array(keys, np.int64)


def compute_trace_columns(
    fixes: Fixes, fix_offsets: Ints, departure: Array, context: dict[str, list[str]]
) -> dict[str, Array]:
    """Return the catalog columns that GPS traces determine, with an item for each trace."""
    points = hash_rows(*(_quantize(degrees, _UNITS_PER_DEGREE) for degrees in fixes[:2]))
    columns = _compute_point_columns(points, fix_offsets)
    readings = hash_rows(points, *(_quantize(values, 1) for values in fixes[2:]))
    second_fixes = np.minimum(fix_offsets[:-1] + 1, fix_offsets[1:] - 1)
    return columns | {
        "start_key": points[fix_offsets[:-1]],
        "leading_key": hash_rows(points[fix_offsets[:-1]], points[second_fixes]),
        "content_key": _compute_content_keys(
            _hash_sequences(readings, fix_offsets), departure, context
        ),
    }


def compute_prematched_columns(
    trips: Demonstrations, network: Network, trip_ids: Sequence[str]
) -> dict[str, Array]:
    """Return the catalog columns of trips that have no GPS fixes.

    Different trips often share a route, so the id is part of `trace_key`. Of a generated id only
    the row number is, so that renaming a file has no effect.
    """
    points = network.segment_keys[trips.routes.segment]
    columns = _compute_point_columns(points, trips.step_offsets)
    id_keys = []
    for trip_id in trip_ids:
        generated_id = GENERATED_ID_PATTERN.search(trip_id)
        id_keys.append(hash_text(generated_id[1] if generated_id else trip_id))
    trace_keys = hash_rows(columns["trace_key"], np.array(id_keys, np.int64))
    content_keys = _compute_content_keys(trace_keys, trips.departure, trips.context)
    return columns | {"trace_key": trace_keys, "content_key": content_keys}


def _compute_point_columns(points: Ints, offsets: Ints) -> dict[str, Array]:
    low_bytes = points.astype(np.uint8).tobytes()
    point_hashes = [
        low_bytes[start : min(end, start + MAX_HASHED_POINTS)]
        for start, end in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
    ]
    return {
        "trace_key": _hash_sequences(points, offsets),
        "end_key": points[offsets[1:] - 1],
        "point_count": np.diff(offsets),
        "point_hashes": np.array(point_hashes, object),
    }


def _compute_content_keys(keys: Ints, departure: Array, context: dict[str, list[str]]) -> Ints:
    context_keys = np.zeros(len(keys), np.int64)
    for name, values in context.items():
        value_keys = {value: hash_text(f"{name}={value}") for value in set(values) if value}
        context_keys += np.array([value_keys.get(value, 0) for value in values], np.int64)
    return hash_rows(keys, _quantize(departure, 1), context_keys)


def _hash_sequences(keys: Ints, offsets: Ints) -> Ints:
    """Return an order-dependent hash of each range `keys[offsets[i]:offsets[i + 1]]`."""
    positions = np.arange(len(keys)) - offsets[compute_row_indices(offsets)]
    return _sum_ranges(hash_rows(keys, positions), offsets)


def _sum_ranges(values: Ints, offsets: Ints) -> Ints:
    """Return the sum of each range of `values`, modulo 2**64."""
    return np.diff(np.append(0, np.cumsum(values))[offsets])


def _quantize(values: Array, scale: float) -> Ints:
    finite_values = np.nan_to_num(values, posinf=0, neginf=0)
    return np.asarray((finite_values * scale).round().astype(np.int64))
