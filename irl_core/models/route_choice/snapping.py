"""Snapping of a query's waypoints to points on the roads."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from irl_core.errors import NoSegmentError
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.snap_candidates import (
    MAX_SNAP_DISTANCE_M,
    SnapMap,
    SnapQueries,
    snap_queries,
)
from irl_core.network.components import find_main_component_segments
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Bools, Floats, Indices, Ints, compute_offsets, take_ragged
from irl_core.utils.cancellation import declare_long_step
from irl_core.utils.object_cache import cache_by_identity

OFF_MAP_MESSAGE = f"the point is more than {MAX_SNAP_DISTANCE_M:.0f} m from any road of the map"
# A main component has this fraction of the largest one's length: any town of a map, or the largest.
_MAIN_COMPONENT_FRACTIONS = (0.01, 1.0)
_NO_MASKS = np.zeros((0, 0), bool)
_MAX_SHORT_BATCH = 100  # snapping more waypoints may take milliseconds


class SnappedLocation(NamedTuple):
    """The points that a waypoint may mean, on distinct segments."""

    segment: Indices
    offset_m: Floats
    snap_cost: Floats  # of choosing the point, in nats

    @classmethod
    def on_segment(cls, segment: int, offset_m: float) -> SnappedLocation:
        """Return the location that is exactly `offset_m` into `segment`."""
        return cls(np.array([segment], np.int32), np.array([offset_m], float), np.zeros(1))

    def select_points(self, points: Array | list[int]) -> SnappedLocation:
        """Return the location with only `points`, a mask or indices."""
        return SnappedLocation(self.segment[points], self.offset_m[points], self.snap_cost[points])


class SnappedLocations(NamedTuple):
    """A ragged array of `SnappedLocation`s. Location `i` has the points `offsets[i]:offsets[i+1]`.

    A waypoint that is off the map has no points. `offsets[0]` need not be 0.
    """

    offsets: Ints
    segment: Indices
    offset_m: Floats
    snap_cost: Floats

    @classmethod
    def from_locations(cls, locations: Sequence[SnappedLocation]) -> SnappedLocations:
        """Return the concatenation of `locations`."""
        if len(locations) == 1:
            return cls(np.array([0, len(locations[0].segment)]), *locations[0])
        offsets = compute_offsets([len(location.segment) for location in locations])
        return cls(offsets, *map(np.concatenate, zip(NO_LOCATION, *locations, strict=True)))

    @classmethod
    def on_states(cls, states: Array, offsets_m: Array) -> SnappedLocations:
        """Return one point for each of `states`. Those of origins may be via-way states."""
        offsets = np.arange(len(states) + 1)
        return cls(offsets, states.astype(np.int32), offsets_m.astype(float), np.zeros(len(states)))

    @property
    def location_count(self) -> int:
        return len(self.offsets) - 1

    def get_location(self, index: int) -> SnappedLocation:
        """Return one location, as views."""
        points = slice(self.offsets[index], self.offsets[index + 1])
        return SnappedLocation(self.segment[points], self.offset_m[points], self.snap_cost[points])

    def get_range(self, start: int, stop: int) -> SnappedLocations:
        """Return the locations `start:stop`, as views."""
        offsets = self.offsets[start : stop + 1]
        return SnappedLocations(offsets, self.segment, self.offset_m, self.snap_cost)

    def append(self, other: SnappedLocations) -> SnappedLocations:
        """Return these locations and then those of `other`. Neither may be a `get_range`."""
        return SnappedLocations(
            np.append(self.offsets, other.offsets[1:] + self.offsets[-1]),
            np.append(self.segment, other.segment),
            np.append(self.offset_m, other.offset_m),
            np.append(self.snap_cost, other.snap_cost),
        )

    def take(self, indices: Array) -> SnappedLocations:
        """Return the locations at `indices`, in that order."""
        offsets, points = take_ragged(self.offsets, indices)
        return SnappedLocations(
            offsets, self.segment[points], self.offset_m[points], self.snap_cost[points]
        )


NO_LOCATION = SnappedLocation(np.empty(0, np.int32), np.empty(0), np.empty(0))


class Point(NamedTuple):
    """A position in degrees, with an optional heading in degrees clockwise from north."""

    lat: float
    lon: float
    heading: float | None = None


Waypoint = Point | int  # a point, or the index of a whole segment


def build_waypoint_table(waypoints: Sequence[Waypoint]) -> Floats:
    """Return rows of lat, lon, heading and segment, shape (4, waypoints).

    A point has the segment -1. Any other value that does not apply is NaN.
    """
    columns = [
        (*waypoint, -1) if isinstance(waypoint, Point) else (math.nan, math.nan, None, waypoint)
        for waypoint in waypoints
    ]
    return np.array(columns, float).reshape(-1, 4).T.copy()


def snap_locations(
    network: Network,
    waypoints: Sequence[Waypoint] | Floats,
    *,
    is_end: bool | Bools,
    use_fallback_radius: bool = False,
) -> SnappedLocations:
    """Return the points on the closest roads: none for a point over 300 m from every road.

    Args:
        network: The map.
        waypoints: Points and segments, or their `build_waypoint_table`.
        is_end: Whether a segment means its end and not its start, for all waypoints or for each.
        use_fallback_radius: Whether to include roads up to 40 m farther than the closest and,
            up to 150 m farther, the closest roads of the map's main components.
    """
    table = waypoints if isinstance(waypoints, np.ndarray) else build_waypoint_table(waypoints)
    lat, lon, heading, segment = np.ascontiguousarray(table)
    if len(lat) > _MAX_SHORT_BATCH:
        declare_long_step()
    roads = SnapMap(
        network.spatial_index,
        network.segments.reverse_segment,
        network.segments.length,
        _get_main_component_masks(network) if use_fallback_radius else _NO_MASKS,
    )
    x, y = network.projection.project(lat, lon)
    ends = is_end if isinstance(is_end, np.ndarray) else np.full(len(lat), is_end)
    return SnappedLocations(*snap_queries(roads, SnapQueries(x, y, heading, segment, ends)))


def snap_waypoint(
    network: Network, waypoint: Waypoint, *, is_end: bool, use_fallback_radius: bool = False
) -> SnappedLocation:
    """Return `snap_locations` of one waypoint. Raises NoSegmentError if it is off the map."""
    locations = snap_locations(
        network, [waypoint], is_end=is_end, use_fallback_radius=use_fallback_radius
    )
    if not len(locations.segment):
        raise NoSegmentError(OFF_MAP_MESSAGE)
    return SnappedLocation(*locations[1:])


def snap_waypoints(
    network: Network, waypoints: Sequence[Waypoint], *, use_fallback_radius: bool
) -> list[SnappedLocation]:
    """Snap an origin, any stops and a destination. A NoSegmentError names the one at fault."""
    is_end = np.arange(len(waypoints)) > 0
    snapped = snap_locations(
        network, waypoints, is_end=is_end, use_fallback_radius=use_fallback_radius
    )
    locations = list(map(snapped.get_location, range(len(waypoints))))
    for index, location in enumerate(locations):
        if not len(location.segment):
            name = format_waypoint_name(index, len(waypoints))
            raise NoSegmentError(f"{name}: {OFF_MAP_MESSAGE}")
    return locations


def format_waypoint_name(index: int, waypoint_count: int) -> str:
    """Return "origin", "via.0", "via.1" and so on, or "destination" for the last `index`."""
    if index == 0:
        return "origin"
    return "destination" if index == waypoint_count - 1 else f"via.{index - 1}"


def select_fallback_pairs(
    model: RouteModel, unconnected: Ints, find_unconnected: Callable[[RouteModel, Ints], Ints]
) -> Ints:
    """Return the pairs to snap again with the fallback radius.

    A pair that only a closure disconnects stays unconnected: a closure never moves a waypoint.

    Args:
        model: The model, possibly with closures.
        unconnected: The indices of the pairs whose closest roads have no route in `model`.
        find_unconnected: Returns those of some pair indices that have no route in a model.
    """
    if len(unconnected) and model.without_closures:
        return find_unconnected(model.without_closures, unconnected)
    return unconnected


@cache_by_identity
def _get_main_component_masks(network: Network) -> Bools:
    """Return a mask of segments for each of `_MAIN_COMPONENT_FRACTIONS`, as rows."""
    declare_long_step()
    masks = np.zeros((len(_MAIN_COMPONENT_FRACTIONS), network.segment_count), bool)
    for mask, min_fraction in zip(masks, _MAIN_COMPONENT_FRACTIONS, strict=True):
        mask[find_main_component_segments(network, min_fraction)] = True
    return masks
