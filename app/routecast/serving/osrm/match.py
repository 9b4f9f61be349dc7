"""OSRM's `match` service, with the matcher of /v1/match."""

import numpy as np

from irl_core.errors import NoMatchError
from irl_core.matching.results import Matches, Status
from irl_core.network.geometry import sum_along_route
from irl_core.utils.arrays import Array, Floats, Ints
from irl_core.utils.cancellation import check_cancellation
from routecast.serving import requests
from routecast.serving.closures import compute_delays
from routecast.serving.osrm import waypoints
from routecast.serving.osrm.requests import Coordinate, Options
from routecast.serving.osrm.route_line import RouteLine
from routecast.serving.osrm.route_serializer import JsonObject
from routecast.serving.osrm.timed_routes import serialize_timed_route
from routecast.serving.predictor import Predictor
from routecast.serving.queries.match import MatchRequest
from routecast.serving.resolver import Conditions


def handle_match(
    predictor: Predictor, coordinates: list[Coordinate], options: Options
) -> JsonObject:
    """Return `matchings` and `tracepoints`. Raises NoMatchError if there is no matching."""
    request = _build_match_request(coordinates, options)
    matches = predictor.match_fixes(predictor.parse_trace(request.trace))
    conditions = predictor.resolve_conditions(request.context, ())
    network = predictor.model.network

    matchings: list[JsonObject] = []
    tracepoints: list[JsonObject | None] = [None] * len(coordinates)
    state_offsets = matches.state_offsets
    for piece_index, piece in enumerate(matches.pieces):
        check_cancellation()
        first_step, end_step = state_offsets[piece_index : piece_index + 2]
        line = RouteLine(network, network.turns.state_segment[matches.states[first_step:end_step]])
        fix_indices, offsets_m = _locate_fixes(line, matches, piece, first_step, coordinates)
        is_leg_end = np.isin(fix_indices, options.waypoints or fix_indices)
        if is_leg_end.sum() < 2:
            continue
        fixes = [coordinates[index] for index in fix_indices]
        rows = zip(
            fix_indices.tolist(),
            waypoints.serialize_line_waypoints(line, offsets_m, fixes, options),
            np.where(is_leg_end, np.cumsum(is_leg_end) - 1, -1).tolist(),
            strict=True,
        )
        for fix_index, waypoint, waypoint_index in rows:
            tracepoints[fix_index] = waypoint | {
                "matchings_index": len(matchings),
                "waypoint_index": None if waypoint_index < 0 else waypoint_index,
                "alternatives_count": 0,
            }
        leg_offsets_m = offsets_m[is_leg_end]
        duration_s = _predict_duration(predictor, conditions, line, *leg_offsets_m[[0, -1]])
        matching = serialize_timed_route(
            predictor, conditions, line, leg_offsets_m, duration_s, options
        )
        matchings.append(matching | {"confidence": round(float(piece["confidence"]), 3)})

    if not matchings:
        raise NoMatchError("no two consecutive coordinates match a route")
    if options.waypoints and len(matchings[0]["legs"]) != len(options.waypoints) - 1:
        raise NoMatchError("no single matching passes all of `waypoints`")
    return {"matchings": matchings, "tracepoints": tracepoints}


def _build_match_request(coordinates: list[Coordinate], options: Options) -> MatchRequest:
    """With `gaps=ignore` the matcher gets no times, so that it splits the trace at no time gap."""
    points: list[JsonObject] = [
        {
            "lon": coordinate.lon,
            "lat": coordinate.lat,
            "accuracy": coordinate.radius_m,
            "heading": _get_heading(coordinate),
        }
        for coordinate in coordinates
    ]
    if options.gaps == "split":
        for point, timestamp in zip(points, options.timestamps, strict=False):
            point["time"] = timestamp
    departure = options.timestamps[0] if options.timestamps else None
    body = {"trace": {"points": points}, "context": {"departure": departure}}
    return requests.validate_request(MatchRequest, body)


def _get_heading(coordinate: Coordinate) -> float | None:
    """Return the value of the bearing, unless its range admits every direction."""
    bearing = coordinate.bearing
    return bearing.value if bearing is not None and bearing.tolerance < 180 else None


def _locate_fixes(
    line: RouteLine, matches: Matches, piece: Array, first_step: int, coordinates: list[Coordinate]
) -> tuple[Ints, Floats]:
    """Return the indices of a piece's fixes that fit their bearings, and their offsets."""
    indices = np.arange(int(piece["first_fix"]), int(piece["last_fix"]) + 1)
    indices = indices[matches.fixes["status"][indices] == Status.MATCHED]
    fixes = matches.fixes[indices]
    offsets_m = line.segment_offsets_m[fixes["step"] - first_step] + fixes["offset_m"]
    offsets_m = np.maximum.accumulate(offsets_m)  # GPS noise moves a stationary vehicle backwards
    is_admitted = np.ones(len(indices), bool)
    for row, (index, offset_m) in enumerate(zip(indices.tolist(), offsets_m, strict=True)):
        if (bearing := coordinates[index].bearing) is not None:
            edges = line.find_edges(
                offset_m - waypoints.TIE_TOLERANCE_M, offset_m + waypoints.TIE_TOLERANCE_M
            )
            is_admitted[row] = waypoints.is_within_bearing(line.edge_bearings[edges], bearing).any()
    return indices[is_admitted], offsets_m[is_admitted]


def _predict_duration(
    predictor: Predictor, conditions: Conditions, line: RouteLine, start_m: float, end_m: float
) -> float:
    """Return the `duration_s` that /v1/routes would give the part of `line` between two offsets."""
    positions = line.get_positions(line.find_edges(start_m, end_m))
    first_start_m, last_start_m = line.segment_offsets_m[positions[[0, -1]]]
    network = predictor.model.network
    extent = line.segments[positions], max(start_m - first_start_m, 0.0), end_m - last_start_m
    _, median_s, _ = predictor.model.travel_times.predict_route_duration(
        network, conditions.context, *extent
    )
    delays_s = compute_delays(predictor.model, conditions.route_model)
    return float(
        median_s if delays_s is None else median_s + sum_along_route(network, delays_s, *extent)
    )
