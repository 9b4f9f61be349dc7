"""Likely map errors: one-way streets and turn restrictions that several drivers do not obey."""

from typing import Literal, TypedDict

import numpy as np

from irl_core.matching.relaxed_paths import Position, RelaxedGraph, Violation
from irl_core.network.geometry import interpolate_points
from irl_core.network.network import Network, get_street_names
from irl_core.training.privacy import MIN_CONTRIBUTORS, PrivacyFilter
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Ints

_MAX_ERROR_COUNT = 20
_MIN_SEPARATION_M = 200.0  # closer locations are one error, such as the segments of a street
_MAX_GAP_M = 400.0  # across a longer gap, the shortest path is too uncertain to blame the map
_MAX_GAP_S = 300.0

# A kind of violation, and a one-way segment or the two segments of a turn.
_Location = tuple[Literal["wrong_way", "banned_turn"], tuple[int, ...]]
_Record = tuple[int, _Location]  # a trip's index, and where it violates the map


class MapError(TypedDict):
    """A one-way segment that trips drive against, or the two segments of a banned turn."""

    kind: Literal["wrong_way", "banned_turn"]
    street: str | None
    segments: list[str]
    lat: float
    lon: float
    trips: int  # each contributor's count is capped by the privacy filter


def find_map_errors(trips: TrainingTrips) -> list[MapError]:
    """Return up to 20 locations, the most driven first.

    A violation is inferred from the shortest path across a gap between two routes of a trip.
    """
    records = trips.partitions.map(_list_records, trips.indices, trips.network)
    return records.reduce(_rank_errors, trips.endpoint_privacy, trips.network).fetch()


def _list_records(trips: Demonstrations, indices: Ints, network: Network) -> set[_Record]:
    """`indices` has the index of each of `trips` in its set."""
    records: set[_Record] = set()
    for trip_index, violation in _find_violations(network, trips):
        segment_groups = [tuple(violation.segments)]
        if violation.kind == "wrong_way":
            segment_groups = [(segment,) for segment in violation.segments]
        for segments in segment_groups:
            records.add((indices.item(trip_index), (violation.kind, segments)))
    return records


def _rank_errors(
    partitions: list[set[_Record]], privacy: PrivacyFilter, network: Network
) -> list[MapError]:
    locations: dict[_Location, int] = {}
    records = [
        (trip_index, locations.setdefault(location, len(locations)))
        for partition in partitions
        for trip_index, location in partition
    ]
    if not records:
        return []

    trip_indices, location_indices = np.array(records).T
    weights = privacy.take(trip_indices).compute_weights(location_indices)
    trip_counts = np.bincount(location_indices, weights).round().astype(int).tolist()
    errors: list[MapError] = []
    points: list[complex] = []
    for location in sorted(locations, key=lambda key: (-trip_counts[locations[key]], key)):
        trip_count = trip_counts[locations[location]]
        if trip_count < MIN_CONTRIBUTORS or len(errors) == _MAX_ERROR_COUNT:
            break
        error = _describe_error(network, location, trip_count)
        point = complex(*network.projection.project_point(error["lat"], error["lon"]))
        if all(abs(point - other) >= _MIN_SEPARATION_M for other in points):
            errors.append(error)
            points.append(point)
    return errors


def _find_violations(network: Network, trips: Demonstrations) -> list[tuple[int, Violation]]:
    """Return the trip index and the violation of each gap that has one."""
    route_trip = trips.route_trip
    later_routes = np.flatnonzero(route_trip[1:] == route_trip[:-1]) + 1
    steps = trips.routes.offsets[later_routes]
    is_long = trips.entry_seconds[steps] - trips.entry_seconds[steps - 1] > _MAX_GAP_S
    steps = steps[~is_long]
    segments = trips.routes.segment
    gaps = list(zip(segments[steps - 1].tolist(), segments[steps].tolist(), strict=True))

    graph = RelaxedGraph(network)
    gap_violations = {}
    for before, after in set(gaps):
        if network.segments.reverse_segment[before] == after or before == after:
            continue  # a U-turn in mid-block, or a gap within one segment
        origin = Position(before, network.segments.length.item(before))
        path = graph.find_path(origin, Position(after, 0.0), _MAX_GAP_M)
        if path is not None and (violation := graph.find_violation(path)):
            gap_violations[before, after] = violation
    gap_trips = route_trip[later_routes[~is_long]].tolist()
    return [
        (trip_index, gap_violations[gap])
        for trip_index, gap in zip(gap_trips, gaps, strict=True)
        if gap in gap_violations
    ]


def _describe_error(network: Network, location: _Location, trip_count: int) -> MapError:
    """The point is the middle of a one-way segment, or the junction of a turn."""
    kind, segment_indices = location
    segments = np.array(segment_indices)
    fraction = 0.5 if kind == "wrong_way" else 1.0
    offsets_m = fraction * network.segments.length[segments[:1]]
    [[lon, lat]] = interpolate_points(network, segments[:1], offsets_m).tolist()
    return {
        "kind": kind,
        "street": get_street_names(network, segments)[0],
        "segments": network.format_segment_ids(segments),
        "lat": lat,
        "lon": lon,
        "trips": trip_count,
    }
