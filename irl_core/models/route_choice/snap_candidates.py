"""The points that a waypoint may snap to: one on each direction of each nearby road."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.network.spatial_index import (
    NearbySegments,
    SpatialIndex,
    allocate_nearby,
    find_nearby,
)
from irl_core.utils.arrays import Array, Bools, Floats, Indices, Ints
from irl_core.utils.compiled import to_int64
from irl_core.utils.jit import compile_allocating, compile_internal, compile_kernel

MAX_SNAP_DISTANCE_M = 300.0
_SEARCH_RADII_M = (25.0, 80.0, MAX_SNAP_DISTANCE_M)  # a small search suffices if a road is close
_TIE_TOLERANCE_M = 5.0  # roads this much farther than the closest count too, at one nat a metre
_FALLBACK_TOLERANCE_M = 40.0  # the same, if the closest roads are not connected
_STUB_TOLERANCE_M = 150.0  # the same, for the closest roads of a main component
_PERPENDICULAR_PENALTY_M = 35.0  # the equivalent distance of a road at 90° to the heading
_NEARBY_COUNT = 64
_MAX_NEARBY_COUNT = 1024  # of the roads that are searched for one of a main component

_CANDIDATE_DTYPE = np.dtype(
    [
        ("segment", "i4"),
        ("is_selected", "?"),
        ("offset_m", "f8"),
        ("distance_m", "f8"),
        ("cost", "f8"),  # a distance in metres that includes the heading's penalty
    ],
    align=True,
)


class SnapMap(NamedTuple):
    """The arrays of a network that snapping reads."""

    spatial_index: SpatialIndex
    reverse_segment: Indices
    length_m: Floats
    # A mask of segments for each kind of main component. With no rows, there is no fallback radius.
    main_masks: Bools


class SnapQueries(NamedTuple):
    """Projected waypoints. Each is a whole `segment` or, where that is -1, a point."""

    x: Floats
    y: Floats
    heading: Floats  # NaN if unknown
    segment: Floats
    is_end: Bools  # whether a segment means its end and not its start


@compile_kernel
def snap_queries(roads: SnapMap, queries: SnapQueries) -> tuple[Ints, Indices, Floats, Floats]:
    """Return the fields of `SnappedLocations`, with a row for each of `queries`."""
    use_fallback_radius = len(roads.main_masks) > 0
    nearby = allocate_nearby(to_int64(_NEARBY_COUNT))
    extended = allocate_nearby(to_int64(_MAX_NEARBY_COUNT)) if use_fallback_radius else nearby
    buffer = np.empty(2 * len(extended.segment), _CANDIDATE_DTYPE)
    offsets = np.zeros(len(queries.x) + 1, np.int64)
    points = []
    for i in range(len(queries.x)):
        segment = np.int32(queries.segment[i])
        point = queries.x[i], queries.y[i], queries.heading[i]
        if segment >= 0:
            points.append((segment, roads.length_m[segment] if queries.is_end[i] else 0.0, 0.0))
        else:
            if use_fallback_radius:
                candidates = _select_with_fallback_radius(roads, point, nearby, extended, buffer)
            else:
                candidates = _select_closest(roads, point, nearby, buffer)
            min_cost = _find_min_cost(candidates)
            for candidate in candidates:
                if candidate.is_selected:
                    points.append(
                        (candidate.segment, candidate.offset_m, candidate.cost - min_cost)
                    )
        offsets[i + 1] = len(points)

    segments = np.empty(len(points), np.int32)
    offsets_m = np.empty(len(points))
    snap_costs = np.empty(len(points))
    for i in range(len(points)):
        segments[i], offsets_m[i], snap_costs[i] = points[i]
    return offsets, segments, offsets_m, snap_costs


@compile_allocating
def _select_closest(
    roads: SnapMap, point: tuple[float, float, float], nearby: NearbySegments, buffer: Array
) -> Array:
    """Return candidates, of which those within the tie tolerance of the best are selected."""
    x, y, heading = point
    for radius_m in _SEARCH_RADII_M:
        road_count = find_nearby(roads.spatial_index, x, y, radius_m, nearby)
        candidates = _score_candidates(roads, nearby, road_count, heading, buffer)
        max_cost = _find_min_cost(candidates) + _TIE_TOLERANCE_M
        if max_cost <= radius_m:
            break
    for candidate in candidates:
        candidate.is_selected = candidate.cost <= max_cost
    return candidates


@compile_allocating
def _select_with_fallback_radius(
    roads: SnapMap,
    point: tuple[float, float, float],
    nearby: NearbySegments,
    extended: NearbySegments,
    buffer: Array,
) -> Array:
    """Select the nearby roads, and the closest roads of each kind of main component."""
    x, y, heading = point
    for result in (nearby, extended):  # the second for points such as in a large cut-off car park
        road_count = find_nearby(roads.spatial_index, x, y, MAX_SNAP_DISTANCE_M, result)
        has_main_road = False
        for segment in result.segment[:road_count]:
            has_main_road |= roads.main_masks[-1, segment]
        if has_main_road:
            break
    candidates = _score_candidates(roads, result, road_count, heading, buffer)
    min_distance_m = math.inf
    for candidate in candidates:
        min_distance_m = min(min_distance_m, candidate.distance_m)
    for candidate in candidates:
        candidate.is_selected = candidate.distance_m - min_distance_m <= _FALLBACK_TOLERANCE_M
    for is_main in roads.main_masks:
        _select_main_roads(candidates, is_main, min_distance_m + _STUB_TOLERANCE_M)
    return candidates


@compile_internal
def _select_main_roads(candidates: Array, is_main: Bools, max_distance_m: float) -> None:
    """Select the best candidates on `is_main` segments, unless one is selected already."""
    min_cost = math.inf
    for candidate in candidates:
        if is_main[candidate.segment] and candidate.distance_m <= max_distance_m:
            if candidate.is_selected:
                return
            min_cost = min(min_cost, candidate.cost)
    for candidate in candidates:
        if is_main[candidate.segment] and candidate.distance_m <= max_distance_m:
            candidate.is_selected = candidate.cost <= min_cost + _TIE_TOLERANCE_M


@compile_allocating
def _score_candidates(
    roads: SnapMap, nearby: NearbySegments, road_count: int, heading: float, buffer: Array
) -> Array:
    """Fill a prefix of `buffer` with both directions of each road, and return it.

    Cost = hypot(distance, penalty × (deviation from `heading` / 90°)²), or distance for NaN.
    """
    point_count = 0
    for is_reverse in (False, True):
        for road in range(road_count):
            segment = nearby.segment[road]
            offset_m = nearby.offset_m[road]
            if is_reverse:
                segment = roads.reverse_segment[segment]
                if segment < 0:
                    continue
                offset_m = roads.length_m[segment] - offset_m
            cost = nearby.distance[road]
            if not math.isnan(heading):
                bearing = math.degrees(math.atan2(nearby.east[road], nearby.north[road]))
                if is_reverse:
                    bearing += 180
                deviation = (bearing - heading + 180) % 360 - 180
                cost = math.hypot(cost, _PERPENDICULAR_PENALTY_M * (deviation / 90) ** 2)
            candidate = buffer[point_count]
            candidate.segment = segment
            candidate.offset_m = min(max(offset_m, 0.0), roads.length_m[segment])
            candidate.distance_m = nearby.distance[road]
            candidate.cost = cost
            point_count += 1
    return buffer[:point_count]


@compile_internal
def _find_min_cost(candidates: Array) -> float:
    min_cost = math.inf
    for candidate in candidates:
        min_cost = min(min_cost, candidate.cost)
    return min_cost
