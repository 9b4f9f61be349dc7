"""OSRM's `route` service, as a translation of /v1/routes."""

from collections.abc import Sequence

import numpy as np

from irl_core.errors import NoRouteError, TooBigError
from irl_core.utils.arrays import Floats
from routecast.serving import requests, responses
from routecast.serving.osrm import waypoints
from routecast.serving.osrm.requests import Coordinate, Options
from routecast.serving.osrm.route_line import RouteLine
from routecast.serving.osrm.route_serializer import JsonObject
from routecast.serving.osrm.timed_routes import serialize_timed_route
from routecast.serving.predictor import Predictor
from routecast.serving.queries.routes import RoutesRequest

_MAX_ALTERNATIVES = 3  # the default of osrm-routed
_MAX_OVERLAP = 0.8  # of an alternative with any other route
_TIE_TOLERANCE_DEGREES = 35.0  # the deviation from a heading that costs `TIE_TOLERANCE_M`


def handle_route(
    predictor: Predictor, coordinates: list[Coordinate], options: Options
) -> JsonObject:
    """Return `routes` and `waypoints`. Raises NoSegmentError, NoRouteError or TooBigError."""
    if options.alternatives > _MAX_ALTERNATIVES:
        raise TooBigError(f"alternatives may be at most {_MAX_ALTERNATIVES}")
    network = predictor.model.network
    candidates = waypoints.snap_coordinates(network, coordinates)
    query_waypoints = list(
        map(waypoints.build_query_waypoint, coordinates, candidates, strict=True)
    )
    origin, *via, destination = query_waypoints
    body: JsonObject = {"origin": origin, "via": via, "destination": destination}
    body["context"] = {"departure": options.departure}
    if options.alternatives and not via:  # OSRM has no alternatives with stops either
        body |= {"k": options.alternatives + 1, "max_overlap": _MAX_OVERLAP}
    request = requests.validate_request(RoutesRequest, body)
    conditions = predictor.resolve_conditions(request.context, ())

    leg_ends = options.waypoints or list(range(len(coordinates)))
    response: JsonObject = {"routes": []}
    for route in predictor.routes(request)["routes"]:
        line = RouteLine(network, network.find_segments(route["segments"]))
        offsets_m = _locate_waypoints(line, route, coordinates[1:-1], via)
        route_waypoints = waypoints.serialize_line_waypoints(line, offsets_m, coordinates, options)
        rows = zip(offsets_m, coordinates, route_waypoints, strict=True)
        if all(_is_admitted(line, *row) for row in rows):
            response.setdefault("waypoints", [route_waypoints[index] for index in leg_ends])
            response["routes"].append(
                serialize_timed_route(
                    predictor, conditions, line, offsets_m[leg_ends], route["duration_s"], options
                )
            )
    if not response["routes"]:
        raise NoRouteError("no legal route joins the roads that `bearings` and `radiuses` admit")
    return response


def _locate_waypoints(
    line: RouteLine,
    route: responses.Route,
    stops: Sequence[Coordinate],
    query_stops: Sequence[JsonObject],
) -> Floats:
    """Return the offsets on `line` of the route's start, of each stop and of its end.

    A route may pass a stop more than once. Dynamic programming finds the non-decreasing offsets
    with the least total distance from the stops.
    """
    offsets_m, distances_m = line.project_point(*route["geometry"]["coordinates"][0])
    start_m = offsets_m[np.argmin(distances_m[line.edge_position == 0])]
    end_m = min(start_m + route["length_m"], line.offsets_m[-1])

    paths_m = np.array([[start_m]])  # a row of offsets for each edge that the last stop may be on
    path_costs = np.zeros(1)
    for stop, query_stop in zip(stops, query_stops, strict=True):
        offsets_m, distances_m = line.project_point(query_stop["lon"], query_stop["lat"])
        clipped_offsets_m = np.clip(offsets_m, start_m, end_m)
        costs = distances_m + np.abs(clipped_offsets_m - offsets_m)
        is_admitted = waypoints.is_within_bearing(line.edge_bearings, stop.bearing)
        costs[~is_admitted] += waypoints.TIE_TOLERANCE_M
        # The earliest best path among those that end at or before each offset
        min_costs = np.minimum.accumulate(path_costs.round(1))
        last_paths = paths_m[:, -1].searchsorted(clipped_offsets_m, "right") - 1
        best_paths = (-min_costs).searchsorted(-min_costs[np.maximum(last_paths, 0)])
        costs += np.maximum(paths_m[best_paths, -1] - clipped_offsets_m, 0)
        stop_offsets_m = np.maximum(clipped_offsets_m, paths_m[best_paths, -1])
        paths_m = np.column_stack([paths_m[best_paths], stop_offsets_m])
        path_costs = path_costs[best_paths] + costs
    return np.append(paths_m[np.argmin(path_costs.round(1))], end_m)


def _is_admitted(
    line: RouteLine, offset_m: float, coordinate: Coordinate, waypoint: JsonObject
) -> bool:
    """Return False where routecast has moved a waypoint to another road to find a route."""
    radius_m = coordinate.radius_m
    if radius_m is not None and waypoint["distance"] > radius_m + waypoints.TIE_TOLERANCE_M:
        return False
    edges = line.find_edges(
        offset_m - waypoints.TIE_TOLERANCE_M, offset_m + waypoints.TIE_TOLERANCE_M
    )
    directions = line.edge_bearings[edges]
    return bool(
        waypoints.is_within_bearing(directions, coordinate.bearing, _TIE_TOLERANCE_DEGREES).any()
    )
