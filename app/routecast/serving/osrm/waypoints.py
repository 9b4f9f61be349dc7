"""Snapping under OSRM's `bearings` and `radiuses`, and its Waypoint objects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pyproj import Geod

from irl_core.errors import NoSegmentError
from irl_core.models.route_choice.snap_candidates import MAX_SNAP_DISTANCE_M
from irl_core.network.bearings import wrap_degrees
from irl_core.network.geometry import interpolate_points
from irl_core.network.network import Network, get_street_names
from irl_core.network.spatial_index import query_nearby
from irl_core.utils.arrays import Array, Bools, Floats
from irl_core.utils.cancellation import check_cancellation
from routecast.serving.osrm.requests import Bearing, Coordinate, Options
from routecast.serving.osrm.route_line import RouteLine, round_points

WGS84 = Geod(ellps="WGS84")
TIE_TOLERANCE_M = 5.0  # at a junction, routecast's snapping may choose a road this much farther
_MAX_CANDIDATES = 256
_ROUNDING_TOLERANCE_DEGREES = 0.5  # OSRM compares whole degrees
_ROUNDING_TOLERANCE_M = 0.1  # of a coordinate with six decimals


class Candidate(NamedTuple):
    """The point of a road that is closest to a coordinate."""

    location: list[float]  # lon, lat
    name: str
    nodes: list[int]  # the OSM ids of the nodes before and after it
    heading: float | None  # the only direction of the road that the bearing admits, if it has one


def is_within_bearing(directions: Array, bearing: Bearing | None, margin: float = 0) -> Bools:
    """Return whether `bearing`, widened by `margin` degrees, admits each of `directions`."""
    if bearing is None:
        return np.ones(len(directions), bool)
    max_deviation = bearing.tolerance + margin + _ROUNDING_TOLERANCE_DEGREES
    return np.asarray(np.abs(wrap_degrees(directions - bearing.value)) <= max_deviation)


def find_candidates(
    network: Network, coordinate: Coordinate, index: int, max_count: int = 1
) -> list[Candidate]:
    """Return the closest roads that the coordinate's bearing and radius admit, closest first.

    Raises NoSegmentError, which names the coordinate by its `index`, if there is none.
    """
    check_cancellation()
    radius_m = MAX_SNAP_DISTANCE_M
    if coordinate.radius_m is not None:
        radius_m = min(coordinate.radius_m, radius_m)
    x, y = network.projection.project_point(coordinate.lat, coordinate.lon)
    search_radius_m = radius_m + _ROUNDING_TOLERANCE_M
    nearby = query_nearby(network.spatial_index, x, y, search_radius_m, _MAX_CANDIDATES)
    directions = np.degrees(np.arctan2(nearby.east, nearby.north))
    admits_forward = is_within_bearing(directions, coordinate.bearing)
    admits_backward = is_within_bearing(directions + 180, coordinate.bearing)
    admits_backward &= network.segments.reverse_segment[nearby.segment] >= 0
    rows = np.flatnonzero(admits_forward | admits_backward)
    if not len(rows):
        condition = "" if coordinate.bearing is None else " that fits its bearing"
        raise NoSegmentError(f"coordinate {index} has no road{condition} within {radius_m:g} m")
    rows = rows[np.argsort(nearby.distance[rows], kind="stable")[:max_count]]

    segments = nearby.segment[rows]
    locations = round_points(interpolate_points(network, segments, nearby.offset_m[rows])).tolist()
    names = get_street_names(network, segments)
    candidates = []
    for row, location, name in zip(rows.tolist(), locations, names, strict=True):
        nodes = _find_adjacent_nodes(network, nearby.segment[row], nearby.offset_m[row])
        heading = None
        if not admits_forward[row]:
            nodes.reverse()
            heading = float(directions[row] + 180)
        elif coordinate.bearing is not None and not admits_backward[row]:
            heading = float(directions[row])
        candidates.append(Candidate(location, name or "", nodes, heading))
    return candidates


def snap_coordinates(network: Network, coordinates: Sequence[Coordinate]) -> list[Candidate]:
    """Return each coordinate's closest candidate. Raises NoSegmentError if one has none."""
    return [
        find_candidates(network, coordinate, index)[0]
        for index, coordinate in enumerate(coordinates)
    ]


def build_query_waypoint(coordinate: Coordinate, candidate: Candidate) -> dict[str, float | None]:
    """Return the waypoint of a routecast request.

    routecast treats a heading as a preference, and OSRM a bearing as a filter. So a coordinate with
    a bearing is replaced by its candidate, with the road's own direction.
    """
    if coordinate.bearing is None:
        return {"lon": coordinate.lon, "lat": coordinate.lat}
    lon, lat = candidate.location
    return {"lon": lon, "lat": lat, "heading": candidate.heading}


def serialize_waypoint(
    coordinate: Coordinate, location: list[float], name: str, options: Options
) -> dict[str, Any]:
    """Return the Waypoint object of a `coordinate` that was snapped to `location`."""
    _, _, distance_m = WGS84.inv(coordinate.lon, coordinate.lat, location[0], location[1])
    waypoint = {"location": location, "name": name, "distance": round(distance_m, 2)}
    if options.generate_hints:
        waypoint["hint"] = ""  # which a request may send back: it means "no hint"
    return waypoint


def serialize_line_waypoints(
    line: RouteLine, offsets_m: Floats, coordinates: Sequence[Coordinate], options: Options
) -> list[dict[str, Any]]:
    """Return the Waypoint object of each coordinate, which lies at its offset on `line`."""
    locations = line.interpolate_points(offsets_m).tolist()
    edges = [line.find_edges(offset_m, offset_m).start for offset_m in offsets_m]
    edges[0] = line.find_edges(offsets_m[0], offsets_m[-1]).start  # the road after a junction
    names = map(line.get_street_name, line.edge_position[edges])
    return [
        serialize_waypoint(coordinate, location, name, options)
        for coordinate, location, name in zip(coordinates, locations, names, strict=True)
    ]


def _find_adjacent_nodes(network: Network, segment: int, offset_m: float) -> list[int]:
    shapes = network.shapes
    start, stop = shapes.offsets[segment : segment + 2]
    point = start + shapes.offset_m[start + 1 : stop - 1].searchsorted(offset_m)
    return list(shapes.node[point : point + 2].tolist())
