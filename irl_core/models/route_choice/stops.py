"""The steps at which a driven route visits its planned stops."""

from collections.abc import Sequence

import numpy as np

from irl_core.errors import InputError
from irl_core.models.route_choice.snapping import Point, Waypoint
from irl_core.network.geometry import build_route_lines
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Floats

_MAX_STOP_DISTANCE_M = 150.0  # a route that comes this close to a planned stop has visited it
_PASS_TOLERANCE_M = 15.0  # the first pass that is within this of the closest one is the visit


def find_stop_steps(
    network: Network, segments: Array, via: Sequence[Waypoint], *, is_complete: bool
) -> list[int]:
    """Return the step of each of the leading stops of `via` that `segments` visit in order.

    Raises InputError if a trip that `is_complete` misses a stop.
    """
    stop_steps: list[int] = []
    search_start = 0
    for stop_index, waypoint in enumerate(via):
        step = _find_visit_step(network, segments[search_start:], waypoint)
        if step is None:
            if is_complete:
                raise InputError(
                    f"via.{stop_index}: the route doesn't pass this stop, after those before it; "
                    "for a trip under way, give its destination"
                )
            break
        search_start += step
        stop_steps.append(search_start)
    return stop_steps


def _find_visit_step(network: Network, segments: Array, stop: Waypoint) -> int | None:
    """Return the first step on the stop's segment, or the closest of the first pass by it."""
    if not isinstance(stop, Point):
        return int(np.argmax(segments == stop)) if stop in segments else None
    distances_m = _compute_segment_distances(network, segments, stop)
    if not distances_m.min() <= _MAX_STOP_DISTANCE_M:
        return None
    step = int(np.argmax(distances_m <= distances_m.min() + _PASS_TOLERANCE_M))
    while step + 1 < len(distances_m) and distances_m[step + 1] < distances_m[step] - 0.01:
        step += 1
    return step


def _compute_segment_distances(network: Network, segments: Array, point: Point) -> Floats:
    """Return the distance from `point` to each of `segments`, in metres."""
    lengths_m = network.segments.length[segments]
    vertex_offsets, lon_lat = build_route_lines(
        network, np.arange(len(segments) + 1), segments, np.zeros(len(segments)), lengths_m
    )
    x, y = network.projection.project(lon_lat[:, 1], lon_lat[:, 0])
    center = complex(*network.projection.project_point(point.lat, point.lon))
    with np.errstate(invalid="ignore"):  # a point that cannot be projected gives NaN
        vertices = x + 1j * y - center
        edges = np.diff(vertices, append=0)
        edges[vertex_offsets[1:] - 1] = 0  # a line's last vertex starts no edge
        fractions = -(vertices * edges.conj()).real / np.maximum(np.abs(edges) ** 2, 1e-18)
        distances_m = np.abs(vertices + fractions.clip(0, 1) * edges)
    return np.asarray(np.minimum.reduceat(distances_m, vertex_offsets[:-1]))
