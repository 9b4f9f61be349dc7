"""Result tables as Polars frames. A `geometry` column holds WKB in WGS 84."""

import numpy as np
import polars as pl
import pyarrow as pa
import shapely

from irl_core.matching.batch import MatchedBatch
from irl_core.matching.results import BreakReason
from irl_core.matching.u_turns import build_piece_lines, compute_step_extents
from irl_core.models.route_choice.top_routes import RouteBatch
from irl_core.models.travel_time import PathMeasures
from irl_core.network.network import Network, get_street_names
from irl_core.trips.traces import Trips
from irl_core.utils.arrays import Array, Floats, compute_row_indices, take_ragged

_COORDINATE_DECIMALS = 6  # about 0.1 m


def build_piece_table(network: Network, batch: MatchedBatch) -> pl.DataFrame:
    """Return a row for each connected piece of the trips in `batch` that have a route."""
    matches = batch.matches
    labels = batch.labels
    pieces = matches.pieces
    piece_trip = compute_row_indices(matches.piece_offsets)
    segments = network.turns.state_segment[matches.states]
    point_offsets, points = build_piece_lines(
        network, matches.state_offsets, segments, compute_step_extents(network, matches)
    )
    reason_names = [
        None if reason == BreakReason.START else reason.name.lower() for reason in BreakReason
    ]
    drivers = pl.Series(labels.drivers, dtype=pl.String).replace("", None)
    columns = {
        "trip_id": pl.Series(labels.ids, dtype=pl.String).gather(piece_trip),
        "piece": np.arange(len(piece_trip)) - matches.piece_offsets[piece_trip],
        "driver": drivers.gather(piece_trip),
        "departure": convert_to_datetimes(labels.departure[piece_trip]),
        "segments": _encode_segment_lists(network, matches.state_offsets, segments),
        "length_m": batch.lengths.round(2),
        "confidence": pieces["confidence"].round(3),
        "first_point": pieces["first_fix"].copy(),
        "last_point": pieces["last_fix"].copy(),
        "reason": pl.Series(reason_names).gather(pieces["break_reason"].copy()),
        "geometry": _encode_lines(point_offsets, points),
    }
    for name, values in labels.context.items():
        if name not in columns:
            columns[name] = pl.Series(values, dtype=pl.String).gather(piece_trip)
    return pl.DataFrame(columns).filter(batch.has_route[piece_trip])


def build_route_table(network: Network, routes: RouteBatch, measures: PathMeasures) -> pl.DataFrame:
    """Return a row for each of `routes`, with the index of its `pair`."""
    lower_s, median_s, upper_s = measures.quantiles_s.round(1)
    return pl.DataFrame(
        {
            "pair": routes.pair,
            "length_m": measures.length_m.round(2),
            "duration_s": median_s,
            "duration_low_s": lower_s,
            "duration_high_s": upper_s,
            "probability": np.exp(routes.log_probability),
            "log_probability": routes.log_probability,
            "segments": _encode_segment_lists(network, routes.paths.offsets, routes.paths.segments),
            "geometry": _encode_lines(*routes.paths.build_lines(network)),
        }
    )


def build_segment_table(network: Network, segments: Array, **columns: Array) -> pl.DataFrame:
    """Return a row for each of `segments`. Each of `columns` has shape (segment_count,)."""
    point_offsets, point_indices = take_ragged(network.shapes.offsets, segments)
    points = np.column_stack([network.shapes.lon[point_indices], network.shapes.lat[point_indices]])
    return pl.DataFrame(
        {
            "segment": pl.Series(network.format_segment_ids(segments), dtype=pl.String),
            "way": network.segments.way[segments],
            "from_node": network.segments.from_node[segments],
            "to_node": network.segments.to_node[segments],
            "name": pl.Series(get_street_names(network, segments), dtype=pl.String),
            "length_m": network.segments.length[segments].round(2),
            **{name: values[segments] for name, values in columns.items()},
            "geometry": _encode_lines(point_offsets, points),
        }
    )


def build_fix_table(trips: Trips) -> pl.DataFrame:
    """Return a row for each fix, with `trip_id`, `lat`, `lon` and `time`."""
    return pl.DataFrame(
        {
            "trip_id": pl.Series(trips.labels.ids).gather(compute_row_indices(trips.fix_offsets)),
            "lat": trips.fixes.lat.round(_COORDINATE_DECIMALS),
            "lon": trips.fixes.lon.round(_COORDINATE_DECIMALS),
            "time": convert_to_datetimes(trips.fixes.time),
        }
    )


def convert_to_datetimes(unix_seconds: Floats | pl.Series) -> pl.Series:
    """Return UTC datetimes with millisecond precision. NaN becomes null."""
    milliseconds = (pl.Series(unix_seconds).fill_nan(None) * 1000).round().cast(pl.Int64)
    return milliseconds.cast(pl.Datetime("ms", "UTC"))


def _encode_segment_lists(network: Network, offsets: Array, segments: Array) -> pl.Series:
    """Return a list of ids for each row of the ragged array `segments`."""
    distinct_segments = pa.array(segments).dictionary_encode()
    ids = network.format_segment_ids(distinct_segments.dictionary.to_numpy())
    step_ids = pa.array(ids, pa.string()).take(distinct_segments.indices)
    return pl.Series(pa.LargeListArray.from_arrays(offsets, step_ids))


def _encode_lines(point_offsets: Array, points: Floats) -> pl.Series:
    """Return WKB line strings. Line `i` has the (lon, lat) rows from `point_offsets[i]` on."""
    if len(point_offsets) == 1:
        return pl.Series(dtype=pl.Binary)
    lines = np.asarray(shapely.linestrings(points, indices=compute_row_indices(point_offsets)))
    return pl.Series(list(shapely.to_wkb(lines)), dtype=pl.Binary)
