"""Conversion of routes, matches and forecasts to the JSON values of `responses`."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.distribution import Route
from irl_core.models.route_choice.top_routes import RouteBatch
from irl_core.models.travel_time import Contexts
from irl_core.network.geometry import Paths, build_route_line, build_route_lines, sum_along_route
from irl_core.network.network import Network
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Floats
from routecast.serving import responses

_MIN_EXPECTED_USE = 0.001


def serialize_path(
    network: Network, segments: Array, start_m: float, end_m: float
) -> responses.Path:
    """Return the path from `start_m` into the first of `segments` to `end_m` into the last."""
    coordinates = build_route_line(network, segments, start_m, end_m)
    length_m = sum_along_route(network, network.segments.length, segments, start_m, end_m)
    return {
        "segments": network.format_segment_ids(segments),
        "geometry": {"type": "LineString", "coordinates": coordinates.tolist()},
        "length_m": round(length_m, 2),
    }


def serialize_segment_lines(network: Network, segments: Array) -> list[responses.LineString]:
    """Return the whole geometry of each of `segments`."""
    lengths_m = network.segments.length[segments]
    offsets, points = build_route_lines(
        network, np.arange(len(segments) + 1), segments, np.zeros_like(lengths_m), lengths_m
    )
    coordinates = points.tolist()
    return [
        {"type": "LineString", "coordinates": coordinates[start:end]}
        for start, end in pairwise(offsets.tolist())
    ]


def serialize_routes(
    model: FleetModel, routes: Sequence[Route], context: TripContext, delays_s: Floats | None = None
) -> list[responses.Route]:
    """Return `routes` with their durations, which include each segment's entry in `delays_s`."""
    # Samples repeat, so each distinct route is serialised once.
    keys = [(route.segments.tobytes(), route.log_probability) for route in routes]
    distinct_routes = dict(zip(keys, routes, strict=True))
    paths = Paths.from_extents([route[:3] for route in distinct_routes.values()])
    log_probabilities = [route.log_probability for route in distinct_routes.values()]
    serialized = _serialize_paths(model, paths, log_probabilities, context, delays_s)
    serialized_by_key = dict(zip(distinct_routes, serialized, strict=True))
    return [serialized_by_key[key] for key in keys]


def serialize_route_batch(
    model: FleetModel, batch: RouteBatch, context: Contexts, delays_s: Floats | None = None
) -> list[responses.Route]:
    """Like `serialize_routes`. `context` is that of all routes, or of each."""
    return _serialize_paths(model, batch.paths, batch.log_probability.tolist(), context, delays_s)


def _serialize_paths(
    model: FleetModel,
    paths: Paths,
    log_probabilities: list[float],
    context: Contexts,
    delays_s: Floats | None,
) -> list[responses.Route]:
    network = model.network
    measures = model.travel_times.measure_paths(network, context, paths, delays_s)
    point_offsets, points = paths.build_lines(network)
    coordinates = points.tolist()
    segment_ids = network.format_segment_ids(paths.segments)
    rows = zip(
        pairwise(paths.offsets.tolist()),
        pairwise(point_offsets.tolist()),
        measures.length_m.tolist(),
        measures.quantiles_s.T.tolist(),
        log_probabilities,
        strict=True,
    )
    return [
        {
            "segments": segment_ids[slice(*step_range)],
            "geometry": {"type": "LineString", "coordinates": coordinates[slice(*point_range)]},
            "length_m": round(length_m, 2),
            "duration_s": round(median_s, 1),
            "duration_interval_s": [round(lower_s, 1), round(upper_s, 1)],
            "probability": math.exp(log_probability),
            "log_probability": log_probability,
        }
        for step_range, point_range, length_m, (lower_s, median_s, upper_s), log_probability in rows
    ]


def serialize_flow(network: Network, expected_counts: Floats) -> responses.FlowCollection:
    """Return the segments with an expected use of at least 0.001, in descending order of use."""
    segments = np.flatnonzero(expected_counts >= _MIN_EXPECTED_USE)
    segments = segments[np.argsort(-expected_counts[segments], kind="stable")]
    rows = zip(
        serialize_segment_lines(network, segments),
        network.format_segment_ids(segments),
        expected_counts[segments].tolist(),
        strict=True,
    )
    features: list[responses.FlowFeature] = [
        {
            "type": "Feature",
            "geometry": geometry,
            "properties": {"segment": segment_id, "expected_use": expected_use},
        }
        for geometry, segment_id, expected_use in rows
    ]
    return {"type": "FeatureCollection", "features": features}
