"""Polylines of routes, and points on segments."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from irl_core.network.network import Network, Shapes
from irl_core.utils.arrays import Array, Floats, Indices, Ints, compute_offsets, take_ragged
from irl_core.utils.jit import compile_internal, compile_kernel

_MIN_LENGTH_M = 1e-9  # avoids division by zero on zero-length segments
_UNITS_PER_DEGREE = 1e7  # the precision of OSM coordinates

# A route's segments, with its start in metres into the first and its end into the last.
type RouteExtent = tuple[Array, float, float]


class Paths(NamedTuple):
    """A ragged array of `RouteExtent`s. Path `i` has the steps `offsets[i]:offsets[i + 1]`."""

    offsets: Ints
    segments: Indices
    start_m: Floats
    end_m: Floats

    @classmethod
    def from_extents(cls, extents: Sequence[RouteExtent]) -> Paths:
        """Return the paths of `extents`, each of which has at least one segment."""
        offsets = np.array([0, *accumulate(len(extent[0]) for extent in extents)])
        segments = [np.empty(0, np.int32), *(extent[0] for extent in extents)]
        return cls(
            offsets,
            np.concatenate(segments, dtype=np.int32),
            np.array([extent[1] for extent in extents], float),
            np.array([extent[2] for extent in extents], float),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Paths]) -> Paths:
        """Return the paths of at least one batch, in order."""
        offsets, *columns = zip(*batches, strict=True)
        step_counts = np.concatenate(list(map(np.diff, offsets)))
        return cls(compute_offsets(step_counts), *map(np.concatenate, columns))

    def take(self, indices: Array) -> Paths:
        """Return the paths at `indices`, in that order."""
        offsets, steps = take_ragged(self.offsets, indices)
        return Paths(offsets, self.segments[steps], self.start_m[indices], self.end_m[indices])

    def get_extent(self, index: int) -> RouteExtent:
        """Return one path, with a view of its segments."""
        segments = self.segments[self.offsets.item(index) : self.offsets.item(index + 1)]
        return segments, self.start_m.item(index), self.end_m.item(index)

    def build_lines(self, network: Network) -> tuple[Ints, Floats]:
        """Return the polylines, as `build_route_lines` does."""
        return _build_route_lines(network.shapes, *self)

    def compute_fractions(self, network: Network) -> Floats:
        """Return the fraction of each step's segment that is driven, shape (step_count,)."""
        return _compute_fractions(network.segments.length, self)


def interpolate_points(network: Network, segments: Array, offset_m: Array) -> Floats:
    """Return lon, lat of the point `offset_m[i]` metres into `segments[i]`, in shape (n, 2)."""
    route_offsets = np.arange(len(segments) + 1)
    _, points = build_route_lines(network, route_offsets, segments, offset_m, offset_m)
    return points[::2]  # each zero-length route has the same point twice


def build_route_lines(
    network: Network, route_offsets: Ints, segments: Array, start_m: Array, end_m: Array
) -> tuple[Ints, Floats]:
    """Return the polylines of many routes, each trimmed as in `build_route_line`.

    Route `r` is `segments[route_offsets[r]:route_offsets[r + 1]]`.

    Returns:
        Offsets of each route's points, and the points as lon, lat in shape (point count, 2).
    """
    return _build_route_lines(
        network.shapes,
        route_offsets,
        segments.astype(np.int32),
        start_m.astype(float),
        end_m.astype(float),
    )


def build_route_line(network: Network, segments: Array, start_m: float, end_m: float) -> Floats:
    """Return lon, lat rows from `start_m` into the first segment to `end_m` into the last."""
    route_offsets = np.array([0, len(segments)])
    _, points = build_route_lines(
        network, route_offsets, segments, np.array([start_m]), np.array([end_m])
    )
    return points


def sum_along_route(
    network: Network, values: Floats, segments: Array, start_m: float, end_m: float
) -> float:
    """Return the sum of per-segment `values` over a route, prorating its first and last segment."""
    fractions = Paths.from_extents([(segments, start_m, end_m)]).compute_fractions(network)
    return max(float(fractions @ values[segments]), 0.0)


@compile_kernel
def _compute_fractions(length_m: Floats, paths: Paths) -> Floats:
    fractions = np.ones(len(paths.segments))
    for path in range(len(paths.start_m)):
        first = paths.offsets[path]
        last = paths.offsets[path + 1] - 1
        fractions[last] = paths.end_m[path] / max(length_m[paths.segments[last]], _MIN_LENGTH_M)
        fractions[first] -= paths.start_m[path] / max(
            length_m[paths.segments[first]], _MIN_LENGTH_M
        )
    return fractions


@compile_kernel
def _build_route_lines(
    shapes: Shapes, route_offsets: Ints, segments: Indices, start_m: Floats, end_m: Floats
) -> tuple[Ints, Floats]:
    """Concatenate each route's interpolated start, its shape points and its interpolated end."""
    capacity = 0
    for segment in segments:
        capacity += shapes.offsets[segment + 1] - shapes.offsets[segment]
    points = np.empty((capacity, 2))
    point_offsets = np.zeros(len(route_offsets), np.int64)
    point_count = 0
    for route in range(len(route_offsets) - 1):
        first_step = route_offsets[route]
        last_step = route_offsets[route + 1] - 1
        _interpolate_point(shapes, segments[first_step], start_m[route], points[point_count])
        point_count += 1
        for step in range(first_step, last_step + 1):
            end_point = shapes.offsets[segments[step] + 1]
            if step == last_step:
                end_point -= 1
            for point in range(shapes.offsets[segments[step]] + 1, end_point):
                is_after_start = step > first_step or shapes.offset_m[point] > start_m[route]
                is_before_end = step < last_step or shapes.offset_m[point] < end_m[route]
                if is_after_start and is_before_end:
                    points[point_count, 0] = shapes.lon[point]
                    points[point_count, 1] = shapes.lat[point]
                    point_count += 1
        _interpolate_point(shapes, segments[last_step], end_m[route], points[point_count])
        point_count += 1
        point_offsets[route + 1] = point_count
    return point_offsets, points[:point_count]


@compile_internal
def _interpolate_point(shapes: Shapes, segment: int, offset_m: float, lon_lat: Floats) -> None:
    """Write the point `offset_m` into `segment` to `lon_lat`, by linear interpolation."""
    point = shapes.offsets[segment]
    while point + 2 < shapes.offsets[segment + 1] and shapes.offset_m[point + 1] < offset_m:
        point += 1
    edge_length = max(shapes.offset_m[point + 1] - shapes.offset_m[point], _MIN_LENGTH_M)
    fraction = min(max((offset_m - shapes.offset_m[point]) / edge_length, 0.0), 1.0)
    # Longitudes wrap at the antimeridian.
    lon_difference = (shapes.lon[point + 1] - shapes.lon[point] + 180) % 360 - 180
    lon = (shapes.lon[point] + fraction * lon_difference + 180) % 360 - 180
    lat = shapes.lat[point] + fraction * (shapes.lat[point + 1] - shapes.lat[point])
    lon_lat[0] = np.rint(lon * _UNITS_PER_DEGREE) / _UNITS_PER_DEGREE
    lon_lat[1] = np.rint(lat * _UNITS_PER_DEGREE) / _UNITS_PER_DEGREE
