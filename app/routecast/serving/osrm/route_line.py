"""A route as one polyline, on which legs, steps and waypoints are offsets in metres."""

from typing import NamedTuple

import numpy as np

from irl_core.network.bearings import compute_bearings, wrap_degrees
from irl_core.network.network import Network, get_street_names
from irl_core.utils.arrays import Array, Floats, Ints, compute_row_indices, take_ragged

_COORDINATE_DECIMALS = 6  # OSRM's precision
_NODE_TOLERANCE_M = 0.1  # a section that overlaps an edge by less does not include it
_MIN_SQUARED_LENGTH = 1e-12


def round_points(points: Array) -> Floats:
    """Return (lon, lat) rows as a response has them."""
    return np.column_stack([wrap_degrees(points[:, 0]), points[:, 1]]).round(_COORDINATE_DECIMALS)


class Section(NamedTuple):
    """A part of a line, with one more point than it has edges."""

    edges: slice
    offsets_m: Floats  # of its points, from the start of the line
    points: Floats  # (lon, lat) rows


class RouteLine:
    """The shapes of consecutive segments, untrimmed. Edge `i` joins the points `i` and `i + 1`.

    Attributes:
        segments: The route's segments. An index into them is a position.
        segment_offsets_m: Where each segment starts, and then where the last ends.
        offsets_m: The offset of each point.
        nodes: The OSM node id of each point.
        edge_position: The position of each edge's segment.
        edge_bearings: Each edge's direction, in degrees clockwise from north.
    """

    def __init__(self, network: Network, segments: Array) -> None:
        self.network = network
        self.segments = segments
        self.segment_offsets_m = np.append(0, np.cumsum(network.segments.length[segments]))

        shapes = network.shapes
        point_offsets, shape_indices = take_ragged(shapes.offsets, segments)
        is_distinct = np.ones(len(shape_indices), bool)
        is_distinct[point_offsets[1:-1]] = (
            False  # a segment starts on the previous one's last point
        )
        shape_indices = shape_indices[is_distinct]
        point_position = compute_row_indices(point_offsets)[is_distinct]
        self.offsets_m = self.segment_offsets_m[point_position] + shapes.offset_m[shape_indices]
        self.nodes = shapes.node[shape_indices]
        self.edge_position = point_position[1:]
        self._lon = np.unwrap(shapes.lon[shape_indices], period=360)
        self._lat = shapes.lat[shape_indices]
        points = np.column_stack([self._lon, self._lat])
        self.edge_bearings = compute_bearings(points[:-1], points[1:])

    def find_edges(self, start_m: float, end_m: float) -> slice:
        """Return the edges between two offsets: at least one."""
        inner_offsets_m = self.offsets_m[1:-1]
        first_edge = int(inner_offsets_m.searchsorted(start_m + _NODE_TOLERANCE_M))
        last_edge = int(inner_offsets_m.searchsorted(end_m - _NODE_TOLERANCE_M))
        return slice(min(first_edge, last_edge), last_edge + 1)

    def cut_section(self, start_m: float, end_m: float) -> Section:
        """Return the part of the line between two offsets."""
        edges = self.find_edges(start_m, end_m)
        inner_offsets_m = self.offsets_m[edges.start + 1 : edges.stop]
        offsets_m = np.concatenate([[start_m], inner_offsets_m, [end_m]])
        return Section(edges, offsets_m, self.interpolate_points(offsets_m))

    def interpolate_points(self, offsets_m: Array) -> Floats:
        """Return the (lon, lat) row at each offset."""
        lon = np.interp(offsets_m, self.offsets_m, self._lon)
        lat = np.interp(offsets_m, self.offsets_m, self._lat)
        return round_points(np.column_stack([lon, lat]))

    def get_street_name(self, position: int) -> str:
        """Return the name of the segment at `position`, or "" if it has none."""
        [name] = get_street_names(self.network, self.segments[position : position + 1])
        return name or ""

    def project_point(self, lon: float, lat: float) -> tuple[Floats, Floats]:
        """Return, for each edge, the offset of its point closest to a point, and the distance."""
        projection = self.network.projection
        x, y = projection.project(self._lat, wrap_degrees(self._lon))
        points = x + 1j * y - complex(*projection.project_point(lat, lon))
        vectors = np.diff(points)
        squared_lengths = np.maximum(np.abs(vectors) ** 2, _MIN_SQUARED_LENGTH)
        fractions = np.clip(-(points[:-1] * vectors.conj()).real / squared_lengths, 0, 1)
        offsets_m = self.offsets_m[:-1] + fractions * np.diff(self.offsets_m)
        return offsets_m, np.abs(points[:-1] + fractions * vectors)

    def get_positions(self, edges: slice) -> Ints:
        """Return the positions of the segments that `edges` belong to."""
        return np.arange(self.edge_position[edges.start], self.edge_position[edges.stop - 1] + 1)
