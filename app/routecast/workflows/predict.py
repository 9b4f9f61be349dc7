"""The service's likelihood and destination for each trip of a file."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched, chain, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import shapely

from irl_core.errors import NoMatchError
from irl_core.matching.batch import MatchedBatch
from irl_core.matching.driven_route import DrivenRoute
from irl_core.matching.results import Matches
from irl_core.matching.u_turns import StepExtents, build_piece_lines
from irl_core.models.destination.prefix_posterior import PartialTrip, build_partial_trips
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.context import build_trip_context, compute_driver_key
from irl_core.trips.routes import Routes
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import compute_offsets
from irl_core.utils.progress import ProgressCallback, ProgressEvent
from irl_core.utils.threads import map_in_threads
from routecast.export.tables import convert_to_datetimes
from routecast.serving.predictor import Predictor
from routecast.serving.queries.destination import build_destination_responses
from routecast.serving.queries.likelihood import RouteLikelihood, build_likelihood_responses
from routecast.serving.resolver import Conditions
from routecast.workflows.trip_source import TripSource, match_trips

_TRIPS_PER_CHUNK = 128
_CHUNKS_PER_TABLE = 8
_DETOUR_COLUMNS = "extra_m", "driven_m", "expected_m", "driven_s", "expected_s", "street"
_FORECAST_COLUMNS = (
    "radius_m",
    "remaining_s",
    "position_status",
    "leaves_map_probability",
    "segment",
)
_DESTINATION_PREFIXES = "destination", "destination_2", "destination_3"
_DESTINATION_KEYS = "lat", "lon", "probability"
_SCHEMA = {
    "trip_id": pl.String,
    "driver": pl.String,
    "status": pl.String,
    "departure": pl.Float64,
    "pieces": pl.Int32,
    "log_probability": pl.Float64,
    "detour_score": pl.Float64,
    "extra_m": pl.Float64,
    "driven_m": pl.Float64,
    "expected_m": pl.Float64,
    "driven_s": pl.Float64,
    "expected_s": pl.Float64,
    "street": pl.String,
    "violations": pl.String,
    "detour_lat": pl.Float64,
    "detour_lon": pl.Float64,
    "estimate_lat": pl.Float64,
    "estimate_lon": pl.Float64,
    "radius_m": pl.Float64,
    "remaining_s": pl.Float64,
    "remaining_low_s": pl.Float64,
    "remaining_high_s": pl.Float64,
    "position_status": pl.String,
    "leaves_map_probability": pl.Float64,
    **{
        f"{prefix}_{key}": pl.Float64
        for prefix in _DESTINATION_PREFIXES
        for key in _DESTINATION_KEYS
    },
    "segment": pl.String,
    "next_segment": pl.String,
    "model_version": pl.String,
    "geometry": pl.Binary,
}


def predict_trips(
    predictor: Predictor, source: TripSource, stats: IngestStats, progress: ProgressCallback
) -> Iterator[pl.DataFrame]:
    """Yield tables with a row for every trip. One with no route has the reason as its `status`."""
    model = predictor.model
    trips = source.with_context(model).read(model.network, stats)
    predicted_count = 0
    for batch in match_trips(predictor.matcher, trips, stats, progress, model.gps_noise_m):
        all_chunks = _split_batch(_Chunk(0, batch.fixes, batch.matches), _TRIPS_PER_CHUNK)
        for chunks in batched(all_chunks, _CHUNKS_PER_TABLE, strict=False):
            chunk_rows = map_in_threads(partial(_predict_chunk, predictor, batch), chunks)
            rows = list(chain.from_iterable(chunk_rows))
            predicted_count += len(rows)
            progress(ProgressEvent("Predicting", predicted_count))
            table = pl.DataFrame(rows, _SCHEMA)
            yield table.with_columns(departure=convert_to_datetimes(table["departure"]))


class _Chunk(NamedTuple):
    """Consecutive trips of a `MatchedBatch`."""

    first_index: int
    fixes: Fixes
    matches: Matches


class _MatchedTrip(NamedTuple):
    partial_trip: PartialTrip
    conditions: Conditions
    route: DrivenRoute | None  # None for a trip that training would drop


def _split_batch(batch: _Chunk, trip_count: int) -> Iterator[_Chunk]:
    """Yield consecutive chunks of `trip_count` trips, as views. The last may have fewer."""
    matches = batch.matches
    trip_offsets = [*range(0, len(matches.trips), trip_count), len(matches.trips)]
    piece_offsets = matches.piece_offsets[trip_offsets]
    offsets = (
        trip_offsets,
        matches.fix_offsets[trip_offsets].tolist(),
        piece_offsets.tolist(),
        matches.state_offsets[piece_offsets].tolist(),
    )
    slices = (starmap(slice, pairwise(items)) for items in offsets)
    for trips, fixes, pieces, states in zip(*slices, strict=True):
        yield _Chunk(
            batch.first_index + trips.start,
            Fixes._make([column[fixes] for column in batch.fixes]),
            Matches(
                matches.trips[trips],
                matches.fixes[fixes],
                matches.pieces[pieces],
                matches.states[states],
                matches.current[trips],
            ),
        )


def _predict_chunk(
    predictor: Predictor, batch: MatchedBatch, chunk: _Chunk
) -> list[dict[str, Any]]:
    """Return the row of each trip of `chunk`, which is a part of `batch`."""
    model = predictor.model
    labels = batch.labels
    rows = {}
    trips = {}
    partial_trips = build_partial_trips(model.network, chunk.fixes, chunk.matches)
    for trip_chunk, partial_trip in zip(_split_batch(chunk, 1), partial_trips, strict=True):
        index = trip_chunk.first_index
        rows[index] = {
            "trip_id": labels.ids[index],
            "driver": labels.drivers[index] or None,
            "status": batch.failures[index],
            "departure": float(labels.departure[index]),
            "model_version": predictor.version,
        }
        if trip := _resolve_trip(predictor, batch, trip_chunk, partial_trip):
            trips[index] = trip
    indices_by_model = defaultdict(list)
    for index, trip in trips.items():
        indices_by_model[id(trip.conditions.route_model)].append(index)
    for indices in indices_by_model.values():
        forecasts = build_destination_responses(
            model,
            [trips[index].partial_trip for index in indices],
            [trips[index].conditions.context for index in indices],
            trips[indices[0]].conditions.route_model,
            len(_DESTINATION_PREFIXES),
        )
        for index, forecast in zip(indices, forecasts, strict=True):
            rows[index] |= _build_forecast_columns(forecast)

    routes = {index: trip.route for index, trip in trips.items() if trip.route is not None}
    conditions = [trips[index].conditions for index in routes]
    likelihoods = build_likelihood_responses(model, conditions, list(routes.values()))
    geometries = _build_geometries(model.network, list(routes.values()))
    for index, likelihood, geometry in zip(routes, likelihoods, geometries, strict=True):
        rows[index] |= _build_likelihood_columns(likelihood) | {"geometry": geometry}
    return list(rows.values())


def _build_geometries(network: Network, routes: Sequence[DrivenRoute]) -> list[bytes]:
    """Return the pieces of each of `routes` as a MultiLineString in WKB."""
    if not routes:
        return []
    pieces = Routes.concatenate([route.pieces for route in routes])
    extents = StepExtents._make(np.hstack([route.extents for route in routes]))
    point_offsets, points = build_piece_lines(network, pieces.offsets, pieces.segment, extents)
    piece_offsets = compute_offsets([route.pieces.route_count for route in routes])
    geometries = shapely.from_ragged_array(
        shapely.GeometryType.MULTILINESTRING, points, (point_offsets, piece_offsets)
    )
    return list(shapely.to_wkb(geometries))


def _resolve_trip(
    predictor: Predictor, batch: MatchedBatch, chunk: _Chunk, trip: PartialTrip | None
) -> _MatchedTrip | None:
    """Return the one trip of `chunk` with its conditions, or None if none of it can be matched.

    `trip` is its prefix, or None if `batch` has no piece of it.
    """
    model = predictor.model
    labels = batch.labels
    trip_index, fixes, matches = chunk
    if trip is None and len(fixes.lat):
        with suppress(NoMatchError):
            matches = predictor.match_fixes(fixes, allow_off_road=True)
            trip = PartialTrip.from_trace(model.network, fixes, matches)
    if trip is None:
        return None

    departure = float(labels.departure[trip_index])
    context_values = {name: values[trip_index] for name, values in labels.context.items()}
    driver_key = compute_driver_key(labels.drivers[trip_index])
    context = build_trip_context(departure, model.time_zone, context_values, driver_key)
    last_fix_time = departure if math.isnan(trip.elapsed_s) else departure + trip.elapsed_s
    route_model = predictor.closure_cache.get_trip_model(context, trip.pieces, last_fix_time)
    route = None
    if not batch.failures[trip_index]:
        route = DrivenRoute.from_matches(
            predictor.relaxed_graph, matches, fixes if len(fixes.lat) else None
        )
    return _MatchedTrip(trip, Conditions(context, route_model), route)


def _build_likelihood_columns(likelihood: RouteLikelihood) -> dict[str, Any]:
    detour: Mapping[str, Any] = likelihood["detour"] or {}
    violations = [
        f"{bridge['reason']} ({bridge['street'] or bridge['segments'][0]})"
        for bridge in likelihood["bridges"]
        if bridge["segments"]
    ]
    return {
        "status": likelihood["detour_status"],
        "pieces": likelihood["pieces"],
        "log_probability": likelihood["log_probability"],
        "detour_score": likelihood["detour_score"],
        **{name: detour.get(name) for name in _DETOUR_COLUMNS},
        "violations": "; ".join(violations) or None,
        "detour_lat": detour.get("lat"),
        "detour_lon": detour.get("lon"),
    }


def _build_forecast_columns(forecast: Mapping[str, Any]) -> dict[str, Any]:
    lower_s, upper_s = forecast["remaining_interval_s"]
    columns = {
        "estimate_lat": forecast["estimate"]["lat"],
        "estimate_lon": forecast["estimate"]["lon"],
        "remaining_low_s": lower_s,
        "remaining_high_s": upper_s,
        "next_segment": next((turn["segment"] for turn in forecast["next_turns"]), None),
        **{name: forecast[name] for name in _FORECAST_COLUMNS},
    }
    for prefix, destination in zip(_DESTINATION_PREFIXES, forecast["destinations"], strict=False):
        columns |= {f"{prefix}_{key}": destination[key] for key in _DESTINATION_KEYS}
    return columns
